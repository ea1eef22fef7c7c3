//! Waking an agent's dormant thread, which sleeps on a futex in a shared file. `crates/waker` is the other side.

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::fs::File;
use std::io;
use std::path::Path;

/// A process uses the futex for its id. If two processes share one, the only cost is a needless wake.
const FUTEXES: usize = 1024;
const BYTES: usize = FUTEXES * size_of::<u32>();

/// The address of the mapping, which only the kernel reads.
pub struct Futexes(usize);

impl Futexes {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create_new(path)?;
        // With its page allocated, a full disk can't fail a wait later.
        io::Write::write_all(&mut &file, &[0; BYTES])?;
        // SAFETY: a new read-only mapping, wherever there is room.
        let address = unsafe { mmap(std::ptr::null_mut(), BYTES, ProtFlags::READ, MapFlags::SHARED, &file, 0) }?;
        Ok(Self(address as usize))
    }

    /// `own_pid` is the id by which the process knows itself.
    pub fn wake(&self, own_pid: u32) {
        let word = self.0 + own_pid as usize % FUTEXES * size_of::<u32>();
        // SAFETY: the kernel checks the address, and waking writes nothing.
        unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, i32::MAX) };
    }
}

impl Drop for Futexes {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping.
        let _ = unsafe { munmap(self.0 as *mut _, BYTES) };
    }
}
