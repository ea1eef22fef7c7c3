//! Causes of growth that no one process's size shows.

use super::growth::Growth;
use super::wording::{self, count, percent, size};
use super::{Case, Found};
use crate::evidence::{Snapshot, Survey};
use crate::finding::CauseKind;
use std::collections::BTreeMap;

impl Case<'_> {
    pub(super) fn outside(&self, growth: &Growth) -> Vec<Found> {
        let gains = |rate: f64| format!("{}: {} of the growth", self.rate(rate), percent(rate / growth.total));
        let mut found = Vec::new();
        let mut add =
            |kind, rate: f64, summary, fix| found.push(self.found(kind, summary, fix, Some(rate / growth.total), None));

        let neighbours_rate = self.survey_rate(|survey| Some(neighbours_bytes(survey)));
        let copied_rate = self.survey_rate(|survey| survey.copied);
        let can_copy = growth.last.maybe_copied as f64 >= 0.3 * growth.unseen * self.window.seconds();
        let is_neighbours = !can_copy || neighbours_rate.is_some_and(|rate| rate > 0.5 * growth.unseen);
        // Forks that pile up are counted by their arrival, however little of them is yet their own.
        let forks = !is_neighbours && growth.piling_up;
        let (arrivals, unseen) =
            if forks { (growth.arrivals + growth.unseen, 0.0) } else { (growth.arrivals, growth.unseen) };

        let (from, to, name) = (growth.first.count, growth.last.count, self.newcomers(growth.first, growth.last));
        let summary = format!("the job has gone from {from} to {to} processes{name}, adding {}", gains(arrivals));
        add(CauseKind::TooManyProcesses, arrivals, summary, wording::FIX_CHILDREN);

        let summary = format!("{} gains {}", self.shared_memory(growth.last), gains(growth.shared));
        add(CauseKind::SharedMemory, growth.shared, summary, wording::FIX_MEMORY_FILES);

        let summary =
            format!("the kernel's own memory (page tables, sockets, open files) gains {}", gains(growth.kernel));
        add(CauseKind::Unknown, growth.kernel, summary, wording::FIX_KERNEL);

        if is_neighbours {
            let summary = format!("memory outside the job{} gains {}", self.neighbours(), gains(unseen));
            add(CauseKind::Neighbour, unseen, summary, wording::FIX_NEIGHBOUR);
        } else if copied_rate.is_some_and(|rate| rate > 0.3 * unseen) {
            let copied = self.evidence.surveys.last().and_then(|(_, survey)| survey.copied).unwrap_or(0);
            let summary = format!(
                "forked processes have copied {} of their parent's pages, and copy {}",
                size(copied as f64),
                gains(unseen)
            );
            add(CauseKind::CopyOnWrite, unseen, summary, wording::FIX_COPY_ON_WRITE);
        } else {
            let summary = format!("pages copied after a fork, or other programs, gain {}", gains(unseen));
            add(CauseKind::Unknown, unseen, summary, wording::FIX_UNKNOWN);
        }
        found
    }

    fn survey_rate(&self, value: impl Fn(&Survey) -> Option<u64>) -> Option<f64> {
        let within = self.evidence.surveys.iter().filter(|(t, _)| (self.window.since..self.window.until).contains(t));
        let mut values = within.filter_map(|(t, survey)| Some((t, value(survey)? as f64)));
        let (first, last) = (values.next()?, values.next_back()?);
        Some((last.1 - first.1) / (last.0 - first.0))
    }

    /// `, mostly helper.py`.
    pub(super) fn newcomers(&self, before: &Snapshot, after: &Snapshot) -> String {
        let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
        let new = after.processes.iter().filter(|process| before.processes.iter().all(|old| old.0 != process.0));
        for info in new.filter_map(|process| self.summary.processes.get(&process.0)) {
            *counts.entry(if info.worker { "DataLoader workers" } else { &info.name }).or_default() += 1;
        }
        counts
            .into_iter()
            .max_by_key(|(_, count)| *count)
            .map(|(name, _)| format!(", mostly {name}"))
            .unwrap_or_default()
    }

    /// ` (12 processes of python hold 3.00 GiB)`.
    pub(super) fn neighbours(&self) -> String {
        let groups = self.evidence.surveys.last().map_or(&[][..], |(_, survey)| &survey.neighbours);
        let notable = groups.iter().filter(|group| group.bytes >= groups[0].bytes / 10).take(3);
        let named: Vec<_> = notable
            .map(|it| format!("{}: {} in {}", it.name, size(it.bytes as f64), count(it.count, "process")))
            .collect();
        if named.is_empty() { String::new() } else { format!(" ({})", named.join("; ")) }
    }

    /// Names the folder that holds most of the pool's shared memory, if one does.
    pub(super) fn shared_memory(&self, snapshot: &Snapshot) -> String {
        let folder = self.evidence.surveys.last().and_then(|(_, survey)| survey.shm_folder.as_ref());
        match folder.filter(|folder| folder.bytes >= snapshot.shared / 3) {
            Some(it) => {
                format!("shared memory ({} in {} holding {})", count(it.count, "file"), it.name, size(it.bytes as f64))
            }
            None => format!("shared memory ({}, in segments or memory-backed files)", size(snapshot.shared as f64)),
        }
    }
}

pub(super) fn neighbours_bytes(survey: &Survey) -> u64 {
    survey.neighbours.iter().fold(0, |total, group| total.saturating_add(group.bytes))
}
