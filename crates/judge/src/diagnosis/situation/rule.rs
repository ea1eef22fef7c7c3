//! The questions that a cause can answer. Each is one situation, and a cause answers only those that it knows.

use super::breakdown::HostGrowth;
use super::context::Context;
use super::crash::Crashed;
use super::device::{DeviceGrowth, DeviceOom};
use super::process_growth::{Part, ProcessGrowth, Remainder};
use super::result::Diagnosis;
use super::sudden_rise::{RisingPeaks, SuddenRise};
use crate::record::finding::CauseKind;

/// Some questions go only to the first rule that answers. The order is that of `RULES` in `causes/mod.rs`.
pub trait Rule: Sync {
    fn kind(&self) -> CauseKind;

    /// Whether a longer run would need more memory because of it, as `check --no-leak` asks.
    fn is_leak(&self) -> bool {
        true
    }

    /// Whether the cause is useful only with a source line. If so, the investigation goes on a little longer to find
    /// one.
    fn needs_line(&self) -> bool {
        false
    }

    /// Whether this cause explains the host's growth that shows in no process's size. The first to claim it gets all of
    /// it.
    fn claims_unseen_growth(&self, _: &HostGrowth) -> bool {
        false
    }

    /// Its part of the host's growth, as seen from outside the processes. `unseen` is the rate that it has claimed.
    fn host_growth(&self, _: &HostGrowth, _unseen: f64) -> Vec<Diagnosis> {
        Vec::new()
    }

    /// Its part of one process's growth, as two censuses measure it.
    fn process_growth(&self, _: &ProcessGrowth) -> Vec<Part> {
        Vec::new()
    }

    /// Explains the growth of a process that `process_growth` left unexplained. The first answer is used.
    fn remainder(&self, _: &Remainder) -> Option<Part> {
        None
    }

    /// Explains peaks that rise while the floor stays level. The first answer is used.
    fn rising_peaks(&self, _: &RisingPeaks) -> Option<Diagnosis> {
        None
    }

    /// Explains a fatal rise that was not forecast. The first answer is used.
    fn sudden_rise(&self, _: &SuddenRise) -> Option<Diagnosis> {
        None
    }

    /// Explains a job that thrashes or died at its limit, when nothing else does. The first answer is used.
    fn at_limit(&self, _: Context) -> Option<Diagnosis> {
        None
    }

    /// Explains a host memory error that ended a process. The first answer is used.
    fn crash(&self, _: &Crashed) -> Option<Diagnosis> {
        None
    }

    /// Its part of a device's steady growth.
    fn device_growth(&self, _: &DeviceGrowth) -> Vec<Diagnosis> {
        Vec::new()
    }

    /// Bytes that it wasted on a device, without which the failed allocation would have fitted.
    fn device_waste(&self, _: &DeviceOom) -> Option<(f64, Diagnosis)> {
        None
    }

    /// Explains why the work needed more of a device, when nothing was wasted. The first answer is used.
    fn device_need(&self, _: &DeviceOom) -> Option<Diagnosis> {
        None
    }
}
