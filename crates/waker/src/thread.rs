//! The thread. It has every signal blocked, and sleeps on a futex in a file that the watcher has mapped too.

use crate::ffi::*;
use core::ffi::{c_int, c_long, c_ulong, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::SeqCst};

/// The file has this many futexes, and a process takes the one for its id. `link/wake.rs` agrees.
const FUTEXES: usize = 1024;
/// Enough for a census. Only address space is taken until one runs here.
const STACK_BYTES: usize = 1 << 20;
/// The watcher wakes a process twenty times a second, so after this many its main thread is blocked, not just busy.
const WAKES_UNTIL_BLOCKED: u32 = 10;
/// `stop` polls this often. It waits about 10 s for a census, and about 0.1 s for the kernel to end the thread.
const STOP_POLL_US: u32 = 20;
const MAX_STOP_POLLS: u32 = 130_000;
const MAX_EXIT_POLLS: u32 = 1300;
const PR_SET_NAME: c_int = 15;

/// Called by the main thread, between two of its bytecodes.
pub static ON_WAKE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
/// Called by this thread, if the main thread is blocked and doesn't call `ON_WAKE`.
pub static ON_BLOCKED: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

static FILE: AtomicPtr<u32> = AtomicPtr::new(null_mut());
/// The process in which the thread was started, since a fork inherits all this but not the thread.
static OWNER: AtomicI32 = AtomicI32::new(0);
static THREAD_ID: AtomicI32 = AtomicI32::new(0);
static STOPPING: AtomicBool = AtomicBool::new(false);
static ENDED: AtomicBool = AtomicBool::new(false);
static SCHEDULED: AtomicBool = AtomicBool::new(false);

/// Only the kernel reads the mapping, so a file that is cut short gives an error and never SIGBUS.
pub fn map(fd: c_int) -> bool {
    // SAFETY: a new read-only mapping, wherever there is room.
    let file = unsafe { mmap(null_mut(), FUTEXES * size_of::<u32>(), PROT_READ, MAP_SHARED, fd, 0) };
    FILE.store(file.cast(), SeqCst);
    file as isize != -1
}

pub fn is_running() -> bool {
    OWNER.load(SeqCst) == getpid() && !ENDED.load(SeqCst)
}

pub fn start() -> bool {
    STOPPING.store(false, SeqCst);
    if is_running() {
        return true;
    }
    ENDED.store(false, SeqCst);
    let [mut attributes, mut all, mut mask] = [Opaque::default(); 3];
    pthread_attr_init(&mut attributes);
    pthread_attr_setstacksize(&mut attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&mut attributes, PTHREAD_CREATE_DETACHED);
    // A thread inherits its mask, so it never has a moment in which it could take one of the job's signals.
    sigfillset(&mut all);
    pthread_sigmask(SIG_SETMASK, &all, Some(&mut mask));
    // SAFETY: the attributes are initialised, and `run` takes no argument.
    let started = unsafe { pthread_create(&mut 0, &attributes, run, null_mut()) } == 0;
    pthread_sigmask(SIG_SETMASK, &mask, None);
    OWNER.store(if started { getpid() } else { 0 }, SeqCst);
    started
}

/// Returns once the kernel no longer counts the thread. The caller must not hold the GIL.
pub fn stop() {
    if !is_running() {
        return;
    }
    STOPPING.store(true, SeqCst);
    // The thread may have been about to sleep, so one wake is not enough.
    poll(MAX_STOP_POLLS, || ENDED.load(SeqCst) || futex(FUTEX_WAKE, c_int::MAX.into()) < 0);
    poll(MAX_EXIT_POLLS, || kill(THREAD_ID.load(SeqCst), 0) != 0);
}

fn poll(times: u32, is_done: impl Fn() -> bool) {
    for _ in 0..times {
        if is_done() {
            return;
        }
        usleep(STOP_POLL_US);
    }
}

fn futex(operation: c_long, value: c_long) -> c_long {
    let word = FILE.load(SeqCst).wrapping_add(getpid() as usize % FUTEXES);
    // SAFETY: the kernel checks the address, and there is no timeout.
    unsafe { syscall(SYS_FUTEX, word, operation, value, null_mut::<c_void>()) }
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    THREAD_ID.store(PyThread_get_thread_native_id() as c_int, SeqCst);
    // SAFETY: the name is a C string.
    unsafe { prctl(PR_SET_NAME, c"memwarden".as_ptr()) };
    let mut unanswered = 0;
    while !STOPPING.load(SeqCst) && sleep() && !STOPPING.load(SeqCst) && Py_IsInitialized() != 0 {
        if !SCHEDULED.swap(true, SeqCst) {
            unanswered = 0;
            // SAFETY: any thread may call this, without the GIL.
            if unsafe { Py_AddPendingCall(wake_main_thread, null_mut()) } != 0 {
                SCHEDULED.store(false, SeqCst);
            }
        } else if may_allocate() {
            unanswered += 1;
            take_gil(unanswered >= WAKES_UNTIL_BLOCKED);
        }
    }
    ENDED.store(true, SeqCst);
    null_mut()
}

fn sleep() -> bool {
    // SAFETY: libc gives this thread's own errno.
    futex(FUTEX_WAIT, 0) == 0 || unsafe { *__errno_location() } == EINTR
}

/// A thread's first `malloc` reserves 64 MiB of address space, which `ulimit -v` would take from the job.
fn may_allocate() -> bool {
    let mut limits = [0; 2];
    getrlimit(RLIMIT_AS, &mut limits) == 0 && limits[0] == c_ulong::MAX
}

/// Before 3.13 the main thread sees another's pending call only when it takes the GIL back.
fn take_gil(is_blocked: bool) {
    // SAFETY: the interpreter is running, since it stops this thread before it ends, and the function is kept alive.
    unsafe {
        let state = PyGILState_Ensure();
        if is_blocked && SCHEDULED.load(SeqCst) && !STOPPING.load(SeqCst) {
            Py_DecRef(PyObject_CallNoArgs(ON_BLOCKED.load(SeqCst)));
            PyErr_Clear();
        }
        PyGILState_Release(state);
    }
}

/// An error is the job's own, such as a Ctrl-C that came meanwhile, and is passed on.
extern "C" fn wake_main_thread(_: *mut c_void) -> c_int {
    SCHEDULED.store(false, SeqCst);
    let function = ON_WAKE.load(SeqCst);
    if function.is_null() {
        return 0;
    }
    // SAFETY: Python calls this with the GIL, and the function is kept alive.
    unsafe {
        let result = PyObject_CallNoArgs(function);
        Py_DecRef(result);
        -c_int::from(result.is_null())
    }
}
