//! The host pool: the tightest of the machine and every enclosing cgroup.

use super::cgroup::Cgroup;
use super::machine::Machine;
use super::mounts::{ancestry, membership};
use super::pressure::MemoryPressure;
use crate::{Reading, Result};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Limits can be changed under a running job.
const LIMITS_TTL: Duration = Duration::from_secs(30);
/// Scales the headroom of the level already in use, so that two near-equal levels don't alternate.
pub(super) const HYSTERESIS: f64 = 0.9;

pub struct Host {
    root: PathBuf,
    /// The contents of the watched process's `/proc/PID/cgroup`.
    membership: String,
    machine: Machine,
    /// Innermost first.
    cgroups: Vec<Cgroup>,
    /// An index into `cgroups`; `None` is the machine.
    tightest: Option<usize>,
    problems: Vec<String>,
    opened: Instant,
}

impl Host {
    /// The limits on this process.
    pub fn open() -> Result<Self> {
        Self::open_under(Path::new("/"))
    }

    /// As [`Host::open`], with `root` standing for `/`.
    pub fn open_under(root: &Path) -> Result<Self> {
        Self::with_membership(root, read_lossy(&root.join("proc/self/cgroup")))
    }

    fn with_membership(root: &Path, cgroup_table: String) -> Result<Self> {
        let machine = Machine::open(root)?;
        let (mut cgroups, mut problems) = (Vec::new(), Vec::new());
        if let Some((version, name)) = membership(&cgroup_table) {
            let locations = ancestry(root, &read_lossy(&root.join("proc/self/mountinfo")), version, name);
            if locations.is_empty() {
                problems.push(format!("cannot read cgroup {name}: no cgroup file system is mounted"));
            }
            let count = locations.len();
            for (index, location) in locations.into_iter().enumerate() {
                match Cgroup::open(location, index + 1 == count, &machine) {
                    Ok(cgroup) => cgroups.extend(cgroup),
                    Err(error) => problems.push(error.to_string()),
                }
            }
        }
        let (root, opened) = (root.to_owned(), Instant::now());
        Ok(Self { root, membership: cgroup_table, machine, cgroups, tightest: None, problems, opened })
    }

    /// Opens the same limits again, with separate file descriptors.
    pub fn reopen(&self) -> Result<Self> {
        Self::with_membership(&self.root, self.membership.clone())
    }

    /// Moves to the cgroup that `pid` is in now, and says whether that is another one.
    pub fn follow(&mut self, pid: u32) -> bool {
        let table = read_lossy(&self.root.join(format!("proc/{pid}/cgroup")));
        // A dying process is shown in the root cgroup.
        let moved = membership(&table).is_some_and(|now| now.1 != "/" && Some(now) != membership(&self.membership));
        moved && Self::with_membership(&self.root, table).map(|host| *self = host).is_ok()
    }

    /// Why a limit may have been missed.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// Reads the level with the least headroom. Each level's limit is compared with that level's own use.
    pub fn read(&mut self) -> Result<Reading> {
        if self.opened.elapsed() > LIMITS_TTL {
            let tightest = self.tightest;
            *self = self.reopen()?;
            self.tightest = tightest;
        }
        let machine = self.machine.read()?;
        let mut best = (None, machine.clone());
        let swap_free = best.1.swap_limit_bytes - best.1.swap_used_bytes;
        let swap_limit = self.cgroups.iter().map(|cgroup| cgroup.swap_limit).min().unwrap_or(u64::MAX);
        let current = self.tightest;
        let room =
            |level, reading: &Reading| reading.headroom() as f64 * if level == current { HYSTERESIS } else { 1.0 };
        for (index, cgroup) in self.cgroups.iter_mut().enumerate() {
            let Some(limit) = cgroup.limit.as_ref().map(|limit| limit.bytes) else { continue };
            let roomier = |charged| limit.saturating_sub(charged) > best.1.headroom();
            if current != Some(index) && cgroup.charged().is_ok_and(roomier) {
                continue;
            }
            match cgroup.read(&machine) {
                Ok(mut reading) => {
                    reading.swap_limit_bytes = swap_limit.min(swap_free + reading.swap_used_bytes);
                    if room(Some(index), &reading) < room(best.0, &best.1) {
                        best = (Some(index), reading);
                    }
                }
                Err(error) if self.problems.contains(&error.to_string()) => {}
                Err(error) => self.problems.push(error.to_string()),
            }
        }
        self.tightest = best.0;
        Ok(best.1)
    }

    /// The file that says what is in use at the level last read, for a reader of its own.
    pub fn usage_file(&self) -> Option<PathBuf> {
        let of_cgroup =
            self.tightest.and_then(|index| self.cgroups.get(index)).map(|it| it.location.directory.join("memory.stat"));
        Some(of_cgroup.unwrap_or_else(|| self.root.join("proc/meminfo"))).filter(|file| file.exists())
    }

    /// The kernel's own high-water mark for the level last read, file cache included.
    pub fn high_water(&mut self) -> Option<u64> {
        self.cgroups.get_mut(self.tightest?)?.high_water()
    }

    pub fn memory_pressure(&mut self) -> MemoryPressure {
        let cgroup = self.tightest.and_then(|index| self.cgroups.get_mut(index));
        cgroup.map_or_else(|| self.machine.memory_pressure(), Cgroup::memory_pressure)
    }

    /// Kills so far in the innermost cgroup that counts them, or else on the machine.
    pub fn oom_kills(&self) -> Option<u64> {
        match self.cgroups.first() {
            Some(innermost) => innermost.oom_kills(),
            None => self.machine.oom_kills(),
        }
    }

    /// Whether a kill would take every process at once, a supervisor included.
    pub fn kills_as_group(&self) -> bool {
        self.cgroups.iter().any(Cgroup::kills_as_group)
    }

    /// The processes that share the level last read; `None` when that is the machine, and so all do.
    pub fn tenants(&self) -> Option<Vec<u32>> {
        Some(self.cgroups.get(self.tightest?)?.processes())
    }
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
