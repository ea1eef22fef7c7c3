//! Starting or joining a node's watcher from inside a job, as a callback, `Guard`, a notebook or a Ray worker does.
//!
//! Each exchange has a connection of its own: a descriptor kept open could be closed by the job, or outlive it in a fork.

use crate::protocol::{Control, Launch};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

/// The watcher is the `memwarden` executable, run under this name.
pub const WATCHER_NAME: &str = "memwarden-watcher";
pub const CONTROL_SOCKET: &str = "control";
/// The executable prints this once some watcher owns the directory, whether itself or another.
pub const STARTED: &str = "started";

/// This is longer than the most that a watcher takes to end and give its verdict.
const TIMEOUT: Duration = Duration::from_secs(8);
/// While another rank's watcher is starting, or the last one is ending.
const RETRY: Duration = Duration::from_millis(20);

/// Sends one line and reads one. On a socket, unlike a pipe, a peer that has gone raises no SIGPIPE in the job.
fn ask(mut stream: UnixStream, question: &impl serde::Serialize) -> io::Result<String> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("{}\n", serde_json::to_string(question)?).as_bytes())?;
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer)?;
    Ok(answer.trim().to_owned())
}

/// Gives the watcher's process id.
pub fn exchange(directory: &Path, control: &Control) -> io::Result<u32> {
    let answer = ask(UnixStream::connect(directory.join(CONTROL_SOCKET))?, control)?;
    answer.parse().map_err(|_| io::Error::other("the watcher ended without an answer"))
}

/// Gives the process, and the socket that is its standard input and output.
pub fn spawn(executable: &Path) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let (input, output) = (OwnedFd::from(theirs.try_clone()?), OwnedFd::from(theirs));
    Ok((Command::new(executable).arg0(WATCHER_NAME).stdin(input).stdout(output).spawn()?, ours))
}

/// Joins the job's watcher, having `spawn`ed it if there is none. Gives its process id.
pub fn join(launch: &Launch, mut spawn: impl FnMut() -> io::Result<(Child, UnixStream)>) -> io::Result<u32> {
    let (join, began) = (Control::Join { pid: std::process::id(), root: launch.root }, Instant::now());
    let mut pause = Duration::ZERO;
    loop {
        match exchange(&launch.directory, &join) {
            Err(_) if began.elapsed() < TIMEOUT => std::thread::sleep(std::mem::replace(&mut pause, RETRY)),
            result => return result,
        }
        hand_over(spawn()?, launch)?;
    }
}

fn hand_over((mut child, stream): (Child, UnixStream), launch: &Launch) -> io::Result<()> {
    let answer = ask(stream, launch);
    if answer.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        let _ = child.kill();
    }
    // The child forks the watcher and exits, so the job is left with no child. The job may have reaped it already.
    let _ = child.wait();
    match answer.unwrap_or_default().as_str() {
        STARTED => Ok(()),
        "" => Err(io::Error::other("it gave no answer, so it may be from another release of memwarden")),
        reason => Err(io::Error::other(reason.to_owned())),
    }
}
