//! What `_agent/core/waker.py` calls. All of it runs with the GIL.

use crate::ffi::*;
use crate::thread::{self, ON_BLOCKED, ON_WAKE};
use core::ffi::{CStr, c_int, c_void};
use core::ptr::{null, null_mut};
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};

/// If `fork` raises, its caller may never run again, so the wait is bounded. This many checks outlast any
/// `register_at_fork` function.
const MAX_RESTART_LOOKS: u32 = 200_000;

/// The frame that called `fork`. It is compared, and never read.
static FORKING_FRAME: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static RESTART_LOOKS: AtomicU32 = AtomicU32::new(0);

const fn method(name: &CStr, function: Function, flags: c_int) -> MethodDef {
    MethodDef { name: name.as_ptr(), function: Some(function), flags, doc: null() }
}

static mut METHODS: [MethodDef; 5] = [
    method(c"start", start, METH_VARARGS),
    method(c"stop", stop, METH_NOARGS),
    method(c"pause", pause, METH_NOARGS),
    method(c"resume_after_fork", resume_after_fork, METH_NOARGS),
    MethodDef { name: null(), function: None, flags: 0, doc: null() },
];

static mut MODULE: ModuleDef = ModuleDef {
    base: [1, 0, 0, 0, 0],
    name: c"_memwarden_waker".as_ptr(),
    doc: null(),
    state_size: 0,
    methods: (&raw const METHODS).cast(),
    unused: [0; 4],
};

#[unsafe(no_mangle)]
extern "C" fn PyInit__memwarden_waker() -> Object {
    // SAFETY: the definition is static, and only Python writes to it.
    unsafe { PyModuleDef_Init(&raw mut MODULE) }
}

fn boolean(value: bool) -> Object {
    // SAFETY: the GIL is held.
    unsafe { PyBool_FromLong(value.into()) }
}

/// `start(fd, on_wake, on_blocked)`. It is refused to a second interpreter, or to a second copy of the agent.
extern "C" fn start(_: Object, arguments: Object) -> Object {
    let (mut fd, mut on_wake, mut on_blocked): (c_int, Object, Object) = (0, null_mut(), null_mut());
    // SAFETY: the format matches the three pointers.
    if unsafe { PyArg_ParseTuple(arguments, c"iOO".as_ptr(), &mut fd, &mut on_wake, &mut on_blocked) } == 0 {
        return null_mut();
    }
    if !ON_WAKE.load(SeqCst).is_null() || thread::is_running() || !thread::map(fd) {
        return boolean(false);
    }
    for (slot, function) in [(&ON_WAKE, on_wake), (&ON_BLOCKED, on_blocked)] {
        // SAFETY: it is a live object. The reference is never given up.
        unsafe { Py_IncRef(function) };
        slot.store(function, SeqCst);
    }
    boolean(thread::start())
}

extern "C" fn stop(module: Object, _: Object) -> Object {
    ON_WAKE.store(null_mut(), SeqCst);
    pause(module, null_mut())
}

extern "C" fn pause(_: Object, _: Object) -> Object {
    // SAFETY: the GIL is given up, for the thread may be waiting for it, and is taken back.
    unsafe {
        let state = PyEval_SaveThread();
        thread::stop();
        PyEval_RestoreThread(state);
    }
    boolean(true)
}

/// Starts the thread once `fork` has returned. If it started sooner, Python would warn of a fork in a process with
/// threads, and a `preexec_fn` would run beside it.
extern "C" fn resume_after_fork(_: Object, _: Object) -> Object {
    if thread::is_running() || ON_WAKE.load(SeqCst).is_null() {
        return boolean(false);
    }
    RESTART_LOOKS.store(0, SeqCst);
    // SAFETY: the GIL is held. Python calls this from within `fork`, so the frame is that of its caller.
    unsafe {
        FORKING_FRAME.store(PyEval_GetFrame(), SeqCst);
        boolean(Py_AddPendingCall(restart, null_mut()) == 0)
    }
}

extern "C" fn restart(_: *mut c_void) -> c_int {
    // SAFETY: Python calls this with the GIL.
    let has_returned = unsafe { PyEval_GetFrame() } == FORKING_FRAME.load(SeqCst);
    if !has_returned && RESTART_LOOKS.fetch_add(1, SeqCst) < MAX_RESTART_LOOKS {
        // SAFETY: as above.
        unsafe { Py_AddPendingCall(restart, null_mut()) };
    } else if !ON_WAKE.load(SeqCst).is_null() {
        thread::start();
    }
    0
}
