//! One try's processes, and what they leave behind.

use crate::run::signals;
use memwarden_judge::size::format_size;
use memwarden_sensors::{Process, Tree};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Set for `--on-alert` commands. They and what they start are our descendants, but not the job's.
pub const HOOK_VARIABLE: &str = "MEMWARDEN_IN_HOOK";
/// Time for a pipeline to drain, for SIGTERM, and for the kernel to free what SIGKILL has ended.
const ROUNDS: [(Option<i32>, Duration); 3] = [
    (None, Duration::from_millis(200)),
    (Some(libc::SIGTERM), Duration::from_secs(3)),
    (Some(libc::SIGKILL), Duration::from_secs(120)),
];

pub struct Family {
    /// Children from before the job: our helpers, and those of a shell that became us.
    strangers: Vec<u32>,
}

impl Family {
    pub fn before_job() -> Self {
        Self { strangers: Self { strangers: Vec::new() }.members().into_keys().collect() }
    }

    /// Each living process, with its parent.
    fn members(&self) -> BTreeMap<u32, u32> {
        let mut tree = Tree::below(std::process::id(), &self.strangers);
        tree.scan();
        let is_hook = |pid| Process(pid).variables([&[HOOK_VARIABLE]])[0].is_some();
        let members = tree.members().iter().filter(|(pid, member)| !member.stat.ended && !is_hook(**pid));
        members.map(|(&pid, member)| (pid, member.stat.parent)).collect()
    }

    /// Stops the shells and launchers above these processes, so that none acts on their exit: a shell would run
    /// its next line, and torchrun would start the workers again.
    pub fn hold_ancestors(&self, leavers: &[u32]) -> Vec<u32> {
        let members = self.members();
        let above = |&pid: &u32| std::iter::successors(Some(pid), |pid| members.get(pid).copied());
        let held: BTreeSet<u32> =
            leavers.iter().flat_map(above).filter(|pid| members.contains_key(pid) && !leavers.contains(pid)).collect();
        held.iter().for_each(|&pid| signals::send(pid, libc::SIGSTOP));
        Vec::from_iter(held)
    }

    /// The topmost processes that handle a signal. It would end any other, such as a shell or a data worker.
    pub fn handlers_of(&self, signal: i32) -> Vec<u32> {
        let members = self.members();
        let catches = |pid: &u32| members.contains_key(pid) && Process(*pid).catches(signal);
        let above = |pid: &u32| std::iter::successors(members.get(pid).copied(), |pid| members.get(pid).copied());
        members.keys().copied().filter(|pid| catches(pid) && !above(pid).any(|pid| catches(&pid))).collect()
    }

    /// Ends every process of the try, the `held` ones first. Says whether all are gone.
    pub fn end(&self, held: &[u32]) -> bool {
        let members = self.members();
        held.iter().filter(|pid| members.contains_key(pid)).for_each(|&pid| signals::send(pid, libc::SIGKILL));
        ROUNDS.into_iter().any(|(signal, patience)| {
            let (started, mut told) = (Instant::now(), BTreeSet::new());
            while started.elapsed() < patience {
                let members = self.members();
                if members.is_empty() {
                    return true;
                }
                for pid in members.into_keys().filter(|&pid| told.insert(pid)) {
                    signal.into_iter().for_each(|signal| signals::send(pid, signal));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            false
        })
    }
}

/// This user's files in `/dev/shm`, with their sizes.
pub struct ShmFiles(BTreeMap<PathBuf, u64>);

impl ShmFiles {
    const MOST: usize = 50_000;

    pub fn list() -> Self {
        let (mut files, mut folders, mut budget) = (BTreeMap::new(), vec![PathBuf::from("/dev/shm")], Self::MOST);
        let uid = rustix::process::geteuid().as_raw();
        while let Some(folder) = folders.pop() {
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().take(budget) {
                budget -= 1;
                match entry.metadata().ok().filter(|it| it.uid() == uid) {
                    Some(it) if it.is_dir() => folders.push(entry.path()),
                    Some(it) => _ = files.insert(entry.path(), it.blocks() * 512),
                    None => {}
                }
            }
        }
        Self(files)
    }

    /// A sentence on the files that have appeared since this listing.
    pub fn left_behind(&self) -> Option<String> {
        let new: Vec<_> = Self::list().0.into_iter().filter(|(path, _)| !self.0.contains_key(path)).collect();
        let (largest, _) = new.iter().max_by_key(|(_, bytes)| bytes)?;
        let (count, size) = (new.len(), format_size(new.iter().map(|(_, bytes)| bytes).sum()));
        Some(format!(
            "files that appeared in /dev/shm during the last try still take memory, and were left alone: {count} of them, {size} in all, such as {}",
            largest.display()
        ))
    }
}
