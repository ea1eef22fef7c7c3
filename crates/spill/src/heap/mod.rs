//! Blocks of spilled memory, for `malloc`.

mod index;
mod segment;
mod slabs;

use crate::control::reserve_bytes;
use crate::lock::Lock;
use crate::regions::{self, Use};
use crate::{job, sys};
use core::ptr::null_mut;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use index::GRAIN;
use segment::{Segment, UNIT, Unit};
use slabs::Slabs;

/// More than any disk holds, and little enough to do sums with.
const MAX_BYTES: usize = 1 << 46;
/// A zeroed block this large gets a new file, which holds zeros at no cost.
const MIN_FRESH_BYTES: usize = 2 << 20;

struct Heap {
    /// The open segments, newest first.
    open: *mut Segment,
    slabs: Slabs,
    /// The bytes in open segments that hold nothing. They are kept so that the next step finds its pages ready.
    empty_bytes: usize,
}

static HEAP: Lock<Heap> = Lock::new(Heap { open: null_mut(), slabs: Slabs::EMPTY, empty_bytes: 0 });
/// Blocks that were freed during a fork. Each holds the address of the next.
static DEFERRED: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn owns(block: usize) -> bool {
    regions::any() && index::find(block).is_some()
}

/// `alignment` is a power of two.
pub fn allocate(bytes: usize, alignment: usize, zeroed: bool) -> Option<usize> {
    (bytes.max(alignment) <= MAX_BYTES).then_some(())?;
    let mut heap = HEAP.lock_unless_forking()?;
    heap.free_deferred();
    let (block, is_zero) = match slabs::block_bytes(bytes, alignment) {
        block_bytes @ ..=slabs::MAX_BYTES => (heap.take_small(block_bytes)?, false),
        _ => {
            let wants_new = alignment > UNIT || (zeroed && bytes >= MIN_FRESH_BYTES);
            let (unit, is_zero) = heap.take_run(bytes.div_ceil(UNIT).max(1), alignment, wants_new, Use::LargeBlocks)?;
            // SAFETY: it has just been taken.
            (unsafe { (*unit).start }, is_zero)
        }
    };
    drop(heap);
    if zeroed && !is_zero {
        // SAFETY: the block is at least this large, and nobody else has it.
        unsafe { (block as *mut u8).write_bytes(0, bytes) };
    }
    Some(block)
}

/// # Safety
/// The block is a live one of this heap's.
pub unsafe fn usable_bytes(block: usize) -> usize {
    // SAFETY: these records don't change while the block lives.
    index::find(block).map_or(0, |segment| unsafe {
        let unit = Segment::unit_at(segment, block);
        if (*unit).block_bytes == 0 { (*unit).run as usize * UNIT } else { (*unit).block_bytes.into() }
    })
}

/// # Safety
/// The block is a live one of this heap's.
#[inline(never)]
pub unsafe fn free(block: usize) {
    // SAFETY: the caller's. Every block has room for an address.
    unsafe {
        match HEAP.lock_unless_forking() {
            Some(mut heap) => heap.free(block),
            None => {
                _ = DEFERRED.fetch_update(Release, Relaxed, |next| Some(((block as *mut usize).write(next), block).1))
            }
        }
    }
}

/// With `keeps_large_blocks`, their segments are not frozen, and so stay open.
pub fn before_fork(keeps_large_blocks: bool) {
    if let Some(mut heap) = HEAP.lock() {
        heap.close(keeps_large_blocks);
        heap.keep_for_fork();
    }
}

pub fn after_fork(keeps_large_blocks: bool) {
    if let Some(mut heap) = HEAP.after_fork() {
        heap.close(keeps_large_blocks);
        heap.free_deferred();
    }
}

impl Heap {
    fn free_deferred(&mut self) {
        let mut block = if DEFERRED.load(Relaxed) == 0 { 0 } else { DEFERRED.swap(0, Acquire) };
        while block != 0 {
            // SAFETY: `free` listed it.
            unsafe {
                let next = *(block as *const usize);
                self.free(core::mem::replace(&mut block, next));
            }
        }
    }

    fn open_segments(&self) -> impl Iterator<Item = *mut Segment> + use<> {
        let listed = |segment: *mut Segment| Some(segment).filter(|it| !it.is_null());
        // SAFETY: a listed segment is live.
        core::iter::successors(listed(self.open), move |segment| listed(unsafe { (**segment).next }))
    }

    fn take_small(&mut self, block_bytes: usize) -> Option<usize> {
        self.slabs.take(block_bytes).or_else(|| {
            let (unit, _) = self.take_run(1, 1, false, Use::SmallObjects)?;
            // SAFETY: it has just been taken.
            unsafe { self.slabs.add(unit, block_bytes) };
            self.slabs.take(block_bytes)
        })
    }

    fn take_run(
        &mut self,
        count: usize,
        alignment: usize,
        wants_new: bool,
        used_for: Use,
    ) -> Option<(*mut Unit, bool)> {
        let mut existing = self.open_segments().filter(|_| !wants_new);
        let taken = existing.find_map(|segment| {
            // SAFETY: a listed segment is live.
            let Segment { is_single, taken, units, used_for: its_use, .. } = *unsafe { &*segment };
            let suits = its_use == used_for && (!is_single || (taken == 0 && 2 * count > units));
            suits.then(|| self.take_from(segment, count))?
        });
        taken.or_else(|| {
            let segment = self.add_segment(count * UNIT, alignment, used_for)?;
            self.take_from(segment, count)
        })
    }

    fn take_from(&mut self, segment: *mut Segment, count: usize) -> Option<(*mut Unit, bool)> {
        // SAFETY: the segment is an open one, and the lock is held.
        unsafe {
            let taken = Segment::take(segment, count)?;
            job::account(0, -((count * UNIT) as i64));
            if (*segment).taken == count {
                self.empty_bytes -= (*segment).units * UNIT;
                job::note_peak();
            }
            Some(taken)
        }
    }

    fn add_segment(&mut self, needed: usize, alignment: usize, used_for: Use) -> Option<*mut Segment> {
        let (exact, alignment) = (needed.next_multiple_of(GRAIN), alignment.max(GRAIN));
        let common = regions::lock()?.common_file_bytes();
        let is_single = needed > common / 2;
        let create =
            |bytes| regions::lock().ok_or(None)?.create(bytes, alignment, used_for).map(|start| (start, bytes));
        // If that fails, drop the cached empty segments, and ask for no more than is needed.
        let created = create(if is_single { exact } else { common }).or_else(|first| {
            self.remove_empty(0);
            create(exact).map_err(|second| second.or(first))
        });
        let (start, bytes) = created.map_err(|failure| failure.map(job::report)).ok()?;
        let segment = Segment::create(start, bytes, is_single, used_for, job::generation());
        let Some(segment) = segment.filter(|segment| index::set(start..start + bytes, *segment).is_some()) else {
            // SAFETY: nothing has been handed out of it.
            unsafe { unmap(start, bytes, job::generation()) };
            return None;
        };
        // SAFETY: it has just been made.
        unsafe { (*segment).next = core::mem::replace(&mut self.open, segment) };
        self.empty_bytes += bytes;
        Some(segment)
    }

    unsafe fn free(&mut self, block: usize) {
        let Some(segment) = index::find(block) else { return };
        // SAFETY: the block is live, and so its segment is.
        unsafe {
            let (unit, is_open) = (Segment::unit_at(segment, block), (*segment).is_open);
            if !(*unit).is_taken || ((*unit).block_bytes == 0 && (*unit).start != block) {
                sys::abort("free(): invalid pointer\n");
            }
            if (*unit).block_bytes != 0 && !self.slabs.give_back(unit, block, is_open) {
                return;
            }
            let bytes = (*unit).run as usize * UNIT;
            Segment::give_back(segment, unit);
            if (*segment).generation == job::generation() {
                job::account(0, bytes as i64);
            }
            match (is_open, (*segment).taken) {
                (true, 0) => {
                    self.empty_bytes += (*segment).units * UNIT;
                    // More than the reserve could not stay in memory, and would be written out and read back.
                    let limit = job::control().map_or(0, |control| control.limit_bytes.load(Relaxed));
                    self.remove_empty(reserve_bytes(limit) as usize);
                }
                (true, _) => {}
                (false, 0) => destroy(segment),
                // Pages that were copied since the fork are ordinary memory.
                (false, _) => _ = sys::call(sys::MADVISE, [(*unit).start, bytes, sys::MADV_DONTNEED as usize]),
            }
        }
    }

    /// Gives back empty segments, the largest first, until no more than this is left in them.
    fn remove_empty(&mut self, kept_bytes: usize) {
        // SAFETY: listed segments are live, and one is destroyed only once it is off the list.
        unsafe {
            while self.empty_bytes > kept_bytes {
                let empty = self.open_segments().filter(|segment| (**segment).taken == 0);
                let Some(largest) = empty.max_by_key(|segment| (**segment).units) else { return };
                match self.open_segments().find(|segment| (**segment).next == largest) {
                    Some(before) => (*before).next = (*largest).next,
                    None => self.open = (*largest).next,
                }
                self.empty_bytes -= (*largest).units * UNIT;
                destroy(largest);
            }
        }
    }

    fn close(&mut self, keeps_large_blocks: bool) {
        self.remove_empty(0);
        self.slabs = Slabs::EMPTY;
        let mut link = &raw mut self.open;
        // SAFETY: listed segments are live.
        unsafe {
            while let Some(segment) = (*link).as_mut() {
                segment.is_open = keeps_large_blocks && segment.used_for == Use::LargeBlocks;
                if segment.is_open { link = &raw mut segment.next } else { *link = segment.next }
            }
        }
    }
}

/// # Safety
/// The segment is empty, and on no list.
unsafe fn destroy(segment: *mut Segment) {
    // SAFETY: the caller's.
    unsafe {
        unmap((*segment).start, (*segment).units * UNIT, (*segment).generation);
        Segment::destroy(segment);
    }
}

unsafe fn unmap(start: usize, bytes: usize, generation: u32) {
    index::set(start..start + bytes, null_mut());
    // SAFETY: no block in it is live.
    let _ = regions::lock().map(|mut regions| unsafe { regions.unmap(&(start..start + bytes)) });
    if generation == job::generation() {
        job::account(0, -(bytes as i64));
    }
}
