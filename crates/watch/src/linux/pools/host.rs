//! Host memory: the kernel's tightest limit, or a declared one where that is tighter still.

use super::super::spill::Follower;
use super::pool::{Observation, Pool, Query};
use memwarden_judge::common::pool::RAY_LIMIT_SOURCE;
use memwarden_judge::sampling::{EARLY_ENOUGH, movement_bytes, sample_interval_s};
use memwarden_judge::{Fact, PoolId};
use memwarden_sensors::{CgroupFollower, DeclaredLimit, Host, MemoryPressure, Reading};

/// Memory pressure is read only above this share of the limit.
const PRESSURE_MATTERS: f64 = 0.9;
/// The kernel's high-water mark includes file cache. It shows a peak only if the cache changed by less than
/// `MAX_CACHE_CHANGE` of the limit, and is under `MAX_CACHE` of it.
const MAX_CACHE_CHANGE: f64 = 0.005;
const MAX_CACHE: f64 = 0.5;

pub struct HostPool {
    sensor: Host,
    follower: CgroupFollower,
    declared: Option<DeclaredLimit>,
    ray_threshold: Option<f64>,
    spill: Option<Follower>,
    last: Observation,
    /// The kernel's pool at the last reading, and the change in it that would count as movement.
    still: (u64, u64),
    /// The scan whose unseen peak has been counted.
    counted_scan: u64,
    /// When the figures that are read once for each sample were last read.
    detailed_at: Option<f64>,
    /// The kernel's mark and the cache then.
    high_water: Option<(u64, u64)>,
    pressure: Option<(f64, MemoryPressure)>,
}

impl HostPool {
    pub fn new(
        sensor: Host,
        declared: Option<DeclaredLimit>,
        ray_threshold: Option<f64>,
        spill: Option<Follower>,
    ) -> Self {
        let (follower, last, still, counted_scan, detailed_at, high_water, pressure) = Default::default();
        Self {
            sensor,
            follower,
            declared,
            ray_threshold,
            spill,
            last,
            still,
            counted_scan,
            detailed_at,
            high_water,
            pressure,
        }
    }

    /// The peak that the kernel's mark shows, if it has moved.
    fn high_water(&mut self, reading: &Reading) -> Option<u64> {
        let (cache, limit) = (reading.cache_bytes, reading.limit_bytes as f64);
        let now = self.sensor.high_water().map(|mark| (mark, cache));
        let ((earlier_mark, earlier_cache), (mark, _)) = std::mem::replace(&mut self.high_water, now).zip(now)?;
        let is_still = (cache.abs_diff(earlier_cache) as f64) < MAX_CACHE_CHANGE * limit;
        let is_clear = mark > earlier_mark && is_still && (cache as f64) < MAX_CACHE * limit;
        is_clear.then(|| mark.saturating_sub(cache.max(earlier_cache)) + reading.swap_used_bytes)
    }

    /// The rate of refaults, and the share of the time that was stalled.
    fn pressure(&mut self, t: f64, is_near: bool) -> Option<(u64, f64)> {
        let now = is_near.then(|| (t, self.sensor.memory_pressure()));
        let ((then, before), (_, now)) = std::mem::replace(&mut self.pressure, now).zip(now)?;
        let seconds = (t - then).max(1e-3);
        let stalled = now.stalled_s.zip(before.stalled_s).map_or(0.0, |(now, before)| (now - before) / seconds);
        let refault_rate = now.refaulted_bytes.saturating_sub(before.refaulted_bytes) as f64 / seconds;
        Some((refault_rate as u64, (stalled.min(1.0) * 100.0).round() / 100.0))
    }
}

impl Pool for HostPool {
    fn id(&self) -> PoolId {
        PoolId::Host
    }

    fn read(&mut self, query: &Query, facts: &mut Vec<Fact>) -> Option<Observation> {
        let Query { t, job, .. } = query;
        self.follower.follow(*t, &mut self.sensor, job.largest);
        let unreadable = |error| facts.push(Fact::Note(format!("host memory is not being watched: {error}")));
        let kernels = self.sensor.read().map_err(unreadable).ok()?;
        facts.extend(self.sensor.problems().iter().map(|it| Fact::Note(format!("a limit may be missed: {it}"))));
        let kernels_used = kernels.used_bytes + kernels.swap_used_bytes;
        let declared = self.declared.as_mut().and_then(|declared| declared.reading(&kernels, job));
        let is_new_scan = std::mem::replace(&mut self.counted_scan, job.scan) != job.scan;
        let others_bytes = declared.as_ref().map(|it| {
            let measured = kernels.used_bytes.saturating_sub(it.used_bytes);
            let moved = is_new_scan.then(|| (kernels_used + self.last.spilled.bytes).abs_diff(self.still.0));
            others_bytes(self.last.others_bytes, measured, moved)
        });
        let readings = (&self.sensor, &kernels, declared.as_ref());
        let spilled = self.spill.as_mut().map(|spill| spill.follow(*t, readings, job, facts)).unwrap_or_default();
        let mut now = Observation {
            reading: declared.unwrap_or(kernels),
            others_bytes,
            spilled,
            unseen_peak: None,
            ..self.last.clone()
        };
        if now.reading.limit_source != self.last.reading.limit_source {
            self.high_water = None;
            now.kills_as_group = others_bytes.is_none() && self.sensor.kills_as_group();
        }

        let mut peak = is_new_scan.then(|| now.used() + job.unseen_peak);
        if query.closes_sample || self.detailed_at.is_none_or(|at| t - at >= EARLY_ENOUGH * sample_interval_s(*t)) {
            self.detailed_at = Some(*t);
            let is_near = now.used() as f64 >= PRESSURE_MATTERS * now.reading.limit_bytes as f64;
            (now.refault_rate, now.stalled) = self.pressure(*t, is_near && others_bytes.is_none()).unwrap_or_default();
            peak = peak.max(others_bytes.map_or_else(|| self.high_water(&now.reading), |_| None));
        }
        // A declared limit can be passed, and the kernel's can't.
        let ceiling = others_bytes.map_or(now.reading.limit_bytes + now.reading.swap_limit_bytes, |_| u64::MAX);
        now.unseen_peak = peak.map(|peak| peak.min(ceiling.saturating_add(spilled.bytes)));
        if spilled.peak_bytes > spilled.bytes {
            now.unseen_peak = now.unseen_peak.max(Some(now.used() - spilled.bytes + spilled.peak_bytes));
        }
        self.last = now.clone();
        if let Some(share) = self.ray_threshold.filter(|share| *share < 1.0) {
            now.reading = under_ray(now.reading, share);
        }
        self.still = (kernels_used + spilled.bytes, movement_bytes(now.reading.limit_bytes, now.reading.headroom()));
        Some(now)
    }

    fn has_moved(&mut self) -> bool {
        let (used, movement) = self.still;
        let spilled = self.spill.as_ref().map_or(0, Follower::bytes);
        !self.sensor.read().is_ok_and(|now| (now.used_bytes + now.swap_used_bytes + spilled).abs_diff(used) <= movement)
    }
}

/// What the kernel's pool holds besides the job. The job is scanned a moment before the pool is read, so `measured` may
/// be off by as much as the pool `moved` around that scan. With no new scan, the known value is kept.
fn others_bytes(known: Option<u64>, measured: u64, moved: Option<u64>) -> u64 {
    let known = known.unwrap_or(measured);
    moved.map_or(known, |moved| known.clamp(measured.saturating_sub(moved), measured.saturating_add(moved)))
}

/// Ray kills before the kernel does, however much swap is free.
fn under_ray(reading: Reading, share: f64) -> Reading {
    let limit_source = format!("{RAY_LIMIT_SOURCE}, {:.0}% of {}", 100.0 * share, reading.limit_source).into();
    let limit_bytes = (share * reading.limit_bytes as f64) as u64;
    Reading { limit_bytes, limit_source, swap_limit_bytes: 0, swap_used_bytes: 0, ..reading }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_job_takes_or_frees_after_its_scan_is_not_laid_on_others() {
        assert_eq!(others_bytes(Some(500), 460, Some(70)), 500);
        assert_eq!(others_bytes(Some(500), 540, Some(70)), 500);
        assert_eq!(others_bytes(Some(500), 900, None), 500);
    }

    #[test]
    fn a_change_in_others_is_followed_though_the_job_keeps_growing() {
        assert_eq!(others_bytes(None, 500, None), 500);
        assert_eq!(others_bytes(Some(500), 900, Some(0)), 900);
        assert_eq!(others_bytes(Some(500), 100, Some(10)), 110);
    }
}
