//! What is done with each system call that the filter stops.

use super::files::{Files, Place, error};
use super::network::{self, Network};
use super::paths::{self, Resolved};
use super::tracee::Call;
use libc::{AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW};
use libc::{O_ACCMODE, O_CREAT, O_EXCL, O_NOFOLLOW, O_PATH, O_RDONLY, O_RDWR, O_TMPFILE, O_TRUNC, O_WRONLY};
use rustix::fs::{Access, RenameFlags, access};
use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

/// This path does not exist, and is redirected to one that does. Finding it proves that redirection works.
pub const PROBE: &[u8] = b"/proc/memwarden-probe";
const SYS_FCHMODAT2: i64 = 452;
/// A Unix socket's address is its family, and then a path of up to this many bytes.
const FAMILY_BYTES: usize = 2;
const MAX_SOCKET_PATH_BYTES: usize = 107;

/// Which arguments name a file.
#[derive(Clone, Copy)]
pub struct Name {
    base: Option<usize>,
    path: usize,
    follows: Follows,
}

/// Whether a symbolic link in the last place is followed.
#[derive(Clone, Copy)]
enum Follows {
    Always,
    Never,
    /// `Unless` follows it unless this argument has `AT_SYMLINK_NOFOLLOW`. `If` does only with `AT_SYMLINK_FOLLOW`.
    Unless(usize),
    If(usize),
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// With the argument that holds its flags. `creat` has none.
    Open(Name, Option<usize>),
    Examine(Name),
    Enter(Name),
    Create(Name),
    Truncate(Name),
    /// Changes a file's mode, owner, times or extended attributes.
    Describe(Name),
    DescribeOpen,
    /// With the argument that may have `AT_REMOVEDIR`.
    Remove(Name, Option<usize>),
    #[cfg(target_arch = "x86_64")]
    RemoveDirectory(Name),
    Rename(Name, Name, Option<usize>),
    Link(Name, Name),
    WorkingDirectory,
    Map,
    Bind,
    Connect,
    /// A datagram may name its receiver: in an argument, or in a header.
    SendTo,
    SendMessage,
    OwnAddress,
    Signal,
}

pub fn kind(number: i64) -> Option<Kind> {
    use Follows::{Always, If, Never, Unless};
    use Kind::{Create, Describe, Examine, Link, Open, Remove, Rename};
    let plain = |path, follows| Name { base: None, path, follows };
    let at = |base, follows| Name { base: Some(base), path: base + 1, follows };
    Some(match number {
        libc::SYS_openat => Open(at(0, Always), Some(2)),
        libc::SYS_newfstatat | libc::SYS_faccessat2 => Examine(at(0, Unless(3))),
        libc::SYS_statx => Examine(at(0, Unless(2))),
        libc::SYS_execveat => Examine(at(0, Unless(4))),
        libc::SYS_faccessat => Examine(at(0, Always)),
        libc::SYS_readlinkat => Examine(at(0, Never)),
        libc::SYS_execve | libc::SYS_statfs | libc::SYS_getxattr | libc::SYS_listxattr => Examine(plain(0, Always)),
        libc::SYS_lgetxattr | libc::SYS_llistxattr => Examine(plain(0, Never)),
        libc::SYS_inotify_add_watch => Examine(plain(1, Always)),
        libc::SYS_chdir => Kind::Enter(plain(0, Always)),
        libc::SYS_mkdirat | libc::SYS_mknodat => Create(at(0, Never)),
        libc::SYS_symlinkat => Create(at(1, Never)),
        libc::SYS_truncate => Kind::Truncate(plain(0, Always)),
        libc::SYS_fchmodat => Describe(at(0, Always)),
        SYS_FCHMODAT2 | libc::SYS_utimensat => Describe(at(0, Unless(3))),
        libc::SYS_fchownat => Describe(at(0, Unless(4))),
        libc::SYS_setxattr | libc::SYS_removexattr => Describe(plain(0, Always)),
        libc::SYS_lsetxattr | libc::SYS_lremovexattr => Describe(plain(0, Never)),
        libc::SYS_fchmod | libc::SYS_fchown | libc::SYS_fsetxattr | libc::SYS_fremovexattr => Kind::DescribeOpen,
        libc::SYS_unlinkat => Remove(at(0, Never), Some(2)),
        RENAMEAT => Rename(at(0, Never), at(2, Never), None),
        libc::SYS_renameat2 => Rename(at(0, Never), at(2, Never), Some(4)),
        libc::SYS_linkat => Link(at(0, If(4)), at(2, Never)),
        libc::SYS_getcwd => Kind::WorkingDirectory,
        libc::SYS_mmap => Kind::Map,
        libc::SYS_bind => Kind::Bind,
        libc::SYS_connect => Kind::Connect,
        libc::SYS_sendto => Kind::SendTo,
        libc::SYS_sendmsg => Kind::SendMessage,
        libc::SYS_getsockname => Kind::OwnAddress,
        libc::SYS_kill => Kind::Signal,
        #[cfg(target_arch = "x86_64")]
        _ => match number {
            libc::SYS_open => Open(plain(0, Always), Some(1)),
            libc::SYS_creat => Open(plain(0, Always), None),
            libc::SYS_stat | libc::SYS_access => Examine(plain(0, Always)),
            libc::SYS_lstat | libc::SYS_readlink => Examine(plain(0, Never)),
            libc::SYS_mkdir | libc::SYS_mknod => Create(plain(0, Never)),
            libc::SYS_symlink => Create(plain(1, Never)),
            libc::SYS_chmod | libc::SYS_chown | libc::SYS_utime | libc::SYS_utimes => Describe(plain(0, Always)),
            libc::SYS_lchown => Describe(plain(0, Never)),
            libc::SYS_futimesat => Describe(at(0, Always)),
            libc::SYS_unlink => Remove(plain(0, Never), None),
            libc::SYS_rmdir => Kind::RemoveDirectory(plain(0, Never)),
            libc::SYS_rename => Rename(plain(0, Never), plain(1, Never), None),
            libc::SYS_link => Link(plain(0, Never), plain(1, Never)),
            _ => return None,
        },
        #[cfg(not(target_arch = "x86_64"))]
        _ => return None,
    })
}

/// The `libc` crate lacks its number for ARM64.
const RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

pub enum Decision {
    /// Run the call, with its arguments as they now are.
    Run,
    Answer(i64),
}

pub struct Redirector {
    pub files: Files,
    pub network: Network,
    /// A directory of the rehearsal's own, with a short path.
    pub links: PathBuf,
    /// Every process that the job has ever had.
    pub processes: HashSet<i32>,
}

fn base(call: &Call, name: Name) -> i32 {
    name.base.map_or(AT_FDCWD, |index| call.arguments[index] as i32)
}

/// Reads a call's path. It is empty if the call acts on its descriptor.
fn text(call: &Call, name: Name) -> io::Result<Vec<u8>> {
    if call.arguments[name.path] == 0 { Ok(Vec::new()) } else { call.tracee.read_text(call.arguments[name.path]) }
}

impl Redirector {
    pub fn decide(&mut self, call: &mut Call) -> io::Result<Decision> {
        let flags = |index: Option<usize>| index.map_or(0, |index| call.arguments[index] as i32);
        let done = |()| Decision::Answer(0);
        match kind(call.number).ok_or(error(libc::ENOSYS))? {
            Kind::Open(name, flags) => self.open(call, name, flags),
            Kind::Examine(name) => self.examine(call, name),
            // The job's working directory keeps its true path where it can.
            Kind::Enter(name) => self.redirect(call, name, |files, path| match files.locate(path) {
                place if place.path().is_dir() && path.is_dir() => Ok(path.to_owned()),
                _ => files.for_reading(path),
            }),
            Kind::Create(name) => self.redirect(call, name, Files::for_creating),
            Kind::Truncate(name) => {
                let keeps_contents = call.arguments[1] != 0;
                self.redirect(call, name, |files, path| for_writing(files, path, keeps_contents))
            }
            Kind::Describe(name) => self.describe(call, name),
            Kind::DescribeOpen => self.describe_open(call),
            Kind::Remove(name, index) => {
                let path = self.resolve(call, name)?.path;
                self.files.remove(&path, flags(index) & AT_REMOVEDIR != 0).map(done)
            }
            #[cfg(target_arch = "x86_64")]
            Kind::RemoveDirectory(name) => self.files.remove(&self.resolve(call, name)?.path, true).map(done),
            Kind::Rename(from, to, index) => {
                let (from, to) = (self.resolve(call, from)?.path, self.resolve(call, to)?.path);
                self.files.rename(&from, &to, RenameFlags::from_bits_retain(flags(index) as u32)).map(done)
            }
            Kind::Link(from, to) => self.link(call, from, to),
            Kind::WorkingDirectory => self.working_directory(call),
            Kind::Map => {
                if self.files.is_uncopied(&call.tracee.link_to(call.arguments[4] as i32)) {
                    let private = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
                    call.arguments[3] = call.arguments[3] & !(libc::MAP_TYPE as u64) | private as u64;
                }
                Ok(Decision::Run)
            }
            Kind::Bind => self.use_address(call, true),
            Kind::Connect => self.use_address(call, false),
            Kind::OwnAddress => self.own_address(call),
            Kind::SendTo => self.send_to(call),
            Kind::SendMessage => self.send_message(call),
            Kind::Signal => {
                let (target, signal) = (call.arguments[0] as i32, call.arguments[1]);
                let is_own = target == 0 || self.processes.contains(&target.saturating_abs());
                if is_own || signal == 0 { Ok(Decision::Run) } else { Err(error(libc::ESRCH)) }
            }
        }
    }

    fn resolve(&self, call: &Call, name: Name) -> io::Result<Resolved> {
        self.resolve_text(call, name, &text(call, name)?)
    }

    fn resolve_text(&self, call: &Call, name: Name, text: &[u8]) -> io::Result<Resolved> {
        let follows = match name.follows {
            Follows::Always => true,
            Follows::Never => false,
            Follows::Unless(index) => call.arguments[index] as i32 & AT_SYMLINK_NOFOLLOW == 0,
            Follows::If(index) => call.arguments[index] as i32 & AT_SYMLINK_FOLLOW != 0,
        };
        if text.is_empty() {
            return Err(error(libc::ENOENT));
        }
        paths::resolve(&self.files, call.tracee, base(call, name), text, follows)
    }

    /// Runs the call on the real path that `choose` gives for the job's.
    fn redirect(
        &mut self,
        call: &mut Call,
        name: Name,
        choose: impl FnOnce(&mut Files, &Path) -> io::Result<PathBuf>,
    ) -> io::Result<Decision> {
        let text = text(call, name)?;
        self.redirect_text(call, name, &text, choose)
    }

    fn redirect_text(
        &mut self,
        call: &mut Call,
        name: Name,
        text: &[u8],
        choose: impl FnOnce(&mut Files, &Path) -> io::Result<PathBuf>,
    ) -> io::Result<Decision> {
        let resolved = self.resolve_text(call, name, text)?;
        let real = choose(&mut self.files, &resolved.path)?;
        if !resolved.is_unchanged || real != resolved.path {
            let slash: &[u8] = if text.ends_with(b"/") { b"/" } else { b"" };
            call.replace(name.path, &[real.as_os_str().as_bytes(), slash].concat())?;
        }
        Ok(Decision::Run)
    }

    fn examine(&mut self, call: &mut Call, name: Name) -> io::Result<Decision> {
        match &text(call, name)?[..] {
            [] => Ok(Decision::Run),
            PROBE => call.replace(name.path, b"/").map(|()| Decision::Run),
            network::HTTP_PERMIT => {
                self.network.permit(call.tracee);
                Ok(Decision::Answer(0))
            }
            text => self.redirect_text(call, name, text, |files, path| Ok(files.for_examining(path))),
        }
    }

    fn open(&mut self, call: &mut Call, mut name: Name, index: Option<usize>) -> io::Result<Decision> {
        let mut flags = index.map_or(O_CREAT | O_WRONLY | O_TRUNC, |index| call.arguments[index] as i32);
        let (creates, is_exclusive) = (flags & O_CREAT != 0, flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL);
        if flags & O_NOFOLLOW != 0 || is_exclusive {
            name.follows = Follows::Never;
        }
        let decision = self.redirect(call, name, |files, path| {
            let (place, writes) = (files.locate(path), flags & O_ACCMODE != O_RDONLY || flags & O_TRUNC != 0);
            // The rehearsal must not open a real GPU.
            if path.as_os_str().as_bytes().starts_with(b"/dev/nvidia") {
                return Ok("/dev/null".into());
            } else if flags & O_PATH != 0 || !(writes || creates) {
                return files.for_reading(path);
            } else if flags & O_TMPFILE == O_TMPFILE {
                return files.for_changing(path);
            }
            match (place.path().symlink_metadata(), &place) {
                (Err(_), _) if creates => files.for_creating(path),
                (Err(error), _) => Err(error),
                (Ok(_), _) if is_exclusive => Err(error(libc::EEXIST)),
                (Ok(file), Place::Original(origin))
                    if !writes || (flags & (O_ACCMODE | O_TRUNC) == O_RDWR && files.is_large(&file)) =>
                {
                    if writes {
                        access(origin, Access::WRITE_OK)?;
                        files.leave_uncopied(path, &file);
                    }
                    flags &= !(O_ACCMODE | O_CREAT);
                    Ok(origin.clone())
                }
                _ => for_writing(files, path, flags & O_TRUNC == 0),
            }
        })?;
        index.inspect(|index| call.arguments[*index] = call.arguments[*index] >> 32 << 32 | u64::from(flags as u32));
        Ok(decision)
    }

    /// Changes a file's metadata. Only a small regular file is copied for this; for other originals the call succeeds
    /// and does nothing.
    fn describe(&mut self, call: &mut Call, name: Name) -> io::Result<Decision> {
        if name.base.is_some() && text(call, name)?.is_empty() {
            return self.describe_open(call);
        }
        let path = self.resolve(call, name)?.path;
        match self.files.locate(&path) {
            Place::Original(origin) => {
                let file = origin.symlink_metadata()?;
                if !file.is_file() || self.files.is_large(&file) {
                    return Ok(Decision::Answer(0));
                }
                self.files.for_writing(&path, &origin, true)?;
            }
            Place::Direct(real) if !self.files.is_ours(&real) => return Ok(Decision::Answer(0)),
            _ => {}
        }
        self.redirect(call, name, |files, path| Ok(files.locate(path).path().to_owned()))
    }

    fn describe_open(&self, call: &Call) -> io::Result<Decision> {
        let real = call.tracee.link_to(call.arguments[0] as i32).read_link().map_err(|_| error(libc::EBADF))?;
        Ok(if self.files.is_ours(&real) { Decision::Run } else { Decision::Answer(0) })
    }

    fn link(&mut self, call: &mut Call, from: Name, to: Name) -> io::Result<Decision> {
        match self.files.locate(&self.resolve(call, from)?.path) {
            Place::Original(origin) => {
                self.files.link(&origin, &self.resolve(call, to)?.path).map(|()| Decision::Answer(0))
            }
            source => {
                call.replace(from.path, source.path().as_os_str().as_bytes())?;
                self.redirect(call, to, Files::for_creating)
            }
        }
    }

    fn working_directory(&self, call: &Call) -> io::Result<Decision> {
        let real = call.tracee.link_to(AT_FDCWD).read_link()?;
        let Some(seen) = self.files.as_seen(&real).filter(|_| real.exists()) else { return Ok(Decision::Run) };
        let text = [seen.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > call.arguments[1] {
            return Err(error(libc::ERANGE));
        }
        call.tracee.write(call.arguments[0], &text).map(|()| Decision::Answer(text.len() as i64))
    }

    fn use_address(&mut self, call: &mut Call, binds: bool) -> io::Result<Decision> {
        let (tracee, socket) = (call.tracee, call.arguments[0] as i32);
        let mut address = read_address(call, call.arguments[1], call.arguments[2])?;
        if let Some(to) = network::parse(&address).filter(|_| !network::is_udp(tracee, socket)) {
            let real =
                if binds { self.network.bind(tracee, socket, to.port()) } else { self.network.connect(tracee, to) };
            network::write(real?, &mut address);
            call.replace(1, &address)?;
        } else if let Some(real) = self.unix_address(call, &address, binds)? {
            call.replace(1, &real)?;
            call.arguments[2] = real.len() as u64 + 1;
        }
        Ok(Decision::Run)
    }

    fn own_address(&self, call: &Call) -> io::Result<Decision> {
        let Some(address) = self.network.own_address(call.tracee, call.arguments[0] as i32) else {
            return Ok(Decision::Run);
        };
        let room = call.tracee.read(call.arguments[2], 4)?.first_chunk().copied().map_or(0, u32::from_ne_bytes);
        call.tracee.write(call.arguments[1], &address[..address.len().min(room as usize)])?;
        call.tracee.write(call.arguments[2], &(address.len() as u32).to_ne_bytes()).map(|()| Decision::Answer(0))
    }

    fn send_to(&mut self, call: &mut Call) -> io::Result<Decision> {
        let address = read_address(call, call.arguments[4], call.arguments[5])?;
        if let Some(real) = self.unix_address(call, &address, false)?.filter(|it| !address.starts_with(it)) {
            call.replace(4, &real)?;
            call.arguments[5] = real.len() as u64 + 1;
        }
        Ok(Decision::Run)
    }

    /// A `msghdr` starts with the place and the length of its address.
    fn send_message(&mut self, call: &mut Call) -> io::Result<Decision> {
        let mut header = call.tracee.read(call.arguments[1], size_of::<libc::msghdr>())?;
        let [place, length] = [0, 1].map(|at| header.as_chunks().0.get(at).copied().map_or(0, u64::from_ne_bytes));
        let address = read_address(call, place, length)?;
        if let Some(real) = self.unix_address(call, &address, false)? {
            call.replace(1, &real)?;
            header[..8].copy_from_slice(&call.arguments[1].to_ne_bytes());
            header[8..12].copy_from_slice(&(real.len() as u32 + 1).to_ne_bytes());
            call.replace(1, &header)?;
        }
        Ok(Decision::Run)
    }

    /// Where a Unix socket really is. `None` for any address that is not a path.
    fn unix_address(&mut self, call: &Call, address: &[u8], binds: bool) -> io::Result<Option<Vec<u8>>> {
        let text = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes());
        let Some(text) = text.and_then(|it| it.split(|byte| *byte == 0).next()).filter(|it| !it.is_empty()) else {
            return Ok(None);
        };
        let path = paths::resolve(&self.files, call.tracee, AT_FDCWD, text, !binds)?.path;
        let in_use = |it: io::Error| if it.raw_os_error() == Some(libc::EEXIST) { error(libc::EADDRINUSE) } else { it };
        let real =
            if binds { self.files.for_creating(&path).map_err(in_use)? } else { self.files.for_examining(&path) };
        Ok(Some([&address[..FAMILY_BYTES], short_path(&real, &self.links).as_os_str().as_bytes()].concat()))
    }
}

fn read_address(call: &Call, place: u64, length: u64) -> io::Result<Vec<u8>> {
    let length = (length as u32 as usize).min(size_of::<libc::sockaddr_storage>());
    if place == 0 || length == 0 { Ok(Vec::new()) } else { call.tracee.read(place, length) }
}

/// A copy's path may be too long for a socket. A link to its directory then gives it a short one.
fn short_path(real: &Path, links: &Path) -> PathBuf {
    let long = real.parent().zip(real.file_name()).filter(|_| real.as_os_str().len() > MAX_SOCKET_PATH_BYTES);
    let Some((parent, name)) = long else { return real.to_owned() };
    let link = links.join(format!("{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(parent)));
    // It is there already if another socket has needed it.
    let _ = std::os::unix::fs::symlink(parent, &link);
    link.join(name)
}

fn for_writing(files: &mut Files, path: &Path, keeps_contents: bool) -> io::Result<PathBuf> {
    match files.locate(path) {
        Place::Original(origin) => match origin.symlink_metadata()?.file_type() {
            kind if kind.is_file() => {
                access(&origin, Access::WRITE_OK)?;
                files.for_writing(path, &origin, keeps_contents)
            }
            kind if kind.is_block_device() => Err(error(libc::EROFS)),
            // Terminals, `/dev/null` and named pipes keep nothing.
            _ => Ok(origin),
        },
        Place::Direct(real) if real.starts_with("/sys") || real.starts_with("/proc/sys") => Err(error(libc::EROFS)),
        place => Ok(place.path().to_owned()),
    }
}
