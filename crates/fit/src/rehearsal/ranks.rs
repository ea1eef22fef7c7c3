//! The ranks that did not run, each of which is taken to need what the last one that ran does.

use super::{Held, Rehearsal};
use crate::finding::Rank;
use std::collections::BTreeMap;

impl Rehearsal {
    /// The rank that stands for the absent ones, with its process's id.
    fn representative(&self) -> Option<(u32, Rank)> {
        self.ranks.iter().max_by_key(|(_, it)| it.rank).map(|(pid, rank)| (*pid, *rank))
    }

    fn running_ranks(&self) -> Vec<u32> {
        let mut ranks: Vec<_> = self.ranks.values().map(|it| it.rank).collect();
        ranks.sort();
        ranks.dedup();
        ranks
    }

    /// The number of ranks on one node that did not run.
    fn absent_ranks(&self) -> u64 {
        self.representative().map_or(0, |(_, it)| u64::from(it.local).saturating_sub(self.running_ranks().len() as u64))
    }

    /// The number of absent ranks that are assumed to use the first device as this process does.
    pub(super) fn ranks_absent_like(&self, pid: u32) -> u64 {
        let stands_for_them = self.representative().is_some_and(|it| it.0 == pid) && self.plan.ranks.is_empty();
        if stands_for_them { self.absent_ranks() } else { 0 }
    }

    /// A node's host memory, from what the processes that ran have taken.
    pub(super) fn with_absent_ranks(&self, measured: u64) -> u64 {
        let Some((pid, rank)) = self.representative() else { return measured };
        let peak = |pid: &u32| self.process_peaks.get(pid).copied().unwrap_or(0);
        let launcher = if self.ranks.contains_key(&rank.launcher) { 0 } else { peak(&rank.launcher) };
        // Each rank's workers are assumed to take memory in proportion to the rank's own.
        let share = peak(&pid).max(1) as f64 / self.ranks.keys().map(|it| peak(it).max(1)).sum::<u64>() as f64;
        measured + (measured.saturating_sub(launcher) as f64 * share) as u64 * self.absent_ranks()
    }

    /// What is held on each of a node's cards, with the card whose findings describe it.
    pub(super) fn node_cards(&self) -> BTreeMap<u32, (u32, Held)> {
        let mut cards: BTreeMap<_, _> = self.cards.iter().map(|(card, held)| (*card, (*card, *held))).collect();
        let (Some((pid, rank)), absent @ 1..) = (self.representative(), self.absent_ranks()) else { return cards };
        let own = self.devices.iter().filter(|((_, owner), _)| *owner == pid).max_by_key(|(_, it)| it.allocated);
        let Some((own, held)) = own.and_then(|(_, it)| Some((it, *self.cards.get(&it.card)?))) else { return cards };
        // A rank that touches the first device leaves a context there, and perhaps tensors. Each absent rank is assumed
        // to do the same.
        let stray = self.contexts.get(&(0, pid)).filter(|_| own.card > 0 && self.plan.ranks.is_empty());
        if let Some((context, (_, total))) = stray.zip(cards.get_mut(&0)) {
            let bytes = self.devices.get(&(0, pid)).map_or(0, |it| it.reserved);
            *total = total.plus(context.plus(Held { bytes, low: bytes, high: bytes }, 1), absent);
        }
        for card in (0..rank.local).filter(|_| own.card > 0) {
            // An absent rank may have opened its card before it left.
            let is_absent = self.running_ranks().iter().all(|it| it % rank.local != card);
            let entry = cards.entry(card).or_insert((own.card, held));
            if is_absent && entry.1.bytes < held.bytes {
                *entry = (own.card, held);
            }
        }
        cards
    }

    pub(super) fn assumption_on_ranks(&self) -> Option<String> {
        let (running, (_, last)) = (self.running_ranks(), self.representative()?);
        let names: Vec<_> = running.iter().map(u32::to_string).collect();
        (running.len() < last.world as usize)
            .then(|| format!("ranks {} were run, and stand for all {} ranks", names.join(", "), last.world))
    }
}
