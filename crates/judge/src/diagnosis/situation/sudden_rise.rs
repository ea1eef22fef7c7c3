//! Peaks that climb above a flat floor, and the last rise before a death.

use super::advice;
use super::context::Context;
use super::result::Diagnosis;
use crate::common::growth::Levels;
use crate::record::evidence::{Site, Snapshot};
use crate::record::finding::CauseKind;

/// The end of a window may hold the job's death, so peaks are compared over this share of it.
const BEFORE_THE_END: f64 = 0.95;
/// Each third of a window is long enough to hold a peak.
const PARTS: usize = 3;
/// The floor counts as flat when it gains less than this share of what the peaks do.
const MAX_FLOOR_SHARE: f64 = 0.25;
/// Peaks that gain less than this share of the limit are noise.
const MIN_PEAKS_GAIN: f64 = 0.02;
/// With no stack to go by, a process is named if it took this share of a rise.
const MIN_CULPRIT_SHARE: f64 = 0.3;
/// One kind of memory is the cause of a rise when it is this share of it.
const MOST_OF_A_RISE: f64 = 0.5;

pub struct RisingPeaks<'a> {
    pub context: Context<'a>,
    pub floor: f64,
    pub bytes_per_s: f64,
}

impl<'a> RisingPeaks<'a> {
    pub fn of(context: Context<'a>) -> Option<Self> {
        let ((history, ceiling), window) = (context.host()?, context.window.part(0.0, BEFORE_THE_END));
        let minima = Levels::over(window, PARTS, |part| history.lowest(part.since, part.until))?;
        let peaks = Levels::over(window, PARTS, |part| history.highest(part.since, part.until))?;
        let rising = minima.gain() < MAX_FLOOR_SHARE * peaks.gain() && peaks.gain() >= MIN_PEAKS_GAIN * ceiling;
        let is_jobs = !context.job_only || largest_own_rise(context) >= MOST_OF_A_RISE * peaks.gain();
        (rising && is_jobs).then_some(Self { context, floor: minima.last(), bytes_per_s: peaks.rate(window) })
    }
}

/// The most that the job's own processes were seen to rise by. A pool that it shares has other programs' peaks too.
fn largest_own_rise(Context { evidence, window, .. }: Context) -> f64 {
    let held = evidence.snapshots.iter().filter(|(t, _)| window.contains(*t)).map(|(_, it)| it.own + it.maybe_copied);
    let lowest = held.clone().min().unwrap_or(0);
    let held = held.map(|bytes| bytes - lowest);
    let traces = evidence.traces.iter().filter(|(t, _)| *t >= window.since);
    held.chain(traces.map(|(_, trace)| trace.at_peak.iter().map(|rise| rise.bytes).sum())).max().unwrap_or(0) as f64
}

pub struct SuddenRise<'a> {
    pub context: Context<'a>,
    /// The level that the job had been working at; `None` if it never reached a steady state.
    pub steady_level: Option<f64>,
    pub bytes: f64,
    pub ceiling: f64,
    /// The lowest and the highest snapshot. Without a steady state, all counts as new.
    pub before: Snapshot,
    pub after: Snapshot,
    /// The most that one process gained.
    pub largest_gain: Option<(u32, f64)>,
    traced: Option<(u32, Site)>,
}

impl<'a> SuddenRise<'a> {
    /// The climb that began at some time after `since`, and lasted to the window's end.
    pub fn of(context: Context<'a>, since: f64, steady_level: Option<f64>) -> Self {
        let snapshots = &context.evidence.snapshots;
        let first = snapshots.partition_point(|(t, _)| *t < since).saturating_sub(1);
        let recent = || snapshots[first..].iter().filter(|(t, _)| *t < context.window.until).map(|(_, it)| it);
        let before = steady_level.and(recent().min_by_key(|it| it.used)).cloned().unwrap_or_default();
        let after = recent().max_by_key(|it| it.used).cloned().unwrap_or_default();
        let ceiling = context.host().map_or(0.0, |(_, ceiling)| ceiling);
        let reached = if context.summary.last_kill.is_some() { ceiling } else { after.used as f64 };
        let own_before = |pid| before.processes.iter().find(|it| it.0 == pid).map_or(0.0, |it| it.1 as f64);
        let gains = after.processes.iter().map(|it| (it.0, it.1 as f64 - own_before(it.0)));
        let largest_gain = gains.max_by(|a, b| a.1.total_cmp(&b.1));
        let traced = if steady_level.is_some() { context.peak_site(since) } else { context.largest_site(since) };
        let bytes = reached - steady_level.unwrap_or(0.0);
        Self { context, steady_level, bytes, ceiling, before, after, largest_gain, traced }
    }

    pub fn gain(&self, value: impl Fn(&Snapshot) -> u64) -> f64 {
        value(&self.after) as f64 - value(&self.before) as f64
    }

    /// Whether these bytes are most of the rise.
    pub fn is_mostly(&self, bytes: f64) -> bool {
        self.bytes > 0.0 && bytes > MOST_OF_A_RISE * self.bytes
    }

    /// The process that was traced rising, or that gained much, or that the kernel chose.
    pub fn culprit(&self) -> Option<u32> {
        let gained_much = self.largest_gain.filter(|(_, gain)| *gain > MIN_CULPRIT_SHARE * self.bytes);
        let victim = self.context.summary.last_kill.and_then(|(_, victim)| victim);
        self.traced.as_ref().map(|(pid, _)| *pid).or(gained_much.map(|(pid, _)| pid)).or(victim)
    }

    pub fn who(&self) -> String {
        self.culprit().map_or_else(|| "the job".to_owned(), |pid| self.context.who(pid))
    }

    /// A cause that names the process and the line, with the most specific advice for them.
    pub fn diagnosis(&self, kind: CauseKind, summary: String, usual_fix: &str) -> Diagnosis {
        let (pid, site) = (self.culprit(), self.traced.as_ref().map(|(_, site)| site));
        let diagnosis = advice::at_site(self.context, pid, site, Diagnosis::new(kind, summary, usual_fix));
        self.context.blame(pid, diagnosis.allocated_at(site.cloned()))
    }
}
