//! Events, forecast, diagnosis and summary, with no clock and no I/O.
//!
//! Everything here is a fold over [`Event`]s, so a month-long job is a quick test, and a recording reproduces
//! a judgement.

pub mod bandwidth;
pub mod check;
pub mod devices;
pub mod diagnosis;
pub mod event;
pub mod evidence;
pub mod finding;
pub mod forecast;
pub mod job;
mod judge;
mod outcome;
pub mod peaks;
mod pressure;
pub mod progress;
pub mod rescue;
pub mod size;
pub mod step_warnings;
pub mod summary;
pub mod text;
pub mod timeline;

pub use event::{Event, Fact};
pub use judge::Judge;
pub use outcome::Outcome;
pub use summary::Summary;
