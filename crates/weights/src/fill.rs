//! Reading tensors, or parts of them, into memory that the caller has.

use std::sync::{Arc, Weak};
use std::time::Duration;

use safetensors::Dtype;

use crate::budget::Budget;
use crate::cast::Conversion;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, quoted};
use crate::memory::{Arena, Block};
use crate::readers::{Readers, Ticket};
use crate::stream::Usage;

/// Half of it is for comparing tied tensors or for staging, which never happen at once.
const MIN_BUDGET: u64 = 128 << 10;
/// Large enough for a copy to a device to run at full speed.
const STAGE_BYTES: u64 = 16 << 20;
/// Two being read into while two are copied from.
const STAGES: u64 = 4;
/// Conversion gets this part of the budget, beside the half for staging.
const SCRATCH_DIVISOR: u64 = 4;

/// Consecutive elements of one tensor, and where they go.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub tensor: usize,
    pub first_element: u64,
    /// The type to arrive as: the tensor's own, or one that it [`converts`](crate::converts) to.
    pub dtype: Dtype,
    pub target: *mut [u8],
}

pub struct Filler {
    readers: Readers,
    checkpoint: Arc<Checkpoint>,
    arena: Arena,
    budget: u64,
}

impl Filler {
    /// `total_bytes` is for the progress bar.
    pub fn new(checkpoint: Arc<Checkpoint>, budget: &Budget, total_bytes: u64) -> Result<Self> {
        budget.require(MIN_BUDGET, &checkpoint, None)?;
        let readers = Readers::new(Arc::clone(&checkpoint), budget.bytes / SCRATCH_DIVISOR, total_bytes);
        Ok(Self { readers, checkpoint, arena: Arena::new(total_bytes), budget: budget.bytes })
    }

    /// New memory for a target, aligned for any element. It is the caller's, and outside the budget.
    pub fn allocate(&mut self, bytes: u64) -> Result<Block> {
        Ok(Block::lent(self.arena.allocate(bytes)?, Weak::new()))
    }

    /// How many buffers the caller may use for targets that can't be read into, and their size. That is a power of
    /// two, because PyTorch rounds pinned memory up to one.
    pub fn stages(&self) -> (u64, u64) {
        (STAGES, 1 << (self.budget / 2 / STAGES).min(STAGE_BYTES).ilog2())
    }

    /// Leaves out the caller's stages.
    pub fn usage(&self) -> Usage {
        let held = self.readers.scratch_bytes();
        Usage { held, peak: held, read: self.readers.bytes_read() }
    }

    /// Starts reading, and returns what to `wait` for.
    ///
    /// # Safety
    /// Each target must stay valid, and be used by nothing else, until `wait` says that it is done or `self` is closed.
    pub unsafe fn start(&mut self, parts: impl IntoIterator<Item = Part>) -> Result<Ticket> {
        // Trim the arena before any page is touched, so that its unused end takes no memory.
        self.arena.trim();
        let mut ticket = 0;
        for Part { tensor, first_element, dtype, target } in parts {
            let tensor = self.checkpoint.tensor(tensor);
            let conversion = Conversion { to: Some(dtype) };
            let (bits, width) = (dtype.bitsize() as u64, dtype.bitsize().div_ceil(8));
            let end = first_element.checked_add((target.len() as u64).saturating_mul(8) / bits);
            if conversion.result(tensor.dtype) != dtype
                || end.is_none_or(|end| end > tensor.elements())
                || !(first_element * bits).is_multiple_of(8)
                || !target.len().is_multiple_of(width)
                || dtype != tensor.dtype && !target.addr().is_multiple_of(width)
            {
                let cause = format!("tensor {} does not fit the {dtype} memory given for it", quoted(tensor.name));
                return Err(Error::refused(self.checkpoint.path(), cause));
            }
            let skip = first_element * tensor.dtype.bitsize() as u64 / 8;
            // SAFETY: promised by the caller.
            ticket = ticket.max(unsafe { self.readers.add(&tensor, skip, conversion, target)? });
        }
        self.readers.flush()?;
        Ok(ticket)
    }

    /// Whether everything up to `ticket` was done within `timeout`.
    pub fn wait(&mut self, ticket: Ticket, timeout: Duration) -> Result<bool> {
        self.readers.wait(ticket, timeout)
    }

    /// Once this returns, no target is written to any more.
    pub fn close(&mut self) {
        self.readers.stop();
    }
}
