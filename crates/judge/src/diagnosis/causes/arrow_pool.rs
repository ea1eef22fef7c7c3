//! Arrow's own memory pool grows, in buffers that its readers keep and no Python object shows.

use super::native_growth::KIND;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{Part, Remainder, Rule};
use crate::record::finding::CauseKind;

/// Arrow's own counter is exact, so this share of the unexplained growth is enough.
const MIN_SHARE: f64 = 0.5;

const FIX: &str = "pyarrow's readers keep what they read ahead: open a `ParquetFile` with `pre_buffer=False`, and scan \
                   a dataset with `batch_readahead=1, fragment_readahead=1`";

pub struct ArrowPool;

impl Rule for ArrowPool {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed()?;
        // The pool also counts tables that a variable keeps, and those have already been reported.
        let named = 1.0 - rest.fraction;
        let share =
            growth.share_of(|census| census.arrow).filter(|&share| share - named > MIN_SHARE * rest.fraction)?;
        let held = size(growth.later.arrow? as f64);
        let words = move |who: &str, rate: &str| format!("Arrow's memory pool in {who} is {held}, and gains {rate}");
        let line_with = &["iter_batches(", "to_batches("];
        Some(Part { line_with, ..Part::new(KIND, share.min(rest.fraction), FIX, words) })
    }
}
