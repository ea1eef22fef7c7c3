//! The engines that cuDNN offers for a graph, best first. PyTorch takes the first whose workspace it can allocate.

use super::descriptors::{Descriptor, Engine};
use super::planner;
use crate::machine::MACHINE;
use crate::notes;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

pub const GRAPH_OPERATIONS: c_int = 801;
const TENSOR: c_int = 17;
const TENSOR_TYPE: c_int = 901;
const TENSOR_DIMENSIONS: c_int = 902;
const TENSOR_STRIDES: c_int = 903;
const CONVOLUTIONS: std::ops::RangeInclusive<c_int> = 10..=12;
const FLOAT: i64 = 0;
const DOUBLE: i64 = 1;
/// The numerical note of an engine that uses tensor cores.
const TENSOR_CORE: c_int = 0;

/// Tensor cores work on channels-last data, so each tensor in another layout is first copied to the workspace.
fn copied_bytes(tensor: &Descriptor) -> u64 {
    let element_bytes = match tensor.numbers(TENSOR_TYPE)[..] {
        [DOUBLE] => 0,
        [FLOAT] => 4 * u64::from(MACHINE.capability >= 80),
        _ => 2 * u64::from(MACHINE.capability >= 70),
    };
    let is_channels_last = tensor.numbers(TENSOR_STRIDES).get(1) == Some(&1);
    if is_channels_last { 0 } else { element_bytes * tensor.numbers(TENSOR_DIMENSIONS).iter().product::<i64>() as u64 }
}

/// Estimates the engines if cuDNN can't be queried. The second stands for the slow ones that need no workspace.
fn by_rule(graph: &Descriptor) -> Vec<Engine> {
    let convolutions = graph.children(GRAPH_OPERATIONS).iter().filter(|it| CONVOLUTIONS.contains(&it.kind));
    let operands = convolutions.flat_map(|it| it.attributes.iter().flat_map(|(name, _)| it.children(*name)));
    let workspace_bytes = operands.filter(|it| it.kind == TENSOR).map(|it| copied_bytes(it)).sum();
    if workspace_bytes == 0 {
        return vec![Engine::default()];
    }
    notes::assume("this cuDNN can't be asked for its workspaces, so each is taken to hold a copy of its operands");
    vec![Engine { index: 1, workspace_bytes, notes: vec![TENSOR_CORE] }, Engine::default()]
}

pub fn for_graph(graph: &Arc<Descriptor>, mode: c_int) -> Vec<Engine> {
    type Known = BTreeMap<(Arc<Descriptor>, c_int), Vec<Engine>>;
    static KNOWN: Mutex<Known> = Mutex::new(BTreeMap::new());
    if let Some(workspace_bytes) = MACHINE.workspace_bytes {
        return vec![Engine { workspace_bytes, ..Engine::default() }];
    }
    let mut known = KNOWN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let engines = known.entry((graph.clone(), mode)).or_insert_with(|| {
        let engines = planner::ask(graph, mode).unwrap_or_else(|| by_rule(graph));
        let sizes = || engines.iter().map(|it| it.workspace_bytes);
        notes::optional_workspace(sizes().max().unwrap_or(0) - sizes().min().unwrap_or(0));
        engines
    });
    engines.clone()
}
