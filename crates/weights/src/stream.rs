//! Tensors one after another, read ahead of their consumer as far as the budget permits.
//!
//! Memory is granted only here, on the consumer's thread and in the order of the tensors, so no reader ever waits for
//! it. A tensor stays counted for two iterations after it is handed over, because a `for` loop still holds one tensor
//! while it asks for the next. After that it is the consumer's own, or sooner if the next would not fit otherwise.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use safetensors::Dtype;

use crate::budget::{Budget, MIN_SCRATCH};
use crate::cast::Conversion;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::memory::{Arena, Block, Memory, ReturnSlot};
use crate::readers::{Readers, Ticket};

/// Enough to keep every reader busy. A budget is a ceiling, not something to use up.
const AHEAD_BYTES: u64 = 64 << 20;
/// Bounds the queue when tensors are tiny.
const AHEAD_TENSORS: usize = 1024;
/// Memory kept for reuse: twice what is read ahead.
const IDLE_BYTES: u64 = 128 << 20;
/// Keeps the search for a block of the right size short.
const IDLE_BLOCKS: usize = 64;
/// Reading ahead always gets this part of the budget, or each small tensor would cost a round trip to a reader.
const MIN_AHEAD_DIVISOR: u64 = 32;
/// Conversion gets this part of the spare budget, which leaves most of it for reading ahead.
const SCRATCH_DIVISOR: u64 = 8;

pub struct Loaded {
    /// Its number in the checkpoint.
    pub number: usize,
    pub dtype: Dtype,
    pub block: Block,
}

/// Bytes counted against the budget, now and at most, and bytes of tensors read from the files.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub held: u64,
    pub peak: u64,
    pub read: u64,
}

pub struct Stream {
    // First, so that the threads have stopped before the memory that they write to is dropped.
    readers: Readers,
    checkpoint: Arc<Checkpoint>,
    conversion: Conversion,
    arena: Arena,
    budget: u64,
    /// The part of the budget that reading ahead and idle memory may take up.
    room: u64,
    admitted: usize,
    ahead: VecDeque<(Memory, Ticket)>,
    ahead_bytes: u64,
    lent: VecDeque<(Arc<ReturnSlot>, u64)>,
    idle: VecDeque<Memory>,
    idle_bytes: u64,
    held: u64,
    peak: u64,
}

impl Stream {
    /// Reads nothing yet. With `stages`, room is left for the copies that the consumer makes of each tensor.
    pub fn new(checkpoint: Arc<Checkpoint>, budget: &Budget, conversion: Conversion, stages: bool) -> Result<Self> {
        let (least, name) = Budget::least(&checkpoint, conversion).map_or((0, ""), |(least, by)| (least, by.name));
        budget.require(least, &checkpoint, Some(name))?;
        let scratch =
            if conversion.changes(&checkpoint) { MIN_SCRATCH + (budget.bytes - least) / SCRATCH_DIVISOR } else { 0 };
        let total_bytes: u64 = checkpoint.tensors().map(|tensor| tensor.bytes).sum();
        let readers = Readers::new(Arc::clone(&checkpoint), scratch, total_bytes);
        // Leave room for a stage's result, and for the previous result, which the loop still holds.
        let copies = if stages { least.saturating_mul(2) } else { 0 };
        // A checkpoint that fills only a few huge pages is not packed, so that its count stays exact.
        let arena = Arena::new(total_bytes.min(budget.bytes - least));
        let held = readers.scratch_bytes() + arena.overhead();
        let room = budget.bytes.saturating_sub(copies).saturating_sub(checkpoint.table_bytes());
        Ok(Self {
            room: room.max(budget.bytes / MIN_AHEAD_DIVISOR),
            budget: budget.bytes,
            readers,
            checkpoint,
            conversion,
            arena,
            admitted: 0,
            ahead: VecDeque::new(),
            ahead_bytes: 0,
            lent: VecDeque::new(),
            idle: VecDeque::new(),
            idle_bytes: 0,
            held,
            peak: held,
        })
    }

    pub fn usage(&self) -> Usage {
        Usage { held: self.held, peak: self.peak, read: self.readers.bytes_read() }
    }

    /// Starts the reads that there is room for, and says whether the next tensor (or the end) came within `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.take_back();
        // Admit tensors in batches, so that small ones can share a job.
        if self.ahead.len() <= AHEAD_TENSORS / 2 {
            while self.admit()? {}
            // With plenty under way, the last job can wait for the tensors that will share its huge pages.
            if self.ahead_bytes < AHEAD_BYTES {
                self.readers.flush()?;
            }
        }
        self.ahead.front().map_or(Ok(true), |&(_, ticket)| self.readers.wait(ticket, timeout))
    }

    /// The next tensor, once `wait` has said that it came; otherwise, or at the end, nothing.
    pub fn take(&mut self) -> Option<Loaded> {
        let number = self.admitted - self.ahead.len();
        let (memory, _) = self.ahead.pop_front_if(|(_, ticket)| self.readers.is_done(*ticket))?;
        let return_slot = Arc::new(ReturnSlot::new());
        let bytes = memory.len as u64;
        let block = Block::lent(memory, Arc::downgrade(&return_slot));
        self.ahead_bytes -= bytes;
        self.lent.push_back((return_slot, bytes));
        Some(Loaded { number, dtype: self.conversion.result(self.checkpoint.tensor(number).dtype), block })
    }

    /// Ends the stream here, and frees all but what the consumer holds.
    pub fn close(&mut self) {
        self.readers.stop();
        self.admitted = self.checkpoint.tensors().len();
        self.ahead.clear();
        self.lent.clear();
        self.idle.clear();
        self.arena.trim();
        (self.ahead_bytes, self.idle_bytes, self.held) = (0, 0, 0);
    }

    fn take_back(&mut self) {
        while self.lent.len() > 1 || self.lent.front().is_some_and(|(return_slot, _)| return_slot.get().is_some()) {
            self.settle_oldest();
        }
    }

    /// Keeps its memory for a later tensor if the consumer has dropped it, and otherwise stops counting it.
    fn settle_oldest(&mut self) -> bool {
        let Some((return_slot, bytes)) = self.lent.pop_front() else { return false };
        match Arc::into_inner(return_slot).and_then(ReturnSlot::into_inner) {
            Some(memory) if memory.is_mapped() && bytes <= IDLE_BYTES => {
                self.idle.push_back(memory);
                self.idle_bytes += bytes;
                while (self.idle_bytes > IDLE_BYTES || self.idle.len() > IDLE_BLOCKS) && self.free_idle() {}
            }
            _ => self.held -= bytes,
        }
        true
    }

    fn free_idle(&mut self) -> bool {
        let Some(memory) = self.idle.pop_front() else { return false };
        self.idle_bytes -= memory.len as u64;
        self.held -= memory.len as u64;
        true
    }

    /// Starts reading one more tensor, if there is room for it or the consumer would otherwise get nothing.
    fn admit(&mut self) -> Result<bool> {
        if self.admitted == self.checkpoint.tensors().len() {
            while self.free_idle() {}
            self.arena.trim();
            return Ok(false);
        }
        let tensor = self.checkpoint.tensor(self.admitted);
        let bytes = tensor.bytes_as(self.conversion.result(tensor.dtype));
        if let Some((next, _)) = self.ahead.front() {
            let far_enough = self.ahead_bytes - next.len as u64 >= AHEAD_BYTES || self.ahead.len() >= AHEAD_TENSORS;
            if far_enough || self.held - self.idle_bytes + bytes > self.room {
                return Ok(false);
            }
        }

        // Layers repeat, so the same sizes keep coming. The latest to be used is the likeliest to be in a cache.
        let reused = self.idle.iter().rposition(|idle| idle.len as u64 == bytes).and_then(|at| self.idle.remove(at));
        if reused.is_some() {
            self.idle_bytes -= bytes;
            self.held -= bytes;
        }
        while self.held + bytes > self.room && self.free_idle() {}
        while self.held + bytes > self.budget && (self.free_idle() || self.settle_oldest()) {}
        let memory = reused.map_or_else(|| self.arena.allocate(bytes), Ok)?;
        self.held += bytes;
        self.peak = self.peak.max(self.held);
        self.ahead_bytes += bytes;

        let target = std::ptr::slice_from_raw_parts_mut(memory.start.as_ptr(), memory.len);
        // Queue the memory before any reader uses it. `Ticket::MAX` keeps it from being ready if adding it fails
        // halfway.
        let at = self.ahead.len();
        self.ahead.push_back((memory, Ticket::MAX));
        let tensor = self.checkpoint.tensor(self.admitted);
        self.admitted += 1;
        // SAFETY: the memory leaves `ahead` only when its ticket is done or the readers have stopped.
        self.ahead[at].1 = unsafe { self.readers.add(&tensor, 0, self.conversion, target)? };
        Ok(true)
    }
}
