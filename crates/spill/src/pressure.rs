//! Whether a request spills. It does if the job's use, its untouched blocks and the request together exceed the limit
//! less the reserve.
//!
//! A reading says how much the whole job may be granted until the next one, so most requests read nothing.

use crate::control::{Control, reserve_bytes};
use crate::{job, sys, untouched, usage};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Memory also grows with no request, by copy-on-write or in other programs, so a reading expires after this long.
const READING_LASTS_MS: u64 = 50;
/// A reading that found no room is believed for this long.
const REFUSAL_LASTS_MS: u64 = 10;
/// Other processes are told at once of a request for one part in this many of the reserve.
const NOTABLE_PARTS: u64 = 16;
/// Small objects are the likeliest to be in use, so they may take one part in this many of the reserve.
const SMALL_PARTS: u64 = 3;

static IS_STOPPED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    /// Room for some small objects.
    Small,
    /// A block from `malloc`, which will be filled.
    Block,
    /// A mapping, which may only reserve address space.
    Mapping,
}

/// Stops all spilling, for a process that locks all its memory.
pub fn stop() {
    IS_STOPPED.store(true, Relaxed);
}

/// Whether this request spills. If it doesn't, its bytes are counted as granted.
pub fn should_spill(bytes: usize, request: Request) -> bool {
    let Some(control) = job::control().filter(|_| !IS_STOPPED.load(Relaxed)) else { return false };
    if control.always.load(Relaxed) != 0 {
        return true;
    }
    let (now_ms, reserve) = (sys::now_ms(), reserve_bytes(control.limit_bytes.load(Relaxed)));
    let bytes = bytes.min(1 << 60) as i64;
    let needed = bytes - if request == Request::Small { (reserve / SMALL_PARTS) as i64 } else { 0 };
    let age_ms = now_ms.wrapping_sub(control.read_at_ms.load(SeqCst));
    if age_ms < REFUSAL_LASTS_MS && control.room.load(SeqCst) < needed {
        return true;
    }
    // It is published before it is granted, so that ranks that ask together can't all be given the same room.
    let notable =
        (request == Request::Block && bytes as u64 >= reserve / NOTABLE_PARTS).then(|| untouched::own(now_ms));
    let pending = notable.map_or(0, |_| bytes as u64);
    notable.inspect(|own| untouched::publish(own + pending, now_ms));
    let is_granted = (age_ms < READING_LASTS_MS && grant(control, bytes, needed))
        || read(control, needed, pending, now_ms).is_none_or(|()| grant(control, bytes, needed));
    notable.filter(|_| !is_granted).inspect(|own| untouched::publish(*own, now_ms));
    !is_granted
}

fn grant(control: &Control, bytes: i64, needed: i64) -> bool {
    let grantable = control.grantable.load(SeqCst);
    let more = |granted: i64| (grantable.wrapping_sub(granted) >= needed).then(|| granted.wrapping_add(bytes));
    control.granted.fetch_update(SeqCst, SeqCst, more).is_ok()
}

/// `None` if use can't be read, and then nothing spills.
#[inline(never)]
fn read(control: &Control, needed: i64, pending: u64, now_ms: u64) -> Option<()> {
    let (granted, limit) = (control.granted.load(SeqCst), control.limit_bytes.load(Relaxed));
    let free = ((limit - reserve_bytes(limit)) as i64).saturating_sub(usage::used_bytes(control)?);
    let at_least = free.saturating_sub_unsigned(untouched::own_at_most() + untouched::others(now_ms, false));
    // Count the untouched pages exactly only when that could change the answer.
    let (room, known) = if at_least >= needed {
        (at_least, i64::MAX)
    } else {
        let own = untouched::own(now_ms);
        untouched::publish(own + pending, now_ms);
        let room = free.saturating_sub_unsigned(own + untouched::others(now_ms, true));
        (room, room)
    };
    control.grantable.store(granted.wrapping_add(room), SeqCst);
    control.room.store(known, SeqCst);
    control.read_at_ms.store(now_ms, SeqCst);
    Some(())
}
