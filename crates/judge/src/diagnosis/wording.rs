//! The words that causes share, and each one's fix.

use super::Case;
use crate::size::{format_count, format_rate, format_size, format_span};

pub const FIX_TENSORS: &str =
    "keep scalars (`.item()`) or write results out as you go; or clear it, or bound it with `deque(maxlen=N)`";
pub const FIX_OBJECTS: &str =
    "clear it when its contents have been used, or bound it (`deque(maxlen=N)`, `lru_cache(maxsize=N)`)";
pub const FIX_LRU_CACHE: &str =
    "give the cache a smaller `maxsize`, or call its `cache_clear()`; on a method it also keeps every `self`";
pub const FIX_GRAPH: &str = "keep `value.item()` or `value.detach()`, and evaluate under `torch.no_grad()`";
pub const FIX_CYCLES: &str = "break the cycle (a `weakref`, or `del`), or call `gc.collect()` every few hundred steps";
pub const FIX_CYCLES_UNCOLLECTED: &str = "break the cycle, or call `gc.collect()` every few hundred steps; forked workers need `gc.enable()` in `worker_init_fn`";
pub const FIX_ALLOCATOR: &str = "call `memwarden.empty_cache()` every so often, which trims the heap; or set `MALLOC_MMAP_THRESHOLD_=16384` (slower), or preload jemalloc";
pub const FIX_NATIVE: &str = "look at the library called there: close or free what it returns, upgrade it, or run it in a worker that is restarted";
pub const FIX_PINNED: &str = "pad batches to a few fixed sizes, or set `pin_memory=False`; PyTorch rounds each pinned size up to a power of two and caches it";
pub const FIX_MAPPED: &str = "`.clone()` what you keep from a worker's batches, and close shared segments when done";
pub const FIX_MEMORY_FILES: &str =
    "remove the files when done, or write them to a disk: files in a memory-backed folder count against the limit";
pub const FIX_SHM_SIZE: &str = "enlarge /dev/shm (`docker run --shm-size=8g`, or an `emptyDir` with `medium: Memory`), or lower `num_workers` or `prefetch_factor`";
pub const FIX_SHARED_TENSORS: &str = "`.clone()` what you keep from a worker's batches, or raise `ulimit -n`";
pub const FIX_OPEN_FILES: &str = "close files when done (`with open(...)`), or raise `ulimit -n`";
pub const FIX_CHILDREN: &str =
    "end each helper when done (`terminate()` then `wait()`, `pool.close()` then `join()`), or reuse one pool";
pub const FIX_FEWER_PROCESSES: &str =
    "use fewer workers or ranks on this node (each rank starts its own `num_workers`), or ask for more memory";
pub const FIX_COPY_ON_WRITE: &str = "hold the data set in numpy, Arrow or torch arrays: reading a Python object writes its reference count, which copies its page";
pub const FIX_NEIGHBOUR: &str = "end or move the other programs, or give the job a limit of its own";
pub const FIX_KERNEL: &str = "look for sockets, pipes, files or mappings that are never closed";
pub const FIX_SPIKE: &str = "do that step in pieces (a smaller batch, chunks, a cap on length), or ask for more memory";
pub const FIX_TOO_LARGE: &str =
    "ask for more memory, or load in pieces (`memwarden.load_weights(path, budget=...)` for a checkpoint)";
pub const FIX_UNKNOWN: &str = "for Python, a trial under `memwarden run --diagnose` starts looking sooner; for other programs, try a heap profiler";

pub fn size(bytes: f64) -> String {
    format_size(bytes as u64)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.clamp(0.0, 1.0))
}

/// `1 file`, `2 processes`.
pub fn count(count: u64, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", format_count(count))
}

impl Case<'_> {
    pub(super) fn who(&self, pid: u32) -> String {
        self.summary.processes.get(&pid).map_or_else(|| format!("process {pid}"), |info| info.label())
    }

    /// ` at step 412`: a census may be hours older than the report that quotes it.
    pub(super) fn when(&self, t: f64) -> String {
        match self.judge.pace().step_at(t) {
            Some(step) => format!(" at {} {}", self.summary.step_word(), format_count(step.round() as u64)),
            None => format!(" after {}", format_span(t)),
        }
    }

    /// `2.50 MiB a step`, or by time where there are no steps.
    pub(super) fn rate(&self, bytes_per_s: f64) -> String {
        match self.judge.pace().rate(self.window.since, self.window.until) {
            Some(steps_per_s) => format!("{} a {}", size(bytes_per_s / steps_per_s), self.summary.step_word()),
            None => format_rate(bytes_per_s, self.window.seconds()),
        }
    }
}
