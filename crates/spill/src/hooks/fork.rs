//! Forks, before which all spilled memory is frozen.
//!
//! A fork that only leads to `exec` would freeze the parent's memory needlessly. In that case the parent keeps its
//! large blocks shared, and waits until the child has called `exec`.

use super::shared;
use crate::next::{self, Handler};
use crate::{arenas, exec_wait, heap, job, regions, sys, untouched};
use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

const CLONE_VM: c_int = 0x100;

/// The thread that is in `subprocess`, and the mapping by which it waits for its child.
static EXEC_THREAD: AtomicUsize = AtomicUsize::new(0);
static EXEC_MAPPING: AtomicUsize = AtomicUsize::new(0);

/// The agent says when this thread's fork will be followed by `exec`, and when that is over.
#[unsafe(no_mangle)]
extern "C" fn memwarden_spill_fork_will_exec(will_exec: usize) {
    EXEC_THREAD.store(if will_exec == 0 { 0 } else { sys::pthread_self() }, Relaxed);
}

/// Once anything has spilled, the agent avoids forking for its own purposes.
#[unsafe(no_mangle)]
extern "C" fn memwarden_spill_has_spilled() -> c_int {
    regions::any().into()
}

/// These handlers must be registered first, so that they run closest to the fork. Other handlers can then still
/// allocate. An allocator's locks are also taken before the ones here, as they are when it calls `mmap`.
pub fn register() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        // SAFETY: this library is never unloaded.
        unsafe { next::__register_atfork(Some(prepare), Some(in_parent), Some(in_child), 0) };
    }
}

/// `pthread_atfork` calls this. It is replaced because other libraries start, and register, before this one.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(prepare: Handler, parent: Handler, child: Handler, library: usize) -> c_int {
    register();
    // SAFETY: the caller's.
    unsafe { next::__register_atfork(prepare, parent, child, library) }
}

extern "C" fn prepare() {
    let will_exec = EXEC_THREAD.load(Relaxed) == sys::pthread_self() && regions::any();
    let mapping = will_exec.then(exec_wait::begin).flatten();
    heap::before_fork(mapping.is_some());
    regions::before_fork(mapping.is_some());
    // The locks that are now held keep another thread's fork from writing here.
    EXEC_MAPPING.store(mapping.unwrap_or(0), Relaxed);
}

extern "C" fn in_parent() {
    let mapping = EXEC_MAPPING.load(Relaxed);
    let keeps_large_blocks = mapping != 0 && exec_wait::wait(mapping);
    regions::after_fork(false, keeps_large_blocks);
    heap::after_fork(keeps_large_blocks);
}

extern "C" fn in_child() {
    EXEC_THREAD.store(0, Relaxed);
    job::begin_child();
    untouched::clear();
    shared::begin_child();
    regions::after_fork(true, false);
    heap::after_fork(false);
    if EXEC_MAPPING.load(Relaxed) == 0 {
        arenas::spill_if_no_room();
    }
}

/// libc's `clone` runs no fork handlers, so this runs ours.
#[unsafe(no_mangle)]
unsafe extern "C" fn clone(
    run: usize,
    stack: usize,
    flags: c_int,
    argument: usize,
    parent: usize,
    tls: usize,
    child: usize,
) -> c_int {
    type Run = unsafe extern "C" fn(usize) -> c_int;
    unsafe extern "C" fn begin(callers: *const (Run, usize)) -> c_int {
        in_child();
        // SAFETY: the child has its own copy of the parent's stack.
        unsafe { ((*callers).0)((*callers).1) }
    }
    // SAFETY: the caller's.
    unsafe {
        if flags & CLONE_VM != 0 || run == 0 || job::control().is_none() {
            return next::clone(run, stack, flags, argument, parent, tls, child);
        }
        let callers = (core::mem::transmute::<usize, Run>(run), argument);
        prepare();
        let pid =
            next::clone(begin as *const () as usize, stack, flags, &raw const callers as usize, parent, tls, child);
        in_parent();
        pid
    }
}
