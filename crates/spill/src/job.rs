//! This process's place in the job's control file.

use crate::control::{Control, Refusal, Slot, VARIABLE};
use crate::sys::{self, Errno, File};
use crate::usage;
use core::ffi::CStr;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32};

static CONTROL: AtomicPtr<Control> = AtomicPtr::new(null_mut());
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(null_mut());
static PID: AtomicU32 = AtomicU32::new(0);
/// Counts the forks that led to this process. What an ancestor spilled is still counted under that ancestor.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static DISK: AtomicI64 = AtomicI64::new(0);
/// The part of `DISK` that holds nothing of the job's.
static IDLE: AtomicI64 = AtomicI64::new(0);

/// `None` in a process that is not to spill, such as one on another node.
pub fn control() -> Option<&'static Control> {
    // SAFETY: it is never unmapped, and any bytes are a valid `Control`.
    unsafe { CONTROL.load(Acquire).as_ref() }
}

pub fn join() -> Option<()> {
    // SAFETY: `getenv` takes and gives strings that end in a zero.
    let path = unsafe { CStr::from_ptr(sys::getenv(VARIABLE.as_ptr()).as_ref()?) };
    let file = File::open(path, sys::O_RDWR).ok().filter(|file| file.size() == Some(size_of::<Control>()))?;
    let address = sys::map(size_of::<Control>(), sys::READ_WRITE, sys::MAP_SHARED, file.0).ok()?;
    PID.store(sys::pid(), Relaxed);
    CONTROL.store(address as *mut Control, Release);
    // After `exec`, the previous program's spill files are gone, so free its slot.
    control()?.release_where(|holder| holder == pid());
    Some(())
}

pub fn begin_child() {
    PID.store(sys::pid(), Relaxed);
    SLOT.store(null_mut(), Relaxed);
    GENERATION.fetch_add(1, Relaxed);
    DISK.store(0, Relaxed);
    IDLE.store(0, Relaxed);
}

pub fn pid() -> u32 {
    PID.load(Relaxed)
}

pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn release_the_dead(control: &Control) {
    control.release_where(|holder| holder != pid() && usage::anon_bytes(holder).is_none());
}

/// This process's slot, if it has needed one.
pub fn claimed_slot() -> Option<&'static Slot> {
    // SAFETY: it lies in the control file.
    unsafe { SLOT.load(Acquire).as_ref() }.filter(|slot| slot.pid.load(Relaxed) == pid())
}

pub fn slot() -> Option<&'static Slot> {
    let known = SLOT.load(Acquire);
    claimed_slot().or_else(|| {
        let control = control()?;
        let slot = control.claim(pid()).or_else(|| (release_the_dead(control), control.claim(pid())).1)?;
        let pointer = core::ptr::from_ref(slot).cast_mut();
        // Another thread may have claimed one meanwhile.
        if SLOT.compare_exchange(known, pointer, Release, Acquire).is_err() {
            slot.release();
        }
        claimed_slot()
    })
}

/// Records a change in the disk space that this process has, and in the part of it that is idle.
pub fn account(disk: i64, idle: i64) {
    let (disk, idle) = (DISK.fetch_add(disk, SeqCst) + disk, IDLE.fetch_add(idle, SeqCst) + idle);
    if let Some(slot) = slot() {
        slot.disk.store(disk.max(0) as u64, SeqCst);
        slot.held.store((disk - idle).max(0) as u64, SeqCst);
    }
}

/// A peak may be over before the watcher next looks.
pub fn note_peak() {
    if let Some(control) = control() {
        control.peak_bytes.fetch_max(control.held_bytes(), Relaxed);
    }
}

/// Spilling works without a watcher, but must not go unreported. One process prints a warning, once.
pub fn tell_if_unwatched(control: &Control) {
    // SAFETY: a `Path` always ends in a zero.
    let path = unsafe { CStr::from_ptr(control.own_path.as_ptr()) };
    let told = &control.knows_watcher_is_gone;
    if told.load(Relaxed) == 0 && File::open(path, 0).is_ok_and(|it| !it.is_locked()) && told.swap(1, Relaxed) == 0 {
        sys::say(
            "memwarden: warning: the supervisor has gone; the job goes on spilling to disk, with no more reports\n",
        );
    }
}

/// Tells the watcher, which tells the user.
pub fn report((refusal, errno): (Refusal, Errno)) {
    if let Some(control) = control() {
        control.errno.store(errno as u32, Relaxed);
        control.refusal.store(refusal as u32, Release);
    }
}
