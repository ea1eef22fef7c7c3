//! The life of a rescued job, from try to try. It runs on the supervisor's own thread, so a restart does not
//! depend on the watching.

use super::Options;
use super::desk::{self, Desk, Leaving, Plan};
use super::family::{Family, ShmFiles};
use crate::run::signals;
use memwarden_judge::Fact;
use memwarden_judge::event::End;
use memwarden_judge::rescue::{Rescue, SAVED_STATUS};
use memwarden_judge::size::format_span;
use memwarden_watch::recording::default_home;
use memwarden_watch::saves::{self, Save};
use memwarden_watch::{Link, Rescuer, Sender};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long a process that has saved may spend in its exit handlers.
const EXIT_PATIENCE: Duration = Duration::from_secs(60);
/// Trainers are often not our children, so their end is looked for.
const POLL: Duration = Duration::from_millis(20);
/// A SIGTERM this soon after another is the same one by another route, as `timeout` sends it.
const ECHO: Duration = Duration::from_secs(2);
const SAVED: End = End { exit_code: Some(SAVED_STATUS), signal: None };

/// What lasts for one try.
struct Try {
    shm: ShmFiles,
    /// When `--save-signal` was sent.
    signalled: Option<Instant>,
    overdue: bool,
    /// When a SIGTERM came that is being held back for a save.
    term_held: Option<Instant>,
    leaving: Option<(Instant, Leaving)>,
    held: Vec<u32>,
}

impl Try {
    fn new() -> Self {
        let shm = ShmFiles::list();
        Self { shm, signalled: None, overdue: false, term_held: None, leaving: None, held: Vec::new() }
    }
}

pub struct Tries {
    options: Options,
    /// `None` when trainers are not asked: there is no agent, or the job has a signal of its own.
    desk: Option<Desk>,
    home: Option<PathBuf>,
    family: Family,
    sender: Option<Sender>,
    /// The ladder's reasons for a save.
    wishes: (mpsc::Sender<String>, mpsc::Receiver<String>),
    unsaid: Vec<Fact>,
    restarts: u32,
    latest: Option<Save>,
    /// Somebody has asked the job to end.
    told_to_end: bool,
    current: Try,
}

impl Tries {
    pub fn new(options: &Options, out: Option<&Path>, link: Option<&Link>) -> Self {
        Self {
            options: options.clone(),
            desk: link.filter(|_| options.save_signal.is_none()).map(|link| Desk(link.folder().join("rescue"))),
            home: out.and_then(|out| std::path::absolute(out.join("saves")).ok()),
            family: Family::before_job(),
            sender: None,
            wishes: mpsc::channel(),
            unsaid: Vec::new(),
            restarts: 0,
            latest: None,
            told_to_end: false,
            current: Try::new(),
        }
    }

    /// Said before the job starts, when nothing is known of it yet.
    pub fn announce(&self) {
        if self.desk.is_some() {
            let scope = "a job that uses the Trainer, Lightning or Guard(save=…) can be saved and restarted";
            crate::complain("rescue", &format!("{scope}; any other gets relief only"));
        }
    }

    /// Readies a try's command.
    pub fn prepare(&mut self, command: &mut Command) -> std::io::Result<()> {
        self.current = Try::new();
        self.wishes.1.try_iter().for_each(drop);
        command.env("MEMWARDEN_RESTARTS", self.restarts.to_string()).env_remove(desk::VARIABLE);
        let Some(desk) = &self.desk else {
            self.tell(match self.options.save_signal {
                Some((name, _)) => {
                    Rescue::Ready { by: name.to_owned(), counts_steps: false, memory_bytes: 0, disk_bytes: 0 }
                }
                None => Rescue::Unready { reason: Some("it has no agent, and --save-signal is not set".into()) },
            });
            return Ok(());
        };
        let (earlier, broken) =
            self.home.as_deref().filter(|_| self.restarts == 0).map(saves::list).unwrap_or_default();
        let planned = desk.reset(&Plan {
            supervisor: std::process::id(),
            home: self.home.as_deref(),
            last_resort: &std::path::absolute(default_home().with_file_name("memwarden-rescue/saves"))?,
            resume: self.latest.as_ref().map(|save| save.folder.as_path()),
            earlier: earlier.iter().map(|save| save.folder.as_path()).collect(),
        });
        match planned {
            Ok(()) => _ = command.env(desk::VARIABLE, &desk.0),
            // Without its plan, a restarted job would silently begin again.
            Err(error) if self.restarts > 0 => return Err(error),
            Err(error) => self.tell(Rescue::Unready { reason: Some(format!("its plan can't be written ({error})")) }),
        }
        broken.into_iter().for_each(|note| self.note(note));
        Ok(())
    }

    pub fn connect(&mut self, sender: &Sender) {
        let wishes = self.wishes.0.clone();
        self.unsaid.drain(..).for_each(|fact| sender.tell(fact));
        sender.rescue(Rescuer::new(1.0, move |reason| {
            let _ = wishes.send(reason);
            signals::send(std::process::id(), libc::SIGCHLD);
        }));
        self.sender = Some(sender.clone());
    }

    fn say(&mut self, fact: Fact) {
        match &self.sender {
            Some(sender) => sender.tell(fact),
            None => self.unsaid.push(fact),
        }
    }

    fn tell(&mut self, rescue: Rescue) {
        self.say(Fact::Rescue(rescue));
    }

    fn note(&mut self, note: String) {
        self.say(Fact::Note(note));
    }

    fn savers(&self) -> Vec<u32> {
        self.desk.as_ref().map(Desk::savers).unwrap_or_default()
    }

    /// How long the supervisor may sleep.
    pub fn patience(&self) -> Option<Duration> {
        let Try { signalled, overdue, term_held, leaving, .. } = &self.current;
        (leaving.is_some() || term_held.is_some() || signalled.is_some() && !overdue).then_some(POLL)
    }

    /// Says whether the signal is dealt with, and must not be passed on. `reached_job` may take a moment.
    pub fn intercept(&mut self, signal: i32, reached_job: impl FnOnce() -> bool) -> bool {
        self.told_to_end |= [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT].contains(&signal);
        if signal != libc::SIGTERM {
            return false;
        }
        if self.current.leaving.is_some() || self.current.term_held.is_some_and(|at| at.elapsed() < ECHO) {
            return true;
        }
        if self.current.term_held.take().is_some() {
            self.desk.iter().for_each(|desk| desk.clear("terminate"));
            return false;
        }
        let reason = "memwarden got SIGTERM".to_owned();
        match (&self.desk, self.options.save_signal) {
            // A script that handles SIGTERM has its own plan for it.
            (Some(desk), _) if !desk.savers().is_empty() && desk.read("handles-sigterm").is_none() => {
                desk.put("terminate");
                self.tell(Rescue::Asked { reason });
            }
            (_, Some((_, number))) if !self.family.handlers_of(number).is_empty() => {
                if number == signal && reached_job() {
                    self.current.signalled.get_or_insert_with(Instant::now);
                } else if self.current.signalled.is_none() {
                    self.ask(reason);
                }
            }
            _ => return false,
        }
        self.current.term_held = Some(Instant::now());
        true
    }

    fn ask(&mut self, reason: String) {
        self.tell(Rescue::Asked { reason });
        let Some((name, number)) = self.options.save_signal else {
            return self.desk.iter().for_each(|desk| desk.put("save"));
        };
        let handlers = self.family.handlers_of(number);
        if handlers.is_empty() {
            return self
                .tell(Rescue::Failed { reason: format!("no process of the job handles {name}, so it was not sent") });
        }
        handlers.into_iter().for_each(|pid| signals::send(pid, number));
        self.current.signalled = Some(Instant::now());
    }

    /// Does what is due, and gives the try's end once it is over. `ended` is the command's own, if it has come.
    pub fn attend(&mut self, job: u32, ended: Option<End>) -> Option<End> {
        let wish = self.wishes.1.try_iter().last();
        if let Some(reason) = wish.filter(|_| self.patience().is_none() && ended.is_none()) {
            self.ask(reason);
        }
        if let Some(desk) = self.desk.as_ref().filter(|_| self.current.leaving.is_none())
            && let Some(leaving) = desk.leaving()
        {
            self.current.held = self.family.hold_ancestors(&desk.savers());
            desk.put("go");
            self.current.leaving = Some((Instant::now(), leaving));
        }
        if let Some((since, _)) = &self.current.leaving {
            return (self.savers().is_empty() || since.elapsed() > EXIT_PATIENCE).then_some(SAVED);
        }
        let deadline = self.options.save_deadline;
        let too_late = || format!("it was not done within {} (--save-deadline)", format_span(deadline.as_secs_f64()));
        if self.current.signalled.is_some_and(|at| at.elapsed() > deadline) && !self.current.overdue {
            self.current.overdue = true;
            self.tell(Rescue::Failed { reason: too_late() });
        }
        if let Some(since) = self.current.term_held {
            let savers = self.savers();
            let hopeful = !savers.is_empty() || self.desk.is_none() && ended.is_none();
            if hopeful && since.elapsed() <= deadline {
                return None;
            }
            self.current.term_held = None;
            self.desk.iter().for_each(|desk| desk.clear("terminate"));
            if !savers.is_empty() {
                self.tell(Rescue::Failed { reason: too_late() });
            }
            let targets = if ended.is_none() { vec![job] } else { savers };
            targets.into_iter().for_each(|pid| signals::send(pid, libc::SIGTERM));
        }
        ended
    }

    /// Closes a try. `None` calls for another; otherwise this is the job's end.
    pub fn conclude(&mut self, end: End, ends_now: impl FnOnce() -> bool) -> Option<End> {
        let resumed = self.desk.as_ref().and_then(|desk| Save::open(&desk.read("resumed")?).ok());
        let mut obstacle = match (self.current.leaving.take(), self.current.signalled) {
            (Some((_, leaving)), _) => match self.accept(&leaving, resumed) {
                Ok(obstacle) => obstacle,
                Err(reason) => {
                    self.family.end(&self.current.held);
                    self.tell(Rescue::Failed { reason });
                    return Some(End { exit_code: Some(1), signal: None });
                }
            },
            (None, Some(at)) if end == SAVED => {
                let seconds = at.elapsed().as_secs_f64();
                self.tell(Rescue::Saved { step: None, folder: None, bytes: None, seconds });
                None
            }
            (None, signalled) => {
                if signalled.is_some() && end.exit_code == Some(0) {
                    self.note("the job exited with 0 after it was asked to save, so it is taken as finished; to be restarted it must exit with 75".into());
                }
                match resumed.or(self.latest.take()) {
                    Some(save) if end.exit_code == Some(0) => save.remove(),
                    Some(save) => {
                        self.note(format!("the save of step {} is kept in {}", save.step, save.folder.display()))
                    }
                    None => {}
                }
                return Some(end);
            }
        };
        if !self.family.end(&self.current.held) {
            obstacle = Some("a process of the last try could not be ended".into());
        }
        if let Some(note) = self.current.shm.left_behind() {
            self.note(note);
        }
        if self.told_to_end || ends_now() {
            obstacle = Some("the job was told to end".into());
        } else if self.restarts >= self.options.max_restarts {
            obstacle = Some(format!("--max-restarts is {}", self.options.max_restarts));
        }
        if let Some(reason) = obstacle {
            return Some(self.stop(reason));
        }
        self.restarts += 1;
        self.tell(Rescue::Restarted);
        None
    }

    /// Takes a trainer's save as the latest, and gives any reason not to restart from it.
    fn accept(&mut self, leaving: &Leaving, resumed: Option<Save>) -> Result<Option<String>, String> {
        let folder = leaving.folder.display().to_string();
        let save = Save::open(&leaving.folder).map_err(|reason| format!("{folder}: {reason}"))?;
        let (step, bytes) = (Some(save.step), Some(save.bytes()));
        self.tell(Rescue::Saved { step, folder: Some(folder), bytes, seconds: leaving.seconds });
        // Another node's supervisor may have removed the earlier save by now.
        let earlier = self.latest.replace(save.clone()).or(resumed);
        let gained = earlier.as_ref().is_none_or(|earlier| save.step > earlier.step);
        earlier.iter().for_each(Save::remove);
        Ok(match (leaving.terminated, gained) {
            (true, _) => Some("one of the job's nodes was told to end".into()),
            (_, false) => Some("the last try gained no steps".into()),
            _ => None,
        })
    }

    pub fn stop(&mut self, mut reason: String) -> End {
        match &self.latest {
            Some(save) if save.folder.parent() == self.home.as_deref() => reason += "; the same command resumes it",
            Some(save) => {
                let out = save.folder.ancestors().nth(2).unwrap_or(&save.folder);
                reason += &format!("; the same command with --out {} resumes it", out.display());
            }
            None => {}
        }
        self.tell(Rescue::Stopped { reason });
        SAVED
    }
}
