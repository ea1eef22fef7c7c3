//! The job's own part of the host pool, which other programs may share.

use crate::record::evidence::Snapshot;

/// A shell, the supervisor and the kernel's tables take less than this. Any more belongs to other programs.
const MAX_OVERHEAD: u64 = 64 << 20;

/// The most that the job's processes can account for.
pub fn job_bytes(snapshot: &Snapshot) -> u64 {
    let mapped = snapshot.processes.iter().map(|process| process.2).max().unwrap_or(0);
    snapshot.own.saturating_add(snapshot.maybe_copied).saturating_add(mapped).min(snapshot.used)
}

#[derive(Clone, Debug, Default)]
pub(super) struct Share {
    source: String,
    /// What was not the job's, at the first snapshot and at the latest.
    others: Option<(u64, u64)>,
    /// The pool's peak since the latest snapshot.
    since: u64,
    peak: u64,
}

impl Share {
    pub fn limit(&mut self, source: &str) {
        if self.source != source {
            *self = Self { source: source.to_owned(), peak: self.highest(), ..Self::default() };
        }
    }

    pub fn sample(&mut self, peak: u64) {
        self.since = self.since.max(peak);
    }

    pub fn snapshot(&mut self, snapshot: &Snapshot) {
        let own = job_bytes(snapshot);
        let now = snapshot.used - own;
        let (first, before) = self.others.unwrap_or((now, now));
        self.peak = self.peak.max(own).max(std::mem::take(&mut self.since).saturating_sub(now.max(before)));
        self.others = Some((first, now));
    }

    pub fn highest(&self) -> u64 {
        self.peak.max(self.others.map_or(0, |(_, latest)| self.since.saturating_sub(latest)))
    }

    pub fn is_alone(&self) -> bool {
        self.others.is_none_or(|(first, _)| first <= MAX_OVERHEAD)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobPeak {
    pub bytes: u64,
    /// Other programs shared the pool, and their use has been taken off.
    pub estimated: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_programs_are_taken_off_and_a_spike_between_snapshots_is_kept() {
        let snapshot = |own: u64, others: u64| Snapshot { used: own + others, own, ..Snapshot::default() };
        let mut share = Share::default();
        share.snapshot(&snapshot(1 << 30, 8 << 30));
        share.sample(11 << 30);
        share.snapshot(&snapshot(1 << 30, 8 << 30));
        share.sample(20 << 30);
        share.snapshot(&snapshot(1 << 30, 19 << 30));
        assert_eq!((share.highest(), share.is_alone()), (3 << 30, false));
    }
}
