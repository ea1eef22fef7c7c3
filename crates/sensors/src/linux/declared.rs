//! A limit on the job alone that the kernel doesn't show: `--limit`, or Slurm's where it is enforced by polling.

use super::host::HYSTERESIS;
use super::tree::TreeUsage;
use crate::reading::Reading;
use crate::slurm::slurm_limit;
use std::sync::Arc;

pub struct DeclaredLimit {
    bytes: u64,
    source: Arc<str>,
    is_tightest: bool,
    /// The kernel's pool before the job had grown.
    baseline: Option<Reading>,
}

impl DeclaredLimit {
    /// A bare interpreter takes more. Less than this is a number of megabytes that lacks its unit.
    pub const MIN_BYTES: u64 = 8 << 20;

    pub fn given_or_slurms(given: Option<u64>) -> Option<Self> {
        let slurms = || slurm_limit(|name| std::env::var(name).ok());
        let (bytes, source) =
            given.filter(|bytes| *bytes >= Self::MIN_BYTES).map(|bytes| (bytes, "--limit")).or_else(slurms)?;
        Some(Self { bytes, source: source.into(), is_tightest: false, baseline: None })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The job's own use against this limit; `None` where the kernel's limit leaves less room.
    pub fn reading(&mut self, kernels: &Reading, job: &TreeUsage) -> Option<Reading> {
        let weight = if self.is_tightest { HYSTERESIS } else { 1.0 };
        let reading = (self.bytes < kernels.limit_bytes).then(|| self.job_reading(kernels, job));
        let reading = reading.filter(|it| weight * it.headroom() as f64 <= kernels.headroom() as f64);
        self.is_tightest = reading.is_some();
        reading
    }

    /// The job's own use. Adding up resident sizes counts shared pages many times, so the processes give only a lower
    /// and an upper bound. The growth of the kernel's pool picks a value between them.
    pub fn job_reading(&mut self, kernels: &Reading, job: &TreeUsage) -> Reading {
        self.baseline.take_if(|baseline| baseline.limit_source != kernels.limit_source);
        let before_job = || Reading { used_bytes: kernels.used_bytes.saturating_sub(job.own), ..kernels.clone() };
        let baseline = self.baseline.get_or_insert_with(before_job);
        let new_shared = kernels.shared_bytes.saturating_sub(baseline.shared_bytes);
        // On a whole machine, shared memory that no process of the job maps may be anybody's.
        let ours = if &*kernels.limit_source == "machine" { new_shared.min(job.total_mapped) } else { new_shared };
        let shared_bytes = ours.max(job.max_mapped);
        let grown = kernels.used_bytes.saturating_sub(baseline.used_bytes + new_shared);
        let used_bytes = grown.clamp(job.own, job.own + job.maybe_copied) + shared_bytes;
        let (limit_bytes, limit_source) = (self.bytes, self.source.clone());
        Reading { limit_bytes, limit_source, used_bytes, shared_bytes, ..Reading::default() }
    }
}
