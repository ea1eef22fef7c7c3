//! Turning agents' messages into facts, and getting requests to them.

use super::devices::News;
use super::job::Job;
use super::link::{Link, Message, Says};
use super::source;
use crate::Ledger;
use memwarden_judge::Fact;
use memwarden_judge::devices::is_device;
use memwarden_judge::diagnosis::crash_kind;
use memwarden_judge::event::{Progress, Raised};
use memwarden_judge::evidence::Crash;
use memwarden_judge::forecast::sample_interval_s;
use memwarden_judge::peaks::Peak;
use memwarden_judge::text::shortened;
use memwarden_sensors::Process;
use std::collections::{BTreeMap, BTreeSet};

/// Ranks start together. A child that starts much later than its first sibling is part of the job's work.
const SIBLINGS_START_WITHIN_S: f64 = 5.0;

pub struct Agents {
    pub link: Link,
    /// The user's own source files, as censuses have listed them.
    pub files: BTreeSet<String>,
    pub ever_heard: bool,
    /// Left for the device pools, with who said it.
    pub device_news: Vec<(u32, News)>,
    /// Left for the host pool, which knows how much of each is the job's.
    pub peaks: Vec<Peak>,
    /// The process whose steps are the job's.
    leader: Option<(u32, Progress)>,
    unpublished: Option<Progress>,
    published_at: f64,
    /// For each parent, when a child of it was first heard importing.
    first_imports: BTreeMap<u32, f64>,
    starting: BTreeSet<u32>,
}

impl Agents {
    pub fn new(link: Link) -> Self {
        link.tidy();
        let (files, device_news, first_imports, starting) = Default::default();
        let published_at = f64::NEG_INFINITY;
        Self {
            link,
            files,
            ever_heard: false,
            device_news,
            peaks: Vec::new(),
            leader: None,
            unpublished: None,
            published_at,
            first_imports,
            starting,
        }
    }

    pub fn listen(&mut self, t: f64, ledger: &mut Ledger, job: &mut Job) {
        for message in self.link.receive() {
            self.hear(t, message, ledger, job);
        }
    }

    pub fn finish(&mut self, t: f64, ledger: &mut Ledger, job: &mut Job) {
        for message in self.link.receive().into_iter().chain(self.link.notes()) {
            self.hear(t, message, ledger, job);
        }
        self.publish_progress(t, ledger);
    }

    fn hear(&mut self, t: f64, message: Message, ledger: &mut Ledger, job: &mut Job) {
        let pid = message.pid;
        job.heard(t, &message, ledger);
        if !std::mem::replace(&mut self.ever_heard, true) {
            ledger.publish(t, Fact::StartingUp { expects_steps: false });
        }
        match message.says {
            Says::Hello {} => {}
            Says::Importing { expects_steps } => {
                if self.leader.is_none() && self.is_starting(t, pid) {
                    ledger.publish(t, Fact::StartingUp { expects_steps });
                }
            }
            Says::Progress(progress) => self.progress(t, pid, progress, ledger),
            Says::Census { mut census, files } => {
                self.files.extend(files);
                census.pid = pid;
                match is_device(&census.pool) {
                    true => self.device_news.push((pid, News::Census(census))),
                    false => ledger.publish(t, Fact::Census(census)),
                }
            }
            Says::Devices(report) => self.device_news.push((pid, News::Report(report))),
            Says::DeviceError(failure) => self.device_news.push((pid, News::Failure(failure))),
            Says::Peaks(peaks) => self.peaks.extend(peaks),
            Says::Error { text, frames } => {
                if let Some(kind) = crash_kind(&text, frames.iter().map(|frame| frame.0.as_str())) {
                    let site =
                        source::site(frames.iter().map(|(file, line, name)| (file.as_str(), *line, name.as_str())));
                    job.introduce(t, pid, ledger);
                    ledger.publish(t, Fact::Crash(Crash { pid, kind, site }));
                } else if !text.starts_with("KeyboardInterrupt") {
                    job.introduce(t, pid, ledger);
                    ledger.publish(t, Fact::Raised(Raised::of(pid, &text)));
                }
            }
            Says::Rescue(rescue) => ledger.publish(t, Fact::Rescue(rescue)),
            Says::Note(note) => ledger.note(t, note),
            Says::Fault(error) => {
                let error = shortened(&error, 80);
                ledger.note(
                    t,
                    format!("the agent met an error of its own ({error}) and switched itself off in one process"),
                );
            }
        }
    }

    /// The job has been restarted, and starts up again.
    pub fn forget_processes(&mut self) {
        (self.leader, self.unpublished, self.first_imports, self.starting) = Default::default();
    }

    fn is_starting(&mut self, t: f64, pid: u32) -> bool {
        let Some(stat) = Process(pid).stat().filter(|_| self.starting.len() < 4096) else { return false };
        if t - *self.first_imports.entry(stat.parent).or_insert(t) < SIBLINGS_START_WITHIN_S {
            self.starting.insert(pid);
        }
        self.starting.contains(&pid)
    }

    fn progress(&mut self, t: f64, pid: u32, progress: Progress, ledger: &mut Ledger) {
        let first_step = self.leader.is_none_or(|(_, last)| last.batches && !progress.batches);
        let leads = |(leader, last): (u32, Progress)| {
            leader == pid || (progress.batches == last.batches && Process(leader).stat().is_none_or(|it| it.ended))
        };
        if first_step || self.leader.is_some_and(leads) {
            (self.leader, self.unpublished) = (Some((pid, progress)), Some(progress));
            if first_step || t - self.published_at >= sample_interval_s(t) {
                self.publish_progress(t, ledger);
            }
        }
    }

    pub fn publish_progress(&mut self, t: f64, ledger: &mut Ledger) {
        if let Some(progress) = self.unpublished.take() {
            self.published_at = t;
            ledger.publish(t, Fact::Progress(progress));
        }
    }
}

/// Sends SIGURG to a process's main thread, but only at a moment when that can't cut a system call short.
pub fn wake(pid: u32) -> bool {
    let process = Process(pid);
    let harmless = process.catches(libc::SIGURG)
        && process.system_call().is_some_and(|call| match call[..] {
            [] => true,
            // Python's sleep and its locks try again by themselves, as does every user of a futex.
            [libc::SYS_clock_nanosleep, _, flags, ..] => flags == i64::from(libc::TIMER_ABSTIME),
            [libc::SYS_pselect6, descriptors, ..] => descriptors == 0,
            [libc::SYS_futex, ..] => true,
            _ => false,
        });
    // SAFETY: the call takes three integers.
    harmless && unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, libc::SIGURG) } == 0
}
