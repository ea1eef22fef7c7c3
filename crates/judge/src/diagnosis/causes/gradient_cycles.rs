//! After `backward(create_graph=True)`, an input and its gradient keep each other alive. The cycle is inside PyTorch,
//! where neither a census nor the garbage collector can see it.

use super::retained_graph::KIND;
use crate::diagnosis::situation::{Part, Remainder, Rule};
use crate::record::finding::CauseKind;

/// The leaked graphs can't be measured, so they are blamed only if this share of a process's growth is unexplained.
const MIN_SHARE: f64 = 0.5;

const FIX: &str = "take the gradient with `torch.autograd.grad(loss, inputs, create_graph=True)` in place of \
    `backward`, or set each input's `.grad = None` after use";

pub struct GradientCycles;

impl Rule for GradientCycles {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let growth = rest.confirmed().filter(|it| it.is_thorough())?;
        let words = |who: &str, rate: &str| {
            format!(
                "an input's `.grad` in {who} has a graph that refers back to the input; the process gains {rate} \
                 that no variable holds"
            )
        };
        let part = Part { line_with: &["create_graph=True"], ..Part::new(KIND, rest.fraction, FIX, words) };
        let was_seen = growth.earlier.cyclic_gradient || growth.later.cyclic_gradient;
        (was_seen && rest.fraction >= MIN_SHARE && !rest.is_mostly_shared()).then_some(part)
    }
}
