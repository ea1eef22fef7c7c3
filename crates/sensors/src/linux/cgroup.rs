//! One cgroup's limit, use and counters, in either version.

use super::kernel_file::{KernelFile, fields, page_bytes};
use super::machine::Machine;
use super::mounts::{Location, Version};
use super::pressure::{MemoryPressure, stalled_seconds};
use crate::{Error, Reading, Result};
use std::io::ErrorKind::NotFound;
use std::sync::Arc;

/// v1 spells "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;
/// Page tables take 1/512 of what they map; this leaves room for sparse and shared mappings.
const USER_BYTES_PER_KERNEL_BYTE: u64 = 200;

#[derive(Clone, Debug)]
pub struct Limit {
    pub bytes: u64,
    pub source: Arc<str>,
}

pub struct Cgroup {
    pub location: Location,
    pub limit: Option<Limit>,
    /// The most swap that this level allows, which ancestors and the machine may lower.
    pub swap_limit: u64,
    /// gVisor has none.
    stat: Option<KernelFile>,
    usage: KernelFile,
    swap_usage: Option<KernelFile>,
    high_water: Option<KernelFile>,
    pressure: Option<KernelFile>,
    refaults: u64,
}

impl Cgroup {
    /// `None` where the memory controller doesn't account for this cgroup, as at the v2 root.
    pub fn open(location: Location, is_top: bool, machine: &Machine) -> Result<Option<Self>> {
        let file = |name: &str| KernelFile::open(location.directory.join(name));
        let [usage, high_water] = match location.version {
            Version::V1 => ["memory.usage_in_bytes", "memory.max_usage_in_bytes"],
            Version::V2 => ["memory.current", "memory.peak"],
        };
        let Some(usage) = if_present(file(usage))? else { return Ok(None) };
        let mut cgroup = Self {
            stat: if_present(file("memory.stat"))?,
            usage,
            swap_usage: file("memory.swap.current").ok().filter(|_| machine.swap_total > 0),
            high_water: file(high_water).ok(),
            pressure: file("memory.pressure").ok(),
            location,
            limit: None,
            swap_limit: u64::MAX,
            refaults: 0,
        };
        cgroup.read_limits(is_top, machine.total)?;
        Ok(Some(cgroup))
    }

    fn setting(&self, name: &str) -> Result<u64> {
        let file = if_present(KernelFile::open(self.location.directory.join(name)))?;
        file.map_or(Ok(u64::MAX), |mut file| file.number())
    }

    fn read_limits(&mut self, is_top: bool, machine_bytes: u64) -> Result<()> {
        let name = self.location.name.display().to_string();
        let (bytes, source) = match self.location.version {
            Version::V1 => {
                let own = self.setting("memory.limit_in_bytes")?;
                let keys = ["hierarchical_memory_limit", "hierarchical_memsw_limit"];
                let [inherited, with_swap] = self.stat.as_mut().map_or(Ok([None; 2]), |stat| stat.fields(keys))?;
                let inherited = inherited.unwrap_or(u64::MAX);
                self.swap_limit = match with_swap {
                    _ if self.setting("memory.swappiness")? == 0 => 0,
                    Some(both) if inherited < machine_bytes => both.saturating_sub(inherited),
                    _ => u64::MAX,
                };
                if is_top && inherited < own.min(machine_bytes) {
                    (inherited, format!("cgroup v1, a hidden parent of {name}"))
                } else {
                    (own, format!("cgroup v1 {name}"))
                }
            }
            Version::V2 => {
                self.swap_limit = self.setting("memory.swap.max")?;
                match (self.setting("memory.max")?, self.setting("memory.high")?) {
                    (max, high) if high < max => (high, format!("cgroup v2 {name}, memory.high, which throttles")),
                    (max, _) => (max, format!("cgroup v2 {name}")),
                }
            }
        };
        self.limit = (bytes < UNLIMITED.min(machine_bytes)).then(|| Limit { bytes, source: source.into() });
        Ok(())
    }

    /// Everything charged here, file cache included: a cheap upper bound on use.
    pub fn charged(&mut self) -> Result<u64> {
        self.usage.number()
    }

    /// Where there is no `memory.stat` there is one sandbox, and so the machine's file cache is this cgroup's.
    pub fn read(&mut self, machine: &Reading) -> Result<Reading> {
        let (limit_bytes, limit_source) = self.limit.clone().map(|it| (it.bytes, it.source)).unwrap_or_default();
        let Some(file) = &mut self.stat else {
            let used_bytes = self.usage.number()?.saturating_sub(machine.cache_bytes);
            return Ok(Reading { limit_bytes, limit_source, used_bytes, swap_limit_bytes: 0, ..machine.clone() });
        };
        let text = file.bytes()?;
        let (stat, files, swap);
        match self.location.version {
            Version::V1 => {
                stat = fields(text, ["total_rss", "total_shmem", "total_active_file", "total_inactive_file"]);
                files = fields(text, ["total_cache", "total_unevictable"]);
                let [swapped, refaults] = fields(text, ["total_swap", "total_workingset_refault_file"]);
                let refaults = refaults.or_else(|| fields(text, ["total_pgmajfault"])[0]);
                (swap, self.refaults) = (swapped.unwrap_or(0), refaults.unwrap_or(0));
            }
            Version::V2 => {
                stat = fields(text, ["anon", "shmem", "active_file", "inactive_file"]);
                files = fields(text, ["file", "unevictable"]);
                let [newer, older] = fields(text, ["workingset_refault_file", "workingset_refault"]);
                self.refaults = newer.or(older).unwrap_or(0);
                swap = self.swap_usage.as_mut().and_then(|file| file.number().ok()).unwrap_or(0).min(UNLIMITED);
            }
        }
        let [Some(anon), shared, active, inactive] = stat else {
            return Err(file.malformed("a figure for anonymous memory"));
        };
        let (shared, cache) = (shared.unwrap_or(0), active.unwrap_or(0) + inactive.unwrap_or(0));
        // Locked pages of files are on neither list. `unevictable` has anonymous ones too, which are counted already.
        let [files, unevictable] = files.map(|bytes| bytes.unwrap_or(0));
        let locked = files.saturating_sub(shared + cache).min(unevictable);
        let kernel = self.unreclaimable_kernel_bytes(anon + shared + cache + locked)?;
        Ok(Reading {
            limit_bytes,
            limit_source,
            used_bytes: anon + shared + locked + kernel,
            shared_bytes: shared,
            kernel_bytes: kernel,
            cache_bytes: cache,
            swap_used_bytes: swap,
            swap_limit_bytes: 0,
        })
    }

    /// v1 doesn't say how much of its kernel memory is reclaimable, and a walk over many files fills it with
    /// directory entries, so there it counts only up to what page tables could plausibly need.
    fn unreclaimable_kernel_bytes(&mut self, user_bytes: u64) -> Result<u64> {
        if self.location.version == Version::V1 {
            return Ok(self.usage.number()?.saturating_sub(user_bytes).min(user_bytes / USER_BYTES_PER_KERNEL_BYTE));
        }
        let stat = self.stat.as_ref().map_or(&[][..], KernelFile::last);
        let parts = fields(stat, ["kernel_stack", "pagetables", "sock", "slab_unreclaimable"]);
        Ok(parts.into_iter().flatten().sum())
    }

    /// The most that was ever charged here, file cache included.
    pub fn high_water(&mut self) -> Option<u64> {
        self.high_water.as_mut()?.number().ok()
    }

    /// Refaults as of the last reading.
    pub fn memory_pressure(&mut self) -> MemoryPressure {
        let stalled_s = self.pressure.as_mut().and_then(stalled_seconds);
        MemoryPressure { refaulted_bytes: self.refaults.saturating_mul(page_bytes()), stalled_s }
    }

    pub fn oom_kills(&self) -> Option<u64> {
        let name = if self.location.version == Version::V1 { "memory.oom_control" } else { "memory.events" };
        fields(&std::fs::read(self.location.directory.join(name)).ok()?, ["oom_kill"])[0]
    }

    /// Whether the kernel kills every process here at once.
    pub fn kills_as_group(&self) -> bool {
        self.setting("memory.oom.group").is_ok_and(|flag| flag == 1)
    }

    /// The processes in this cgroup and below it.
    pub fn processes(&self) -> Vec<u32> {
        let (mut pids, mut directories) = (Vec::new(), vec![self.location.directory.clone()]);
        while let Some(directory) = directories.pop() {
            let listed = std::fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
            pids.extend(listed.lines().filter_map(|line| line.parse::<u32>().ok()));
            let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
            directories.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        }
        pids
    }
}

fn if_present(file: Result<KernelFile>) -> Result<Option<KernelFile>> {
    match file {
        Err(Error::Unreadable { reason, .. }) if reason.kind() == NotFound => Ok(None),
        other => other.map(Some),
    }
}
