//! Turning agents' messages into facts.

use super::pools::Urgency;
use super::progress::JobProgress;
use super::source;
use super::state::State;
use crate::protocol::{self, CensusReport, Message, Payload, Traceback};
use log::debug;
use memwarden_judge::common::text::shortened;
use memwarden_judge::diagnosis::crash_kind;
use memwarden_judge::record::devices::DeviceSpill;
use memwarden_judge::record::event::Raised;
use memwarden_judge::record::evidence::{Census, Crash, LargeBatch, Loader};
use memwarden_judge::record::rescue::Rescue;
use memwarden_judge::{Fact, PoolId};

/// The limit is needed because an exception's class can have a name of any length.
const MAX_CLASS_CHARS: usize = 80;

#[derive(Default)]
pub struct Agents {
    pub ever_heard: bool,
    has_progress_bar: bool,
    progress: JobProgress,
}

impl Agents {
    pub fn listen(&mut self, t: f64, state: &mut State) {
        let messages = state.link.as_mut().map(|link| link.receive()).unwrap_or_default();
        self.hear_all(t, messages, state);
    }

    pub fn finish(&mut self, t: f64, state: &mut State) {
        self.listen(t, state);
        let left = state.link.as_ref().map(|link| link.take_left_messages()).unwrap_or_default();
        self.hear_all(t, left, state);
        self.publish_progress(t, state);
    }

    /// Records the latest step, even if another was recorded just before.
    pub fn publish_progress(&mut self, t: f64, state: &mut State) {
        state.ledger.publish_all(t, self.progress.take(t).map(Fact::Progress));
    }

    /// The job has been restarted, and starts up again.
    pub fn restart(&mut self) {
        self.progress = JobProgress::default();
    }

    fn hear_all(&mut self, t: f64, messages: Vec<Result<Message, protocol::Error>>, state: &mut State) {
        for message in messages {
            match message {
                Ok(message) => self.hear(t, message, state),
                Err(error @ protocol::Error::Version(_)) => state.ledger.note(t, error.to_string()),
                Err(error) => debug!("{error}"),
            }
        }
    }

    fn hear(&mut self, t: f64, message: Message, state: &mut State) {
        let pid = message.pid;
        state.processes.heard(t, &message, &mut state.ledger);
        if !std::mem::replace(&mut self.ever_heard, true) {
            state.ledger.publish(t, Fact::StartingUp { expects_steps: false });
        }
        let fact = match message.payload {
            Payload::Hello(_) => None,
            Payload::Importing(it) => {
                self.progress.is_starting(t, pid).then_some(Fact::StartingUp { expects_steps: it.expects_steps })
            }
            Payload::Progress(progress) => self.progress.observe(t, pid, progress).map(Fact::Progress),
            Payload::Evaluation(evaluation) => Some(Fact::Evaluation(evaluation)),
            Payload::Loader(report) => {
                let site = source::site_of(&report.frames);
                state.source_files.extend(site.iter().map(|site| site.file.clone()));
                let cores = std::thread::available_parallelism().map_or(0, |it| it.get() as u32);
                Some(Fact::Loader(Loader { pid, site, cores, ..report.loader }))
            }
            Payload::LargeBatch(batch) => {
                self.publish_progress(t, state);
                Some(Fact::LargeBatch(LargeBatch { pid, ..batch }))
            }
            Payload::ProgressBar(_) => {
                (!std::mem::replace(&mut self.has_progress_bar, true)).then_some(Fact::ProgressBar {})
            }
            Payload::Pausing(_) => Some(Fact::Paused { pid }),
            Payload::Census(CensusReport { census, files, frames }) => {
                state.source_files.extend(files);
                state.introduce(t, pid);
                let (pool, statement) =
                    (state.devices.pool_of(pid, census.pool.clone()), source::site_of(&frames).map(Box::new));
                Some(Fact::Census(Census { pid, pool, statement, ..census }))
            }
            Payload::Devices(report) => {
                state.devices.report(t, pid, &report, &mut state.pools, &mut state.ledger);
                state.read_pools(t, Urgency::Reported);
                None
            }
            Payload::DeviceError(report) => {
                state.introduce(t, pid);
                Some(Fact::DeviceError(state.devices.error(pid, *report).into()))
            }
            Payload::DeviceSpill(report) => {
                state.introduce(t, pid);
                let (pool, site) =
                    (state.devices.pool_of(pid, report.spill.pool.clone()), source::site_of(&report.frames));
                Some(Fact::DeviceSpill(DeviceSpill { pool, pid, site, ..report.spill }.into()))
            }
            Payload::Peaks(mut peaks) => {
                // Callbacks measure the kernel's pool, and under a declared limit only the job's part of that counts.
                let others = state.pools.host().and_then(|host| host.others_bytes).unwrap_or(0);
                for peak in peaks.iter_mut().filter(|peak| peak.pool == PoolId::Host) {
                    peak.peak_bytes = peak.peak_bytes.saturating_sub(others);
                }
                Some(Fact::Peaks(peaks))
            }
            Payload::Error(traceback) => error_fact(pid, &traceback).inspect(|_| state.introduce(t, pid)),
            Payload::Rescue(Rescue::Relieved { pool, freed_bytes, .. }) => {
                Some(Fact::Rescue(Rescue::Relieved { pool: state.devices.pool_of(pid, pool), pid, freed_bytes }))
            }
            Payload::Rescue(rescue) => Some(Fact::Rescue(rescue)),
            Payload::Note(note) => (!state.ledger.summary().notes.contains(&note)).then_some(Fact::Note(note)),
            Payload::Fault(class) => {
                let class = shortened(&class, MAX_CLASS_CHARS);
                let note =
                    format!("the agent met an error of its own ({class}) and switched itself off in one process");
                Some(Fact::Note(note))
            }
            Payload::Log(text) => return debug!(target: "memwarden_agent", "pid {pid}: {text}"),
        };
        state.ledger.publish_all(t, fact);
    }
}

fn error_fact(pid: u32, Traceback { text, frames }: &Traceback) -> Option<Fact> {
    match crash_kind(text, frames.iter().map(|frame| frame.0.as_str())) {
        Some(kind) => Some(Fact::Crash(Crash { pid, kind, site: source::site_of(frames) })),
        None => (!text.starts_with("KeyboardInterrupt")).then(|| Fact::Raised(Raised::of(pid, text))),
    }
}
