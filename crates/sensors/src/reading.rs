//! What every pool's sensor returns.

use std::path::PathBuf;
use std::sync::Arc;

/// A pool's limit and its use at one instant. Figures that a sensor doesn't have are zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub limit_bytes: u64,
    pub limit_source: Arc<str>,
    /// What the kernel can't reclaim: no file cache, all shared memory.
    pub used_bytes: u64,
    /// The part of `used_bytes` that is shared memory or files in memory-backed directories.
    pub shared_bytes: u64,
    /// The part of `used_bytes` that is the kernel's own.
    pub kernel_bytes: u64,
    pub cache_bytes: u64,
    pub swap_used_bytes: u64,
    /// The total swap that may be used. With swap, the OOM kill comes only beyond the limit.
    pub swap_limit_bytes: u64,
}

impl Reading {
    /// Bytes that can still be taken, swap included.
    pub fn headroom(&self) -> u64 {
        (self.limit_bytes + self.swap_limit_bytes).saturating_sub(self.used_bytes + self.swap_used_bytes)
    }
}

/// A reading that could not be taken.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("cannot understand {}: expected {expected}", path.display())]
    Malformed { path: PathBuf, expected: &'static str },
}

pub type Result<T> = std::result::Result<T, Error>;
