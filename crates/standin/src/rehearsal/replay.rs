//! The memory that replayed work would have taken.
//!
//! A real run of a call records three levels of memory: at its start, at its end, and the highest until its step ended.
//! A replay that starts higher is assumed to peak higher by the same amount. If that would pass the real peak by more
//! than a little, the call must really run, so that the real allocator decides what it takes.

use super::trace::{self, Device, Trace};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

/// How far a replay may take the peak past what the allocator has really seen, as one part in this many.
const MAX_UNSEEN_PARTS: u64 = 50;

/// One figure for each device. A device that came into use later counts as empty.
#[derive(Clone, Debug, Default)]
struct Levels(Vec<u64>);

impl Levels {
    fn of(trace: &Trace) -> Self {
        Self(trace.devices.iter().map(|it| it.level()).collect())
    }

    fn at(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }
}

#[derive(Default)]
struct Run {
    first_serial: u64,
    start: Levels,
    end: Levels,
    highest: Levels,
    /// The highest level before the same call came again in this step. Later levels include the second call's memory.
    highest_alone: Option<Levels>,
}

#[derive(Default)]
struct Runs {
    all: BTreeMap<u64, Run>,
    /// The runs whose step has not ended yet.
    open: Vec<u64>,
    /// Where the replay that is under way began.
    replay_start: Levels,
    holds: BTreeMap<u64, Levels>,
    last_id: u64,
}

impl Runs {
    fn update_open(&mut self, trace: &mut Trace) {
        let recent: Vec<_> = trace.devices.iter_mut().map(|it| (it.recent, it.recent = it.level()).0).collect();
        for id in &self.open {
            if let Some(run) = self.all.get_mut(id) {
                run.highest = Levels(recent.iter().enumerate().map(|(at, it)| run.highest.at(at).max(*it)).collect());
            }
        }
    }

    fn begin(&mut self, trace: &mut Trace) -> u64 {
        self.update_open(trace);
        self.last_id += 1;
        self.all.insert(self.last_id, Run { first_serial: trace.serial, start: Levels::of(trace), ..Run::default() });
        self.open.push(self.last_id);
        self.last_id
    }

    fn close(&mut self, trace: &mut Trace, id: Option<u64>) {
        self.update_open(trace);
        self.open.retain(|it| id.is_some_and(|id| id != *it));
    }

    /// Returns whether the call may be replayed. `scale` is its size as a multiple of the call that really ran. A
    /// smaller call never raises the recorded peak.
    fn replay(&mut self, trace: &mut Trace, id: u64, scale: f64) -> bool {
        self.update_open(trace);
        let (Some(run), now) = (self.all.get_mut(&id), Levels::of(trace)) else { return false };
        let highest = match self.open.contains(&id) {
            true => run.highest_alone.get_or_insert_with(|| run.highest.clone()),
            false => &run.highest,
        };
        // A call that starts much higher comes at another point of its step, where the same rise need not follow.
        let start = &run.start;
        let is_near = |(at, it): (usize, &Device)| now.at(at) <= start.at(at) + it.peak / MAX_UNSEEN_PARTS;
        let is_exact = scale >= 1.0 && trace.devices.iter().enumerate().all(is_near);
        let rise = |at: usize| (highest.at(at).saturating_sub(start.at(at)) as f64 * scale.max(1.0)) as u64;
        let peak_on = |at: usize| now.at(at) + rise(at);
        let margin = |peak: u64| if is_exact { peak / MAX_UNSEEN_PARTS } else { 0 };
        let mut devices = trace.devices.iter().enumerate();
        let is_covered = devices.all(|(at, it)| peak_on(at) <= it.peak.max(highest.at(at)) + margin(it.peak));
        if is_covered && is_exact {
            for (at, device) in trace.devices.iter_mut().enumerate() {
                device.recent = device.recent.max(peak_on(at));
                if peak_on(at) > device.whole_peak {
                    (device.whole_peak, device.held_at_peak) = (peak_on(at), device.held);
                }
            }
        }
        if is_covered {
            trace.lifetimes.replay(run.first_serial, trace.serial);
        }
        self.replay_start = now;
        is_covered
    }

    /// Counts as held what the real run left allocated, times `scale`, less what the replay has itself allocated.
    fn hold(&mut self, trace: &mut Trace, id: u64, scale: f64) -> u64 {
        let Some(run) = self.all.get(&id) else { return 0 };
        let mut held = Vec::new();
        for (at, device) in trace.devices.iter_mut().enumerate() {
            let left = (run.end.at(at).saturating_sub(run.start.at(at)) as f64 * scale) as u64;
            let bytes = (self.replay_start.at(at) + left).saturating_sub(device.level());
            device.held += bytes;
            device.note_level();
            held.push(bytes);
        }
        self.last_id += 1;
        self.holds.insert(self.last_id, Levels(held));
        self.last_id
    }

    fn release(&mut self, trace: &mut Trace, id: u64) {
        let held = self.holds.remove(&id).unwrap_or_default();
        trace.devices.iter_mut().zip(held.0).for_each(|(device, bytes)| device.held -= bytes);
    }
}

fn with<T>(action: impl FnOnce(&mut Runs, &mut Trace) -> T) -> T {
    static RUNS: Mutex<Option<Runs>> = Mutex::new(None);
    let mut runs: MutexGuard<_> = RUNS.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let mut trace = trace::lock();
    let result = action(runs.get_or_insert_default(), &mut trace);
    trace.publish();
    result
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_begin_run() -> u64 {
    with(Runs::begin)
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_end_run(id: u64) {
    with(|runs, trace| runs.all.entry(id).or_default().end = Levels::of(trace));
}

/// Zero closes every run, at the end of a step.
#[unsafe(no_mangle)]
extern "C" fn memwarden_close_run(id: u64) {
    with(|runs, trace| runs.close(trace, Some(id).filter(|id| *id > 0)));
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_forget_run(id: u64) {
    with(|runs, _| (runs.all.remove(&id), runs.open.retain(|it| *it != id)));
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_replay(id: u64, scale: f64) -> bool {
    with(|runs, trace| runs.replay(trace, id, scale))
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_hold(id: u64, scale: f64) -> u64 {
    with(|runs, trace| runs.hold(trace, id, scale))
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_release(id: u64) {
    with(|runs, trace| runs.release(trace, id));
}

#[cfg(test)]
mod tests {
    use super::super::trace::Block;
    use super::*;

    fn allocate(trace: &mut Trace, slot: usize, bytes: u64) {
        trace.allocate(slot << 32, Block { bytes, ..Block::default() }, 0);
    }

    /// A call that peaks at 10,000 bytes, and leaves a graph of 4,000 until its step ends.
    fn after_one_step() -> (Runs, Trace, u64) {
        let (mut runs, mut trace) = (Runs::default(), Trace::default());
        let id = runs.begin(&mut trace);
        allocate(&mut trace, 1, 4000);
        allocate(&mut trace, 2, 6000);
        trace.free(2 << 32);
        runs.all.get_mut(&id).unwrap().end = Levels::of(&trace);
        trace.free(1 << 32);
        runs.close(&mut trace, None);
        (runs, trace, id)
    }

    #[test]
    fn a_small_leak_is_added_to_the_peak_and_a_larger_one_makes_the_call_run() {
        let (mut runs, mut trace, id) = after_one_step();
        allocate(&mut trace, 3, 150);
        assert!(!runs.replay(&mut trace, id, 0.5));
        assert!(runs.replay(&mut trace, id, 1.0));
        assert_eq!((trace.devices[0].peak, trace.devices[0].whole_peak), (10_000, 10_150));
        allocate(&mut trace, 4, 150);
        assert!(!runs.replay(&mut trace, id, 1.0));
    }

    #[test]
    fn an_event_beside_a_replayed_graph_counts_on_top_of_it() {
        let (mut runs, mut trace, id) = after_one_step();
        assert!(runs.replay(&mut trace, id, 1.0));
        let hold = runs.hold(&mut trace, id, 1.0);
        allocate(&mut trace, 3, 9000);
        assert_eq!((trace.devices[0].whole_peak, trace.devices[0].held_at_peak), (13_000, 4000));
        runs.release(&mut trace, hold);
        assert_eq!(trace.devices[0].level(), 9000);
    }
}
