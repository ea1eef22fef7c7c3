//! A device's growth, split between live tensors, the rest of the job, and other processes.

use super::super::context::Context;
use super::super::holders::{Holder, grown};
use super::super::process_growth::MIN_HOLDER_SHARE;
use super::super::result::Diagnosis;
use crate::common::growth::{Levels, floor_rate};
use crate::common::pool::PoolId;
use crate::record::devices::DeviceUse;
use crate::record::evidence::Census;
use crate::record::finding::CauseKind;

/// A gain is not growth if one jump makes this share of it. New gradients or a long batch make such jumps.
const MAX_JUMP_SHARE: f64 = 0.6;

/// Rates, in bytes a second.
pub struct DeviceGrowth<'a> {
    pub context: Context<'a>,
    pub pool: &'a PoolId,
    pub latest: &'a DeviceUse,
    pub total: f64,
    pub others: f64,
    /// The job's growth outside what its allocators last reported.
    pub beside_allocators: f64,
    /// Cache that the growing tensors leave in unusable pieces.
    pub stranded: f64,
    /// Each holder that accumulates, with its process and its rate.
    pub holders: Vec<(u32, Holder<'a>, f64)>,
}

impl<'a> DeviceGrowth<'a> {
    pub fn of(context: Context<'a>, pool: &'a PoolId) -> Option<Self> {
        let uses: Vec<_> = between_steps(context, pool).collect();
        let rate = |part: fn(&DeviceUse) -> u64| {
            floor_rate(&uses.iter().map(|(t, usage)| (*t, part(usage) as f64)).collect::<Vec<_>>()).max(0.0)
        };
        let live = rate(|usage| usage.allocators.iter().fold(0, |sum, it| it.allocated.saturating_add(sum)));
        let others = rate(|usage| usage.shares.map_or(0, |shares| shares.others));
        let beside_allocators = rate(|usage| {
            let job = usage.shares.map_or(0, |shares| shares.job);
            usage.allocators.iter().fold(job, |rest, allocator| rest.saturating_sub(allocator.on_device()))
        });
        let split = rate(|usage| usage.allocators.iter().fold(0, |sum, it| it.split_bytes.saturating_add(sum)));
        let stranded = split.min(live);
        let total = Some(live + stranded + others + beside_allocators).filter(|&total| total > 0.0)?;
        let mut holders = Vec::new();
        if let Some(pid) = Self::suspect(context, pool)
            && let [earlier, .., later] = censuses_between_steps(context, pool, pid)[..]
            && let gained @ 1.0.. = later.used as f64 - earlier.used as f64
        {
            for holder in grown(earlier, later, MIN_HOLDER_SHARE * gained).into_iter().filter(|it| it.accumulates) {
                let rate = live * (holder.gained / gained).clamp(0.0, 1.0);
                holders.push((pid, holder, rate));
            }
        }
        Some(Self { context, pool, latest: &uses.last()?.1, total, others, beside_allocators, stranded, holders })
    }

    /// The process whose live tensors on a device grew most.
    pub fn suspect(context: Context, pool: &PoolId) -> Option<u32> {
        let pids = context.evidence.device_uses(pool).last()?.1.allocators.iter().map(|allocator| allocator.pid);
        pids.max_by_key(|&pid| live_gain(context, pool, pid) as u64)
    }

    /// A cause of `rate` bytes a second. `words` is given that rate and its share of the growth.
    pub fn part(&self, kind: CauseKind, rate: f64, fix: &str, words: impl FnOnce(String) -> String) -> Diagnosis {
        Diagnosis::new(kind, words(self.context.rate_and_share(rate, self.total)), fix).with_share(rate / self.total)
    }

    /// A cause for each holder that `holds` can describe.
    pub fn held(&self, kind: CauseKind, fix: &str, holds: impl Fn(&Holder) -> Option<String>) -> Vec<Diagnosis> {
        let describe = |(pid, holder, rate): &(u32, Holder, f64)| {
            let (holds, who) = (holds(holder)?, self.context.who(*pid));
            let words = |gains| format!("{holds} on {} in {who}, and gains {gains}", self.pool);
            let diagnosis = self.part(kind.clone(), *rate, fix, words).with_holder(Some(holder.path.clone()));
            Some(self.context.blame(Some(*pid), diagnosis))
        };
        self.holders.iter().filter_map(describe).collect()
    }
}

fn between_steps<'a>(context: Context<'a>, pool: &PoolId) -> impl Iterator<Item = &'a (f64, DeviceUse)> {
    context.evidence.device_uses(pool).iter().filter(move |(t, usage)| *t >= context.window.since && !usage.at_error)
}

/// What a process's live tensors have gained from step to step.
pub fn live_gain(context: Context, pool: &PoolId, pid: u32) -> f64 {
    let own = between_steps(context, pool).filter_map(|(_, usage)| usage.allocators.iter().find(|it| it.pid == pid));
    let levels = Levels::new(own.map(|allocator| allocator.allocated as f64).collect());
    levels.filter(|it| it.largest_rise() < MAX_JUMP_SHARE * it.gain()).map_or(0.0, |it| it.gain().max(0.0))
}

pub fn censuses<'a>(context: Context<'a>, pool: &PoolId, pid: u32) -> Vec<&'a Census> {
    context.evidence.censuses(pool).map(|(_, census)| census).filter(|census| census.pid == pid).collect()
}

/// The censuses that can be compared for growth. One taken at an error, or before the growth, may hold more than later
/// ones.
pub fn censuses_between_steps<'a>(context: Context<'a>, pool: &PoolId, pid: u32) -> Vec<&'a Census> {
    let within = context.evidence.censuses(pool).filter(|(t, _)| *t >= context.window.since).map(|it| &it.1);
    within.filter(|census| census.pid == pid && !census.at_error).collect()
}
