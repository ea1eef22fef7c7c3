//! Cache that a leak has made unusable.
//!
//! A tensor that is kept takes part of a block that a larger temporary has freed. The rest can't be given back to the
//! driver and is too small for that temporary, which takes a new block in the next step.

use super::allocator::Allocator;

/// The optimizer's state and the first workspaces come within this many reports.
pub const SETTLING_REPORTS: u32 = 3;

/// Where one allocator stood before any leak.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stranded {
    reports: u32,
    live: u64,
    live_blocks: u64,
    /// The least that was ever split, in bytes and in blocks.
    split: Option<(u64, u64)>,
}

impl Stranded {
    pub fn observe(&mut self, now: &Allocator) {
        let (bytes, blocks) = self.split.unwrap_or((u64::MAX, u64::MAX));
        self.split = Some((bytes.min(now.split_bytes), blocks.min(now.split_blocks)));
        if self.reports < SETTLING_REPORTS {
            self.reports += 1;
            (self.live, self.live_blocks) = (self.live.max(now.allocated), self.live_blocks.max(now.live_blocks));
        }
    }

    /// The stranded bytes, as the least of three upper bounds. Split blocks alone overstate them, since each step
    /// reuses most.
    pub fn bytes(&self, now: &Allocator, step_rise: u64) -> u64 {
        let Some((split_bytes, split_blocks)) = self.split else { return 0 };
        let newly_split = now.split_bytes.saturating_sub(split_bytes);
        // Each kept tensor leaves one piece at most, and a piece larger than it would be given to the next.
        let (kept, count) = (now.allocated.saturating_sub(self.live), now.live_blocks.saturating_sub(self.live_blocks));
        let pieces = now.split_blocks.saturating_sub(split_blocks).min(count);
        let in_pieces = kept.checked_div(count).unwrap_or(0) * pieces;
        // Cache that a step's peak needs is not wasted.
        let needed = now.allocated.saturating_add(now.graph_bytes).saturating_add(step_rise);
        newly_split.min(in_pieces).min(now.most_reserved().saturating_sub(needed))
    }
}
