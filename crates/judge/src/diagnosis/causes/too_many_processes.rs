//! Processes pile up, or are too many for the limit from the start.

use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{BLAME_SHARE, Context, DeviceOom, Diagnosis, HostGrowth, Rule, SuddenRise, Workers};
use crate::record::evidence::Snapshot;
use crate::record::finding::CauseKind;
use std::collections::BTreeMap;

const KIND: CauseKind = CauseKind::named("too_many_processes");

/// The number of processes is blamed for a sudden rise if at least this many are new, and no process took this share of
/// the rise.
const MIN_NEW_PROCESSES: f64 = 3.0;
const MAX_SHARE_OF_ONE: f64 = 0.4;
/// A job that dies before its steps are under way has too many workers if they hold this share of the limit.
const MIN_WORKERS_SHARE: f64 = 0.3;
/// How much more the processes needed is not known, so the advice divides their number by this.
const REDUCTION_FACTOR: u32 = 4;
/// A pool is too large when its processes, without the largest, hold this share of the limit.
const MIN_POOL_SHARE: f64 = 0.5;

/// Source text that starts processes. The first entry is used only while a DataLoader has workers.
const STARTERS: &[&str] =
    &["DataLoader(", "Popen(", "Process(", ".Pool(", " Pool(", "ProcessPoolExecutor(", "Parallel(", "os.fork("];

const COMPILERS: [&str; 6] = ["cc1plus", "cc1", "clang", "clang++", "cicc", "ptxas"];

const FIX_PILING_UP: &str =
    "end each helper when done (`terminate()` then `wait()`, `pool.close()` then `join()`), or reuse one pool";
const FIX_FEWER: &str =
    "use fewer workers or ranks on this node (each rank starts its own `num_workers`), or ask for more memory";
const FIX_DEVICE: &str = "give each process its own device (`torch.cuda.set_device(local_rank)`), or run fewer \
    processes";

pub struct TooManyProcesses;

impl Rule for TooManyProcesses {
    fn kind(&self) -> CauseKind {
        KIND
    }

    /// A growing number of processes claims the unseen growth, even if they still share most pages with their parent.
    fn claims_unseen_growth(&self, growth: &HostGrowth) -> bool {
        growth.rates.piling_up
    }

    fn host_growth(&self, growth: &HostGrowth, unseen: f64) -> Vec<Diagnosis> {
        let (first, last) = (growth.rates.first, growth.rates.last);
        let (from, to, name) = (first.count, last.count, growth.context.new_processes(first, last));
        let words = |gains| format!("the job has gone from {from} to {to} processes{name}, adding {gains}");
        let part = growth.part(KIND, growth.rates.new_processes + unseen, FIX_PILING_UP, words);
        let line_with = if Workers::of(growth.context, last).is_some() { STARTERS } else { &STARTERS[1..] };
        vec![Diagnosis { line_with, ..part }]
    }

    fn at_limit(&self, context: Context) -> Option<Diagnosis> {
        copies_of_one_program(context, context.fullest_snapshot()?, |_| true)
    }

    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        if let Some(compilers) = copies_of_one_program(rise.context, &rise.after, |name| COMPILERS.contains(&name)) {
            return Some(compilers);
        }
        let workers = Workers::of(rise.context, &rise.after).filter(|it| it.bytes >= MIN_WORKERS_SHARE * rise.ceiling);
        let is_start = rise.steady_level.is_none() || rise.context.alerts.pace().latest().is_none_or(|it| it.step < 2);
        let before = Workers::of(rise.context, &rise.before).map_or(0.0, |it| it.bytes);
        if let Some(workers) = workers.filter(|it| is_start || rise.is_mostly(it.bytes - before))
            && let Some(fix) = workers.fewer()
        {
            let count = workers.pids.len();
            let (held, each, limit) = (size(workers.bytes), size(workers.bytes / count as f64), size(rise.ceiling));
            let summary = format!("{count} DataLoader workers and their batches hold {held} of {limit}, {each} each");
            return Some(workers.point(Diagnosis::new(KIND, summary, fix)));
        }
        let (count, name) = (rise.after.count, rise.context.new_processes(&Snapshot::default(), &rise.after));
        let summary = format!("the job's {count} processes{name}, don't fit in {} together", size(rise.ceiling));
        if is_filled_by_a_process_pool(rise) {
            let fewer = ((count - 1) / REDUCTION_FACTOR).max(1);
            let fix = format!(
                "start fewer processes, with `n_jobs`, `processes` or `max_workers`: try {fewer}; or ask for more \
                 memory"
            );
            return Some(Diagnosis { line_with: &STARTERS[1..], ..Diagnosis::new(KIND, summary, fix) });
        }
        let (gain, (_, of_one)) = (rise.gain(|it| it.used), rise.largest_gain?);
        let is_spread = of_one < MAX_SHARE_OF_ONE * gain && rise.gain(|it| it.count.into()) >= MIN_NEW_PROCESSES;
        (is_spread && rise.is_mostly(gain)).then(|| Diagnosis::new(KIND, summary, FIX_FEWER))
    }

    fn device_need(&self, oom: &DeviceOom) -> Option<Diagnosis> {
        let summary = format!("several of the job's processes work on {}", oom.error.pool);
        oom.is_decisive(oom.siblings, BLAME_SHARE).then(|| Diagnosis::new(KIND, summary, FIX_DEVICE))
    }
}

/// Explains copies of one program that together hold much of the limit. Ranks and DataLoader workers don't count.
fn copies_of_one_program(context: Context, snapshot: &Snapshot, is_wanted: fn(&str) -> bool) -> Option<Diagnosis> {
    let (ceiling, mut programs) = (context.host()?.1, BTreeMap::<&str, Vec<u64>>::new());
    for process in &snapshot.processes {
        let info = context.summary.processes.get(&process.0).filter(|it| !it.worker && it.rank.is_none());
        info.into_iter().for_each(|it| programs.entry(&it.name).or_default().push(process.1));
    }
    // The largest may be the parent of the rest, and the one at fault.
    let others = |sizes: &[u64]| (sizes.iter().sum::<u64>() - sizes.iter().max().unwrap_or(&0)) as f64;
    let is_too_many = |(name, sizes): &(&str, Vec<u64>)| {
        is_wanted(name) && sizes.len() as f64 > MIN_NEW_PROCESSES && others(sizes) >= MIN_WORKERS_SHARE * ceiling
    };
    let (name, sizes) = programs.into_iter().filter(is_too_many).max_by_key(|it| it.1.iter().sum::<u64>())?;
    let (held, fewer) = (size(sizes.iter().sum::<u64>() as f64), (sizes.len() as u32 / REDUCTION_FACTOR).max(1));
    let fix = match COMPILERS.contains(&name) {
        true => format!(
            "compile fewer files at once: set `TORCHINDUCTOR_COMPILE_THREADS={fewer}` for `torch.compile`, or \
             `MAX_JOBS={fewer}` for an extension"
        ),
        false => format!("run fewer of them at once: try {fewer}; or ask for more memory"),
    };
    Some(Diagnosis::new(
        KIND,
        format!("{} copies of {name} run at once, and hold {held} of {}", sizes.len(), size(ceiling)),
        fix,
    ))
}

/// Whether many similar processes hold the memory. Their last rise may be small, as when a killed worker was replaced.
fn is_filled_by_a_process_pool(&SuddenRise { context, ref after, ceiling, .. }: &SuddenRise) -> bool {
    let has_ranks = after.processes.iter().any(|it| context.rank_of(it.0).is_some());
    let largest = after.processes.iter().map(|it| it.1).max().unwrap_or(0) as f64;
    let is_spread = after.own as f64 - largest >= MIN_POOL_SHARE * ceiling && largest < MAX_SHARE_OF_ONE * ceiling;
    is_spread && f64::from(after.count) > MIN_NEW_PROCESSES && !has_ranks && Workers::of(context, after).is_none()
}
