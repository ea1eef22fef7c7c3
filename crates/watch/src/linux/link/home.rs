//! This user's private directory on this machine, which holds the agent's code and each run's link.

use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

include!(concat!(env!("OUT_DIR"), "/agent.rs"));

/// A socket's whole path must fit in 108 bytes.
const MAX_BASE: usize = 50;

/// A younger directory may be one whose watcher has yet to lock it.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// Finds a private, writable directory. Existing is not enough, since a read-only image may contain it.
pub fn find() -> io::Result<PathBuf> {
    let usable = |base: &PathBuf| {
        base.is_absolute() && base.as_os_str().len() <= MAX_BASE && !base.to_string_lossy().contains(':')
    };
    // /tmp comes first: a cluster's TMPDIR may be on a network, where an agent's look for requests could block.
    let mut bases = ["/tmp".into(), std::env::temp_dir(), "/dev/shm".into()].into_iter().filter(usable);
    let home = bases.find_map(|base| private_in(&base));
    home.ok_or_else(|| io::Error::other("no private directory can be made in /tmp, TMPDIR or /dev/shm"))
}

fn private_in(base: &Path) -> Option<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let home = base.join(format!("memwarden-{uid}"));
    let _ = DirBuilder::new().mode(0o700).create(&home);
    // Code is run from here, so another user's directory or link of that name must not be trusted.
    let private = home.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == uid && it.mode() & 0o777 == 0o700);
    (private && rustix::fs::access(&home, rustix::fs::Access::WRITE_OK).is_ok()).then_some(home)
}

/// A random part for the agent's directory name. The job may carry its `PYTHONPATH` to a node where that directory is
/// missing, as `srun` does. A name that can't be guessed keeps another user there from putting code in its place.
fn secret(home: &Path) -> io::Result<String> {
    let path = home.join("secret");
    let fresh = || symlink(format!("{:016x}", RandomState::new().hash_one(())), &path);
    // Of two runs that start together, one makes it and both read it.
    let secret = std::fs::read_link(&path).or_else(|_| {
        let made = fresh();
        std::fs::read_link(&path).map_err(|error| made.err().unwrap_or(error))
    })?;
    Ok(secret.to_string_lossy().into_owned())
}

/// The agent's directory is shared between runs, so that its compiled files are too.
pub fn install_agent(home: &Path) -> io::Result<PathBuf> {
    let agent = home.join(format!("agent-{DIGEST}-{}", secret(home)?));
    for (name, source) in FILES {
        let path = agent.join(name);
        if !path.metadata().is_ok_and(|metadata| metadata.len() == source.len() as u64) {
            std::fs::create_dir_all(path.parent().unwrap_or(&agent))?;
            let draft = path.with_extension(unique_name());
            std::fs::write(&draft, source)?;
            std::fs::rename(draft, path)?;
        }
    }
    Ok(agent)
}

/// One of the files that the executable carries. It stays after the run, for processes that outlive their watcher.
pub fn installed_file(name: &str) -> io::Result<PathBuf> {
    Ok(install_agent(&find()?)?.join(name))
}

pub fn new_run_directory(home: &Path) -> io::Result<(PathBuf, File)> {
    let directory = home.join(format!("run-{}", unique_name()));
    DirBuilder::new().mode(0o700).create(&directory)?;
    hold(&directory).map(|lock| (directory, lock))
}

/// A private directory that is removed on drop, or by a later run if its owner is killed.
pub struct Scratch(PathBuf, #[expect(dead_code, reason = "it holds the lock")] File);

impl Scratch {
    pub fn create() -> io::Result<Self> {
        new_run_directory(&find()?).map(|(path, lock)| Self(path, lock))
    }

    pub fn create_in(base: &Path) -> io::Result<Self> {
        let home = private_in(base).ok_or(io::ErrorKind::PermissionDenied)?;
        remove_abandoned(&home);
        new_run_directory(&home).map(|(path, lock)| Self(path, lock))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// Containers that share a directory can have the same process ids.
fn unique_name() -> String {
    let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    format!("{}-{nanoseconds:x}", std::process::id())
}

pub fn hold(directory: &Path) -> io::Result<File> {
    File::open(directory).inspect(|file| _ = file.try_lock_shared())
}

pub fn remove_abandoned(home: &Path) {
    for entry in std::fs::read_dir(home).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
        if entry.file_name().as_encoded_bytes().starts_with(b"run-")
            && age.is_some_and(|age| age > ABANDONED_AFTER)
            && File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok())
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
