//! Costly readings from outside the job, taken a few times when something looks wrong. Any of them can hang, so they
//! have their own thread.

use super::processes::program_name;
use super::state::State;
use memwarden_judge::record::evidence::{Group, Survey};
use memwarden_sensors::{Host, Process, largest_shm_directory};
use std::collections::{BTreeMap, HashSet};

/// Reading a process's private pages stalls it briefly, so only a few forks are read, and the total is extrapolated.
const FORKS_READ: usize = 3;
/// Shells and idle daemons hold less than this.
const MIN_NEIGHBOUR_BYTES: u64 = 1 << 20;
const MAX_NEIGHBOURS: usize = 8;

pub struct SurveyQuery {
    /// Each fork that may have copied pages, with the bytes that are surely its own.
    forks: Vec<(u32, u64)>,
    /// The processes that are not the job's. Under a declared limit, none of them counts.
    others: HashSet<u32>,
    /// A process in the job's cgroup.
    member: Option<u32>,
}

impl SurveyQuery {
    pub fn new(State { processes, pools, .. }: &State, copied_pages: bool) -> Self {
        let forks = processes.tree.members().iter().filter(|(_, it)| copied_pages && it.maybe_copied_bytes() > 0);
        let is_declared = pools.host().is_some_and(|host| host.others_bytes.is_some());
        Self {
            forks: forks.map(|(&pid, member)| (pid, member.own_bytes())).collect(),
            others: if is_declared { HashSet::new() } else { processes.tree.strangers().clone() },
            member: processes.usage.largest,
        }
    }
}

pub fn take(query: SurveyQuery) -> Survey {
    let shm_folder =
        largest_shm_directory().map(|(path, bytes, count)| Group { name: path.display().to_string(), count, bytes });
    Survey { copied: copied(&query.forks), neighbours: neighbours(&query), shm_folder }
}

fn copied(forks: &[(u32, u64)]) -> Option<u64> {
    let read = forks.iter().take(FORKS_READ);
    let sizes: Vec<u64> =
        read.filter_map(|&(pid, own)| Some(Process(pid).private_bytes()?.saturating_sub(own))).collect();
    (sizes.iter().sum::<u64>() * forks.len() as u64).checked_div(sizes.len() as u64)
}

fn neighbours(query: &SurveyQuery) -> Vec<Group> {
    let under_limit = || {
        let mut host = Host::open().ok()?;
        query.member.map(|pid| host.follow(pid));
        host.read().ok().and_then(|_| host.tenants())
    };
    let tenants = under_limit().unwrap_or_else(|| query.others.iter().copied().collect());
    let is_other = |pid: &u32| query.others.contains(pid) && *pid != std::process::id();
    let mut groups: BTreeMap<String, Group> = BTreeMap::new();
    for process in tenants.into_iter().filter(is_other).map(Process) {
        let Some(memory) = process.memory().filter(|memory| memory.anon > MIN_NEIGHBOUR_BYTES) else { continue };
        let Some(name) = process.command().map(|command| program_name(&command)) else { continue };
        let group = groups.entry(name.clone()).or_insert(Group { name, ..Group::default() });
        (group.count, group.bytes) = (group.count + 1, group.bytes + memory.anon);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.bytes));
    groups.truncate(MAX_NEIGHBOURS);
    groups
}
