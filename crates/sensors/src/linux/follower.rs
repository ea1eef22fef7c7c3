//! A job may put itself in a cgroup of its own, as `systemd-run` does.

use super::host::Host;

/// A job mostly moves as it starts, so each check comes when the job is this many times older.
const BACKOFF: f64 = 1.3;

#[derive(Default)]
pub struct CgroupFollower {
    looked_at: f64,
}

impl CgroupFollower {
    /// Moves `host` to the cgroup of one of the job's processes, `t` seconds into the job. Says whether it moved.
    pub fn follow(&mut self, t: f64, host: &mut Host, member: Option<u32>) -> bool {
        let Some(pid) = member.filter(|_| t >= BACKOFF * self.looked_at) else { return false };
        self.looked_at = t;
        host.follow(pid)
    }
}
