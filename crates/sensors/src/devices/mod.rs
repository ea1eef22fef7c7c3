//! Accelerators as the driver shows them, read without opening a context on any.

mod amd;
mod nvml;
mod visible;

use crate::Reading;
use memwarden_judge::bandwidth::Link;
use std::path::Path;

/// A question that a device's driver did not answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(String);

/// A process that holds memory on a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tenant {
    /// As the driver numbers it, which in a container may not be the number that the process has there.
    pub pid: u32,
    pub bytes: Option<u64>,
}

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
    driver: Driver,
}

impl Device {
    /// The whole device: everything that is not free counts as used, and the driver's part as `kernel_bytes`.
    /// A device with no memory of its own reads as the host.
    pub fn read(&self) -> Result<Reading, DeviceError> {
        let (memory, through) = match &self.driver {
            Driver::Nvidia(gpu) => (gpu.memory()?, "NVML"),
            Driver::Amd(gpu) => (Some(gpu.memory()?), "amdgpu"),
        };
        let Some(memory) = memory else {
            let host = crate::host_reading().map_err(|error| DeviceError(error.to_string()))?;
            return Ok(Reading {
                limit_source: format!("{}, which shares the host's memory", self.model).into(),
                ..host
            });
        };
        if memory.limit_bytes == 0 {
            return Err(DeviceError(format!("{through} gives {} a size of zero", self.model)));
        }
        Ok(Reading { limit_source: format!("{} ({through})", self.model).into(), ..memory })
    }

    /// Whether it takes its memory from the host, as integrated GPUs do.
    pub fn is_unified(&self) -> bool {
        matches!(&self.driver, Driver::Nvidia(gpu) if matches!(gpu.memory(), Ok(None)))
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

    /// PyTorch gives identifiers without their prefix.
    pub fn has_uuid(&self, uuid: &str) -> bool {
        !uuid.is_empty() && (self.uuid == uuid || self.uuid.get(4..) == Some(uuid))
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
