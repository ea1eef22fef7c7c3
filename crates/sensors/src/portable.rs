//! The host pool on macOS and Windows, where the machine is the only limit.

use crate::{Error, Reading, Result};
use sysinfo::System;

pub struct Host {
    system: System,
}

impl Host {
    pub fn open() -> Result<Self> {
        Ok(Self { system: System::new().map_err(|_| no_figures())? })
    }

    /// Why a limit may have been missed.
    pub fn problems(&self) -> &[String] {
        &[]
    }

    pub fn read(&mut self) -> Result<Reading> {
        self.system.refresh_memory();
        let total = self.system.total_memory();
        if total == 0 {
            return Err(no_figures());
        }
        Ok(Reading {
            limit_bytes: total,
            limit_source: "machine".into(),
            used_bytes: total.saturating_sub(self.system.available_memory()),
            ..Reading::default()
        })
    }
}

fn no_figures() -> Error {
    Error::Malformed { path: "the system's memory figures".into(), expected: "a total" }
}

/// There is no `/dev/shm` here.
pub fn shm_reading() -> Option<Reading> {
    None
}
