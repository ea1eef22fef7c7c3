//! Peaks, and deaths that no steady growth led up to.

use super::growth::Window;
use super::outside::neighbours_bytes;
use super::wording::{self, size};
use super::{Case, Found};
use crate::event::HOST;
use crate::evidence::Snapshot;
use crate::finding::CauseKind;
use crate::forecast::History;

impl Case<'_> {
    fn host(&self) -> Option<(&History, f64)> {
        Some((self.judge.history(HOST)?, self.judge.limit(HOST)?.ceiling() as f64))
    }

    /// The time at a share of the way through the window.
    fn part_way(&self, share: f64) -> f64 {
        self.window.since + share * self.window.seconds()
    }

    /// The peaks climb while the floor does not. With their rate.
    pub(super) fn rising_peaks(&self) -> Option<(Found, f64)> {
        let (history, ceiling) = self.host()?;
        let [early, late] = [0.0, 0.62].map(|from| (self.part_way(from), self.part_way(from + 0.33)));
        let floor = history.lowest(late.0, late.1)?;
        let peak = history.highest(late.0, late.1)?;
        let peaks_gained = peak - history.highest(early.0, early.1)?;
        if floor - history.lowest(early.0, early.1)? >= 0.25 * peaks_gained || peaks_gained < 0.02 * ceiling {
            return None;
        }
        let (pid, site) = self.busiest_site(self.window.since, None, |trace| &trace.at_peak).unzip();
        let bytes_per_s = peaks_gained / (late.0 - early.0);
        let rate = self.rate(bytes_per_s);
        let who = pid.map(|pid| format!(" in {}", self.who(pid))).unwrap_or_default();
        let summary = format!("the floor stays near {}, but recurring peaks{who} grow by {rate}", size(floor));
        Some((self.found(CauseKind::Spike, summary, wording::FIX_SPIKE, None, pid).at(site), bytes_per_s))
    }

    /// Growth was forecast; a spike may still have finished the job early.
    pub(super) fn grew_then_died(&self) -> Vec<Found> {
        let before_end = Case { window: Window { until: self.part_way(0.97), ..self.window }, ..*self };
        let mut found = self.growth();
        let levels = self.host().and_then(|(history, ceiling)| {
            let start = history.highest(self.window.since, self.part_way(0.1))?;
            Some((start, history.highest(self.window.since, self.part_way(0.9))?, ceiling))
        });
        if let Some((start, reached, ceiling)) = levels.filter(|_| self.summary.last_kill.is_some()) {
            let (grown, jump) = (reached - start, ceiling - reached);
            if jump > 0.6 * grown && jump > 0.1 * ceiling && found.iter().all(|it| it.cause.kind != CauseKind::Spike) {
                found = before_end.growth();
                let share = jump / (jump + grown);
                found.iter_mut().for_each(|it| it.cause.share = it.cause.share.map(|part| part * (1.0 - share)));
                let mut last = self.ascent(self.part_way(0.9), reached, true);
                last.cause.share = Some(share);
                found.push(last);
            }
        }
        found
    }

    pub(super) fn died_unwarned(&self) -> Vec<Found> {
        let Some((history, ceiling)) = self.host() else { return Vec::new() };
        let floor = |from, to| history.lowest(self.part_way(from), self.part_way(to));
        let steps = self.judge.pace().steps_between(self.window.since, self.window.until);
        let level_for_a_while = |tenth: u8| {
            let floors =
                [0.0, 0.1, 0.2].map(|offset| f64::from(tenth) / 10.0 + offset).map(|from| floor(from, from + 0.1));
            let (low, high) =
                floors.iter().flatten().fold((ceiling, 0.0f64), |(low, high), &it| (low.min(it), high.max(it)));
            floors.iter().flatten().count() >= 2 && high - low < 0.02 * ceiling
        };
        // A job that was attached to had started up long before.
        let working = steps >= 2.0 || self.summary.attached;
        let settled = working || (self.window.seconds() >= 1.5 && (0..8).any(level_for_a_while));
        let (Some(early), Some(late), true) = (floor(0.0, 0.3), floor(0.6, 0.95), settled) else {
            return vec![self.ascent(0.0, 0.0, false)];
        };
        let gradual = if late - early > 0.7 * (ceiling - late) && working { self.growth() } else { Vec::new() };
        if gradual.iter().any(|it| it.cause.share.is_none_or(|share| share >= 0.5)) {
            return gradual;
        }
        vec![self.ascent(self.part_way(0.6), late, true)]
    }

    /// Explains the climb from `level`, at some time after `since`, to the end.
    pub(super) fn ascent(&self, since: f64, level: f64, settled: bool) -> Found {
        let until = self.window.until;
        let snapshots = &self.evidence.snapshots;
        let first = snapshots.partition_point(|(t, _)| *t < since).saturating_sub(1);
        let recent = || snapshots.iter().skip(first).filter(|(t, _)| *t < until).map(|(_, snapshot)| snapshot);
        let nothing = Snapshot::default();
        let before = recent().min_by_key(|it| it.used).filter(|_| settled).unwrap_or(&nothing);
        let after = recent().max_by_key(|it| it.used).unwrap_or(&nothing);
        let ceiling = self.host().map_or(0.0, |(_, ceiling)| ceiling);
        let rise = if self.summary.last_kill.is_some() { ceiling - level } else { after.used as f64 - level };
        let gain = |value: fn(&Snapshot) -> u64| value(after) as f64 - value(before) as f64;
        let gain_of =
            |pid, own| own as f64 - before.processes.iter().find(|it| it.0 == pid).map_or(0.0, |it| it.1 as f64);
        let riser = after.processes.iter().map(|it| (it.0, gain_of(it.0, it.1))).max_by(|a, b| a.1.total_cmp(&b.1));
        let others = |it: &Snapshot| it.used as f64 - it.own as f64 - it.shared as f64 - it.kernel as f64;
        let surveyed =
            self.evidence.surveys.last().filter(|(t, _)| *t >= until).map_or(0, |(_, it)| neighbours_bytes(it));
        let of_others = (others(after) - after.maybe_copied as f64).max(surveyed as f64) - others(before).max(0.0);
        let spread = riser.is_some_and(|(_, most)| most < 0.4 * gain(|it| it.used));

        if of_others > 0.5 * rise && rise > 0.0 {
            let summary = format!("memory outside the job{} took {} of the limit", self.neighbours(), size(of_others));
            return self.found(CauseKind::Neighbour, summary, wording::FIX_NEIGHBOUR, None, None);
        }
        if gain(|it| it.shared) > 0.5 * rise && rise > 0.0 {
            let summary = format!("{} filled the limit", self.shared_memory(after));
            return self.found(CauseKind::SharedMemory, summary, wording::FIX_MEMORY_FILES, None, None);
        }
        if spread && gain(|it| it.count.into()) >= 3.0 && gain(|it| it.used) > 0.5 * rise {
            let (count, name) = (after.count, self.newcomers(before, after));
            let summary = format!("the job's {count} processes{name}, don't fit in {} together", size(ceiling));
            return self.found(CauseKind::TooManyProcesses, summary, wording::FIX_FEWER_PROCESSES, None, None);
        }
        let (traced, site) = self.busiest_site(since, None, |trace| &trace.at_peak).unzip();
        let pid = traced.or(riser.filter(|(_, most)| *most > 0.3 * rise).map(|(pid, _)| pid));
        let pid = pid.or(self.summary.last_kill.and_then(|(_, victim)| victim));
        let who = pid.map_or_else(|| "the job".to_owned(), |pid| self.who(pid));
        let (kind, summary, fix) = if settled {
            let summary = format!("use had been near {} when {who} took {} more in one go", size(level), size(rise));
            (CauseKind::Spike, summary, wording::FIX_SPIKE)
        } else {
            let summary = format!("{who} took {} of a limit of {} before any steady state", size(rise), size(ceiling));
            (CauseKind::TooLarge, summary, wording::FIX_TOO_LARGE)
        };
        self.found(kind, summary, fix, None, pid).at(site)
    }
}
