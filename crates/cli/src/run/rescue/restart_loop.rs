//! The life of a rescued job, from attempt to attempt. It runs on the supervisor's own thread, so a restart does
//! not depend on the watching.

use super::Options;
use super::hash_seed;
use super::process_tree::ProcessTree;
use super::shm_files::ShmFiles;
use super::state::{self, Entry, Exiting, Plan, RescueState};
use crate::run::signals;
use memwarden_judge::Fact;
use memwarden_judge::common::size::format_span;
use memwarden_judge::record::event::End;
use memwarden_judge::record::rescue::{Rescue, SAVED_STATUS};
use memwarden_watch::recording::default_home;
use memwarden_watch::saves::{self, Save};
use memwarden_watch::{Link, RescueOptions, Sender};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long a process that has saved may spend in its exit handlers.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Trainers are often not our children, so we poll for their end.
const POLL: Duration = Duration::from_millis(20);
/// A second SIGTERM within this time is a duplicate. `timeout`, for one, sends it by two routes.
const DUPLICATE_SIGTERM_WINDOW: Duration = Duration::from_secs(2);
const SAVED: End = End::exited(SAVED_STATUS);
/// `EX_DATAERR`. This differs from the status of a save, which would make a scheduler restart the job forever.
const DATA_CHANGED: End = End::exited(65);

/// What lasts for one attempt.
struct Attempt {
    shm: ShmFiles,
    /// When `--save-signal` was sent.
    signalled: Option<Instant>,
    overdue: bool,
    /// When a SIGTERM came that is being deferred for a save.
    sigterm_deferred: Option<Instant>,
    exiting: Option<(Instant, Exiting)>,
    stopped_ancestors: Vec<u32>,
}

impl Attempt {
    fn new() -> Self {
        let shm = ShmFiles::list();
        Self {
            shm,
            signalled: None,
            overdue: false,
            sigterm_deferred: None,
            exiting: None,
            stopped_ancestors: Vec::new(),
        }
    }
}

pub struct RestartLoop {
    options: Options,
    /// `None` when trainers are not asked: there is no agent, or the job has a signal of its own.
    state: Option<RescueState>,
    save_root: Option<PathBuf>,
    processes: ProcessTree,
    sender: Option<Sender>,
    /// The rescue policy's requests for a save, each with its reason.
    save_requests: (mpsc::Sender<String>, mpsc::Receiver<String>),
    unsent: Vec<Fact>,
    restarts: u32,
    hash_seed: Option<u32>,
    latest: Option<Save>,
    /// The lock on the save that this run has resumed or made.
    held: Option<std::fs::File>,
    /// Somebody has asked the job to end.
    told_to_end: bool,
    current: Attempt,
}

impl RestartLoop {
    pub fn new(options: &Options, out: Option<&Path>, link: Option<&Link>) -> Self {
        Self {
            options: options.clone(),
            state: link
                .filter(|_| options.save_signal.is_none())
                .map(|link| RescueState(link.directory().join("rescue"))),
            save_root: out.and_then(|out| std::path::absolute(out.join("saves")).ok()),
            processes: ProcessTree::before_job(),
            sender: None,
            save_requests: mpsc::channel(),
            unsent: Vec::new(),
            restarts: 0,
            hash_seed: None,
            latest: None,
            held: None,
            told_to_end: false,
            current: Attempt::new(),
        }
    }

    /// Printed before the job starts, when nothing is known of it yet.
    pub fn announce(&self) {
        if self.state.is_some() {
            let scope = "a job that uses the Trainer, Lightning or Guard(save=…) can be saved and restarted";
            crate::complain("rescue", &format!("{scope}; any other only has its caches emptied"));
        }
    }

    /// Prepares an attempt's command.
    pub fn prepare(&mut self, command: &mut Command) -> std::io::Result<()> {
        self.current = Attempt::new();
        self.save_requests.1.try_iter().for_each(drop);
        command.env("MEMWARDEN_RESTARTS", self.restarts.to_string()).env_remove(state::VARIABLE);
        let (earlier, broken) =
            self.save_root.as_deref().filter(|_| self.restarts == 0).map(saves::list).unwrap_or_default();
        if self.restarts == 0 {
            self.hash_seed = hash_seed::choose(&earlier, self.save_root.as_deref());
        }
        command.envs(self.hash_seed.map(|seed| (hash_seed::VARIABLE, seed.to_string())));
        let Some(state) = &self.state else {
            self.report(match self.options.save_signal {
                Some((name, _)) => {
                    Rescue::Ready { by: name.to_owned(), counts_steps: false, memory_bytes: 0, disk_bytes: 0 }
                }
                None => Rescue::Unready { reason: Some("it has no agent, and --save-signal is not set".into()) },
            });
            return Ok(());
        };
        let planned = state.reset(&Plan {
            supervisor: std::process::id(),
            home: self.save_root.as_deref(),
            last_resort: &std::path::absolute(default_home().with_file_name("memwarden-rescue/saves"))?,
            resume: self.latest.as_ref().map(|save| save.directory.as_path()),
            earlier: earlier.iter().map(|save| save.directory.as_path()).collect(),
            hash_seed: self.hash_seed,
            accept_changed_data: self.options.accept_changed_data,
        });
        match planned {
            Ok(()) => _ = command.env(state::VARIABLE, &state.0),
            // Without its plan, a restarted job would silently begin again.
            Err(error) if self.restarts > 0 => return Err(error),
            Err(error) => self.report(Rescue::Unready { reason: Some(format!("its plan can't be written ({error})")) }),
        }
        broken.into_iter().for_each(|note| self.note(note));
        Ok(())
    }

    pub fn watcher_options(&self) -> RescueOptions {
        let save_requests = self.save_requests.0.clone();
        let request_save = Box::new(move |reason| {
            let _ = save_requests.send(reason);
            signals::send(std::process::id(), libc::SIGCHLD);
            None
        });
        RescueOptions { request_save }
    }

    pub fn connect(&mut self, sender: &Sender) {
        self.unsent.drain(..).for_each(|fact| sender.tell(fact));
        self.sender = Some(sender.clone());
    }

    fn send(&mut self, fact: Fact) {
        match &self.sender {
            Some(sender) => sender.tell(fact),
            None => self.unsent.push(fact),
        }
    }

    fn report(&mut self, rescue: Rescue) {
        self.send(Fact::Rescue(rescue));
    }

    fn note(&mut self, note: String) {
        self.send(Fact::Note(note));
    }

    fn savers(&self) -> Vec<u32> {
        self.state.as_ref().map(RescueState::savers).unwrap_or_default()
    }

    /// How long the supervisor may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        let Attempt { signalled, overdue, sigterm_deferred, exiting, .. } = &self.current;
        (exiting.is_some() || sigterm_deferred.is_some() || signalled.is_some() && !overdue).then_some(POLL)
    }

    /// Says whether the signal is dealt with, and must not be passed on. `reached_job` may take a moment.
    pub fn intercept(&mut self, signal: i32, reached_job: impl FnOnce() -> bool) -> bool {
        self.told_to_end |= [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT].contains(&signal);
        if signal != libc::SIGTERM {
            return false;
        }
        if self.current.exiting.is_some()
            || self.current.sigterm_deferred.is_some_and(|at| at.elapsed() < DUPLICATE_SIGTERM_WINDOW)
        {
            return true;
        }
        if self.current.sigterm_deferred.take().is_some() {
            self.state.iter().for_each(|state| state.clear(Entry::Terminate));
            return false;
        }
        let reason = "memwarden got SIGTERM".to_owned();
        match (&self.state, self.options.save_signal) {
            // A script that handles SIGTERM has its own plan for it.
            (Some(state), _) if !state.savers().is_empty() && state.read(Entry::HandlesSigterm).is_none() => {
                state.put(Entry::Terminate);
                self.report(Rescue::Asked { reason });
            }
            (_, Some((_, number))) if !self.processes.handlers_of(number).is_empty() => {
                if number == signal && reached_job() {
                    self.current.signalled.get_or_insert_with(Instant::now);
                } else if self.current.signalled.is_none() {
                    self.request_save(reason);
                }
            }
            _ => return false,
        }
        self.current.sigterm_deferred = Some(Instant::now());
        true
    }

    fn request_save(&mut self, reason: String) {
        self.report(Rescue::Asked { reason });
        let Some((name, number)) = self.options.save_signal else {
            return self.state.iter().for_each(|state| state.put(Entry::Save));
        };
        let handlers = self.processes.handlers_of(number);
        if handlers.is_empty() {
            return self.report(Rescue::Failed {
                reason: format!("no process of the job handles {name}, so it was not sent"),
            });
        }
        handlers.into_iter().for_each(|pid| signals::send(pid, number));
        self.current.signalled = Some(Instant::now());
    }

    /// Does what is due, and gives the attempt's end once it is over. `ended` is the command's own, if it has come.
    pub fn poll(&mut self, job: u32, ended: Option<End>) -> Option<End> {
        if self.held.is_none() {
            let resumed = self.state.as_ref().and_then(|state| state.read(Entry::Resumed));
            self.held = resumed.and_then(|directory| Save::open(&directory).ok()?.hold());
        }
        let request = self.save_requests.1.try_iter().last();
        if let Some(reason) = request.filter(|_| self.timeout().is_none() && ended.is_none()) {
            self.request_save(reason);
        }
        if let Some(state) = self.state.as_ref().filter(|_| self.current.exiting.is_none())
            && let Some(exiting) = state.exiting()
        {
            self.held = Save::open(&exiting.directory).ok().and_then(|save| save.hold());
            self.current.stopped_ancestors = self.processes.stop_ancestors(&state.savers());
            state.put(Entry::MayExit);
            self.current.exiting = Some((Instant::now(), exiting));
        }
        if let Some((since, _)) = &self.current.exiting {
            return (self.savers().is_empty() || since.elapsed() > EXIT_TIMEOUT).then_some(SAVED);
        }
        let deadline = self.options.save_deadline;
        let too_late = || format!("it was not done within {} (--save-deadline)", format_span(deadline.as_secs_f64()));
        if self.current.signalled.is_some_and(|at| at.elapsed() > deadline) && !self.current.overdue {
            self.current.overdue = true;
            self.report(Rescue::Failed { reason: too_late() });
        }
        if let Some(since) = self.current.sigterm_deferred {
            let savers = self.savers();
            let may_still_save = !savers.is_empty() || self.state.is_none() && ended.is_none();
            if may_still_save && since.elapsed() <= deadline {
                return None;
            }
            self.current.sigterm_deferred = None;
            self.state.iter().for_each(|state| state.clear(Entry::Terminate));
            if !savers.is_empty() {
                self.report(Rescue::Failed { reason: too_late() });
            }
            let targets = if ended.is_none() { vec![job] } else { savers };
            targets.into_iter().for_each(|pid| signals::send(pid, libc::SIGTERM));
        }
        ended
    }

    /// Closes an attempt. `None` calls for another; otherwise this is the job's end.
    pub fn finish_attempt(&mut self, end: End, ends_now: impl FnOnce() -> bool) -> Option<End> {
        let resumed_from = self.state.as_ref().and_then(|state| state.read(Entry::Resumed));
        let resumed = resumed_from.as_ref().and_then(|directory| Save::open(directory).ok());
        let mut stop_reason = match (self.current.exiting.take(), self.current.signalled) {
            (Some((_, Exiting { changed_data: Some(difference), directory, .. })), _) => {
                self.processes.end(&self.current.stopped_ancestors);
                self.report(Rescue::DataChanged { difference, folder: directory.display().to_string() });
                return Some(DATA_CHANGED);
            }
            (Some((_, exiting)), _) => match self.accept(&exiting, resumed) {
                Ok(stop_reason) => stop_reason,
                Err(reason) => {
                    self.processes.end(&self.current.stopped_ancestors);
                    self.report(Rescue::Failed { reason });
                    return Some(End::exited(1));
                }
            },
            (None, Some(at)) if end == SAVED => {
                let seconds = at.elapsed().as_secs_f64();
                self.report(Rescue::Saved { step: None, folder: None, bytes: None, seconds });
                None
            }
            (None, signalled) => {
                if signalled.is_some() && end.exit_code == Some(0) {
                    self.note("the job exited with 0 after it was asked to save, so it is taken as finished; to be restarted it must exit with 75".into());
                }
                // The restarted job did not resume. Its script may have come on standard input, or may skip its work
                // when its output directory exists.
                if end.exit_code == Some(0) && resumed_from.is_none() && self.latest.is_some() {
                    return Some(self.stop("the restarted command exited with 0 without resuming".into()));
                }
                match resumed.or(self.latest.take()) {
                    Some(save) if end.exit_code == Some(0) => save.remove(),
                    Some(save) => {
                        self.note(format!("the save of step {} is kept in {}", save.step, save.directory.display()))
                    }
                    None => {}
                }
                return Some(end);
            }
        };
        if !self.processes.end(&self.current.stopped_ancestors) {
            stop_reason = Some("a process of the last attempt could not be ended".into());
        }
        if let Some(note) = self.current.shm.left_behind() {
            self.note(note);
        }
        if self.told_to_end || ends_now() {
            stop_reason = Some("the job was told to end".into());
        } else if self.restarts >= self.options.max_restarts {
            stop_reason = Some(format!("--max-restarts is {}", self.options.max_restarts));
        }
        if let Some(reason) = stop_reason {
            return Some(self.stop(reason));
        }
        self.restarts += 1;
        self.report(Rescue::Restarted);
        None
    }

    /// Takes a trainer's save as the latest, and gives any reason not to restart from it.
    fn accept(&mut self, exiting: &Exiting, resumed: Option<Save>) -> Result<Option<String>, String> {
        let directory = exiting.directory.display().to_string();
        let save = Save::open(&exiting.directory).map_err(|reason| format!("{directory}: {reason}"))?;
        let (step, bytes) = (Some(save.step), Some(save.bytes()));
        self.report(Rescue::Saved { step, folder: Some(directory), bytes, seconds: exiting.seconds });
        // Another node's supervisor may have removed the earlier save by now.
        let earlier = self.latest.replace(save.clone()).or(resumed);
        let gained = earlier.as_ref().is_none_or(|earlier| save.step > earlier.step);
        earlier.iter().for_each(Save::remove);
        Ok(match (exiting.terminated, gained) {
            (true, _) => Some("one of the job's nodes was told to end".into()),
            (_, false) => Some("the last attempt gained no steps".into()),
            _ => None,
        })
    }

    pub fn stop(&mut self, mut reason: String) -> End {
        match &self.latest {
            Some(save) if save.directory.parent() == self.save_root.as_deref() => {
                reason += "; the same command resumes it"
            }
            Some(save) => {
                let out = save.directory.ancestors().nth(2).unwrap_or(&save.directory);
                reason += &format!("; the same command with --out {} resumes it", out.display());
            }
            None => {}
        }
        self.report(Rescue::Stopped { reason });
        SAVED
    }
}
