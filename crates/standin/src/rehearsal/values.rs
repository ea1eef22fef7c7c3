//! Which blocks hold values that can be trusted. A new block holds none, until the agent has computed them.

use super::trace::{self, Value};
use crate::system;
use std::cell::Cell;
use std::ops::Range;

const MAX_PARAMETERS: usize = 64;
/// A parameter may be a structure with pointers in it. This many of its words are looked at.
const PARAMETER_WORDS: usize = 32;

thread_local! {
    /// How many of PyTorch's own operations this thread is in. Their kernels' effects are accounted for.
    pub(super) static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static STACK: Range<usize> = system::own_stack();
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_value(address: usize) -> Value {
    trace::lock().block_at(address).map_or(Value::Unknown, |it| it.value)
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_set_value(address: usize, value: Value) {
    trace::lock().block_at(address).into_iter().for_each(|block| block.value = value);
}

/// Marks a collective's output. It is as trustworthy as the input if it was really copied, and unknown otherwise.
pub fn pass_on(from: usize, to: usize, is_copied: bool) {
    if from != to {
        memwarden_set_value(to, if is_copied { memwarden_value(from).min(Value::True) } else { Value::Unknown });
    }
}

/// A kernel of Triton's or of an extension may write to any block that it is given. Its outputs are either new, and so
/// unknown already, or were filled with a constant for it. Those become unknown here.
///
/// CUDA does not say how many parameters there are. Launchers keep them on the stack, so only the stack is read.
pub fn on_launch(parameters: usize) {
    if OPERATIONS.get() > 0 {
        return;
    }
    let mut trace = trace::lock();
    let here = (&raw const parameters) as usize;
    let Some(stack) = STACK.try_with(Range::clone).ok().filter(|it| it.contains(&here)) else { return };
    let stack = here..stack.end;
    let words = |start: usize, count: usize| {
        let addresses = (0..count).map(move |index| start.wrapping_add(index * size_of::<usize>()));
        // SAFETY: each word lies in the part of this thread's stack that is in use.
        addresses
            .take_while(|at| stack.contains(at) && at + size_of::<usize>() <= stack.end)
            .map(|at| unsafe { (at as *const usize).read_unaligned() })
    };
    for parameter in words(parameters, MAX_PARAMETERS).take_while(|it| stack.contains(it)) {
        for word in words(parameter, PARAMETER_WORDS) {
            trace.note_use(word);
            if let Some(block) = trace.block_at(word).filter(|it| it.value == Value::Filled) {
                block.value = Value::Unknown;
            }
        }
    }
}
