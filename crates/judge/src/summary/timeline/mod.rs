//! A job over time, for the views that draw it. Like the summary, it is a fold over events.

mod share;
mod track;
mod trend;

pub use share::{JobPeak, job_bytes};
pub use track::{Absorb, Track};
pub use trend::Growth;

use crate::Summary;
use crate::common::growth::Window;
use crate::common::pool::{PoolId, RAY_LIMIT_SOURCE};
use crate::record::devices::DeviceError;
use crate::record::event::{Event, Fact, Raised, Sample};
use crate::record::evidence::Snapshot;
use crate::record::peaks::Peak;
use crate::record::rescue::Rescue;
use crate::summary::shortage::Lack;
use share::Share;
use std::collections::BTreeMap;

/// These bound the memory of a month's timeline, and are more than a chart can show apart.
const MAX_MARKS: usize = 2000;
const MAX_PHASES: usize = 48;
const MAX_RANK_POINTS: usize = 128;
const MAX_LIMIT_POINTS: usize = 256;
const MIN_SNAPSHOTS: usize = 128;
/// A pool keeps this many times more points than the steps, the far larger snapshots, and each phase do.
const POINTS_PER_STEP: usize = 8;
const POINTS_PER_SNAPSHOT: usize = 32;
const POINTS_PER_PHASE_PEAK: usize = 128;
/// Steps that span less than this share of the run were not the job's main work.
const MIN_STEPPING_SHARE: f64 = 0.25;

/// A pool's use over a stretch of time. The kinds of page are those of its highest sample.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    pub floor: u64,
    pub peak: u64,
    pub shared: u64,
    pub cache: u64,
    pub swap: u64,
    pub spilled: u64,
}

impl From<&Sample> for Level {
    fn from(&Sample { floor, peak, shared, cache, swap, spilled, .. }: &Sample) -> Self {
        Self { floor, peak, shared, cache, swap, spilled }
    }
}

impl Absorb for Level {
    fn absorb(&mut self, later: Self) -> bool {
        let higher = later.peak > self.peak;
        *self = Self { floor: self.floor.min(later.floor), ..if higher { later } else { *self } };
        higher
    }
}

impl Absorb for Snapshot {
    fn absorb(&mut self, later: Self) -> bool {
        let higher = later.used > self.used;
        if higher {
            *self = later;
        }
        higher
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step(pub u64);

impl Absorb for Step {
    fn absorb(&mut self, later: Self) -> bool {
        *self = later;
        true
    }
}

#[derive(Clone, Debug)]
pub struct PoolHistory {
    pub levels: Track<Level>,
    pub limits: Track<u64>,
}

/// Something that happened at a moment. Alerts are in the summary.
#[derive(Clone, Debug, PartialEq)]
pub enum Mark {
    Kill(Option<u32>),
    /// A process ended on an error that stands for a lack of memory.
    Crash(u32, Lack),
    Raised(Raised),
    /// A device refused an allocation, which the process may yet survive.
    Refused {
        pool: PoolId,
        pid: u32,
        number: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Timeline {
    max_points: usize,
    pub pools: BTreeMap<PoolId, PoolHistory>,
    pub steps: Track<Step>,
    pub snapshots: Track<Snapshot>,
    pub latest_snapshot: Snapshot,
    /// The most that each process was seen to hold of its own.
    pub process_peaks: BTreeMap<u32, u64>,
    /// What each rank's processes hold of their own.
    pub ranks: BTreeMap<u32, Track<u64>>,
    /// The peaks that a callback measured between steps, by pool and phase.
    pub step_peaks: BTreeMap<(PoolId, String), Track<u64>>,
    pub marks: Vec<(f64, Mark)>,
    pub first_step_s: Option<f64>,
    share: Share,
    /// The number of each process's latest device error.
    device_errors: BTreeMap<u32, u64>,
}

impl Timeline {
    /// Keeps up to `max_points` points for each pool.
    pub fn new(max_points: usize) -> Self {
        Self {
            max_points,
            pools: BTreeMap::new(),
            steps: Track::new(max_points / POINTS_PER_STEP),
            snapshots: Track::new((max_points / POINTS_PER_SNAPSHOT).max(MIN_SNAPSHOTS)),
            latest_snapshot: Snapshot::default(),
            process_peaks: BTreeMap::new(),
            ranks: BTreeMap::new(),
            step_peaks: BTreeMap::new(),
            marks: Vec::new(),
            first_step_s: None,
            share: Share::default(),
            device_errors: BTreeMap::new(),
        }
    }

    /// `summary` already includes the event.
    pub fn observe(&mut self, event: &Event, summary: &Summary) {
        let t = event.t;
        match &event.fact {
            Fact::Limit(limit) => {
                let new = || PoolHistory { levels: Track::new(self.max_points), limits: Track::new(MAX_LIMIT_POINTS) };
                self.pools.entry(limit.pool.clone()).or_insert_with(new).limits.push(t, limit.bytes);
                if limit.pool == PoolId::Host {
                    self.share.limit(&limit.source);
                }
            }
            Fact::Sample(sample) => {
                if let Some(pool) = self.pools.get_mut(&sample.pool) {
                    pool.levels.push(t, sample.into());
                }
                if sample.pool == PoolId::Host {
                    self.share.sample(sample.peak);
                }
            }
            Fact::Progress(progress) => {
                self.first_step_s.get_or_insert(t);
                self.steps.push(t, Step(progress.step));
            }
            Fact::Rescue(Rescue::Saved { step: Some(step), .. } | Rescue::Resumed { step, .. }) => {
                self.steps.push(t, Step(*step));
            }
            Fact::Snapshot(snapshot) => self.snapshot(t, snapshot, summary),
            Fact::OomKill(kill) if kill.of_job => self.mark(t, Mark::Kill(kill.pid)),
            Fact::Crash(crash) => self.mark(t, Mark::Crash(crash.pid, Lack::Host(crash.kind))),
            Fact::Raised(raised) if !self.has_crashed(raised.pid) => self.mark(t, Mark::Raised(*raised)),
            Fact::DeviceError(error) => self.device_error(t, error),
            Fact::Peaks(peaks) => peaks.iter().for_each(|peak| self.step_peak(t, peak)),
            _ => {}
        }
    }

    fn device_error(&mut self, t: f64, error: &DeviceError) {
        // An error is recorded again as more is learnt of it.
        let is_new = self.device_errors.insert(error.pid, error.number) != Some(error.number);
        let refused = Mark::Refused { pool: error.pool.clone(), pid: error.pid, number: error.number };
        if !error.fatal {
            if is_new && !error.probing {
                self.mark(t, refused);
            }
        } else if !self.has_crashed(error.pid) {
            // The refusal, the exception and the process's end are one event, at the time of the first.
            self.marks.retain(|(_, mark)| !matches!(mark, Mark::Raised(raised) if raised.pid == error.pid));
            let crash = Mark::Crash(error.pid, Lack::Device(error.pool.clone()));
            match self.marks.iter_mut().rfind(|(_, mark)| *mark == refused) {
                Some((_, mark)) => *mark = crash,
                None => self.mark(t, crash),
            }
        }
    }

    fn has_crashed(&self, pid: u32) -> bool {
        self.marks.iter().any(|(_, mark)| matches!(mark, Mark::Crash(crashed, _) if *crashed == pid))
    }

    fn step_peak(&mut self, t: f64, peak: &Peak) {
        let key = (peak.pool.clone(), peak.phase.clone());
        if self.step_peaks.len() < MAX_PHASES || self.step_peaks.contains_key(&key) {
            self.step_peaks
                .entry(key)
                .or_insert_with(|| Track::new(self.max_points / POINTS_PER_PHASE_PEAK))
                .push(t, peak.peak_bytes);
        }
    }

    fn mark(&mut self, t: f64, mark: Mark) {
        // The last marks tell how the job ended, and the first how the trouble began.
        if self.marks.len() >= MAX_MARKS {
            self.marks.remove(MAX_MARKS / 2);
        }
        self.marks.push((t, mark));
    }

    fn snapshot(&mut self, t: f64, snapshot: &Snapshot, summary: &Summary) {
        let mut ranks = BTreeMap::new();
        for process in &snapshot.processes {
            self.process_peaks.entry(process.0).or_default().absorb(process.1);
            if let Some(rank) = summary.processes.get(&process.0).and_then(|info| info.rank) {
                let total: &mut u64 = ranks.entry(rank).or_default();
                *total = total.saturating_add(process.1);
            }
        }
        for (rank, bytes) in ranks {
            self.ranks.entry(rank).or_insert_with(|| Track::new(MAX_RANK_POINTS)).push(t, bytes);
        }
        self.share.snapshot(snapshot);
        self.snapshots.push(t, snapshot.clone());
        self.latest_snapshot.clone_from(snapshot);
    }

    pub fn job_peak(&self, summary: &Summary) -> Option<JobPeak> {
        let pool = summary.pool(&PoolId::Host).filter(|pool| pool.peak_bytes > 0)?;
        // Ray's own processes are not the workers' children, but the job can't run without them.
        let estimated = !self.share.is_alone() && !pool.limit_source.starts_with(RAY_LIMIT_SOURCE);
        Some(JobPeak { bytes: if estimated { self.share.highest() } else { pool.peak_bytes }, estimated })
    }

    /// Whether the job's floor in a pool was still rising when its work ended, however far from the limit.
    pub fn growth(&self, pool: &PoolId, summary: &Summary) -> Growth {
        let minima: Vec<(f64, u64)> = if *pool == PoolId::Host && !self.share.is_alone() {
            self.snapshots.points().iter().map(|(t, snapshot)| (*t, job_bytes(snapshot))).collect()
        } else {
            let levels = self.pools.get(pool).map_or(&[][..], |pool| pool.levels.points());
            levels.iter().map(|(t, level)| (*t, level.floor)).collect()
        };
        // All before the first step is start-up, however long.
        let start = self.first_step_s.unwrap_or(0.0);
        let last_step = self.steps.points().last().map(|last| last.0);
        let end = last_step.filter(|end| end - start > MIN_STEPPING_SHARE * (summary.duration_s - start));
        let end = end.unwrap_or(summary.duration_s);
        trend::growth(&minima, Window { since: start, until: end })
    }

    /// The last step reported by time `t`.
    pub fn step_at(&self, t: f64) -> Option<u64> {
        let steps = self.steps.points();
        Some(steps[steps.partition_point(|point| point.0 <= t).checked_sub(1)?].1.0)
    }
}
