//! Ranks that work on other devices have opened a context on this one.

use crate::diagnosis::situation::words::{count, size};
use crate::diagnosis::situation::{BLAME_SHARE, DeviceOom, Diagnosis, Rule};
use crate::diagnosis::waste::{FIX_STRAYS as FIX, STRAY_CONTEXT as KIND};
use crate::record::finding::CauseKind;

/// Stray contexts are pure waste, so this small share of the limit is enough to blame them.
const MIN_SHARE: f64 = 0.01;

pub struct StrayContext;

impl Rule for StrayContext {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn device_waste(&self, oom: &DeviceOom) -> Option<(f64, Diagnosis)> {
        let (bytes, contexts) = (oom.shares.strays as f64, count(oom.shares.stray_count.into(), "context"));
        let (pool, about, held) = (&oom.error.pool, oom.about(), size(bytes));
        let summary =
            format!("the job's processes that work on other devices keep {contexts} on {pool}, {about}{held}");
        let known = oom.is_decisive(bytes, MIN_SHARE).then(|| (bytes, Diagnosis::new(KIND, summary, FIX)));
        known.or_else(|| {
            let bytes = oom.unreported_ranks() as f64;
            let summary = format!("other ranks keep {} on {pool}", size(bytes));
            oom.is_decisive(bytes, BLAME_SHARE).then(|| (bytes, Diagnosis::new(KIND, summary, FIX)))
        })
    }
}
