//! The spilled ranges of this process's address space, in order.

use super::anchors::{Anchors, Place};
use crate::sys;
use core::ffi::c_int;
use core::ops::Range;

/// Each region is at least one mapping, and the kernel allows a process 65,530.
const CAPACITY: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Slabs, Python's arenas and copies. Their files are never sparse, since some are written with a lock held.
    SmallObjects,
    /// Blocks from `malloc` that are too large for a slab. libc keeps none of its own records in one.
    LargeBlocks,
    Mapping,
}

#[derive(Clone, Copy)]
pub enum View {
    Shared(Place),
    Frozen,
    /// The kernel refused to freeze it, so all or part of it is still shared.
    Unfreezable,
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: usize,
    pub end: usize,
    pub view: View,
    pub used_for: Use,
    pub protection: c_int,
    /// It is all that is mapped of its file.
    pub is_whole: bool,
    /// Its file takes disk space only as it is written.
    pub is_sparse: bool,
    /// `MADV_WIPEONFORK`, which the kernel does not allow on a file.
    pub wipes_on_fork: bool,
    pub generation: u32,
}

impl Region {
    pub fn bytes(&self) -> usize {
        self.end - self.start
    }

    pub fn is_shared(&self) -> bool {
        !matches!(self.view, View::Frozen)
    }
}

pub struct Table {
    entries: *mut Region,
    count: usize,
    pub anchors: Anchors,
}

impl Table {
    pub const EMPTY: Self = Self { entries: core::ptr::null_mut(), count: 0, anchors: Anchors::EMPTY };

    pub fn all(&mut self) -> &mut [Region] {
        // SAFETY: the first `count` entries have been written.
        if self.count == 0 { &mut [] } else { unsafe { core::slice::from_raw_parts_mut(self.entries, self.count) } }
    }

    /// Whether two more cuts and a new region would fit.
    pub fn has_room(&mut self) -> bool {
        if self.entries.is_null() {
            let entries = sys::map(CAPACITY * size_of::<Region>(), sys::READ_WRITE, sys::ANONYMOUS, -1);
            self.entries = entries.unwrap_or(0) as *mut Region;
        }
        !self.entries.is_null() && self.count + 3 <= CAPACITY
    }

    pub fn insert(&mut self, region: Region) {
        assert!(!self.entries.is_null() && self.count < CAPACITY);
        let index = self.all().partition_point(|it| it.start < region.start);
        // SAFETY: there is room for one more.
        unsafe {
            self.entries.add(index).copy_to(self.entries.add(index + 1), self.count - index);
            self.entries.add(index).write(region);
        }
        self.count += 1;
    }

    pub fn remove(&mut self, indices: Range<usize>) {
        self.all().copy_within(indices.end.., indices.start);
        self.count -= indices.len();
    }

    pub fn overlapping(&mut self, range: &Range<usize>) -> Range<usize> {
        let first = self.all().partition_point(|it| it.end <= range.start);
        first..self.all().partition_point(|it| it.start < range.end && !range.is_empty()).max(first)
    }

    /// Cuts regions at both ends of the range, and gives those inside it. `None` if the table is full.
    pub fn isolate(&mut self, range: &Range<usize>) -> Option<Range<usize>> {
        for at in [range.start, range.end] {
            let index = self.all().partition_point(|it| it.end <= at);
            if let Some(whole) = self.all().get(index).copied().filter(|it| it.start < at) {
                self.has_room().then_some(())?;
                self.all()[index] = Region { end: at, is_whole: false, ..whole };
                let view = match whole.view {
                    View::Shared(place) => View::Shared(self.anchors.split(place, at - whole.start)),
                    other => other,
                };
                self.insert(Region { start: at, view, is_whole: false, ..whole });
            }
        }
        Some(self.overlapping(range))
    }
}
