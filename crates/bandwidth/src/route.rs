//! Which way a copy goes, and from what kind of memory.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    /// A copy of the given size in each direction at once.
    Both,
    HostToHost,
}

impl Direction {
    pub const ALL: [Self; 4] = [Self::HostToDevice, Self::DeviceToHost, Self::Both, Self::HostToHost];

    pub fn name(self) -> &'static str {
        match self {
            Self::HostToDevice => "host_to_device",
            Self::DeviceToHost => "device_to_host",
            Self::Both => "both",
            Self::HostToHost => "host_to_host",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub direction: Direction,
    pub pinned: bool,
}
