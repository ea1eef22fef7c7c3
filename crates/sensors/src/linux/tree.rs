//! A job's processes: the descendants of one process, kept after their parents die.

use super::kernel_file::KernelFile;
use super::page_bytes;
use super::process::{Memory, Process, Stat};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;

/// Beyond this many, a member's `stat` is opened at each scan, to stay clear of the limit on open files.
const MAX_OPEN_FILES: u64 = 256;
/// Under a low limit they get one part in this many, and the rest is left for scanning and recording.
const OPEN_FILE_PARTS: u64 = 4;

fn max_open_files() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(MAX_OPEN_FILES, |limit| (limit / OPEN_FILE_PARTS).min(MAX_OPEN_FILES)) as usize
}

pub struct Member {
    pub stat: Stat,
    pub memory: Memory,
    /// How far it rose above its present size, and fell again, between the last two scans.
    pub unseen_peak: u64,
    /// How much it grew between the last two scans.
    pub gained: u64,
    /// Memory that it has mapped since it last stopped growing, and has not yet written.
    pub unfilled: u64,
    /// What it keeps on disk under `--spill`, at this scan and at the one before.
    pub spilled: u64,
    pub spilled_before: u64,
    /// Anonymous bytes that it shared with its parent when first seen.
    inherited: u64,
    stat_file: Option<File>,
}

impl Member {
    /// Anonymous bytes that are surely its own.
    pub fn own_bytes(&self) -> u64 {
        self.memory.anon.saturating_sub(self.inherited)
    }

    /// Inherited bytes that it may have copied: each copy takes a page fault.
    pub fn maybe_copied_bytes(&self) -> u64 {
        self.inherited.min(self.memory.anon).min(self.stat.minor_faults.saturating_mul(page_bytes()))
    }

    /// False once the process has ended.
    fn refresh(&mut self, pid: u32) -> bool {
        let stat = self.stat_file.as_ref().map_or_else(|| Process(pid).stat(), Stat::read);
        let Some(stat) = stat.filter(|stat| !stat.ended) else { return false };
        let unfilled = std::mem::take(&mut self.unfilled);
        (self.unseen_peak, self.gained) = (0, 0);
        let faults = stat.minor_faults.saturating_sub(self.stat.minor_faults);
        if (faults > 0 || stat.resident_bytes != self.stat.resident_bytes)
            && let Some(memory) = Process(pid).memory()
        {
            if memory.resident_high_water > self.memory.resident_high_water {
                // The high-water mark includes mapped files, which take few faults. Count only what faults explain.
                let proven = (self.memory.anon + faults * page_bytes()).saturating_sub(memory.anon);
                let now = memory.anon + memory.shared + memory.file.max(self.memory.file);
                self.unseen_peak = memory.resident_high_water.saturating_sub(now).min(proven);
            }
            self.gained = memory.anon.saturating_sub(self.memory.anon);
            // Each new thread's stack is writable too, and is never filled.
            if self.gained > 0 && stat.threads <= self.stat.threads {
                // If new mappings explain the growth, older ones, such as mimalloc's 1 GiB reserve, are not filling.
                let is_covered = memory.writable >= self.memory.writable + self.gained / 2;
                let older = if is_covered { 0 } else { unfilled };
                self.unfilled = (older + memory.writable).saturating_sub(self.memory.writable + self.gained);
            }
            self.memory = memory;
        }
        if !stat.forked {
            self.inherited = 0;
        }
        self.stat = stat;
        true
    }
}

/// A job's processes in sum, at one scan.
#[derive(Clone, Debug, Default)]
pub struct TreeUsage {
    /// Counts the scans.
    pub scan: u64,
    pub pids: BTreeSet<u32>,
    /// The process with most anonymous memory.
    pub largest: Option<u32>,
    pub own: u64,
    pub spilled: u64,
    pub maybe_copied: u64,
    /// Shared memory: the most that one process maps, and the sum, which counts a page many times.
    pub max_mapped: u64,
    pub total_mapped: u64,
    pub unseen_peak: u64,
}

pub struct Tree {
    /// The descendants of these are members. So are the roots themselves, unless they are excluded.
    roots: BTreeSet<u32>,
    excluded: HashSet<u32>,
    max_open_files: usize,
    scans: u64,
    members: BTreeMap<u32, Member>,
    strangers: HashSet<u32>,
    /// Strangers that the last listing found gone.
    departed: HashSet<u32>,
    loadavg: Option<KernelFile>,
    newest_pid: Vec<u8>,
}

impl Tree {
    /// The descendants of `ancestor`, less those in `excluded` and their own.
    pub fn below(ancestor: u32, excluded: &[u32]) -> Self {
        let excluded: HashSet<u32> = excluded.iter().copied().chain([ancestor]).collect();
        let loadavg = KernelFile::open("/proc/loadavg".into()).ok();
        Self {
            roots: [ancestor].into(),
            strangers: excluded.clone(),
            excluded,
            max_open_files: max_open_files(),
            scans: 0,
            members: BTreeMap::new(),
            departed: HashSet::new(),
            loadavg,
            newest_pid: Vec::new(),
        }
    }

    /// `root` and its descendants.
    pub fn from_root(root: u32) -> Self {
        let mut tree = Self::below(root, &[]);
        (tree.strangers, tree.excluded) = Default::default();
        tree
    }

    /// Keeps no file open. It is for use inside a job, which may close any descriptor.
    pub fn without_open_files(self) -> Self {
        Self { max_open_files: 0, loadavg: None, ..self }
    }

    /// Adds a process and its descendants, from the next scan on.
    pub fn include(&mut self, root: u32) {
        if !self.members.contains_key(&root) && self.roots.insert(root) {
            self.strangers.clone_from(&self.excluded);
            self.newest_pid.clear();
        }
    }

    pub fn usage(&self) -> TreeUsage {
        let each = |bytes: fn(&Member) -> u64| self.members.values().map(bytes);
        TreeUsage {
            scan: self.scans,
            pids: self.members.keys().copied().collect(),
            largest: self.members.iter().max_by_key(|(_, member)| member.memory.anon).map(|(&pid, _)| pid),
            own: each(Member::own_bytes).sum(),
            spilled: each(|member| member.spilled).sum(),
            maybe_copied: each(Member::maybe_copied_bytes).sum(),
            max_mapped: each(|member| member.memory.shared).max().unwrap_or(0),
            total_mapped: each(|member| member.memory.shared).sum(),
            unseen_peak: each(|member| member.unseen_peak).max().unwrap_or(0),
        }
    }

    /// After a scan: what each process has spilled, which `/proc` does not show.
    pub fn set_spilled(&mut self, spilled: &BTreeMap<u32, u64>) {
        for (pid, member) in &mut self.members {
            member.spilled_before = std::mem::replace(&mut member.spilled, spilled.get(pid).copied().unwrap_or(0));
            member.gained += member.spilled.saturating_sub(member.spilled_before);
        }
    }

    pub fn members(&self) -> &BTreeMap<u32, Member> {
        &self.members
    }

    /// Processes that were seen and are not the job's.
    pub fn strangers(&self) -> &HashSet<u32> {
        &self.strangers
    }

    pub fn was_stranger(&self, pid: u32) -> bool {
        self.strangers.contains(&pid) || self.departed.contains(&pid)
    }

    /// Keeps a process, and its descendants, out of the job.
    pub fn exclude(&mut self, pid: u32) {
        self.members.remove(&pid);
        self.strangers.insert(pid);
        self.excluded.insert(pid);
    }

    /// Reads every member again, finds new ones, and returns those that have ended.
    pub fn scan(&mut self) -> Vec<u32> {
        self.scans += 1;
        let ended: Vec<u32> = self.members.extract_if(.., |&pid, member| !member.refresh(pid)).map(|it| it.0).collect();
        // Their ids may be used again.
        self.roots.retain(|root| !ended.contains(root));
        if self.pids_were_issued() {
            self.discover();
        }
        ended
    }

    fn pids_were_issued(&mut self) -> bool {
        let text = self.loadavg.as_mut().and_then(|file| file.bytes().ok()).unwrap_or_default();
        let newest = text.trim_ascii().rsplit(|&byte| byte == b' ').next().unwrap_or_default();
        let changed = newest != self.newest_pid || matches!(newest, b"" | b"0");
        self.newest_pid = newest.to_owned();
        changed
    }

    /// Listing `/proc` and reading only the new entries costs less than walking every thread's children.
    fn discover(&mut self) {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let listed: HashSet<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.departed = self.strangers.extract_if(|pid| !listed.contains(pid)).collect();
        self.excluded.retain(|pid| listed.contains(pid));
        let is_new = |pid: &&u32| !self.strangers.contains(pid) && !self.members.contains_key(pid);
        let mut new: BTreeMap<u32, Stat> =
            listed.iter().filter(is_new).filter_map(|&pid| Some((pid, Process(pid).stat()?))).collect();
        loop {
            let ours = |&pid: &u32, stat: &mut Stat| {
                self.roots.contains(&pid)
                    || self.roots.contains(&stat.parent)
                    || self.members.contains_key(&stat.parent)
            };
            let joined: Vec<_> = new.extract_if(.., ours).collect();
            if joined.is_empty() {
                break;
            }
            joined.into_iter().for_each(|(pid, stat)| self.admit(pid, stat));
        }
        // A process whose parent has just died may be adopted by a root, so it is checked again later.
        let settled =
            |stat: &Stat| stat.parent == 0 || self.strangers.contains(&stat.parent) || new.contains_key(&stat.parent);
        let strangers: Vec<u32> = new.iter().filter(|(_, stat)| settled(stat)).map(|(&pid, _)| pid).collect();
        self.strangers.extend(strangers);
    }

    fn admit(&mut self, pid: u32, stat: Stat) {
        let Some(memory) = Process(pid).memory() else { return };
        let parents = self.members.get(&stat.parent).map_or(0, |parent| parent.memory.anon);
        let inherited = if stat.forked { memory.anon.min(parents) } else { 0 };
        let stat_file = (self.members.len() < self.max_open_files).then(|| Process(pid).open("stat")).flatten();
        self.members.insert(
            pid,
            Member {
                stat,
                memory,
                unseen_peak: 0,
                gained: memory.anon - inherited,
                unfilled: 0,
                spilled: 0,
                spilled_before: 0,
                inherited,
                stat_file,
            },
        );
    }
}
