//! Memory limits and readings: the machine, cgroups, processes and devices.

mod cpu;
mod devices;
mod host_copies;
mod peak_meter;
mod reading;
mod slurm;
pub use cpu::CpuMeter;
pub use devices::{Device, DeviceError, Devices};
pub use host_copies::{host_free_bytes, measure_host_copies};
pub use peak_meter::PeakMeter;
pub use reading::{Error, Reading, Result};
pub use slurm::slurm_limit;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use linux::*;

#[cfg(not(target_os = "linux"))]
mod portable;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

/// One reading of this process's host pool. To read often, keep a [`Host`].
pub fn host_reading() -> Result<Reading> {
    Host::open()?.read()
}
