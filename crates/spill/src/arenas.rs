//! Python's arenas, which hold its small objects. A forked worker copies them page by page just by reading, since that
//! writes reference counts, and no allocation shows it. So a fork counts as a request to copy them all.

use crate::control::reserve_bytes;
use crate::pressure::{self, Request};
use crate::{job, regions, sys};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

pub const ARENA_BYTES: usize = 1 << 20;
/// Arenas are listed by their address, so only two that are 64 GiB apart compete for a place.
const PLACES: usize = 1 << 16;
/// Arenas that total less than one part in this many of the reserve are not spilled, since the reserve covers them.
/// Modules alone, which a worker hardly touches, come to less than that.
const MIN_PARTS: u64 = 2;

static STARTS: [AtomicUsize; PLACES] = [const { AtomicUsize::new(0) }; PLACES];
static COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_PYTHON: AtomicBool = AtomicBool::new(false);

pub fn start() {
    // SAFETY: the name ends in a zero.
    IS_PYTHON.store(!unsafe { sys::dlsym(0, c"Py_IsInitialized".as_ptr()) }.is_null(), Relaxed);
}

/// Called with each plain mapping, once it is made.
pub fn add(start: usize, bytes: usize) {
    if bytes == ARENA_BYTES && IS_PYTHON.load(Relaxed) && STARTS[start / ARENA_BYTES % PLACES].swap(start, Relaxed) == 0
    {
        COUNT.fetch_add(1, Relaxed);
    }
}

/// Called with each range before it is unmapped, or changed in a way that Python never changes an arena.
pub fn remove(start: usize, bytes: usize) {
    let end = start.saturating_add(bytes);
    let places = (start / ARENA_BYTES).saturating_sub(1)..=end / ARENA_BYTES;
    for place in places.take(if COUNT.load(Relaxed) == 0 { 0 } else { PLACES }) {
        let (place, arena) = (&STARTS[place % PLACES], STARTS[place % PLACES].load(Relaxed));
        let overlaps = arena != 0 && arena < end && start < arena + ARENA_BYTES;
        if overlaps && place.compare_exchange(arena, 0, Relaxed, Relaxed).is_ok() {
            COUNT.fetch_sub(1, Relaxed);
        }
    }
}

/// Call it in a new child. That has only one thread, so nothing writes to the arenas while they move.
pub fn spill_if_no_room() {
    let (bytes, limit) = (COUNT.load(Relaxed) * ARENA_BYTES, job::control().map(|it| it.limit_bytes.load(Relaxed)));
    let is_much = bytes > 0 && limit.is_some_and(|limit| bytes as u64 >= reserve_bytes(limit) / MIN_PARTS);
    let Some(mut regions) = (is_much && pressure::should_spill(bytes, Request::Block)).then(regions::lock).flatten()
    else {
        return;
    };
    let mut run: Range<usize> = 0..0;
    for start in STARTS.iter().map(|start| start.load(Relaxed)).filter(|start| *start != 0).chain([0]) {
        if start != run.end {
            // A coroutine's stack can have an arena's size, and the stack in use must not move.
            if !run.is_empty() && !run.contains(&(&raw const run as usize)) {
                // SAFETY: it is mapped and readable, and this thread is the only one.
                let _ = unsafe { regions.spill_in_place(&run) };
            }
            run.start = start;
        }
        run.end = start + ARENA_BYTES;
    }
    job::note_peak();
}
