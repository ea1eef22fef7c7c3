//! Setting a job up to spill: the library to preload, and the control file that its processes share.

use super::super::link::{Scratch, installed_file};
use super::control::{Control, VARIABLE};
use super::{directory, programs};
use memwarden_judge::common::size::format_size;
use memwarden_sensors::{Host, Reading};
use rustix::fs::StatVfsMountFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

const LIBRARY: &str = "libmemwarden-spill.so";
/// For tests: every block spills, whatever the limit.
const ALWAYS_VARIABLE: &str = "MEMWARDEN_SPILL_ALWAYS";
/// The library's smallest file.
const MIN_ROOM_BYTES: u64 = 1 << 20;

pub struct SpillOptions<'a> {
    pub directory: Option<&'a Path>,
    pub max_bytes: Option<u64>,
    pub command: &'a [OsString],
}

pub struct Spill {
    pub(super) control: &'static Control,
    pub directory: PathBuf,
    pub(super) library: PathBuf,
    /// Why the command itself won't load the library, though what it starts may.
    pub warning: Option<String>,
    scratch: Scratch,
    /// The library checks this lock to tell whether the watcher is alive.
    _lock: File,
}

impl Spill {
    /// The error says why the job can't spill.
    pub fn prepare(options: &SpillOptions, host: &mut Host) -> Result<Self, String> {
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            return Err("it is built only for x86-64 and ARM64".to_owned());
        }
        if let Some(sanitizer) = programs::preloaded_sanitizer() {
            return Err(format!("{sanitizer} must come first in LD_PRELOAD, and so must the library that spills"));
        }
        let reading = host.read().map_err(|error| error.to_string())?;
        let usage_file = host.usage_file().ok_or("this kernel does not say what the cgroup's memory is used for")?;
        let directory = directory::choose(options.directory, reading.limit_bytes)?;
        let free = directory::free_bytes(&directory);
        let keep_free = directory::bytes_to_keep_free(free, reading.limit_bytes);
        if free - keep_free < MIN_ROOM_BYTES {
            return Err(format!("{} ({} free)", directory::full_disk(&directory), format_size(free)));
        }
        let spill = Self::create(directory, options).map_err(|error| error.to_string())?;
        let control = spill.control;
        control.keep_free_bytes.store(keep_free, Relaxed);
        control.first_room_bytes.store(free - keep_free, Relaxed);
        control.max_bytes.store(options.max_bytes.unwrap_or(u64::MAX), Relaxed);
        control.always.store(std::env::var_os(ALWAYS_VARIABLE).is_some().into(), Relaxed);
        control.set_usage_file(usage_file.as_os_str().as_bytes());
        spill.set_limit(&reading, None);
        Ok(spill)
    }

    fn create(directory: PathBuf, options: &SpillOptions) -> io::Result<Self> {
        let (library, scratch) = (installed_file(LIBRARY)?, Scratch::create()?);
        let is_noexec = rustix::fs::statvfs(&library)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        if is_noexec || library.as_os_str().as_bytes().contains(&b' ') {
            let why = if is_noexec { "its file system is mounted noexec" } else { "its path has a space" };
            return Err(io::Error::other(format!("{} can't be preloaded: {why}", library.display())));
        }
        let path = control_path(&scratch);
        let mut file = File::options().read(true).write(true).create_new(true).open(&path)?;
        // Write the zeros out, since a store into a hole would raise SIGBUS on a full disk.
        file.write_all(&vec![0; size_of::<Control>()])?;
        file.try_lock()?;
        let (both, shared) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the mapping is never removed, and any bytes are a valid `Control`, all of whose fields are atomic.
        let control: &Control =
            unsafe { &*mmap(std::ptr::null_mut(), size_of::<Control>(), both, shared, &file, 0)?.cast() };
        if !(control.directory.set(directory.as_os_str().as_bytes())
            && control.own_path.set(path.as_os_str().as_bytes()))
        {
            return Err(io::Error::other("the directory's path is too long"));
        }
        let warning = options.command.first().and_then(|program| programs::why_not_preloaded(program));
        Ok(Self { control, directory, library, warning, scratch, _lock: file })
    }

    /// `others_bytes` is what the kernel counts and a declared limit does not.
    pub(super) fn set_limit(&self, reading: &Reading, others_bytes: Option<u64>) {
        // The machine's figure has the kernel's memory in it already.
        let kernel_bytes = if &*reading.limit_source == "machine" { 0 } else { reading.kernel_bytes };
        self.control.usage_offset.store(others_bytes.map_or(kernel_bytes as i64, |bytes| -(bytes as i64)), Relaxed);
        self.control.limit_bytes.store(reading.limit_bytes, Relaxed);
    }

    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let own = std::env::var_os("LD_PRELOAD").filter(|own| !own.is_empty());
        let preloaded: Vec<_> = [self.library.clone().into()].into_iter().chain(own).collect();
        let mut variables = vec![
            ("LD_PRELOAD", preloaded.join(OsStr::new(":"))),
            (VARIABLE.to_str().unwrap_or_default(), control_path(&self.scratch).into()),
        ];
        // mimalloc, which Arrow uses, would ask for 1 GiB at once, and so all of that would spill or none.
        let reserve = "MIMALLOC_ARENA_RESERVE";
        variables.extend(std::env::var_os(reserve).is_none().then(|| (reserve, "32MiB".into())));
        variables
    }

    /// Whether `/proc` would give one of the spill's files this path.
    pub(super) fn may_own(&self, file: &Path) -> bool {
        let name = file.file_name().map_or(&[][..], OsStrExt::as_bytes);
        let is_unnamed = (name.starts_with(b"#") || name.starts_with(b".memwarden-")) && name.ends_with(b" (deleted)");
        is_unnamed && file.parent() == Some(&self.directory)
    }

    /// What each process has spilled and not freed.
    pub fn held(&self) -> BTreeMap<u32, u64> {
        self.control.slots().map(|slot| (slot.pid.load(Relaxed), slot.spilled_bytes())).collect()
    }

    /// Call it when the job ends. Processes that it left running may go on spilling, and won't warn of a lost watcher.
    pub fn close(&self) {
        self.control.knows_watcher_is_gone.store(1, Relaxed);
        let _ = std::fs::remove_dir_all(self.scratch.path());
    }
}

fn control_path(scratch: &Scratch) -> PathBuf {
    scratch.path().join("spill")
}
