//! Each process's queue of requests: a directory of symbolic links, whose targets are the requests.
//!
//! A link appears whole, and can't be dropped as a datagram can. The agent serves them in the order of their names.

use crate::protocol::{BETWEEN_STEPS_SUFFIX, Request};
use memwarden_judge::PoolId;
use memwarden_sensors::Process;
use std::collections::BTreeMap;
use std::path::PathBuf;

pub struct Requests {
    directory: PathBuf,
    sent: u64,
    /// The id by which each process that has a queue knows itself.
    own_pids: BTreeMap<u32, u32>,
    /// The censuses that may not have been taken yet.
    censuses: Vec<(PoolId, PathBuf)>,
}

impl Requests {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, sent: 0, own_pids: BTreeMap::new(), censuses: Vec::new() }
    }

    pub fn own_pid(&self, pid: u32) -> u32 {
        self.own_pids.get(&pid).copied().unwrap_or(pid)
    }

    fn queue(&self, pid: u32) -> PathBuf {
        self.directory.join(format!("requests-{}", self.own_pid(pid)))
    }

    /// Says whether it was queued. `pool` is the watcher's name for the pool in the request.
    pub fn push(&mut self, pid: u32, pool: &PoolId, request: &Request) -> bool {
        // Requests to free memory sort first, since a census can wait and they can't.
        let is_census = matches!(request, Request::Census(_));
        let suffix = if is_census && pool.is_device() { BETWEEN_STEPS_SUFFIX } else { "" };
        self.sent += 1;
        self.own_pids.entry(pid).or_insert_with(|| Process(pid).own_pid().unwrap_or(pid));
        let path = self.queue(pid).join(format!("{}-{:020}{suffix}", u8::from(is_census), self.sent));
        let _ = std::fs::create_dir(self.queue(pid));
        let queued = serde_json::to_string(request).is_ok_and(|text| std::os::unix::fs::symlink(text, &path).is_ok());
        self.censuses.retain(|(_, path)| path.is_symlink());
        self.censuses.extend((queued && is_census).then(|| (pool.clone(), path)));
        queued
    }

    /// Whether a process has yet to take a request that waking it would serve.
    pub fn is_pending(&self, pid: u32) -> bool {
        std::fs::read_dir(self.queue(pid)).is_ok_and(|entries| {
            entries.flatten().any(|it| !it.file_name().to_string_lossy().ends_with(BETWEEN_STEPS_SUFFIX))
        })
    }

    pub fn cancel_censuses(&mut self, pool: &PoolId) {
        for (_, path) in self.censuses.extract_if(.., |(of, _)| of == pool) {
            let _ = std::fs::remove_file(path);
        }
    }

    /// A process id may be used again.
    pub fn forget(&mut self, ended: &[u32]) {
        for &pid in ended {
            if self.own_pids.contains_key(&pid) {
                let _ = std::fs::remove_dir_all(self.queue(pid));
                self.own_pids.remove(&pid);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{CensusRequest, ReliefRequest};

    #[test]
    fn no_request_replaces_or_cancels_another_and_relief_goes_first() {
        let directory = tempfile::tempdir().unwrap();
        let mut requests = Requests::new(directory.path().to_owned());
        let queued = |requests: &Requests| {
            let mut paths: Vec<_> =
                std::fs::read_dir(requests.queue(7)).unwrap().map(|it| it.unwrap().path()).collect();
            paths.sort();
            paths
                .iter()
                .map(|path| path.read_link().unwrap().display().to_string()[2..8].to_owned())
                .collect::<Vec<_>>()
        };
        let census = Request::Census(CensusRequest { pool: PoolId::Host, stages: 1, max_bytes: 1 });
        let relief = Request::Relief(ReliefRequest { pool: PoolId::Host });
        assert!([&census, &relief, &census].into_iter().all(|request| requests.push(7, &PoolId::Host, request)));
        assert_eq!(queued(&requests), ["relief", "census", "census"]);
        requests.cancel_censuses(&PoolId::Host);
        assert_eq!(queued(&requests), ["relief"]);
        requests.forget(&[7]);
        assert!(!requests.is_pending(7));
    }
}
