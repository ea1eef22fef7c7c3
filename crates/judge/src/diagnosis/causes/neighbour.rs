//! Another program takes memory under the same limit, or on the same device.

use crate::diagnosis::situation::words::{count, size};
use crate::diagnosis::situation::{
    BLAME_SHARE, Context, DeviceGrowth, DeviceOom, Diagnosis, HostGrowth, Rule, SuddenRise,
};
use crate::record::evidence::{Group, Snapshot, Survey};
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = CauseKind::named("neighbour");

/// If the job's forked processes can't have copied even this share of the unseen growth, other programs caused it.
const MIN_COPYABLE_SHARE: f64 = 0.3;
/// Otherwise the surveys must show other programs gaining this share of it.
const MIN_SURVEYED_SHARE: f64 = 0.5;
/// Up to this many programs are named, each with at least this share of the largest one's memory.
const MAX_NAMED: usize = 3;
const MIN_NAMED_SHARE: f64 = 0.1;

const FIX: &str = "end or move the other programs, or give the job a limit of its own";
const FIX_DEVICE: &str = "pick a free device with `CUDA_VISIBLE_DEVICES`, or end the other processes";

pub struct Neighbour;

impl Rule for Neighbour {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn claims_unseen_growth(&self, HostGrowth { context, rates }: &HostGrowth) -> bool {
        let copyable = rates.last.maybe_copied as f64 >= MIN_COPYABLE_SHARE * rates.unseen * context.window.seconds();
        let surveyed = context.survey_rate(|survey| Some(surveyed_bytes(survey)));
        !copyable || surveyed.is_some_and(|rate| rate > MIN_SURVEYED_SHARE * rates.unseen)
    }

    fn host_growth(&self, growth: &HostGrowth, unseen: f64) -> Vec<Diagnosis> {
        let words = |gains| format!("memory outside the job{} gains {gains}", names(growth.context));
        vec![growth.part(KIND, unseen, FIX, words)]
    }

    fn sudden_rise(&self, rise: &SuddenRise) -> Option<Diagnosis> {
        let others = |it: &Snapshot| it.used as f64 - it.own as f64 - it.shared as f64 - it.kernel as f64;
        let at_death = rise.context.evidence.surveys.last().filter(|(t, _)| *t >= rise.context.window.until);
        let surveyed = at_death.map_or(0, |(_, survey)| surveyed_bytes(survey)) as f64;
        let bytes =
            (others(&rise.after) - rise.after.maybe_copied as f64).max(surveyed) - others(&rise.before).max(0.0);
        let summary = format!("memory outside the job{} took {} of the limit", names(rise.context), size(bytes));
        rise.is_mostly(bytes).then(|| Diagnosis::new(KIND, summary, FIX))
    }

    fn device_growth(&self, growth: &DeviceGrowth) -> Vec<Diagnosis> {
        // Without process ids, the job's share can be told from other programs' only by a fresh report of its
        // allocators.
        let is_reported = !growth.latest.allocators.is_empty() && !growth.latest.stale;
        let Some(shares) = growth.latest.shares.filter(|shares| !shares.inferred || is_reported) else {
            return Vec::new();
        };
        let held = size(shares.others as f64);
        let words = |gains| format!("other processes hold {held} of {}, and gain {gains}", growth.pool);
        vec![growth.part(KIND, growth.others, FIX_DEVICE, words)]
    }

    fn device_waste(&self, oom: &DeviceOom) -> Option<(f64, Diagnosis)> {
        let bytes = oom.shares.others as f64;
        let summary = format!("other processes hold {}{} of {}", oom.about(), size(bytes), oom.error.pool);
        oom.is_decisive(bytes, BLAME_SHARE).then(|| (bytes, Diagnosis::new(KIND, summary, FIX_DEVICE)))
    }
}

fn surveyed_bytes(survey: &Survey) -> u64 {
    survey.neighbours.iter().fold(0, |total, group| total.saturating_add(group.bytes))
}

/// ` (python: 3.00 GiB in 12 processes)`.
fn names(context: Context) -> String {
    let groups = context.evidence.latest_survey().map_or(&[][..], |survey| &survey.neighbours);
    let notable = groups.iter().filter(|group| group.bytes as f64 >= MIN_NAMED_SHARE * groups[0].bytes as f64);
    let words = |it: &Group| format!("{}: {} in {}", it.name, size(it.bytes as f64), count(it.count, "process"));
    let named: Vec<_> = notable.take(MAX_NAMED).map(words).collect();
    if named.is_empty() { String::new() } else { format!(" ({})", named.join("; ")) }
}
