//! What a process's context takes of a card. The driver adds to it as kernels and libraries are first used.
//!
//! The shares are an H100's, from vLLM's logs: 522 MiB at the start, 70 MiB more with cuBLAS, and 689 MiB in all.

use crate::accounts::{self, Estimate};
use crate::machine::MACHINE;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const KERNELS_SHARE: f64 = 0.14;
const HANDLES_SHARE: f64 = 0.10;
/// NCCL's kernels and their stacks take 450 MiB on an H100. A stack is kept for each thread that a device can run.
const NCCL_BYTES_PER_THREAD: u64 = (450 << 20) / (132 * 2048);

#[derive(Clone, Copy)]
pub enum Part {
    Start,
    Kernels,
    Handles,
    Nccl,
}

/// For each part, a bit for each card that has been charged for it.
static CHARGED: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];

pub fn has(card: usize, part: Part) -> bool {
    CHARGED[part as usize].load(Relaxed) >> card & 1 == 1
}

fn cost(part: Part) -> Estimate {
    // Outside a rehearsal, a test sets the whole context and expects it at once.
    let later = |share: f64| if MACHINE.is_rehearsal { (share * MACHINE.context_bytes as f64) as u64 } else { 0 };
    match part {
        Part::Start => {
            let bytes = MACHINE.context_bytes - later(KERNELS_SHARE) - later(HANDLES_SHARE);
            Estimate::within(bytes, MACHINE.context_error_bytes)
        }
        Part::Kernels => Estimate::exact(later(KERNELS_SHARE)),
        Part::Handles => Estimate::exact(later(HANDLES_SHARE)),
        // All kernels share one set of stacks, sized for the kernel that needs the most.
        Part::Nccl => {
            let threads = (MACHINE.multiprocessors * MACHINE.limits().0) as u64;
            let bytes = NCCL_BYTES_PER_THREAD * threads;
            Estimate::within(bytes.saturating_sub(later(KERNELS_SHARE)), bytes / 4)
        }
    }
}

/// Charges a part, the first time that it is used on a card. Says whether there was room.
pub fn require(card: usize, part: Part) -> bool {
    let (charged, bit) = (&CHARGED[part as usize], 1 << card);
    if has(card, part) || charged.fetch_or(bit, Relaxed) & bit != 0 {
        return true;
    }
    let is_met = accounts::charge_once(card, cost(part));
    if is_met {
        crate::notes::context(card, cost(part));
    } else {
        charged.fetch_and(!bit, Relaxed);
    }
    is_met
}

/// A library may take this much more than the stand-in gives it, for the length of one call.
pub fn allow_for(card: usize, bytes: u64) {
    static MOST: AtomicU64 = AtomicU64::new(0);
    if let more @ 1.. = bytes.saturating_sub(MOST.fetch_max(bytes, Relaxed)) {
        accounts::charge_once(card, Estimate::possible(more));
    }
}
