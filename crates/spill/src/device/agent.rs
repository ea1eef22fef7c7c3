//! Calling the Python agent from inside PyTorch's allocator.
//!
//! The caller holds the allocator's lock, which a thread that has the GIL may be waiting for. So the agent runs on a
//! thread of its own, and is waited for with a timeout. Python's collector is off meanwhile, since freeing a tensor
//! would wait for that lock.

use super::imports::Library;
use crate::sys::{self, BlockedSignals};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

pub type Callback = extern "C" fn(usize) -> usize;

/// What the thread that allocates is doing. The agent's `device_spill.py` has the same numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Other = 0,
    /// The job's code would catch an OOM error here, as a search for the batch size does.
    HandlingErrors = 1,
    OptimizerStep = 2,
}

const TIMEOUT_S: i64 = 1;
const REALTIME: core::ffi::c_int = 0;

static ASK: AtomicUsize = AtomicUsize::new(0);
static TELL: AtomicUsize = AtomicUsize::new(0);
static LAST_ANSWER: AtomicBool = AtomicBool::new(false);

/// An old glibc has the threads' functions in a library that this one does not load.
mod c {
    use core::ffi::c_int;

    super::super::imports::functions! {
        find;
        fn pthread_create(thread: &mut usize, attributes: usize, start: usize, argument: usize) -> c_int;
        fn pthread_timedjoin_np(thread: usize, result: &mut usize, until: &[i64; 2]) -> c_int;
        fn pthread_detach(thread: usize) -> c_int;
        fn PyGILState_Check() -> c_int;
        fn PyGILState_Ensure() -> c_int;
        fn PyGILState_Release(state: c_int) -> ();
        fn PyGC_Disable() -> c_int;
        fn PyGC_Enable() -> c_int;
    }
}

pub fn connect(ask: Callback, tell: Callback) -> Option<()> {
    ASK.store(ask as usize, Relaxed);
    TELL.store(tell as usize, Relaxed);
    c::find(&Library::loaded(c"libc.so.6")?)
}

fn without_collector(callback: &AtomicUsize, argument: usize) -> usize {
    // SAFETY: `connect` has stored it.
    let callback = unsafe { core::mem::transmute::<usize, Callback>(callback.load(Relaxed)) };
    let state = c::PyGILState_Ensure();
    let was_collecting = c::PyGC_Disable() != 0;
    let answer = callback(argument);
    was_collecting.then(c::PyGC_Enable);
    c::PyGILState_Release(state);
    answer
}

/// `None` if the answer was not waited for.
fn call(start: Callback, argument: usize, timeout_s: i64) -> Option<usize> {
    let (mut thread, mut result, mut until) = (0, 0, [0; 2]);
    let blocked = BlockedSignals::all();
    (c::pthread_create(&mut thread, 0, start as usize, argument) == 0).then_some(())?;
    drop(blocked);
    sys::clock_gettime(REALTIME, &mut until);
    until[0] += timeout_s;
    if c::pthread_timedjoin_np(thread, &mut result, &until) != 0 {
        c::pthread_detach(thread);
        return None;
    }
    Some(result)
}

/// The agent can't run if this thread holds the GIL, as it does in a compiled step.
fn can_answer() -> bool {
    c::PyGILState_Check() == 0
}

pub fn remember(job_handles_errors: bool) {
    LAST_ANSWER.store(job_handles_errors, Relaxed);
}

pub fn activity() -> Activity {
    extern "C" fn ask(thread: usize) -> usize {
        without_collector(&ASK, thread)
    }
    let answer = can_answer().then(|| call(ask, sys::pthread_self(), TIMEOUT_S)).flatten();
    answer.inspect(|answer| remember(*answer == Activity::HandlingErrors as usize));
    match answer {
        Some(answer) if answer == Activity::OptimizerStep as usize => Activity::OptimizerStep,
        _ if LAST_ANSWER.load(Relaxed) => Activity::HandlingErrors,
        _ => Activity::Other,
    }
}

pub fn tell(device: usize) {
    extern "C" fn tell(device: usize) -> usize {
        without_collector(&TELL, device)
    }
    call(tell, device, if can_answer() { TIMEOUT_S } else { 0 });
}
