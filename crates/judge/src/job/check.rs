//! The conditions of `memwarden check`.

use crate::Outcome;
use crate::common::pool::PoolId;
use crate::common::size::format_size;
use crate::job::{Job, Run, leak};
use crate::summary::timeline::{Growth, JobPeak};

/// Healthy runs of one job differ by a few percent.
pub const DEFAULT_TOLERANCE: f64 = 0.1;
/// Allocators' arenas and threads' stacks move a small job's peak by this much between runs.
const NOISE: u64 = 32 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub holds: bool,
    pub evidence: String,
}

/// The peak of a job that was cut short says nothing of what it needs.
pub fn ran_to_its_end(job: &Job) -> bool {
    job.nodes.iter().map(|node| &node.run.summary).all(|summary| {
        // `attach` sees that a job ended, and never how.
        let seen_from_outside =
            summary.attached && !summary.detached && summary.end.is_some() && summary.outcome == Outcome::Unknown;
        summary.outcome == Outcome::Completed || seen_from_outside
    })
}

/// Fails if any process of the job was killed, even one that the command outlived.
pub fn oom_kill(job: &Job) -> Option<Finding> {
    let evidence = "the kernel killed one of the job's processes for lack of memory".to_owned();
    let any = job.nodes.iter().any(|node| node.run.summary.last_kill.is_some());
    (any && ran_to_its_end(job)).then_some(Finding { holds: false, evidence })
}

/// Spilling fails no check by itself. What was spilled counts in every peak.
pub fn spill(job: &Job) -> Option<Finding> {
    let spills = || job.nodes.iter().filter_map(|node| node.run.summary.spill.as_ref());
    let to_disk = spills().map(|spill| spill.peak_bytes).max().filter(|peak| *peak > 0);
    let from_device = spills().flat_map(|spill| spill.device_peak_bytes.values().copied()).max();
    let parts = [
        to_disk.map(|peak| format!("up to {} was spilled to disk, and counts in the host's peak", format_size(peak))),
        from_device.map(|peak| format!("up to {} was spilled from a device to the host", format_size(peak))),
    ];
    let evidence = parts.into_iter().flatten().collect::<Vec<_>>().join("; ");
    (!evidence.is_empty()).then_some(Finding { holds: true, evidence })
}

/// A pool's highest peak on any node.
pub fn peak(job: &Job, pool: &PoolId) -> Option<JobPeak> {
    let of = |run: &Run| match pool {
        PoolId::Host => run.timeline.job_peak(&run.summary),
        _ => Some(JobPeak { bytes: run.summary.pool(pool)?.peak_bytes, estimated: false }),
    };
    job.nodes.iter().filter_map(|node| of(node.run)).max_by_key(|peak| peak.bytes)
}

fn shown(peak: JobPeak) -> String {
    let caveat = if peak.estimated { " (estimated: other programs shared the memory)" } else { "" };
    format!("{}{caveat}", format_size(peak.bytes))
}

pub fn max_peak(job: &Job, max_bytes: u64) -> Finding {
    let Some(peak) = peak(job, &PoolId::Host) else {
        return Finding { holds: false, evidence: "the recording has no reading of host memory".to_owned() };
    };
    let holds = peak.bytes <= max_bytes;
    let side = if holds { "within" } else { "above" };
    Finding { holds, evidence: format!("host peaked at {}, {side} {}", shown(peak), format_size(max_bytes)) }
}

pub fn no_leak(job: &Job) -> Finding {
    for node in &job.nodes {
        // Shared memory is counted in the host pool too, where other programs' is told apart.
        let mut pools = node.pools.iter().filter(|pool| pool.name != PoolId::Shm);
        if let Some(evidence) = pools.find_map(|pool| leak(node.run, &pool.name)) {
            let place = if job.nodes.len() > 1 { format!("on {}, ", node.node) } else { String::new() };
            return Finding { holds: false, evidence: place + &evidence };
        }
    }
    let evidence = match job.focus().timeline.growth(&PoolId::Host, &job.focus().summary) {
        Growth::TooShort => "no growth was seen, but the run is too short to show any",
        _ => "no steady growth after warming up",
    };
    Finding { holds: true, evidence: evidence.to_owned() }
}

/// One finding for the host, and one for each device that both runs used.
pub fn against_baseline(job: &Job, baseline: &Job, tolerance: f64) -> Vec<Finding> {
    let devices = job.summary.pools.iter().map(|pool| &pool.name).filter(|pool| pool.is_device());
    let compare = |pool: &PoolId| {
        let Some((now, before)) = peak(job, pool).zip(peak(baseline, pool)) else {
            let evidence = "one of the recordings has no reading of host memory".to_owned();
            return (*pool == PoolId::Host).then_some(Finding { holds: false, evidence });
        };
        let allowed = before.bytes.saturating_add(((before.bytes as f64 * tolerance) as u64).max(NOISE));
        let change = 100.0 * (now.bytes as f64 / before.bytes.max(1) as f64 - 1.0);
        let (size, max_bytes) = (format_size(before.bytes), format_size(allowed));
        let evidence = format!(
            "{pool} peaked at {}, {change:+.1}% from the baseline's {size}; the check allows up to {max_bytes}",
            shown(now)
        );
        Some(Finding { holds: now.bytes <= allowed, evidence })
    };
    [&PoolId::Host].into_iter().chain(devices).filter_map(compare).collect()
}
