//! Whether a job's floor was still rising when its work ended, however far from the limit.

use crate::common::growth::{Levels, Window};

/// The first third of the work is left to warming up, and the last twentieth to shutting down.
const JUDGED: (f64, f64) = (1.0 / 3.0, 0.95);
/// The floor must rise in each of this many parts, each time by this share of the gain, so one step up is no growth.
const PARTS: usize = 4;
const MIN_RISE_SHARE: f64 = 0.1;
/// A shorter part holds too few samples to have a floor.
const MIN_PART_S: f64 = 0.4;
/// Allocators' arenas drift by less than this, in bytes and as a share of the floor.
const MIN_GROWTH: f64 = (16 << 20) as f64;
const MIN_GROWTH_SHARE: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    TooShort,
    None,
    /// The floor rose by this much, over this span.
    Steady {
        bytes: u64,
        span_s: f64,
    },
}

pub fn growth(minima: &[(f64, u64)], work: Window) -> Growth {
    let window = work.part(JUDGED.0, JUDGED.1);
    let part_s = window.seconds() / PARTS as f64;
    let lowest = |part: Window| {
        let [start, end] = [part.since, part.until].map(|edge| minima.partition_point(|it| it.0 < edge));
        // Level use is sampled rarely, so a part with no sample takes the one before it.
        let within = minima[start..end.max(start)].iter().map(|floor| floor.1).min();
        within.or_else(|| Some(minima[start.checked_sub(1)?].1)).map(|bytes| bytes as f64)
    };
    let Some(lows) = Levels::over(window, PARTS, lowest).filter(|_| part_s >= MIN_PART_S) else {
        return Growth::TooShort;
    };
    let is_steady = lows.smallest_rise() >= MIN_RISE_SHARE * lows.gain();
    if is_steady && lows.gain() >= MIN_GROWTH.max(MIN_GROWTH_SHARE * lows.first()) {
        Growth::Steady { bytes: lows.gain() as u64, span_s: window.seconds() - part_s }
    } else {
        Growth::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grows(mebibytes: impl Fn(f64) -> f64) -> bool {
        let minima: Vec<_> = (0..900).map(f64::from).map(|t| (t, (mebibytes(t) * 1048576.0) as u64)).collect();
        matches!(growth(&minima, Window { since: 0.0, until: 900.0 }), Growth::Steady { .. })
    }

    #[test]
    fn only_a_floor_that_keeps_rising_is_growth() {
        assert!(grows(|t| 500.0 + 0.1 * t));
        assert!(grows(|t| 500.0 + 0.1 * t + 200.0 * (t % 20.0) / 20.0), "a leak beneath a sawtooth");
        assert!(!grows(|t| 500.0 + 5.0 * (t % 100.0)), "epochs");
        assert!(!grows(|t| 500.0 + t.min(500.0)), "a cache that fills");
        assert!(!grows(|t| if t > 600.0 { 900.0 } else { 500.0 }), "one step up");
        assert_eq!(growth(&[(0.0, 1), (1.0, 1 << 30)], Window { since: 0.0, until: 1.0 }), Growth::TooShort);
    }
}
