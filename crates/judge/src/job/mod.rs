//! Supervisors' recordings as one job: its nodes, its earlier attempts, and the failure that came first.

pub mod check;
mod first_failure;
mod history;
mod leak;
mod node;
mod run;

pub use first_failure::FirstFailure;
pub use leak::leak;
pub use node::{Node, Role};
pub use run::Run;

use crate::common::pool::PoolId;
use crate::common::size::request_bytes;
use crate::record::finding::{Alert, Cause};
use crate::record::rescue::{Entry, Rescue};
use crate::{Outcome, Summary};
use run::fullness;
use serde::Serialize;
use std::collections::BTreeSet;

/// A larger world size means that the recording is damaged.
const MAX_RANKS: u32 = 1 << 20;

/// Serialised, this is `report --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Job<'a> {
    /// The summary of the `focus` node, with every node's findings and each pool's highest use on any node.
    #[serde(flatten)]
    pub summary: Summary,
    /// The memory to ask for next time, for each node. Only a job that completed and did not leak has one.
    pub request_bytes: Option<u64>,
    pub nodes: Vec<Node<'a>>,
    pub first_failure: Option<FirstFailure>,
    pub missing_ranks: Vec<u32>,
    /// The focused node of each attempt that left the job unfinished, oldest first.
    pub earlier_tries: Vec<Node<'a>>,
    /// The node to show: the one that failed first, or else the one in most trouble.
    #[serde(skip)]
    pub focus: usize,
}

impl<'a> Job<'a> {
    /// The latest job in each directory, as the nodes of one. `None` if there are no runs.
    pub fn of(directories: &[Vec<&'a Run>]) -> Option<Self> {
        let histories: Vec<_> = directories.iter().map(|runs| history::history(runs)).collect();
        let nth = |back: usize| {
            Self::merge(histories.iter().filter_map(|history| history.attempts.get(back)).flatten().copied().collect())
        };
        let mut job = nth(0)?;
        job.earlier_tries = (1..).map_while(nth).map(|mut earlier| earlier.nodes.swap_remove(earlier.focus)).collect();
        job.earlier_tries.reverse();
        let others: usize = histories.iter().map(|history| history.others).sum();
        if others > 0 {
            let runs = if others == 1 { "1 other run".to_owned() } else { format!("{others} other runs") };
            job.summary.note(&format!("this is the latest job; name a file to see another ({runs} in the directory)"));
        }
        Some(job)
    }

    pub fn focus(&self) -> &'a Run {
        self.nodes[self.focus].run
    }

    fn merge(runs: Vec<&'a Run>) -> Option<Self> {
        let mut nodes: Vec<_> = runs.into_iter().map(Node::new).collect();
        nodes.sort_by(|a, b| (a.ranks.first(), &a.node).cmp(&(b.ranks.first(), &b.node)));
        number_duplicate_names(&mut nodes);
        let missing_ranks = missing_ranks(&nodes);
        let first_failure = first_failure::assign_roles(&mut nodes, !missing_ranks.is_empty());
        let trouble = |node: &Node| {
            let summary = &node.run.summary;
            let warned = summary.alerts.iter().any(|alert| alert.withdrawn_at_s.is_none());
            let state = (node.outcome == Outcome::Running, node.outcome != Outcome::Completed);
            (node.role == Some(Role::First), state, warned, (node.run.fullness() * 1e6) as u64)
        };
        let focus = (0..nodes.len()).rev().max_by_key(|&index| trouble(&nodes[index]))?;
        let mut summary = nodes[focus].run.summary.clone();
        if nodes.len() > 1 {
            merge_findings(&mut summary, &nodes, focus);
        }
        let unexplained = summary.outcome == Outcome::Completed && summary.causes.is_empty();
        if let Some(growth) = nodes.iter().filter(|_| unexplained).find_map(|it| leak(it.run, &PoolId::Host)) {
            summary.note(&format!("{growth}, so a longer run may need more; `run --diagnose` looks for the cause"));
        }
        let request_bytes = nodes.iter().map(|node| request(node.run)).try_fold(0, |max, it| Some(max.max(it?)));
        Some(Self { summary, request_bytes, nodes, first_failure, missing_ranks, earlier_tries: Vec::new(), focus })
    }
}

fn number_duplicate_names(nodes: &mut [Node]) {
    for index in 0..nodes.len() {
        let name = &nodes[index].run.summary.node;
        let count = |nodes: &[Node]| nodes.iter().filter(|node| node.run.summary.node == *name).count();
        if count(nodes) > 1 {
            nodes[index].node = format!("{name}#{}", count(&nodes[..=index]));
        }
    }
}

fn missing_ranks(nodes: &[Node]) -> Vec<u32> {
    // A node that names no rank may be where the missing ones ran.
    if nodes.iter().any(|node| node.ranks.is_empty()) {
        return Vec::new();
    }
    let seen: BTreeSet<_> = nodes.iter().flat_map(|node| &node.ranks).collect();
    let world = nodes.iter().filter_map(|node| node.run.world_size()).max();
    let world = world.or(seen.last().map(|&&highest| highest).filter(|_| nodes.len() > 1)).unwrap_or(0);
    (0..world.min(MAX_RANKS)).filter(|rank| !seen.contains(rank)).collect()
}

fn merge_findings(summary: &mut Summary, nodes: &[Node], focus: usize) {
    (summary.alerts, summary.causes) = Default::default();
    let others = nodes.iter().enumerate().filter(|(index, _)| *index != focus).map(|(_, node)| node);
    for node in [&nodes[focus]].into_iter().chain(others) {
        let (own, name) = (&node.run.summary, || Some(node.node.clone()));
        summary.alerts.extend(own.alerts.iter().map(|alert| Alert { node: name(), ..alert.clone() }));
        summary.causes.extend(own.causes.iter().map(|cause| Cause { node: name(), ..cause.clone() }));
        own.notes.iter().for_each(|note| summary.note(note));
        summary.restarts = summary.restarts.max(own.restarts);
        for pool in &own.pools {
            match summary.pools.iter_mut().find(|known| known.name == pool.name) {
                Some(known) if fullness(pool) > fullness(known) => known.clone_from(pool),
                Some(_) => {}
                None => summary.pools.push(pool.clone()),
            }
        }
    }
    summary.alerts.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
}

fn request(run: &Run) -> Option<u64> {
    let Run { summary, timeline } = run;
    let leaked = leak(run, &PoolId::Host).is_some();
    let healthy = summary.outcome == Outcome::Completed && summary.last_kill.is_none();
    // A peak that rescue held down is not what the job needs.
    let helped = |entry: &Entry| matches!(entry.what, Rescue::Relieved { .. } | Rescue::Restarted);
    let healthy = healthy && !summary.rescue.iter().any(helped);
    request_bytes(timeline.job_peak(summary).filter(|_| healthy && !leaked)?.bytes)
}
