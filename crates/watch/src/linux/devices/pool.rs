//! One device's samples, and the record of who holds it.

use super::driver::Look;
use crate::{Gauge, Ledger};
use memwarden_judge::Fact;
use memwarden_judge::devices::{DevicePool, DeviceUse, Level, Shares};
use memwarden_sensors::{Device, Reading};

/// A rise of this share of the device is worth a closer look.
const NOTABLE: u64 = 100;
/// How long the driver may go on showing a dead process's cache, which would be taken for use.
const RELEASE_S: f64 = 5.0;

pub struct Pool {
    pub name: String,
    /// What tells it from other devices, in the words of the first process that reported it.
    pub identity: String,
    pub device: Option<Device>,
    pub state: DevicePool,
    pub gauge: Gauge,
    /// The job is known to use it. A device that it never touches is none of its pools.
    pub in_use: bool,
    /// The least that the driver ever showed as used.
    lowest: u64,
    source: Option<String>,
    /// When it last had a living process that reports it.
    reported_at: Option<f64>,
    /// When its holders were last looked into, and the highest figures at any such time.
    examined: (f64, [u64; 3]),
}

impl Pool {
    pub fn new(name: String, identity: String, device: Option<Device>) -> Self {
        let (gauge, state, examined) = (Gauge::new(&name), DevicePool::default(), (f64::NEG_INFINITY, [0; 3]));
        let (in_use, reported_at) = (false, None);
        Self { name, identity, device, state, gauge, in_use, lowest: u64::MAX, source: None, reported_at, examined }
    }

    pub fn settle(&mut self) {
        self.state.settle();
        self.examined = (f64::NEG_INFINITY, [0; 3]);
    }

    fn note_reporters(&mut self, t: f64) {
        if !self.state.allocators().is_empty() {
            self.reported_at = Some(t);
        }
    }

    pub fn is_read_on_timer(&mut self, t: f64) -> bool {
        self.note_reporters(t);
        self.reported_at.is_none_or(|at| t - at >= RELEASE_S)
    }

    /// Listing a device's processes costs far more than reading its total, so that is done at new highs, and
    /// otherwise ever more rarely.
    pub fn wants_examining(&mut self, t: f64, level: Level) -> bool {
        let ((at, highs), now) = (self.examined, [level.floor, level.peak, level.floor.saturating_add(level.cache)]);
        let higher = now.iter().zip(highs).any(|(now, high)| now.saturating_sub(high) > level.limit / NOTABLE);
        let wanted = higher || t - at >= (t / 30.0).clamp(2.0, 900.0);
        if wanted {
            self.examined = (t, std::array::from_fn(|index| highs[index].max(now[index])));
        }
        wanted
    }

    /// For a device that no agent has reported. Where process ids are hidden, a rise since the start must do.
    pub fn notice_use(&mut self, look: &Look, is_job: impl Fn(u32) -> bool, ids_hidden: bool) {
        self.lowest = self.lowest.min(look.whole.used);
        let rose = look.whole.used - self.lowest > look.whole.total / NOTABLE;
        let cannot_tell = ids_hidden || look.tenants.is_empty();
        self.in_use |= look.tenants.iter().any(|tenant| is_job(tenant.pid)) || (rose && cannot_tell);
    }

    pub fn sample(&mut self, t: f64, look: Option<&Look>, at_error: bool, ledger: &mut Ledger) -> Level {
        let level = self.state.level(look.map(|look| look.whole), at_error);
        self.note_reporters(t);
        self.source = look.map(|look| look.source.clone()).or(self.source.take());
        let source = match (&self.source, self.reported_at.is_some()) {
            _ if level.is_fraction => "PyTorch's per-process fraction".to_owned(),
            (Some(source), true) => format!("{source}, PyTorch's cache left out"),
            (Some(source), false) => source.clone(),
            (None, _) => "the device's size, with only this job's tensors counted".to_owned(),
        };
        if level.limit > 0 {
            let (limit_bytes, used_bytes, cache_bytes) = (level.limit, level.floor, level.cache);
            let reading =
                Reading { limit_bytes, limit_source: source.into(), used_bytes, cache_bytes, ..Reading::default() };
            self.gauge.add(ledger, t, &reading, || false);
            if let Some(sample) = self.gauge.pending() {
                (sample.peak, sample.settled) = (sample.peak.max(level.peak), level.settled);
            }
            self.gauge.flush_if_due(ledger, t);
        }
        level
    }

    pub fn usage(&self, look: Option<&Look>, at_error: bool, is_job: impl Fn(u32) -> bool) -> Fact {
        let allocators = self.state.allocators();
        let shares = look.map(|it| Shares::of(it.whole.used.saturating_sub(it.own), &it.tenants, &allocators, is_job));
        Fact::DeviceUse(DeviceUse { pool: self.name.clone(), allocators, shares, at_error })
    }
}
