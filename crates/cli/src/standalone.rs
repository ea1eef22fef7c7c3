//! The watcher that a callback, `Guard`, a notebook or a Ray worker starts. It is the same as `run`'s, but is not the
//! job's parent. It runs until every process that joined it has left or died, so it outlives an OOM kill.

use crate::run::{inherited, signals};
use crate::session::{Audience, Session};
use crate::watching;
use anyhow::{Context, ensure};
use memwarden_judge::Fact;
use memwarden_judge::record::event::End;
use memwarden_judge::record::rescue::Rescue;
use memwarden_sensors::{Host, Process, Stat};
use memwarden_watch::client::{CONTROL_SOCKET, STARTED};
use memwarden_watch::protocol::{Control, Launch, VERSION};
use memwarden_watch::{Link, Options, RescueOptions, Root};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// The process that started it joins at once, unless it has died.
const FIRST_JOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A member sends its line as it connects.
const LINE_TIMEOUT: Duration = Duration::from_secs(2);
/// How often members are looked at where the kernel (before 5.3, or a sandbox) can't tell of their end.
const POLL: Duration = Duration::from_millis(100);

/// Tells the process that started it on standard output whether it could start.
pub fn main() -> ExitCode {
    // Signals are meant for the job. If one ends the job, this process must survive to explain it.
    signals::block_all();
    let started = start();
    let answer = started.as_ref().map_or_else(|error| format!("{error:#}"), |_| STARTED.to_owned());
    let _ = writeln!(std::io::stdout(), "{answer}");
    if let Ok(Some((launch, link, listener))) = started
        && detach()
    {
        crate::logging::start();
        if let Err(error) = watch(launch, link, &listener) {
            crate::output::complain("warning", &format!("the job runs unwatched: {error}"));
        }
    }
    ExitCode::SUCCESS
}

/// `None` if the job has a watcher on this node already.
fn start() -> anyhow::Result<Option<(Launch, Link, UnixListener)>> {
    let line = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    let launch: Launch = serde_json::from_str(&line).context("it is of another release")?;
    ensure!(launch.version == VERSION, "it is of another release");
    let Some(link) = Link::claim(&launch.directory)? else { return Ok(None) };
    if launch.ray_threshold.is_some() {
        std::fs::create_dir(launch.directory.join("rescue"))?;
    }
    let listener = UnixListener::bind(launch.directory.join(CONTROL_SOCKET))?;
    Ok(Some((launch, link, listener)))
}

/// Goes on as an orphan in a session of its own, so that the job has no child to wait for, and a kill of its process
/// group spares the watcher. False if that can't be done.
fn detach() -> bool {
    // SAFETY: there is no other thread yet. The parent leaves at once, without removing the link that it hands on.
    match unsafe { libc::fork() } {
        0 => _ = rustix::process::setsid(),
        -1 => return false,
        _ => std::process::exit(0),
    }
    inherited::release_descriptors(&[2]);
    true
}

fn watch(launch: Launch, link: Link, listener: &UnixListener) -> anyhow::Result<()> {
    let Launch { root, command, threshold, limit, out, ray_threshold, warns_of_devices, directory, .. } = launch;
    let rescue = ray_threshold.is_some().then(|| rescue_options(&directory));
    let (host, threshold) = (Host::open()?, Some(threshold));
    let options = Options {
        command,
        limit,
        ray_threshold,
        threshold,
        rescue,
        link: Some(link),
        ..Options::new(Root::Process(root), host)
    };
    let watching = watching::Options { out, ..Default::default() };
    let session = Session::start(&watching, Audience::Callback { warns_of_devices }, options)?;
    let (end, last) = Members::default().serve(listener, &session);
    session.finish(end);
    // The last to leave waits until the recording is whole.
    last.into_iter().for_each(answer);
    Ok(())
}

/// With no restart loop above the job, a save is asked for directly, and its launcher restarts it.
fn rescue_options(directory: &Path) -> RescueOptions {
    let flag = directory.join("rescue/save");
    let request_save = Box::new(move |reason| {
        let _ = std::os::unix::fs::symlink("1", &flag);
        Some(Fact::Rescue(Rescue::Asked { reason }))
    });
    RescueOptions { request_save }
}

struct Member {
    /// Both stay with this process even if its id is used again.
    stat: File,
    pidfd: Option<OwnedFd>,
}

#[derive(Default)]
struct Members {
    present: BTreeMap<u32, Member>,
    any_joined: bool,
    any_aborted: bool,
}

impl Members {
    /// Gives the job's end, and the connection of the last member if it left and did not die.
    fn serve(mut self, listener: &UnixListener, session: &Session) -> (End, Option<UnixStream>) {
        let began = Instant::now();
        let last = loop {
            let has_caller = self.wait(listener);
            let count = self.present.len();
            self.present.retain(|_, member| Stat::read(&member.stat).is_some_and(|stat| !stat.ended));
            if self.present.len() < count {
                self.any_aborted = true;
                session.notice_exit();
            }
            if self.present.is_empty() && (self.any_joined || began.elapsed() > FIRST_JOIN_TIMEOUT) {
                break None;
            }
            let Some((control, stream)) = has_caller.then(|| accept(listener)).flatten() else { continue };
            self.apply(&control, session);
            if self.present.is_empty() {
                break Some(stream);
            }
            answer(stream);
        };
        let completed = self.any_joined && !self.any_aborted;
        (if completed { End::exited(0) } else { End { aborted: true, ..End::default() } }, last)
    }

    fn apply(&mut self, control: &Control, session: &Session) {
        match *control {
            Control::Join { pid, root } => {
                let pidfd = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
                self.present.extend(Process(pid).open("stat").map(|stat| (pid, Member { stat, pidfd })));
                self.any_joined = true;
                [root, pid].into_iter().for_each(|pid| session.sender().include(pid));
            }
            Control::Leave { pid, completed } => self.any_aborted |= self.present.remove(&pid).is_some() && !completed,
        }
    }

    /// Waits until a member may have ended. Returns whether a connection is waiting.
    fn wait(&self, listener: &UnixListener) -> bool {
        let pidfds = self.present.values().filter_map(|member| member.pidfd.as_ref().map(AsFd::as_fd));
        let descriptors = [listener.as_fd()].into_iter().chain(pidfds);
        let mut sources: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let all_tell = !self.present.is_empty() && sources.len() > self.present.len();
        let _ = poll(&mut sources, Timespec::try_from(POLL).ok().filter(|_| !all_tell).as_ref());
        !sources[0].revents().is_empty()
    }
}

fn accept(listener: &UnixListener) -> Option<(Control, UnixStream)> {
    let (stream, mut line) = (listener.accept().ok()?.0, String::new());
    stream.set_read_timeout(Some(LINE_TIMEOUT)).ok()?;
    BufReader::new(&stream).read_line(&mut line).ok()?;
    Some((serde_json::from_str(&line).ok()?, stream))
}

fn answer(mut stream: UnixStream) {
    let _ = stream.write_all(format!("{}\n", std::process::id()).as_bytes());
}
