//! Thins a pool's frequent readings into samples, keeping their floor and their peak.

use crate::Ledger;
use memwarden_judge::Fact;
use memwarden_judge::event::{Limit, Sample};
use memwarden_judge::forecast::sample_interval_s;
use memwarden_sensors::Reading;

/// A change of this share of the limit counts as movement, and a new high by as much is recorded at once.
const NOTICEABLE: f64 = 0.004;
const CALM_AFTER_S: f64 = 4.0;
const CALM_INTERVAL_S: f64 = 1.0;

pub struct Gauge {
    limit: Limit,
    pending: Option<Sample>,
    /// The time and the figures of the last sample.
    sampled: (f64, u64, u64),
    recorded_high: u64,
    /// When use last moved, and to where.
    moved: (f64, u64),
}

impl Gauge {
    pub fn new(pool: &str) -> Self {
        let limit = Limit { pool: pool.to_owned(), ..Limit::default() };
        Self { limit, pending: None, sampled: (f64::NEG_INFINITY, 0, 0), recorded_high: 0, moved: (0.0, 0) }
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn is_calm(&self, t: f64) -> bool {
        t - self.moved.0 > CALM_AFTER_S
    }

    /// Seconds between samples.
    pub fn interval_s(&self, t: f64) -> f64 {
        if self.is_calm(t) { sample_interval_s(t).max(CALM_INTERVAL_S) } else { sample_interval_s(t) }
    }

    fn noticeable(&self) -> u64 {
        (NOTICEABLE * self.limit.bytes as f64) as u64
    }

    /// Takes in a reading. `kills_as_group` is asked only when the limit has changed.
    pub fn add(&mut self, ledger: &mut Ledger, t: f64, reading: &Reading, kills_as_group: impl FnOnce() -> bool) {
        let swap_moved = reading.swap_limit_bytes.abs_diff(self.limit.swap_bytes) > reading.limit_bytes / 20;
        if reading.limit_bytes != self.limit.bytes || *reading.limit_source != self.limit.source || swap_moved {
            self.flush(ledger, t);
            self.limit = Limit {
                pool: std::mem::take(&mut self.limit.pool),
                bytes: reading.limit_bytes,
                source: reading.limit_source.to_string(),
                swap_bytes: reading.swap_limit_bytes,
                kills_as_group: kills_as_group(),
            };
            self.recorded_high = 0;
            ledger.publish(t, Fact::Limit(self.limit.clone()));
        }
        let used = reading.used_bytes + reading.swap_used_bytes;
        if used.abs_diff(self.moved.1) > self.noticeable() {
            self.moved = (t, used);
        }
        let first = || Sample { pool: self.limit.pool.clone(), floor: used, ..Sample::default() };
        let sample = self.pending.get_or_insert_with(first);
        (sample.floor, sample.peak) = (sample.floor.min(used), sample.peak.max(used));
        (sample.shared, sample.cache, sample.swap) =
            (reading.shared_bytes, reading.cache_bytes, reading.swap_used_bytes);
    }

    /// The sample being gathered, for figures that readings don't carry.
    pub fn pending(&mut self) -> Option<&mut Sample> {
        self.pending.as_mut()
    }

    pub fn is_due(&self, t: f64) -> bool {
        self.pending.as_ref().is_some_and(|sample| {
            let unchanged =
                (sample.floor, sample.peak) == (self.sampled.1, self.sampled.2) && sample.peak < self.limit.bytes / 2;
            let interval = self.interval_s(t) * if unchanged { 10.0 } else { 0.9 };
            let new_high = sample.peak > self.recorded_high + self.noticeable();
            t - self.sampled.0 >= if new_high { sample_interval_s(0.0) / 2.0 } else { interval }
        })
    }

    pub fn flush_if_due(&mut self, ledger: &mut Ledger, t: f64) {
        if self.is_due(t) {
            self.flush(ledger, t);
        }
    }

    pub fn flush(&mut self, ledger: &mut Ledger, t: f64) {
        if let Some(sample) = self.pending.take() {
            self.sampled = (t, sample.floor, sample.peak);
            self.recorded_high = self.recorded_high.max(sample.peak);
            ledger.publish(t, Fact::Sample(sample));
        }
    }
}
