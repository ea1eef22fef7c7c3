//! PyTorch caches page-locked host memory, and batches of ever new sizes keep adding to the cache.

use super::native_growth::KIND;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Part, Remainder, Rule};
use crate::record::finding::CauseKind;

/// PyTorch's own counter is exact, so this share of the unexplained growth is enough.
const MIN_SHARE: f64 = 0.5;

const FIX: &str = "pad batches to a few fixed sizes, or set `pin_memory=False`; PyTorch rounds each pinned buffer up \
    to a power of two and caches it";

pub struct PinnedMemory;

impl Rule for PinnedMemory {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed()?;
        let share = growth.share_of(|census| census.pinned).filter(|&share| share > MIN_SHARE * rest.fraction)?;
        let pinned = size(growth.later.pinned? as f64);
        let words =
            move |who: &str, rate: &str| format!("PyTorch's pinned memory in {who} is {pinned}, and gains {rate}");
        Some(Part::new(KIND, share.min(rest.fraction), FIX, words))
    }
}
