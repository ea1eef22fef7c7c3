//! Telling the agent of pinned blocks, which a real driver makes resident at once.

use super::allocator;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

/// The agent does not see writes to a block this small, so it is really held.
const MAX_HELD_BYTES: usize = 1 << 20;

/// The changes that the agent has yet to read. Each is a block's address and size. A size of zero means it was freed.
fn changes() -> MutexGuard<'static, VecDeque<[usize; 2]>> {
    static CHANGES: Mutex<VecDeque<[usize; 2]>> = Mutex::new(VecDeque::new());
    CHANGES.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn tell(address: usize, bytes: usize) {
    changes().push_back([address, bytes]);
    allocator::call_agent_soon();
}

/// # Safety
/// The block has just been mapped.
pub unsafe fn add(address: usize, bytes: usize) {
    match bytes {
        _ if !allocator::is_on() => {}
        // SAFETY: the caller's promise.
        ..=MAX_HELD_BYTES => unsafe { (address as *mut u8).write_bytes(0, bytes) },
        _ => tell(address, bytes),
    }
}

pub fn remove(address: usize, bytes: usize) {
    if allocator::is_on() && bytes > MAX_HELD_BYTES {
        tell(address, 0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_next_pinned(out: &mut [usize; 2]) -> bool {
    changes().pop_front().map(|it| *out = it).is_some()
}
