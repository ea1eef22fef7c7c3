//! What every pool does. Forecasts, alerts, the recording and the views follow from this alone.

use super::super::spill::Spilled;
use memwarden_judge::record::devices::Allocator;
use memwarden_judge::sampling::MAX_READING_INTERVAL_S;
use memwarden_judge::{Fact, PoolId};
use memwarden_sensors::{Reading, TreeUsage};
use std::sync::Arc;

/// Each pool is read on a thread of its own, so one that hangs or panics delays no other.
pub trait Pool: Send {
    fn id(&self) -> PoolId;

    /// `None` while the pool does not exist, or the job does not use it. `facts` takes notes and evidence.
    fn read(&mut self, query: &Query, facts: &mut Vec<Fact>) -> Option<Observation>;

    /// Whether use has changed since the last reading. For a steady host near its limit, it is called many times a
    /// second.
    fn has_moved(&mut self) -> bool {
        true
    }

    /// How long to wait before another look, after one that gave nothing.
    fn retry_s(&self) -> f64 {
        MAX_READING_INTERVAL_S
    }
}

pub struct Query {
    pub t: f64,
    /// The job's processes, as last scanned.
    pub job: Arc<TreeUsage>,
    pub start_up_end: f64,
    /// A sample is closed after this reading, so read the figures that are usually skipped.
    pub closes_sample: bool,
    /// Until the next query, look for movement this often.
    pub poll_s: Option<f64>,
    /// What agents have said of this pool since its last reading.
    pub reports: Vec<AllocatorReport>,
}

#[derive(Clone, Copy, Debug)]
pub struct AllocatorReport {
    pub device_bytes: u64,
    pub allocator: Allocator,
    pub at_error: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub reading: Reading,
    /// A peak that came and went since the last reading.
    pub unseen_peak: Option<u64>,
    /// An allocation has just failed, so this reading is recorded at once.
    pub at_error: bool,
    /// Under a declared limit, `reading` is the job's alone, and the kernel's pool holds this much more.
    pub others_bytes: Option<u64>,
    /// Under `--spill`. It is no part of `reading`, which is of RAM and swap.
    pub spilled: Spilled,
    /// The rest are as in a `Limit` and a `Sample`.
    pub kills_as_group: bool,
    pub refault_rate: u64,
    pub stalled: f64,
    pub settled: bool,
}

impl Observation {
    pub fn used(&self) -> u64 {
        self.reading.used_bytes + self.reading.swap_used_bytes + self.spilled.bytes
    }
}

impl From<Reading> for Observation {
    fn from(reading: Reading) -> Self {
        Self { reading, ..Self::default() }
    }
}
