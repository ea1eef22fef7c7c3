//! Reading every pool, each on its own thread, and thinning the readings into samples.

use super::super::background::{Answer, Background};
use super::super::sender::Sender;
use super::pool::{AllocatorReport, Observation, Pool, Query};
use super::reader::{Reader, Readout};
use crate::ledger::Ledger;
use memwarden_judge::record::event::{Limit, Sample};
use memwarden_judge::sampling::{self, EARLY_ENOUGH, MAX_READING_INTERVAL_S, MIN_SAMPLE_INTERVAL_S, Sampler};
use memwarden_judge::{Fact, PoolId};
use memwarden_sensors::TreeUsage;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A later answer is not lost: it is taken at the next tick.
const TIMEOUT: Duration = Duration::from_millis(50);
/// This wait is longer, since a process may be about to end and there may be no next tick.
const LAST_CHANCE_TIMEOUT: Duration = Duration::from_millis(500);
/// A GPU driver can take seconds to answer when it is busy. After this long, the user is told.
const HUNG_AFTER: Duration = Duration::from_secs(10);
/// A job sets its limits and opens its devices as it starts, so until this age every pool is retried at each second.
const START_S: f64 = 8.0;
/// A pool that hangs keeps only the latest reports.
const MAX_REPORTS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// The host, and each other pool whose time has come.
    Tick,
    /// The pools that agents have just reported on.
    Reported,
    /// Every pool, and its sample is closed.
    Closing,
}

struct Slot {
    reader: Background<Query, Readout>,
    retry_s: f64,
    sampler: Sampler,
    reports: Vec<AllocatorReport>,
    next_read: f64,
    latest: Option<Observation>,
}

pub struct PoolSet {
    slots: BTreeMap<PoolId, Slot>,
    sender: Sender,
    /// The host's thread is polling for a change, so ticks can be as rare as they are far from the limit.
    host_polls: bool,
}

impl PoolSet {
    pub fn new(pools: impl IntoIterator<Item = Box<dyn Pool>>, sender: Sender) -> Self {
        let mut set = Self { slots: BTreeMap::new(), sender, host_polls: false };
        pools.into_iter().for_each(|pool| set.add(pool));
        set
    }

    pub fn add(&mut self, pool: Box<dyn Pool>) {
        let (id, retry_s) = (pool.id(), pool.retry_s());
        let reader = Background::start(&format!("pool-{id}"), Reader::new(pool, self.sender.clone()));
        let sampler = Sampler::new(id.clone());
        self.slots.insert(id, Slot { reader, retry_s, sampler, reports: Vec::new(), next_read: 0.0, latest: None });
    }

    pub fn host(&self) -> Option<&Observation> {
        self.slots.get(&PoolId::Host)?.latest.as_ref()
    }

    pub fn report(&mut self, pool: &PoolId, report: AllocatorReport) {
        if let Some(Slot { reports, .. }) = self.slots.get_mut(pool) {
            reports.drain(..reports.len().saturating_sub(MAX_REPORTS));
            reports.push(report);
        }
    }

    pub fn is_calm(&self, t: f64) -> bool {
        self.slots.values().all(|slot| slot.latest.is_none() || slot.sampler.is_calm(t))
    }

    /// Seconds until the next tick.
    pub fn interval_s(&self, t: f64) -> f64 {
        let wanted = |(id, slot): (&PoolId, &Slot)| match slot.reader.busy_for() {
            // A late answer is checked again soon. The longer a reading hangs, the less often it is checked.
            Some(busy_for) => busy_for.as_secs_f64(),
            None if *id == PoolId::Host => slot.sampler.interval_s(t),
            None => slot.interval_s(t),
        };
        let wanted_s = self.slots.iter().map(wanted).fold(MAX_READING_INTERVAL_S, f64::min);
        sampling::reading_interval_s(
            if self.host_polls && self.is_host_calm(t) { u64::MAX } else { self.headroom() },
            wanted_s,
        )
    }

    fn headroom(&self) -> u64 {
        self.host().map_or(u64::MAX, |host| host.reading.headroom())
    }

    fn is_host_calm(&self, t: f64) -> bool {
        self.slots.get(&PoolId::Host).is_some_and(|slot| slot.sampler.is_calm(t))
    }

    /// Says whether the host gave a reading.
    pub fn read(&mut self, t: f64, urgency: Urgency, job: &Arc<TreeUsage>, ledger: &mut Ledger) -> bool {
        let mut read_host = self.collect(t, Duration::ZERO, ledger);
        let (closes_sample, start_up_end) = (urgency == Urgency::Closing, ledger.judge.start_up_end());
        let at_error = self.slots.values().flat_map(|slot| &slot.reports).any(|report| report.at_error);
        let needed_s = sampling::reading_interval_s(self.headroom(), MAX_READING_INTERVAL_S);
        let host_poll_s = Some(needed_s).filter(|it| *it < MAX_READING_INTERVAL_S && self.is_host_calm(t));
        for (id, slot) in &mut self.slots {
            let on_time = urgency == Urgency::Tick && (*id == PoolId::Host || t >= slot.next_read);
            if (closes_sample || on_time || !slot.reports.is_empty()) && slot.reader.busy_for().is_none() {
                let reports = std::mem::take(&mut slot.reports);
                let poll_s = host_poll_s.filter(|_| *id == PoolId::Host);
                self.host_polls = if *id == PoolId::Host { poll_s.is_some() } else { self.host_polls };
                slot.reader.ask(Query { t, job: job.clone(), start_up_end, closes_sample, poll_s, reports });
            }
        }
        read_host |= self.collect(t, if closes_sample || at_error { LAST_CHANCE_TIMEOUT } else { TIMEOUT }, ledger);
        if closes_sample {
            self.slots.values_mut().for_each(|slot| ledger.publish_all(t, slot.sampler.flush(t)));
        }
        read_host
    }

    fn collect(&mut self, t: f64, timeout: Duration, ledger: &mut Ledger) -> bool {
        let mut read_host = false;
        self.slots.retain(|id, slot| {
            match slot.reader.answer(timeout) {
                Answer::Ready((observation, facts)) => {
                    read_host |= *id == PoolId::Host && observation.is_some();
                    ledger.publish_all(t, slot.accept(t, observation));
                    ledger.publish_all(t, facts);
                }
                Answer::Pending if slot.reader.busy_for() > Some(HUNG_AFTER) => {
                    ledger.note(t, format!("reading {id} has hung; the other pools are still watched"));
                }
                Answer::Pending => {}
                Answer::Failed => {
                    ledger.note(t, format!("memwarden met an error of its own, and has stopped reading {id}"));
                    return false;
                }
            }
            true
        });
        read_host
    }
}

impl Slot {
    fn interval_s(&self, t: f64) -> f64 {
        if self.latest.is_none() || self.sampler.is_calm(t) { MAX_READING_INTERVAL_S } else { MIN_SAMPLE_INTERVAL_S }
    }

    fn accept(&mut self, t: f64, observation: Option<Observation>) -> Vec<Fact> {
        let mut facts = observation.as_ref().map(|it| self.sample(t, it)).unwrap_or_default();
        facts.extend(match &observation {
            Some(it) if it.at_error => self.sampler.flush(t),
            Some(_) => None,
            None => self.sampler.flush_rise(t),
        });
        self.latest = observation;
        let wait_s = if self.latest.is_none() && t > START_S { self.retry_s } else { self.interval_s(t) };
        self.next_read = t + EARLY_ENOUGH * wait_s;
        facts
    }

    fn sample(&mut self, t: f64, observation: &Observation) -> Vec<Fact> {
        let &Observation { ref reading, unseen_peak, spilled, kills_as_group, refault_rate, stalled, settled, .. } =
            observation;
        let (bytes, source, swap_bytes) =
            (reading.limit_bytes, reading.limit_source.to_string(), reading.swap_limit_bytes);
        let sample = Sample {
            floor: observation.used(),
            peak: observation.used().max(unseen_peak.unwrap_or(0)),
            shared: reading.shared_bytes,
            cache: reading.cache_bytes,
            swap: reading.swap_used_bytes,
            spilled: spilled.peak_bytes,
            refault_rate,
            stalled,
            settled,
            ..Sample::default()
        };
        let (spill_room, spills_from) = (spilled.room_bytes, spilled.mark_bytes);
        let limit = Limit { bytes, source, swap_bytes, kills_as_group, spill_room, spills_from, ..Limit::default() };
        self.sampler.add(t, &limit, sample)
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::sender::{Command, channel};
    use super::*;
    use memwarden_sensors::Reading;
    use std::sync::mpsc;

    struct Scripted<F>(PoolId, F);

    impl<F: FnMut() -> u64 + Send> Pool for Scripted<F> {
        fn id(&self) -> PoolId {
            self.0.clone()
        }

        fn read(&mut self, _: &Query, _: &mut Vec<Fact>) -> Option<Observation> {
            Some(Reading { limit_bytes: 1000, used_bytes: self.1(), ..Reading::default() }.into())
        }
    }

    fn read_until(pools: &mut PoolSet, ledger: &mut Ledger, done: impl Fn(&Ledger) -> bool) {
        let reached = (0..6000).any(|tick| {
            pools.read(ledger.summary().duration_s + f64::from(tick), Urgency::Tick, &Arc::default(), ledger);
            std::thread::sleep(Duration::from_millis(10));
            done(ledger)
        });
        assert!(reached, "{:?}", ledger.summary());
    }

    fn peak(ledger: &Ledger, pool: &PoolId) -> Option<u64> {
        ledger.summary().pool(pool).map(|pool| pool.peak_bytes)
    }

    #[test]
    fn whichever_pool_hangs_the_other_is_read_and_its_late_answer_counts() {
        for (hung, sound) in [(PoolId::Host, PoolId::Shm), (PoolId::Shm, PoolId::Host)] {
            let ((release, blocked), mut used) = (mpsc::channel::<u64>(), 0);
            let hanging = Scripted(hung.clone(), move || blocked.recv().unwrap_or(0));
            let growing = Scripted(sound.clone(), move || (used += 10, used).1);
            let mut pools = PoolSet::new([Box::new(hanging) as Box<dyn Pool>, Box::new(growing)], channel().unwrap().0);
            let mut ledger = Ledger::new(None, Vec::new());
            read_until(&mut pools, &mut ledger, |ledger| peak(ledger, &sound) >= Some(100));
            assert_eq!(peak(&ledger, &hung), None);
            release.send(77).unwrap();
            read_until(&mut pools, &mut ledger, |ledger| peak(ledger, &hung) == Some(77));
        }
    }

    #[test]
    fn a_calm_host_near_its_limit_wakes_the_loop_itself() {
        let ((sender, inbox), mut ledger) = (channel().unwrap(), Ledger::new(None, Vec::new()));
        let mut pools = PoolSet::new([Box::new(Scripted(PoolId::Host, || 990u64)) as Box<dyn Pool>], sender);
        read_until(&mut pools, &mut ledger, |ledger| peak(ledger, &PoolId::Host).is_some());
        let t = ledger.summary().duration_s;
        assert_eq!(pools.interval_s(t), sampling::MIN_READING_INTERVAL_S);
        let calm_at = t + 100.0;
        pools.read(calm_at, Urgency::Tick, &Arc::default(), &mut ledger);
        let woken = (0..6000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            inbox.take().any(|command| matches!(command, Command::Tick))
        });
        pools.collect(calm_at, Duration::ZERO, &mut ledger);
        assert!(woken && pools.interval_s(calm_at) == MAX_READING_INTERVAL_S);
    }

    #[test]
    fn whichever_pool_panics_that_is_noted_and_the_other_is_read() {
        for (failing, sound) in [(PoolId::Host, PoolId::Shm), (PoolId::Shm, PoolId::Host)] {
            let (broken, mut used) = (Scripted(failing.clone(), || -> u64 { panic!("a fault") }), 0);
            let growing = Scripted(sound.clone(), move || (used += 10, used).1);
            let mut pools = PoolSet::new([Box::new(broken) as Box<dyn Pool>, Box::new(growing)], channel().unwrap().0);
            let mut ledger = Ledger::new(None, Vec::new());
            read_until(&mut pools, &mut ledger, |ledger| !ledger.summary().notes.is_empty());
            assert!(ledger.summary().notes[0].ends_with(&format!("stopped reading {failing}")));
            let before = peak(&ledger, &sound);
            read_until(&mut pools, &mut ledger, |ledger| peak(ledger, &sound) > before);
        }
    }
}
