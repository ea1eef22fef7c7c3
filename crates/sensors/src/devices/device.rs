//! One accelerator, whichever driver it has.

use crate::Reading;
use memwarden_bandwidth::Link;
use memwarden_judge::record::devices::Tenant;
use std::sync::Arc;

/// A driver call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub(super) String);

/// One device through its vendor's driver.
pub(super) trait Driver: Send + Sync {
    /// As messages name it.
    fn name(&self) -> &'static str;
    /// `None` for a device that has no memory of its own.
    fn memory(&self) -> Result<Option<Reading>, DeviceError>;
    fn tenants(&self) -> Option<Vec<Tenant>>;
    fn link(&self) -> Option<Link>;
}

#[derive(Clone)]
pub struct Device {
    pub model: String,
    /// With its prefix, `GPU-` or `MIG-`; empty when the driver doesn't say.
    pub uuid: String,
    /// Tells it from the machine's other devices: the driver's handle or number.
    pub(super) serial: u64,
    pub(super) driver: Arc<dyn Driver>,
}

impl Device {
    /// As [`Device::read_own`], but a device with no memory of its own reads as the host.
    pub fn read(&self) -> Result<Reading, DeviceError> {
        if let Some(reading) = self.read_own()? {
            return Ok(reading);
        }
        let host = crate::host_reading().map_err(|error| DeviceError(error.to_string()))?;
        Ok(Reading { limit_source: format!("{}, which shares the host's memory", self.model).into(), ..host })
    }

    /// The whole device: everything that is not free counts as used, and the driver's part as `kernel_bytes`.
    pub fn read_own(&self) -> Result<Option<Reading>, DeviceError> {
        let (memory, through) = (self.driver.memory()?, self.driver.name());
        if memory.as_ref().is_some_and(|memory| memory.limit_bytes == 0) {
            return Err(DeviceError(format!("{through} gives {} a size of zero", self.model)));
        }
        Ok(memory.map(|memory| Reading { limit_source: format!("{} through {through}", self.model).into(), ..memory }))
    }

    pub fn is(&self, other: &Self) -> bool {
        self.serial == other.serial
    }

    /// `None` when the driver won't say.
    pub fn tenants(&self) -> Option<Vec<Tenant>> {
        self.driver.tenants()
    }

    /// The PCIe link as it is now. An idle device slows its link, so ask while copying.
    pub fn link(&self) -> Option<Link> {
        self.driver.link()
    }

    /// PyTorch gives identifiers without their prefix. For AMD, it also gives each character as its code in hex.
    pub(super) fn has_uuid(&self, uuid: &str) -> bool {
        let spelt = |bare: &str| bare.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
        self.uuid.get(4..).is_some_and(|bare| self.uuid == uuid || bare == uuid || spelt(bare) == uuid.replace('-', ""))
    }
}

/// One board: itself, or in MIG mode its partitions.
pub(super) struct Board {
    pub whole: Device,
    pub partitions: Vec<Device>,
}
