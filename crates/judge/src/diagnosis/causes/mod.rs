//! Each cause has one file, with its rule, its message and its fix.

use crate::common::engines::Refusal;
use crate::diagnosis::situation::{Diagnosis, Rule};
use crate::record::finding::CauseKind;

pub(crate) mod allocator_retention;
pub(crate) mod arrow_pool;
pub(crate) mod avoidable_work;
pub(crate) mod copy_on_write;
pub(crate) mod fragmentation;
pub(crate) mod gradient_cycles;
pub(crate) mod ineffective_setting;
pub(crate) mod native_growth;
pub(crate) mod neighbour;
pub(crate) mod pinned_memory;
pub(crate) mod profiler;
pub(crate) mod reference_cycles;
pub(crate) mod retained_graph;
pub(crate) mod retained_objects;
pub(crate) mod shared_memory;
pub(crate) mod spike;
pub(crate) mod stray_context;
pub(crate) mod too_large;
pub(crate) mod too_many_processes;
pub(crate) mod unknown;

/// When only one cause can be given, the earliest rule wins. So specific rules come first, and `unknown` comes last.
pub(crate) const RULES: &[&dyn Rule] = &[
    &retained_objects::RetainedObjects,
    &retained_graph::RetainedGraph,
    &reference_cycles::ReferenceCycles,
    &pinned_memory::PinnedMemory,
    &arrow_pool::ArrowPool,
    &allocator_retention::AllocatorRetention,
    &profiler::Profiler,
    &gradient_cycles::GradientCycles,
    &native_growth::NativeGrowth,
    &neighbour::Neighbour,
    &shared_memory::SharedMemory,
    &too_many_processes::TooManyProcesses,
    &copy_on_write::CopyOnWrite,
    &stray_context::StrayContext,
    &fragmentation::Fragmentation,
    &ineffective_setting::IneffectiveSetting,
    &avoidable_work::AvoidableWork,
    &spike::Spike,
    &too_large::TooLarge,
    &unknown::Unknown,
];

/// `None` for a kind that a later release added.
pub(crate) fn rule_for(kind: &CauseKind) -> Option<&'static dyn Rule> {
    RULES.iter().copied().find(|rule| rule.kind() == *kind)
}

/// The cause of an inference engine's refusal to start. The engine's own error says what it lacks.
pub(crate) fn for_refusal(refusal: Refusal) -> Diagnosis {
    let rule: &dyn Rule =
        if let Refusal::Occupied { .. } = refusal { &neighbour::Neighbour } else { &too_large::TooLarge };
    Diagnosis::new(rule.kind(), refusal.summary(), refusal.fix())
}
