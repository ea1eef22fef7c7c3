//! Standard input, which each rehearsal of a job must be given from its start.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::pipe::{SpliceFlags, tee};
use std::fs::File;
use std::io::{self, PipeWriter, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

const PIECE_BYTES: usize = 64 << 10;
const IDLE_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// The shortest and longest waits for the job to read. The wait starts short, in case the job is reading, and doubles.
const READ_POLLS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(20));

pub enum Input {
    /// A regular file, with the offset at which the input began.
    File(u64),
    /// A pipe, with the path of a file that holds what the job has read so far.
    Pipe(PathBuf),
    /// Anything else, such as a terminal. Each rehearsal reads on from where the last one stopped.
    Other,
}

/// Feeds one rehearsal, until it is dropped.
pub struct Feeder(Arc<AtomicBool>, Option<JoinHandle<io::Result<()>>>);

fn own() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

impl Input {
    pub fn new(spool: PathBuf) -> io::Result<Self> {
        Ok(match rustix::fs::fstat(io::stdin()).map(|it| FileType::from_raw_mode(it.st_mode)) {
            Ok(FileType::RegularFile) => Self::File(own()?.stream_position()?),
            Ok(FileType::Fifo) => File::create(&spool).map(|_| Self::Pipe(spool))?,
            _ => Self::Other,
        })
    }

    /// A rehearsal whose output is not shown can't ask the user anything.
    pub fn for_rehearsal(&self, is_shown: bool) -> io::Result<(Stdio, Option<Feeder>)> {
        match self {
            Self::File(start) => own()?.seek(SeekFrom::Start(*start)).map(|_| (Stdio::inherit(), None)),
            Self::Other => Ok((if is_shown { Stdio::inherit() } else { Stdio::null() }, None)),
            Self::Pipe(spool) => {
                let spool = File::options().read(true).append(true).open(spool)?;
                let ((reading, writing), has_ended) = (io::pipe()?, Arc::<AtomicBool>::default());
                let flag = Arc::clone(&has_ended);
                let thread = std::thread::spawn(move || feed(spool, writing, &flag));
                Ok((reading.into(), Some(Feeder(has_ended, Some(thread)))))
            }
        }
    }
}

/// Takes from our input only what the job has read. A shell's loop may be waiting to read the rest.
fn feed(mut spool: File, mut job: PipeWriter, has_ended: &AtomicBool) -> io::Result<()> {
    io::copy(&mut spool, &mut job)?;
    let input = own()?;
    while !has_ended.load(Relaxed) {
        let unread = || rustix::io::ioctl_fionread(&job);
        if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&IDLE_POLL)) != Ok(1) {
            continue;
        }
        let offered = match tee(&input, &job, PIECE_BYTES, SpliceFlags::empty())? {
            0 => break,
            bytes => bytes as u64,
        };
        let mut wait = READ_POLLS.0;
        while unread()? > 0 && !has_ended.load(Relaxed) {
            std::thread::sleep(wait);
            wait = (2 * wait).min(READ_POLLS.1);
        }
        io::copy(&mut (&input).take(offered.saturating_sub(unread()?)), &mut spool)?;
    }
    Ok(())
}

impl Drop for Feeder {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        // The thread fails if the job ended without reading all its input, which a job is free to do.
        let _ = self.1.take().map(JoinHandle::join);
    }
}
