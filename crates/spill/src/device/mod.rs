//! Spilling from a device to the host. If PyTorch can't get a block from the device even after freeing its cache, the
//! block comes from pinned host memory, which the device reads and writes over its link.
//!
//! Only the calls of PyTorch's own allocator are redirected, and only once the agent asks for it. So no CUDA name is
//! exported, and no other library or program sees a difference.

mod agent;
mod blocks;
mod cuda;
mod host_room;
mod imports;
mod stack;

use crate::control::Refusal;
use crate::{job, sys};
use agent::Activity;
use blocks::{Block, MAX_DEVICES};
use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use cuda::{OUT_OF_MEMORY, Status};

/// This much of a device is kept free for what can't spill: cuBLAS's handles, and kernels as they load. It is kept
/// while the device overflows. It is also kept throughout the first step, when those may load after an overflow.
const HEADROOM_BYTES: usize = 256 << 20;
/// Releasing spilled blocks, and pinning them again at the next peak, may take one part in this many of the time.
const GIVE_BACK_PARTS: u64 = 10;

/// For each device, the thread and the size of the request that it has just refused.
static REFUSED: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];
/// This stays false under expandable segments and `cudaMallocAsync`, which get their memory by other calls.
static HAS_BEEN_CALLED: AtomicBool = AtomicBool::new(false);
static HAS_STEPPED: AtomicBool = AtomicBool::new(false);
/// A request has spilled because the device refused it, and not only to keep the headroom.
static HAS_OVERFLOWED: AtomicBool = AtomicBool::new(false);
static GIVEN_BACK_AT_MS: AtomicU64 = AtomicU64::new(0);
/// Time spent allocating and freeing since then, while anything was spilled.
static COST_MS: AtomicU64 = AtomicU64::new(0);

/// False if this PyTorch's allocator can't be reached.
#[unsafe(no_mangle)]
extern "C" fn memwarden_spill_devices(ask: agent::Callback, tell: agent::Callback) -> bool {
    let start = || {
        let library = imports::Library::loaded(c"libc10_cuda.so")?;
        job::slot()?;
        cuda::find(&library)?;
        agent::connect(ask, tell)?;
        // Redirect `cudaFree` first, so that a spilled block is never passed to the real one.
        library.redirect(c"cudaFree", free as *const () as usize)?;
        library.redirect(c"cudaMalloc", allocate as *const () as usize)
    };
    let has_started = start().is_some();
    sys::dlerror();
    has_started
}

/// What this process has spilled from a device, and the most that it could. False if its allocator can't spill.
#[unsafe(no_mangle)]
extern "C" fn memwarden_spill_device_figures(device: usize, out: &mut [u64; 2]) -> bool {
    let held = blocks::held_from(device);
    *out = [held, held + host_room::share()];
    HAS_BEEN_CALLED.load(Relaxed)
}

/// Called between steps. Says whether PyTorch should now empty its cache, which gives unused blocks back.
#[unsafe(no_mangle)]
extern "C" fn memwarden_spill_between_steps(job_handles_errors: bool, has_stepped: bool) -> bool {
    HAS_STEPPED.fetch_or(has_stepped, Relaxed);
    agent::remember(job_handles_errors);
    let (now, last) = (sys::now_ms(), GIVEN_BACK_AT_MS.load(Relaxed));
    let is_due = blocks::any() && now - last >= GIVE_BACK_PARTS * COST_MS.load(Relaxed);
    if is_due {
        GIVEN_BACK_AT_MS.store(now, Relaxed);
        COST_MS.store(0, Relaxed);
    }
    is_due
}

extern "C" fn allocate(out: &mut usize, bytes: usize) -> Status {
    if !HAS_BEEN_CALLED.swap(true, Relaxed) {
        host_room::claim_share();
    }
    let Some(device) = cuda::device().filter(|device| *device < MAX_DEVICES) else { return cuda::malloc(out, bytes) };
    timed(|| {
        let request = sys::pthread_self() ^ bytes.rotate_left(32);
        // PyTorch answers a refusal by freeing its cache and asking again.
        let is_retry = REFUSED[device].swap(0, Relaxed) == request;
        let takes_headroom = |free: usize| (bytes..bytes.saturating_add(HEADROOM_BYTES)).contains(&free);
        let overflows = HAS_OVERFLOWED.load(Relaxed) && blocks::held_from(device) > 0;
        let keeps_headroom = overflows || !HAS_STEPPED.load(Relaxed);
        if keeps_headroom && cuda::free_bytes().is_some_and(takes_headroom) && spill(out, device, bytes, !overflows) {
            return 0;
        }
        match cuda::malloc(out, bytes) {
            OUT_OF_MEMORY if is_retry && spill(out, device, bytes, false) => (HAS_OVERFLOWED.store(true, Relaxed), 0).1,
            OUT_OF_MEMORY if !is_retry => (REFUSED[device].store(request, Relaxed), OUT_OF_MEMORY).1,
            status => status,
        }
    })
}

/// An optimizer's state would be slow for the whole run, so it does not spill in a job that `may_yet_fit`.
fn spill(out: &mut usize, device: usize, bytes: usize, may_yet_fit: bool) -> bool {
    let stays = |activity| activity == Activity::HandlingErrors || (may_yet_fit && activity == Activity::OptimizerStep);
    if stack::is_cudnn_workspace() || stays(agent::activity()) {
        return false;
    }
    let pin = || {
        let (address, uncounted) = host_room::within_limit(bytes as u64, || cuda::pin(bytes))?;
        let block = Block { address, bytes, device, uncounted, context: cuda::context() };
        blocks::insert(block)
            .ok_or_else(|| (release(block), (Refusal::TooManyMappings, 0)).1)
            .map(|high| (address, high))
    };
    let result = pin().map_err(job::report).map(|(address, is_new_high)| {
        *out = address;
        is_new_high.then(|| agent::tell(device));
    });
    // Otherwise the next kernel launch would report the failed allocation as its own error.
    cuda::clear_error();
    result.is_ok()
}

extern "C" fn free(address: usize) -> Status {
    timed(|| blocks::remove(address).map_or_else(|| cuda::free(address), release))
}

fn release(block: Block) -> c_int {
    host_room::give_back(block.uncounted);
    cuda::unpin(block.address, block.context)
}

fn timed(call: impl FnOnce() -> Status) -> Status {
    let (had_any, started) = (blocks::any(), sys::now_ms());
    let status = call();
    if had_any || blocks::any() {
        COST_MS.fetch_add(sys::now_ms() - started, Relaxed);
    }
    status
}
