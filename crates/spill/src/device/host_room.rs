//! Pinned memory can't be written to disk, so it must fit below the level at which host memory starts to spill.

use crate::control::{Control, Refusal, reserve_bytes};
use crate::sys::Errno;
use crate::{job, usage};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

type Refused = (Refusal, Errno);

/// The room left for pinned memory. It is negative if the requests in progress exceed it.
fn room(control: &Control, used: i64) -> i64 {
    let limit = control.limit_bytes.load(Relaxed);
    let uncounted: u64 = control.slots().map(|slot| slot.uncounted.load(SeqCst)).sum();
    ((limit - reserve_bytes(limit)) as i64).saturating_sub(used).saturating_sub_unsigned(uncounted)
}

pub fn claim_share() {
    job::slot().inspect(|slot| slot.uses_device.store(1, Relaxed));
}

/// Ranks grow alike, so each can count on an equal part of the room.
pub fn share() -> u64 {
    let of = |control: &Control| {
        let sharers = control.slots().filter(|slot| slot.uses_device.load(Relaxed) != 0).count().max(1);
        Some(room(control, usage::used_bytes(control)?).max(0) as u64 / sharers as u64)
    };
    job::control().and_then(of).unwrap_or(0)
}

/// Calls `pin` if there is room. Returns the address, and the bytes that this library must count itself, since not
/// every driver has the kernel charge its pages to the job.
pub fn within_limit(bytes: u64, pin: impl FnOnce() -> Result<usize, Refused>) -> Result<(usize, u64), Refused> {
    const FULL: Refused = (Refusal::HostFull, 0);
    let (control, slot) = job::control().zip(job::slot()).ok_or(FULL)?;
    // Record the request first, so that ranks that ask together can't all be given the same room.
    slot.uncounted.fetch_add(bytes, SeqCst);
    job::release_the_dead(control);
    let before = usage::used_bytes(control).filter(|used| room(control, *used) >= 0).ok_or(FULL);
    let pinned = before.and_then(|before| Ok((before, pin()?))).map(|(before, address)| {
        let was_charged = usage::used_bytes(control).is_some_and(|after| after - before >= bytes as i64 / 2);
        (address, if was_charged { 0 } else { bytes })
    });
    give_back(bytes - pinned.map_or(0, |(_, uncounted)| uncounted));
    pinned
}

pub fn give_back(uncounted: u64) {
    job::claimed_slot().inspect(|slot| _ = slot.uncounted.fetch_sub(uncounted, SeqCst));
}
