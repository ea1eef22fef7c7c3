//! The thread that watches a job, and the way to reach it.

use super::kills::Kills;
use super::link::Link;
use super::rescuer::Rescuer;
use super::sampling::Watch;
use crate::Ledger;
use memwarden_judge::event::End;
use memwarden_judge::{Fact, Summary};
use memwarden_sensors::Host;
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// Which processes are the job.
pub enum Root {
    /// Every descendant of this process, less these helpers and theirs.
    Children { excluded: Vec<u32> },
    /// A process and its descendants.
    Process(u32),
}

pub struct Options {
    pub root: Root,
    pub started: Instant,
    pub command: Vec<String>,
    /// A limit on the job that the kernel doesn't show.
    pub limit: Option<u64>,
    pub threshold: Option<f64>,
    /// Look for growth at once, without waiting for an alert.
    pub diagnose: bool,
    /// The watcher runs within one of the job's own processes, and so looks for no causes.
    pub inside: bool,
    pub link: Option<Link>,
    /// Opened before the job starts, so that even its quickest kill is counted.
    pub host: Host,
}

pub enum Command {
    Tell(Fact),
    Exclude(u32),
    Scan,
    Rescue(Box<Rescuer>),
    Finish(End),
}

/// Reaches the watcher from any thread, without blocking.
#[derive(Clone)]
pub struct Sender {
    commands: mpsc::Sender<Command>,
    bell: Arc<OwnedFd>,
}

impl Sender {
    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Publishes a fact, dated when the watcher takes it.
    pub fn tell(&self, fact: Fact) {
        self.send(Command::Tell(fact));
    }

    /// Keeps a child of the supervisor out of the job.
    pub fn exclude(&self, pid: u32) {
        self.send(Command::Exclude(pid));
    }

    /// From now on, acts when a limit is near.
    pub fn rescue(&self, rescuer: Rescuer) {
        self.send(Command::Rescue(Box::new(rescuer)));
    }

    /// Asks for a look at the processes now, as when one has ended.
    pub fn scan(&self) {
        self.send(Command::Scan);
    }
}

pub struct Watcher {
    sender: Sender,
    summary: mpsc::Receiver<Summary>,
}

impl Watcher {
    /// Starts watching. `make_ledger` runs on the new thread, so that a slow disk delays nobody else.
    pub fn spawn(
        options: Options,
        make_ledger: impl FnOnce(&Sender) -> Ledger + Send + 'static,
    ) -> std::io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let sender = Sender { commands, bell: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?) };
        let (done, summary) = mpsc::channel();
        let (own, kills) = (sender.clone(), Kills::new(&options.host));
        std::thread::Builder::new().name("memwarden".into()).spawn(move || {
            let summary = Watch::new(options, kills, make_ledger(&own), &own).run(&inbox, &own.bell);
            let _ = done.send(summary);
        })?;
        Ok(Self { sender, summary })
    }

    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    /// Records the job's end. `None` if the watcher has failed, or does not answer in time.
    pub fn finish(self, end: End, patience: Duration) -> Option<Summary> {
        self.sender.send(Command::Finish(end));
        self.summary.recv_timeout(patience).ok()
    }
}
