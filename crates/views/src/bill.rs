//! A bill in words.

use memwarden_judge::common::size::format_size;
use memwarden_judge::record::bill::{Bill, Item, Use};

/// Items below this share of a bill are shown only in `--json` and on the page.
const MIN_SHOWN_SHARE: f64 = 0.001;

pub fn use_name(purpose: Use) -> &'static str {
    match purpose {
        Use::Parameters => "parameters",
        Use::Gradients => "gradients",
        Use::Optimizer => "optimizer state",
        Use::Activations => "activations",
        Use::Logits => "logits",
        Use::Temporaries => "temporaries",
        Use::Communication => "communication",
        Use::EngineWeights => "the engine's weights",
        Use::KvCache => "KV cache",
        Use::Other => "other tensors",
        Use::Growth => "kept from step to step",
        Use::Cache => "cache",
        Use::Context => "context",
        Use::Graphs => "CUDA graphs' pools",
        Use::Siblings => "the job's other processes",
        Use::Neighbours => "other processes",
        Use::Processes => "processes",
        Use::Workers => "DataLoader workers",
        Use::Shared => "shared memory",
        Use::Kernel => "kernel",
        Use::Unattributed => "copied pages or other programs",
        Use::LastRise => "growth just before the kill",
    }
}

pub fn modules(item: &Item) -> String {
    item.modules.iter().map(|(name, bytes)| format!("{name} {}", format_size(*bytes))).collect::<Vec<_>>().join(", ")
}

pub fn bill(bill: &Bill) -> String {
    let words = |item: &Item| {
        let modules = if item.modules.is_empty() { String::new() } else { format!(" ({})", modules(item)) };
        format!("{} {}{modules}", use_name(item.purpose), format_size(item.bytes))
    };
    let shown = bill.0.iter().filter(|item| item.bytes as f64 >= MIN_SHOWN_SHARE * bill.total() as f64);
    shown.map(words).collect::<Vec<_>>().join(" · ")
}
