//! Noticing the kernel's OOM kills, and deciding whether the victim was the job's.

use super::processes::Processes;
use memwarden_judge::record::event::{End, OomKill};
use memwarden_sensors::{CgroupFollower, Host, KernelLog};

/// A large victim takes a while to give up its memory, and its parent a while to fail.
const VICTIM_ENDS_WITHIN_S: f64 = 5.0;

pub struct OomKills {
    /// A separate reader, since the host pool's is on another thread.
    host: Option<Host>,
    follower: CgroupFollower,
    log: Option<KernelLog>,
    count: Option<u64>,
    /// When the kernel counted a kill that has no victim yet.
    unexplained: Option<f64>,
    /// Kills that the log has named before the counter showed them.
    explained: u64,
    recently_ended: Vec<(f64, u32)>,
}

impl OomKills {
    pub fn new(host: &Host) -> Self {
        Self {
            host: host.reopen().ok(),
            follower: CgroupFollower::default(),
            log: KernelLog::open(),
            count: host.oom_kills(),
            unexplained: None,
            explained: 0,
            recently_ended: Vec::new(),
        }
    }

    /// How many kills the job's cgroup has counted since the last call.
    fn newly_counted(&mut self, t: f64, member: Option<u32>) -> u64 {
        let Some(host) = &mut self.host else { return 0 };
        let count = host.oom_kills().or(self.count);
        let new = count.zip(self.count).map_or(0, |(now, before)| now.saturating_sub(before));
        self.count = if self.follower.follow(t, host, member) { host.oom_kills() } else { count };
        new
    }

    /// The kernel's log names the victim. Without the log, the victim is the job's if one of its processes ended at
    /// about the time the counter rose. It is also the job's if the job failed, which can happen before any process is
    /// seen.
    pub fn check(&mut self, t: f64, processes: &Processes, ended: &[u32], end: Option<End>) -> Vec<OomKill> {
        self.recently_ended.retain(|(at, _)| t - at < VICTIM_ENDS_WITHIN_S);
        self.recently_ended.extend(ended.iter().map(|&pid| (t, pid)));
        let tree = &processes.tree;
        if self.newly_counted(t, processes.usage.largest) > std::mem::take(&mut self.explained) {
            self.unexplained.get_or_insert(t);
        }

        let mut kills = Vec::new();
        for pid in self.log.as_mut().map(KernelLog::victims).unwrap_or_default().into_iter().map(|victim| victim.pid) {
            if tree.members().contains_key(&pid) || self.recently_ended.iter().any(|ended| ended.1 == pid) {
                self.explained += u64::from(self.unexplained.take().is_none());
                kills.push(OomKill { of_job: true, pid: Some(pid) });
            } else if tree.was_stranger(pid) && self.unexplained.take().is_some() {
                kills.push(OomKill { of_job: false, pid: Some(pid) });
            }
        }
        if let Some(at) = self.unexplained {
            // A command that succeeded was no victim, though another part of its pipeline may have been.
            let succeeded = end.map(|end| end.exit_code == Some(0));
            if succeeded == Some(false) || ended.len() > usize::from(succeeded == Some(true)) {
                kills.push(OomKill { of_job: true, pid: ended.first().copied().filter(|_| ended.len() == 1) });
            } else if t - at > VICTIM_ENDS_WITHIN_S {
                kills.push(OomKill { of_job: false, pid: None });
            } else {
                return kills;
            }
            self.unexplained = None;
        }
        kills
    }
}
