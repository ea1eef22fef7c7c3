//! Following a path as the kernel would, but through the job's own view of the files.

use super::files::{Files, Place, error};
use super::tracee::Tracee;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// As in the kernel.
const MAX_LINKS: usize = 40;

pub struct Resolved {
    /// Absolute, with no symbolic link in it but perhaps the last part.
    pub path: PathBuf,
    /// True if the kernel would reach the same place from the path that the job gave.
    pub is_unchanged: bool,
}

pub fn resolve(files: &Files, tracee: Tracee, base: i32, text: &[u8], follows: bool) -> io::Result<Resolved> {
    let mut resolved = Resolved { path: "/".into(), is_unchanged: true };
    if !text.starts_with(b"/") {
        let real = tracee.link_to(base).read_link().map_err(|_| error(libc::EBADF))?;
        resolved.path = files.as_seen(&real).inspect(|_| resolved.is_unchanged = false).unwrap_or(real);
        if resolved.path.is_relative() {
            return Err(error(libc::ENOTDIR));
        }
    }
    let (mut rest, mut links) = (parts(text), 0);
    while let Some(part) = rest.pop() {
        match &part[..] {
            b"" | b"." => continue,
            b".." => _ = resolved.path.pop(),
            // `/proc/self` must mean the job's process, and not the tracer.
            b"self" | b"thread-self" if resolved.path == Path::new("/proc") && (follows || !rest.is_empty()) => {
                resolved.path.push(tracee.0.to_string())
            }
            name => resolved.path.push(OsStr::from_bytes(name)),
        }
        if let Some(seen) = files.as_seen(&resolved.path) {
            resolved = Resolved { path: seen, is_unchanged: false };
        }
        let place = files.locate(&resolved.path);
        resolved.is_unchanged &= place.path() == resolved.path;
        if rest.is_empty() && !follows {
            break;
        }
        // Only the last part may be missing, though a slash may follow it.
        let is_last = rest.iter().all(Vec::is_empty);
        match link_target(&place, !is_last) {
            Ok(Some(_)) if links == MAX_LINKS => return Err(error(libc::ELOOP)),
            Ok(Some(target)) => {
                links += 1;
                resolved.path = if target.is_absolute() { "/".into() } else { parent(&resolved.path) };
                rest.extend(parts(target.as_os_str().as_bytes()));
            }
            Err(error) if !is_last => return Err(error),
            _ => {}
        }
    }
    Ok(resolved)
}

fn parent(path: &Path) -> PathBuf {
    path.parent().unwrap_or(path).to_owned()
}

/// Splits a path into its components, last first.
fn parts(text: &[u8]) -> Vec<Vec<u8>> {
    text.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec).collect()
}

fn link_target(place: &Place, must_be_directory: bool) -> io::Result<Option<PathBuf>> {
    let kind = place.path().symlink_metadata()?.file_type();
    if !kind.is_symlink() {
        return if must_be_directory && !kind.is_dir() { Err(error(libc::ENOTDIR)) } else { Ok(None) };
    }
    let target = place.path().read_link()?;
    // A link in `/proc` may lead to a pipe or a removed file, which only the kernel can follow.
    let file = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let is_named = !place.path().starts_with("/proc") || (target.is_absolute() && file(&target) == file(place.path()));
    Ok(is_named.then_some(target))
}
