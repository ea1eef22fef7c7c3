//! Ordinary memory that has been handed out and not yet touched. The kernel charges a page only when it is written, by
//! which time it is too late to spill it, so `np.empty` must count from the start.
//!
//! The table is only an estimate: threads race in it, and a block may take another's place.

use crate::{job, sys, usage};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// Smaller blocks are written at once, or come from pages that are in use already.
pub const MIN_BYTES: usize = 1 << 20;
const ENTRIES: usize = 1024;
/// A block that gains no page for this long is only reserved, as a BLAS library's is. It is not counted until it grows.
pub const IDLE_MS: u64 = 10_000;
/// Counting a block's pages takes about 1 ms a GiB. It may take a twentieth of the time, and less for an idle one.
const REST_MS_PER_GIB: u64 = 20;
const IDLE_REST_MS: u64 = 250;

struct Entry {
    bytes: AtomicUsize,
    untouched: AtomicUsize,
    /// Zero until its pages have been counted.
    counted_at_ms: AtomicU64,
    /// When it was handed out by `malloc`, or last seen to gain pages.
    active_at_ms: AtomicU64,
}

/// The addresses are kept apart from `TABLE`, since every `free` looks here.
static STARTS: [AtomicUsize; ENTRIES] = [const { AtomicUsize::new(0) }; ENTRIES];
static TABLE: [Entry; ENTRIES] = [const {
    let (bytes, untouched) = (AtomicUsize::new(0), AtomicUsize::new(0));
    Entry { bytes, untouched, counted_at_ms: AtomicU64::new(0), active_at_ms: AtomicU64::new(0) }
}; ENTRIES];
static ANY: AtomicBool = AtomicBool::new(false);

#[inline]
fn index(start: usize) -> usize {
    start.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ENTRIES.ilog2())
}

/// A mapping that is not `is_wanted` often only reserves address space, so it counts only once it is seen to fill.
pub fn add(start: usize, bytes: usize, is_wanted: bool) {
    let entry = &TABLE[index(start)];
    let taken_by_more = STARTS[index(start)].load(Relaxed) != 0 && entry.untouched.load(Relaxed) > 4 * bytes;
    if start == 0 || bytes < MIN_BYTES || taken_by_more {
        return;
    }
    entry.bytes.store(bytes, Relaxed);
    entry.untouched.store(bytes, Relaxed);
    entry.counted_at_ms.store(0, Relaxed);
    entry.active_at_ms.store(if is_wanted { sys::now_ms() } else { 0 }, Relaxed);
    STARTS[index(start)].store(start, Relaxed);
    ANY.store(true, Relaxed);
}

#[inline]
pub fn remove(start: usize) {
    if STARTS[index(start)].load(Relaxed) == start {
        withdraw(index(start));
    }
}

#[cold]
fn withdraw(index: usize) {
    if let Some(slot) = job::claimed_slot().filter(|_| STARTS[index].load(Relaxed) != 0) {
        let untouched = TABLE[index].untouched.load(Relaxed) as u64;
        slot.untouched.store(slot.untouched.load(Relaxed).saturating_sub(untouched), Relaxed);
    }
    STARTS[index].store(0, Relaxed);
}

/// Empties the table in a child, which is not expected to fill its parent's blocks.
pub fn clear() {
    STARTS.iter().filter(|start| start.load(Relaxed) != 0).for_each(|start| start.store(0, Relaxed));
}

fn entries() -> impl Iterator<Item = (&'static AtomicUsize, &'static Entry)> {
    let count = if ANY.load(Relaxed) { ENTRIES } else { 0 };
    STARTS.iter().zip(&TABLE).take(count).filter(|(start, _)| start.load(Relaxed) != 0)
}

/// The most that this process may have yet to touch, with no system call.
pub fn own_at_most() -> u64 {
    entries().map(|(_, entry)| entry.untouched.load(Relaxed) as u64).sum()
}

/// What this process is likely to touch, after a look at its pages.
pub fn own(now_ms: u64) -> u64 {
    let is_active = |entry: &Entry| {
        let at = entry.active_at_ms.load(Relaxed);
        at != 0 && now_ms.saturating_sub(at) < IDLE_MS
    };
    let likely = |(start, entry): (&AtomicUsize, &Entry)| {
        let (bytes, counted_at) = (entry.bytes.load(Relaxed), entry.counted_at_ms.load(Relaxed));
        let rest_ms = (bytes as u64 >> 30) * REST_MS_PER_GIB + if is_active(entry) { 0 } else { IDLE_REST_MS };
        if counted_at == 0 || now_ms.saturating_sub(counted_at) >= rest_ms {
            let untouched = untouched_bytes(start.load(Relaxed), bytes).unwrap_or(0);
            if entry.untouched.swap(untouched, Relaxed) > untouched && counted_at != 0 {
                entry.active_at_ms.store(now_ms, Relaxed);
            }
            entry.counted_at_ms.store(now_ms, Relaxed);
            if untouched < MIN_BYTES / 4 {
                start.store(0, Relaxed);
            }
        }
        if is_active(entry) { entry.untouched.load(Relaxed) as u64 } else { 0 }
    };
    entries().map(likely).sum()
}

fn untouched_bytes(start: usize, bytes: usize) -> Option<usize> {
    let (page, mut resident, mut pages) = (sys::page_bytes(), [0u8; 2048], 0);
    let (first, end) = (start.next_multiple_of(page), start.checked_add(bytes)? / page * page);
    for from in (first..end).step_by(resident.len() * page) {
        let count = resident.len().min((end - from) / page);
        // SAFETY: it writes a byte for each page, and fails where nothing is mapped.
        unsafe { sys::call(sys::MINCORE, [from, count * page, resident.as_mut_ptr() as usize]) }.ok()?;
        pages += resident[..count].iter().filter(|flags| **flags & 1 == 0).count();
    }
    Some(pages * page)
}

/// Tells the job's other processes how much this one has yet to touch.
pub fn publish(bytes: u64, now_ms: u64) {
    if let Some(slot) = if bytes == 0 { job::claimed_slot() } else { job::slot() } {
        slot.anon_then.store(if bytes == 0 { 0 } else { usage::anon_bytes(job::pid()).unwrap_or(0) }, Relaxed);
        slot.untouched_at_ms.store(now_ms, Relaxed);
        slot.untouched.store(bytes, SeqCst);
    }
}

/// What the job's other processes published. `less_growth` takes off what each has grown by since.
pub fn others(now_ms: u64, less_growth: bool) -> u64 {
    let slots = job::control().into_iter().flat_map(|control| control.slots());
    let current = slots.filter(|slot| {
        let is_recent = now_ms.saturating_sub(slot.untouched_at_ms.load(Relaxed)) < IDLE_MS;
        slot.untouched.load(SeqCst) > 0 && is_recent && slot.pid.load(Relaxed) != job::pid()
    });
    let left = current.map(|slot| {
        let anon = if less_growth { usage::anon_bytes(slot.pid.load(Relaxed)) } else { Some(0) };
        let grown = anon.map_or(u64::MAX, |anon| anon.saturating_sub(slot.anon_then.load(Relaxed)));
        slot.untouched.load(Relaxed).saturating_sub(grown)
    });
    left.fold(0, u64::saturating_add)
}
