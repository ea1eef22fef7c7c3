//! A directory through which the supervisor and the job's trainers agree on a save. The agent's side is
//! `rescue/state.py`. Entries are symbolic links, because a link is created atomically and can't be lost like a
//! message.

use memwarden_sensors::Process;
use memwarden_watch::saves;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

pub const VARIABLE: &str = "MEMWARDEN_RESCUE_STATE";

/// What each attempt's trainers are told.
#[derive(Serialize)]
pub struct Plan<'a> {
    pub supervisor: u32,
    /// Where saves go if the user has named a directory, and where they go if nothing else will do.
    pub home: Option<&'a Path>,
    pub last_resort: &'a Path,
    /// The save that the last attempt made.
    pub resume: Option<&'a Path>,
    /// Saves that earlier commands left, newest first. They may be another job's.
    pub earlier: Vec<&'a Path>,
    /// For the manifest. It is `None` if the user has set `PYTHONHASHSEED`.
    pub hash_seed: Option<u32>,
    pub accept_changed_data: bool,
}

/// Written when every rank is about to exit: once a save is whole, or on finding that one must not be resumed.
#[derive(Deserialize)]
pub struct Exiting {
    pub directory: PathBuf,
    pub seconds: f64,
    /// Some node was sent SIGTERM, so none restarts.
    pub terminated: bool,
    /// How the training data differs from that of the save in `directory`.
    pub changed_data: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Entry {
    /// To trainers: save, because memory is short.
    Save,
    /// To trainers: save, because SIGTERM came.
    Terminate,
    /// To trainers: the launchers above them are stopped.
    MayExit,
    /// From trainers: the save that they resumed.
    Resumed,
    /// From trainers: an [`Exiting`].
    Exiting,
    /// From trainers: the job has its own plan for SIGTERM.
    HandlesSigterm,
}

impl Entry {
    fn name(self) -> &'static str {
        match self {
            Self::Save => "save",
            Self::Terminate => "terminate",
            Self::MayExit => "may-exit",
            Self::Resumed => "resumed",
            Self::Exiting => "exiting",
            Self::HandlesSigterm => "handles-sigterm",
        }
    }
}

pub struct RescueState(pub PathBuf);

impl RescueState {
    pub fn reset(&self, plan: &Plan) -> std::io::Result<()> {
        let _ = std::fs::remove_dir_all(&self.0);
        std::fs::create_dir(&self.0)?;
        // The agent's `rescue/seeds.py` reads these as the interpreter starts.
        std::fs::create_dir(self.0.join("seeds"))?;
        let seeds = plan.resume.iter().chain(&plan.earlier).flat_map(|directory| saves::seeds(directory));
        std::fs::write(self.0.join("saved-seeds"), seeds.collect::<String>())?;
        std::fs::write(self.0.join("plan"), serde_json::to_vec(plan)?)
    }

    pub fn put(&self, entry: Entry) {
        let _ = std::os::unix::fs::symlink("1", self.0.join(entry.name()));
    }

    pub fn clear(&self, entry: Entry) {
        let _ = std::fs::remove_file(self.0.join(entry.name()));
    }

    pub fn read(&self, entry: Entry) -> Option<PathBuf> {
        std::fs::read_link(self.0.join(entry.name())).ok()
    }

    pub fn exiting(&self) -> Option<Exiting> {
        serde_json::from_slice(self.read(Entry::Exiting)?.as_os_str().as_encoded_bytes()).ok()
    }

    /// The living processes that can save now.
    pub fn savers(&self) -> Vec<u32> {
        let entries = std::fs::read_dir(&self.0).into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("saver-")?.parse().ok());
        pids.filter(|&pid| Process(pid).stat().is_some_and(|stat| !stat.ended)).collect()
    }
}
