//! What the judge asks the watcher to do.

use crate::common::pool::PoolId;
use crate::diagnosis::Diagnosis;
use crate::record::event::Fact;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Record(Fact),
    /// Record a snapshot of the job's processes now.
    Snapshot,
    /// Record a survey. `copied_pages` adds what forks have copied, which stalls them briefly.
    Survey {
        copied_pages: bool,
    },
    /// Ask for a census from each of these processes that has an agent, and record which were asked.
    Census {
        pool: PoolId,
        pids: Vec<u32>,
        stages: u8,
        max_bytes: u64,
    },
    /// Take back census requests that have not been started on.
    CancelCensus {
        pool: PoolId,
    },
    /// Have a process look at its requests, if that can be done safely.
    Wake {
        pid: u32,
    },
    Trace {
        pid: u32,
        plan: TracePlan,
    },
    /// Trace whichever process has just gained most, if it gained at least this much.
    TraceJump {
        min_gain: u64,
        plan: TracePlan,
    },
    /// Ask the processes that hold at least this much host memory to free what they can, and record which those were.
    Relieve {
        pool: PoolId,
        min_host_bytes: u64,
    },
    /// Ask for a checkpoint and a restart.
    Save {
        reason: String,
    },
    /// Find each diagnosis's source line, and record them all as the job's causes.
    Explain(Vec<Diagnosis>),
}

/// How to capture a process's stack while it allocates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TracePlan {
    pub poll: Duration,
    /// The least rise that is worth reading a stack.
    pub min_rise: u64,
    /// The trace ends after this long with no rise.
    pub idle_timeout: Duration,
    /// The trace ends after this long in any case.
    pub timeout: Duration,
    /// The trace is recorded after each gain of this size, because the job and the watcher may be killed at any moment.
    pub record_every: Option<u64>,
    /// After this many bytes of rises that were too small to capture, the trace switches to its fastest polling.
    pub finest_after: u64,
    /// The trace is still useful if it has to wait for another one to finish.
    pub can_wait: bool,
}

impl TracePlan {
    /// A steady leak's allocations may each be small and take well under a millisecond.
    pub const FINEST_POLL: Duration = Duration::from_micros(150);
    pub const FINEST_RISE: u64 = 64 << 10;
}
