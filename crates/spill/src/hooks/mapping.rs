//! `mmap` and related functions, through which Python gets its arenas, and jemalloc and mimalloc all their memory.

use super::shared;
use crate::arenas::{self, ARENA_BYTES};
use crate::callers::{self, export_with_caller};
use crate::pressure::{self, Request};
use crate::sys::{self, Errno, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MREMAP_FIXED, MREMAP_MAYMOVE, READ_WRITE};
use crate::{job, next, regions, untouched};
use core::ffi::c_int;

/// Python's arenas were once this small.
const MIN_BYTES: usize = 256 << 10;
const MAX_BYTES: usize = 1 << 46;

const PROT_WRITE: c_int = 2;
const MADV_FREE: c_int = 8;
const MADV_KEEPONFORK: c_int = 19;
const MADV_DONTNEED_LOCKED: c_int = 24;
/// Advice on speed alone: patterns of access, huge pages, and paging in or out.
const HINTS: [c_int; 10] = [0, 1, 2, 3, 14, 15, 20, 21, 22, 23];

fn status(result: Result<(), Errno>) -> c_int {
    result.map_err(sys::set_errno).map_or(-1, |()| 0)
}

export_with_caller!(mmap, mmap_from, 6);
export_with_caller!(mmap64, mmap_from, 6);

unsafe extern "C" fn mmap_from(
    start: usize,
    bytes: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
    caller: usize,
) -> usize {
    // Any other flag asks for something that a spill file can't give: a stack, huge pages or a fixed address.
    let is_plain = protection == READ_WRITE && flags | MAP_NORESERVE == sys::ANONYMOUS && offset == 0;
    let may_spill = is_plain && (MIN_BYTES..MAX_BYTES).contains(&bytes);
    if let Some(spilled) = may_spill.then(|| spill(bytes, caller)).flatten() {
        arenas::add(spilled, bytes);
        return spilled;
    }
    if flags & MAP_FIXED != 0 {
        arenas::remove(start, bytes);
    }
    let replaced = (flags & MAP_FIXED != 0).then(|| regions::lock_if_spilled(start, bytes)).flatten();
    // SAFETY: the caller's.
    let mapped = unsafe { next::mmap(start, bytes, protection, flags, fd, offset) };
    if mapped != MAP_FAILED {
        replaced.into_iter().for_each(|(mut regions, range)| regions.forget(&range));
        if may_spill && bytes > ARENA_BYTES {
            untouched::add(mapped, bytes, false);
        } else if may_spill && bytes == ARENA_BYTES && !callers::may_pin(caller) {
            arenas::add(mapped, bytes);
        }
        if flags == sys::MAP_SHARED && protection == READ_WRITE && offset == 0 {
            shared::note_mapping(fd, mapped, bytes);
        }
    }
    mapped
}

/// A new mapping of spilled memory, if there is no room for an ordinary one.
fn spill(bytes: usize, caller: usize) -> Option<usize> {
    let request = if bytes <= ARENA_BYTES { Request::Small } else { Request::Mapping };
    (pressure::should_spill(bytes, request) && !callers::may_pin(caller)).then_some(())?;
    let taken = regions::lock()?.take(bytes.next_multiple_of(sys::page_bytes()));
    taken.map_err(|failure| failure.map(job::report)).ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: usize, bytes: usize) -> c_int {
    untouched::remove(start);
    shared::note_unmapping();
    arenas::remove(start, bytes);
    // SAFETY: the caller's.
    unsafe {
        match regions::lock_if_spilled(start, bytes) {
            Some((mut regions, range)) => status(regions.unmap(&range)),
            None => next::munmap(start, bytes),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(start: usize, bytes: usize, new_bytes: usize, flags: c_int, to: usize) -> usize {
    arenas::remove(start, bytes);
    arenas::remove(to, if flags & MREMAP_FIXED == 0 { 0 } else { new_bytes });
    let fail = |errno| (sys::set_errno(errno), MAP_FAILED).1;
    // SAFETY: the caller's. A mapping that moves is copied whole before the old one goes.
    unsafe {
        if let Some((mut regions, range)) = regions::lock_if_spilled(start, bytes) {
            let is_simple = flags & !MREMAP_MAYMOVE == 0 && (1..MAX_BYTES).contains(&new_bytes);
            let new_end = start + new_bytes.min(MAX_BYTES).next_multiple_of(sys::page_bytes());
            if is_simple && new_end <= range.end {
                let tail = new_end..range.end;
                return if tail.is_empty() { start } else { regions.unmap(&tail).map_or_else(fail, |()| start) };
            }
            if is_simple && flags == 0 {
                return fail(sys::ENOMEM);
            }
            if is_simple && regions.is_plain(&range) {
                drop(regions);
                let new = mmap_from(0, new_bytes, READ_WRITE, sys::ANONYMOUS, -1, 0, 0);
                if new != MAP_FAILED {
                    (new as *mut u8).copy_from_nonoverlapping(start as *const u8, range.len());
                    munmap(start, bytes);
                }
                return new;
            }
            if let Err(errno) = regions.unspill(&range, true) {
                return fail(errno);
            }
        }
        let replaced = (flags & MREMAP_FIXED != 0).then(|| regions::lock_if_spilled(to, new_bytes)).flatten();
        let moved = next::mremap(start, bytes, new_bytes, flags, to);
        replaced.filter(|_| moved != MAP_FAILED).into_iter().for_each(|(mut regions, range)| regions.forget(&range));
        moved
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: usize, bytes: usize, protection: c_int) -> c_int {
    arenas::remove(start, bytes);
    // SAFETY: the caller's.
    let pass_on = || unsafe { next::mprotect(start, bytes, protection) };
    let Some((mut regions, range)) = regions::lock_if_spilled(start, bytes) else { return pass_on() };
    match pass_on() {
        0 => (regions.set_protection(&range, protection), 0).1,
        // Code can't be run from a file system that is mounted `noexec`.
        _ if sys::errno() == sys::EACCES && regions.unspill(&range, protection & PROT_WRITE != 0).is_ok() => pass_on(),
        failed => failed,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: usize, bytes: usize, advice: c_int) -> c_int {
    arenas::remove(start, bytes);
    // SAFETY: the caller's.
    let pass_on = |advice| unsafe { next::madvise(start, bytes, advice) };
    let spilled = (!HINTS.contains(&advice)).then(|| regions::lock_if_spilled(start, bytes)).flatten();
    let Some((mut regions, range)) = spilled else { return pass_on(advice) };
    match advice {
        sys::MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => {
            match pass_on(if advice == MADV_FREE { sys::MADV_DONTNEED } else { advice }) {
                // SAFETY: the caller has given the contents up.
                0 => status(unsafe { regions.zero(&range) }),
                failed => failed,
            }
        }
        sys::MADV_REMOVE => status(Err(sys::EINVAL)),
        sys::MADV_WIPEONFORK | MADV_KEEPONFORK => {
            let mut rest = range.clone();
            while let Some(gap) = regions.first_gap(&rest) {
                // SAFETY: the caller's.
                if unsafe { next::madvise(gap.start, gap.len(), advice) } != 0 {
                    return -1;
                }
                rest.start = gap.end;
            }
            status(regions.set_wipes_on_fork(&range, advice == sys::MADV_WIPEONFORK))
        }
        // Other advice sets a flag on the mapping, which a later freeze would lose, so freeze now. RDMA libraries set
        // such a flag before they pin memory, which the kernel allows once the mapping is private.
        _ => (regions.freeze(&range), pass_on(advice)).1,
    }
}

/// The kernel copies a frozen page into ordinary memory as it locks it.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlock(start: usize, bytes: usize) -> c_int {
    arenas::remove(start, bytes);
    let offset = start % sys::page_bytes();
    if let Some((mut regions, range)) = regions::lock_if_spilled(start - offset, bytes.saturating_add(offset)) {
        regions.freeze(&range);
    }
    // SAFETY: the caller's.
    unsafe { next::mlock(start, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlockall(flags: c_int) -> c_int {
    pressure::stop();
    regions::lock().into_iter().for_each(|mut regions| regions.freeze_all(false));
    // SAFETY: it takes only a number.
    unsafe { next::mlockall(flags) }
}
