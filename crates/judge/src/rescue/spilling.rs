//! Whether a job that spills would finish sooner if it were saved and restarted.

use crate::summary::Summary;

/// Steps must take this many times as long as before, which no ordinary change of pace explains.
const MIN_SLOWDOWN: f64 = 1.3;
/// The time to be won must be this many times that of the restart, which is only estimated.
const MARGIN: f64 = 2.0;
/// The present pace is that of this last share of the time spent spilling.
const RECENT_SHARE: f64 = 0.5;

/// The reason to restart, if that is faster. It assumes that the job then runs as many steps before spilling as it did
/// this time.
pub fn restart_is_faster(t: f64, summary: &Summary, attempt_began: f64, save_s: f64) -> Option<String> {
    let (spill, pace) = (summary.spill.as_ref().filter(|spill| spill.bytes > 0)?, &summary.pace);
    let (began, (first_step, _), progress) = (spill.since_s?, pace.span()?, pace.latest()?);
    let cost = spill.cost_between(pace, t - RECENT_SHARE * (t - began), t)?;
    let first_step = first_step.max(attempt_began);
    let left = progress.total.map_or(f64::INFINITY, |total| total.saturating_sub(progress.step) as f64);
    let won_s = pace.steps_between(first_step, began).min(left) * (cost.since_s - cost.before_s);
    // A restart costs a save, a start-up, and loading the save.
    let lost_s = 2.0 * save_s + (first_step - attempt_began);
    let slowdown = cost.since_s / cost.before_s;
    (slowdown >= MIN_SLOWDOWN && won_s > MARGIN * lost_s)
        .then(|| format!("spilling makes steps take {slowdown:.1} times as long, so a restart is faster than going on"))
}
