//! Writes to spilled memory for which the disk has no space.
//!
//! A sparse file takes its space page by page, and the kernel raises SIGBUS when there is none. The handler here
//! freezes the memory around the page, so that the write goes to RAM, as without `--spill`. The job's own handler is
//! kept here meanwhile, and gets every other SIGBUS.

use crate::control::Refusal;
use crate::{job, next, sys};
use core::ffi::c_int;
use core::ptr::{null, null_mut};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

const SIGBUS: c_int = 7;
const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;
const SIG_ERR: usize = usize::MAX;
const SA_SIGINFO: c_int = 4;
const SA_RESTART: c_int = 0x1000_0000;
const SA_RESETHAND: c_int = c_int::MIN;
/// The flags that this handler can't share with the job's.
const OWN_FLAGS: c_int = SA_SIGINFO | SA_RESETHAND;

/// glibc's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Action {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

/// How `siginfo_t` begins.
#[repr(C)]
struct Info {
    number_and_errno: [c_int; 2],
    /// Positive for a fault, and not for a signal that a process sent.
    code: c_int,
    address: usize,
}

unsafe extern "C" {
    safe fn raise(number: c_int) -> c_int;
}

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
static RECOVER: AtomicUsize = AtomicUsize::new(0);
static JOBS_HANDLER: AtomicUsize = AtomicUsize::new(SIG_DFL);
static JOBS_FLAGS: AtomicI32 = AtomicI32::new(0);

/// # Safety
/// That of `sigaction`.
unsafe fn real_sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: the caller's.
    unsafe { next::sigaction(number, new as usize, old as usize) }
}

/// Call it before the first sparse file is used. `recover` takes a fault's address, and says whether to try again.
pub fn install(recover: fn(usize) -> bool) {
    RECOVER.store(recover as usize, SeqCst);
    let mut jobs = Action::default();
    // SAFETY: it writes one action.
    if !IS_INSTALLED.swap(true, SeqCst) && unsafe { real_sigaction(SIGBUS, null(), &raw mut jobs) } == 0 {
        install_before(jobs);
    }
}

fn install_before(jobs: Action) -> c_int {
    JOBS_FLAGS.store(jobs.flags & OWN_FLAGS, SeqCst);
    JOBS_HANDLER.store(jobs.handler, SeqCst);
    let ours = Action { handler: handle as *const () as usize, flags: jobs.flags & !OWN_FLAGS | SA_SIGINFO, ..jobs };
    // SAFETY: the handler has the signature that `SA_SIGINFO` calls for.
    unsafe { real_sigaction(SIGBUS, &raw const ours, null_mut()) }
}

extern "C" fn handle(number: c_int, info: &Info, context: usize) {
    let is_fault = info.code > 0;
    // SAFETY: `install` has stored it.
    let recover = unsafe { core::mem::transmute::<usize, fn(usize) -> bool>(RECOVER.load(SeqCst)) };
    if is_fault && recover(info.address) {
        return job::report((Refusal::DiskFull, 0));
    }
    match JOBS_HANDLER.load(SeqCst) {
        SIG_IGN if !is_fault => {}
        SIG_DFL | SIG_IGN => {
            // SAFETY: it reads one action.
            unsafe { real_sigaction(SIGBUS, &Action::default(), null_mut()) };
            // A fault comes again by itself, at the instruction that caused it.
            if !is_fault {
                raise(number);
            }
        }
        handler => {
            if JOBS_FLAGS.load(SeqCst) & SA_RESETHAND != 0 {
                JOBS_HANDLER.store(SIG_DFL, SeqCst);
            }
            // SAFETY: the job gave it as a handler, and one that takes only the number ignores the rest.
            unsafe { core::mem::transmute::<usize, extern "C" fn(c_int, &Info, usize)>(handler)(number, info, context) }
        }
    }
}

/// False in a child of `vfork`, which resets its handlers while it still shares its parent's memory.
fn is_ours(number: c_int) -> bool {
    number == SIGBUS && IS_INSTALLED.load(SeqCst) && sys::pid() == job::pid()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: the caller's.
    unsafe {
        if !is_ours(number) {
            return real_sigaction(number, new, old);
        }
        let (new, mut before) = (new.as_ref().copied(), Action::default());
        real_sigaction(number, null(), &raw mut before);
        if before.handler == handle as *const () as usize {
            before.handler = JOBS_HANDLER.load(SeqCst);
            before.flags = before.flags & !OWN_FLAGS | JOBS_FLAGS.load(SeqCst);
        }
        if let Some(old) = old.as_mut() {
            *old = before;
        }
        new.map_or(0, install_before)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: usize) -> usize {
    let (new, mut old) = (Action { handler, flags: SA_RESTART, ..Action::default() }, Action::default());
    // SAFETY: the caller's.
    unsafe {
        if !is_ours(number) {
            return next::signal(number, handler);
        }
        if sigaction(number, &raw const new, &raw mut old) == 0 { old.handler } else { SIG_ERR }
    }
}
