//! Events, forecast, diagnosis and summary, with no clock and no I/O.

pub mod size;
pub mod text;
