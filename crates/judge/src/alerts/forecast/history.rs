//! A pool's minima and peaks, in bounded memory. Older history is kept at a coarser resolution.

/// A stretch may cover this share of its own age.
const COARSENESS: f64 = 1.0 / 64.0;
/// Thinning passes over the whole history, so it waits for this many new samples.
const THIN_EVERY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub t: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub start: f64,
    pub end: f64,
    pub floor: Point,
    pub peak: Point,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    stretches: Vec<Stretch>,
    length_after_thinning: usize,
}

impl History {
    pub fn push(&mut self, t: f64, floor: u64, peak: u64) {
        let start = self.stretches.last().map_or(t, |last| last.end);
        let (floor, peak) = (Point { t: start, bytes: floor as f64 }, Point { t, bytes: peak as f64 });
        self.stretches.push(Stretch { start, end: t.max(start), floor, peak });
        if self.stretches.len() > self.length_after_thinning + THIN_EVERY {
            self.thin(t);
        }
    }

    fn thin(&mut self, now: f64) {
        self.stretches.dedup_by(|next, kept| {
            let merge = next.end - kept.start <= (now - next.end) * COARSENESS;
            if merge {
                kept.end = next.end;
                if next.floor.bytes <= kept.floor.bytes {
                    kept.floor = next.floor;
                }
                if next.peak.bytes > kept.peak.bytes {
                    kept.peak = next.peak;
                }
            }
            merge
        });
        self.length_after_thinning = self.stretches.len();
    }

    /// The stretches that end after `from`, and no later than `to`.
    pub fn between(&self, from: f64, to: f64) -> &[Stretch] {
        let index = |t| self.stretches.partition_point(|stretch| stretch.end <= t);
        self.stretches.get(index(from)..index(to)).unwrap_or_default()
    }

    pub fn highest(&self, from: f64, to: f64) -> Option<f64> {
        self.between(from, to).iter().map(|stretch| stretch.peak.bytes).reduce(f64::max)
    }

    pub fn lowest(&self, from: f64, to: f64) -> Option<f64> {
        self.between(from, to).iter().map(|stretch| stretch.floor.bytes).reduce(f64::min)
    }

    /// A steady pool is sampled rarely, so a time may lie within one stretch and hold the end of none.
    pub fn floor_during(&self, from: f64, to: f64) -> Option<f64> {
        let around = || self.stretches.iter().find(|it| it.start <= from && to <= it.end);
        self.lowest(from, to).or_else(|| Some(around()?.floor.bytes))
    }

    pub fn highest_of_last(&self, count: usize) -> f64 {
        self.stretches.iter().rev().take(count).map(|stretch| stretch.peak.bytes).fold(0.0, f64::max)
    }

    pub fn last(&self) -> Option<&Stretch> {
        self.stretches.last()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_small_and_keeps_its_extremes() {
        let mut history = History::default();
        for second in 0..300_000u64 {
            history.push(second as f64, if second == 77 { 1 } else { 50 }, if second == 99 { 900 } else { 60 });
        }
        assert!(history.stretches.len() < 1200, "{}", history.stretches.len());
        assert_eq!((history.lowest(-1.0, 3e5), history.highest(-1.0, 3e5)), (Some(1.0), Some(900.0)));
    }
}
