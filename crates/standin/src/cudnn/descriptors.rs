//! The descriptors of cuDNN's graph interface. They store their attributes, to be passed on to the real cuDNN.

use std::ffi::c_int;
use std::sync::Arc;

/// Kinds of descriptor.
pub const ENGINE: c_int = 2;
pub const CONFIGURATION: c_int = 3;
pub const HEURISTIC: c_int = 4;

/// Attributes.
pub const HEURISTIC_MODE: c_int = 200;
pub const HEURISTIC_GRAPH: c_int = 201;
pub const HEURISTIC_RESULTS: c_int = 202;
pub const CONFIGURATION_ENGINE: c_int = 300;
pub const CONFIGURATION_WORKSPACE: c_int = 303;
pub const PLAN_CONFIGURATION: c_int = 401;
pub const PLAN_WORKSPACE: c_int = 402;
pub const ENGINE_COUNT: c_int = 802;
pub const ENGINE_INDEX: c_int = 1301;
pub const ENGINE_NOTES: c_int = 1303;

/// Types of an attribute's elements.
pub const HANDLE: c_int = 0;
pub const INT64: c_int = 3;
pub const HEURISTIC_MODE_TYPE: c_int = 8;
pub const NOTE: c_int = 11;
pub const DESCRIPTOR: c_int = 15;
pub const INT32: c_int = 23;
pub const CHARACTER: c_int = 24;

/// Any type that is not listed is an enumeration, or a number of the same size.
pub fn element_bytes(kind: c_int) -> usize {
    const BOOLEAN: c_int = 2;
    const DOUBLE: c_int = 5;
    const POINTER: c_int = 6;
    const FRACTION: c_int = 26;
    match kind {
        BOOLEAN | CHARACTER => 1,
        HANDLE | INT64 | DOUBLE | POINTER | DESCRIPTOR => 8,
        FRACTION => 16,
        _ => 4,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Plain { kind: c_int, count: usize, bytes: Vec<u8> },
    Descriptors(Vec<Arc<Descriptor>>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Descriptor {
    pub kind: c_int,
    /// In the order in which they were set.
    pub attributes: Vec<(c_int, Value)>,
    /// A heuristic has all its results here. A configuration, an engine or a plan has exactly one.
    pub engines: Vec<Engine>,
}

impl Descriptor {
    fn get(&self, name: c_int) -> Option<&Value> {
        self.attributes.iter().rfind(|it| it.0 == name).map(|it| &it.1)
    }

    pub fn children(&self, name: c_int) -> &[Arc<Self>] {
        if let Some(Value::Descriptors(children)) = self.get(name) { children } else { &[] }
    }

    /// An attribute's integers, or its enumeration's value.
    pub fn numbers(&self, name: c_int) -> Vec<i64> {
        let Some(Value::Plain { kind, bytes, .. }) = self.get(name) else { return Vec::new() };
        let number = |it: &[u8]| it.iter().rev().fold(0, |sum, byte| sum << 8 | i64::from(*byte));
        bytes.chunks(element_bytes(*kind)).map(number).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Engine {
    pub index: i64,
    pub workspace_bytes: u64,
    /// PyTorch uses these to rule out engines, as when TF32 is off or results must be deterministic.
    pub notes: Vec<c_int>,
}
