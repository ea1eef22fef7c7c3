//! The file names that a rehearsal has changed anywhere, as a table that the tracer writes and the job reads.
//!
//! A name has one byte of flags, at its hash. A collision only costs a needless stop for the tracer.

/// Holds the table's path.
pub const VARIABLE: &core::ffi::CStr = c"MEMWARDEN_REHEARSAL_NAMES";
pub const TABLE_BYTES: usize = 1 << 18;
/// Something of this name was created, written, removed or renamed. Anything below it may have changed too.
pub const CHANGED: u8 = 1;
/// A directory of this name has other entries than it had.
pub const HAS_CHANGES: u8 = 2;
/// A directory argument that tells the filter to let a read through. The kernel ignores it for an absolute path.
pub const UNTRACED: i32 = -0x6d77;
/// `O_WRONLY`, `O_RDWR`, `O_CREAT` and `O_TRUNC`. The filter stops an `open` with any of them, whatever its directory.
pub const WRITING_FLAGS: i32 = 0o1103;

/// FNV-1a.
pub fn index(name: &[u8]) -> usize {
    let hash = name.iter().fold(0x811c_9dc5u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
    hash as usize % TABLE_BYTES
}
