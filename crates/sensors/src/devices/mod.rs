//! Accelerators as the driver shows them, read without opening a context on any.

mod amd;
mod nvml;
mod visible;

use crate::Reading;
use memwarden_judge::bandwidth::Link;
use memwarden_judge::devices::Tenant;
use std::path::Path;

/// A question that a device's driver did not answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(String);

#[derive(Clone)]
enum Driver {
    Nvidia(nvml::Gpu),
    Amd(amd::Gpu),
}

#[derive(Clone)]
pub struct Device {
    pub model: String,
    /// With its prefix, `GPU-` or `MIG-`; empty when the driver doesn't say.
    pub uuid: String,
    /// Tells it from the machine's other devices: the driver's handle or number.
    serial: u64,
    driver: Driver,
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
        let (memory, through) = match &self.driver {
            Driver::Nvidia(gpu) => (gpu.memory()?, "NVML"),
            Driver::Amd(gpu) => (Some(gpu.memory()?), "amdgpu"),
        };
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
        match &self.driver {
            Driver::Nvidia(gpu) => gpu.tenants(),
            Driver::Amd(gpu) => gpu.tenants(),
        }
    }

    /// The PCIe link as it is now. An idle device slows its link, so ask while copying.
    pub fn link(&self) -> Option<Link> {
        match &self.driver {
            Driver::Nvidia(gpu) => gpu.link(),
            Driver::Amd(gpu) => gpu.link(),
        }
    }

    /// PyTorch gives identifiers without their prefix, and AMD's with each character spelt as a byte.
    fn has_uuid(&self, uuid: &str) -> bool {
        let spelt = |bare: &str| bare.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
        self.uuid.get(4..).is_some_and(|bare| self.uuid == uuid || bare == uuid || spelt(bare) == uuid.replace('-', ""))
    }
}

/// One board: itself, or in MIG mode its partitions.
struct Board {
    whole: Device,
    partitions: Vec<Device>,
}

/// The machine's GPUs. PyTorch calls both NVIDIA's and AMD's `cuda:N`.
#[derive(Default)]
pub struct Devices {
    /// What a process with the given environment can use, in its order.
    pub visible: Vec<Device>,
    /// Everything that a process could be given, for a job that chooses its devices itself.
    pub all: Vec<Device>,
    /// Why a device may have been missed. Having no driver is not a problem.
    pub problems: Vec<String>,
}

impl Devices {
    pub fn open() -> Self {
        Self::open_under(Path::new("/"), &|name| std::env::var(name).ok())
    }

    /// As [`Devices::open`], with `root` standing for `/` and `variable` for the environment.
    pub fn open_under(root: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut problems = Vec::new();
        let mut boards = nvml::boards(&mut problems);
        let visible = if boards.is_empty() {
            boards = amd::boards(root);
            visible::to_hip(&boards, variable)
        } else {
            visible::to_cuda(&boards, variable)
        };
        let usable = |board: Board| if board.partitions.is_empty() { vec![board.whole] } else { board.partitions };
        Self { visible, all: boards.into_iter().flat_map(usable).collect(), problems }
    }

    /// The device that a framework numbers `index`. Its identifier wins over the environment, because CUDA
    /// puts the fastest of unlike devices first and the driver goes by bus order.
    pub fn find(&self, index: usize, uuid: &str) -> Option<&Device> {
        self.all.iter().find(|device| device.has_uuid(uuid)).or_else(|| self.visible.get(index))
    }
}
