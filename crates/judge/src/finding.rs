//! What memwarden says. Findings are recorded when they are made, and reports repeat them unchanged.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertKind {
    #[default]
    Forecast,
    Threshold,
    Thrash,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Alert {
    pub kind: AlertKind,
    pub pool: String,
    pub at_s: f64,
    /// The time then thought to be left.
    pub eta_s: Option<f64>,
    pub withdrawn_at_s: Option<f64>,
    /// The recent peak.
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub step: Option<u64>,
    /// The step near which the limit is reached.
    pub limit_step: Option<u64>,
    pub total_steps: Option<u64>,
    pub growth_bytes_per_s: Option<f64>,
    pub growth_bytes_per_step: Option<f64>,
    /// The span of time that a forecast rests on.
    pub window_s: Option<f64>,
    /// Set where several nodes are merged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// Every standing alert of this kind on this pool has stopped being true.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub kind: AlertKind,
    pub pool: String,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    GrowthStopped,
    WasStartUp,
    FinishesFirst,
    LimitChanged,
    Eased,
    Restarted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseKind {
    RetainedObjects,
    RetainedGraph,
    ReferenceCycles,
    CopyOnWrite,
    TooManyProcesses,
    SharedMemory,
    AllocatorRetention,
    NativeGrowth,
    Spike,
    TooLarge,
    Neighbour,
    Fragmentation,
    StrayContext,
    #[default]
    Unknown,
}

impl CauseKind {
    /// The name in JSON, in messages and in the docs.
    pub fn name(self) -> &'static str {
        match self {
            Self::RetainedObjects => "retained_objects",
            Self::RetainedGraph => "retained_graph",
            Self::ReferenceCycles => "reference_cycles",
            Self::CopyOnWrite => "copy_on_write",
            Self::TooManyProcesses => "too_many_processes",
            Self::SharedMemory => "shared_memory",
            Self::AllocatorRetention => "allocator_retention",
            Self::NativeGrowth => "native_growth",
            Self::Spike => "spike",
            Self::TooLarge => "too_large",
            Self::Neighbour => "neighbour",
            Self::Fragmentation => "fragmentation",
            Self::StrayContext => "stray_context",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub kind: CauseKind,
    pub pool: String,
    /// The evidence, in a sentence.
    pub summary: String,
    pub fix: String,
    pub holder: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The text of that line.
    pub source: Option<String>,
    /// The library function that the line was calling.
    pub calling: Option<String>,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    /// The share of the growth that this explains, from 0 to 1.
    pub share: Option<f64>,
    /// Set where several nodes are merged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}
