//! Alerts on a pool's state now: past the threshold, or thrashing at the limit.

use crate::event::{Limit, Sample};
use crate::progress::Pace;

/// Use must fall this far below the threshold, and stay there, before it can be crossed again.
const THRESHOLD_SLACK: f64 = 0.1;
/// Refaults alone are no alarm: streaming a large file causes them too. They count only where so little is left
/// for file cache that the job's own code is what gets evicted.
const THRASH_FULLNESS: f64 = 0.95;
const THRASH_REFAULT_RATE: u64 = 8 << 20;
const THRASH_STALLED: f64 = 0.3;
const THRASH_LASTS_S: f64 = 3.0;

#[derive(Clone, Debug, Default)]
pub struct Threshold {
    /// When it was first and last near the threshold, while an alert stands.
    crossed: Option<(f64, f64)>,
}

impl Threshold {
    /// `Some(true)` to raise the alert, `Some(false)` to withdraw it.
    pub fn judge(&mut self, t: f64, sample: &Sample, limit: &Limit, threshold: f64) -> Option<bool> {
        let fullness = sample.peak.saturating_sub(sample.swap) as f64 / limit.bytes as f64;
        match &mut self.crossed {
            None if fullness >= threshold && !sample.settled => self.crossed = Some((t, t)),
            Some((_, last)) if fullness >= threshold * (1.0 - THRESHOLD_SLACK) => {
                return {
                    *last = t;
                    None
                };
            }
            // Waiting as long as the job had run keeps a recurring peak from being announced each time.
            Some((_, last)) if t > 2.0 * *last + 1.0 => self.crossed = None,
            _ => return None,
        }
        Some(self.crossed.is_some())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Thrash {
    standing: bool,
    /// Since when the samples have disagreed with `standing`.
    since: Option<f64>,
}

impl Thrash {
    /// `Some(true)` to raise the alert, `Some(false)` to withdraw it.
    pub fn judge(&mut self, t: f64, sample: &Sample, limit: &Limit, pace: &Pace) -> Option<bool> {
        let full = sample.peak as f64 >= THRASH_FULLNESS * limit.bytes as f64;
        let strained = full && (sample.refault_rate >= THRASH_REFAULT_RATE || sample.stalled >= THRASH_STALLED);
        if strained == self.standing {
            self.since = None;
            return None;
        }
        let since = *self.since.get_or_insert(t);
        let settled = t - since >= if self.standing { 10.0 * THRASH_LASTS_S } else { THRASH_LASTS_S };
        if !settled || (strained && keeps_its_pace(pace, since, t)) {
            return None;
        }
        (self.standing, self.since) = (strained, None);
        Some(strained)
    }
}

fn keeps_its_pace(pace: &Pace, since: f64, now: f64) -> bool {
    let usual = pace.span().and_then(|(first, _)| pace.rate(first, since));
    usual.is_some_and(|usual| pace.steps_between(since, now) + 1.0 >= 0.5 * usual * (now - since))
}
