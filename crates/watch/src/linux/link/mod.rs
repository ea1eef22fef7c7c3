//! The link to agents: a private directory, with a datagram socket for their messages and a queue for each one.

mod home;
mod pythonpath;
mod requests;
mod wake;

pub use home::{Scratch, installed_file};

use crate::protocol::{self, Cell, Message};
use requests::Requests;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use std::ffi::OsString;
use std::fs::{DirEntry, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use wake::Futexes;

/// Linux's default cap on a datagram is a little over 200 KiB.
const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// Messages are taken this many at a time, so that a flood can't stop the sampling.
const MAX_BATCH: usize = 256;
/// Whichever copy of the agent a process has, it loads the dormant thread's library from its link.
const WAKER: &str = "waker.so";

pub struct Link {
    directory: PathBuf,
    /// The copy of the agent that is put into the job. A callback brings its own.
    agent: Option<PathBuf>,
    socket: UnixDatagram,
    buffer: Vec<u8>,
    pub(crate) requests: Requests,
    futexes: Option<Futexes>,
    /// Locks keep temporary-file cleaners, ours and systemd's, away from directories in use.
    _locks: Vec<File>,
}

impl Link {
    pub fn create() -> io::Result<Self> {
        let home = home::find()?;
        let agent = home::install_agent(&home)?;
        let (directory, lock) = home::new_run_directory(&home)?;
        let locks = vec![lock, home::hold(&agent)?];
        let _ = symlink(agent.join(WAKER), directory.join(WAKER));
        Self::bind(directory, Some(agent), locks)
    }

    /// Where a job's processes on this node find their watcher by the job's name, with no supervisor to tell them.
    pub fn directory_for(job: &str) -> io::Result<PathBuf> {
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
        Ok(home::find()?.join(format!("run-{:016x}", std::hash::BuildHasher::hash_one(&hasher, job))))
    }

    /// Takes such a directory; `None` if another watcher has it.
    pub fn claim(directory: &Path) -> io::Result<Option<Self>> {
        std::fs::create_dir_all(directory)?;
        let Ok(lock) = File::open(directory) else { return Ok(None) };
        // A watcher that is ending removes its directory, and only then lets go of the lock.
        let inode = |metadata: io::Result<std::fs::Metadata>| metadata.map(|it| it.ino()).ok();
        if lock.try_lock().is_err() || inode(lock.metadata()) != inode(directory.metadata()) {
            return Ok(None);
        }
        // What a killed watcher left is not this job's.
        for path in std::fs::read_dir(directory)?.flatten().map(|entry| entry.path()) {
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
        }
        let agent = home::find().and_then(|home| home::install_agent(&home));
        let _ = agent.and_then(|agent| symlink(agent.join(WAKER), directory.join(WAKER)));
        Self::bind(directory.to_owned(), None, vec![lock]).map(Some)
    }

    fn bind(directory: PathBuf, agent: Option<PathBuf>, _locks: Vec<File>) -> io::Result<Self> {
        let socket = UnixDatagram::bind(directory.join("socket"))?;
        socket.set_nonblocking(true)?;
        let _ = rustix::net::sockopt::set_socket_passcred(&socket, true);
        let futexes = Futexes::create(&directory.join("wake")).ok();
        let (requests, buffer) = (Requests::new(directory.clone()), vec![0; MAX_MESSAGE_BYTES]);
        Ok(Self { directory, agent, socket, buffer, requests, futexes, _locks })
    }

    /// The variables that put the agent into a job. `needs_agent` is for an option that is of no use without it.
    pub fn environment(&self, command: &[OsString], needs_agent: bool) -> Vec<(&'static str, OsString)> {
        let Some(agent) = &self.agent else { return Vec::new() };
        let mut variables = vec![("MEMWARDEN_AGENT", agent.into()), ("MEMWARDEN_LINK", (&self.directory).into())];
        variables.extend(pythonpath::with_agent(agent, command, needs_agent).map(|value| ("PYTHONPATH", value)));
        variables
    }

    pub(crate) fn injects_agent(&self) -> bool {
        self.agent.is_some()
    }

    pub(crate) fn wake(&self, pid: u32) {
        self.futexes.iter().for_each(|futexes| futexes.wake(self.requests.own_pid(pid)));
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Those that an agent writes to.
    pub fn directories(&self) -> impl Iterator<Item = &PathBuf> {
        self.agent.iter().chain([&self.directory])
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(crate) fn receive(&mut self) -> Vec<Result<Message, protocol::Error>> {
        std::iter::from_fn(|| self.receive_one()).take(MAX_BATCH).collect()
    }

    /// Uses the sender's pid as the kernel gives it. A process in a container knows itself by a different one.
    fn receive_one(&mut self) -> Option<Result<Message, protocol::Error>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut self.buffer)];
        let length = recvmsg(&self.socket, buffers, &mut control, RecvFlags::empty()).ok()?.bytes;
        let sender = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmCredentials(sender) => u32::try_from(sender.pid.as_raw_pid()).ok(),
            _ => None,
        });
        Some(Message::parse(&self.buffer[..length]).map(|it| Message { pid: sender.unwrap_or(it.pid), ..it }))
    }

    fn entries(&self, prefix: &str) -> impl Iterator<Item = DirEntry> {
        let entries = std::fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter(move |entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    }

    /// Takes the messages of processes that could not use the socket.
    pub(crate) fn take_left_messages(&self) -> Vec<Result<Message, protocol::Error>> {
        let take = |entry: DirEntry| entry.path().read_link().inspect(|_| _ = std::fs::remove_file(entry.path())).ok();
        self.entries("note-").filter_map(take).map(|text| Message::parse(text.as_os_str().as_encoded_bytes())).collect()
    }

    pub(crate) fn cells(&self) -> Vec<Cell> {
        self.entries("cell-")
            .filter_map(|entry| serde_json::from_slice(&std::fs::read(entry.path()).ok()?).ok())
            .collect()
    }

    /// Removes the directories of watchers that were killed.
    pub(crate) fn remove_abandoned(&self) {
        self.directory.parent().into_iter().for_each(home::remove_abandoned);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}
