//! The identity of a pool: something that a job can run out of.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::fmt;

/// The source of a limit that Ray enforces starts with this.
pub const RAY_LIMIT_SOURCE: &str = "Ray's kill threshold";

/// Recorded as its name: `host`, `shm`, `cuda:0`. Pools sort in the order in which views list them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(from = "String", into = "String")]
#[schemars(with = "String")]
pub enum PoolId {
    #[default]
    Host,
    Shm,
    Device(DeviceKind, u32),
    /// Virtual memory under `ulimit -v`.
    AddressSpace,
    /// A pool that the judge has no special rule for. It still gets forecasts, alerts and views.
    Other(Cow<'static, str>),
}

/// PyTorch's name for a kind of accelerator. ROCm goes by `cuda`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceKind {
    Cuda,
    Mps,
    Npu,
    Xpu,
}

impl DeviceKind {
    const ALL: [Self; 4] = [Self::Cuda, Self::Mps, Self::Npu, Self::Xpu];

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Mps => "mps",
            Self::Npu => "npu",
            Self::Xpu => "xpu",
        }
    }
}

impl PoolId {
    pub fn is_device(&self) -> bool {
        matches!(self, Self::Device(..))
    }

    /// The pool whose evidence explains this one. Shared memory and address space are views of host memory.
    pub fn explained_by(&self) -> Self {
        match self {
            Self::Shm | Self::AddressSpace => Self::Host,
            other => other.clone(),
        }
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => out.pad("host"),
            Self::Shm => out.pad("shm"),
            Self::Device(kind, index) => out.pad(&format!("{}:{index}", kind.name())),
            Self::AddressSpace => out.pad("address_space"),
            Self::Other(name) => out.pad(name),
        }
    }
}

impl From<String> for PoolId {
    fn from(name: String) -> Self {
        let device = || {
            let (kind, index) = name.split_once(':')?;
            Some(Self::Device(DeviceKind::ALL.into_iter().find(|it| it.name() == kind)?, index.parse().ok()?))
        };
        match name.as_str() {
            "host" => Self::Host,
            "shm" => Self::Shm,
            "address_space" => Self::AddressSpace,
            _ => device().unwrap_or(Self::Other(name.into())),
        }
    }
}

impl From<PoolId> for String {
    fn from(pool: PoolId) -> Self {
        pool.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_survive_a_recording_and_devices_sort_by_number() {
        let names = ["host", "shm", "cuda:9", "cuda:10", "xpu:0", "address_space", "tpu:0"];
        let pools = names.map(|name| PoolId::from(name.to_owned()));
        assert!(pools.is_sorted());
        assert_eq!(pools.map(String::from), names);
    }
}
