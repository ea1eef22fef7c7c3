//! Host errors that stand for a lack of memory.

use super::advice;
use super::context::Context;
use super::result::Diagnosis;
use super::words::size;
use crate::common::pool::PoolId;
use crate::record::evidence::{Crash, CrashKind};
use crate::record::finding::CauseKind;

/// Classifies an uncaught exception by its text and the files of its frames.
pub fn crash_kind<'a>(text: &str, mut files: impl Iterator<Item = &'a str>) -> Option<CrashKind> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let no_space = says(&["No space left on device"]) && says(&["</torch_", "/dev/shm"]);
    if no_space || says(&["Bus error", "unable to allocate shared memory"]) && says(&["shared memory"]) {
        Some(CrashKind::SharedMemoryFull)
    } else if says(&["Too many open files", "received 0 items of ancdata"]) {
        let sharing = says(&["ancdata", "sharing strategy", "</torch_", "workers"])
            || files.any(|file| file.contains("torch/multiprocessing") || file.contains("torch/utils/data"));
        Some(if sharing { CrashKind::TooManySharedTensors } else { CrashKind::TooManyOpenFiles })
    } else {
        let refused = text.lines().any(|line| line.starts_with("MemoryError") || line.contains("\\nMemoryError"))
            || says(&["DefaultCPUAllocator: can't allocate", "std::bad_alloc", "Cannot allocate memory"]);
        refused.then_some(CrashKind::AllocationRefused)
    }
}

pub struct Crashed<'a> {
    pub context: Context<'a>,
    pub crash: &'a Crash,
    /// Growth had been forecast, so the allocation that failed may be only the last of many.
    pub was_forecast: bool,
}

impl Crashed<'_> {
    pub fn who(&self) -> String {
        self.context.who(self.crash.pid)
    }

    pub fn limit(&self, pool: &PoolId) -> Option<String> {
        self.context.summary.pool(pool).map(|pool| size(pool.limit_bytes as f64))
    }

    /// Describes the crash if it was a refused allocation.
    pub fn refusal(&self) -> Option<String> {
        let under = self.limit(&PoolId::AddressSpace).map(|size| format!(" under `ulimit -v` ({size})"));
        let words = || format!("{} was refused an allocation{}", self.who(), under.unwrap_or_default());
        (self.crash.kind == CrashKind::AllocationRefused).then(words)
    }

    pub fn diagnosis(&self, kind: CauseKind, summary: String, usual_fix: &str) -> Diagnosis {
        advice::at_site(
            self.context,
            Some(self.crash.pid),
            self.crash.site.as_ref(),
            Diagnosis::new(kind, summary, usual_fix),
        )
    }

    /// Whether the job had finished a whole step before the crash.
    pub fn had_stepped(&self) -> bool {
        self.context.alerts.pace().latest().is_some_and(|progress| progress.step > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_memory_errors_are_kept() {
        let kind = |text| crash_kind(text, std::iter::empty());
        assert_eq!(kind("MemoryError: "), Some(CrashKind::AllocationRefused));
        assert_eq!(kind("OSError: Too many open files"), Some(CrashKind::TooManyOpenFiles));
        assert_eq!(kind("OSError: No space left on device"), None);
        assert_eq!(kind("OutOfMemoryError: CUDA out of memory. Tried to allocate"), None);
    }
}
