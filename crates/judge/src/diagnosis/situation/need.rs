//! Estimates how much memory a job needs, when its limit stopped it before it got there.

use super::context::Context;
use super::words::size;
use crate::common::pool::PoolId;
use crate::common::size::format_count;
use crate::record::finding::AlertKind;

/// A need within this share of the limit says nothing new.
const MIN_EXCESS: f64 = 0.05;
/// A later snapshot that is lower by this share of the limit shows that the request was given up.
const MAX_FALL: f64 = 0.02;
/// Processes that gained under this share of the limit between two snapshots were stalled.
const MIN_GROWTH: f64 = 0.005;

/// For growth that has been forecast, in a job whose last step is known.
pub fn at_last_step(context: Context, pool: &PoolId) -> Option<String> {
    let alert = context.summary.alerts.iter().rfind(|it| it.kind == AlertKind::Forecast && it.pool == *pool)?;
    let (total, step) = (alert.total_steps?, alert.step?);
    let bytes = alert.used_bytes as f64 + alert.growth_bytes_per_step? * total.saturating_sub(step) as f64;
    let words = format!("about {} to reach step {}, if it goes on growing like this", size(bytes), format_count(total));
    (bytes > (1.0 + MIN_EXCESS) * alert.limit_bytes as f64).then_some(words)
}

/// For a job that was killed while it filled memory that it had already asked for.
pub fn of_last_request(context: Context) -> Option<String> {
    let ((_, ceiling), snapshots) = (context.host()?, context.evidence.snapshots_in(context.window));
    let fullest = context.fullest_snapshot()?;
    let until = snapshots.iter().rposition(|(_, it)| std::ptr::eq(it, fullest))?;
    let rise = snapshots[..=until].iter().map(|(_, it)| it).rev().scan(f64::MAX, |later, it| {
        (it.used as f64 <= *later + MAX_FALL * ceiling).then(|| (*later = later.min(it.used as f64), it).1)
    });
    // A stall at the limit hides the request, so look before it. If the job grew with nothing left to fill, there was
    // no such request.
    let rise: Vec<_> = rise.collect();
    let grew =
        |at: usize| rise.get(at + 1).is_some_and(|it| rise[at].own as f64 > it.own as f64 + MIN_GROWTH * ceiling);
    let asking = rise[(0..rise.len()).find(|&at| rise[at].unfilled > 0 || grew(at))?];
    let bytes = asking.used as f64 + asking.unfilled as f64;
    let words = format!("at least {}, if it uses all that it had asked for when it was killed", size(bytes));
    (bytes > (1.0 + MIN_EXCESS) * ceiling).then_some(words)
}
