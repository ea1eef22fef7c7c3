//! Events, forecast, diagnosis and summary, with no clock and no I/O.

pub mod bandwidth;
pub mod size;
pub mod step_warnings;
pub mod text;
