//! The file that the watcher and every process of a job map and share. No process waits for another, so any of them can
//! be killed at any time. All zeros is a valid state.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicI64, AtomicU8, AtomicU32, AtomicU64};

/// Holds this file's path.
pub const VARIABLE: &core::ffi::CStr = c"MEMWARDEN_SPILL_CONTROL";
pub const PATH_BYTES: usize = 4096;
/// The mode of spill files. Temporary files are not executable, so the watcher can tell these from the job's own.
pub const FILE_MODE: u32 = 0o700;
const MAX_PROCESSES: usize = 2048;

/// Why a request that should have spilled did not.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Refusal {
    MaxReached = 1,
    DiskFull,
    FileSizeLimit,
    TooManyMappings,
    /// `Control::errno` says more.
    System,
    /// A device's block would not fit in host memory.
    HostFull,
    /// `Control::errno` is CUDA's status.
    NotPinned,
}

#[repr(C)]
pub struct Path([AtomicU8; PATH_BYTES]);

impl Path {
    /// False if it is too long.
    pub fn set(&self, path: &[u8]) -> bool {
        let fits = path.len() < PATH_BYTES;
        self.0.iter().zip(path.iter().chain(&[0])).filter(|_| fits).for_each(|(to, from)| to.store(*from, Relaxed));
        fits
    }

    pub fn as_ptr(&self) -> *const core::ffi::c_char {
        self.0.as_ptr().cast()
    }
}

/// One process's figures. Only that process writes them, except for `copied`.
#[repr(C)]
pub struct Slot {
    /// Zero while the slot is free.
    pub pid: AtomicU32,
    /// Spilled memory that it has not freed.
    pub held: AtomicU64,
    /// Disk space, which is `held` and what is reserved for the next requests.
    pub disk: AtomicU64,
    /// Ordinary memory that it has allocated and not yet touched, when it counted that, and its anonymous memory then.
    pub untouched: AtomicU64,
    pub untouched_at_ms: AtomicU64,
    pub anon_then: AtomicU64,
    /// Host memory that it holds or is requesting for a device, and that the kernel has not charged to it.
    pub uncounted: AtomicU64,
    pub uses_device: AtomicU32,
    /// Some of its spilled memory is frozen, so a write copies a page back to RAM.
    pub has_frozen: AtomicU32,
    /// The part of `held` that is in RAM again. The watcher counts it.
    pub copied: AtomicU64,
}

impl Slot {
    pub fn spilled_bytes(&self) -> u64 {
        self.held.load(SeqCst).saturating_sub(self.copied.load(Relaxed))
    }

    pub fn release(&self) {
        [&self.held, &self.disk, &self.untouched, &self.uncounted, &self.copied]
            .iter()
            .for_each(|it| it.store(0, Relaxed));
        [&self.uses_device, &self.has_frozen].iter().for_each(|flag| flag.store(0, Relaxed));
        self.pid.store(0, Release);
    }
}

#[repr(C)]
pub struct Control {
    pub directory: Path,
    pub max_bytes: AtomicU64,
    /// Disk space that is left to the job's own files.
    pub keep_free_bytes: AtomicU64,
    /// The disk space that spilling could take when the job began. Sparse files must fit in it together.
    pub first_room_bytes: AtomicU64,
    pub has_sparse_files: AtomicU32,
    /// For tests: every block spills.
    pub always: AtomicU32,

    /// A cgroup's `memory.stat`, or `/proc/meminfo`. The watcher writes the path that is not in use, and then switches.
    usage_files: [Path; 2],
    usage_turn: AtomicU32,
    pub limit_bytes: AtomicU64,
    /// Added to what that file gives: the kernel's own memory, less other programs' under a declared limit.
    pub usage_offset: AtomicI64,

    /// `granted` is the running total of ordinary memory granted. It may reach `grantable` before use is read again.
    pub granted: AtomicI64,
    pub grantable: AtomicI64,
    pub read_at_ms: AtomicU64,
    /// The room before spilling starts, at that reading. It is `i64::MAX` if only a lower bound was worked out.
    pub room: AtomicI64,

    /// This file, on which the watcher holds a lock.
    pub own_path: Path,
    pub knows_watcher_is_gone: AtomicU32,
    /// Spilled shared tensors, which no one process owns. Processes add to this, and the watcher recounts it.
    pub shared_bytes: AtomicU64,
    /// The most that was held since the watcher last looked.
    pub peak_bytes: AtomicU64,
    /// The latest `Refusal`, until the watcher takes it.
    pub refusal: AtomicU32,
    pub errno: AtomicU32,

    slots_used: AtomicU32,
    slots: [Slot; MAX_PROCESSES],
}

/// Large blocks spill once less than this is free. This reserve holds the spilled pages that are in use, the job's
/// code, and whatever can't be spilled.
pub fn reserve_bytes(limit_bytes: u64) -> u64 {
    (limit_bytes / 4).min(2 << 30).max(limit_bytes / 10)
}

impl Control {
    pub fn usage_file(&self) -> &Path {
        &self.usage_files[self.usage_turn.load(Acquire) as usize % 2]
    }

    pub fn set_usage_file(&self, path: &[u8]) {
        let turn = self.usage_turn.load(Relaxed) ^ 1;
        if self.usage_files[turn as usize % 2].set(path) {
            self.usage_turn.store(turn, Release);
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().take(self.slots_used.load(SeqCst) as usize).filter(|slot| slot.pid.load(Acquire) != 0)
    }

    pub fn claim(&self, pid: u32) -> Option<&Slot> {
        let index = self.slots.iter().position(|slot| slot.pid.compare_exchange(0, pid, SeqCst, Relaxed).is_ok())?;
        self.slots_used.fetch_max(index as u32 + 1, SeqCst);
        self.slots.get(index)
    }

    /// Frees the slots of processes that have gone, whose files the kernel has removed.
    pub fn release_where(&self, has_gone: impl Fn(u32) -> bool) {
        for slot in self.slots() {
            let pid = slot.pid.load(Acquire);
            // If two processes find it gone, only one frees it. `u32::MAX`, which is no pid, marks it meanwhile.
            if pid != u32::MAX && has_gone(pid) && slot.pid.compare_exchange(pid, u32::MAX, SeqCst, Relaxed).is_ok() {
                slot.release();
            }
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.slots().fold(self.shared_bytes.load(SeqCst), |sum, slot| sum.saturating_add(slot.spilled_bytes()))
    }

    pub fn disk_bytes(&self) -> u64 {
        self.slots().fold(self.shared_bytes.load(SeqCst), |sum, slot| sum.saturating_add(slot.disk.load(SeqCst)))
    }

    pub fn take_refusal(&self) -> Option<Refusal> {
        use Refusal::{DiskFull, FileSizeLimit, HostFull, MaxReached, NotPinned, System, TooManyMappings};
        let code = self.refusal.swap(0, Acquire);
        let all = [MaxReached, DiskFull, FileSizeLimit, TooManyMappings, System, HostFull, NotPinned];
        all.into_iter().find(|it| *it as u32 == code)
    }
}
