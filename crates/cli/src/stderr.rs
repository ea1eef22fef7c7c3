//! Standard error may be a full pipe, so a thread of its own writes to it, and nothing else waits for it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::time::Duration;

/// No job gets this many messages. If the queue fills, nobody is reading it.
const MAX_QUEUED: usize = 256;

enum Item {
    Text(String),
    ProgressBar,
    /// Answered once all before it has been written.
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Stderr(mpsc::SyncSender<Item>);

impl Stderr {
    pub fn spawn() -> std::io::Result<Self> {
        let (sender, items) = mpsc::sync_channel(MAX_QUEUED);
        let mut has_progress_bar = false;
        let write = move |item| match item {
            Item::Text(text) => {
                let line_break = if is_within_a_line().unwrap_or(has_progress_bar) { "\n" } else { "" };
                let _ = std::io::stderr().write_all(format!("{line_break}{text}").as_bytes());
            }
            Item::ProgressBar => has_progress_bar = true,
            Item::Flush(done) => _ = done.send(()),
        };
        std::thread::Builder::new().name("stderr".into()).spawn(move || items.iter().for_each(write))?;
        Ok(Self(sender))
    }

    pub fn print(&self, text: String) {
        let _ = self.0.try_send(Item::Text(text));
    }

    /// From now on the job's output is likely to stand in the middle of a line.
    pub fn expect_progress_bar(&self) {
        let _ = self.0.try_send(Item::ProgressBar);
    }

    pub fn flush(&self, timeout: Duration) {
        let (done, flushed) = mpsc::channel();
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(timeout);
        }
    }
}

/// Whether standard error ends in the middle of a line. It is `None` unless that is a file, which can be read back.
fn is_within_a_line() -> Option<bool> {
    const PATH: &str = "/proc/self/fd/2";
    let (length, mut last) = (std::fs::metadata(PATH).ok().filter(|it| it.is_file())?.len(), *b"\n");
    File::open(PATH).ok()?.read_at(&mut last, length.saturating_sub(1)).ok()?;
    Some(last != *b"\n")
}
