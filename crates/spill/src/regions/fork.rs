//! Freezing: at a fork, and wherever else a region must stop writing to its file.

use super::table::View;
use super::{ANY, REGIONS, Regions, Use};
use crate::job;
use crate::sys::{self, BlockedSignals};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

/// With the disk full, this much around a page is frozen at once, since its neighbours would fail next.
const FULL_DISK_BYTES: usize = 16 << 20;

/// With `keeps_large_blocks`, those stay shared in the parent.
pub fn before_fork(keeps_large_blocks: bool) {
    let blocked = BlockedSignals::all();
    let Some(mut regions) = REGIONS.lock() else { return };
    regions.freeze_all(keeps_large_blocks);
    regions.blocked = Some(blocked);
    regions.keep_for_fork();
}

pub fn after_fork(is_child: bool, keeps_large_blocks: bool) {
    let Some(mut regions) = REGIONS.after_fork() else { return };
    regions.freeze_all(keeps_large_blocks);
    if is_child {
        regions.begin_child();
    }
    let blocked = regions.blocked.take();
    drop(regions);
    drop(blocked);
}

impl Regions {
    fn begin_child(&mut self) {
        if self.table.all().iter().any(|region| region.is_shared()) {
            sys::abort("memwarden: error: --spill could not give a forked process a private copy of spilled memory\n");
        }
        while let Some(region) = self.table.all().iter().copied().find(|region| region.wipes_on_fork) {
            // SAFETY: the job has asked for zeros here.
            if unsafe { self.clear_in_ram(&region) }.is_err() {
                sys::abort("memwarden: error: --spill could not clear MADV_WIPEONFORK memory in a forked process\n");
            }
        }
    }

    pub fn freeze(&mut self, range: &Range<usize>) {
        self.table.isolate(range).unwrap_or_else(|| self.table.overlapping(range)).for_each(|it| self.freeze_one(it));
    }

    pub fn freeze_all(&mut self, keeps_large_blocks: bool) {
        if ANY.load(Relaxed) {
            self.drop_spare();
            for index in 0..self.table.all().len() {
                if !(keeps_large_blocks && self.table.all()[index].used_for == Use::LargeBlocks) {
                    self.freeze_one(index);
                }
            }
            self.bytes_since_fork = if keeps_large_blocks { self.bytes_since_fork } else { 0 };
        }
    }

    /// After a SIGBUS at this address. Says whether the access should be tried again.
    pub fn freeze_unreserved(&mut self, address: usize) -> bool {
        let index = self.table.overlapping(&(address..address.saturating_add(1))).next();
        let Some(region) = index.map(|it| self.table.all()[it]).filter(|it| it.is_sparse) else { return false };
        if matches!(region.view, View::Shared(_)) {
            let start = address / FULL_DISK_BYTES * FULL_DISK_BYTES;
            self.freeze(&(start.max(region.start)..region.end.min(start + FULL_DISK_BYTES)));
            return true;
        }
        // Another thread may have frozen it since the fault. A second fault at one place is the disk's own error.
        let fault = (sys::pthread_self(), address);
        core::mem::replace(&mut self.last_fault, fault) != fault
    }

    fn freeze_one(&mut self, index: usize) {
        let region = self.table.all()[index];
        let View::Shared(place) = region.view else { return };
        // SAFETY: the table says that the region lies there.
        let frozen = unsafe { self.table.anchors.freeze(place, &(region.start..region.end), region.protection) };
        self.table.anchors.release(place);
        self.table.all()[index].view = if frozen.is_ok() { View::Frozen } else { View::Unfreezable };
        job::claimed_slot().inspect(|slot| slot.has_frozen.store(1, Relaxed));
    }
}
