//! Starting the job, passing signals on, and ending as it ended. Nothing here waits on the watching.
//!
//! The job stays in our process group, so the terminal treats it exactly as it would without us.

use super::rescue::RestartLoop;
use super::signal_probe::SignalProbe;
use super::{Options, inherited, signals};
use crate::output::complain;
use crate::session::{Audience, Session};
use memwarden_judge::Fact;
use memwarden_judge::record::event::{End, SpillEvent};
use memwarden_sensors::{Host, LIMIT_VARIABLE};
use memwarden_watch::{Link, Root, Spill, SpillOptions};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

const STOP_SIGNALS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

pub fn run(options: &Options) -> ExitCode {
    signals::block_all();
    // Orphans are reparented to us instead of init, so we can still watch them.
    let _ = set_child_subreaper(Some(getpid()));
    let probe = SignalProbe::spawn(&options.command);
    let mut host = Host::open();
    let (spill, spill_problem) = prepare_spill(options, host.as_mut().ok());
    spill_problem.iter().for_each(|problem| complain("warning", problem));
    let link = (!options.no_agent).then(Link::create).transpose().unwrap_or_else(|error| {
        complain(
            "warning",
            &format!("running without the agent, so memwarden can't count steps or name variables: {error}"),
        );
        None
    });
    let needs_agent = options.rescue.rescue || options.diagnose;
    let mut environment: Vec<_> =
        link.iter().flat_map(|link| link.environment(&options.command, needs_agent)).collect();
    environment.extend(options.watching.limit.map(|bytes| (LIMIT_VARIABLE, bytes.to_string().into())));
    environment.extend(spill.iter().flat_map(|spill| spill.environment()));
    let mut restarts = options
        .rescue
        .rescue
        .then(|| RestartLoop::new(&options.rescue, options.watching.out.as_deref(), link.as_ref()));
    restarts.iter().filter(|_| !options.watching.quiet).for_each(RestartLoop::announce);
    let start = |restarts: Option<&mut RestartLoop>| {
        let mut command = options.job();
        command.envs(environment.iter().cloned());
        inherited::pass_on(&mut command);
        restarts.map(|restarts| restarts.prepare(&mut command)).transpose()?;
        command.spawn().map(|child| child.id())
    };
    let started = Instant::now();
    let job = match start(restarts.as_mut()) {
        Ok(job) => job,
        Err(error) => {
            probe.into_iter().for_each(SignalProbe::stop);
            return options.cannot_start(&error);
        }
    };
    // Under `--rescue`, keep the inherited descriptors for the next attempt.
    if restarts.is_none() {
        inherited::release_descriptors(&[2]);
    }

    let session = host.map_err(anyhow::Error::from).and_then(|host| {
        let watching = &options.watching;
        Session::start(
            watching,
            Audience::Command,
            memwarden_watch::Options {
                ray_threshold: None,
                root: Root::Children { excluded: probe.iter().map(SignalProbe::pid).collect() },
                started,
                command: options.command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
                limit: watching.limit,
                threshold: watching.threshold,
                diagnose: options.diagnose,
                rescue: restarts.as_ref().map(RestartLoop::watcher_options),
                spill: spill.clone(),
                link,
                host,
            },
        )
    });
    let session = session.inspect_err(|error| complain("warning", &format!("the job runs unwatched: {error}"))).ok();

    if let Some((reason, session)) = spill_problem.zip(session.as_ref()) {
        session.sender().tell(Fact::Spill(SpillEvent::Unavailable { reason }));
    }
    if let Some((restarts, session)) = restarts.as_mut().zip(session.as_ref()) {
        restarts.connect(session.sender());
    }

    let mut supervisor =
        Supervisor { job, ended: None, probe, asked_to_stop: None, stopped_by: None, interrupted: false };
    let end = loop {
        let end = supervisor.wait(restarts.as_mut(), || session.iter().for_each(Session::notice_exit));
        let Some(restarts) = &mut restarts else { break end };
        if let Some(end) = restarts.finish_attempt(end, || supervisor.was_told_to_end()) {
            break end;
        }
        match start(Some(restarts)) {
            Ok(job) => (supervisor.job, supervisor.ended, supervisor.stopped_by) = (job, None, None),
            Err(error) => break restarts.stop(format!("the command can't be started again ({error})")),
        }
    };
    supervisor.probe.into_iter().for_each(SignalProbe::stop);
    session.into_iter().for_each(|session| _ = session.finish(end));
    spill.iter().for_each(|spill| spill.close());
    // A shell leaves its loop or script at Ctrl-C only if the command died of it. It still shows 130.
    if supervisor.interrupted && end.signal == Some(libc::SIGINT) {
        signals::raise_with_default_action(libc::SIGINT);
    }
    ExitCode::from(end.status().unwrap_or(1) as u8)
}

/// Sets up `--spill`, and returns any warning for the user. A job that can't spill runs as it would without the flag.
fn prepare_spill(options: &Options, host: Option<&mut Host>) -> (Option<Arc<Spill>>, Option<String>) {
    let (directory, max_bytes) = (options.spill.spill_dir.as_deref(), options.spill.spill_max);
    if !options.spill.spill {
        // Warn only about flags. Environment variables may be site-wide defaults for the jobs that do use `--spill`.
        let is_given = |flag: &str| {
            std::env::args_os()
                .take_while(|word| word != "--")
                .any(|word| word.as_encoded_bytes().starts_with(flag.as_bytes()))
        };
        if (directory.is_some() || max_bytes.is_some()) && is_given("--spill-") {
            complain("warning", "--spill-dir and --spill-max do nothing without --spill");
        }
        return (None, None);
    }
    let host = host.ok_or_else(|| "the host's memory can't be read".to_owned());
    match host.and_then(|host| Spill::prepare(&SpillOptions { directory, max_bytes, command: &options.command }, host))
    {
        Ok(mut spill) => {
            let warning = spill.warning.take();
            (Some(Arc::new(spill)), warning)
        }
        Err(reason) => (None, Some(format!("the job runs without --spill: {reason}"))),
    }
}

struct Supervisor {
    job: u32,
    /// How the command ended. A trainer below it may still be saving.
    ended: Option<End>,
    probe: Option<SignalProbe>,
    /// A stop signal that came to us too, so our caller expects to see us stop.
    asked_to_stop: Option<i32>,
    stopped_by: Option<i32>,
    interrupted: bool,
}

impl Supervisor {
    fn wait(&mut self, mut restarts: Option<&mut RestartLoop>, on_orphans_exit: impl Fn()) -> End {
        loop {
            let timeout = restarts.as_ref().and_then(|restarts| restarts.timeout());
            match timeout.map_or_else(|| Some(signals::wait()), signals::wait_at_most) {
                Some(signal) if signal.number == libc::SIGCHLD => {
                    self.ended = self.reap().or(self.ended);
                    if self.ended.is_none() {
                        on_orphans_exit();
                    }
                }
                Some(signal) => self.take(&signal, restarts.as_deref_mut()),
                None => {}
            }
            if let Some(end) = restarts.as_mut().map_or(self.ended, |restarts| restarts.poll(self.job, self.ended)) {
                return end;
            }
            if let (Some(signal), Some(_)) = (self.asked_to_stop, self.stopped_by) {
                (self.asked_to_stop, self.stopped_by) = (None, None);
                signals::raise_with_default_action(signal);
            }
        }
    }

    fn take(&mut self, signal: &signals::Signal, restarts: Option<&mut RestartLoop>) {
        let reached_job = || self.probe.as_mut().is_some_and(|probe| probe.also_received(signal.number));
        if !restarts.is_some_and(|restarts| restarts.intercept(signal.number, reached_job)) && self.ended.is_none() {
            self.relay(signal);
        }
    }

    /// Between attempts: takes the signals that came while there was no job to pass them to.
    fn was_told_to_end(&mut self) -> bool {
        while self.reap().is_some() {}
        let pending = std::iter::from_fn(|| signals::wait_at_most(Duration::ZERO));
        pending.filter(|signal| [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT].contains(&signal.number)).count() > 0
    }

    fn reap(&mut self) -> Option<End> {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
            let pid = pid.as_raw_nonzero().get() as u32;
            let ended = status.exited() || status.signaled();
            self.probe.take_if(|probe| ended && probe.pid() == pid);
            if pid == self.job && ended {
                return Some(End {
                    exit_code: status.exit_status(),
                    signal: status.terminating_signal(),
                    aborted: false,
                });
            } else if pid == self.job {
                self.stopped_by = status.stopping_signal();
            }
        }
        None
    }

    fn relay(&mut self, signal: &signals::Signal) {
        let number = signal.number;
        self.interrupted |= number == libc::SIGINT && signal.sender.is_none();
        if STOP_SIGNALS.contains(&number) || number == libc::SIGCONT {
            self.asked_to_stop = Some(number).filter(|_| number != libc::SIGCONT);
        }
        let job_was_signalled =
            self.probe.as_mut().map_or(signal.sender.is_none(), |probe| probe.also_received(number));
        let in_our_group = signals::shares_our_group(self.job);
        let from_job_or_us = signal.sender.is_some_and(|sender| sender == self.job || sender == std::process::id());
        if !(from_job_or_us || (job_was_signalled && in_our_group)) {
            signals::send(self.job, number);
        }
    }
}
