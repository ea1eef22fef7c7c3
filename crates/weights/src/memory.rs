//! The memory under a tensor.
//!
//! Getting fresh pages from the kernel costs more than reading a cached file into them. So large tensors get mappings
//! of their own, which can use huge pages, are handed on to a later tensor, and go straight back to the system.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, Weak};

use crate::error::{Error, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// From here on, rounding up to a page wastes at most 3%.
const LEAST_MAPPED: usize = 128 << 10;
/// What PyTorch gives its own tensors.
const ALIGNMENT: usize = 64;
/// Linux allows a process 65,530 mappings by default, and the job needs its share.
const MOST_MAPPINGS: usize = 30_000;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Memory {
    pub start: NonNull<u8>,
    pub len: usize,
    mapping: Option<pages::Mapping>,
}

// SAFETY: it owns its allocation and never touches the bytes; whoever uses `start` sees to that being sound.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(bytes: u64) -> Result<Self> {
        let failed = || Error::OutOfMemory(bytes);
        let len = usize::try_from(bytes).map_err(|_| failed())?;
        let layout = layout(len).ok_or_else(failed)?;
        if len >= LEAST_MAPPED && MAPPINGS.load(Relaxed) < MOST_MAPPINGS {
            let (mapping, start) = pages::Mapping::new(len).ok_or_else(failed)?;
            MAPPINGS.fetch_add(1, Relaxed);
            return Ok(Self { start, len, mapping: Some(mapping) });
        }
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failed)?;
        Ok(Self { start, len, mapping: None })
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }
}

fn layout(len: usize) -> Option<Layout> {
    Layout::from_size_align(len.max(1), ALIGNMENT).ok()
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_mapped() {
            MAPPINGS.fetch_sub(1, Relaxed);
        } else if let Some(layout) = layout(self.len) {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

/// Where a block leaves its memory when it dies, if the stream still cares.
pub(crate) type Return = OnceLock<Memory>;

/// Memory that belongs to its holder alone until it is dropped, whatever becomes of the stream that made it.
pub struct Block {
    memory: Option<Memory>,
    home: Weak<Return>,
}

impl Block {
    /// Zeroed memory, aligned for any element.
    pub fn new(bytes: u64) -> Result<Self> {
        Ok(Self::lent(Memory::new(bytes)?, Weak::new()))
    }

    pub(crate) fn lent(memory: Memory, home: Weak<Return>) -> Self {
        Self { memory: Some(memory), home }
    }

    pub fn bytes(&self) -> *mut [u8] {
        let (start, len) = self.memory.as_ref().map_or((NonNull::dangling(), 0), |memory| (memory.start, memory.len));
        std::ptr::slice_from_raw_parts_mut(start.as_ptr(), len)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let (Some(home), Some(memory)) = (self.home.upgrade(), self.memory.take()) {
            home.get_or_init(|| memory);
        }
    }
}

/// Readies `target` for being overwritten, which is cheaper than a trap for every small page on the way.
pub(crate) fn fault_in(target: &mut [u8]) {
    target.chunks_mut(HUGE_PAGE).filter(|chunk| chunk.len() >= LEAST_MAPPED).for_each(pages::fault_in);
}

#[cfg(target_os = "linux")]
mod pages {
    use std::ffi::c_void;
    use std::ptr::{NonNull, null_mut};

    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
    use rustix::param::page_size;

    use super::HUGE_PAGE;

    pub struct Mapping(*mut c_void, usize);

    impl Mapping {
        /// Starts on a huge page's boundary and ends with the data, so that the tail uses small pages and wastes none.
        pub fn new(len: usize) -> Option<(Self, NonNull<u8>)> {
            let len = len.next_multiple_of(page_size());
            let spare = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
            // SAFETY: a new private mapping, of which only the unused ends are unmapped.
            unsafe {
                let access = ProtFlags::READ | ProtFlags::WRITE;
                let whole = mmap_anonymous(null_mut(), len + spare, access, MapFlags::PRIVATE).ok()?;
                let before = whole.addr().next_multiple_of(spare.max(1)) - whole.addr();
                let start = whole.byte_add(before);
                if spare > 0 {
                    // Failing at any of these costs only address space or speed.
                    let _ = munmap(whole, before);
                    let _ = munmap(start.byte_add(len), spare - before);
                    let _ = madvise(start, len, Advice::LinuxHugepage);
                }
                Some((Self(start, len), NonNull::new(start.cast())?))
            }
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: the range is this value's own, and nothing refers to it any more.
            let _ = unsafe { munmap(self.0, self.1) };
        }
    }

    pub fn fault_in(bytes: &mut [u8]) {
        let skip = bytes.as_ptr().align_offset(page_size());
        let Some(pages @ [_, ..]) = bytes.get_mut(skip..) else { return };
        let (start, last_page) = (pages.as_mut_ptr(), (pages.len() - 1) / page_size() * page_size());
        let mut resident = 0;
        // SAFETY: the range is borrowed for writing, and `mincore` writes one byte for the one page asked about.
        unsafe {
            // A huge page comes whole with the first touch, and without the lock that the call below holds.
            start.write_volatile(0);
            libc::mincore(start.add(last_page).cast(), 1, &mut resident);
            if resident & 1 == 0 {
                // Refused before Linux 5.14, which costs only speed.
                let _ = madvise(start.cast(), pages.len(), Advice::LinuxPopulateWrite);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod pages {
    use std::ptr::NonNull;

    pub struct Mapping(memmap2::MmapMut);

    impl Mapping {
        pub fn new(len: usize) -> Option<(Self, NonNull<u8>)> {
            let mut mapping = Self(memmap2::MmapMut::map_anon(len).ok()?);
            let start = NonNull::new(mapping.0.as_mut_ptr())?;
            Some((mapping, start))
        }
    }

    pub fn fault_in(_: &mut [u8]) {}
}
