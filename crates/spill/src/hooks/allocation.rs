//! `malloc` and related functions.

use crate::callers::{self, export_with_caller};
use crate::pressure::{self, Request};
use crate::{heap, next, sys, untouched};
use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

/// Smaller requests are deducted from a credit, which is granted this much at a time.
const CREDIT_BYTES: usize = 256 << 10;
const MIN_ALIGNMENT: usize = 16;
const STRIPES: usize = 32;
/// jemalloc and mimalloc can free a block through these, bypassing `free`, and libraries use them if they exist. So
/// such an allocator serves all blocks itself, and spills through its own calls to `mmap`.
const OTHER_WAYS_TO_FREE: [&CStr; 2] = [c"sdallocx", c"mi_free"];

#[repr(align(128))]
struct Credit(AtomicUsize);

/// Threads are told apart by their stacks, which costs less than thread-local storage. If two share a stripe, the only
/// harm is an inexact count.
static CREDITS: [Credit; STRIPES] = [const { Credit(AtomicUsize::new(0)) }; STRIPES];
static SERVES: AtomicBool = AtomicBool::new(false);

pub fn start() {
    SERVES.store(OTHER_WAYS_TO_FREE.iter().all(|name| next::find(name) == 0), Relaxed);
}

#[inline(always)]
fn credit() -> &'static AtomicUsize {
    let on_stack = core::mem::MaybeUninit::<u8>::uninit();
    &CREDITS[(on_stack.as_ptr() as usize >> 23) % STRIPES].0
}

/// This check is all that a small request costs while nothing spills.
#[inline(always)]
fn has_credit(bytes: usize) -> bool {
    let credit = credit();
    let left = credit.load(Relaxed);
    (bytes < left).then(|| credit.store(left.saturating_sub(bytes + MIN_ALIGNMENT), Relaxed)).is_some()
}

/// Whether this much more is to spill.
fn should_spill(bytes: usize) -> bool {
    if bytes >= CREDIT_BYTES {
        return SERVES.load(Relaxed) && pressure::should_spill(bytes, Request::Block);
    }
    let spills = SERVES.load(Relaxed) && pressure::should_spill(CREDIT_BYTES, Request::Small);
    credit().store(if spills { 0 } else { CREDIT_BYTES - bytes }, Relaxed);
    spills
}

/// A block that can't be spilled is served as it would have been without this library.
#[inline(always)]
fn decide(bytes: usize, spilled: impl FnOnce() -> Option<usize>, ordinary: impl FnOnce() -> usize) -> usize {
    should_spill(bytes).then(spilled).flatten().unwrap_or_else(|| {
        // If spilling has failed, grant new credit, so that it is not tried again for every small block.
        if bytes < CREDIT_BYTES {
            credit().store(CREDIT_BYTES - bytes, Relaxed);
        }
        let block = ordinary();
        untouched::add(block, bytes, true);
        block
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc(bytes: usize) -> usize {
    #[inline(never)]
    extern "C" fn slowly(bytes: usize) -> usize {
        // SAFETY: any size may be asked for.
        decide(bytes, || heap::allocate(bytes, MIN_ALIGNMENT, false), || unsafe { next::malloc(bytes) })
    }
    // SAFETY: as above.
    if has_credit(bytes) { unsafe { next::malloc(bytes) } } else { slowly(bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn calloc(count: usize, each: usize) -> usize {
    // SAFETY: any size may be asked for.
    let ordinary = || unsafe { next::calloc(count, each) };
    match count.checked_mul(each).filter(|bytes| !has_credit(*bytes)) {
        Some(bytes) => decide(bytes, || heap::allocate(bytes, MIN_ALIGNMENT, true), ordinary),
        None => ordinary(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: usize) {
    // SAFETY: each block goes back to where it came from.
    unsafe {
        if heap::owns(block) {
            return heap::free(block);
        }
        if block != 0 {
            untouched::remove(block);
            next::free(block);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(block: usize) -> usize {
    // SAFETY: the block is live.
    unsafe { if heap::owns(block) { heap::usable_bytes(block) } else { next::malloc_usable_size(block) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: usize, bytes: usize) -> usize {
    // SAFETY: the block is null or live.
    unsafe {
        if block == 0 {
            return malloc(bytes);
        }
        if heap::owns(block) {
            return resize_spilled(block, bytes);
        }
        if has_credit(bytes) {
            untouched::remove(block);
            return next::realloc(block, bytes);
        }
        let had = next::malloc_usable_size(block);
        if bytes > had
            && should_spill(bytes - had)
            && let Some(new) = allocate_to_grow(had, bytes)
        {
            return move_block(block, new, had);
        }
        untouched::remove(block);
        let new = next::realloc(block, bytes);
        untouched::add(new, bytes, true);
        new
    }
}

/// An ordinary block grows with no copy. A spilled one is copied, so one that grows little by little gets room to spare.
fn allocate_to_grow(had: usize, bytes: usize) -> Option<usize> {
    let generous = Some(had + had / 2).filter(|generous| *generous > bytes);
    generous.into_iter().chain([bytes]).find_map(|bytes| heap::allocate(bytes, MIN_ALIGNMENT, false))
}

unsafe fn resize_spilled(block: usize, bytes: usize) -> usize {
    // SAFETY: the block is a live one of the heap's.
    unsafe {
        let had = heap::usable_bytes(block);
        if bytes == 0 {
            heap::free(block);
            return 0;
        }
        if bytes <= had && bytes >= had / 2 {
            return block;
        }
        let grown = (bytes > had && should_spill(bytes)).then(|| allocate_to_grow(had, bytes)).flatten();
        match grown.unwrap_or_else(|| if bytes > had { next::malloc(bytes) } else { malloc(bytes) }) {
            0 if bytes <= had => block,
            0 => 0,
            new => move_block(block, new, had.min(bytes)),
        }
    }
}

unsafe fn move_block(from: usize, to: usize, bytes: usize) -> usize {
    // SAFETY: both are live blocks of at least this size.
    unsafe {
        (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes);
        free(from);
    }
    to
}

/// An alignment that is not a power of two is left to libc. Only page-aligned requests may be for pinning.
#[inline(always)]
fn aligned(alignment: usize, bytes: usize, caller: usize, ordinary: impl FnOnce() -> usize) -> usize {
    if !alignment.is_power_of_two() || has_credit(bytes) {
        return ordinary();
    }
    let may_spill = || alignment < sys::page_bytes() || !callers::may_pin(caller);
    decide(bytes, || may_spill().then(|| heap::allocate(bytes, alignment.max(MIN_ALIGNMENT), false))?, ordinary)
}

export_with_caller!(posix_memalign, posix_memalign_from, 3);
export_with_caller!(aligned_alloc, aligned_alloc_from, 2);
export_with_caller!(memalign, memalign_from, 2);

unsafe extern "C" fn posix_memalign_from(out: *mut usize, alignment: usize, bytes: usize, caller: usize) -> c_int {
    let (mut error, valid) = (0, if alignment >= size_of::<usize>() { alignment } else { 0 });
    let block = aligned(valid, bytes, caller, || {
        let mut block = 0;
        // SAFETY: it writes one address.
        error = unsafe { next::posix_memalign(&raw mut block, alignment, bytes) };
        block
    });
    if error == 0 {
        // SAFETY: the caller has room for an address there.
        unsafe { out.write(block) };
    }
    error
}

extern "C" fn aligned_alloc_from(alignment: usize, bytes: usize, caller: usize) -> usize {
    // SAFETY: anything may be asked for.
    aligned(alignment, bytes, caller, || unsafe { next::aligned_alloc(alignment, bytes) })
}

extern "C" fn memalign_from(alignment: usize, bytes: usize, caller: usize) -> usize {
    // SAFETY: anything may be asked for.
    aligned(alignment, bytes, caller, || unsafe { next::memalign(alignment, bytes) })
}
