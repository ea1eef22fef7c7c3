//! One accelerator. It is read as each agent's report comes, so that the driver's figure and the allocator's are of
//! one moment, and on a timer when no reports come.

use super::super::spill::{Spilled, steadied};
use super::pool::{Observation, Pool, Query};
use memwarden_judge::record::devices::{DeviceAccount, DeviceUse, DriverMemory, Level, Moment, Shares, Tenant};
use memwarden_judge::{Fact, PoolId};
use memwarden_sensors::{Device, Process, Reading, TreeUsage};

/// A rise of this share of the device is worth a list of its processes.
const NOTABLE: f64 = 0.01;
/// Otherwise, the interval between listings is this share of the job's age, within these bounds.
const LISTING_SHARE: f64 = 1.0 / 30.0;
const LISTING_S: (f64, f64) = (2.0, 900.0);
/// An agent that steps reports at least every 2 s. The driver may show a dead process's cache for about as long.
const TIMER_AFTER_S: f64 = 5.0;

pub struct DevicePool {
    id: PoolId,
    /// `None` where no driver shows it.
    device: Option<Device>,
    account: DeviceAccount,
    /// The driver's process ids are not this namespace's.
    pids_hidden: bool,
    /// The job is known to use the device. A device that it never touches is not one of its pools.
    in_use: bool,
    /// The least that the driver ever showed as used.
    lowest: Option<u64>,
    source: Option<String>,
    /// When a process last reported it, or one that did was seen to have ended.
    heard_at: Option<f64>,
    /// When its processes were last listed, and the highest figures at any such time.
    listed: Option<(f64, [u64; 3])>,
    start_up_end: f64,
    spill_room: u64,
}

impl DevicePool {
    pub fn new(id: PoolId, device: Option<Device>, pids_hidden: bool) -> Self {
        let (account, in_use, lowest, source, heard_at, listed, start_up_end, spill_room) = Default::default();
        Self { id, device, account, pids_hidden, in_use, lowest, source, heard_at, listed, start_up_end, spill_room }
    }

    /// Takes in the reports. Says whether any is from a process that is new here.
    fn update_account(&mut self, query: &Query) -> bool {
        if !query.reports.is_empty()
            && std::mem::replace(&mut self.start_up_end, query.start_up_end) != self.start_up_end
        {
            self.account.restart_baseline();
            self.listed = None;
        }
        let mut any_new = false;
        for report in &query.reports {
            any_new |= self.account.report(report.device_bytes, report.allocator);
        }
        let reports_now = |pid| query.reports.iter().any(|report| report.allocator.pid == pid);
        let count = self.account.allocators().len();
        self.account.retain(|pid| reports_now(pid) || Process(pid).stat().is_some_and(|stat| !stat.ended));
        if !query.reports.is_empty() || self.account.allocators().len() < count {
            (self.heard_at, self.in_use) = (Some(query.t), true);
        }
        any_new
    }

    /// Listing a device's processes costs far more than reading its total, so that is done at new highs, and
    /// otherwise ever more rarely.
    fn is_listing_due(&mut self, t: f64, level: Level) -> bool {
        let now = [level.floor, level.peak, level.floor.saturating_add(level.cache)];
        let (at, highs) = self.listed.unwrap_or((f64::NEG_INFINITY, [0; 3]));
        let higher = now.iter().zip(highs).any(|(now, high)| *now as f64 > high as f64 + NOTABLE * level.limit as f64);
        let due = higher || t - at >= (LISTING_SHARE * t).clamp(LISTING_S.0, LISTING_S.1);
        if due {
            self.listed = Some((t, std::array::from_fn(|index| highs[index].max(now[index]))));
        }
        due
    }

    /// Detects use of a device that no agent has reported. If process ids are hidden, a rise since the start counts as
    /// use.
    fn notice_use(&mut self, driver: &Reading, tenants: &[Tenant], job: &TreeUsage) {
        let lowest = self.lowest.map_or(driver.used_bytes, |lowest| lowest.min(driver.used_bytes));
        self.lowest = Some(lowest);
        let rose = (driver.used_bytes - lowest) as f64 > NOTABLE * driver.limit_bytes as f64;
        let cannot_tell = self.pids_hidden || tenants.is_empty();
        self.in_use |= tenants.iter().any(|tenant| job.pids.contains(&tenant.pid)) || (rose && cannot_tell);
    }

    fn limit_source(&self, level: &Level) -> String {
        match (&self.source, self.heard_at) {
            _ if level.is_fraction => "PyTorch's per-process fraction".to_owned(),
            (Some(source), Some(_)) => format!("{source}, without the cache that PyTorch can reuse"),
            (Some(source), None) => source.clone(),
            (None, _) => "the device's size, with only this job's tensors counted".to_owned(),
        }
    }
}

impl Pool for DevicePool {
    fn id(&self) -> PoolId {
        self.id.clone()
    }

    fn read(&mut self, query: &Query, facts: &mut Vec<Fact>) -> Option<Observation> {
        let any_new = self.update_account(query);
        let moment = match &query.reports[..] {
            [] if self.heard_at.is_some_and(|at| query.t - at < TIMER_AFTER_S) => return None,
            [] => Moment::OnTimer,
            reports if reports.iter().any(|report| report.at_error) => Moment::AtError,
            _ => Moment::BetweenSteps,
        };
        let unreadable = |error| facts.push(Fact::Note(format!("cannot read {}: {error}", self.id)));
        let driver = self.device.as_ref().and_then(|device| device.read_own().map_err(unreadable).ok().flatten());
        if moment == Moment::OnTimer && driver.is_none() {
            return None;
        }
        let memory = driver.as_ref().map(|it| DriverMemory { total: it.limit_bytes, used: it.used_bytes });
        let level = self.account.level(memory, moment);
        self.source = driver.as_ref().map(|it| it.limit_source.to_string()).or(self.source.take());

        if self.is_listing_due(query.t, level) || any_new || moment == Moment::AtError {
            let tenants = driver.as_ref().and(self.device.as_ref()).and_then(Device::tenants).unwrap_or_default();
            driver.iter().for_each(|driver| self.notice_use(driver, &tenants, &query.job));
            let (allocators, is_job) = (self.account.allocators(), |pid| query.job.pids.contains(&pid));
            let shares = driver
                .map(|it| Shares::of(it.used_bytes.saturating_sub(it.kernel_bytes), &tenants, &allocators, is_job));
            let (at_error, stale) = (moment == Moment::AtError, moment == Moment::OnTimer && !allocators.is_empty());
            let usage = DeviceUse { pool: self.id(), allocators, shares, at_error, stale };
            facts.extend(self.in_use.then_some(Fact::DeviceUse(usage)));
        }
        let reading = Reading {
            limit_bytes: level.limit,
            limit_source: self.limit_source(&level).into(),
            used_bytes: level.floor.min(level.limit),
            cache_bytes: level.cache,
            ..Reading::default()
        };
        let (unseen_peak, at_error) = (Some(level.peak), moment == Moment::AtError);
        self.spill_room = steadied(self.spill_room, level.spill_room);
        let spilled = Spilled {
            bytes: level.floor.saturating_sub(level.limit),
            peak_bytes: level.spilled,
            room_bytes: self.spill_room,
            mark_bytes: if self.spill_room > 0 { level.limit } else { 0 },
            ..Spilled::default()
        };
        let observation = Observation { unseen_peak, at_error, spilled, settled: level.settled, ..reading.into() };
        (self.in_use && level.limit > 0).then_some(observation)
    }
}
