//! Reading whole directories, and following the files in them that are still being written.

use super::{Error, Reader, files_in, summarise};
use memwarden_judge::Outcome;
use memwarden_judge::job::{Job, Run};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};

/// Points kept for each pool, shared among the files. One file's month of samples is kept whole.
const MAX_POINTS: usize = 1 << 16;
const MIN_POINTS: usize = 2048;
const MAX_THREADS: usize = 16;

struct Source {
    /// Which of the named directories it is in.
    directory: usize,
    run: Run,
    /// Kept while a followed file's supervisor lives.
    reader: Option<Reader>,
}

impl Source {
    fn read(path: &Path, directory: usize, most_points: usize, follow: bool) -> Result<Self, Error> {
        let mut run = Run::new(most_points);
        let reader = follow.then(|| Reader::open(path)).transpose()?.filter(Reader::is_being_written);
        if reader.is_none() {
            run.summary = summarise(path, |event, summary| run.timeline.observe(event, summary))?;
        }
        let mut source = Self { directory, run, reader };
        source.catch_up();
        Ok(source)
    }

    fn catch_up(&mut self) {
        let Some(reader) = &mut self.reader else { return };
        reader.for_each(|event| self.run.observe(&event));
        if self.run.summary.end.is_none() {
            self.run.summary.outcome = Outcome::Running;
        }
    }
}

pub struct Recordings {
    directories: Vec<PathBuf>,
    sources: BTreeMap<PathBuf, Source>,
    follow: bool,
}

impl Recordings {
    /// Each of `directories` may also be one file.
    pub fn read(directories: &[PathBuf]) -> Result<Self, Error> {
        Self::open(directories, false)
    }

    /// As [`Recordings::read`], for a caller that will [`refresh`](Recordings::refresh) them.
    pub fn follow(directories: &[PathBuf]) -> Result<Self, Error> {
        Self::open(directories, true)
    }

    fn open(directories: &[PathBuf], follow: bool) -> Result<Self, Error> {
        let mut recordings = Self { directories: directories.to_vec(), sources: BTreeMap::new(), follow };
        recordings.refresh()?;
        Ok(recordings)
    }

    /// Takes in new events and new files.
    pub fn refresh(&mut self) -> Result<(), Error> {
        let mut unread = BTreeMap::new();
        for (directory, path) in self.directories.iter().enumerate() {
            // A file that is named twice is still one node.
            unread.extend(files_in(path)?.into_iter().map(|file| (file.canonicalize().unwrap_or(file), directory)));
        }
        let most_points = (MAX_POINTS / unread.len().max(1)).max(MIN_POINTS);
        // A file whose supervisor has gone is read again, since some conclusions need the complete file.
        let is_current = |source: &Source| source.reader.as_ref().is_none_or(Reader::is_being_written);
        unread.retain(|path, _| !self.sources.get(path).is_some_and(is_current));
        self.sources.values_mut().for_each(Source::catch_up);

        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(unread.len());
        let (queue, follow) = (Mutex::new(unread.into_iter()), self.follow);
        let (done, read) = mpsc::channel();
        let work = || {
            while let Some((path, directory)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                let source = Source::read(&path, directory, most_points, follow);
                let _ = done.send(source.map(|source| (path, source)));
            }
        };
        std::thread::scope(|scope| {
            (1..threads).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        for result in read.try_iter() {
            self.sources.extend([result?]);
        }
        Ok(())
    }

    /// The latest job in each directory, as the nodes of one.
    pub fn job(&self) -> Result<Job<'_>, Error> {
        let mut directories = vec![Vec::new(); self.directories.len()];
        self.sources.values().for_each(|source| directories[source.directory].push(&source.run));
        Job::of(&directories).ok_or_else(|| Error::Missing(self.directories.first().cloned().unwrap_or_default()))
    }
}
