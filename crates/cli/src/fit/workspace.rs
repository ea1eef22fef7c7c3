//! The directories of one `fit`: its scratch space, and a cache that outlasts it. No real run reads either.

use super::nvidia_smi;
use memwarden_watch::{STANDIN_LIBRARY, Scratch, UNTRACED_LIBRARY};
use rustix::fs::StatVfsMountFlags;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// The stand-in library is installed under each of these names.
const LIBRARY_NAMES: [&str; 3] = ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"];
const MAX_CACHE_BYTES: u64 = 10 << 30;
/// The magic numbers of tmpfs and ramfs, which keep their files in memory.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

pub struct Workspace {
    scratch: Scratch,
    shared_memory: Option<Scratch>,
    /// The cache has one subdirectory for each kind of entry, such as downloads.
    pub cache: PathBuf,
}

fn allows_programs(path: &Path) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

fn cache_home() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let home = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("memwarden");
    DirBuilder::new().recursive(true).mode(0o700).create(&home).ok()?;
    rustix::fs::access(&home, rustix::fs::Access::WRITE_OK).ok()?;
    home.canonicalize().ok().filter(|it| allows_programs(it))
}

impl Workspace {
    pub fn create() -> anyhow::Result<Self> {
        let cache = cache_home();
        // The job's files go here, and so do libraries that it loads.
        let candidates = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into()].into_iter().chain(cache.clone());
        let mut bases: Vec<_> = candidates.filter_map(|it| it.canonicalize().ok()).collect();
        bases.retain(|it| allows_programs(it) && !it.to_string_lossy().contains([':', ' ']));
        bases.sort_by_key(|it| rustix::fs::statfs(it).is_ok_and(|it| IN_MEMORY.contains(&(it.f_type as u32))));
        let none = "a rehearsal needs a writable directory that is not mounted noexec; name one with TMPDIR";
        let scratch = bases.iter().find_map(|it| Scratch::create_in(it).ok()).ok_or_else(|| anyhow::anyhow!(none))?;
        let shared_memory = Path::new("/dev/shm").canonicalize().and_then(|it| Scratch::create_in(&it)).ok();
        let cache = cache.as_deref().unwrap_or(scratch.path()).join("fit");
        let workspace = Self { scratch, shared_memory, cache };
        workspace.install()?;
        Ok(workspace)
    }

    fn install(&self) -> io::Result<()> {
        self.libraries(true)
            .iter()
            .zip([STANDIN_LIBRARY, UNTRACED_LIBRARY])
            .try_for_each(|(it, bytes)| std::fs::write(it, bytes))?;
        LIBRARY_NAMES[1..].iter().try_for_each(|name| symlink(LIBRARY_NAMES[0], self.path().join(name)))?;
        std::fs::create_dir(self.programs())?;
        symlink(std::env::current_exe()?, self.programs().join(nvidia_smi::NAME))?;
        ["downloads", "triton"].iter().try_for_each(|kind| std::fs::create_dir_all(self.cache.join(kind)))
    }

    pub fn path(&self) -> &Path {
        self.scratch.path()
    }

    /// Returns the libraries to preload into the job.
    pub fn libraries(&self, has_gpu: bool) -> Vec<PathBuf> {
        let names = has_gpu.then_some(LIBRARY_NAMES[0]).into_iter().chain(["libmemwarden-untraced.so"]);
        names.map(|name| self.path().join(name)).collect()
    }

    pub fn programs(&self) -> PathBuf {
        self.path().join("bin")
    }

    /// What the job puts in `/dev/shm` must really be in memory, since it counts in the host's need.
    pub fn shared_memory(&self) -> &Path {
        self.shared_memory.as_ref().unwrap_or(&self.scratch).path()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        trim(&self.cache, MAX_CACHE_BYTES);
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path())
}

fn disk_bytes(path: &Path) -> u64 {
    let Ok(own) = path.symlink_metadata() else { return 0 };
    own.blocks() * 512 + if own.is_dir() { entries(path).map(|it| disk_bytes(&it)).sum() } else { 0 }
}

/// Deletes the least recently used entries, until the cache is within `max_bytes`.
fn trim(cache: &Path, max_bytes: u64) {
    let mut things: Vec<_> = entries(cache).flat_map(|kind| entries(&kind)).collect();
    things.sort_by_cached_key(|it| std::cmp::Reverse(it.symlink_metadata().and_then(|it| it.modified()).ok()));
    let mut bytes = 0;
    for thing in things {
        bytes += disk_bytes(&thing);
        if bytes > max_bytes {
            let _ = std::fs::remove_file(&thing).or_else(|_| std::fs::remove_dir_all(&thing));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, SystemTime};

    #[test]
    fn a_full_cache_loses_what_was_used_longest_ago() {
        let cache = Scratch::create().unwrap();
        std::fs::create_dir(cache.path().join("downloads")).unwrap();
        let file = |age: u64| cache.path().join(format!("downloads/{age}"));
        for age in [3, 1, 2] {
            std::fs::write(file(age), vec![1; 1 << 20]).unwrap();
            let time = SystemTime::now() - Duration::from_secs(age);
            std::fs::File::open(file(age)).unwrap().set_modified(time).unwrap();
        }
        trim(cache.path(), 5 << 19);
        assert_eq!([1, 2, 3].map(|age| file(age).exists()), [true, true, false]);
    }
}
