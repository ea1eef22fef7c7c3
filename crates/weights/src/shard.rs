//! One safetensors file: checking its format, and reading it only while it is unchanged.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memwarden_judge::common::size::format_count;

use crate::error::{Error, Result};
use crate::header::{Header, MAX_HEADER_BYTES};

pub(crate) const PICKLE: &str = "a PyTorch pickle or zip archive, not safetensors. Loading a pickle can run code, so \
                                 it is never opened: convert it with safetensors.torch.save_file";
/// Enough for the header's length, or another format's magic number.
const SNIFFED_BYTES: u64 = 64;

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    pub header: Header,
    pub data_start: u64,
    length: u64,
    modified: Option<SystemTime>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, metadata) = open_regular(path)?;
        let length = metadata.len();
        let mut start = Vec::new();
        (&file).take(SNIFFED_BYTES).read_to_end(&mut start).map_err(|cause| Error::io(path, cause))?;
        let header_bytes = header_length(&start, length).map_err(|cause| Error::refused(path, cause))?;
        let json = BufReader::with_capacity(32 << 10, start[8..].chain(&file).take(header_bytes));
        let header = Header::parse(json).map_err(|cause| Error::refused(path, cause))?;
        let data_start = 8 + header_bytes;
        let promised = data_start.saturating_add(header.data_bytes());
        let sizes =
            format!("its header describes {} bytes and it has {}", format_count(promised), format_count(length));
        if length < promised {
            return Err(Error::refused(path, format!("it is truncated: {sizes}. Download or copy it again")));
        } else if length > promised {
            return Err(Error::refused(path, format!("it has bytes after its last tensor: {sizes}")));
        }
        Ok(Self { path: path.to_owned(), header, data_start, length, modified: metadata.modified().ok() })
    }

    /// Files are opened when they are needed, since a checkpoint may have more shards than a process has descriptors.
    pub fn reopen(&self) -> Result<File> {
        Ok(open_regular(&self.path)?.0)
    }

    pub fn read(&self, file: &File, into: &mut [u8], offset: u64) -> Result<()> {
        read_exact_at(file, into, offset)
            .or_else(|cause| self.check_unchanged(file).and(Err(Error::io(&self.path, cause))))
    }

    /// Called after reading: bytes from a file that was rewritten meanwhile may belong to another header.
    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        let now = file.metadata().map_err(|cause| Error::io(&self.path, cause))?;
        let cause = if now.len() < self.length {
            format!(
                "it shrank from {} to {} bytes while being read",
                format_count(self.length),
                format_count(now.len())
            )
        } else if now.len() > self.length || now.modified().ok() != self.modified {
            "it was modified while being read".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::io(&self.path, io::Error::other(cause)))
    }
}

/// Looks before it opens, because opening a named pipe waits for a writer.
pub(crate) fn open_regular(path: &Path) -> Result<(File, Metadata)> {
    let failed = |cause: io::Error| match path.read_link() {
        Ok(target) if cause.kind() == io::ErrorKind::NotFound => {
            Error::missing(path, format!("it links to {target:?}, which is missing. Download it again"))
        }
        _ => Error::io(path, cause),
    };
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::refused(path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    Ok((file, metadata))
}

/// Names the format of a file that begins with `start`, if it is one that is often mistaken for a checkpoint.
pub(crate) fn other_format(start: &[u8]) -> Option<String> {
    let what = match start.trim_ascii_start() {
        _ if start.is_empty() => "empty. Download or copy it again",
        text if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the file that it stands for. Run `git lfs pull`"
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => PICKLE,
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file, not safetensors",
        [b'<', b'!' | b'?' | b'h' | b'H', ..] => "a web page, probably the error from a failed download",
        _ => return None,
    };
    Some(format!("it is {what}"))
}

fn header_length(start: &[u8], file_length: u64) -> std::result::Result<u64, String> {
    let claimed = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let cause = match claimed {
        None => format!("it is truncated: it has only {file_length} bytes"),
        Some(0) => "it starts with zeros, like a download that was allocated but never written".to_owned(),
        Some(bytes) if bytes > MAX_HEADER_BYTES => format!(
            "it claims a header of {} bytes, and a safetensors header has at most {}",
            format_count(bytes),
            format_count(MAX_HEADER_BYTES)
        ),
        Some(bytes) if bytes + 8 > file_length => format!(
            "it is truncated: its header alone takes {} bytes and it has {}. Download or copy it again",
            format_count(bytes + 8),
            format_count(file_length)
        ),
        Some(bytes) => return Ok(bytes),
    };
    // A real header's length may begin like any magic number, but a brace follows it.
    Err(other_format(start).filter(|_| start.get(8) != Some(&b'{')).unwrap_or(cause))
}

#[cfg(unix)]
fn read_exact_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

/// Each reader has its own handle, so nothing else moves the cursor.
#[cfg(not(unix))]
fn read_exact_at(mut file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    file.read_exact(into)
}
