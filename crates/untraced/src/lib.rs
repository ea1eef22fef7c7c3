//! What `fit` preloads so that imports stay quick. Importing PyTorch and transformers looks at some 40,000 paths, and
//! each stop for the tracer takes about 0.1 ms.
//!
//! A read of a path with no changed name in it needs no redirecting, so it is marked for the filter to let through. A
//! symbolic link could hide a changed name, so only `lstat` and paths in Python's libraries are marked.

#![no_std]
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

#[allow(dead_code, reason = "the tracer compiles this file too, and uses the rest")]
mod names;

use core::ffi::{CStr, c_char, c_int, c_long, c_uint};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU8};

const SYS_OPENAT: c_long = if cfg!(target_arch = "x86_64") { 257 } else { 56 };
const SYS_NEWFSTATAT: c_long = if cfg!(target_arch = "x86_64") { 262 } else { 79 };
const AT_FDCWD: c_long = -100;
const AT_SYMLINK_NOFOLLOW: c_long = 0x100;
const O_CLOEXEC: c_int = 0o2000000;
const PROT_READ: c_int = 1;
const MAP_SHARED: c_int = 1;

type Table = [AtomicU8; names::TABLE_BYTES];

#[link(name = "c")]
unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn getenv(name: *const c_char) -> *const c_char;
    fn mmap(start: usize, bytes: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64) -> isize;
    fn close(fd: c_int) -> c_int;
    #[cfg(panic = "abort")]
    safe fn abort() -> !;
}

static TABLE: AtomicPtr<Table> = AtomicPtr::new(core::ptr::null_mut());

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    // SAFETY: `getenv` takes and gives C strings, and the tracer has made the file as large as a table.
    unsafe {
        let path = getenv(names::VARIABLE.as_ptr());
        let fd = if path.is_null() { -1 } else { open(path, O_CLOEXEC, 0) };
        if fd >= 0 {
            let table = mmap(0, names::TABLE_BYTES, PROT_READ, MAP_SHARED, fd, 0);
            TABLE.store(if table == -1 { 0 } else { table } as *mut Table, Relaxed);
            close(fd);
        }
    }
}

/// The directory argument for a call that only reads.
///
/// # Safety
/// The path is null or a C string.
unsafe fn directory_for(path: *const c_char, follows_links: bool) -> c_long {
    // SAFETY: the table is never unmapped.
    let Some(table) = unsafe { TABLE.load(Relaxed).as_ref() }.filter(|_| !path.is_null()) else { return AT_FDCWD };
    // SAFETY: the caller's.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    let (parts, flags) = (|| path.rsplit(|byte| *byte == b'/'), |name: &[u8]| table[names::index(name)].load(Relaxed));
    let is_library = || parts().any(|name| name.starts_with(b"python3") || name.ends_with(b"-packages"));
    let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && flags(name) == 0;
    let is_unchanged = parts().next().is_some_and(is_plain) && parts().all(|name| flags(name) & names::CHANGED == 0);
    let is_quick = path.starts_with(b"/") && is_unchanged && (!follows_links || is_library());
    if is_quick { names::UNTRACED.into() } else { AT_FDCWD }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller's.
    unsafe {
        let directory = if flags & names::WRITING_FLAGS == 0 { directory_for(path, true) } else { AT_FDCWD };
        syscall(SYS_OPENAT, directory, path, c_long::from(flags), c_long::from(mode)) as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller's.
    unsafe { open(path, flags, mode) }
}

/// Before glibc 2.33, programs called the last two, with a version first.
macro_rules! stat {
    ($flags:expr; $($name:ident)*; $($old_name:ident)*) => {
        $(stat!($flags, $name);)*
        $(stat!($flags, $old_name, _version);)*
    };
    ($flags:expr, $name:ident $(, $version:ident)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($version: c_int,)? path: *const c_char, out: usize) -> c_int {
            let flags: c_long = $flags;
            // SAFETY: the caller's. On these machines, libc's `struct stat` is the kernel's.
            unsafe { syscall(SYS_NEWFSTATAT, directory_for(path, flags == 0), path, out, flags) as c_int }
        }
    };
}

stat!(0; stat stat64; __xstat __xstat64);
stat!(AT_SYMLINK_NOFOLLOW; lstat lstat64; __lxstat __lxstat64);

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
