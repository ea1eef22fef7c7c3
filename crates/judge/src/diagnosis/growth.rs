//! Splitting the host's growth, as seen from outside, among processes and kinds of page.

use super::Evidence;
use crate::evidence::{ProcessUse, Snapshot};

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub since: f64,
    pub until: f64,
}

impl Window {
    pub fn seconds(self) -> f64 {
        self.until - self.since
    }
}

pub struct Grower {
    pub pid: u32,
    pub rate: f64,
    /// The part of `rate` that is shared memory which it maps.
    pub shared_rate: f64,
}

/// Rates, in bytes a second.
pub struct Growth<'a> {
    pub total: f64,
    /// Fastest first.
    pub growers: Vec<Grower>,
    /// From a rising number of processes.
    pub arrivals: f64,
    /// Processes went on arriving. Workers that all start as the window opens do not.
    pub piling_up: bool,
    /// Shared memory that no process of the job maps.
    pub shared: f64,
    pub kernel: f64,
    /// What the sizes of the job's processes don't show: copied pages, or other programs.
    pub unseen: f64,
    pub first: &'a Snapshot,
    pub last: &'a Snapshot,
}

impl<'a> Growth<'a> {
    pub fn of(evidence: &'a Evidence, window: Window) -> Option<Self> {
        let snapshots = &evidence.snapshots;
        let index = |limit| snapshots.partition_point(|(t, _)| *t < limit);
        let snapshots = snapshots.get(index(window.since)..index(window.until))?;
        let (first, last) = (&snapshots.first()?.1, &snapshots.last()?.1);
        let series = |value: &dyn Fn(&Snapshot) -> Option<u64>| -> Vec<(f64, f64)> {
            snapshots.iter().filter_map(|(t, snapshot)| Some((*t, value(snapshot)? as f64))).collect()
        };
        let rate_of = |value: &dyn Fn(&Snapshot) -> u64| floor_rate(&series(&|snapshot| Some(value(snapshot))));
        let (mut total, own) = (rate_of(&|it| it.used), rate_of(&|it| it.own));
        let (mut shared, mut kernel) = (rate_of(&|it| it.shared), rate_of(&|it| it.kernel));
        if evidence.job_only {
            let mapped = rate_of(&|it| it.processes.iter().map(|process| process.2).max().unwrap_or(0));
            let copied = rate_of(&|it| it.maybe_copied).min(total - own - shared);
            (shared, kernel) = (shared.min(mapped).max(0.0), 0.0);
            total = own + shared + copied.max(0.0);
        }
        let total = Some(total).filter(|&total| total > 0.0)?;
        let more_processes = rate_of(&|it| it.count.into()) * window.seconds() >= 2.5;

        let mut growers = Vec::new();
        let mut unmapped = shared.max(0.0);
        for &ProcessUse(pid, ..) in &last.processes {
            let of = |snapshot: &Snapshot| snapshot.processes.iter().find(|process| process.0 == pid).copied();
            let sizes = series(&|snapshot| Some(of(snapshot)?.1));
            // A newcomer's size is its arrival, and no growth of its own.
            if more_processes && sizes.len() * 10 < snapshots.len() * 8 {
                continue;
            }
            let mapped = floor_rate(&series(&|snapshot| Some(of(snapshot)?.2)));
            let shared_rate = if mapped > 0.5 * shared { mapped.clamp(0.0, unmapped) } else { 0.0 };
            unmapped -= shared_rate;
            growers.push(Grower { pid, rate: floor_rate(&sizes).max(0.0) + shared_rate, shared_rate });
        }
        let of_growers: f64 = growers.iter().map(|grower| grower.rate - grower.shared_rate).sum();
        growers.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        let fastest = growers.first().map_or(0.0, |grower| grower.rate);
        let count = growers.len() as f64;
        growers.retain(|grower| grower.rate > 0.1 * fastest && grower.rate * count > 0.1 * total);
        let arrivals = if more_processes { (own - of_growers).max(0.0) } else { 0.0 };
        let unseen = (total - own.max(0.0) - shared.max(0.0) - kernel.max(0.0)).max(0.0);
        let piling_up = last.count >= first.count + 3 && last.count > snapshots[snapshots.len() / 4].1.count;
        Some(Self { total, growers, arrivals, piling_up, shared: unmapped, kernel, unseen, first, last })
    }
}

/// How fast a series' floor rises: its median slope, taken again through the points that lie below that line,
/// since peaks inside a step only ever add.
fn floor_rate(series: &[(f64, f64)]) -> f64 {
    let rough = median_slope(series);
    if series.len() < 8 {
        return rough;
    }
    let height = |point: &(f64, f64)| point.1 - rough * point.0;
    let lowest = |part: &[(f64, f64)]| part.iter().copied().min_by(|a, b| height(a).total_cmp(&height(b)));
    median_slope(&series.chunks(series.len().div_ceil(6)).filter_map(lowest).collect::<Vec<_>>())
}

/// Theil and Sen's estimate, over pairs at least a third of the series apart.
fn median_slope(series: &[(f64, f64)]) -> f64 {
    let gap = (series.len() / 3).max(1);
    let stride = series.len() / 24 + 1;
    let pairs =
        series.iter().enumerate().step_by(stride).flat_map(|(index, a)| {
            series.iter().skip(index + gap).step_by(stride).map(move |b| (b.1 - a.1) / (b.0 - a.0))
        });
    let mut slopes: Vec<f64> = pairs.filter(|slope| slope.is_finite()).collect();
    slopes.sort_by(f64::total_cmp);
    slopes.get(slopes.len() / 2).copied().unwrap_or(0.0)
}
