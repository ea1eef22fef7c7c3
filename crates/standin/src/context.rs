//! Starting CUDA, each thread's device, each device's context, and the runtime's last error.

use crate::context_memory::{self, Part};
use crate::export::{Out, Status, handle, put};
use crate::machine::{self, MACHINE};
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
pub const NOT_SUPPORTED: Status = 801;
pub const DRIVER_VERSION: c_int = 13020;

/// The cards that this process saw when it started CUDA.
static STARTED: OnceLock<Vec<usize>> = OnceLock::new();
/// Each operation asks several times, so asking the kernel for the pid would slow a rehearsal.
static IS_FORK: AtomicBool = AtomicBool::new(false);

thread_local! {
    static DEVICE: Cell<c_int> = const { Cell::new(0) };
    /// The devices of the contexts that were current before each push.
    static EARLIER: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

pub fn fail(status: Status) -> Status {
    LAST_ERROR.set(status);
    status
}

/// As with real CUDA, a fork of a process that has started CUDA can't use it.
fn cards() -> Result<&'static [usize], Status> {
    extern "C" fn note_fork() {
        IS_FORK.store(true, Relaxed);
    }
    let start = || {
        crate::system::pthread_atfork(None, None, Some(note_fork));
        machine::visible()
    };
    match STARTED.get_or_init(start) {
        _ if IS_FORK.load(Relaxed) => Err(fail(NOT_INITIALIZED)),
        cards if cards.is_empty() => Err(fail(NO_DEVICE)),
        cards => Ok(cards),
    }
}

pub fn card_of(device: c_int) -> Result<usize, Status> {
    cards()?.get(device as usize).copied().ok_or_else(|| fail(INVALID_DEVICE))
}

/// Gives a device's card, with a context on it.
pub fn open(device: c_int) -> Result<usize, Status> {
    card_of(device).and_then(|card| require(card, Part::Start).map(|()| card))
}

pub fn require(card: usize, part: Part) -> Result<(), Status> {
    context_memory::require(card, part).then_some(()).ok_or_else(|| fail(OUT_OF_MEMORY))
}

pub fn device() -> c_int {
    DEVICE.get()
}

pub fn current() -> Result<usize, Status> {
    open(device())
}

/// For cuBLAS and cuDNN, whose first handle loads their kernels.
pub fn create_handle(out: Out<usize>) -> Result<(), Status> {
    require(current()?, Part::Handles).and_then(|()| put(out, handle()))
}

fn has_context(device: c_int) -> bool {
    card_of(device).is_ok_and(|card| context_memory::has(card, Part::Start))
}

export!(
    fn memwarden_allow_for(bytes: u64) {
        current().map(|card| context_memory::allow_for(card, bytes))
    }

    fn cuInit() {
        if machine::IS_HIDDEN.get() { Err(NO_DEVICE) } else { cards().map(drop) }
    }
    fn cudaGetDeviceCount(out: Out<c_int>) {
        let count = cards().map(<[_]>::len);
        put(out, count.unwrap_or(0) as c_int).and(count.map(drop))
    }
    fn cuDeviceGetCount(out: Out<c_int>) {
        put(out, cards()?.len() as c_int)
    }
    fn cuDeviceGet(out: Out<c_int>, device: c_int) {
        card_of(device).and_then(|_| put(out, device))
    }
    fn cudaGetDevice(out: Out<c_int>) {
        cards().and_then(|_| put(out, device()))
    }
    fn cuCtxGetDevice_v2(out: Out<c_int>, context: usize) {
        put(out, context.checked_sub(1).map_or_else(device, |it| it as c_int))
    }
    fn cuCtxGetDevice(out: Out<c_int>) {
        put(out, device())
    }
    /// From CUDA 12 it makes the context at once.
    fn cudaSetDevice(device: c_int) {
        open(device).map(|_| DEVICE.set(device))
    }
    fn cuDevicePrimaryCtxRetain(out: Out<usize>, device: c_int) {
        open(device).and_then(|_| put(out, device as usize + 1))
    }
    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<u32>, active: Out<c_int>) {
        put(flags, 0).and(put(active, has_context(device).into()))
    }
    fn cuCtxGetCurrent(out: Out<usize>) {
        put(out, if has_context(device()) { device() as usize + 1 } else { 0 })
    }
    fn cuCtxSetCurrent(context: usize) {
        DEVICE.set(context.saturating_sub(1) as c_int);
        Ok(())
    }
    fn cuCtxPushCurrent_v2(context: usize) {
        EARLIER.with_borrow_mut(|it| it.push(device()));
        Err(cuCtxSetCurrent(context))
    }
    fn cuCtxPopCurrent_v2(out: Out<usize>) {
        put(out, DEVICE.replace(EARLIER.with_borrow_mut(Vec::pop).unwrap_or(0)) as usize + 1)
    }

    fn cudaGetLastError() {
        Err(LAST_ERROR.replace(0))
    }
    fn cudaPeekAtLastError() {
        Err(LAST_ERROR.get())
    }
    fn cuGetErrorString(status: Status, out: Out<*const c_char>) {
        put(out, if status == OUT_OF_MEMORY { c"out of memory" } else { c"refused by the stand-in GPU" }.as_ptr())
    }
    fn cuGetErrorName(status: Status, out: Out<*const c_char>) {
        let name = if status == OUT_OF_MEMORY { c"CUDA_ERROR_OUT_OF_MEMORY" } else { c"CUDA_ERROR_NOT_SUPPORTED" };
        put(out, name.as_ptr())
    }

    fn cudaDriverGetVersion(out: Out<c_int>) {
        put(out, DRIVER_VERSION)
    }
    fn cuDriverGetVersion(out: Out<c_int>) {
        put(out, DRIVER_VERSION)
    }
    fn cudaDeviceCanAccessPeer(out: Out<c_int>) {
        put(out, (MACHINE.nvlinks > 0).into())
    }
);

succeed!(cudaProfilerStart cudaProfilerStop cuProfilerStart cuProfilerStop cuDevicePrimaryCtxRelease_v2 cuCtxSetLimit
    cudaDeviceEnablePeerAccess cudaDeviceDisablePeerAccess cuCtxEnablePeerAccess cudaSetDeviceFlags);
alias! { cuDeviceCanAccessPeer = cudaDeviceCanAccessPeer }
