//! Programs that won't load the preloaded library.

use memwarden_judge::common::text::file_name;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

const INTERPRETER: u32 = 3;
const SET_ID: u32 = 0o6000;

pub fn preloaded_sanitizer() -> Option<String> {
    let preloaded = std::env::var("LD_PRELOAD").ok()?;
    preloaded.split([':', ' ']).map(file_name).find(|name| name.contains("asan")).map(str::to_owned)
}

pub fn why_not_preloaded(program: &OsStr) -> Option<String> {
    let path = find(program)?;
    let why = if is_static(&File::open(&path).ok()?)? {
        "is statically linked"
    } else if path.metadata().is_ok_and(|it| it.mode() & SET_ID != 0 && it.uid() != rustix::process::getuid().as_raw())
    {
        "is set-user-ID or set-group-ID"
    } else {
        return None;
    };
    Some(format!("{} {why}, so its own memory can't spill; the programs that it starts still can", path.display()))
}

fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|path| path.join(program)).find(|path| path.is_file())
}

/// `None` for anything but a 64-bit ELF file.
fn is_static(file: &File) -> Option<bool> {
    fn bytes<const N: usize>(file: &File, at: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    }
    bytes(file, 0).filter(|magic| magic == b"\x7fELF\x02")?;
    let first = u64::from_ne_bytes(bytes(file, 32)?);
    let [each, count] = [bytes(file, 54)?, bytes(file, 56)?].map(u16::from_ne_bytes).map(u64::from);
    let kind = |index| bytes(file, first.checked_add(index * each)?).map(u32::from_ne_bytes);
    Some(!(0..count).any(|index| kind(index) == Some(INTERPRETER)))
}

/// `None` if that can't be seen.
pub fn has_loaded(pid: u32, library: &Path) -> Option<bool> {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).ok().filter(|maps| !maps.is_empty())?;
    Some(String::from_utf8_lossy(&maps).contains(library.file_name()?.to_str()?))
}
