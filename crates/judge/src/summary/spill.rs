//! What `--spill` did for a job, and when to report it.

use crate::common::pool::PoolId;
use crate::record::devices::DeviceSpill;
use crate::record::event::{Event, Fact, Limit, Sample, SpillEvent, StepCost};
use crate::record::rescue::Rescue;
use crate::summary::progress::Pace;
use serde::Serialize;
use std::collections::BTreeMap;

/// The spilled amount is reported again when it has grown this many times over, and is at least this share of the
/// limit.
const GROWTH_TO_TELL: u64 = 4;
const MIN_SHARE_TO_TELL: f64 = 0.25;
const MIN_DEVICE_BYTES_TO_TELL: u64 = 1 << 30;
/// Step times are compared over at least this many steps and seconds.
const MIN_STEPS: f64 = 4.0;
const MIN_SPAN_S: f64 = 3.0;
/// If RAM use has gone this share of the way from `spills_from` to the limit, the new memory is of a kind that can't
/// spill.
const MAX_ABSORBING: f64 = 0.6;

/// `spill` in `report --json`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SpillSummary {
    pub directory: String,
    pub room_bytes: u64,
    pub peak_bytes: u64,
    pub began_at_s: Option<f64>,
    pub step_time: Option<StepCost>,
    /// The most that one process had from the host, in place of each device's memory.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub device_peak_bytes: BTreeMap<PoolId, u64>,
    /// The first spill from each device, oldest first.
    #[serde(skip)]
    pub first_from_devices: Vec<DeviceSpill>,
    #[serde(skip)]
    pub bytes: u64,
    /// The job's greatest use, in RAM and spilled.
    #[serde(skip)]
    pub need_bytes: u64,
    /// When that first passed the limit, and the job would have been killed.
    #[serde(skip)]
    pub passed_limit_at_s: Option<f64>,
    #[serde(skip)]
    ceiling: u64,
    /// When this attempt began to spill, to disk or from a device.
    #[serde(skip)]
    pub since_s: Option<f64>,
    #[serde(skip)]
    is_on_disk: bool,
    #[serde(skip)]
    pub told: Vec<(f64, SpillEvent)>,
}

impl SpillSummary {
    /// `pace` already includes the event.
    pub fn observe(&mut self, Event { t, fact }: &Event, pace: &Pace) {
        match fact {
            Fact::Spill(SpillEvent::Ready { directory }) => self.directory.clone_from(directory),
            Fact::Spill(SpillEvent::Unavailable { .. }) => {}
            Fact::Spill(event) => self.told.push((*t, event.clone())),
            Fact::Limit(limit) if limit.pool == PoolId::Host => {
                (self.room_bytes, self.ceiling) = (limit.spill_room, limit.ceiling())
            }
            Fact::Sample(sample) if sample.pool == PoolId::Host => {
                (self.bytes, self.peak_bytes) = (sample.spilled, self.peak_bytes.max(sample.spilled));
                self.need_bytes = self.need_bytes.max(sample.peak);
                if sample.peak > self.ceiling {
                    self.passed_limit_at_s.get_or_insert(*t);
                }
                if sample.spilled > 0 {
                    self.began_at_s.get_or_insert(*t);
                    self.since_s.get_or_insert(*t);
                    self.is_on_disk = true;
                }
            }
            Fact::DeviceSpill(spill) => {
                if !self.device_peak_bytes.contains_key(&spill.pool) {
                    self.first_from_devices.push(*spill.clone());
                }
                let peak = self.device_peak_bytes.entry(spill.pool.clone()).or_default();
                *peak = spill.bytes.max(*peak);
                self.began_at_s.get_or_insert(*t);
                self.since_s.get_or_insert(*t);
            }
            Fact::Progress(_) => self.step_time = self.cost_between(pace, 0.0, *t).or(self.step_time),
            Fact::Rescue(Rescue::Restarted) => (self.since_s, self.is_on_disk) = (None, false),
            _ => {}
        }
    }

    /// Compares the step time in the spilling part of this span with the step time before spilling began.
    pub fn cost_between(&self, pace: &Pace, from: f64, to: f64) -> Option<StepCost> {
        let ((first, last), began) = (pace.span()?, self.since_s?);
        let step_s = |from: f64, to: f64| {
            let steps = pace.steps_between(from, to);
            (steps >= MIN_STEPS).then(|| (to - from) / steps)
        };
        let (from, to) = (from.max(began), to.min(last));
        Some(StepCost {
            before_s: step_s(first, began)?,
            since_s: step_s(from, to).filter(|_| to - from >= MIN_SPAN_S)?,
        })
    }

    /// What to report after a sample: the start of spilling, its first measured cost, or a large increase.
    pub fn news(&self, limit_bytes: u64) -> Option<SpillEvent> {
        let (bytes, cost, since) = (self.bytes, self.step_time, self.since_s.filter(|_| self.is_on_disk)?);
        let last = self.told.iter().rfind(|(_, it)| !matches!(it, SpillEvent::Device { .. }));
        let (told_bytes, told_cost) = match last.filter(|(at, _)| *at >= since) {
            Some((_, SpillEvent::Began { bytes })) => (*bytes, None),
            Some((_, SpillEvent::Grew { bytes, cost })) => (*bytes, *cost),
            _ => return Some(SpillEvent::Began { bytes }),
        };
        let has_grown = bytes / GROWTH_TO_TELL >= told_bytes && bytes as f64 >= MIN_SHARE_TO_TELL * limit_bytes as f64;
        (has_grown || (told_cost.is_none() && cost.is_some())).then_some(SpillEvent::Grew { bytes, cost })
    }

    /// The same for devices. They are reported together, since ranks spill alike.
    pub fn device_news(&self) -> Option<SpillEvent> {
        let (pool, bytes) = (self.first_from_devices.first()?.pool.clone(), *self.device_peak_bytes.values().max()?);
        let told = self.told.iter().rev().find_map(|(_, event)| match event {
            SpillEvent::Device { bytes, cost, .. } => Some((*bytes, cost.is_some())),
            _ => None,
        });
        let has_grown = |told: u64| bytes / GROWTH_TO_TELL >= told && bytes >= MIN_DEVICE_BYTES_TO_TELL;
        let is_news = told.is_none_or(|(told, had_cost)| has_grown(told) || (!had_cost && self.step_time.is_some()));
        is_news.then_some(SpillEvent::Device { pool, bytes, cost: self.step_time })
    }
}

/// The use at which the job dies. That is the end of the spill's room for as long as new memory goes there.
pub fn end_bytes(limit: &Limit, sample: &Sample) -> u64 {
    let (mark, in_ram) = (limit.spills_from as f64, sample.floor.saturating_sub(sample.spilled) as f64);
    let is_absorbing = limit.pool.is_device() || in_ram < mark + MAX_ABSORBING * (limit.bytes as f64 - mark);
    limit.ceiling().saturating_add(if is_absorbing { limit.spill_room.max(sample.spilled) } else { sample.spilled })
}

/// The next level at which growth is explained though the job survives: `spills_from`, and then each doubling of it.
pub fn next_milestone(limit: &Limit, highest: u64) -> u64 {
    limit.spills_from.saturating_mul(
        (highest / limit.spills_from.max(1)).saturating_add(1).checked_next_power_of_two().unwrap_or(u64::MAX),
    )
}
