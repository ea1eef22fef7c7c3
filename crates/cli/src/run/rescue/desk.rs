//! The folder through which the supervisor and the job's trainers agree on a save. The agent's `desk.py` is its
//! other side. Notes are symbolic links, which appear whole and can't be dropped as a message can.

use memwarden_sensors::Process;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

pub const VARIABLE: &str = "MEMWARDEN_DESK";

/// What each try's trainers are told.
#[derive(Serialize)]
pub struct Plan<'a> {
    pub supervisor: u32,
    /// Where saves go if the user has named a folder, and where they go if nothing else will do.
    pub home: Option<&'a Path>,
    pub last_resort: &'a Path,
    /// The save that the last try made.
    pub resume: Option<&'a Path>,
    /// Saves that earlier commands left, newest first. They may be another job's.
    pub earlier: Vec<&'a Path>,
}

/// Left once a save is whole, when every rank is about to exit.
#[derive(Deserialize)]
pub struct Leaving {
    pub folder: PathBuf,
    pub seconds: f64,
    /// Some node was sent SIGTERM, so none restarts.
    pub terminated: bool,
}

pub struct Desk(pub PathBuf);

impl Desk {
    pub fn reset(&self, plan: &Plan) -> std::io::Result<()> {
        let _ = std::fs::remove_dir_all(&self.0);
        std::fs::create_dir(&self.0)?;
        std::fs::write(self.0.join("plan"), serde_json::to_vec(plan)?)
    }

    pub fn put(&self, name: &str) {
        let _ = std::os::unix::fs::symlink("1", self.0.join(name));
    }

    pub fn clear(&self, name: &str) {
        let _ = std::fs::remove_file(self.0.join(name));
    }

    pub fn read(&self, name: &str) -> Option<PathBuf> {
        std::fs::read_link(self.0.join(name)).ok()
    }

    pub fn leaving(&self) -> Option<Leaving> {
        serde_json::from_slice(self.read("leaving")?.as_os_str().as_encoded_bytes()).ok()
    }

    /// The living processes that can save now.
    pub fn savers(&self) -> Vec<u32> {
        let entries = std::fs::read_dir(&self.0).into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("saver-")?.parse().ok());
        pids.filter(|&pid| Process(pid).stat().is_some_and(|stat| !stat.ended)).collect()
    }
}
