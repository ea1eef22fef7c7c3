//! Memory-backed files and shared segments pile up, or `/dev/shm` is too small for the workers' batches.

use crate::common::pool::PoolId;
use crate::diagnosis::situation::words::{count, size};
use crate::diagnosis::situation::{
    Context, Crashed, Diagnosis, HostGrowth, Part, Remainder, Rule, SuddenRise, Workers,
};
use crate::record::evidence::{Census, CrashKind, Snapshot};
use crate::record::finding::CauseKind;

const KIND: CauseKind = CauseKind::named("shared_memory");

const FIX_FILES: &str =
    "remove the files when done, or write them to a disk: files in a memory-backed directory count against the limit";
const FIX_MAPPED: &str = "`.clone()` what you keep from a worker's batches, and close shared segments when done";
const FIX_SHM_SIZE: &str = "enlarge /dev/shm (`docker run --shm-size=8g`, or an `emptyDir` with `medium: Memory`), or \
                            lower `num_workers` or `prefetch_factor`";
const FIX_DESCRIPTORS: &str = "`.clone()` what you keep from a worker's batches, or raise `ulimit -n`";

pub struct SharedMemory;

impl Rule for SharedMemory {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn host_growth(&self, growth: &HostGrowth, _: f64) -> Vec<Diagnosis> {
        let part = |place: &str, fix: &str| {
            growth.part(KIND, growth.rates.shared, fix, |gains| format!("{place} gains {gains}"))
        };
        vec![diagnose(growth.context, growth.rates.last, part)]
    }

    /// Waits for a thorough census, because that may find a holder, which is a more useful answer.
    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let searched = rest.censuses.is_none_or(|it| it.confirmed && it.later.stages >= Census::LIBRARY_STAGE);
        let words = |who: &str, rate: &str| format!("{who} maps ever more shared memory, gaining {rate}");
        (rest.is_mostly_shared() && searched).then(|| Part::new(KIND, rest.fraction, FIX_MAPPED, words))
    }

    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        let filled = |place: &str, fix: &str| Diagnosis::new(KIND, format!("{place} filled the limit"), fix);
        rise.is_mostly(rise.gain(|it| it.shared)).then(|| diagnose(rise.context, &rise.after, filled))
    }

    fn crash(&self, crashed: &Crashed) -> Option<Diagnosis> {
        let who = crashed.who();
        match crashed.crash.kind {
            CrashKind::SharedMemoryFull => {
                let size = crashed.limit(&PoolId::Shm).map(|size| format!(" ({size})")).unwrap_or_default();
                let summary = format!("{who} ran out of room in /dev/shm{size}, through which workers pass batches");
                let mut diagnosis = Diagnosis::new(KIND, summary, FIX_SHM_SIZE);
                diagnosis.cause.pool = PoolId::Shm;
                Some(diagnosis)
            }
            CrashKind::TooManySharedTensors => {
                let summary =
                    format!("{who} ran out of file descriptors: each live tensor from a worker keeps one open");
                Some(Diagnosis::new(KIND, summary, FIX_DESCRIPTORS))
            }
            _ => None,
        }
    }
}

/// Calls `with` with the location of the shared memory and the fix. A DataLoader's batches are not in any directory.
fn diagnose(context: Context, snapshot: &Snapshot, with: impl Fn(&str, &str) -> Diagnosis) -> Diagnosis {
    let bytes = size(snapshot.shared as f64);
    if let Some(it) = context.shm_directory(snapshot) {
        let (files, held) = (count(it.count, "file"), size(it.bytes as f64));
        with(&format!("shared memory ({files} in {} holding {held})", it.name), FIX_FILES)
    } else if let Some(workers) = Workers::of(context, snapshot)
        && let Some(fix) = workers.fewer_batches()
    {
        workers.point(with(&format!("shared memory ({bytes}, where DataLoader workers queue their batches)"), &fix))
    } else {
        with(&format!("shared memory ({bytes}, in segments or memory-backed files)"), FIX_FILES)
    }
}
