//! Small blocks: a unit holds many of one size.

use super::segment::{UNIT, Unit};
use core::ptr::null_mut;

pub const MAX_BYTES: usize = UNIT / 2;
/// Sizes go up by 16 bytes to 128, and then by four to each doubling.
const SIZES: usize = 8 + 4 * (MAX_BYTES.ilog2() as usize - 7);

/// The block size that serves a request. Slabs are aligned to their length, so a size that is a multiple of the
/// alignment gives aligned blocks.
pub fn block_bytes(bytes: usize, alignment: usize) -> usize {
    let bytes = bytes.max(16).next_multiple_of(alignment);
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16))
}

fn list(block_bytes: usize) -> usize {
    let doubling = (block_bytes - 1).max(127).ilog2() as usize;
    if block_bytes <= 128 { block_bytes / 16 - 1 } else { 4 * doubling - 25 + (block_bytes >> (doubling - 2)) }
}

/// For each size, the slabs that have room.
pub struct Slabs([*mut Unit; SIZES]);

impl Slabs {
    pub const EMPTY: Self = Self([null_mut(); SIZES]);

    pub fn take(&mut self, block_bytes: usize) -> Option<usize> {
        let slab = Some(self.0[list(block_bytes)]).filter(|slab| !slab.is_null())?;
        // SAFETY: a listed slab is live and has room, and each freed block holds the address of the next.
        unsafe {
            let mut block = (*slab).freed;
            if block == 0 {
                block = (*slab).start + usize::from((*slab).unused_from) * block_bytes;
                (*slab).unused_from += 1;
            } else {
                (*slab).freed = *(block as *const usize);
            }
            (*slab).live += 1;
            if usize::from((*slab).live) == UNIT / block_bytes {
                self.unlink(slab);
            }
            Some(block)
        }
    }

    /// # Safety
    /// The unit has just been taken.
    pub unsafe fn add(&mut self, slab: *mut Unit, block_bytes: usize) {
        // SAFETY: the caller's.
        unsafe {
            ((*slab).block_bytes, (*slab).live, (*slab).unused_from, (*slab).freed) = (block_bytes as u16, 0, 0, 0);
            self.link(slab);
        }
    }

    /// Says whether the slab is now empty, and so no longer listed. The slabs of a closed segment are never listed.
    ///
    /// # Safety
    /// The block is a live one of that slab.
    pub unsafe fn give_back(&mut self, slab: *mut Unit, block: usize, is_open: bool) -> bool {
        // SAFETY: the caller's.
        unsafe {
            let was_full = usize::from((*slab).live) == UNIT / usize::from((*slab).block_bytes);
            (*slab).live -= 1;
            if !is_open {
                return (*slab).live == 0;
            }
            (block as *mut usize).write(core::mem::replace(&mut (*slab).freed, block));
            if was_full {
                self.link(slab);
            }
            if (*slab).live == 0 {
                self.unlink(slab);
            }
            (*slab).live == 0
        }
    }

    unsafe fn link(&mut self, slab: *mut Unit) {
        // SAFETY: it and every listed slab are live.
        unsafe {
            let first = core::mem::replace(&mut self.0[list((*slab).block_bytes.into())], slab);
            ((*slab).previous, (*slab).next) = (null_mut(), first);
            if !first.is_null() {
                (*first).previous = slab;
            }
        }
    }

    unsafe fn unlink(&mut self, slab: *mut Unit) {
        // SAFETY: it is listed, and every listed slab is live.
        unsafe {
            let (previous, next) = ((*slab).previous, (*slab).next);
            if previous.is_null() {
                self.0[list((*slab).block_bytes.into())] = next;
            } else {
                (*previous).next = next;
            }
            if !next.is_null() {
                (*next).previous = previous;
            }
        }
    }
}
