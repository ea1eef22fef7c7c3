//! The memory under a tensor.
//!
//! Getting fresh pages from the kernel costs more than reading a cached file into them. So large tensors get their own
//! mappings, in huge pages where possible. Those are reused for a later tensor, or returned straight to the system.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, Weak};

use crate::error::{Error, Result};
use crate::pages::{self, HUGE_PAGE, Mapping};

/// From here on, rounding up to a page wastes at most 3%.
const MIN_MAPPED: usize = 128 << 10;
/// What PyTorch gives its own tensors.
const ALIGNMENT: usize = 64;
/// Linux allows a process 65,530 mappings by default, and the job needs its share.
const MAX_MAPPINGS: usize = 30_000;
/// Address space only, until it is used.
const ARENA_BYTES: usize = 256 << 20;
/// From this size on, the partly used huge page that packing holds is at most a sixteenth of the total.
const MIN_PACKED_BYTES: u64 = 16 * HUGE_PAGE as u64;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Memory {
    pub start: NonNull<u8>,
    pub len: usize,
    mapping: Option<Mapping>,
}

// SAFETY: it owns its allocation and never touches the bytes; whoever uses `start` sees to that being sound.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// Hands out memory. When packing, it lays tensors end to end, so that small ones are in huge pages too. It then holds
/// the unused part of the last huge page.
#[derive(Default)]
pub(crate) struct Arena {
    packing: bool,
    rest: Option<Mapping>,
}

impl Arena {
    /// Packs only if one huge page is small compared with `spare_bytes`.
    pub fn new(spare_bytes: u64) -> Self {
        Self { packing: Mapping::DIVISIBLE && spare_bytes >= MIN_PACKED_BYTES, rest: None }
    }

    /// The most that it holds itself.
    pub fn overhead(&self) -> u64 {
        if self.packing { HUGE_PAGE as u64 } else { 0 }
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<Memory> {
        let failed = || Error::OutOfMemory(bytes);
        let len = usize::try_from(bytes).map_err(|_| failed())?;
        let layout = layout(len).ok_or_else(failed)?;
        if len >= MIN_MAPPED && MAPPINGS.load(Relaxed) < MAX_MAPPINGS {
            let mapping = self.packed(len).or_else(|| Mapping::new(len)).ok_or_else(failed)?;
            MAPPINGS.fetch_add(1, Relaxed);
            return Ok(Memory { start: mapping.start(), len, mapping: Some(mapping) });
        }
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failed)?;
        Ok(Memory { start, len, mapping: None })
    }

    /// Gives back what was not handed out.
    pub fn trim(&mut self) {
        self.rest = None;
    }

    fn packed(&mut self, len: usize) -> Option<Mapping> {
        if !self.packing || len > ARENA_BYTES {
            return None;
        }
        self.rest.as_mut().and_then(|rest| rest.split_front(len)).or_else(|| {
            self.rest = Mapping::new(ARENA_BYTES);
            self.rest.as_mut()?.split_front(len)
        })
    }
}

impl Memory {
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

/// Where a dropped block leaves its memory, if the stream may still reuse it.
pub(crate) type ReturnSlot = OnceLock<Memory>;

/// Memory that its holder owns until it is dropped, even if the stream that made it is gone.
pub struct Block {
    memory: Option<Memory>,
    return_slot: Weak<ReturnSlot>,
}

impl Block {
    pub(crate) fn lent(memory: Memory, return_slot: Weak<ReturnSlot>) -> Self {
        Self { memory: Some(memory), return_slot }
    }

    pub fn bytes(&self) -> *mut [u8] {
        let (start, len) = self.memory.as_ref().map_or((NonNull::dangling(), 0), |memory| (memory.start, memory.len));
        std::ptr::slice_from_raw_parts_mut(start.as_ptr(), len)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let (Some(return_slot), Some(memory)) = (self.return_slot.upgrade(), self.memory.take()) {
            return_slot.get_or_init(|| memory);
        }
    }
}

/// Faults in `target` before it is overwritten, which is cheaper than a page fault for every small page.
pub(crate) fn fault_in(target: &mut [u8]) {
    let (head, rest) = target.split_at_mut(target.as_ptr().align_offset(HUGE_PAGE).min(target.len()));
    let chunks = [head].into_iter().chain(rest.chunks_mut(HUGE_PAGE));
    chunks.filter(|chunk| chunk.len() >= MIN_MAPPED).for_each(pages::fault_in);
}
