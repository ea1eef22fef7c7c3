//! Waiting until a forked child has called `exec` or ended, as `vfork` does.
//!
//! The parent locks one byte of the control file, and only a mapping keeps that lock open. The child inherits the
//! mapping, so the lock lasts exactly as long as the child's memory. A pipe would close too early, while the child
//! still reads its arguments.

use crate::job;
use crate::sys::{self, File};
use core::ffi::CStr;

/// A `preexec_fn` that takes longer may be waiting for its parent.
const TIMEOUT_MS: u64 = 2000;
const POLL: [i64; 2] = [0, 200_000];
const F_OFD_SETLK: usize = 37;
const F_WRLCK: i16 = 1;

/// `struct flock`.
#[repr(C)]
struct ByteLock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: i32,
}

/// Gives the file if this process's byte could be locked in it.
fn lock() -> Option<File> {
    // SAFETY: a `Path` always ends in a zero.
    let file = File::open(unsafe { CStr::from_ptr(job::control()?.own_path.as_ptr()) }, sys::O_RDWR).ok()?;
    let byte = ByteLock { kind: F_WRLCK, whence: 0, start: job::pid().into(), length: 1, pid: 0 };
    // SAFETY: it reads one `struct flock`.
    unsafe { sys::call(sys::FCNTL, [file.0 as usize, F_OFD_SETLK, &raw const byte as usize]) }.ok().map(|_| file)
}

/// Before the fork. Gives the address of the mapping that keeps the lock.
pub fn begin() -> Option<usize> {
    let mapping = sys::map(sys::page_bytes(), 0, sys::MAP_SHARED, lock()?.0).ok()?;
    // Some kernels end the lock with the descriptor.
    if lock().is_some() {
        // SAFETY: it has just been mapped.
        unsafe { sys::unmap(mapping, sys::page_bytes()) };
        return None;
    }
    Some(mapping)
}

/// In the parent. False if the child may still have its copy of the memory.
pub fn wait(mapping: usize) -> bool {
    // SAFETY: only `begin` knows of the mapping.
    unsafe { sys::unmap(mapping, sys::page_bytes()) };
    let until_ms = sys::now_ms() + TIMEOUT_MS;
    while lock().is_none() {
        if sys::now_ms() > until_ms {
            return false;
        }
        // SAFETY: it reads one `timespec`.
        let _ = unsafe { sys::call(sys::NANOSLEEP, [POLL.as_ptr() as usize]) };
    }
    true
}
