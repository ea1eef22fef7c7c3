//! Settings to rehearse in place of the job's own.

use serde::Serialize;
use std::collections::BTreeMap;

/// What a rehearsal can set in an unchanged script. The agent knows each by this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    ExpandableSegments,
    EvalAccumulation,
    EvalBatchSize,
    Fused,
    TrainerBatchSize,
    BatchSize,
    Accumulation,
    Checkpointing,
    Bf16,
    Fp16,
    Precision,
    Optim,
    TrainerWorkers,
    NumWorkers,
    TensorParallel,
    MaxLength,
    Share,
    MaxRequests,
    CacheType,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Number(u64),
    Share(f64),
    Flag(bool),
    Text(&'static str),
}

/// One or more settings to rehearse together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    /// Each setting's new value, and the text that describes it to the user. A setting on the command line is changed
    /// in `command`, and has no value here.
    pub settings: BTreeMap<Setting, (Option<Value>, String)>,
    pub command: Vec<String>,
    pub changes_results: bool,
    pub estimate_bytes: u64,
    /// The change multiplies the number of devices by this factor.
    pub device_factor: Option<u32>,
}

impl Change {
    pub fn words(&self) -> String {
        let words: Vec<_> = self.settings.values().map(|(_, words)| words.as_str()).collect();
        match &words[..] {
            [first, middle @ .., last] if !middle.is_empty() => format!("{first}, {} and {last}", middle.join(", ")),
            _ => words.join(" with "),
        }
    }

    /// This change on top of an earlier one.
    pub fn after(mut self, earlier: &Self) -> Self {
        self.settings = earlier.settings.clone().into_iter().chain(self.settings).collect();
        self.changes_results |= earlier.changes_results;
        self.device_factor =
            self.device_factor.map(|it| it * earlier.device_factor.unwrap_or(1)).or(earlier.device_factor);
        self
    }
}
