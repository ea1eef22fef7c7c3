//! Containing a job in namespaces: a temporary overlay of the file system, and an empty network. Neither needs root.
//!
//! Every mount is first made read-only, so a directory that can't be overlaid is safe all the same.

use anyhow::Context;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change, mount_remount};
use std::collections::BTreeSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// This file marks a directory as the tmpfs that holds the layers.
const MARKER: &str = "rehearsal";
/// If a directory has more subdirectories than this, as a cluster's `/home` may, only those that the job is known to
/// use are overlaid.
const MAX_OVERLAYS_IN_DIRECTORY: usize = 64;
const KERNELS_OWN: [&str; 3] = ["/proc", "/sys", "/dev"];
const SHARED_MEMORY: &str = "/dev/shm";

/// Where the job's changes to files are kept, in memory.
pub fn layers(directory: &Path) -> PathBuf {
    directory.join("layers")
}

/// The bytes in use in the layers' tmpfs, or zero if `mount` is any other file system.
pub fn bytes_in(mount: &Path) -> u64 {
    let is_own = |_: &_| mount.join(MARKER).exists();
    rustix::fs::statvfs(mount).ok().filter(is_own).map_or(0, |it| (it.f_blocks - it.f_bfree) * it.f_frsize)
}

fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: the call takes an integer.
    if unsafe { libc::unshare(flags) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A path that goes on naming the directory after something has been mounted over it.
struct Held(OwnedFd);

impl Held {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// An unprivileged remount must repeat the flags that the mount has.
fn remount(point: &Path, extra: MountFlags) -> io::Result<()> {
    let kept = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let flags = MountFlags::from_bits_truncate((rustix::fs::statvfs(point)?.f_flag & kept).bits() as u32);
    Ok(mount_remount(point, MountFlags::BIND | flags | extra, "")?)
}

fn mount_tmpfs(at: &Path, bytes: u64) -> io::Result<Held> {
    std::fs::create_dir_all(at)?;
    mount("tmpfs", at, "tmpfs", MountFlags::empty(), CString::new(format!("size={bytes},mode=700"))?.as_c_str())?;
    Held::open(at)
}

/// The existing directories that the job is known to use.
fn named_directories(command: &[String]) -> BTreeSet<PathBuf> {
    let variables = std::env::vars_os().filter_map(|(_, value)| value.into_string().ok());
    let words = command.iter().flat_map(|word| word.split(['=', ' '])).map(str::to_owned);
    let paths = words.chain(variables.filter(|it| it.starts_with('/'))).chain([".".to_owned()]);
    let nearest =
        |path: String| Path::new(&path).ancestors().filter_map(|it| it.canonicalize().ok()).find(|it| it.is_dir());
    paths.filter_map(nearest).collect()
}

/// Chooses where to mount overlays. An overlay can't cover another mount, and without root it can't copy up another
/// user's directory.
fn overlay_points(
    directory: &Path,
    mounts: &[PathBuf],
    named: &BTreeSet<PathBuf>,
    is_root: bool,
    out: &mut Vec<PathBuf>,
) {
    let is_below = |path: &Path| path != directory && path.starts_with(directory);
    let is_foreign = |path: &Path| {
        let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        path.metadata().is_ok_and(|it| (it.uid(), it.gid()) != own)
    };
    let leads_to_own = |path: &&PathBuf| rustix::fs::access(*path, rustix::fs::Access::WRITE_OK).is_ok();
    let blocked =
        || named.iter().filter(leads_to_own).flat_map(|it| it.ancestors()).any(|it| is_below(it) && is_foreign(it));
    if directory.parent().is_some() && !mounts.iter().any(|it| is_below(it)) {
        out.push(directory.to_owned());
        if is_root || !blocked() {
            return;
        }
    }
    let is_needed = |child: &PathBuf| named.iter().chain(mounts).any(|it| it.starts_with(child));
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut children: BTreeSet<_> =
        entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()).collect();
    if children.len() > MAX_OVERLAYS_IN_DIRECTORY || out.last().is_some_and(|it| it == directory) {
        children.retain(is_needed);
    }
    // A directory that can be entered may not be listable.
    children.extend(
        named.iter().flat_map(|it| it.ancestors()).filter(|it| it.parent() == Some(directory)).map(Path::to_owned),
    );
    for child in children.iter().filter(|it| !KERNELS_OWN.iter().any(|own| *it == Path::new(own))) {
        overlay_points(child, mounts, named, is_root, out);
    }
}

fn overlay(point: &Path, lower: &Held, layers: &Path, is_root: bool) -> io::Result<()> {
    let [upper, work] = ["upper", "work"].map(|name| layers.join(name));
    std::fs::create_dir_all(&upper).and(std::fs::create_dir(&work))?;
    std::fs::set_permissions(&upper, lower.path().metadata()?.permissions())?;
    let places = format!("lowerdir={},upperdir={},workdir={}", lower.path().display(), upper.display(), work.display());
    let with = |extra: &str| -> io::Result<()> {
        Ok(mount("overlay", point, "overlay", MountFlags::empty(), CString::new(places.clone() + extra)?.as_c_str())?)
    };
    // These let a directory be renamed or replaced, and older kernels lack them.
    with(if is_root { ",redirect_dir=on" } else { ",userxattr" }).or_else(|_| with(""))
}

fn raise_loopback() -> io::Result<()> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: a zeroed request is a valid one, and the kernel only reads it.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Contains this process, which must have one thread, and all that it starts.
pub fn enter(
    layers: &Path,
    writable: &[PathBuf],
    command: &[String],
    is_online: bool,
    spare_bytes: u64,
) -> anyhow::Result<()> {
    // Look at the directories before listing the mounts, since that triggers any automounts.
    let (named, working_directory) = (named_directories(command), std::env::current_dir()?);
    let (mounts, mut points) = (memwarden_sensors::mount_points()?, Vec::new());
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let flags = libc::CLONE_NEWNS | libc::CLONE_NEWIPC | if is_online { 0 } else { libc::CLONE_NEWNET };
    let is_root = unshare(flags).is_ok();
    overlay_points(Path::new("/"), &mounts, &named, is_root, &mut points);
    if !is_root {
        unshare(flags | libc::CLONE_NEWUSER).context("no user namespace")?;
        for (file, text) in [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("{uid} {uid} 1")),
            ("gid_map", format!("{gid} {gid} 1")),
        ] {
            std::fs::write(format!("/proc/self/{file}"), text).context("no user namespace")?;
        }
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("its mounts can't be made private")?;
    for point in mounts.iter().filter(|it| !it.starts_with("/proc")) {
        // A failure is harmless if the mount can't be reached from here, since the job can't reach it either.
        if let Err(error) = remount(point, MountFlags::RDONLY)
            && rustix::fs::statvfs(point).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY))
        {
            return Err(error).with_context(|| format!("{} can't be made read-only", point.display()));
        }
    }
    let hold = |paths: &[PathBuf]| -> Vec<_> {
        paths.iter().filter_map(|it| Some((it.clone(), Held::open(it).ok()?))).collect()
    };
    points.push(SHARED_MEMORY.into());
    let (lowers, kept) = (hold(&points), hold(writable));
    let reopen = || -> io::Result<()> {
        for (point, held) in &kept {
            mount_bind(held.path(), point)?;
            remount(point, MountFlags::empty())?;
        }
        Ok(())
    };
    reopen().context("no writable directory")?;
    // The two are kept apart, since shared memory counts against the job and files on disk don't.
    let files = mount_tmpfs(layers, spare_bytes / 2).context("no tmpfs")?;
    let shared = mount_tmpfs(&layers.join("shm"), spare_bytes).context("no tmpfs")?;
    std::fs::File::create(layers.join(MARKER))?;
    let mut any = false;
    for (index, (point, lower)) in lowers.iter().enumerate() {
        let base = if point == Path::new(SHARED_MEMORY) { &shared } else { &files };
        let mounted = overlay(point, lower, &base.path().join(index.to_string()), is_root);
        any |= mounted.inspect_err(|error| log::debug!("{} stays read-only: {error}", point.display())).is_ok();
    }
    anyhow::ensure!(any, "no overlay file system");
    reopen().context("no writable directory")?;
    mount_bind(files.path(), layers).or_else(|_| rustix::mount::mount_bind_recursive(files.path(), layers))?;
    for device in
        std::fs::read_dir("/dev")?.flatten().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"nvidia"))
    {
        let _ = mount_bind("/dev/null", device.path());
    }
    if !is_online {
        raise_loopback().context("no loopback")?;
    }
    Ok(std::env::set_current_dir(working_directory)?)
}
