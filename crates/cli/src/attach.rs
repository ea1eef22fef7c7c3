//! `memwarden attach`. The job is only read: it gets no signal, and is never stopped.

use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
memwarden exits when the job does. Ctrl-C stops memwarden, and leaves the job running.

Examples:
  memwarden attach 4182
  memwarden attach \"$(pgrep -of train.py)\" --out rec --metrics 9464")]
pub struct Options {
    /// The job's topmost process; its descendants are watched too
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
    #[command(flatten)]
    watching: crate::watching::Options,
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: &Options) -> anyhow::Result<ExitCode> {
    anyhow::bail!("jobs are watched only on Linux")
}

#[cfg(target_os = "linux")]
pub fn run(options: &Options) -> anyhow::Result<ExitCode> {
    linux::attach(options.pid, &options.watching).map(|()| ExitCode::SUCCESS)
}

#[cfg(target_os = "linux")]
mod linux {
    use crate::run::signals;
    use crate::session::{Audience, Session};
    use crate::watching;
    use anyhow::Context;
    use memwarden_judge::Fact;
    use memwarden_judge::record::event::End;
    use memwarden_sensors::{Host, Process, Stat};
    use memwarden_watch::Root;
    use rustix::process::{WaitOptions, wait};
    use std::os::unix::fs::MetadataExt;
    use std::sync::mpsc;
    use std::time::Duration;

    /// The job is not our child, so we poll for its end.
    const LOOK_EVERY: Duration = Duration::from_millis(250);
    const BLIND_SPOTS: &str = "attached from outside, so these can't be seen: memory before now, steps, \
        variable names, and the exit status; `memwarden run` sees them";

    pub fn attach(pid: u32, options: &watching::Options) -> anyhow::Result<()> {
        let alive = |file: &_| Stat::read(file).is_some_and(|stat| !stat.ended);
        // The open file stays with this process even if its number is used again.
        let stat = Process(pid).open("stat").filter(alive);
        let stat = stat.with_context(|| format!("no process {pid} is running, or it is hidden from this user"))?;
        // Under `nohup`, SIGHUP must stay ignored. A blocked signal is queued even when it is ignored, so leave it out.
        let leaving: Vec<_> = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]
            .into_iter()
            .filter(|&signal| signal != libc::SIGHUP || !ignores(signal))
            .collect();
        signals::block_all();
        let mut host = Host::open()?;
        host.follow(pid);
        let watch = memwarden_watch::Options {
            command: Process(pid).command().unwrap_or_default(),
            limit: options.limit,
            threshold: options.threshold,
            ..memwarden_watch::Options::new(Root::Process(pid), host)
        };
        let session = Session::start(options, Audience::Command, watch)?;
        session.sender().tell(Fact::Attached {});
        blind_spots(pid).into_iter().for_each(|note| session.sender().tell(Fact::Note(note.to_owned())));

        let (leave, asked_to_leave) = mpsc::channel();
        std::thread::Builder::new().name("memwarden-signals".into()).spawn(move || {
            loop {
                match signals::wait().number {
                    // Our only children are alert hooks.
                    libc::SIGCHLD => while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {},
                    libc::SIGTSTP => signals::raise_with_default_action(libc::SIGTSTP),
                    number if leaving.contains(&number) => _ = leave.send(()),
                    _ => {}
                }
            }
        })?;
        while alive(&stat) && asked_to_leave.recv_timeout(LOOK_EVERY).is_err() {}
        if alive(&stat) {
            session.sender().tell(Fact::Detached {});
        }
        session.finish(End::default());
        Ok(())
    }

    fn ignores(signal: i32) -> bool {
        // SAFETY: the call only reads this process's state, into a zeroed value of the right type.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
        }
    }

    fn blind_spots(pid: u32) -> Vec<&'static str> {
        let device = |root: &str| std::fs::metadata(format!("{root}/dev/shm")).map(|shm| shm.dev());
        let further = match (device(&format!("/proc/{pid}/root")), device("")) {
            (Err(error), _) if error.kind() == std::io::ErrorKind::PermissionDenied => Some(
                "this user has no permission to inspect the job, so its ranks and source lines can't be seen either",
            ),
            (Ok(theirs), Ok(ours)) if theirs != ours => {
                Some("the job has a /dev/shm of its own, which is not the one shown; attach inside its container")
            }
            _ => None,
        };
        [BLIND_SPOTS].into_iter().chain(further).collect()
    }
}
