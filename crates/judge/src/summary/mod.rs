//! The one account of a job that every view draws on. Serialised, it is `report --json`.

pub mod progress;
pub mod shortage;
pub mod spill;
pub mod spill_hint;
pub mod timeline;

use crate::common::pool::PoolId;
use crate::record::answer::Answer;
use crate::record::devices::DeviceSummary;
use crate::record::event::{End, Event, FORMAT, Fact, Limit, Progress, Sample, SpillEvent};
use crate::record::evidence::ProcessInfo;
use crate::record::finding::{Alert, Cause};
use crate::record::outcome::{Outcome, is_aftermath};
use crate::record::peaks::{Peak, keep_highest};
use crate::record::rescue::{Entry, Rescue, SAVED_STATUS};
use crate::summary::progress::Pace;
use crate::summary::shortage::Shortage;
use crate::summary::spill::SpillSummary;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A recording that stops this full may have been ended by an OOM kill: the last sample can be well behind.
const NEAR_LIMIT: f64 = 0.75;
/// SIGABRT, SIGBUS and SIGSEGV, as a shell gives them.
const CRASH_STATUSES: [i32; 3] = [134, 135, 139];
pub const CRASHED_IN_CENSUS: &str =
    "the job crashed during a census, so memwarden may be at fault: run it with --no-agent, and please report this";

#[derive(Clone, Debug, Default, Serialize)]
pub struct Pool {
    pub name: PoolId,
    pub limit_bytes: u64,
    pub limit_source: String,
    pub swap_bytes: u64,
    pub peak_bytes: u64,
    #[serde(skip)]
    pub kills_as_group: bool,
    #[serde(skip)]
    pub latest: Option<Sample>,
}

impl Pool {
    /// The highest use in the latest sample.
    pub fn used_bytes(&self) -> Option<u64> {
        self.latest.as_ref().map(|sample| sample.peak)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub format: u32,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub duration_s: f64,
    pub restarts: u32,
    pub command: Vec<String>,
    pub node: String,
    pub steps: Option<u64>,
    pub total_steps: Option<u64>,
    pub pools: Vec<Pool>,
    pub alerts: Vec<Alert>,
    pub causes: Vec<Cause>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<Peak>,
    #[serde(flatten)]
    pub devices: DeviceSummary,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rescue: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fit: Option<Answer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spill: Option<SpillSummary>,
    /// `--spill` was given, whether or not it could be set up.
    #[serde(skip)]
    pub asked_to_spill: bool,
    /// The causes that rescue acted on. They stand until better ones are found, though the growth has ended.
    #[serde(skip)]
    pub rescued_causes: Vec<Cause>,
    #[serde(skip)]
    pub unix_time: f64,
    #[serde(skip)]
    pub end: Option<End>,
    /// Watching began after the job did.
    #[serde(skip)]
    pub attached: bool,
    /// Watching stopped, and the job went on.
    #[serde(skip)]
    pub detached: bool,
    #[serde(skip)]
    pub pace: Pace,
    #[serde(skip)]
    pub processes: BTreeMap<u32, ProcessInfo>,
    /// When the kernel last killed one of the job's processes, and which, if that is known.
    #[serde(skip)]
    pub last_kill: Option<(f64, Option<u32>)>,
    /// Processes that have begun a census, and not finished it.
    #[serde(skip)]
    pub in_census: BTreeSet<u32>,
    /// The memory error that a process ended on. After the job's end, it is kept only if the job did not recover.
    #[serde(skip)]
    pub shortage: Option<Shortage>,
}

fn any_known(causes: &[Cause]) -> bool {
    causes.iter().any(|cause| cause.kind.is_known())
}

impl Summary {
    pub fn new() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    pub fn pool(&self, name: &PoolId) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == *name)
    }

    /// What the job counts its progress in.
    pub fn step_word(&self) -> &'static str {
        if self.pace.latest().is_some_and(|progress| progress.batches) { "batch" } else { "step" }
    }

    /// The pool that was nearly full when a recording with no end stopped.
    pub fn stopped_near_limit(&self) -> Option<&Pool> {
        let near = |pool: &&Pool| {
            pool.latest.as_ref().map_or(0, |it| it.peak.saturating_sub(it.spilled)) as f64
                >= NEAR_LIMIT * pool.limit_bytes as f64
        };
        // A job that spills can stay this full indefinitely.
        let has_room = self.spill.as_ref().is_some_and(|spill| spill.bytes < spill.room_bytes / 2);
        self.pool(&PoolId::Host)
            .filter(near)
            .filter(|_| self.outcome == Outcome::Unknown && self.end.is_none() && !has_room)
    }

    pub fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    pub fn observe(&mut self, event: &Event) {
        let t = event.t;
        if self.end.is_none() {
            self.duration_s = self.duration_s.max(t);
        }
        self.shortage = Shortage::after(self.shortage.take(), event);
        match &event.fact {
            Fact::Start(start) => {
                (self.command, self.node) = (start.command.clone(), start.node.clone());
                self.unix_time = start.unix_time;
            }
            Fact::Limit(limit) => self.set_limit(limit),
            Fact::Sample(sample) => {
                if let Some(pool) = self.pools.iter_mut().find(|pool| pool.name == sample.pool) {
                    pool.peak_bytes = pool.peak_bytes.max(sample.peak);
                    pool.latest = Some(sample.clone());
                }
            }
            Fact::Progress(progress) => self.set_progress(t, *progress),
            Fact::Process(info) => drop(self.processes.insert(info.pid, info.clone())),
            Fact::OomKill(kill) if kill.of_job => self.last_kill = Some((t, kill.pid)),
            Fact::OomKill(_) => self.note("the kernel killed a process that is not this job's, for lack of memory"),
            Fact::DeviceUse(usage) => self.devices.observe_use(usage),
            Fact::DeviceError(error) => self.devices.observe_error(error),
            Fact::Peaks(peaks) => keep_highest(&mut self.phases, peaks),
            Fact::Alert(alert) => self.alerts.push(alert.clone()),
            Fact::Withdrawal(withdrawal) => {
                let same = |alert: &&mut Alert| alert.kind == withdrawal.kind && alert.pool == withdrawal.pool;
                self.alerts.iter_mut().filter(same).for_each(|alert| _ = alert.withdrawn_at_s.get_or_insert(t));
            }
            Fact::Rescue(rescue) => self.add_rescue(t, rescue),
            Fact::Causes(causes) if !self.rescued_causes.is_empty() && !any_known(causes) => {
                self.causes.clone_from(&self.rescued_causes);
            }
            Fact::Causes(causes) => self.causes.clone_from(causes),
            Fact::Paused { pid } => _ = self.in_census.insert(*pid),
            Fact::Census(census) => _ = self.in_census.remove(&census.pid),
            Fact::Attached {} => self.attached = true,
            Fact::Detached {} => self.detached = true,
            Fact::Note(note) => self.note(note),
            Fact::Fit(answer) => self.fit = Some(*answer.clone()),
            Fact::Spill(SpillEvent::Unavailable { reason }) => self.note(reason),
            Fact::End(end) => self.finish(t, *end),
            _ => {}
        }
        self.asked_to_spill |= matches!(event.fact, Fact::Spill(_));
        if matches!(event.fact, Fact::Spill(SpillEvent::Ready { .. })) {
            self.spill.get_or_insert_default();
        }
        self.spill.iter_mut().for_each(|spill| spill.observe(event, &self.pace));
    }

    /// Whether any of the job's memory has gone to disk.
    pub fn has_spilled(&self) -> bool {
        self.spill.as_ref().is_some_and(|spill| spill.peak_bytes > 0)
    }

    /// Whether any of a pool's memory has gone to the next one.
    pub fn has_spilled_from(&self, pool: &PoolId) -> bool {
        let from_device = self.spill.as_ref().is_some_and(|spill| spill.device_peak_bytes.contains_key(pool));
        from_device || (*pool == PoolId::Host && self.has_spilled())
    }

    fn add_rescue(&mut self, at_s: f64, what: &Rescue) {
        self.restarts += u32::from(*what == Rescue::Restarted);
        let acted = matches!(what, Rescue::Relieved { .. } | Rescue::Asked { .. } | Rescue::Saved { .. });
        if acted && any_known(&self.causes) {
            self.rescued_causes.clone_from(&self.causes);
        }
        self.rescue.push(Entry { at_s, what: what.clone() });
    }

    fn set_limit(&mut self, limit: &Limit) {
        self.pools.retain(|pool| pool.name != limit.pool || pool.limit_source == limit.source);
        if self.pool(&limit.pool).is_none() {
            self.pools.push(Pool { name: limit.pool.clone(), limit_source: limit.source.clone(), ..Pool::default() });
            self.pools.sort_by(|a, b| a.name.cmp(&b.name));
        }
        for pool in self.pools.iter_mut().filter(|pool| pool.name == limit.pool) {
            (pool.limit_bytes, pool.swap_bytes) = (limit.bytes, limit.swap_bytes);
            pool.kills_as_group = limit.kills_as_group;
        }
    }

    fn set_progress(&mut self, t: f64, progress: Progress) {
        self.pace.observe(t, progress);
        (self.steps, self.total_steps) = (Some(progress.step), progress.total);
    }

    fn finish(&mut self, t: f64, end: End) {
        let since_kill = self.last_kill.map(|(at, _)| (t - at, self.pace.steps_between(at, t)));
        (self.end, self.exit_code, self.outcome) = (Some(end), end.status(), Outcome::of(end, since_kill));
        self.shortage.take_if(|it| !is_aftermath(t - it.at_s, self.pace.steps_between(it.at_s, t)));
        if self.detached {
            self.outcome = Outcome::Unknown;
        }
        let stopped = self.rescue.iter().any(|entry| matches!(entry.what, Rescue::Stopped { .. }));
        // A Ray worker exits after its save, unseen, and Ray restarts it.
        let left_saved = end.aborted && self.rescue.last().is_some_and(|it| matches!(it.what, Rescue::Saved { .. }));
        if left_saved || (stopped && end.exit_code == Some(SAVED_STATUS)) {
            self.outcome = Outcome::Rescued;
        }
        if !self.in_census.is_empty() && end.status().is_some_and(|status| CRASH_STATUSES.contains(&status)) {
            self.note(CRASHED_IN_CENSUS);
        }
        if since_kill.is_some() && self.outcome != Outcome::OomKilled {
            self.note("the kernel killed one of the job's processes for lack of memory, and the job went on");
        }
    }
}
