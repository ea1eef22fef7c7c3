//! The host's growth as seen from outside, split among processes and kinds of page.

use super::context::Context;
use super::result::Diagnosis;
use crate::common::growth::floor_rate;
use crate::record::evidence::{ProcessUse, Snapshot};
use crate::record::finding::CauseKind;

/// Fewer new processes than this may be helpers that come and go.
const MIN_NEW_PROCESSES: f64 = 2.5;
/// While the number of processes rises, a process is new if it is in less than this share of the snapshots.
const MIN_PRESENCE: f64 = 0.8;
/// Many processes may map the same pages, so a process is blamed for new shared memory only if it maps this share of
/// it.
const MIN_MAPPED_SHARE: f64 = 0.5;
/// A process's growth is noise if it is below this share of the fastest one's, or of the average for a process.
const MIN_GROWER_SHARE: f64 = 0.1;
/// Workers that start together are all there by this share of the window.
const STARTED_BY: f64 = 0.25;

pub struct Grower {
    pub pid: u32,
    pub rate: f64,
    /// The part of `rate` that is shared memory which it maps.
    pub shared_rate: f64,
}

/// Rates, in bytes a second.
pub struct Breakdown<'a> {
    pub total: f64,
    /// Fastest first.
    pub growers: Vec<Grower>,
    /// The growth that comes from a rising number of processes.
    pub new_processes: f64,
    /// New processes kept starting. This is false for workers that all start at the beginning of the window.
    pub piling_up: bool,
    /// Shared memory that no process of the job maps.
    pub shared: f64,
    pub kernel: f64,
    /// What the sizes of the job's processes don't show: copied pages, or other programs.
    pub unseen: f64,
    pub first: &'a Snapshot,
    pub last: &'a Snapshot,
}

impl<'a> Breakdown<'a> {
    /// `None` if the host did not grow.
    pub fn of(context: Context<'a>) -> Option<Self> {
        let snapshots = context.evidence.snapshots_in(context.window);
        let (first, last) = (&snapshots.first()?.1, &snapshots.last()?.1);
        let series = |value: &dyn Fn(&Snapshot) -> Option<u64>| -> Vec<(f64, f64)> {
            snapshots.iter().filter_map(|(t, snapshot)| Some((*t, value(snapshot)? as f64))).collect()
        };
        let rate_of = |value: &dyn Fn(&Snapshot) -> u64| floor_rate(&series(&|snapshot| Some(value(snapshot))));
        let (mut total, own) = (rate_of(&|it| it.used), rate_of(&|it| it.own));
        let (mut shared, mut kernel) = (rate_of(&|it| it.shared), rate_of(&|it| it.kernel));
        if context.job_only {
            let mapped = rate_of(&|it| it.processes.iter().map(|process| process.2).max().unwrap_or(0));
            let copied = rate_of(&|it| it.maybe_copied).min(total - own - shared);
            (shared, kernel) = (shared.min(mapped).max(0.0), 0.0);
            total = own + shared + copied.max(0.0);
        }
        let total = Some(total).filter(|&total| total > 0.0)?;
        let more_processes = rate_of(&|it| it.count.into()) * context.window.seconds() >= MIN_NEW_PROCESSES;

        let mut growers = Vec::new();
        let mut unmapped = shared.max(0.0);
        for &ProcessUse(pid, ..) in &last.processes {
            let of = |snapshot: &Snapshot| snapshot.processes.iter().find(|process| process.0 == pid).copied();
            let sizes = series(&|snapshot| Some(of(snapshot)?.1));
            // A new process appears at its full size, and that is not growth of the process.
            if more_processes && (sizes.len() as f64) < MIN_PRESENCE * snapshots.len() as f64 {
                continue;
            }
            let mapped = floor_rate(&series(&|snapshot| Some(of(snapshot)?.2)));
            let shared_rate = if mapped > MIN_MAPPED_SHARE * shared { mapped.clamp(0.0, unmapped) } else { 0.0 };
            unmapped -= shared_rate;
            growers.push(Grower { pid, rate: floor_rate(&sizes).max(0.0) + shared_rate, shared_rate });
        }
        let of_growers: f64 = growers.iter().map(|grower| grower.rate - grower.shared_rate).sum();
        growers.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        let fastest = growers.first().map_or(0.0, |grower| grower.rate);
        let even_part = total / growers.len() as f64;
        growers.retain(|grower| grower.rate > MIN_GROWER_SHARE * fastest.max(even_part));
        let new_processes = if more_processes { (own - of_growers).max(0.0) } else { 0.0 };
        let unseen = (total - own.max(0.0) - shared.max(0.0) - kernel.max(0.0)).max(0.0);
        let early = &snapshots[(STARTED_BY * snapshots.len() as f64) as usize].1;
        let piling_up = f64::from(last.count) - f64::from(first.count) >= MIN_NEW_PROCESSES && last.count > early.count;
        Some(Self { total, growers, new_processes, piling_up, shared: unmapped, kernel, unseen, first, last })
    }
}

pub struct HostGrowth<'a> {
    pub context: Context<'a>,
    pub rates: &'a Breakdown<'a>,
}

impl HostGrowth<'_> {
    /// A cause of `rate` bytes a second. `words` is given that rate and its share of the growth.
    pub fn part(&self, kind: CauseKind, rate: f64, fix: &str, words: impl FnOnce(String) -> String) -> Diagnosis {
        let summary = words(self.context.rate_and_share(rate, self.rates.total));
        Diagnosis::new(kind, summary, fix).with_share(rate / self.rates.total)
    }
}
