//! What agents say. The agent travels inside the executable, so this is no public format.

use crate::linux::devices::{Failure, Report};
use memwarden_judge::event::Progress;
use memwarden_judge::evidence::Census;
use memwarden_judge::peaks::Peak;
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Message {
    pub pid: u32,
    pub rank: Option<u32>,
    #[serde(default)]
    pub worker: bool,
    /// SIGURG reaches the agent, and nothing of the job's.
    #[serde(default)]
    pub wakeable: bool,
    pub says: Says,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Says {
    Hello {},
    Importing {
        expects_steps: bool,
    },
    Progress(Progress),
    /// With the user's own source files.
    Census {
        census: Census,
        files: Vec<String>,
    },
    /// An uncaught exception, with each frame's file, line and function, innermost first.
    Error {
        text: String,
        frames: Vec<(String, u32, String)>,
    },
    Devices(Report),
    DeviceError(Box<Failure>),
    Peaks(Vec<Peak>),
    Rescue(memwarden_judge::rescue::Rescue),
    /// Something that the user should know.
    Note(String),
    /// The agent has switched itself off.
    Fault(String),
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}
