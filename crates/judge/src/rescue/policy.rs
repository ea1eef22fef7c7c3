//! When to relieve a pool by freeing caches, and when to save the job. A forecast is not enough: the limit must be
//! near.

use super::projection::Projection;
use super::spilling::restart_is_faster;
use crate::action::Action;
use crate::alerts::Alerts;
use crate::common::pool::PoolId;
use crate::common::size::format_size;
use crate::investigation::WAKE_FOR_S;
use crate::record::event::{Event, Fact, RequestKind};
use crate::record::rescue::Rescue;
use crate::summary::Summary;
use log::debug;
use std::collections::BTreeMap;

/// Shares of the limit that are kept free at relief, at a save, and at the job's end. Its own code needs some as
/// file cache.
const ROOM_AT_RELIEF: f64 = 0.08;
const ROOM_AT_SAVE: f64 = 0.04;
const ROOM_AT_FINISH: f64 = 0.02;
/// A job is left to finish only if it would do so even growing this much faster.
const FINISH_MARGIN: f64 = 1.1;
/// Relief that gives back less than this share of the limit is not tried again.
const MIN_RELIEF: f64 = 0.03;
/// A process that holds less of the host's limit than this has too little to give back.
const MIN_PROCESS_SHARE: f64 = 0.01;
/// A full collection of a very large heap takes this long.
const RELIEF_TIMEOUT_S: f64 = 30.0;
/// Wake a process only after this long. One that takes steps finds the request between them, where it holds least.
const WAKE_AFTER_S: f64 = 0.25;
/// The steps between a reading and a save: the current step, one for the ranks to agree, and one to spare.
const STEPS_TO_REACT: f64 = 3.0;
const SECONDS_TO_REACT: f64 = 0.5;
/// The disk speed that is assumed until a save has been timed.
const ASSUMED_DISK_BYTES_PER_S: f64 = 200e6;

#[derive(Clone, Debug, Default)]
enum Relief {
    #[default]
    Available,
    Requested {
        at: f64,
        floor: f64,
        /// The processes that have yet to answer; `None` until the watcher has said whom it asked.
        awaited: Option<Vec<u32>>,
        freed: u64,
    },
    Spent,
}

#[derive(Clone, Debug, Default)]
struct PoolState {
    /// What relief did during start-up says nothing of what it can do since.
    start_up_end: f64,
    relief: Relief,
    /// When relief last helped, and how fast the pool was growing before.
    relieved: Option<(f64, f64)>,
    bytes_per_s: f64,
    /// How far peaks rose above the floor before the last relief or restart. They will again.
    excursion: f64,
}

/// What it takes to save this job.
#[derive(Clone, Copy, Debug, Default)]
struct SaveCost {
    counts_steps: bool,
    memory_bytes: f64,
    seconds: f64,
}

#[derive(Clone, Debug, Default)]
pub struct RescuePolicy {
    pools: BTreeMap<PoolId, PoolState>,
    /// `None` while the job can't be saved.
    save_cost: Option<SaveCost>,
    save_requested: bool,
    timed_save_s: Option<f64>,
    attempt_began: f64,
    /// The user knows whether the job can be saved.
    told: bool,
}

impl RescuePolicy {
    pub fn observe(&mut self, event: &Event) {
        match &event.fact {
            Fact::Requested(requested) if requested.kind == RequestKind::Relief => {
                if let Some(Relief::Requested { awaited, .. }) = self.relief(&requested.pool) {
                    *awaited = Some(requested.pids.clone());
                }
            }
            Fact::Rescue(rescue) => {
                if *rescue == Rescue::Restarted {
                    self.attempt_began = event.t;
                }
                self.observe_rescue(rescue);
            }
            _ => {}
        }
    }

    fn observe_rescue(&mut self, rescue: &Rescue) {
        self.told |= matches!(rescue, Rescue::Ready { .. } | Rescue::Unready { .. });
        match rescue {
            &Rescue::Ready { counts_steps, memory_bytes, disk_bytes, .. } => {
                let seconds = self.timed_save_s.unwrap_or(disk_bytes as f64 / ASSUMED_DISK_BYTES_PER_S);
                self.save_cost = Some(SaveCost { counts_steps, memory_bytes: memory_bytes as f64, seconds });
            }
            Rescue::Unready { .. } | Rescue::Failed { .. } | Rescue::Restarted => {
                (self.save_cost, self.save_requested) = (None, false);
            }
            Rescue::Relieved { pool, pid, freed_bytes } => {
                if let Some(Relief::Requested { awaited, freed, .. }) = self.relief(pool) {
                    awaited.iter_mut().for_each(|awaited| awaited.retain(|it| it != pid));
                    *freed = freed.saturating_add(*freed_bytes);
                }
            }
            Rescue::Asked { .. } => self.save_requested = true,
            Rescue::Saved { seconds, .. } => (self.save_requested, self.timed_save_s) = (true, Some(*seconds)),
            Rescue::Resumed { .. } | Rescue::DataChanged { .. } | Rescue::Stopped { .. } => {}
        }
    }

    fn relief(&mut self, pool: &PoolId) -> Option<&mut Relief> {
        self.pools.get_mut(pool).map(|pool| &mut pool.relief)
    }

    /// Each process that has yet to answer a recent request for relief, with the seconds since.
    fn awaited(&self, t: f64) -> impl Iterator<Item = (u32, f64)> {
        self.pools.values().flat_map(move |pool| {
            let (pids, at) = match &pool.relief {
                Relief::Requested { at, awaited: Some(pids), .. } if t - at < WAKE_FOR_S => (&pids[..], *at),
                _ => (&[][..], t),
            };
            pids.iter().map(move |&pid| (pid, t - at))
        })
    }

    pub fn is_waking(&self, t: f64) -> bool {
        self.awaited(t).next().is_some()
    }

    pub fn decide(&mut self, t: f64, alerts: &Alerts, summary: &Summary) -> Vec<Action> {
        let mut actions = Vec::new();
        if !self.told && (has_steps(alerts) || !summary.alerts.is_empty()) {
            let reason = "so far it has used no Trainer, Lightning or Guard(save=…), and --save-signal is not set";
            actions.push(Action::Record(Fact::Rescue(Rescue::Unready { reason: Some(reason.to_owned()) })));
        }
        let slow = self.save_cost.and_then(|cost| restart_is_faster(t, summary, self.attempt_began, cost.seconds));
        actions.extend(summary.pools.iter().filter_map(|pool| self.decide_pool(t, alerts, &pool.name, slow.clone())));
        let late = self.awaited(t).filter(|&(_, waited_s)| waited_s >= WAKE_AFTER_S);
        actions.extend(late.map(|(pid, _)| Action::Wake { pid }));
        actions
    }

    fn decide_pool(&mut self, t: f64, alerts: &Alerts, id: &PoolId, slow: Option<String>) -> Option<Action> {
        let limit = alerts.limit(id).filter(|_| !self.save_requested)?;
        // A first step allocates gradients and the optimizer's state, which looks like the steepest of leaks.
        if !has_steps(alerts) && self.save_cost.is_some_and(|cost| cost.counts_steps) {
            return None;
        }
        let pool = self.pools.entry(id.clone()).or_default();
        if pool.start_up_end != alerts.start_up_end() {
            *pool =
                PoolState { start_up_end: alerts.start_up_end(), excursion: pool.excursion, ..PoolState::default() };
        }
        // Under `--spill`, relief comes before the first spill, which costs more, and a save before the end of its room.
        let first_ceiling = if limit.spills_from > 0 { limit.spills_from } else { limit.ceiling() } as f64;
        pool.weigh_relief(t, first_ceiling);
        // What a device spills is in use at every step, so a restart is always the faster.
        let goes_on = matches!(pool.relief, Relief::Spent) && !id.is_device();
        let ceiling = if goes_on { alerts.end_bytes(id)? as f64 } else { first_ceiling };
        let since = pool.relieved.map_or(0.0, |(at, _)| at).max(alerts.start_up_end());
        let projection = Projection::of(alerts, id, first_ceiling, since, pool.relieved.map(|(_, rate)| rate))?;
        let peak = projection.peak.max(projection.trough + pool.excursion);
        let growth = |seconds: f64| projection.bytes_per_s * seconds;
        if let Some(reason) = slow.filter(|_| matches!(pool.relief, Relief::Spent) && *id == PoolId::Host) {
            self.save_requested = true;
            return Some(Action::Save { reason });
        }
        if projection.finish_s.is_some_and(|it| peak + FINISH_MARGIN * growth(it) < (1.0 - ROOM_AT_FINISH) * ceiling) {
            return None;
        }

        let cost = self.save_cost.unwrap_or_default();
        let for_save = if matches!(id, PoolId::Host | PoolId::AddressSpace) { cost.memory_bytes } else { 0.0 };
        let reaction = growth(SECONDS_TO_REACT + STEPS_TO_REACT * projection.step_s);
        let need = peak.max(projection.floor + for_save + growth(cost.seconds)) + reaction;
        match &mut pool.relief {
            Relief::Available if need + reaction >= (1.0 - ROOM_AT_RELIEF) * ceiling => {
                debug!("{id}: relief, as {need:.0} of {ceiling:.0} bytes will soon be needed: {projection:?}");
                pool.relief = Relief::Requested { at: t, floor: projection.floor, awaited: None, freed: 0 };
                pool.bytes_per_s = projection.bytes_per_s;
                if has_steps(alerts) {
                    pool.excursion = peak - projection.trough;
                }
                let host = alerts.limit(&PoolId::Host).filter(|_| !id.is_device()).map_or(0, |limit| limit.bytes);
                Some(Action::Relieve { pool: id.clone(), min_host_bytes: (MIN_PROCESS_SHARE * host as f64) as u64 })
            }
            // A process does not grow while it collects garbage, so one that keeps growing has not seen the request.
            Relief::Requested { at, floor, awaited, .. } => {
                let grown = projection.floor - *floor;
                let late = t - *at > RELIEF_TIMEOUT_S + STEPS_TO_REACT * projection.step_s;
                if late || grown > reaction + (ROOM_AT_RELIEF - ROOM_AT_SAVE) * ceiling || grown > ceiling - peak {
                    debug!("{id}: no longer waiting for relief from {awaited:?}");
                    *awaited = Some(Vec::new());
                }
                None
            }
            Relief::Spent if self.save_cost.is_some() && need >= (1.0 - ROOM_AT_SAVE) * ceiling => {
                debug!("{id}: a save, as {need:.0} of {ceiling:.0} bytes will soon be needed: {projection:?}");
                self.save_requested = true;
                let (peak, limit) = (format_size(peak as u64), format_size(ceiling as u64));
                Some(Action::Save { reason: format!("{id} peaks at {peak} of {limit} and is still growing") })
            }
            Relief::Available | Relief::Spent => None,
        }
    }
}

impl PoolState {
    /// Settles a relief that has given back enough, or that every process has answered.
    fn weigh_relief(&mut self, t: f64, ceiling: f64) {
        let Relief::Requested { awaited, freed, .. } = &self.relief else { return };
        if *freed as f64 >= MIN_RELIEF * ceiling {
            // The sample being gathered still holds the old peak.
            self.relieved = Some((t + SECONDS_TO_REACT / 2.0, self.bytes_per_s));
            self.relief = Relief::Available;
        } else if awaited.as_ref().is_some_and(Vec::is_empty) {
            self.relief = Relief::Spent;
        }
    }
}

fn has_steps(alerts: &Alerts) -> bool {
    alerts.pace().latest().is_some_and(|progress| !progress.batches)
}
