//! glibc keeps memory that the job has freed, because small live blocks pin the heap around it.

use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Part, Remainder, Rule};
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = CauseKind::named("allocator_retention");

/// The heap's free memory must gain this share of the unexplained growth. The share is higher after a quick census,
/// which does not rule out libraries.
const MIN_SHARE: f64 = 0.6;
const MIN_SHARE_AFTER_QUICK_CENSUS: f64 = 0.8;
/// If the heap's free memory gains far more than the process did, a lot was freed at once, as by a garbage collection.
const MAX_SHARE: f64 = 2.0;

pub struct AllocatorRetention;

impl Rule for AllocatorRetention {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed()?;
        let min_share = if growth.is_thorough() { MIN_SHARE } else { MIN_SHARE_AFTER_QUICK_CENSUS };
        let share = growth
            .share_of(|census| census.malloc_free)
            .filter(|&it| it > min_share * rest.fraction && it < MAX_SHARE)?;
        let free = size(growth.later.malloc_free? as f64);
        let words =
            move |who: &str, rate: &str| format!("glibc keeps {free} of freed memory in {who}, and gains {rate}");
        let fix = format!(
            "call `memwarden.empty_cache()` {}, which trims the heap; or set `MALLOC_MMAP_THRESHOLD_=16384` (slower), \
             or preload jemalloc",
            growth.cleanup_schedule()
        );
        Some(Part::new(KIND, share.min(rest.fraction), fix, words))
    }
}
