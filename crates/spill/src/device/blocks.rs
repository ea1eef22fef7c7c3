//! The host memory that stands in for device memory.

use crate::lock::Lock;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

pub const MAX_DEVICES: usize = 64;
/// Most of PyTorch's segments have 20 MiB or more.
const MAX_BLOCKS: usize = 1 << 14;
/// A peak counts as new when it exceeds the last by one part in this many.
const NEW_HIGH_PARTS: u64 = 100;

#[derive(Clone, Copy)]
pub struct Block {
    pub address: usize,
    pub bytes: usize,
    pub device: usize,
    /// The part that the kernel does not charge to the job.
    pub uncounted: u64,
    pub context: usize,
}

const NONE: Block = Block { address: 0, bytes: 0, device: 0, uncounted: 0, context: 0 };
static BLOCKS: Lock<[Block; MAX_BLOCKS]> = Lock::new([NONE; MAX_BLOCKS]);
static COUNT: AtomicUsize = AtomicUsize::new(0);
static HELD: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];
static HIGH: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];

pub fn any() -> bool {
    COUNT.load(Relaxed) > 0
}

pub fn held_from(device: usize) -> u64 {
    HELD.get(device).map_or(0, |held| held.load(Relaxed))
}

/// Says whether its device has now spilled more than ever. `None` if the table is full.
pub fn insert(block: Block) -> Option<bool> {
    let mut blocks = BLOCKS.lock()?;
    *blocks.get_mut(COUNT.load(Relaxed))? = block;
    COUNT.fetch_add(1, Relaxed);
    let held = HELD[block.device].fetch_add(block.bytes as u64, Relaxed) + block.bytes as u64;
    let higher = |high: u64| (held > high + high / NEW_HIGH_PARTS).then_some(held);
    Some(HIGH[block.device].fetch_update(Relaxed, Relaxed, higher).is_ok())
}

/// `None` for the device's own memory.
pub fn remove(address: usize) -> Option<Block> {
    let mut blocks = any().then(|| BLOCKS.lock())??;
    let index = blocks.iter().take(COUNT.load(Relaxed)).position(|block| block.address == address)?;
    let block = blocks[index];
    blocks[index] = blocks[COUNT.fetch_sub(1, Relaxed) - 1];
    HELD[block.device].fetch_sub(block.bytes as u64, Relaxed);
    Some(block)
}
