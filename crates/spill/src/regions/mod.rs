//! Spilled memory, and what makes it behave as private anonymous memory does.
//!
//! Only a shared mapping of a file can be written out, but a fork would leave it shared. So before a fork each one is
//! *frozen*: a private mapping of the same file takes its place. The file never changes again, its pages
//! can still be dropped, and a write by either process copies the page, as after any fork.

mod anchors;
mod fork;
mod table;

use crate::control::Refusal;
use crate::file::{self, Failure};
use crate::lock::{Guard, Lock};
use crate::sys::{self, BlockedSignals, Errno, READ_WRITE};
use crate::{job, sigbus};
use core::ffi::c_int;
use core::ops::{Deref, DerefMut, Range};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
pub use fork::{after_fork, before_fork};
pub use table::Use;
use table::{Region, Table, View};

/// With its anchor and the heap's records, a region is three mappings. This leaves the job half of the usual 65,530.
const MAX_REGIONS: usize = anchors::MAX_FILES;
/// A file for many small requests is one part in this many of what was spilled since the last fork, within bounds.
const GROWTH_PARTS: usize = 8;
const COMMON_FILE_BYTES: (usize, usize) = (2 << 20, 256 << 20);
/// Less than this is cleared by writing zeros, and not with a new file.
const MIN_REPLACED_BYTES: usize = 256 << 10;
/// After a refusal, requests as large are passed on for this long, or until space is given back.
const RETRY_MS: u64 = 200;

pub struct Regions {
    table: Table,
    /// What is left of the file that small mappings are cut from.
    spare: Range<usize>,
    bytes_since_fork: usize,
    refused: (u64, usize),
    /// The thread and the address of the last SIGBUS in a frozen region.
    last_fault: (usize, usize),
    /// The forking thread's signals.
    blocked: Option<BlockedSignals>,
}

static REGIONS: Lock<Regions> = Lock::new(Regions {
    table: Table::EMPTY,
    spare: 0..0,
    bytes_since_fork: 0,
    refused: (0, 0),
    last_fault: (0, 0),
    blocked: None,
});
static ANY: AtomicBool = AtomicBool::new(false);

/// Holds the lock with signals blocked, since a signal handler may call `munmap`.
pub struct Locked(Guard<'static, Regions>, #[expect(dead_code, reason = "it ends after the lock")] BlockedSignals);

impl Deref for Locked {
    type Target = Regions;

    fn deref(&self) -> &Regions {
        &self.0
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Regions {
        &mut self.0
    }
}

pub fn lock() -> Option<Locked> {
    let blocked = BlockedSignals::all();
    Some(Locked(REGIONS.lock()?, blocked))
}

#[inline]
pub fn any() -> bool {
    ANY.load(Acquire)
}

/// The lock and the pages of this range, if any of them is spilled.
pub fn lock_if_spilled(start: usize, bytes: usize) -> Option<(Locked, Range<usize>)> {
    let end = any().then(|| start.checked_add(bytes)?.checked_next_multiple_of(sys::page_bytes()))??;
    let mut regions = lock().filter(|_| start.is_multiple_of(sys::page_bytes()))?;
    (!regions.table.overlapping(&(start..end)).is_empty()).then_some((regions, start..end))
}

impl Regions {
    /// The size for a file that will serve many requests.
    pub fn common_file_bytes(&self) -> usize {
        (self.bytes_since_fork / GROWTH_PARTS).clamp(COMMON_FILE_BYTES.0, COMMON_FILE_BYTES.1) & !((1 << 20) - 1)
    }

    /// New spilled memory, all zeros. It counts as idle until the caller says otherwise.
    pub fn create(&mut self, bytes: usize, alignment: usize, used_for: Use) -> Result<usize, Option<Failure>> {
        if bytes >= self.refused.1 && sys::now_ms() < self.refused.0 {
            return Err(None);
        }
        job::account(bytes as i64, bytes as i64);
        self.map_new_file(bytes, alignment, used_for).map_err(|failure| {
            job::account(-(bytes as i64), -(bytes as i64));
            self.refused = (sys::now_ms() + RETRY_MS, bytes);
            Some(failure)
        })
    }

    fn map_new_file(&mut self, bytes: usize, alignment: usize, used_for: Use) -> Result<usize, Failure> {
        if self.table.all().len() >= MAX_REGIONS || !self.table.has_room() {
            return Err((Refusal::TooManyMappings, 0));
        }
        let control = job::control().ok_or(file::failure(sys::EINVAL))?;
        let (file, is_sparse) = file::create(control, bytes, used_for != Use::SmallObjects)?;
        if is_sparse {
            sigbus::install(|address| lock().is_some_and(|mut regions| regions.freeze_unreserved(address)));
        }
        let place = self.table.anchors.add(file.0).map_err(file::failure)?;
        let start = map_aligned(bytes, alignment, file.0).inspect_err(|_| self.table.anchors.release(place));
        let start = start.map_err(file::failure)?;
        self.forget(&(start..start + bytes));
        self.table.insert(Region {
            start,
            end: start + bytes,
            view: View::Shared(place),
            used_for,
            protection: READ_WRITE,
            is_whole: true,
            is_sparse,
            wipes_on_fork: false,
            generation: job::generation(),
        });
        self.bytes_since_fork += bytes;
        ANY.store(true, Release);
        Ok(start)
    }

    /// Spilled memory for `mmap`. Python asks for it 1 MiB at a time, so small requests share a file.
    pub fn take(&mut self, bytes: usize) -> Result<usize, Option<Failure>> {
        if bytes <= COMMON_FILE_BYTES.0 / 2 && self.spare.len() < bytes {
            self.drop_spare();
            let common = self.common_file_bytes();
            self.spare = self.create(common, 1, Use::SmallObjects).map_or(0..0, |start| start..start + common);
        }
        let start = if self.spare.len() >= bytes {
            self.spare.start += bytes;
            self.spare.start - bytes
        } else {
            self.create(bytes, 1, Use::Mapping)?
        };
        job::account(0, -(bytes as i64));
        job::note_peak();
        Ok(start)
    }

    fn drop_spare(&mut self) {
        let spare = core::mem::replace(&mut self.spare, 0..0);
        if !spare.is_empty() {
            job::account(0, -(spare.len() as i64));
            // SAFETY: it was never handed out.
            let _ = unsafe { self.unmap(&spare) };
        }
    }

    /// # Safety
    /// All of the range is readable, and nothing writes to it meanwhile.
    pub unsafe fn spill_in_place(&mut self, range: &Range<usize>) -> Option<()> {
        // SAFETY: the caller's. What takes the range's place is a copy of it.
        unsafe { self.replace(range, |new| (new as *mut u8).copy_from_nonoverlapping(range.start as _, range.len())) }
    }

    /// Puts new spilled memory in the place of what is there, once `fill` has had its address.
    ///
    /// # Safety
    /// All of the range is mapped, and nothing may rely on what it holds.
    unsafe fn replace(&mut self, range: &Range<usize>, fill: impl FnOnce(usize)) -> Option<()> {
        self.table.isolate(range)?;
        let start = self.create(range.len(), 1, Use::SmallObjects).ok()?;
        fill(start);
        job::account(0, -(range.len() as i64));
        let new = start..start + range.len();
        // SAFETY: the caller's.
        unsafe {
            self.punch(range);
            if sys::move_mapping(start, range.start, range.len(), READ_WRITE).is_err() {
                return self.unmap(&new).ok().and(None);
            }
        }
        let index = self.table.overlapping(&new).start;
        let region = self.table.all()[index];
        self.table.remove(index..index + 1);
        self.forget(range);
        self.table.insert(Region { start: range.start, end: range.end, ..region });
        Some(())
    }

    /// # Safety
    /// Nothing may use the range again.
    pub unsafe fn unmap(&mut self, range: &Range<usize>) -> Result<(), Errno> {
        self.table.isolate(range).ok_or(sys::ENOMEM)?;
        // SAFETY: the caller's.
        unsafe {
            self.punch(range);
            sys::call(sys::MUNMAP, [range.start, range.len()])?;
        }
        self.forget(range);
        Ok(())
    }

    /// Before a part of a file is unmapped: gives its space back, and saves writing its pages out.
    ///
    /// # Safety
    /// Nothing may rely on what the range holds.
    unsafe fn punch(&mut self, range: &Range<usize>) {
        let indices = self.table.isolate(range).unwrap_or_default();
        for region in self.table.all()[indices].iter().filter(|it| it.is_shared() && !it.is_whole) {
            // SAFETY: the caller's. No other process maps a region that is not frozen.
            let _ = unsafe { sys::call(sys::MADVISE, [region.start, region.bytes(), sys::MADV_REMOVE as usize]) };
        }
    }

    /// The range has been unmapped, or something else has been mapped there.
    pub fn forget(&mut self, range: &Range<usize>) {
        let indices = self
            .table
            .isolate(range)
            .unwrap_or_else(|| sys::abort("memwarden: error: --spill has too many mappings to track\n"));
        for index in indices.clone() {
            let region = self.table.all()[index];
            if let View::Shared(place) = region.view {
                self.table.anchors.release(place);
            }
            if region.generation == job::generation() {
                self.refused.0 = 0;
                job::account(-(region.bytes() as i64), 0);
            }
        }
        self.table.remove(indices);
    }

    pub fn set_protection(&mut self, range: &Range<usize>, protection: c_int) {
        let indices = self.table.isolate(range).unwrap_or_default();
        self.table.all()[indices].iter_mut().for_each(|region| region.protection = protection);
    }

    pub fn set_wipes_on_fork(&mut self, range: &Range<usize>, wipes: bool) -> Result<(), Errno> {
        let indices = self.table.isolate(range).ok_or(sys::ENOMEM)?;
        self.table.all()[indices].iter_mut().for_each(|region| region.wipes_on_fork = wipes);
        Ok(())
    }

    /// The first part of the range that is not spilled.
    pub fn first_gap(&mut self, range: &Range<usize>) -> Option<Range<usize>> {
        let (indices, mut gap) = (self.table.overlapping(range), range.clone());
        for region in &self.table.all()[indices] {
            if region.start > gap.start {
                return Some(gap.start..region.start);
            }
            gap.start = region.end;
        }
        (!gap.is_empty()).then_some(gap)
    }

    pub fn is_plain(&mut self, range: &Range<usize>) -> bool {
        let indices = self.table.overlapping(range);
        self.table.all()[indices].iter().all(|region| region.protection == READ_WRITE && !region.wipes_on_fork)
    }

    /// Copies the range back into ordinary memory, for a use that the kernel doesn't allow on a file mapping. Another
    /// thread's write would be lost during the copy, so the range is read-only then, unless it `stays_writable`.
    pub fn unspill(&mut self, range: &Range<usize>, stays_writable: bool) -> Result<(), Errno> {
        let indices = self.table.isolate(range).ok_or(sys::ENOMEM)?;
        for _ in indices.clone() {
            let region = self.table.all()[indices.start];
            let (start, bytes) = (region.start, region.bytes());
            let copy = sys::map(bytes, READ_WRITE, sys::ANONYMOUS, -1)?;
            // SAFETY: the copy has the same bytes when it takes the region's place.
            unsafe {
                sys::call(
                    sys::MPROTECT,
                    [start, bytes, if stays_writable { READ_WRITE } else { sys::READ_ONLY } as _],
                )?;
                (copy as *mut u8).copy_from_nonoverlapping(start as *const u8, bytes);
                sys::move_mapping(copy, start, bytes, region.protection)?;
            }
            self.forget_as_ram(&region)?;
        }
        Ok(())
    }

    /// # Safety
    /// Nothing may rely on what the region holds.
    unsafe fn clear_in_ram(&mut self, region: &Region) -> Result<(), Errno> {
        self.table.isolate(&(region.start..region.end)).ok_or(sys::ENOMEM)?;
        // SAFETY: the caller's.
        unsafe { sys::map_at(region.start, region.bytes(), region.protection, sys::ANONYMOUS, -1) }?;
        self.forget_as_ram(region)
    }

    /// Ordinary memory has taken the region's place, so the kernel takes over what the table did for it.
    fn forget_as_ram(&mut self, region: &Region) -> Result<(), Errno> {
        self.forget(&(region.start..region.end));
        if region.wipes_on_fork {
            // SAFETY: the job has given this advice.
            unsafe { sys::call(sys::MADVISE, [region.start, region.bytes(), sys::MADV_WIPEONFORK as usize]) }?;
        }
        Ok(())
    }

    /// Zeroes a range, as `MADV_DONTNEED` does for anonymous memory but not for a file. A hole in the file reads as
    /// zeros, but loses its reserved space, so holes are punched only in sparse files.
    ///
    /// # Safety
    /// Nothing may rely on what is there.
    pub unsafe fn zero(&mut self, range: &Range<usize>) -> Result<(), Errno> {
        let mut rest = range.clone();
        while let Some(index) = self.table.overlapping(&rest).next() {
            let region = self.table.all()[index];
            let part = region.start.max(rest.start)..region.end.min(rest.end);
            let (is_plain, is_large) = (self.is_plain(&part), part.len() >= MIN_REPLACED_BYTES);
            let may_lack_space = region.is_sparse && region.is_shared();
            rest.start = part.end;
            // SAFETY: the caller's.
            unsafe {
                let punch = || sys::call(sys::MADVISE, [part.start, part.len(), sys::MADV_REMOVE as usize]).is_ok();
                if (may_lack_space && punch()) || (is_plain && is_large && self.replace(&part, drop).is_some()) {
                    continue;
                }
                if is_plain && !may_lack_space && (!is_large || region.is_shared()) {
                    (part.start as *mut u8).write_bytes(0, part.len());
                } else {
                    self.clear_in_ram(&Region { start: part.start, end: part.end, ..region })?;
                }
            }
        }
        Ok(())
    }
}

fn map_aligned(bytes: usize, alignment: usize, fd: c_int) -> Result<usize, Errno> {
    let slack = if alignment > sys::page_bytes() { alignment } else { 0 };
    let outer = sys::map(bytes.checked_add(slack).ok_or(sys::ENOMEM)?, 0, sys::ANONYMOUS, -1)?;
    let start = outer.next_multiple_of(alignment);
    // SAFETY: all of it lies in the mapping that was just made.
    unsafe {
        sys::unmap(outer, start - outer);
        sys::unmap(start + bytes, outer + slack - start);
        sys::map_at(start, bytes, READ_WRITE, sys::MAP_SHARED, fd).inspect_err(|_| sys::unmap(start, bytes))
    }
}
