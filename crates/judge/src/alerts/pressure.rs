//! Alerts on a pool's state now: past the threshold, or thrashing at the limit.

use crate::record::event::{Limit, Sample};
use crate::summary::progress::Pace;

/// Use must fall this far below the threshold, and stay there, before it can be crossed again.
const THRESHOLD_SLACK: f64 = 0.1;
/// Refaults alone don't mean thrashing, since streaming a large file also causes them. They count only above this share
/// of the limit, where so little file cache is left that the job's own code is evicted.
const THRASH_FULLNESS: f64 = 0.95;
/// The job is thrashing if it refaults this many bytes a second, or if all tasks stall for this share of the time.
const THRASH_REFAULT_RATE: u64 = 8 << 20;
const THRASH_STALLED: f64 = 0.3;
/// Thrashing comes in bursts. It must last this long to be reported, and be over for this long to be withdrawn.
const THRASH_LASTS_S: f64 = 3.0;
const THRASH_OVER_S: f64 = 30.0;
/// A job that keeps this share of its usual step rate is not thrashing, however much it refaults.
const MIN_PACE: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Raise,
    Withdraw,
}

#[derive(Clone, Debug, Default)]
pub struct Threshold {
    /// When it was first and last near the threshold, while an alert stands.
    crossed: Option<(f64, f64)>,
}

impl Threshold {
    pub fn judge(&mut self, t: f64, sample: &Sample, limit: &Limit, threshold: f64) -> Option<Transition> {
        let fullness =
            sample.peak.saturating_sub(sample.swap).saturating_sub(sample.spilled) as f64 / limit.bytes as f64;
        match &mut self.crossed {
            None if fullness >= threshold && !sample.settled => self.crossed = Some((t, t)),
            Some((_, last)) if fullness >= threshold * (1.0 - THRESHOLD_SLACK) => {
                *last = t;
                return None;
            }
            // Waiting as long as the job had run keeps a recurring peak from being announced each time.
            Some((_, last)) if t > 2.0 * *last + 1.0 => self.crossed = None,
            _ => return None,
        }
        Some(if self.crossed.is_some() { Transition::Raise } else { Transition::Withdraw })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Thrash {
    standing: bool,
    /// Since when the samples have disagreed with `standing`.
    since: Option<f64>,
}

impl Thrash {
    pub fn judge(&mut self, t: f64, sample: &Sample, limit: &Limit, pace: &Pace) -> Option<Transition> {
        let full = sample.peak as f64 >= THRASH_FULLNESS * limit.bytes as f64;
        let strained = full && (sample.refault_rate >= THRASH_REFAULT_RATE || sample.stalled >= THRASH_STALLED);
        if strained == self.standing {
            self.since = None;
            return None;
        }
        let since = *self.since.get_or_insert(t);
        let settled = t - since >= if self.standing { THRASH_OVER_S } else { THRASH_LASTS_S };
        if !settled || (strained && keeps_its_pace(pace, since, t)) {
            return None;
        }
        (self.standing, self.since) = (strained, None);
        Some(if strained { Transition::Raise } else { Transition::Withdraw })
    }
}

fn keeps_its_pace(pace: &Pace, since: f64, now: f64) -> bool {
    let usual = pace.span().and_then(|(first, _)| pace.rate(first, since));
    usual.is_some_and(|usual| pace.steps_between(since, now) + 1.0 >= MIN_PACE * usual * (now - since))
}
