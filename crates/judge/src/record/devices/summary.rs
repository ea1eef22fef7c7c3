//! The devices' part of a job's summary.

use super::error::DeviceError;
use super::usage::DeviceUse;
use crate::common::pool::PoolId;
use serde::Serialize;
use std::collections::BTreeMap;

/// Only this many errors are kept, since a search for a batch size can raise any number.
const MAX_ERRORS: usize = 16;

/// The highest figures of any one process on a device.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct AllocatorSummary {
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub retries: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct DeviceSummary {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub allocators: BTreeMap<PoolId, AllocatorSummary>,
    /// The latest ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_errors: Vec<DeviceError>,
}

impl DeviceSummary {
    pub fn observe_use(&mut self, usage: &DeviceUse) {
        for allocator in &usage.allocators {
            let summary = self.allocators.entry(usage.pool.clone()).or_default();
            summary.peak_allocated_bytes = summary.peak_allocated_bytes.max(allocator.peak);
            summary.peak_reserved_bytes = summary.peak_reserved_bytes.max(allocator.most_reserved());
            summary.retries = summary.retries.max(allocator.retries);
        }
    }

    pub fn observe_error(&mut self, error: &DeviceError) {
        self.device_errors.retain(|known| (known.pid, known.number) != (error.pid, error.number));
        if self.device_errors.len() >= MAX_ERRORS {
            self.device_errors.remove(0);
        }
        self.device_errors.push(error.clone());
    }
}
