//! Errors that stand for a lack of memory.

use super::wording::{self, size};
use super::{Case, Found};
use crate::event::{ADDRESS_SPACE, SHM};
use crate::evidence::{Crash, CrashKind};
use crate::finding::CauseKind;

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

impl Case<'_> {
    pub(super) fn crashed(&self, crash: &Crash, was_forecast: bool) -> Vec<Found> {
        let who = self.who(crash.pid);
        let limit = |pool| self.summary.pool(pool).map(|pool| size(pool.limit_bytes as f64));
        let (kind, summary, fix) = match crash.kind {
            CrashKind::SharedMemoryFull => {
                let of_size = limit(SHM).map(|bytes| format!(" ({bytes})")).unwrap_or_default();
                let summary =
                    format!("{who} failed for want of room in /dev/shm{of_size}, through which workers pass batches");
                (CauseKind::SharedMemory, summary, wording::FIX_SHM_SIZE)
            }
            CrashKind::TooManySharedTensors => {
                let summary =
                    format!("{who} ran out of file descriptors: each live tensor from a worker keeps one open");
                (CauseKind::SharedMemory, summary, wording::FIX_SHARED_TENSORS)
            }
            CrashKind::TooManyOpenFiles => (
                CauseKind::Unknown,
                format!("{who} ran out of file descriptors, not of memory"),
                wording::FIX_OPEN_FILES,
            ),
            CrashKind::AllocationRefused => {
                let under =
                    limit(ADDRESS_SPACE).map(|bytes| format!(" under `ulimit -v` ({bytes})")).unwrap_or_default();
                match self.judge.pace().latest().filter(|progress| progress.step > 1) {
                    Some(_) => {
                        (CauseKind::Spike, format!("{who} was refused an allocation{under}"), wording::FIX_SPIKE)
                    }
                    None => {
                        (CauseKind::TooLarge, format!("{who} was refused an allocation{under}"), wording::FIX_TOO_LARGE)
                    }
                }
            }
        };
        // After steady growth, the allocation that failed was only the last straw.
        let mut found = if was_forecast { self.growth() } else { Vec::new() };
        found.retain(|it| it.cause.kind != CauseKind::Unknown && it.cause.share.is_none_or(|share| share >= 0.5));
        if found.is_empty() {
            let kind =
                if was_forecast && crash.kind == CrashKind::AllocationRefused { CauseKind::Unknown } else { kind };
            found.push(self.found(kind, summary, fix, None, Some(crash.pid)).at(crash.site.clone()));
            if crash.kind == CrashKind::SharedMemoryFull {
                SHM.clone_into(&mut found[0].cause.pool);
            }
        }
        found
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
