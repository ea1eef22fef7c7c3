//! PyTorch's profiler keeps every event until it is stopped.

use super::native_growth::KIND;
use crate::diagnosis::situation::{Part, Remainder, Rule};
use crate::record::finding::CauseKind;

/// The profiler's memory can't be measured, so it is blamed only if this share of a process's growth is unexplained.
const MIN_SHARE: f64 = 0.5;

const FIX: &str = "turn the profiler off, or record a few steps: pass `schedule=torch.profiler.schedule(wait=1, \
                   warmup=1, active=3, repeat=1)` and call its `step()`";

pub struct Profiler;

impl Rule for Profiler {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        rest.confirmed().filter(|it| it.earlier.profiling && it.later.profiling && it.later.stages > 0)?;
        let words = |who: &str, rate: &str| {
            format!("PyTorch's profiler is recording in {who}, which gains {rate} that no variable shows")
        };
        let part = Part { line_with: &["profile("], ..Part::new(KIND, rest.fraction, FIX, words) };
        (rest.fraction >= MIN_SHARE && !rest.is_mostly_shared()).then_some(part)
    }
}
