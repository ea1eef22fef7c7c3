//! Accelerators as the driver shows them, read without opening a context on any.

mod amd;
mod device;
mod nvml;
mod visible;

pub use device::{Device, DeviceError};

use device::Board;
use std::path::Path;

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

    /// The device that a framework numbers `index`. The UUID is trusted over the index, because CUDA puts the fastest
    /// of different devices first, while the driver uses bus order.
    pub fn find(&self, index: usize, uuid: &str) -> Option<&Device> {
        self.all.iter().find(|device| device.has_uuid(uuid)).or_else(|| self.visible.get(index))
    }
}
