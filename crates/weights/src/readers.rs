//! Threads that read ranges of the files to where they are wanted, converting on the way.

use std::collections::VecDeque;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use safetensors::Dtype;

use crate::budget::MIN_SCRATCH;
use crate::cast::Conversion;
use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Error, Result};
use crate::memory::fault_in;
use crate::pages::HUGE_PAGE;
use crate::progress::Progress;

/// What one thread writes at a time: whole huge pages, so that no two threads wait on the same fault.
const JOB_BYTES: usize = 2 * HUGE_PAGE;
/// Small tensors share a job, since waking a thread costs more than reading one.
const JOB_PIECES: usize = 128;
/// Small enough to stay in a core's cache between the read and the conversion.
const SCRATCH_BYTES: u64 = 256 << 10;
/// With less than this each, more threads only make more small reads.
const MIN_THREAD_SCRATCH_BYTES: u64 = SCRATCH_BYTES / 4;
/// Threads beyond the cores keep a disk's queue full.
const MIN_THREADS: usize = 4;
/// Beyond this many, memory bandwidth is the limit.
const MAX_THREADS: usize = 16;

/// Counts the jobs that must be finished for some read to be whole.
pub(crate) type Ticket = u64;

struct Piece {
    shard: usize,
    offset: u64,
    dtype: Dtype,
    conversion: Conversion,
    target: *mut [u8],
}

// SAFETY: `Readers::add` is promised that nothing else uses the target.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Vec<Piece>>,
    started: u64,
    running: Vec<u64>,
    /// The earliest job that failed.
    failed: Option<(u64, Option<Error>)>,
    awaited: Option<Ticket>,
    closed: bool,
}

impl Queue {
    /// The number of the first job that has not ended.
    fn ended(&self) -> Ticket {
        self.running.iter().copied().min().unwrap_or(self.started)
    }

    fn settled(&self, ticket: Ticket) -> bool {
        self.ended() >= ticket || self.failed.is_some() && self.running.is_empty()
    }
}

struct Shared {
    checkpoint: Arc<Checkpoint>,
    queue: Mutex<Queue>,
    work: Condvar,
    done: Condvar,
    bytes_read: AtomicU64,
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Jobs start in the order given. Dropping this waits for those that are running and forgets the rest.
pub(crate) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    max_threads: usize,
    scratch_bytes: usize,
    batch: Vec<Piece>,
    batch_bytes: usize,
    sent: u64,
    ended: Ticket,
    progress: Progress,
    process: u32,
}

impl Readers {
    /// `scratch` is how much all threads together may take for converting: none, or at least `MIN_SCRATCH`.
    pub fn new(checkpoint: Arc<Checkpoint>, scratch: u64, total_bytes: u64) -> Self {
        let mut threads = thread::available_parallelism().map_or(1, usize::from).clamp(MIN_THREADS, MAX_THREADS) as u64;
        if scratch > 0 {
            threads = threads.min(scratch / MIN_THREAD_SCRATCH_BYTES).max(1);
        }
        let (queue, work, done, bytes_read) = Default::default();
        Self {
            shared: Arc::new(Shared { checkpoint, queue, work, done, bytes_read }),
            threads: Vec::new(),
            max_threads: threads as usize,
            scratch_bytes: ((scratch / threads).min(SCRATCH_BYTES) / MIN_SCRATCH * MIN_SCRATCH) as usize,
            batch: Vec::new(),
            batch_bytes: 0,
            sent: 0,
            ended: 0,
            progress: Progress::new(total_bytes),
            process: std::process::id(),
        }
    }

    pub fn scratch_bytes(&self) -> u64 {
        (self.scratch_bytes * self.max_threads) as u64
    }

    pub fn bytes_read(&self) -> u64 {
        self.shared.bytes_read.load(Relaxed)
    }

    /// Fills `target` from `tensor`, starting `skip` bytes into it.
    ///
    /// # Safety
    /// `target` must stay valid, and be used by nothing else, until its ticket is done or `self` is stopped.
    pub unsafe fn add(
        &mut self,
        tensor: &Tensor,
        skip: u64,
        conversion: Conversion,
        target: *mut [u8],
    ) -> Result<Ticket> {
        let Tensor { shard, dtype, .. } = *tensor;
        let (mut at, mut ticket) = (0, self.ended);
        while at < target.len() {
            let start = target.cast::<u8>().wrapping_add(at);
            let to_boundary = JOB_BYTES - start.addr() % JOB_BYTES;
            let len = to_boundary.min(target.len() - at);
            let offset =
                tensor.offset + skip + at as u64 * dtype.bitsize() as u64 / conversion.result(dtype).bitsize() as u64;
            self.batch.push(Piece {
                shard,
                offset,
                dtype,
                conversion,
                target: std::ptr::slice_from_raw_parts_mut(start, len),
            });
            self.batch_bytes += len;
            (at, ticket) = (at + len, self.sent + 1);
            if len == to_boundary || self.batch_bytes > JOB_BYTES + HUGE_PAGE / 2 || self.batch.len() == JOB_PIECES {
                self.flush()?;
            }
        }
        Ok(ticket)
    }

    /// Starts the batch that is not yet full.
    pub fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        self.check_process()?;
        if self.threads.len() < self.max_threads {
            let (shared, scratch_bytes) = (Arc::clone(&self.shared), self.scratch_bytes);
            match thread::Builder::new().name("memwarden-read".into()).spawn(move || work(&shared, scratch_bytes)) {
                Ok(thread) => self.threads.push(thread),
                Err(error) if self.threads.is_empty() => {
                    return Err(Error::Unavailable(format!("could not start a thread to read with: {error}")));
                }
                Err(_) => {}
            }
        }
        self.shared.queue().jobs.push_back(std::mem::take(&mut self.batch));
        self.shared.work.notify_one();
        self.batch_bytes = 0;
        self.sent += 1;
        Ok(())
    }

    /// Whether `ticket` is already known to be done, which takes no lock.
    pub fn is_done(&self, ticket: Ticket) -> bool {
        ticket <= self.ended
    }

    /// Whether `ticket` was done within `timeout`.
    pub fn wait(&mut self, ticket: Ticket, timeout: Duration) -> Result<bool> {
        if self.is_done(ticket) {
            return Ok(true);
        }
        self.check_process()?;
        if ticket > self.sent {
            self.flush()?;
        }
        let mut queue = self.shared.queue();
        queue.awaited = Some(ticket);
        let waited = self.shared.done.wait_timeout_while(queue, timeout, |queue| !queue.settled(ticket));
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.awaited = None;
        self.ended = queue.ended();
        if let Some((job, error)) = &mut queue.failed {
            self.ended = self.ended.min(*job);
            if self.ended == *job && ticket > *job {
                return Err(error.take().unwrap_or_else(|| Error::Unavailable("an earlier read failed".into())));
            }
        }
        drop(queue);
        self.progress.show(self.bytes_read());
        Ok(self.is_done(ticket))
    }

    /// Once this returns, nothing more is written.
    pub fn stop(&mut self) {
        if self.check_process().is_err() {
            // In a fork the threads don't exist, and one may have held the lock. The progress bar is the parent's too.
            std::mem::forget((std::mem::take(&mut self.threads), std::mem::take(&mut self.progress)));
            return;
        }
        self.shared.queue().closed = true;
        self.shared.work.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        self.progress = Progress::default();
    }

    fn check_process(&self) -> Result<()> {
        if self.process == std::process::id() {
            return Ok(());
        }
        Err(Error::Unavailable("a load can't go on in a forked process: start it after the fork".into()))
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.stop();
    }
}

fn work(shared: &Shared, scratch_bytes: usize) {
    let mut scratch = vec![0u64; scratch_bytes / 8];
    let mut open = None;
    let mut queue = shared.queue();
    while !queue.closed && queue.failed.is_none() {
        let Some(job) = queue.jobs.pop_front() else {
            queue = shared.work.wait(queue).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        let number = queue.started;
        queue.started += 1;
        queue.running.push(number);
        drop(queue);

        // A panic must end as an error, or the consumer would wait for ever.
        let read = AssertUnwindSafe(|| run(shared, &job, &mut open, bytemuck::cast_slice_mut(&mut scratch)));
        let outcome = catch_unwind(read).unwrap_or_else(|_| Err(Error::Unavailable("a reader panicked".into())));

        queue = shared.queue();
        queue.running.retain(|&running| running != number);
        if let Err(error) = outcome
            && queue.failed.as_ref().is_none_or(|(earlier, _)| number < *earlier)
        {
            queue.failed = Some((number, Some(error)));
        }
        if queue.awaited.is_some_and(|ticket| queue.settled(ticket)) {
            shared.done.notify_one();
        }
    }
}

fn run(shared: &Shared, job: &[Piece], open: &mut Option<(usize, File)>, scratch: &mut [u8]) -> Result<()> {
    for pieces in job.chunk_by(|one, other| one.shard == other.shard) {
        let number = pieces[0].shard;
        let shard = &shared.checkpoint.shards[number];
        let (_, file) = match open {
            Some(open) if open.0 == number => open,
            _ => open.insert((number, shard.reopen()?)),
        };
        for &Piece { mut offset, dtype, conversion, target, .. } in pieces {
            // SAFETY: promised to `Readers::add`, which gives each range to one piece.
            let target = unsafe { &mut *target };
            fault_in(target);
            let mut read = |into: &mut [u8]| {
                shard.read(file, into, offset)?;
                offset += into.len() as u64;
                shared.bytes_read.fetch_add(into.len() as u64, Relaxed);
                Ok(())
            };
            let result = conversion.result(dtype);
            if result == dtype {
                read(target)?;
                continue;
            }
            for target in target.chunks_mut(scratch.len() * result.bitsize() / dtype.bitsize()) {
                let source = &mut scratch[..target.len() * dtype.bitsize() / result.bitsize()];
                read(source)?;
                conversion.apply(dtype, source, target);
            }
        }
        shard.check_unchanged(file)?;
    }
    Ok(())
}
