//! What counts as used on a device: everything except the part of the job's cache that PyTorch can release.

use super::allocator::Allocator;
use super::stranded::{SETTLING_REPORTS, Stranded};
use std::collections::BTreeMap;

/// Growth of this share of the limit since the first steps makes a full device worth an alert.
const GROWTH: f64 = 0.02;

/// A whole device, as its driver sees it.
#[derive(Clone, Copy, Debug)]
pub struct DriverMemory {
    pub total: u64,
    pub used: u64,
}

/// When a device was read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// Just after an allocator's report.
    BetweenSteps,
    /// In the middle of a step, so it gives a peak and no floor.
    AtError,
    /// With no recent report. What the allocators have reserved since their last one counts as used.
    OnTimer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    pub limit: u64,
    /// The limit is a process's fraction of the device.
    pub is_fraction: bool,
    pub floor: u64,
    pub peak: u64,
    pub cache: u64,
    /// Under `--spill`: the part of `peak` that the device has no room for, and the most that can be.
    pub spilled: u64,
    pub spill_room: u64,
    /// Nothing shows that use has grown since start-up, so being full raises no alert.
    pub settled: bool,
}

#[derive(Clone, Copy, Debug)]
struct Tracked {
    latest: Allocator,
    /// How far the allocator's last new peak was above its live tensors.
    step_rise: u64,
    /// A peak that no sample has reported yet.
    fresh_peak: u64,
    stranded: Stranded,
}

impl Tracked {
    /// What it holds between steps and can't use for anything else.
    fn held(&self) -> u64 {
        let Allocator { allocated, graph_bytes, .. } = self.latest;
        allocated.saturating_add(graph_bytes).saturating_add(self.stranded.bytes(&self.latest, self.step_rise))
    }
}

#[derive(Clone, Debug, Default)]
pub struct DeviceAccount {
    total: u64,
    processes: BTreeMap<u32, Tracked>,
    /// The last two figures for what is in no allocator. The cache may grow between an allocator's report and the
    /// driver's, so only the lesser is trusted.
    outside: [Option<u64>; 2],
    /// The fraction that last set the limit, and the device's use then.
    capped: Option<(u64, u64)>,
    floor: u64,
    settling: u32,
    baseline: u64,
}

impl DeviceAccount {
    /// Says whether the process is new here.
    pub fn report(&mut self, total: u64, now: Allocator) -> bool {
        // The driver's total is larger because it includes the driver's own memory. Keep it once it is known.
        self.total = self.total.max(total);
        let is_new = !self.processes.contains_key(&now.pid);
        let first = Tracked { latest: now, step_rise: 0, fresh_peak: now.peak, stranded: Stranded::default() };
        let tracked = self.processes.entry(now.pid).or_insert(first);
        if now.peak != tracked.latest.peak {
            tracked.fresh_peak = now.peak;
            // A step that ran out of memory does not predict the peaks of later steps.
            if now.refusals == tracked.latest.refusals {
                tracked.step_rise = now.peak.saturating_sub(now.allocated);
            }
        }
        if now.refusals == tracked.latest.refusals {
            tracked.stranded.observe(&now);
        }
        tracked.latest = now;
        is_new
    }

    /// Steps have begun, so what was held until now was start-up.
    pub fn restart_baseline(&mut self) {
        (self.settling, self.baseline) = (0, 0);
        self.processes.values_mut().for_each(|it| (it.step_rise, it.stranded) = Default::default());
    }

    pub fn retain(&mut self, alive: impl Fn(u32) -> bool) {
        self.processes.retain(|&pid, _| alive(pid));
    }

    pub fn allocators(&self) -> Vec<Allocator> {
        self.processes.values().map(|tracked| tracked.latest).collect()
    }

    pub fn level(&mut self, driver: Option<DriverMemory>, moment: Moment) -> Level {
        let sum = |part: fn(&Tracked) -> u64| self.processes.values().map(part).fold(0, u64::saturating_add);
        let (live, reserved) = (sum(Tracked::held), sum(|it| it.latest.reserved));
        let (on_device, spill_room) = (sum(|it| it.latest.on_device()), sum(|it| it.latest.spill_room));
        if let Some(driver) = driver {
            self.total = driver.total;
            self.outside = [Some(driver.used.saturating_sub(on_device)), self.outside[0]];
        }
        let trusted = if self.processes.is_empty() { 1 } else { 2 };
        let outside = self.outside[..trusted].iter().flatten().copied().min().unwrap_or(0);
        let rise = |tracked: &Tracked| {
            let Allocator { allocated, peak, .. } = tracked.latest;
            tracked.fresh_peak.max(peak.min(allocated.saturating_add(tracked.step_rise))).saturating_sub(allocated)
        };
        let largest = self.processes.values().max_by_key(|tracked| tracked.latest.allocated);
        let fraction = largest.and_then(|it| Some((it, it.latest.allowed?))).filter(|it| it.1 < self.total);
        let fraction = fraction.filter(|(_, allowed)| allowed.saturating_add(outside) < self.total);
        // Keep a fraction as the limit after its process exits, so that the report shows the limit that the job hit.
        // Drop it if something else grows.
        let idle = |used: u64| outside as f64 <= used as f64 + GROWTH * self.total as f64;
        let vacated = self.capped.filter(|&(_, used)| self.processes.is_empty() && idle(used));
        self.capped = fraction.map(|(_, allowed)| (allowed, outside.saturating_add(reserved))).or(vacated);
        let (limit, floor, rise) = match (fraction, vacated) {
            (Some((tracked, allowed)), _) => (allowed, tracked.held(), rise(tracked)),
            (_, Some((allowed, _))) => (allowed, 0, 0),
            _ => (self.total, outside.saturating_add(live), self.processes.values().map(rise).max().unwrap_or(0)),
        };
        self.processes.values_mut().for_each(|tracked| tracked.fresh_peak = 0);
        let end = limit.saturating_add(spill_room);
        let peak = floor.saturating_add(rise).min(end);
        let floor = if moment == Moment::AtError { self.floor.min(floor) } else { floor };
        self.floor = floor;
        if moment != Moment::OnTimer && self.settling < SETTLING_REPORTS {
            (self.settling, self.baseline) = (self.settling + 1, self.baseline.max(floor));
        }
        Level {
            limit,
            is_fraction: limit < self.total,
            floor: floor.min(end),
            peak,
            spilled: peak.saturating_sub(limit),
            spill_room,
            cache: reserved.saturating_sub(live),
            // From outside, a cache that fills can't be told from use.
            settled: moment == Moment::OnTimer || (floor as f64) < self.baseline as f64 + GROWTH * limit as f64,
        }
    }
}
