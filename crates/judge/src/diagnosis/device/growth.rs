//! Causes of a device's steady growth, found before it runs out.

use super::super::holders::grown;
use super::super::wording::{percent, size};
use super::super::{Case, Found};
use super::{FIX_NEIGHBOUR, retention};
use crate::devices::DeviceUse;
use crate::finding::CauseKind;

const FIX_OUTSIDE: &str =
    "look for what is made again and again outside PyTorch: process groups, CUDA graphs, compiled kernels, handles";

impl Case<'_> {
    pub(super) fn device_growth(&self, pool: &str) -> Vec<Found> {
        let uses = self.evidence.devices.of(pool).iter();
        let mut uses = uses.filter(|(t, usage)| *t >= self.window.since && !usage.at_error);
        let (Some((since, first)), Some((until, last))) = (uses.next(), uses.next_back()) else { return Vec::new() };
        let gain = |part: fn(&DeviceUse) -> u64| (part(last) as f64 - part(first) as f64).max(0.0);
        let live = gain(|usage| usage.allocators.iter().fold(0, |sum, it| it.allocated.saturating_add(sum)));
        let others = gain(|usage| usage.shares.map_or(0, |shares| shares.others));
        let beside = gain(|usage| {
            let job = usage.shares.map_or(0, |shares| shares.job);
            usage.allocators.iter().fold(job, |rest, allocator| rest.saturating_sub(allocator.reserved))
        });
        let (total, seconds) = (live + others + beside, until - since);
        if total <= 0.0 || seconds <= 0.0 {
            return Vec::new();
        }
        let told = |bytes: f64| format!("{}: {} of the growth", self.rate(bytes / seconds), percent(bytes / total));
        let mut found = Vec::new();
        // With no allocator and no process ids, the job's share can't be told from anyone else's.
        if let Some(shares) = last.shares.filter(|shares| !shares.inferred || !last.allocators.is_empty()) {
            let summary =
                format!("other processes hold {} of {pool}, and gain {}", size(shares.others as f64), told(others));
            found.push(self.found(CauseKind::Neighbour, summary, FIX_NEIGHBOUR, Some(others / total), None));
        }
        if !last.allocators.is_empty() {
            let summary = format!("the job's memory on {pool} outside PyTorch's allocator gains {}", told(beside));
            found.push(self.found(CauseKind::NativeGrowth, summary, FIX_OUTSIDE, Some(beside / total), None));
        }
        let Some(pid) = self.evidence.device_suspect(pool, self.window.since) else { return found };
        let censuses = self.evidence.device_censuses(pool, pid);
        let [earlier, .., later] = censuses[..] else { return found };
        let between = later.used as f64 - earlier.used as f64;
        for holder in grown(earlier, later, 0.1 * between).iter().filter(|it| it.accumulates && between > 0.0) {
            let (kind, holds, fix) = retention(holder);
            let bytes = live * (holder.gained / between).clamp(0.0, 1.0);
            let summary = format!("{holds} on {pool} in {}, and gains {}", self.who(pid), told(bytes));
            found.push(self.found(kind, summary, fix, Some(bytes / total), Some(pid)));
            found.last_mut().into_iter().for_each(|found| found.cause.holder = Some(holder.path.clone()));
        }
        found
    }
}
