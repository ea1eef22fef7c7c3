//! Which pool each device is. Each process may number the devices differently, and so may the watcher.

use super::background::{Answer, Background};
use super::pools::{AllocatorReport, DevicePool, PoolSet};
use super::source;
use crate::ledger::Ledger;
use crate::protocol::{DeviceErrorReport, DeviceFigures, DeviceReport, Frame};
use memwarden_judge::record::devices::{Allocator, DeviceError, ErrorFigures, Work};
use memwarden_judge::{DeviceKind, PoolId};
use memwarden_sensors::{Device, Devices};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// Each pool has a thread. No machine has this many devices or partitions.
const MAX_POOLS: usize = 128;
/// A driver can take seconds to start. Reports wait for it until it has had this long.
const OPEN_TIMEOUT: Duration = Duration::from_millis(500);
/// The kernel gives its first PID namespace this number.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// A process's use of a device is stray, or only a context, if it holds under 1 MiB there, or under this share of what
/// it holds on its current device.
const STRAY_SHARE: f64 = 0.1;
const STRAY_BYTES: f64 = (1 << 20) as f64;

/// What tells a device from the others.
enum Identity {
    Driver(Device),
    Uuid(DeviceKind, String),
    Index(DeviceKind, u32),
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Driver(a), Self::Driver(b)) => a.is(b),
            (Self::Uuid(a, x), Self::Uuid(b, y)) => (a, x) == (b, y),
            (Self::Index(a, x), Self::Index(b, y)) => (a, x) == (b, y),
            _ => false,
        }
    }
}

pub struct DeviceMap {
    opening: Option<Background<(), Devices>>,
    driver: Devices,
    pools: Vec<(PoolId, Identity)>,
    /// By process and its own name for a device.
    names: BTreeMap<(u32, PoolId), PoolId>,
    pids_hidden: bool,
}

impl DeviceMap {
    pub fn new() -> Self {
        let pids_hidden = std::fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() != FIRST_PID_NAMESPACE);
        let mut opening = Background::spawn("gpu-driver", |()| Devices::open());
        opening.ask(());
        let (driver, pools, names) = Default::default();
        Self { opening: Some(opening), driver, pools, names, pids_hidden }
    }

    /// Adds the visible devices' pools once the driver has started, and says whether it has.
    pub fn discover(&mut self, t: f64, timeout: Duration, pools: &mut PoolSet, ledger: &mut Ledger) -> bool {
        match self.opening.as_mut().map(|opening| opening.answer(timeout)) {
            None => return true,
            Some(Answer::Pending) => return false,
            Some(Answer::Ready(driver)) => self.driver = driver,
            Some(Answer::Failed) => self.driver.problems.push("memwarden met an error of its own".to_owned()),
        }
        self.opening = None;
        for problem in std::mem::take(&mut self.driver.problems) {
            ledger.note(t, format!("a device may be missed: {problem}"));
        }
        for (device, index) in self.driver.visible.clone().into_iter().zip(0..) {
            self.add(PoolId::Device(DeviceKind::Cuda, index), Identity::Driver(device), pools);
        }
        true
    }

    fn add(&mut self, id: PoolId, identity: Identity, pools: &mut PoolSet) {
        let device = if let Identity::Driver(device) = &identity { Some(device.clone()) } else { None };
        pools.add(Box::new(DevicePool::new(id.clone(), device, self.pids_hidden)));
        self.pools.push((id, identity));
    }

    /// Hands each of a report's devices to its pool.
    pub fn report(&mut self, t: f64, pid: u32, report: &DeviceReport, pools: &mut PoolSet, ledger: &mut Ledger) {
        if !self.discover(t, OPEN_TIMEOUT, pools, ledger) {
            return;
        }
        for figures in &report.devices {
            let Some(pool) = self.find(report.kind, figures, pools) else { continue };
            let allocator = Allocator { pid, stray: is_stray(report, figures), ..figures.allocator };
            pools.report(&pool, AllocatorReport { device_bytes: figures.total, allocator, at_error: report.at_error });
            self.names.insert((pid, PoolId::Device(report.kind, figures.index)), pool);
        }
    }

    fn find(&mut self, kind: DeviceKind, figures: &DeviceFigures, pools: &mut PoolSet) -> Option<PoolId> {
        let (index, uuid) = (figures.index, figures.uuid.as_deref());
        let device = self.driver.find(index as usize, uuid.unwrap_or_default()).filter(|_| kind == DeviceKind::Cuda);
        let identity = match (device, uuid) {
            (Some(device), _) => Identity::Driver(device.clone()),
            (None, Some(uuid)) => Identity::Uuid(kind, uuid.to_owned()),
            (None, None) => Identity::Index(kind, index),
        };
        if let Some((id, _)) = self.pools.iter().find(|(_, known)| *known == identity) {
            return Some(id.clone());
        }
        let mut ids = (index..=u32::MAX).map(|number| PoolId::Device(kind, number));
        let id =
            ids.find(|id| self.pools.iter().all(|(taken, _)| taken != id)).filter(|_| self.pools.len() < MAX_POOLS)?;
        self.add(id.clone(), identity, pools);
        Some(id)
    }

    /// The pool that a process means by a name of its own.
    pub fn pool_of(&self, pid: u32, own_name: PoolId) -> PoolId {
        let key = (pid, own_name);
        self.names.get(&key).cloned().unwrap_or(key.1)
    }

    /// A process's own name for a pool; `None` for a device that it does not use.
    pub fn own_name(&self, pid: u32, pool: &PoolId) -> Option<PoolId> {
        if !pool.is_device() {
            return Some(pool.clone());
        }
        self.names.iter().find(|(key, known)| key.0 == pid && *known == pool).map(|(key, _)| key.1.clone())
    }

    pub fn forget(&mut self, ended: &[u32]) {
        self.names.retain(|(pid, _), _| !ended.contains(pid));
    }

    pub fn error(&self, pid: u32, DeviceErrorReport { text, frames, error }: DeviceErrorReport) -> DeviceError {
        let said = ErrorFigures::parse(&text);
        // An optimizer may call a closure, which is the model's work.
        let is_operator =
            |file: &&str| file.contains("/torch/") && !file.contains("/nn/") && !file.contains("/autograd/");
        let mut operators = frames.iter().map(|frame| frame.0.as_str()).take_while(is_operator);
        let sets_up =
            |(file, _, function): &Frame| file.contains("/torch/nn/") && ["__init__", "_apply"].contains(&&**function);
        let in_deepspeeds =
            |(file, _, function): &Frame| file.contains("/deepspeed/") && function == "_take_model_step";
        DeviceError {
            pool: self.pool_of(pid, error.pool.clone()),
            pid,
            request_bytes: said.request,
            free_bytes: said.free,
            allowed_bytes: said.allowed,
            // Temporaries have been freed by the time that the agent can look.
            allocated_bytes: said.allocated.unwrap_or(error.allocated_bytes),
            cached_bytes: said.cached.unwrap_or(error.cached_bytes).saturating_sub(error.graph_bytes),
            site: source::site_of(&frames),
            in_optimizer: operators.any(|file| file.contains("/torch/optim/")) || frames.iter().any(in_deepspeeds),
            in_model_setup: frames.iter().any(sets_up),
            refusal: memwarden_judge::common::engines::Refusal::parse(&text),
            work: Work::of(&frames),
            ..error
        }
    }
}

fn is_stray(report: &DeviceReport, on: &DeviceFigures) -> bool {
    let current = report.devices.iter().find(|it| it.index == report.current).map_or(0, |it| it.allocator.allocated);
    let failed_here = report.at_error && (on.allocator.refusals > 0 || on.index == report.current);
    !failed_here && (on.allocator.allocated as f64) < (STRAY_SHARE * current as f64).max(STRAY_BYTES)
}
