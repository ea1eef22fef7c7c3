//! What agents say about devices.

use memwarden_judge::devices::{Allocator, DeviceError};
use memwarden_judge::evidence::Census;
use serde::Deserialize;

/// Every device on which a process has a context.
#[derive(Debug, Deserialize)]
pub struct Report {
    pub kind: String,
    pub current: usize,
    pub at_error: bool,
    pub devices: Vec<OnDevice>,
}

#[derive(Debug, Deserialize)]
pub struct OnDevice {
    /// As this process counts, which need not be as the supervisor does.
    pub index: usize,
    pub uuid: String,
    pub total: u64,
    pub allocator: Allocator,
}

#[derive(Debug, Deserialize)]
pub struct Failure {
    pub text: String,
    /// Each frame's file, line and function, innermost first.
    pub frames: Vec<(String, u32, String)>,
    pub error: DeviceError,
}

pub enum News {
    Report(Report),
    Failure(Box<Failure>),
    Census(Census),
}

impl Report {
    /// Whether the process has next to nothing on this device, or far less than on the one that it works on.
    pub fn is_stray(&self, on: &OnDevice) -> bool {
        let at_home = self.devices.iter().find(|it| it.index == self.current).map_or(0, |it| it.allocator.allocated);
        let failed_here = self.at_error && (on.allocator.refusals > 0 || on.index == self.current);
        !failed_here && on.allocator.allocated < (at_home / 10).max(1 << 20)
    }
}
