//! One attempt's processes.

use crate::run::signals;
use memwarden_sensors::{Process, Tree};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// Set for `--on-alert` commands. They and what they start are our descendants, but not the job's.
pub const HOOK_VARIABLE: &str = "MEMWARDEN_IN_HOOK";
/// Time for a pipeline to drain, for SIGTERM, and for the kernel to free what SIGKILL has ended.
const SHUTDOWN_STAGES: [(Option<i32>, Duration); 3] = [
    (None, Duration::from_millis(200)),
    (Some(libc::SIGTERM), Duration::from_secs(3)),
    (Some(libc::SIGKILL), Duration::from_secs(120)),
];
/// Most of these processes are not our children, so their end is polled for.
const POLL: Duration = Duration::from_millis(20);

pub struct ProcessTree {
    /// Children that existed before the job: our helpers, and those of a shell that ran us with `exec`.
    excluded: Vec<u32>,
}

impl ProcessTree {
    pub fn before_job() -> Self {
        Self { excluded: Self { excluded: Vec::new() }.members().into_keys().collect() }
    }

    /// Each living process, with its parent.
    fn members(&self) -> BTreeMap<u32, u32> {
        let mut tree = Tree::below(std::process::id(), &self.excluded);
        tree.scan();
        let is_hook = |pid| Process(pid).variables([&[HOOK_VARIABLE]])[0].is_some();
        let members = tree.members().iter().filter(|(pid, member)| !member.stat.ended && !is_hook(**pid));
        members.map(|(&pid, member)| (pid, member.stat.parent)).collect()
    }

    /// Stops the shells and launchers above these processes, so that none acts on their exit: a shell would run
    /// its next line, and torchrun would start the workers again.
    pub fn stop_ancestors(&self, exiting: &[u32]) -> Vec<u32> {
        let members = self.members();
        let above = |&pid: &u32| std::iter::successors(Some(pid), |pid| members.get(pid).copied());
        let stopped: BTreeSet<u32> =
            exiting.iter().flat_map(above).filter(|pid| members.contains_key(pid) && !exiting.contains(pid)).collect();
        stopped.iter().for_each(|&pid| signals::send(pid, libc::SIGSTOP));
        Vec::from_iter(stopped)
    }

    /// The topmost processes that handle a signal. The signal would kill any other, such as a shell or a data worker.
    ///
    /// If handlers can't be read, the largest processes are assumed to have one, since the user named the signal.
    pub fn handlers_of(&self, signal: i32) -> Vec<u32> {
        let members = self.members();
        let size = |pid: &u32| Process(*pid).stat().map_or(0, |stat| stat.resident_bytes);
        let largest = members.keys().map(size).max().unwrap_or(0);
        let is_large = |pid: &u32| 2 * size(pid) > largest;
        let catches =
            |pid: &u32| members.contains_key(pid) && Process(*pid).catches(signal).unwrap_or_else(|| is_large(pid));
        let above = |pid: &u32| std::iter::successors(members.get(pid).copied(), |pid| members.get(pid).copied());
        members.keys().copied().filter(|pid| catches(pid) && !above(pid).any(|pid| catches(&pid))).collect()
    }

    /// Ends every process of the attempt, the `stopped` ones first. Says whether all are gone.
    pub fn end(&self, stopped: &[u32]) -> bool {
        let members = self.members();
        stopped.iter().filter(|pid| members.contains_key(pid)).for_each(|&pid| signals::send(pid, libc::SIGKILL));
        self.signal_in_turn(&SHUTDOWN_STAGES)
    }

    /// Ends every process at once, so that none runs its exit handlers or reacts to another's exit.
    pub fn kill(&self) -> bool {
        self.members().into_keys().for_each(|pid| signals::send(pid, libc::SIGSTOP));
        self.signal_in_turn(&SHUTDOWN_STAGES[SHUTDOWN_STAGES.len() - 1..])
    }

    fn signal_in_turn(&self, stages: &[(Option<i32>, Duration)]) -> bool {
        stages.iter().any(|&(signal, timeout)| {
            let (started, mut signalled) = (Instant::now(), BTreeSet::new());
            while started.elapsed() < timeout {
                let members = self.members();
                if members.is_empty() {
                    return true;
                }
                for pid in members.into_keys().filter(|&pid| signalled.insert(pid)) {
                    signal.into_iter().for_each(|signal| signals::send(pid, signal));
                }
                std::thread::sleep(POLL);
            }
            false
        })
    }
}
