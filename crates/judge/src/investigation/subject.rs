//! What differs from one kind of pool to another: whom to suspect, what to gather, and which causes to ask.

use crate::action::{Action, TracePlan};
use crate::alerts::forecast::Envelope;
use crate::common::pool::PoolId;
use crate::diagnosis::explain;
use crate::diagnosis::situation::{Breakdown, Context, DeviceGrowth, Diagnosis};
use crate::record::evidence::Census;
use log::debug;
use std::time::Duration;

/// Only this many processes get a census. Others in the same role that grow alike are assumed to have the same cause.
const MAX_SUSPECTS: usize = 2;
/// Forks are suspected of copying when this share of the growth shows in no process.
const FORKS_SHARE: f64 = 0.5;
/// A census may use this share of the limit, and all of a round's together this share of the headroom.
const CENSUS_SHARE_OF_LIMIT: f64 = 0.015;
const CENSUS_SHARE_OF_HEADROOM: f64 = 0.25;
/// With less, a census would not get past its own imports.
pub const MIN_CENSUS_BYTES: u64 = 1 << 20;
/// A device's census takes host memory, which is not the pool that is short.
const DEVICE_CENSUS_BYTES: u64 = 32 << 20;

/// A trace ends before the next round, since what a census allocates is not the job's.
const TRACE_SHARE_OF_GAP: f64 = 0.9;
/// Long enough to see several steps, and short enough to cost little.
const TRACE_S: (f64, f64) = (1.0, 5.0);

#[derive(Debug)]
pub struct Round {
    pub thorough: bool,
    pub traced: bool,
    pub gap_s: f64,
}

/// Adds a round's actions, and gives the processes whose census is to be waited for.
pub fn gather(pool: &PoolId, context: Context, round: &Round, actions: &mut Vec<Action>) -> Vec<u32> {
    let (pids, stages, max_bytes) = match pool {
        PoolId::Host => {
            let stages = if round.thorough { Census::LIBRARY_STAGE } else { Census::USER_STAGE };
            (gather_on_host(context, round, actions), stages, host_census_bytes(context))
        }
        PoolId::Device(..) => {
            (Vec::from_iter(DeviceGrowth::suspect(context, pool)), Census::USER_STAGE, DEVICE_CENSUS_BYTES)
        }
        _ => return Vec::new(),
    };
    if max_bytes < MIN_CENSUS_BYTES {
        debug!("{pool}: too little memory is left for a census");
        return Vec::new();
    }
    actions.push(Action::Census { pool: pool.clone(), pids: pids.clone(), stages, max_bytes });
    pids
}

/// A device is asked about only between steps, never in the middle of the job's work on it.
pub fn may_wake(pool: &PoolId) -> bool {
    *pool == PoolId::Host
}

pub fn explain(pool: &PoolId, context: Context) -> Vec<Diagnosis> {
    match pool {
        PoolId::Host => explain::host_growth(context),
        PoolId::Device(..) => explain::device_growth(context, pool),
        _ => Vec::new(),
    }
}

fn gather_on_host(context: Context, round: &Round, actions: &mut Vec<Action>) -> Vec<u32> {
    let rates = Breakdown::of(context);
    let copied_pages = rates.as_ref().is_some_and(|it| it.unseen > explain::MIN_SHARE * it.total);
    actions.extend([Action::Snapshot, Action::Survey { copied_pages }]);
    let mut suspects: Vec<_> = rates.iter().flat_map(|it| &it.growers).take(MAX_SUSPECTS).map(|it| it.pid).collect();
    if suspects.is_empty() {
        suspects.extend(likeliest_without_growth(context));
    }
    if let Some(&pid) = suspects.first().filter(|_| round.traced) {
        actions.push(Action::Trace { pid, plan: trace_plan(round.gap_s) });
    }
    let parent = rates.as_ref().and_then(|it| {
        parent_of_new_processes(context, it).or(parent_of_copying_forks(context, it).filter(|_| !round.thorough))
    });
    suspects.extend(parent.filter(|it| !suspects.contains(it) && suspects.len() < MAX_SUSPECTS));
    suspects
}

/// The parent of processes that pile up. Its census lists the source files in which to look for their line.
fn parent_of_new_processes(context: Context, rates: &Breakdown) -> Option<u32> {
    let was_there = |pid| rates.first.processes.iter().any(|it| it.0 == pid);
    let new = rates.last.processes.iter().filter(|it| rates.piling_up && !was_there(it.0));
    new.filter_map(|it| Some(context.summary.processes.get(&it.0)?.parent)).find(|&parent| was_there(parent))
}

/// The parent of forks that are copying its pages. Its census names what they read.
fn parent_of_copying_forks(context: Context, rates: &Breakdown) -> Option<u32> {
    let mut known = rates.last.processes.iter().filter_map(|it| context.summary.processes.get(&it.0));
    known.find(|it| it.forked && rates.unseen > FORKS_SHARE * rates.total).map(|it| it.parent)
}

pub fn trace_plan(gap_s: f64) -> TracePlan {
    let timeout = Duration::from_secs_f64((TRACE_SHARE_OF_GAP * gap_s).clamp(TRACE_S.0, TRACE_S.1));
    TracePlan {
        poll: TracePlan::FINEST_POLL,
        min_rise: TracePlan::FINEST_RISE,
        idle_timeout: timeout,
        timeout,
        record_every: None,
        finest_after: 0,
        can_wait: true,
    }
}

/// The process to inspect when no floor is rising. The growth may still be too small to see, or only in the peaks.
fn likeliest_without_growth(context: Context) -> Option<u32> {
    let on_host = |pool: &PoolId| pool.explained_by() == PoolId::Host;
    let of_peaks = context.alerts.trends().any(|(pool, trend)| on_host(pool) && trend.envelope == Envelope::Peaks);
    let processes = &context.evidence.latest_snapshot().filter(|_| of_peaks || context.job_only)?.processes;
    let last_traced = context.evidence.traces.last().filter(|_| of_peaks).map(|(_, trace)| trace.pid);
    processes.iter().max_by_key(|process| (Some(process.0) == last_traced, process.1)).map(|process| process.0)
}

pub fn host_census_bytes(context: Context) -> u64 {
    let Some((history, _)) = context.host() else { return 0 };
    let ceiling = context.alerts.end_bytes(&PoolId::Host).unwrap_or(0) as f64;
    let in_snapshot = context.evidence.latest_snapshot().map_or(0.0, |snapshot| snapshot.used as f64);
    let used = history.last().map_or(0.0, |last| last.floor.bytes).max(in_snapshot);
    let limit = context.alerts.limit(&PoolId::Host).map_or(0.0, |limit| limit.bytes as f64);
    (CENSUS_SHARE_OF_LIMIT * limit).min(CENSUS_SHARE_OF_HEADROOM * (ceiling - used) / MAX_SUSPECTS as f64) as u64
}
