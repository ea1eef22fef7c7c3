//! Writing a recording.

use super::{EXTENSION, Error, default_home};
use memwarden_judge::Event;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub struct Recorder {
    directory: PathBuf,
    path: PathBuf,
    file: File,
    line: Vec<u8>,
    /// The last write failed, and may have left part of a line.
    torn: bool,
}

impl Recorder {
    /// Starts a new file in `directory`, or in a new default directory. Names sort by time.
    pub fn create(directory: Option<&Path>, node: &str) -> Result<Self, Error> {
        let name = new_name(node);
        let directory = directory.map_or_else(|| default_home().join(&name), Path::to_owned);
        let path = directory.join(format!("{name}.{EXTENSION}"));
        let (mut builder, mut options) = (DirBuilder::new(), File::options());
        #[cfg(unix)]
        {
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        let created =
            builder.recursive(true).create(&directory).and_then(|()| options.append(true).create_new(true).open(&path));
        let file = created.map_err(|reason| Error::Unwritable { path: directory.clone(), reason })?;
        // The lock tells readers that the job is running, and dies with us. Some file systems have none.
        let _ = file.try_lock();
        Ok(Self { directory, path, file, line: Vec::new(), torn: false })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Each event is one unbuffered write, so it survives a kill. After a failure, later events are still tried.
    pub fn write(&mut self, event: &Event) -> Result<(), Error> {
        self.line.clear();
        if self.torn {
            self.line.push(b'\n');
        }
        let written = serde_json::to_writer(&mut self.line, event).map_err(Into::into).and_then(|()| {
            self.line.push(b'\n');
            self.file.write_all(&self.line)
        });
        self.torn = written.is_err();
        written.map_err(|reason| Error::Unwritable { path: self.path.clone(), reason })
    }
}

/// A name that sorts by time, and that no other process makes.
pub fn new_name(node: &str) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
    let node = node.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    format!("{time}-{node}-{}", std::process::id())
}
