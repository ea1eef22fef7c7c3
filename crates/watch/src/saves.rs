//! Saves on disk. One is whole when its manifest, which is written last, agrees with its files.

use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MANIFEST: &str = "memwarden-save.json";
const SEEDS_PREFIX: &[u8] = b"memwarden-seeds-";
const FORMAT: u32 = 1;
/// A save's owner may be just ending, as when its job is requeued, so its lock is tried for two seconds.
const LOCK_TRIES: u32 = 20;
const LOCK_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Deserialize)]
pub struct Save {
    #[serde(skip)]
    pub directory: PathBuf,
    format: u32,
    pub step: u64,
    /// What `PYTHONHASHSEED` was set to for the job, unless the user set it.
    pub hash_seed: Option<u32>,
    unix_time: f64,
    files: BTreeMap<String, u64>,
}

impl Save {
    pub fn open(directory: &Path) -> Result<Self, String> {
        let text = std::fs::read(directory.join(MANIFEST)).map_err(|error| format!("it has no manifest ({error})"))?;
        let save: Self = serde_json::from_slice(&text).map_err(|error| format!("its manifest is damaged ({error})"))?;
        if save.format > FORMAT {
            return Err(format!("it is in format {}, newer than this memwarden reads", save.format));
        }
        let is_changed =
            |(name, bytes): &(&String, &u64)| !directory.join(name).metadata().is_ok_and(|it| it.len() == **bytes);
        match save.files.iter().find(is_changed) {
            Some((name, _)) => Err(format!("its file {name} is missing or has changed size")),
            None => Ok(Self { directory: directory.to_owned(), ..save }),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().sum()
    }

    /// Keeps other commands from resuming it, for as long as the file is open. Some network disks have no locks.
    pub fn hold(&self) -> Option<File> {
        File::open(self.directory.join(MANIFEST)).ok().filter(|manifest| manifest.try_lock_shared().is_ok())
    }

    fn is_held(&self) -> bool {
        // NFS gives an exclusive lock only on a file that is open for writing.
        let Ok(manifest) = File::options().write(true).open(self.directory.join(MANIFEST)) else { return false };
        (0..LOCK_TRIES).all(|_| {
            let is_held = matches!(manifest.try_lock(), Err(TryLockError::WouldBlock));
            std::thread::sleep(if is_held { LOCK_RETRY } else { Duration::ZERO });
            is_held
        })
    }

    /// The manifest goes first, so that a removal cut short leaves nothing that looks whole.
    pub fn remove(&self) {
        if std::fs::remove_file(self.directory.join(MANIFEST)).is_ok() {
            let _ = std::fs::remove_dir_all(&self.directory);
            let _ = self.directory.parent().map(std::fs::remove_dir);
            // Also remove a directory that was made beside a trainer's output, if it is now empty.
            let beside = self.directory.ancestors().nth(2).filter(|it| it.to_string_lossy().ends_with(".memwarden"));
            let _ = beside.map(std::fs::remove_dir);
        }
    }
}

/// The text of each rank's file of seeds.
pub fn seeds(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let files = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path());
    let is_seeds = |path: &PathBuf| path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(SEEDS_PREFIX));
    files.filter(is_seeds).collect::<BTreeSet<_>>().into_iter().filter_map(|path| std::fs::read_to_string(path).ok())
}

/// Resuming unpickles a save, so another user must not be able to plant one. Some network file systems give every file
/// the same owner, so the owner of a new file there is trusted too.
#[cfg(target_os = "linux")]
fn is_ours(directory: &Path, home: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let owner = |file: std::fs::Metadata| file.uid();
    let of_new_file = || tempfile::tempfile_in(home).and_then(|file| file.metadata()).map(owner).ok();
    let trusted = |uid| uid == 0 || uid == rustix::process::geteuid().as_raw() || Some(uid) == of_new_file();
    directory.symlink_metadata().map(owner).is_ok_and(trusted)
}

#[cfg(not(target_os = "linux"))]
fn is_ours(_: &Path, _: &Path) -> bool {
    true
}

/// The whole saves in a directory, newest first, and a sentence on each of the others.
pub fn list(home: &Path) -> (Vec<Save>, Vec<String>) {
    let (mut whole, mut broken) = (Vec::new(), Vec::new());
    let entries = std::fs::read_dir(home).into_iter().flatten().flatten();
    for directory in entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"step-")).map(|it| it.path()) {
        let ours =
            || is_ours(&directory, home).then_some(()).ok_or("it belongs to another user, and could run their code");
        match Save::open(&directory).and_then(|save| Ok(ours().map(|()| save)?)) {
            Ok(save) if save.is_held() => {
                broken.push(format!("{} is not resumed from: the run that made it is still going", directory.display()))
            }
            Ok(save) => whole.push(save),
            Err(reason) => broken.push(format!("{} is not resumed from: {reason}", directory.display())),
        }
    }
    whole.sort_by(|a, b| b.unix_time.total_cmp(&a.unix_time));
    (whole, broken)
}
