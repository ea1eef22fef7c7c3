//! The files behind spilled memory. They have no names and only their mappings keep them, so they are removed however
//! the job ends.
//!
//! A file's space is reserved up front while the files take little of the disk. Later files are sparse, since the job
//! may never touch them, and may need the space for its own output.

use crate::control::{Control, PATH_BYTES, Refusal};
use crate::job;
use crate::sys::{self, Errno, File};
use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

pub type Failure = (Refusal, Errno);

/// Space is reserved while all the files come to one part in this many of what is free.
const RESERVED_PARTS: u64 = 20;

pub fn failure(errno: Errno) -> Failure {
    (if matches!(errno, sys::ENOSPC | sys::EDQUOT) { Refusal::DiskFull } else { Refusal::System }, errno)
}

/// Returns a new file, and whether it is sparse. The caller must have counted `bytes` in the control file already, so
/// that two processes near the maximum see each other's requests.
pub fn create(control: &Control, bytes: usize, may_be_sparse: bool) -> Result<(File, bool), Failure> {
    job::tell_if_unwatched(control);
    let is_over = || control.disk_bytes() > control.max_bytes.load(Relaxed);
    if is_over() && (job::release_the_dead(control), is_over()).1 {
        return Err((Refusal::MaxReached, 0));
    }
    // Passing this limit would raise SIGXFSZ.
    if bytes as u64 > max_file_bytes() {
        return Err((Refusal::FileSizeLimit, 0));
    }
    let file = open_unnamed(control).map_err(failure)?;
    let free = free_bytes(&file).map_err(failure)?;
    let is_sparse = may_be_sparse && control.disk_bytes() > free / RESERVED_PARTS;
    // The free space does not show what sparse files have yet to take.
    let is_overbooked = || control.disk_bytes() > control.first_room_bytes.load(Relaxed);
    if free.saturating_sub(control.keep_free_bytes.load(Relaxed)) < bytes as u64
        || (is_sparse && is_overbooked() && (job::release_the_dead(control), is_overbooked()).1)
    {
        return Err((Refusal::DiskFull, 0));
    }
    control.has_sparse_files.fetch_or(is_sparse.into(), Relaxed);
    write_in_place(&file);
    let (call, arguments) = if is_sparse {
        (sys::FTRUNCATE, [file.0 as usize, bytes, 0, 0])
    } else {
        (sys::FALLOCATE, [file.0 as usize, 0, 0, bytes])
    };
    loop {
        // SAFETY: it takes only numbers.
        match unsafe { sys::call(call, arguments) } {
            Err(sys::EINTR) => {}
            result => return result.map(|_| (file, is_sparse)).map_err(failure),
        }
    }
}

fn open_unnamed(control: &Control) -> Result<File, Errno> {
    // SAFETY: a `Path` always ends in a zero.
    let directory = unsafe { CStr::from_ptr(control.directory.as_ptr()) };
    match File::open(directory, sys::O_TMPFILE | sys::O_RDWR | sys::O_EXCL) {
        Err(sys::EOPNOTSUPP | sys::EISDIR) => open_and_unlink(directory),
        result => result,
    }
}

/// Network file systems have no unnamed files.
#[inline(never)]
fn open_and_unlink(directory: &CStr) -> Result<File, Errno> {
    let (mut buffer, unique) = ([0; PATH_BYTES], (sys::now_ms() << 24) + u64::from(sys::pid()));
    let path = sys::numbered_path(&mut buffer, &[directory.to_bytes(), b"/.memwarden-"], unique, c"");
    let path = path.ok_or(sys::EINVAL)?;
    File::open(path, sys::O_CREAT | sys::O_RDWR | sys::O_EXCL).inspect(|_| sys::unlink(path))
}

fn max_file_bytes() -> u64 {
    const RLIMIT_FSIZE: usize = 1;
    let mut limits = [u64::MAX; 2];
    // SAFETY: it writes two numbers.
    let _ = unsafe { sys::call(sys::PRLIMIT, [0, RLIMIT_FSIZE, 0, limits.as_mut_ptr() as usize]) };
    limits[0]
}

fn free_bytes(file: &File) -> Result<u64, Errno> {
    let mut statfs = [0u64; 15];
    // SAFETY: that is the size of `struct statfs`.
    unsafe { sys::call(sys::FSTATFS, [file.0 as usize, statfs.as_mut_ptr() as usize]) }?;
    let [_, block_bytes, _, _, available, ..] = statfs;
    Ok(available.saturating_mul(block_bytes))
}

/// Btrfs would otherwise need new space each time that a page is written again.
fn write_in_place(file: &File) {
    const SET_FLAGS: usize = 0x4008_6602;
    const BTRFS: u64 = 0x9123_683e;
    let (mut statfs, no_copy_on_write) = ([0u64; 15], 0x0080_0000u64);
    // SAFETY: each pointer is to as much as its call reads or writes.
    unsafe {
        if sys::call(sys::FSTATFS, [file.0 as usize, statfs.as_mut_ptr() as usize]).is_ok() && statfs[0] == BTRFS {
            let _ = sys::call(sys::IOCTL, [file.0 as usize, SET_FLAGS, &raw const no_copy_on_write as usize]);
        }
    }
}
