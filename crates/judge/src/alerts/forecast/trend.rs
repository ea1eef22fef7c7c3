//! Finding steady growth in a pool's history.
//!
//! Windows of many lengths are cut into buckets. Each bucket gives one point of the floor and one of the peaks, called
//! its corners. The corners lie on a line for a smooth leak, a staircase or a rising sawtooth. The "miss" of a fit is
//! its root-mean-square error. No rule here depends on a time scale.

use super::curve::Curve;
use super::history::{History, Point, Stretch};

/// The number of buckets in a window, and the miss allowed as a share of the gain. Fewer corners must fit more closely.
const CUTS: [(usize, f64); 3] = [(12, 0.065), (8, 0.05), (5, 0.025)];
/// Each window is this much shorter than the last, so that four halve it.
const WINDOW_RATIO: f64 = 0.84;
/// One for each bucket of the finest cut.
const MIN_SAMPLES: usize = 12;
/// Growth smaller than this share of the limit is not told from noise.
const MIN_GAIN: f64 = 0.02;
/// The cheap tests see only part of a window's gain, so they ask for this many times less.
const ROUGH_SLACK: f64 = 2.5;
/// A shorter window is preferred if its miss, plus a margin for noise, is under this share of the best one's. It must
/// also cover this share of the best window.
const BETTER_MISS: f64 = 0.6;
const MISS_NOISE: f64 = 0.004;
const MIN_SHARE_OF_BEST_WINDOW: f64 = 0.5;
/// The floor is steadier, so it is preferred. The peaks are used if they rise this much faster, or have under this
/// share of the floor's miss.
const PEAKS_FASTER: f64 = 1.3;
const PEAKS_BETTER: f64 = 0.5;
/// Envelopes rise together when one has this share of the other's rate.
const TOGETHER: f64 = 0.5;
/// Points within this share of the limit of a bucket's extreme are level with it.
const CORNER_SLACK: f64 = 0.003;
/// A fit needs this many corners, and one from this share of its buckets.
const MIN_CORNERS: usize = 5;
const MIN_FILLED_BUCKETS: f64 = 0.75;
/// An upward bend is believed only in a window of this share of the job, and any bend only with this many buckets.
const MIN_QUICKENING_SHARE: f64 = 0.6;
const MIN_BUCKETS_TO_BEND: usize = 8;
/// A bend is believed when the line misses by this share of the gain, and the curve by this share of that.
const MIN_MISS_TO_BEND: f64 = 0.012;
const BEND_EXPLAINS: f64 = 0.3;
/// A curve has a parameter more, so its miss is counted double, and never below what noise gives.
const BEND_PENALTY: f64 = 2.0;
const MIN_BENT_MISS: f64 = 0.005;
/// Slowing growth must be expected to gain this many times the headroom, because that estimate tends to be high.
const LEVELLING_MARGIN: f64 = 1.3;
/// A cycle can be seen only with this share of a window of earlier history. The search looks back this many windows. It
/// also covers this share of the window itself, where the last cycle's top may lie.
const MIN_CYCLE_PAST: f64 = 0.2;
const CYCLE_LOOKBACK: f64 = 3.0;
const CYCLE_OVERLAP: f64 = 1.0 / 6.0;
/// A rise is no cycle once it passes the earlier top by this share of its gain.
const BEYOND_CYCLE: f64 = 0.4;
/// A leak has this many rises, each at least this share of an even one, and none this share of the whole gain.
const MIN_RISES: usize = 4;
const MIN_RISE_OF_EVEN: f64 = 0.45;
const MAX_RISE_OF_GAIN: f64 = 0.45;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Envelope {
    Floor,
    Peaks,
}

#[derive(Clone, Copy, Debug)]
pub struct Trend {
    pub envelope: Envelope,
    pub since: f64,
    pub at: f64,
    pub bytes_per_s: f64,
    /// Seconds from `at` until the peaks reach the limit.
    pub eta_s: f64,
    /// It follows a curve, not a line.
    pub bent: bool,
    /// The typical miss, as a share of the gain.
    miss: f64,
    /// It is slowing enough to stop short of the limit.
    levels_off: bool,
}

impl Trend {
    pub fn window_s(&self) -> f64 {
        self.at - self.since
    }
}

pub struct Search<'a> {
    pub history: &'a History,
    pub ceiling: f64,
    /// When start-up ended.
    pub origin: f64,
    /// When an allocation was last refused. A peak that ended in a refusal does not count as a cycle's top.
    pub refused_at: f64,
    pub now: f64,
    pub min_window_s: f64,
    /// How many window lengths ahead a trend may be trusted.
    pub reach: f64,
}

impl Search<'_> {
    /// The best-fitting trend that meets the limit within reach.
    pub fn run(&self) -> Option<Trend> {
        let spans = std::iter::successors(Some(self.now - self.origin), |span| Some(span * WINDOW_RATIO));
        let (mut floor, mut peaks) = (None::<Trend>, None::<Trend>);
        for since in spans.take_while(|&span| span >= self.min_window_s).map(|span| self.now - span) {
            let window = self.history.between(since, self.now);
            let (low, high) = window.iter().fold((f64::INFINITY, 0.0f64), |(low, high), stretch| {
                (low.min(stretch.floor.bytes), high.max(stretch.peak.bytes))
            });
            // These cheap tests skip all curve fitting for a job that is not growing.
            let min_gain = (MIN_GAIN * self.ceiling).max((self.ceiling - high) / self.reach) / ROUGH_SLACK;
            if window.len() < MIN_SAMPLES || high - low < min_gain {
                break;
            }
            for (best, envelope) in [(&mut floor, Envelope::Floor), (&mut peaks, Envelope::Peaks)] {
                if self.rough_gain(since, envelope) < min_gain {
                    continue;
                }
                for (buckets, tolerance) in CUTS {
                    let found = self.fit(since, buckets, envelope).filter(|trend| trend.miss <= tolerance);
                    // Longer windows and finer cuts come first. Only a clearly better fit of much of the same time
                    // replaces them, because part of a staircase always fits better than the whole.
                    let beats = |found: Trend, best: Trend| {
                        found.miss + MISS_NOISE < BETTER_MISS * best.miss
                            && found.window_s() >= MIN_SHARE_OF_BEST_WINDOW * best.window_s()
                    };
                    if found.is_some_and(|found| best.is_none_or(|best| beats(found, best))) {
                        *best = found;
                    }
                }
            }
        }
        // Only the best fit is tested for levelling off. Among many windows, noise would make some fit look straight.
        let best = match (floor, peaks) {
            (Some(floor), Some(peaks)) if peaks.bytes_per_s > PEAKS_FASTER * floor.bytes_per_s => Some(peaks),
            (Some(floor), Some(peaks)) if peaks.miss < PEAKS_BETTER * floor.miss => Some(peaks),
            _ => floor.or(peaks),
        };
        // Envelopes that rise together are two views of one growth, and either may show it slowing.
        let slows = |best: &Trend, other: Trend| other.levels_off && other.bytes_per_s > TOGETHER * best.bytes_per_s;
        best.filter(|best| !best.levels_off && !floor.into_iter().chain(peaks).any(|other| slows(best, other)))
    }

    /// From the window's first quarter to its last.
    fn rough_gain(&self, since: f64, envelope: Envelope) -> f64 {
        let quarter = (self.now - since) / 4.0;
        let level = |from| match envelope {
            Envelope::Floor => self.history.lowest(from, from + quarter),
            Envelope::Peaks => self.history.highest(from, from + quarter),
        };
        level(self.now - quarter).zip(level(since)).map_or(0.0, |(last, first)| last - first)
    }

    fn buckets(&self, since: f64, count: usize) -> impl Iterator<Item = &[Stretch]> {
        let edge = move |index: usize| self.now - (self.now - since) * (count - index) as f64 / count as f64;
        (0..count).map(move |index| self.history.between(edge(index), edge(index + 1)))
    }

    fn fit(&self, since: f64, buckets: usize, envelope: Envelope) -> Option<Trend> {
        let span = self.now - since;
        let slack = CORNER_SLACK * self.ceiling;
        let corners: Vec<Point> = self.buckets(since, buckets).filter_map(|it| corner(it, envelope, slack)).collect();
        if corners.len() < MIN_CORNERS.max((MIN_FILLED_BUCKETS * buckets as f64) as usize) {
            return None;
        }
        let (line, parabola) = (Curve::line(&corners)?, Curve::parabola(&corners)?);
        let gain = line.slope_at(self.now) * span;
        if gain < MIN_GAIN * self.ceiling || !keeps_rising(&corners) || self.is_cycle(since, gain) {
            return None;
        }
        // A bend is believed only when it explains most of what the line misses.
        let (line_miss, bent_miss) = (line.typical_miss(&corners) / gain, parabola.typical_miss(&corners) / gain);
        // One step of a staircase also bends upward, so an upward bend needs a long window.
        let may_bend = parabola.slope_at(self.now) < line.slope_at(self.now)
            || span >= MIN_QUICKENING_SHARE * (self.now - self.origin);
        let bent = may_bend
            && buckets >= MIN_BUCKETS_TO_BEND
            && line_miss > MIN_MISS_TO_BEND
            && bent_miss < BEND_EXPLAINS * line_miss;
        let (curve, miss) =
            if bent { (parabola, (BEND_PENALTY * bent_miss).max(MIN_BENT_MISS)) } else { (line, line_miss) };

        let mut headroom = self.ceiling - curve.at(self.now);
        if envelope == Envelope::Floor {
            headroom -= self.tallest_excursion(since, buckets, &curve, headroom);
        }
        let headroom = headroom.max(0.0);
        let levels_off = parabola.still_to_gain(since, self.now) < LEVELLING_MARGIN * headroom;
        let eta_s = if levels_off { line } else { curve }.time_to_gain(headroom, since, self.now)?;
        let trend = Trend {
            envelope,
            since,
            at: self.now,
            bytes_per_s: curve.slope_at(self.now),
            eta_s,
            bent,
            miss,
            levels_off,
        };
        (eta_s <= self.reach * span).then_some(trend)
    }

    /// The tallest peak above the floor that still fits: evaluations and saves come again. The first bucket is
    /// left out, for it may hold the peaks of a first step.
    fn tallest_excursion(&self, since: f64, buckets: usize, floor: &Curve, room: f64) -> f64 {
        let stretches = self.buckets(since, buckets).skip(1).flatten();
        let heights = stretches.map(|stretch| stretch.peak.bytes - floor.at(stretch.peak.t));
        heights.filter(|&height| height < room).fold(0.0, f64::max)
    }

    /// Whether memory was about this high just before the window, and was released.
    fn is_cycle(&self, since: f64, gain: f64) -> bool {
        let span = self.now - since;
        if since - self.origin < MIN_CYCLE_PAST * span {
            return false;
        }
        let from = self.origin.max(self.refused_at).max(since - CYCLE_LOOKBACK * span);
        let before = self.history.highest(from, since + CYCLE_OVERLAP * span);
        let lately = self.history.highest(self.now - span / 2.0, self.now);
        before.zip(lately).is_some_and(|(before, lately)| lately < before + BEYOND_CYCLE * gain)
    }
}

/// The first point to come within `slack` of a bucket's peak, or the last to be within it of the floor.
fn corner(bucket: &[Stretch], envelope: Envelope, slack: f64) -> Option<Point> {
    match envelope {
        Envelope::Peaks => {
            let peaks = || bucket.iter().map(|stretch| stretch.peak);
            let top = peaks().map(|point| point.bytes).reduce(f64::max)?;
            peaks().find(|point| point.bytes >= top - slack)
        }
        Envelope::Floor => {
            let minima = || bucket.iter().map(|stretch| stretch.floor);
            let bottom = minima().map(|point| point.bytes).reduce(f64::min)?;
            minima().rfind(|point| point.bytes <= bottom + slack)
        }
    }
}

/// A few one-off steps can line up too; a leak sets many new highs, none of them most of the gain.
fn keeps_rising(corners: &[Point]) -> bool {
    let (first, last) = (corners[0].bytes, corners[corners.len() - 1].bytes);
    let (mut high, mut rises, mut largest) = (first, 0, 0.0f64);
    for corner in corners {
        let rise = corner.bytes - high;
        rises += usize::from(rise > MIN_RISE_OF_EVEN * (last - first) / corners.len() as f64);
        (high, largest) = (high.max(corner.bytes), largest.max(rise));
    }
    rises >= MIN_RISES && largest < MAX_RISE_OF_GAIN * (last - first)
}
