//! The kernel's view of how far the process grows during a load, to set beside what the loader counted.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The process can gain only a few huge pages in this time.
const PERIOD: Duration = Duration::from_millis(1);

/// Samples anonymous memory on a thread of its own, because peaks come and go inside the consumer's code.
pub struct Meter {
    running: Option<(Sender<()>, JoinHandle<u64>)>,
    process: u32,
}

impl Meter {
    pub fn start() -> Self {
        let running = anonymous_bytes().and_then(|read| {
            let (stop, stopped) = mpsc::channel();
            let start = read()?;
            let sample = move || {
                let mut peak = start;
                loop {
                    let last = stopped.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout);
                    peak = peak.max(read().unwrap_or(0));
                    if last {
                        return peak - start;
                    }
                }
            };
            Some((stop, thread::Builder::new().name("memwarden-meter".into()).spawn(sample).ok()?))
        });
        Self { running, process: std::process::id() }
    }

    /// The greatest growth in bytes, where it could be measured.
    pub fn stop(&mut self) -> Option<u64> {
        let (stop, thread) = self.running.take()?;
        if self.process != std::process::id() {
            // After a fork there is no thread to wait for.
            std::mem::forget((stop, thread));
            return None;
        }
        drop(stop);
        thread.join().ok()
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(target_os = "linux")]
fn anonymous_bytes() -> Option<impl Fn() -> Option<u64> + Send> {
    use std::os::unix::fs::FileExt;

    let file = std::fs::File::open("/proc/self/statm").ok()?;
    Some(move || {
        let mut text = [0; 160];
        let length = file.read_at(&mut text, 0).ok()?;
        let mut pages = str::from_utf8(&text[..length]).ok()?.split(' ').skip(1).map(str::parse::<u64>);
        let (resident, file_backed) = (pages.next()?.ok()?, pages.next()?.ok()?);
        Some(resident.saturating_sub(file_backed) * rustix::param::page_size() as u64)
    })
}

#[cfg(not(target_os = "linux"))]
fn anonymous_bytes() -> Option<fn() -> Option<u64>> {
    None
}
