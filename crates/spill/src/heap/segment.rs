//! One file's worth of the heap, in units. The records are kept in ordinary memory, so that freeing a large block
//! reads nothing back from the disk.

use crate::regions::Use;
use crate::sys;
use core::ptr::null_mut;

/// No smaller than a page on any machine.
pub const UNIT: usize = 64 << 10;

/// A run of units is free, one block, or a slab of small blocks. Its first unit describes it.
#[repr(C)]
pub struct Unit {
    pub run: u32,
    pub is_taken: bool,
    /// The size of a slab's blocks; zero for one block.
    pub block_bytes: u16,
    pub live: u16,
    /// Blocks from this one on have never been handed out.
    pub unused_from: u16,
    /// The address of the latest freed block, which holds that of the one before; zero for none.
    pub freed: usize,
    pub start: usize,
    /// Slabs of one size that have room.
    pub previous: *mut Unit,
    pub next: *mut Unit,
}

/// Its units' records follow it.
#[repr(C)]
pub struct Segment {
    pub start: usize,
    pub units: usize,
    pub taken: usize,
    /// Units from this one on still hold the zeros of a new file.
    unused_from: usize,
    /// No free run is longer.
    longest: usize,
    /// It was made for one large block. A small block in it would keep the whole segment from being released.
    pub is_single: bool,
    pub used_for: Use,
    /// False after a fork. The segment is then frozen, so writes would go to RAM, and it serves no more requests.
    pub is_open: bool,
    pub generation: u32,
    pub next: *mut Segment,
}

impl Segment {
    fn record_bytes(units: usize) -> usize {
        size_of::<Self>() + units * size_of::<Unit>()
    }

    pub fn create(start: usize, bytes: usize, is_single: bool, used_for: Use, generation: u32) -> Option<*mut Self> {
        let units = bytes / UNIT;
        let run = u32::try_from(units).ok()?;
        let segment = sys::map(Self::record_bytes(units), sys::READ_WRITE, sys::ANONYMOUS, -1).ok()? as *mut Self;
        let (taken, unused_from, longest, is_open, next) = (0, 0, units, true, null_mut());
        // SAFETY: the mapping has room for it, and zeros are a valid `Unit`.
        unsafe {
            segment.write(Self {
                start,
                units,
                taken,
                unused_from,
                longest,
                is_single,
                used_for,
                is_open,
                generation,
                next,
            });
            (*Self::unit(segment, 0)).run = run;
        }
        Some(segment)
    }

    /// # Safety
    /// Nothing may refer to the segment again.
    pub unsafe fn destroy(segment: *mut Self) {
        // SAFETY: the caller's.
        unsafe { sys::unmap(segment as usize, Self::record_bytes((*segment).units)) };
    }

    /// # Safety
    /// The segment has that many units.
    unsafe fn unit(segment: *mut Self, index: usize) -> *mut Unit {
        // SAFETY: the caller's.
        unsafe { segment.add(1).cast::<Unit>().add(index) }
    }

    /// # Safety
    /// The address is in the segment.
    pub unsafe fn unit_at(segment: *mut Self, address: usize) -> *mut Unit {
        // SAFETY: the caller's.
        unsafe { Self::unit(segment, (address - (*segment).start) / UNIT) }
    }

    /// Takes the first free run that is long enough, joining free neighbours on the way. Says if it is all zeros.
    ///
    /// # Safety
    /// The heap's lock is held.
    pub unsafe fn take(segment: *mut Self, count: usize) -> Option<(*mut Unit, bool)> {
        // SAFETY: runs cover the segment exactly, so every index is within it.
        unsafe {
            let (units, mut index) = ((*segment).units, 0);
            (count <= (*segment).longest.min(units - (*segment).taken)).then_some(())?;
            while index < units {
                let unit = Self::unit(segment, index);
                let mut run = (*unit).run as usize;
                while !(*unit).is_taken && index + run < units && !(*Self::unit(segment, index + run)).is_taken {
                    run += (*Self::unit(segment, index + run)).run as usize;
                    (*unit).run = run as u32;
                }
                if !(*unit).is_taken && run >= count {
                    if run > count {
                        let rest = Self::unit(segment, index + count);
                        ((*rest).run, (*rest).is_taken) = ((run - count) as u32, false);
                    }
                    ((*unit).run, (*unit).is_taken, (*unit).block_bytes) = (count as u32, true, 0);
                    (*unit).start = (*segment).start + index * UNIT;
                    let is_zero = index >= (*segment).unused_from;
                    (*segment).unused_from = (*segment).unused_from.max(index + count);
                    (*segment).taken += count;
                    return Some((unit, is_zero));
                }
                index += run;
            }
            (*segment).longest = count - 1;
            None
        }
    }

    /// # Safety
    /// The heap's lock is held, and the unit begins a taken run of this segment.
    pub unsafe fn give_back(segment: *mut Self, unit: *mut Unit) {
        // SAFETY: the caller's.
        unsafe {
            (*unit).is_taken = false;
            (*segment).taken -= (*unit).run as usize;
            (*segment).longest = (*segment).units;
        }
    }
}
