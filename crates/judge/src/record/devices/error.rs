//! A device's OOM error. These types are part of the recording's format.

use crate::common::engines::Refusal;
use crate::common::pool::PoolId;
use crate::common::serde_util::is_default;
use crate::record::evidence::Site;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a process's live tensors on a device are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Roles {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer_state: u64,
    /// Gradients were on while every trainable module was in evaluation mode.
    #[serde(skip_serializing_if = "is_default")]
    pub evaluating_with_gradients: bool,
    /// Gradients were off, and nothing was being trained.
    #[serde(skip_serializing_if = "is_default")]
    pub is_inference: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_checkpointing: bool,
}

impl Roles {
    pub fn total(&self) -> u64 {
        self.parameters.saturating_add(self.gradients).saturating_add(self.optimizer_state)
    }
}

/// A setting that would save memory, is on, and has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ineffective {
    CheckpointingInEval,
    RecompileLimit,
}

/// A library's work that has a leaner form.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Gathering,
    Decoding,
    Attention,
}

/// A device refused an allocation. It is recorded again, under the same `pid` and `number`, as more is learnt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeviceError {
    pub pool: PoolId,
    pub pid: u32,
    /// Counts the process's errors from 1. When they come in quick succession, not all are recorded.
    pub number: u64,
    /// Optimizer steps that the process had finished.
    pub step: u64,
    pub request_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub allowed_bytes: Option<u64>,
    pub allocated_bytes: u64,
    pub cached_bytes: u64,
    /// What CUDA graphs' private pools keep beside their live tensors. It is not in `cached_bytes`.
    #[serde(skip_serializing_if = "is_default")]
    pub graph_bytes: u64,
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
    /// Set if an inference engine's own check failed, and not an allocation.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub refusal: Option<Refusal>,
    #[serde(skip_serializing_if = "is_default")]
    pub ineffective: Option<Ineffective>,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub work: Option<Work>,
}
