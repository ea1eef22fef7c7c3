//! Accelerators as pools: what is recorded about them, and how it is worked out from drivers and allocators.

mod pool;
mod refusal;
mod shares;
mod summary;

pub use pool::{DevicePool, Level, Whole};
pub use refusal::Refusal;
pub use shares::{Shares, Tenant};
pub use summary::{AllocatorSummary, DeviceSummary};

use crate::event::is_default;
use crate::evidence::Site;
use serde::{Deserialize, Serialize};

/// Devices are named `cuda:0`, `xpu:1` and so on.
pub fn is_device(pool: &str) -> bool {
    pool.contains(':')
}

/// One process's allocator on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocator {
    pub pid: u32,
    /// Live tensors, and their peak since the job last reset it.
    pub allocated: u64,
    pub peak: u64,
    /// Live tensors and the cache.
    pub reserved: u64,
    /// Times that the cache was emptied to make room, and times that this was not enough.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub refusals: u64,
    /// A per-process fraction, in bytes.
    #[serde(skip_serializing_if = "is_default")]
    pub allowed: Option<u64>,
    /// The process has a context here, but does its work elsewhere.
    #[serde(skip_serializing_if = "is_default")]
    pub stray: bool,
}

/// Who holds a device's memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceUse {
    pub pool: String,
    pub allocators: Vec<Allocator>,
    /// Null without a driver's figures.
    pub shares: Option<Shares>,
    /// Taken as an allocation failed, and so not between steps.
    #[serde(skip_serializing_if = "is_default")]
    pub at_error: bool,
}

/// What a process's live tensors on a device are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roles {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer_state: u64,
    /// Gradients were on while every trainable module was in evaluation mode.
    #[serde(skip_serializing_if = "is_default")]
    pub evaluating_with_gradients: bool,
}

impl Roles {
    pub fn total(&self) -> u64 {
        self.parameters.saturating_add(self.gradients).saturating_add(self.optimizer_state)
    }
}

/// A device refused an allocation. It is recorded again, under the same `pid` and `number`, as more is learnt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceError {
    pub pool: String,
    pub pid: u32,
    /// Counts the process's errors from 1; when they come thick, not all are recorded.
    pub number: u64,
    /// Optimizer steps that the process had finished.
    pub step: u64,
    pub request_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub allowed_bytes: Option<u64>,
    pub allocated_bytes: u64,
    pub cached_bytes: u64,
    pub roles: Option<Roles>,
    pub site: Option<Site>,
    /// The process ended on it.
    pub fatal: bool,
    /// A known batch-size finder provoked it.
    pub probing: bool,
    /// It came from within an optimizer, or from building or moving a module.
    pub in_optimizer: bool,
    pub in_model_setup: bool,
    /// The variable through which to turn expandable segments on; null if they are on already, or don't exist.
    pub allocator_variable: Option<String>,
}
