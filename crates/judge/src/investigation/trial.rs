//! A trial is a run under `--diagnose`. It has no forecast, so this module decides whether memory grows, and since
//! when.

use crate::common::growth::Window;
use crate::common::pool::PoolId;
use crate::diagnosis::situation::{Breakdown, Context};
use crate::record::evidence::Snapshot;

/// A trial begins this long after start-up, and leaves out this much at its own start, for the first step's rise.
const BEGINS_AFTER_S: f64 = 2.0;
const FIRST_STEP_S: f64 = 0.5;
/// Arenas and thread stacks account for less growth than this.
const MIN_GAIN: f64 = 4.0 * (1 << 20) as f64;
/// A census leaves up to this much behind in the heap. After this many, they reuse what the earlier ones left.
const CENSUS_FOOTPRINT: f64 = 2.0 * (1 << 20) as f64;
const MAX_FOOTPRINTS: usize = 3;
/// Growth whose second half is under this share of its first is a warm-up.
const MIN_LATER_SHARE: f64 = 0.25;
/// Growth that begins late is looked for in this last share of the run, once that is this long.
const LATE_SHARE: f64 = 0.25;
const MIN_LATE_S: f64 = 8.0;
/// Growth has stopped if what came late is under this share of what came before.
const MAX_STOPPED_SHARE: f64 = 0.05;

/// The time from which the trial should look at growth. `current` is that of the trial under way.
pub fn start(t: f64, context: Context, current: Option<f64>) -> Option<f64> {
    let start_up_end = context.alerts.start_up_end();
    if t <= start_up_end + BEGINS_AFTER_S {
        return None;
    }
    let Some(since) = current.filter(|&since| since >= start_up_end) else { return Some(start_up_end + FIRST_STEP_S) };
    // The answer changes only with a snapshot, which is also what keeps this cheap.
    let is_news =
        context.evidence.snapshots.last().is_some_and(|(at, _)| t - at < crate::sampling::MIN_SAMPLE_INTERVAL_S);
    let late = Window { since: t - LATE_SHARE * (t - start_up_end), until: t };
    let grew = |window| grew_throughout(Context { window, job_only: true, ..context });
    // If growth began late, start again: the rounds are far apart by now, and earlier censuses would dilute the growth.
    let began_late = is_news
        && late.seconds() >= MIN_LATE_S
        && late.since > since + late.seconds()
        && grew(late)
        && !grew(Window { since, until: t });
    Some(if began_late { late.since } else { since })
}

/// Whether memory grew in both halves of the window.
pub fn grew_throughout(context: Context) -> bool {
    let gain = |half: Window| Breakdown::of(context.over(half)).map_or(0.0, |rates| rates.total) * half.seconds();
    let (earlier, later) = (gain(context.window.part(0.0, 0.5)), gain(context.window.part(0.5, 1.0)));
    // The trial's own censuses must not make a one-off step look as if it went on.
    let censuses = context.evidence.censuses(&PoolId::Host).filter(|(t, _)| context.window.part(0.5, 1.0).contains(*t));
    let own = CENSUS_FOOTPRINT * censuses.count().min(MAX_FOOTPRINTS) as f64;
    earlier.min(later - own) >= MIN_GAIN / 2.0
        && later >= MIN_LATER_SHARE * earlier
        && !is_first_census_alone(context.over(context.window.part(0.0, 0.5)))
}

/// Whether the window's rise is little more than the first census, which loads its own code. This compares levels,
/// because a slope through one jump overstates it.
fn is_first_census_alone(context: Context) -> bool {
    let levels = || context.evidence.snapshots_in(context.window).iter().map(|(_, it)| job_bytes(it));
    let rise = levels().fold(0.0, f64::max) - levels().fold(f64::INFINITY, f64::min);
    let first = context.evidence.censuses(&PoolId::Host).next();
    first.is_some_and(|(t, _)| context.window.contains(*t)) && rise < CENSUS_FOOTPRINT + MIN_GAIN / 2.0
}

fn job_bytes(snapshot: &Snapshot) -> f64 {
    snapshot.own as f64 + snapshot.shared as f64 + snapshot.maybe_copied as f64
}

/// Whether the job's own floor and peaks stood still in about the last third of the window.
pub fn has_stopped(context: Context) -> bool {
    // A small leak can be as small as the censuses' own footprint, but it shows in both halves of the window.
    let noise = if context.job_only && !grew_throughout(context) { MIN_GAIN } else { 0.0 };
    let stood_still = |pick: fn(f64, f64) -> f64| {
        let level = |from, to| {
            let snapshots = context.evidence.snapshots_in(context.window.part(from, to)).iter();
            snapshots.map(|(_, it)| job_bytes(it)).reduce(pick)
        };
        let (first, late, last) = (level(0.0, 0.15)?, level(0.55, 0.7)?, level(0.85, 1.0)?);
        Some((last - late).abs() < noise.max(MAX_STOPPED_SHARE * (late - first)))
    };
    stood_still(f64::min) == Some(true) && stood_still(f64::max) == Some(true)
}
