//! PyTorch's cache has the room for an allocation, but not in one piece.

use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{BLAME_SHARE, DeviceGrowth, DeviceOom, Diagnosis, Rule};
use crate::record::finding::CauseKind;

const KIND: CauseKind = CauseKind::named("fragmentation");
/// For a job that has expandable segments already, or can't have them.
const FIX_SIZES: &str = "pad batches to a few fixed sizes, or run the largest first";
const FIX_STRANDED: &str = "stop the tensors from growing; the allocator's `expandable_segments:True` would only \
    delay the error";

pub struct Fragmentation;

impl Rule for Fragmentation {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn is_leak(&self) -> bool {
        false
    }

    fn device_growth(&self, growth: &DeviceGrowth) -> Vec<Diagnosis> {
        let words =
            |gains| format!("growing tensors leave PyTorch's cache on {} in unusable pieces, {gains}", growth.pool);
        vec![growth.part(KIND, growth.stranded, FIX_STRANDED, words)]
    }

    fn device_waste(&self, oom: &DeviceOom) -> Option<(f64, Diagnosis)> {
        let (error, cached) = (oom.error, oom.error.cached_bytes as f64);
        let request = error.request_bytes? as f64;
        let unmet = if oom.by_fraction { request } else { oom.shortfall };
        let summary = format!(
            "{} of PyTorch's cache on {} is unused, but in pieces too small for the request",
            size(cached),
            error.pool
        );
        let setting = |name| format!("add `expandable_segments:True` to `{name}`");
        let fix = error.allocator_variable.as_ref().map_or(FIX_SIZES.to_owned(), setting);
        (cached >= unmet.max(BLAME_SHARE * oom.limit)).then(|| (cached, Diagnosis::new(KIND, summary, fix)))
    }
}
