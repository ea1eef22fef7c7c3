//! How often a pool is read, and which readings are recorded.
//!
//! Samples get rarer as a job ages, which bounds a recording's size. A rise is recorded in detail at any age.

pub mod scanning;

use crate::common::pool::PoolId;
use crate::record::event::{Fact, Limit, Sample};

/// Readings are frequent enough to see the headroom fill at this rate, which is twice what one thread can do with small
/// pages.
const FILL_BYTES_PER_S: f64 = 4e9;
/// Faster readings would take over 1% of a core.
pub const MIN_READING_INTERVAL_S: f64 = 0.02;
pub const MAX_READING_INTERVAL_S: f64 = 1.0;

/// A job's life so far is covered by about this many regular samples.
const SAMPLES_PER_AGE: f64 = 300.0;
/// The forecast needs a dozen samples in its shortest window of 2.5 s.
pub const MIN_SAMPLE_INTERVAL_S: f64 = 0.2;
/// This sets the size of a long recording.
const MAX_SAMPLE_INTERVAL_S: f64 = 60.0;
/// A rise is recorded twice as finely as a young job is.
const RISE_INTERVAL_S: f64 = MIN_SAMPLE_INTERVAL_S / 2.0;
/// Readings don't fall exactly on the interval, so one that comes a little early counts.
pub const EARLY_ENOUGH: f64 = 0.9;
/// A pool that is exactly as it was, and under half full, is recorded this many times more rarely.
const IDLE_SLOWDOWN: f64 = 10.0;

/// A change of this share of the limit counts as movement, and a rise by as much gets a sample.
const NOTICEABLE: f64 = 0.004;
/// Very near the limit, this share of the headroom counts as movement, so that the last rise is seen.
const NOTICEABLE_OF_HEADROOM: f64 = 0.1;
/// A pool that has not moved for this long is calm, and is sampled no more than once a second.
const CALM_AFTER_S: f64 = 4.0;
/// The machine's free swap changes all the time, so the limit is recorded again only at this share of it.
const SWAP_CHANGE: f64 = 0.05;

/// A job's life so far is covered by about this many regular snapshots, which are far larger than samples.
const SNAPSHOTS_PER_AGE: f64 = 60.0;
const MIN_SNAPSHOT_INTERVAL_S: f64 = 0.3;
const MIN_CALM_SNAPSHOT_INTERVAL_S: f64 = 5.0;
const MAX_SNAPSHOT_INTERVAL_S: f64 = 900.0;
/// A rise by this share of the limit gets a snapshot, so that a death has some fifty behind it.
const SNAPSHOT_RISE: f64 = 0.02;

/// A rise below a recent peak gets no extra record. Each horizon says how long a peak stays recent, in sample
/// intervals: for an old job 2 minutes, an hour and a day. Each has its own allowance of extra records, so recurring
/// peaks use up only the short horizons' allowance, and a real leak is still recorded.
const HORIZONS: [f64; 3] = [2.0, 60.0, 1440.0];
/// Each horizon's allowance is refilled once in this many regular records, so together they add at most a quarter.
const RECORDS_PER_REFILL: f64 = 12.0;

/// Seconds between regular samples, `age_s` into a job.
pub fn sample_interval_s(age_s: f64) -> f64 {
    (age_s / SAMPLES_PER_AGE).clamp(MIN_SAMPLE_INTERVAL_S, MAX_SAMPLE_INTERVAL_S)
}

/// Seconds until the next reading, given the host's headroom and the interval that is otherwise wanted.
pub fn reading_interval_s(headroom_bytes: u64, wanted_s: f64) -> f64 {
    (headroom_bytes as f64 / FILL_BYTES_PER_S).min(wanted_s).clamp(MIN_READING_INTERVAL_S, MAX_READING_INTERVAL_S)
}

/// The change that ends a calm pool's wait for its next regular reading.
pub fn movement_bytes(limit_bytes: u64, headroom_bytes: u64) -> u64 {
    (NOTICEABLE * limit_bytes as f64).min(NOTICEABLE_OF_HEADROOM * headroom_bytes as f64) as u64
}

/// The highest level that has been recorded within one horizon.
#[derive(Clone, Copy, Debug, Default)]
struct RecentHigh {
    recorded: u64,
    /// The highest readings of the last period and of this one.
    seen: [u64; 2],
    period_ends: f64,
    /// How much of its allowance of extra records is used.
    spent: f64,
}

/// Detects a rise that deserves an extra record. A new all-time high always does, since their number is bounded. A rise
/// below an old peak does while the allowance lasts, which is enough to follow one climb to the limit.
#[derive(Clone, Debug)]
struct RiseDetector {
    /// The rise that counts, as a share of the limit.
    min_rise: f64,
    all_time: u64,
    recent: [RecentHigh; HORIZONS.len()],
    refilled_at: f64,
}

impl RiseDetector {
    fn new(min_rise: f64) -> Self {
        Self { min_rise, all_time: 0, recent: Default::default(), refilled_at: 0.0 }
    }

    fn observe(&mut self, t: f64, bytes: u64) {
        for (high, horizon) in self.recent.iter_mut().zip(HORIZONS) {
            if t >= high.period_ends {
                high.recorded = high.recorded.min(high.seen[0].max(high.seen[1]));
                high.seen = [high.seen[1], 0];
                high.period_ends = t + horizon * sample_interval_s(t).max(MAX_READING_INTERVAL_S);
            }
            high.seen[1] = high.seen[1].max(bytes);
        }
    }

    fn exceeds(&self, high: u64, bytes: u64, limit: u64) -> bool {
        bytes.saturating_sub(high) as f64 > self.min_rise * limit as f64
    }

    /// The shortest horizon in which this is a rise, and which has allowance left to record it.
    fn horizon_with_allowance(&self, bytes: u64, limit: u64) -> Option<usize> {
        let has_allowance = |high: &RecentHigh| high.spent + 1.0 <= self.min_rise.recip();
        self.recent.iter().position(|high| has_allowance(high) && self.exceeds(high.recorded, bytes, limit))
    }

    fn is_rise(&self, bytes: u64, limit: u64) -> bool {
        self.exceeds(self.all_time, bytes, limit) || self.horizon_with_allowance(bytes, limit).is_some()
    }

    /// `extra` says that the record came before its regular time, which is every `interval_s`.
    fn record(&mut self, t: f64, bytes: u64, limit: u64, extra: bool, interval_s: f64) {
        if let Some(horizon) =
            self.horizon_with_allowance(bytes, limit).filter(|_| extra && !self.exceeds(self.all_time, bytes, limit))
        {
            self.recent[horizon].spent += 1.0;
        }
        let refill = (t - std::mem::replace(&mut self.refilled_at, t)) / interval_s / RECORDS_PER_REFILL;
        for high in &mut self.recent {
            (high.recorded, high.spent) = (high.recorded.max(bytes), (high.spent - refill).max(0.0));
        }
        self.all_time = self.all_time.max(bytes);
    }
}

/// Thins one pool's readings into samples, keeping their floor and their peak.
#[derive(Clone, Debug)]
pub struct Sampler {
    pool: PoolId,
    limit: Option<Limit>,
    pending: Option<Sample>,
    last: Option<(f64, Sample)>,
    rises: RiseDetector,
    /// When use last moved, and to where.
    moved: (f64, u64),
}

impl Sampler {
    pub fn new(pool: PoolId) -> Self {
        Self { pool, limit: None, pending: None, last: None, rises: RiseDetector::new(NOTICEABLE), moved: (0.0, 0) }
    }

    pub fn is_calm(&self, t: f64) -> bool {
        t - self.moved.0 > CALM_AFTER_S
    }

    /// Seconds between regular samples.
    pub fn interval_s(&self, t: f64) -> f64 {
        if self.is_calm(t) { sample_interval_s(t).max(MAX_READING_INTERVAL_S) } else { sample_interval_s(t) }
    }

    fn limit_bytes(&self) -> u64 {
        self.limit.as_ref().map_or(0, |limit| limit.bytes)
    }

    /// Takes in one reading, whose `floor` is the use now, and gives what is to be recorded.
    pub fn add(&mut self, t: f64, limit: &Limit, reading: Sample) -> Vec<Fact> {
        let mut facts = Vec::new();
        if self.limit.as_ref().is_none_or(|known| has_changed(known, limit)) {
            facts.extend(self.flush(t));
            facts.push(Fact::Limit(Limit { pool: self.pool.clone(), ..limit.clone() }));
            (self.limit, self.rises) = (Some(limit.clone()), RiseDetector::new(NOTICEABLE));
        }
        if reading.floor.abs_diff(self.moved.1) as f64 > NOTICEABLE * limit.bytes as f64 {
            self.moved = (t, reading.floor);
        }
        self.rises.observe(t, reading.peak);
        let earlier = self.pending.as_ref().unwrap_or(&reading);
        let (floor, peak) = (earlier.floor.min(reading.floor), earlier.peak.max(reading.peak));
        let spilled = earlier.spilled.max(reading.spilled);
        self.pending = Some(Sample { pool: self.pool.clone(), floor, peak, spilled, ..reading });
        if self.is_due(t) {
            facts.extend(self.flush(t));
        }
        facts
    }

    fn is_due(&self, t: f64) -> bool {
        let Some(((at, last), pending)) = self.last.as_ref().zip(self.pending.as_ref()) else { return true };
        let idle = (pending.floor, pending.peak) == (last.floor, last.peak) && pending.peak < self.limit_bytes() / 2;
        let regular_s = self.interval_s(t) * if idle { IDLE_SLOWDOWN } else { EARLY_ENOUGH };
        t - at >= regular_s || (t - at >= RISE_INTERVAL_S && self.rises.is_rise(pending.peak, self.limit_bytes()))
    }

    /// Records a pending rise when the pool gave no new reading. Waiting for the next reading would record it too late.
    pub fn flush_rise(&mut self, t: f64) -> Option<Fact> {
        let has_risen = self.pending.as_ref().is_some_and(|it| self.rises.is_rise(it.peak, self.limit_bytes()));
        if has_risen { self.flush(t) } else { None }
    }

    /// The sample of all readings since the last one.
    pub fn flush(&mut self, t: f64) -> Option<Fact> {
        let (sample, interval_s) = (self.pending.take()?, self.interval_s(t));
        let extra = self.last.as_ref().is_some_and(|(at, _)| t - at < EARLY_ENOUGH * interval_s);
        self.rises.record(t, sample.peak, self.limit_bytes(), extra, interval_s);
        self.last = Some((t, sample.clone()));
        Some(Fact::Sample(sample))
    }
}

fn has_changed(known: &Limit, now: &Limit) -> bool {
    let swap_moved = now.swap_bytes.abs_diff(known.swap_bytes) as f64 > SWAP_CHANGE * now.bytes as f64;
    now.bytes != known.bytes || now.source != known.source || swap_moved || now.spill_room != known.spill_room
}

/// When the job's processes are worth a snapshot.
#[derive(Clone, Debug)]
pub struct SnapshotSchedule {
    taken_at: Option<f64>,
    rises: RiseDetector,
}

impl Default for SnapshotSchedule {
    fn default() -> Self {
        Self { taken_at: None, rises: RiseDetector::new(SNAPSHOT_RISE) }
    }
}

impl SnapshotSchedule {
    /// Whether to take one now; if so, it counts as taken.
    pub fn is_due(&mut self, t: f64, used: u64, limit: u64, calm: bool) -> bool {
        let min_interval_s = if calm { MIN_CALM_SNAPSHOT_INTERVAL_S } else { MIN_SNAPSHOT_INTERVAL_S };
        let interval_s = (t / SNAPSHOTS_PER_AGE).clamp(min_interval_s, MAX_SNAPSHOT_INTERVAL_S);
        let regular = self.taken_at.is_none_or(|at| t - at >= interval_s);
        self.rises.observe(t, used);
        let due = regular || self.rises.is_rise(used, limit);
        if due {
            self.rises.record(t, used, limit, !regular, interval_s);
            self.taken_at = Some(t);
        }
        due
    }
}
