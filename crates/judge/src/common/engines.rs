//! Inference engines: how each spells its settings, and how it says that it lacks the memory to start.

use crate::common::size::format_size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const GIB: f64 = (1u64 << 30) as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EngineName {
    #[default]
    Vllm,
    Sglang,
}

/// An engine's names for its settings. Its command-line options have dashes instead of underscores.
pub struct Words {
    pub name: &'static str,
    pub max_length: &'static str,
    pub share: &'static str,
    pub max_requests: &'static str,
    pub cache_type: &'static str,
    pub eight_bits: &'static str,
    pub tensor_parallel: &'static str,
}

impl EngineName {
    pub fn words(self) -> Words {
        match self {
            Self::Vllm => Words {
                name: "vLLM",
                max_length: "max_model_len",
                share: "gpu_memory_utilization",
                max_requests: "max_num_seqs",
                cache_type: "kv_cache_dtype",
                eight_bits: "fp8",
                tensor_parallel: "tensor_parallel_size",
            },
            Self::Sglang => Words {
                name: "SGLang",
                max_length: "context_length",
                share: "mem_fraction_static",
                max_requests: "max_running_requests",
                cache_type: "kv_cache_dtype",
                eight_bits: "fp8_e5m2",
                tensor_parallel: "tp_size",
            },
        }
    }
}

/// Why an engine would not start. It is part of the recording's format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// The weights and the activations leave nothing for a KV cache.
    NoCache(EngineName),
    /// vLLM's cache is too small for one request. It says what length would do.
    ShortCache { needed: u64, available: u64, longest: Option<u64> },
    /// The device has less free memory than vLLM's `gpu_memory_utilization` asks for.
    Occupied { free: u64, wanted: u64 },
}

impl Refusal {
    pub fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| {
            let digits = |it: char| it.is_ascii_digit() || it == '.';
            text.split(|it| !digits(it)).find_map(|it| it.trim_end_matches('.').parse::<f64>().ok())
        };
        let size = |text: &str| number(text).map(|it| (it * GIB) as u64);
        let after = |phrase: &str| text.split_once(phrase).map(|it| it.1);
        if let Some((before, rest)) = text.split_once(" GiB KV cache is needed") {
            let longest = after("maximum model length is").and_then(number).map(|it| it as u64);
            Some(Self::ShortCache { needed: size(before.rsplit_once('(')?.1)?, available: size(rest)?, longest })
        } else if let Some((before, rest)) = text.split_once(" on startup is less than desired") {
            Some(Self::Occupied { free: size(before.rsplit_once('(')?.1)?, wanted: size(rest.split_once(',')?.1)? })
        } else if text.contains("No available memory for the cache blocks") {
            Some(Self::NoCache(EngineName::Vllm))
        } else {
            let is_sglangs = ["Not enough memory", "no GPU memory for the KV"].iter().any(|it| text.contains(it));
            (is_sglangs && text.contains("mem-fraction-static")).then_some(Self::NoCache(EngineName::Sglang))
        }
    }

    fn words(self) -> Words {
        if let Self::NoCache(engine) = self { engine } else { EngineName::Vllm }.words()
    }

    pub fn summary(self) -> String {
        let why = match self {
            Self::NoCache(_) => "its weights and activations leave no room for a KV cache".to_owned(),
            Self::ShortCache { needed, available, .. } => {
                let [needed, available] = [needed, available].map(format_size);
                format!("one request of the full length needs {needed} of KV cache, and {available} is left")
            }
            Self::Occupied { free, wanted } => {
                format!("it asks for {} of a device that has {} free", format_size(wanted), format_size(free))
            }
        };
        format!("{} refuses to start: {why}", self.words().name)
    }

    /// The advice that `run` gives. Unlike `fit`, it can't test a setting.
    pub fn fix(self) -> String {
        let Words { max_length, share, tensor_parallel, .. } = self.words();
        let change = match self {
            Self::ShortCache { longest: Some(longest), .. } => format!("set `{max_length}` to {longest} or less"),
            Self::Occupied { .. } => format!("lower `{share}`, or end the device's other processes"),
            _ => format!("raise `{tensor_parallel}` or `{share}`, or use a quantised model"),
        };
        format!("{change}; `memwarden fit` with the same command looks for settings with which the engine starts")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn refusals_give_their_figures() {
        let short = "with the model's max seq len (131072), (16.0 GiB KV cache is needed, which is larger than the \
            available KV cache memory (4.25 GiB). Based on the available memory, the estimated maximum model length \
            is 34816. Try";
        let expected = Refusal::ShortCache { needed: 16 << 30, available: 17 << 28, longest: Some(34816) };
        assert_eq!(Refusal::parse(short), Some(expected));
        let occupied = "Free memory on device cuda:1 (60.5/79.19 GiB) on startup is less than desired GPU memory \
            utilization (0.95, 75.25 GiB).";
        assert_eq!(Refusal::parse(occupied), Some(Refusal::Occupied { free: 121 << 29, wanted: 301 << 28 }));
        assert_eq!(Refusal::parse("Not enough memory to load the font"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_message_without_figures_is_no_refusal(before in "[(a. é]{0,9}", after in "[(a., é]{0,9}") {
            prop_assert_eq!(Refusal::parse(&format!("{before} GiB KV cache is needed{after}")), None);
        }
    }
}
