//! What is recorded. These types are the recording's format: add fields with defaults, and never rename one.

use crate::common::pool::PoolId;
use crate::common::serde_util::is_default;
use crate::record::answer::Answer;
use crate::record::devices::{DeviceError, DeviceSpill, DeviceUse};
use crate::record::evidence::{Census, Crash, LargeBatch, Loader, ProcessInfo, Snapshot, Survey, Trace};
use crate::record::finding::{Alert, Cause, Withdrawal};
use crate::record::peaks::Peak;
use crate::record::rescue::Rescue;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;
pub const DEFAULT_THRESHOLD: f64 = 0.9;

/// A fact, `t` seconds after the job's start.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "(f64, Fact)")]
pub struct Event {
    pub t: f64,
    pub fact: Fact,
}

impl From<(f64, Fact)> for Event {
    fn from((t, fact): (f64, Fact)) -> Self {
        Self { t, fact }
    }
}

impl Serialize for Event {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.t, &self.fact).serialize(serializer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    Start(Start),
    Limit(Limit),
    Sample(Sample),
    /// Modules are still being imported, so growth until now is no trend.
    StartingUp {
        /// A trainer is loaded, and will report steps.
        expects_steps: bool,
    },
    Progress(Progress),
    Evaluation(Evaluation),
    Raised(Raised),
    /// The job was already running, so times count from when watching began.
    Attached {},
    /// `attach` left a job that was still running. The end that follows is the recording's, not the job's.
    Detached {},
    Process(ProcessInfo),
    Loader(Loader),
    LargeBatch(LargeBatch),
    /// The job draws a progress bar, so its output may end in the middle of a line.
    ProgressBar {},
    Snapshot(Snapshot),
    Survey(Survey),
    Requested(Requested),
    /// A process has put its own work aside to take a census.
    Paused {
        pid: u32,
    },
    Census(Census),
    Trace(Trace),
    Crash(Crash),
    DeviceUse(DeviceUse),
    DeviceError(Box<DeviceError>),
    DeviceSpill(Box<DeviceSpill>),
    Peaks(Vec<Peak>),
    OomKill(OomKill),
    Alert(Alert),
    Withdrawal(Withdrawal),
    /// The diagnosis as it then stood, replacing any earlier one.
    Causes(Vec<Cause>),
    /// Something that memwarden could not see or do.
    Note(String),
    Rescue(Rescue),
    Spill(SpillEvent),
    /// The run was a rehearsal on a stand-in GPU, with this answer.
    Fit(Box<Answer>),
    End(End),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub format: u32,
    pub version: String,
    pub node: String,
    pub unix_time: f64,
    /// With secrets masked.
    pub command: Vec<String>,
    pub threshold: Option<f64>,
    /// Growth is looked for at once, without waiting for a forecast.
    #[serde(skip_serializing_if = "is_default")]
    pub diagnose: bool,
    /// Near a limit, the job is relieved or saved.
    #[serde(skip_serializing_if = "is_default")]
    pub rescue: bool,
}

/// These processes were handed a request, and so are expected to answer. The others have no agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requested {
    pub kind: RequestKind,
    pub pool: PoolId,
    pub pids: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Census,
    Relief,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpillEvent {
    Ready {
        directory: String,
    },
    /// `--spill` was asked for, but could not be set up, either at all or for the command itself.
    Unavailable {
        reason: String,
    },
    Began {
        bytes: u64,
    },
    Grew {
        bytes: u64,
        cost: Option<StepCost>,
    },
    /// The most that any device has had from the host, and the first device that did.
    Device {
        pool: PoolId,
        bytes: u64,
        cost: Option<StepCost>,
    },
}

/// Seconds a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepCost {
    pub before_s: f64,
    pub since_s: f64,
}

/// A pool's limit from now on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limit {
    pub pool: PoolId,
    pub bytes: u64,
    pub source: String,
    pub swap_bytes: u64,
    /// A kill here takes every process, the supervisor too.
    pub kills_as_group: bool,
    /// Under `--spill`: the use from which new memory goes to the next pool, and how much of it can.
    #[serde(skip_serializing_if = "is_default")]
    pub spills_from: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub spill_room: u64,
}

impl Limit {
    /// Where memory really runs out, unless it spills.
    pub fn ceiling(&self) -> u64 {
        self.bytes.saturating_add(self.swap_bytes)
    }
}

/// A pool's use since its last sample. `floor` and `peak` count what can't be reclaimed, in RAM, in swap or
/// spilled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub pool: PoolId,
    pub floor: u64,
    pub peak: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub shared: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cache: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub swap: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub spilled: u64,
    /// Bytes a second that were evicted and read again. Measured only near the limit.
    #[serde(skip_serializing_if = "is_default")]
    pub refault_rate: u64,
    /// The share of the time in which every task waited for memory. Measured only near the limit.
    #[serde(skip_serializing_if = "is_default")]
    pub stalled: f64,
    /// A device has not been seen to grow since start-up, so its being full raises no alert.
    #[serde(skip_serializing_if = "is_default")]
    pub settled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Progress {
    pub step: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub total: Option<u64>,
    /// These are a DataLoader's batches, in a job that has no optimizer.
    #[serde(skip_serializing_if = "is_default")]
    pub batches: bool,
}

/// A process is going through a DataLoader of known length, with no optimizer's step: an evaluation, or inference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Evaluation {
    pub elapsed_s: f64,
    pub left_s: f64,
}

/// A Python process ended on an error that is not about memory. The error's text is not kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Raised {
    pub pid: u32,
    /// The error says that another rank timed out or went away.
    pub lost_peer: bool,
}

impl Raised {
    pub fn of(pid: u32, text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let collective = says(&["gloo", "nccl", "collective", "distbackend", "distnetwork", "diststore", "rendezvous"]);
        let gone = says(&["timed out", "timeout", "by peer", "remote process", "broken pipe", "connection", "aborted"]);
        Self { pid, lost_peer: collective && gone }
    }
}

/// The kernel's OOM killer ended a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OomKill {
    /// The victim was one of the job's processes.
    pub of_job: bool,
    pub pid: Option<u32>,
}

/// How the job ended. The status is null for a job that is not our child.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// No status can be seen, but training is known not to have reached its end: it raised, or its process vanished.
    #[serde(skip_serializing_if = "is_default")]
    pub aborted: bool,
}

impl End {
    pub const fn exited(code: i32) -> Self {
        Self { exit_code: Some(code), signal: None, aborted: false }
    }

    /// The status as a shell gives it, which is 128 + N for signal N.
    pub fn status(&self) -> Option<i32> {
        self.signal.map(|signal| signal.saturating_add(128)).or(self.exit_code)
    }
}
