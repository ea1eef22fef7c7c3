//! The evidence, and the situations that the causes' rules are asked about.

pub(crate) mod advice;
mod breakdown;
pub(crate) mod circumstances;
mod context;
mod crash;
mod device;
mod evidence_log;
mod holders;
mod host_bill;
pub(crate) mod need;
mod process_growth;
mod result;
mod rule;
mod sudden_rise;
pub(crate) mod words;
mod workers;

pub(crate) use breakdown::{Breakdown, Grower, HostGrowth};
pub(crate) use context::Context;
pub(crate) use crash::Crashed;
pub use crash::crash_kind;
pub(crate) use device::{BLAME_SHARE, DeviceGrowth, DeviceOom};
pub(crate) use evidence_log::EvidenceLog;
pub(crate) use holders::{Holder, grown, largest, lineage};
pub(crate) use host_bill::host_bill;
pub(crate) use process_growth::{MIN_HOLDER_SHARE, Part, ProcessGrowth, Remainder};
pub use result::Diagnosis;
pub(crate) use rule::Rule;
pub(crate) use sudden_rise::{RisingPeaks, SuddenRise};
pub(crate) use workers::Workers;
