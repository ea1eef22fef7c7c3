//! A rehearsal's supervisor: it contains the job, and watches it as `run` does.
//!
//! It is a process of its own, since its watcher must load the stand-in's NVML, and since namespaces can't be left.

use super::contain::tracing::{self, Limits, Places, Tracer};
use super::contain::{Means, namespaces};
use super::environment::before_own;
use super::server;
use crate::run::rescue::ProcessTree;
use crate::session::{Audience, Session};
use memwarden_judge::record::event::End;
use memwarden_sensors::Host;
use memwarden_watch::{Link, Root};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::OnceLock;
use std::time::Duration;

/// The `argv[0]` of the supervisor, and of the launcher, which enters the containment and then executes the job.
pub const NAME: &str = "memwarden-rehearsal";
pub const LAUNCHER_NAME: &str = "memwarden-contained";
/// Files in the rehearsal's directory. `fit` makes the last one to end the job.
pub const EXIT_FILE: &str = "exit";
pub const LIMITS_FILE: &str = "limits";
pub const RECORDING: &str = "recording";
pub const STOP_FILE: &str = "stop";
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub directory: PathBuf,
    pub command: Vec<String>,
    pub preload: Vec<PathBuf>,
    pub limit: u64,
    pub means: Means,
    pub places: Places,
    pub is_online: bool,
    /// What this machine has free.
    pub spare_bytes: u64,
    /// The process id of `fit`. The job is ended if that process goes away.
    pub owner: u32,
}

#[derive(Serialize, Deserialize)]
pub enum Exit {
    Uncontained(String),
    Unstarted(String),
    Completed,
    /// `fit` asked for the job to be stopped, or has itself exited.
    Stopped,
    Failed(String),
    OomKilled,
}

impl Setup {
    /// Builds a command that runs this executable under `name`, with this setup as its argument.
    pub fn command_for(&self, name: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0(name).arg(serde_json::to_string(self)?);
        Ok(command)
    }

    /// An existing file is never overwritten, so the first exit that is recorded is the one that counts.
    fn write(&self, file: &str, contents: &impl Serialize) -> ExitCode {
        let file = std::fs::File::create_new(self.directory.join(file));
        file.map(|file| serde_json::to_writer(file, contents)).map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
    }
}

fn given_setup() -> Option<Setup> {
    serde_json::from_str(&std::env::args().nth(1)?).ok()
}

pub fn main() -> ExitCode {
    let Some(setup) = given_setup() else { return ExitCode::FAILURE };
    // A new session keeps the terminal's Ctrl-C away from the job. `fit` receives it, and stops the job.
    // SAFETY: `setsid` takes no arguments. gVisor returns 0 from it, which would make `rustix` panic.
    unsafe { libc::setsid() };
    setup.write(EXIT_FILE, &watch(setup.clone()).unwrap_or_else(|error| Exit::Unstarted(format!("{error:#}"))))
}

pub fn launcher() -> ExitCode {
    let Some(setup) = given_setup() else { return ExitCode::FAILURE };
    let Places { copies, shared_memory, writable, .. } = setup.places.clone();
    // If this machine runs out of memory anyway, the kernel should kill the rehearsal first.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    if setup.means == Means::Tracing
        && let Err(error) = tracing::enter(&[writable, vec![copies, shared_memory]].concat())
    {
        return setup.write(EXIT_FILE, &Exit::Uncontained(format!("{error:#}")));
    }
    let mut command = Command::new(&setup.command[0]);
    command.env("LD_PRELOAD", before_own("LD_PRELOAD", std::env::join_paths(&setup.preload).unwrap_or_default(), ":"));
    let error = command.args(&setup.command[1..]).exec();
    setup.write(EXIT_FILE, &Exit::Unstarted(format!("{} can't be run: {error}", setup.command[0])))
}

fn watch(mut setup: Setup) -> anyhow::Result<Exit> {
    // gVisor has no subreapers. The tracer still knows of every orphan there.
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let link = Link::create()?;
    setup.places.writable.extend(link.directories().filter_map(|it| it.canonicalize().ok()));
    let uncontained = |error: anyhow::Error| Ok(Exit::Uncontained(format!("{error:#}")));
    if setup.means == Means::Namespaces {
        let (layers, writable) = (namespaces::layers(&setup.directory), &setup.places.writable);
        if let Err(error) = namespaces::enter(&layers, writable, &setup.command, setup.is_online, setup.spare_bytes) {
            return uncontained(error);
        }
    }
    let (host, processes) = (Host::open()?, ProcessTree::before_job());
    let words: Vec<OsString> = setup.command.iter().map(Into::into).collect();
    let mut command = setup.command_for(LAUNCHER_NAME)?;
    command.envs(link.environment(&words, true));
    let (mut tracer, job) = match setup.means {
        Means::Namespaces => (None, command.spawn()?.id()),
        Means::Tracing => match Tracer::start(&mut command, &setup.places, &setup.directory.join("names")) {
            Ok((tracer, job)) => (Some(tracer), job),
            Err(error) => return uncontained(error),
        },
    };
    let options = memwarden_watch::Options {
        command: setup.command.clone(),
        limit: Some(setup.limit),
        link: Some(link),
        ..memwarden_watch::Options::new(Root::Children { excluded: Vec::new() }, host)
    };
    let watching =
        crate::watching::Options { out: Some(setup.directory.join(RECORDING)), quiet: true, ..Default::default() };
    let session = Session::start(&watching, Audience::Command, options);
    // It is `None` if the job was stopped.
    let (status, ports) = (OnceLock::new(), tracer.as_ref().map(Tracer::ports).unwrap_or_default());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while status.get().is_none() {
                if setup.directory.join(STOP_FILE).exists() || std::os::unix::process::parent_id() != setup.owner {
                    let _ = status.set(None);
                }
                std::thread::sleep(POLL);
            }
            processes.kill();
        });
        scope.spawn(|| server::try_any(&setup.directory, &setup.command, job, &ports, || status.get().is_some()));
        wait_for_all(job, tracer.as_mut(), &status);
    });
    setup.write(LIMITS_FILE, &tracer.map_or_else(Limits::default, |it| it.limits()));
    let status = status.into_inner().flatten();
    let end = status.map_or(End::exited(0), |it| End { exit_code: it.code(), signal: it.signal(), aborted: false });
    let was_killed = session?.finish(end).is_some_and(|summary| summary.last_kill.is_some());
    Ok(match (status, end.signal, end.exit_code) {
        _ if was_killed => Exit::OomKilled,
        (None, ..) => Exit::Stopped,
        (_, Some(signal), _) => Exit::Failed(format!("was ended by signal {signal}")),
        (_, _, Some(code @ 1..)) => Exit::Failed(format!("exited with status {code}")),
        _ => Exit::Completed,
    })
}

/// Serves the job's processes until all have gone.
fn wait_for_all(job: u32, mut tracer: Option<&mut Tracer>, ended: &OnceLock<Option<ExitStatus>>) {
    let mut status = 0;
    loop {
        // SAFETY: it writes one integer.
        match unsafe { libc::waitpid(-1, &mut status, libc::__WALL) } {
            ..0 if std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted => {}
            ..0 => return ended.set(None).unwrap_or_default(),
            thread if libc::WIFSTOPPED(status) => _ = tracer.as_mut().map(|it| it.on_stop(thread, status)),
            thread => {
                tracer.iter_mut().for_each(|it| it.on_end(thread));
                if thread as u32 == job {
                    let _ = ended.set(Some(ExitStatus::from_raw(status)));
                    tracer.iter_mut().for_each(|it| it.kill_all());
                }
            }
        }
    }
}
