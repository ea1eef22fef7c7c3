//! A kept tensor keeps its autograd graph alive, and with it every step's activations.

use crate::common::size::format_count;
use crate::diagnosis::situation::words::size;
use crate::diagnosis::situation::{DeviceGrowth, DeviceOom, Diagnosis, Holder, Part, ProcessGrowth, Remainder, Rule};
use crate::diagnosis::waste::{FIX_GRAPH as FIX, RETAINED_GRAPH};
use crate::record::evidence::Node;
use crate::record::finding::CauseKind;

pub const KIND: CauseKind = RETAINED_GRAPH;
const FIX_GRADIENTS: &str =
    "`backward(create_graph=True)` gives each `.grad` a graph: call `zero_grad(set_to_none=True)` after each step";
const FIX_WEIGHTS: &str = "update these weights under `torch.no_grad()`, or from `.detach()`ed values";
const FIX_STATE: &str =
    "`.detach()` the hidden state that is carried from step to step, and evaluate under `torch.no_grad()`";
/// A recurrent layer's state is at most this many tensors.
const MAX_STATE_TENSORS: u64 = 2;
/// A quick census is enough to blame a graph, if the heap's free memory gained this share of the unexplained growth.
const MIN_FREE_HEAP_SHARE: f64 = 0.6;
/// The advice names this many other holders.
const MAX_OTHERS: usize = 2;

pub struct RetainedGraph;

impl Rule for RetainedGraph {
    fn kind(&self) -> CauseKind {
        KIND
    }

    fn process_growth(&self, growth: &ProcessGrowth) -> Vec<Part> {
        graphs(growth).collect()
    }

    /// Autograd nodes keep far more heap from being freed than their own size, so a growing graph is blamed for the
    /// rest.
    fn remainder(&self, rest: &Remainder) -> Option<Part> {
        let free_heap_grew = |growth: &ProcessGrowth| {
            growth.share_of(|census| census.malloc_free).is_some_and(|it| it > MIN_FREE_HEAP_SHARE * rest.fraction)
        };
        let growth = rest.censuses.filter(|growth| growth.is_thorough() || free_heap_grew(growth))?;
        let (graph, holder) = graphs(growth).zip(holders(growth)).next()?;
        let (name, contents, when) = (holder.path.clone(), contents(holder), growth.context.when(growth.between.until));
        let words = move |who: &str, rate: &str| {
            let contents = contents.trim_end_matches(", ");
            format!(
                "`{name}` in {who} holds {contents}{when}, and gains {rate}, counting the heap that the graph keeps \
                 from being freed"
            )
        };
        Some(Part { fraction: rest.fraction, words: Box::new(words), ..graph })
    }

    fn device_growth(&self, growth: &DeviceGrowth) -> Vec<Diagnosis> {
        growth.held(KIND, FIX, holds_graph)
    }

    fn device_waste(&self, oom: &DeviceOom) -> Option<(f64, Diagnosis)> {
        oom.held(KIND, FIX, holds_graph)
    }
}

fn holders<'a>(growth: &'a ProcessGrowth) -> impl Iterator<Item = &'a Holder<'a>> {
    growth.holders.iter().filter(|it| it.is_graph())
}

fn graphs(growth: &ProcessGrowth) -> impl Iterator<Item = Part> {
    holders(growth).map(|holder| growth.held_by(holder, KIND, contents(holder), &fix(growth, holder)))
}

/// Graphs share their nodes, so nothing is freed until every variable drops its graph. The fix names the others too.
fn fix(growth: &ProcessGrowth, holder: &Holder) -> String {
    let calling = growth.context.growth_site(growth.later.pid).and_then(|site| site.calling);
    let is_parameter = |it: &&Node| it.class == "Parameter" || ["._parameters", "['params']"].contains(&&*it.label);
    if holder.lineage.iter().any(is_parameter) {
        return if holder.node.gradient_graphs > 0 { FIX_GRADIENTS } else { FIX_WEIGHTS }.to_owned();
    }
    if holder.node.tensors <= MAX_STATE_TENSORS && calling.is_some_and(|it| it.starts_with("torch.nn.modules.rnn.")) {
        return FIX_STATE.to_owned();
    }
    let others = holders(growth).filter(|it| it.path != holder.path && it.accumulates).take(MAX_OTHERS);
    let others: Vec<_> = others.map(|it| format!("`{}`", it.path)).collect();
    if others.is_empty() { FIX.to_owned() } else { format!("{FIX}; do the same for {}", others.join(" and ")) }
}

fn contents(holder: &Holder) -> String {
    format!("an autograd graph of {} nodes, ", format_count(holder.node.graph_nodes))
}

fn holds_graph(holder: &Holder) -> Option<String> {
    holder.is_graph().then(|| format!("`{}` holds {}{}", holder.path, contents(holder), size(holder.node.bytes as f64)))
}
