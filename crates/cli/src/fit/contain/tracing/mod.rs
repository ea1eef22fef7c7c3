//! Containing a job by tracing its system calls. That takes no privilege, no namespace and no mount.
//!
//! A seccomp filter stops the job at each call that names a file, an address or another process. The supervisor, as
//! its tracer, lets the call go on, points it at a copy, or answers it. With no tracer, those calls fail.

mod calls;
mod files;
mod filter;
mod landlock;
mod names;
mod network;
mod paths;
mod tracee;

pub use files::Places;
pub use filter::enter;
pub use network::Ports;

use anyhow::Context;
use calls::{Decision, Redirector};
use files::Files;
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use tracee::{Arguments, Tracee};

const OPTIONS: i32 = libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_EXITKILL;
const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;

pub struct Tracer {
    redirector: Redirector,
    /// For each thread in a call whose arguments were changed: the original arguments, and whether the call has begun.
    changed: HashMap<i32, (Arguments, bool)>,
    /// gVisor, and Linux before 4.8, stop a call once more before it runs. The probe shows whether this kernel does.
    stops_on_entry: Option<bool>,
    /// The threads that have not ended. Each thread stops once as it starts, so none is missed.
    living: HashSet<i32>,
    is_killing: bool,
}

/// What the containment kept the job from doing.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Limits {
    /// Large files that the job opened for writing, but got read-only.
    pub uncopied_files: Vec<String>,
    pub refused_addresses: Vec<String>,
}

impl Tracer {
    /// Starts a command that will call [`enter`]. Only the thread that calls this may use the tracer.
    pub fn start(command: &mut Command, places: &Places, names_file: &Path) -> anyhow::Result<(Self, u32)> {
        let files = Files::new(places.clone(), names_file)?;
        command.env(names::VARIABLE.to_string_lossy().as_ref(), names_file);
        // SAFETY: the closure makes one system call.
        let child = unsafe { command.pre_exec(|| Tracee(0).request(libc::PTRACE_TRACEME as _, 0, 0).map(drop)) };
        let pid = child.spawn().context("no ptrace")?.id();
        let (job, mut status) = (Tracee(pid as i32), 0);
        // SAFETY: it writes one integer. The child stops by itself once it has been loaded.
        unsafe { libc::waitpid(job.0, &mut status, 0) };
        let traced = job.request(libc::PTRACE_SETOPTIONS as _, 0, OPTIONS as usize).and_then(|_| job.resume(0));
        traced.inspect_err(|_| crate::run::signals::send(pid, libc::SIGKILL)).context("no ptrace")?;
        let links = names_file.with_file_name("");
        let redirector = Redirector { files, links, network: Default::default(), processes: HashSet::from([job.0]) };
        Ok((
            Self {
                redirector,
                changed: HashMap::new(),
                stops_on_entry: None,
                living: HashSet::new(),
                is_killing: false,
            },
            pid,
        ))
    }

    /// Takes each stop that `waitpid` reports. A thread that can't be resumed has been killed meanwhile.
    pub fn on_stop(&mut self, thread: i32, status: i32) -> io::Result<()> {
        let (tracee, signal) = (Tracee(thread), libc::WSTOPSIG(status));
        self.living.insert(thread);
        if self.is_killing {
            self.kill_all();
        }
        match status >> 16 {
            libc::PTRACE_EVENT_SECCOMP => return self.on_call(tracee),
            // The new program has fresh registers, so there is nothing to restore.
            libc::PTRACE_EVENT_EXEC => {
                self.changed.remove(&thread);
                // A thread that calls `exec` takes over its process's number.
                Some(tracee.event_message()?).filter(|it| *it != thread).inspect(|former| self.on_end(*former));
            }
            0 if signal == SYSTEM_CALL_STOP => return self.on_changed_call(tracee),
            // Each new thread begins with SIGSTOP, and a rehearsal has no job control.
            0 if signal != libc::SIGSTOP => return tracee.resume(signal),
            0 => {}
            _ => _ = self.redirector.processes.insert(tracee.event_message()?),
        }
        tracee.resume(0)
    }

    pub fn on_end(&mut self, thread: i32) {
        self.changed.remove(&thread);
        self.living.remove(&thread);
    }

    pub fn kill_all(&mut self) {
        self.is_killing = true;
        self.living.iter().for_each(|thread| crate::run::signals::send(*thread as u32, libc::SIGKILL));
    }

    fn on_call(&mut self, tracee: Tracee) -> io::Result<()> {
        let mut call = tracee.call()?;
        let before = call.arguments;
        match self.redirector.decide(&mut call) {
            Ok(Decision::Run) if call.arguments == before => tracee.resume(0),
            Ok(Decision::Run) => {
                // Compiled code expects the argument registers to survive a call, so they are restored afterwards.
                self.changed.insert(tracee.0, (before, false));
                call.run_changed()
            }
            Ok(Decision::Answer(result)) => call.answer(result),
            Err(error) => call.answer(-i64::from(error.raw_os_error().unwrap_or(libc::EIO))),
        }
    }

    fn on_changed_call(&mut self, tracee: Tracee) -> io::Result<()> {
        let Some((arguments, has_begun)) = self.changed.remove(&tracee.0) else { return tracee.resume(0) };
        let stops_on_entry = match self.stops_on_entry {
            Some(known) => known,
            // The probe is the first call to be changed, and it succeeds.
            None => *self.stops_on_entry.insert(tracee.call()?.result() != 0),
        };
        if stops_on_entry && !has_begun {
            self.changed.insert(tracee.0, (arguments, true));
            return tracee.resume_until_call();
        }
        tracee.restore(arguments).and_then(|()| tracee.resume(0))
    }

    pub fn ports(&self) -> Ports {
        self.redirector.network.ports.clone()
    }

    pub fn limits(&self) -> Limits {
        let Redirector { files, network, .. } = &self.redirector;
        Limits { uncopied_files: files.uncopied(), refused_addresses: network.refused() }
    }
}
