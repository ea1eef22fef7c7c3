//! Everything that a diagnosis can use, and helpers that describe a process, a time and a rate.

use super::evidence_log::EvidenceLog;
use super::result::Diagnosis;
use super::words::{percent, size};
use crate::alerts::Alerts;
use crate::alerts::forecast::History;
use crate::common::growth::{Window, floor_rate};
use crate::common::pool::PoolId;
use crate::common::size::{format_count, format_rate, format_span};
use crate::record::evidence::{Group, Rise, Site, Snapshot, Survey, Trace};
use crate::summary::Summary;
use std::collections::BTreeMap;

/// A line is named only if it made this share of the rises whose stack was captured.
const MIN_LINE_SHARE: f64 = 0.4;
/// A job that never fitted often makes several copies in a row, so this smaller share is enough to name the largest.
const MIN_COPY_SHARE: f64 = 0.25;
/// The line's rises must also be this share of those with no stack. A few captured rises may be from an earlier line.
const MIN_SHARE_OF_UNCAUGHT: f64 = 0.15;
/// A dying job's last snapshots may show it shrinking, for about this long.
const LAST_RISE_S: f64 = 1.0;
/// A directory is named if it holds this share of all shared memory.
const MIN_DIRECTORY_SHARE: f64 = 1.0 / 3.0;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub evidence: &'a EvidenceLog,
    pub alerts: &'a Alerts,
    pub summary: &'a Summary,
    /// The time that is to be explained.
    pub window: Window,
    /// Only the job's own memory counts. This is set under `--diagnose`, where no limit is near.
    pub job_only: bool,
}

impl<'a> Context<'a> {
    pub fn over(self, window: Window) -> Self {
        Self { window, ..self }
    }

    /// The host's history, and where its memory runs out.
    pub fn host(&self) -> Option<(&'a History, f64)> {
        Some((self.alerts.history(&PoolId::Host)?, self.alerts.limit(&PoolId::Host)?.ceiling() as f64))
    }

    /// The snapshot nearest to the limit in the window's last rise.
    pub fn fullest_snapshot(&self) -> Option<&'a Snapshot> {
        let snapshots = self.evidence.snapshots_in(self.window);
        let (last_at, _) = snapshots.last()?;
        let last = snapshots.iter().filter(|(t, _)| last_at - t <= LAST_RISE_S);
        last.map(|(_, it)| it).max_by_key(|it| it.used)
    }

    /// How fast a figure of the surveys grew, if two of them have it.
    pub fn survey_rate(&self, value: impl Fn(&Survey) -> Option<u64>) -> Option<f64> {
        let within = self.evidence.surveys.iter().filter(|(t, _)| self.window.contains(*t));
        let series: Vec<_> = within.filter_map(|(t, survey)| Some((*t, value(survey)? as f64))).collect();
        (series.len() >= 2).then(|| floor_rate(&series))
    }

    /// The line that allocated most of what a process kept. Imports don't count, though their trace may reach into the
    /// window. Nor does a backward pass: any slow leak extends the heap, and the backward pass touches the new pages
    /// first.
    pub fn growth_site(&self, pid: u32) -> Option<Site> {
        let counts = |trace: &Trace, site: &Site| trace.pid == pid && !site.is_import();
        self.busiest_site(self.window.since, MIN_LINE_SHARE, |trace| &trace.kept, counts)
            .map(|(_, site)| site)
            .filter(|it| !it.is_update())
    }

    /// The statement that a process was in at every census, and therefore between them. It is `None` if the job takes
    /// steps, because the statement is then the whole training.
    pub fn one_statement(&self, pid: u32) -> Option<&'a Site> {
        let sites = self.statements(pid)?;
        sites.last().copied().filter(|last| sites.len() >= 2 && sites.iter().all(|it| is_same_place(it, last)))
    }

    /// Whether each census found the process in a new statement, outside any loop. Such growth does not repeat.
    pub fn runs_straight_through(&self, pid: u32) -> bool {
        self.statements(pid).is_some_and(|it| it.len() >= 2 && it.windows(2).all(|two| !is_same_place(two[0], two[1])))
    }

    fn statements(&self, pid: u32) -> Option<Vec<&'a Site>> {
        let censuses = self.evidence.censuses(&PoolId::Host).filter(|(t, it)| it.pid == pid && *t >= self.window.since);
        let sites: Option<_> = censuses.map(|(_, it)| it.statement.as_deref()).collect();
        sites.filter(|_| self.alerts.pace().latest().is_none())
    }

    /// The process and the line that made most of the peaks since `since`.
    pub fn peak_site(&self, since: f64) -> Option<(u32, Site)> {
        self.peak_site_with(since, MIN_LINE_SHARE)
    }

    /// The same, for a job that has done nothing but rise.
    pub fn largest_site(&self, since: f64) -> Option<(u32, Site)> {
        self.peak_site_with(since, MIN_COPY_SHARE)
    }

    fn peak_site_with(&self, since: f64, min_share: f64) -> Option<(u32, Site)> {
        // Imports are a part of every job, and are to blame only if it got no further.
        let last = self.evidence.traces.last().and_then(|(_, trace)| trace.at_peak.first()?.site.as_ref());
        let was_importing = last.is_some_and(Site::is_import);
        self.busiest_site(since, min_share, |trace| &trace.at_peak, |_, site| was_importing || !site.is_import())
    }

    fn busiest_site(
        &self,
        since: f64,
        min_share: f64,
        rises: fn(&Trace) -> &[Rise],
        counts: impl Fn(&Trace, &Site) -> bool,
    ) -> Option<(u32, Site)> {
        let mut by_line: BTreeMap<(&str, u32), (f64, u32, &Site)> = BTreeMap::new();
        let mut uncaught = 0.0;
        for (_, trace) in self.evidence.traces.iter().filter(|(t, _)| *t >= since) {
            uncaught += rises(trace).iter().filter(|it| it.site.is_none()).map(|it| it.bytes as f64).sum::<f64>();
            let caught = rises(trace).iter().filter_map(|rise| Some((rise.site.as_ref()?, rise.bytes)));
            for (site, bytes) in caught.filter(|(site, _)| counts(trace, site)) {
                by_line.entry((&site.file, site.line)).or_insert((0.0, trace.pid, site)).0 += bytes as f64;
            }
        }
        let total: f64 = by_line.values().map(|line| line.0).sum();
        let (bytes, pid, site) = by_line.into_values().max_by(|a, b| a.0.total_cmp(&b.0))?;
        (bytes >= min_share * total && bytes >= MIN_SHARE_OF_UNCAUGHT * uncaught).then(|| (pid, site.clone()))
    }

    /// The directory whose files are much of a snapshot's shared memory.
    pub fn shm_directory(&self, snapshot: &Snapshot) -> Option<&'a Group> {
        let directory = self.evidence.latest_survey()?.shm_folder.as_ref();
        directory.filter(|it| it.bytes as f64 >= MIN_DIRECTORY_SHARE * snapshot.shared as f64)
    }

    pub fn rank_of(&self, pid: u32) -> Option<u32> {
        self.summary.processes.get(&pid)?.rank
    }

    /// Attributes a cause to a process and its rank.
    pub fn blame(&self, pid: Option<u32>, mut diagnosis: Diagnosis) -> Diagnosis {
        (diagnosis.cause.pid, diagnosis.cause.rank) = (pid, pid.and_then(|pid| self.rank_of(pid)));
        diagnosis
    }

    pub fn who(&self, pid: u32) -> String {
        self.summary.processes.get(&pid).map_or_else(|| format!("process {pid}"), |info| info.label())
    }

    /// `, mostly helper.py`: the commonest name among the processes that are new in `after`.
    pub fn new_processes(&self, before: &Snapshot, after: &Snapshot) -> String {
        let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
        let new = after.processes.iter().filter(|process| before.processes.iter().all(|old| old.0 != process.0));
        for info in new.filter_map(|process| self.summary.processes.get(&process.0)) {
            *counts.entry(if info.worker { "DataLoader workers" } else { &info.name }).or_default() += 1;
        }
        let commonest = counts.into_iter().max_by_key(|(_, count)| *count);
        commonest.map(|(name, _)| format!(", mostly {name}")).unwrap_or_default()
    }

    /// ` at step 412`: a census may be hours older than the report that quotes it.
    pub fn when(&self, t: f64) -> String {
        match self.alerts.pace().step_at(t) {
            Some(step) => format!(" at {} {}", self.summary.step_word(), format_count(step.round() as u64)),
            None => format!(" after {}", format_span(t)),
        }
    }

    /// `2.50 MiB a step`, or by time where there are no steps.
    pub fn rate(&self, bytes_per_s: f64) -> String {
        match self.alerts.pace().rate(self.window.since, self.window.until) {
            Some(steps_per_s) => format!("{} a {}", size(bytes_per_s / steps_per_s), self.summary.step_word()),
            None => format_rate(bytes_per_s, self.window.seconds()),
        }
    }

    /// `2.50 MiB a step: 80% of the growth`.
    pub fn rate_and_share(&self, bytes_per_s: f64, total: f64) -> String {
        format!("{}: {} of the growth", self.rate(bytes_per_s), percent(bytes_per_s / total))
    }
}

fn is_same_place(a: &Site, b: &Site) -> bool {
    (&a.file, a.line, &a.callers) == (&b.file, b.line, &b.callers)
}
