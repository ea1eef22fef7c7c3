//! Reading a recording, finished or not, whole or torn.

use super::{EXTENSION, Error};
use memwarden_judge::record::event::FORMAT;
use memwarden_judge::{Event, Judge, Outcome, Summary};
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

/// No event comes near this; a longer line is damage, and is skipped without being held.
const MAX_LINE: u64 = 1 << 20;

/// The recording's files, oldest first. `path` may also be one of them.
pub fn files_in(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if path.is_file() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = std::fs::read_dir(path).map_err(|reason| Error::Unreadable { path: path.to_owned(), reason })?;
    // The directory may be the job's own, with other people's JSON Lines in it.
    let is_ours = |file: &PathBuf| {
        file.extension().is_some_and(|it| it == EXTENSION) && !matches!(Reader::open(file), Err(Error::Foreign(_)))
    };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_ours).collect();
    files.sort();
    if files.is_empty() { Err(Error::Missing(path.to_owned())) } else { Ok(files) }
}

/// Yields each whole event. It can be read again after it has run dry, to follow a running job.
pub struct Reader {
    lines: BufReader<File>,
    line: Vec<u8>,
    pub damaged_lines: usize,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |reason| Error::Unreadable { path: path.to_owned(), reason };
        let mut lines = BufReader::with_capacity(1 << 16, File::open(path).map_err(unreadable)?);
        let mut first = Vec::new();
        (&mut lines).take(MAX_LINE).read_until(b'\n', &mut first).map_err(unreadable)?;
        let first: serde_json::Value = serde_json::from_slice(&first).unwrap_or_default();
        match first[1]["start"]["format"].as_u64() {
            None => return Err(Error::Foreign(path.to_owned())),
            Some(format) if format > FORMAT.into() => return Err(Error::Newer { path: path.to_owned(), format }),
            Some(_) => lines.rewind().map_err(unreadable)?,
        }
        Ok(Self { lines, line: Vec::new(), damaged_lines: 0 })
    }

    /// Whether its supervisor is alive.
    pub fn is_being_written(&self) -> bool {
        let file = self.lines.get_ref();
        matches!(file.try_lock_shared().map(|()| file.unlock()), Err(TryLockError::WouldBlock))
    }

    /// Whether the file ends within an event.
    pub fn is_torn(&self) -> bool {
        !self.line.trim_ascii().is_empty()
    }
}

impl Iterator for Reader {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        loop {
            (&mut self.lines).take(MAX_LINE).read_until(b'\n', &mut self.line).ok().filter(|&length| length > 0)?;
            let event = serde_json::from_slice::<Event>(&self.line).ok().filter(|event| (0.0..1e10).contains(&event.t));
            if event.is_none() && !self.line.ends_with(b"\n") && (self.line.len() as u64) < MAX_LINE {
                return None;
            }
            self.damaged_lines += usize::from(event.is_none() && self.is_torn());
            self.line.clear();
            if event.is_some() {
                return event;
            }
        }
    }
}

/// One file's summary. `each` sees every event on the way.
pub fn summarise(path: &Path, mut each: impl FnMut(&Event, &Summary)) -> Result<Summary, Error> {
    let mut reader = Reader::open(path)?;
    let running = reader.is_being_written();
    let mut summary = Summary::new();
    for event in reader.by_ref() {
        summary.observe(&event);
        each(&event, &summary);
    }
    if reader.damaged_lines > 0 {
        summary.note(&format!("{} damaged or unknown lines of the recording were skipped", reader.damaged_lines));
    }
    if summary.end.is_none() && running {
        summary.outcome = Outcome::Running;
    } else if summary.end.is_none() {
        if reader.is_torn() {
            summary.note("the recording's last event is torn (only partly written); all earlier events were read");
        }
        if summary.causes.is_empty() && summary.stopped_near_limit().is_some() {
            diagnose_after_the_fact(path, &mut summary)?;
        }
    }
    Ok(summary)
}

/// A supervisor that died with its job left evidence, but no diagnosis.
fn diagnose_after_the_fact(path: &Path, summary: &mut Summary) -> Result<(), Error> {
    let mut judge = Judge::default();
    Reader::open(path)?.for_each(|event| _ = judge.observe(&event));
    summary.causes = judge.explain_death().into_iter().map(|diagnosis| diagnosis.cause).collect();
    Ok(())
}
