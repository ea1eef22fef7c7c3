//! Which node failed first. Clocks may differ, so the kind of failure counts for more than its time.

use super::node::{Node, Role};
use crate::Outcome;
use crate::record::rescue::Rescue;
use crate::summary::timeline::Mark;
use serde::Serialize;

/// Weaker evidence wins only when it is earlier by this much on every clock.
const CLEARLY_EARLIER_S: f64 = 60.0;
/// An error older than the longest wait for a collective did not end the job.
const MAX_ERROR_AGE_S: f64 = 2000.0;
/// A job that took more steps than this after an error had recovered from it.
const MAX_STEPS_AFTER_ERROR: f64 = 64.0;
/// Nodes' timelines line up only to about a second.
const MIN_CLEAR_LEAD_S: f64 = 1.0;
const SIGKILL: i32 = 9;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FirstFailure {
    pub node: String,
    pub rank: Option<u32>,
    pub at_s: f64,
    /// False where the order rests on clocks that disagree, or a missing node may have failed earlier.
    pub certain: bool,
}

/// Strongest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    Memory,
    Own,
    Unexplained,
    LostPeer,
}

#[derive(Clone, Copy)]
struct Failure {
    node: usize,
    evidence: Evidence,
    pid: Option<u32>,
    at_s: f64,
    /// The time by the node's own clock, and since an instant that all nodes share.
    clocks: [f64; 2],
}

fn failure(index: usize, node: &Node, by_steps: bool) -> Option<Failure> {
    let (summary, timeline) = (&node.run.summary, &node.run.timeline);
    let end = summary.duration_s;
    // An error that the job recovered from did not end it.
    let restart = summary.rescue.iter().rfind(|entry| entry.what == Rescue::Restarted).map_or(0.0, |entry| entry.at_s);
    let fatal = |t: f64| {
        t >= restart && end - t < MAX_ERROR_AGE_S && summary.pace.steps_between(t, end) < MAX_STEPS_AFTER_ERROR
    };
    let mut marks = timeline.marks.iter().filter(|(t, _)| fatal(*t));
    let error = marks.find_map(|(t, mark)| match mark {
        Mark::Crash(pid, _) => Some((Evidence::Memory, Some(*pid), *t)),
        Mark::Raised(raised) => {
            Some((if raised.lost_peer { Evidence::LostPeer } else { Evidence::Own }, Some(raised.pid), *t))
        }
        _ => None,
    });
    let (evidence, pid, at_s) = match (summary.outcome, summary.last_kill, error) {
        (Outcome::Completed | Outcome::Rescued | Outcome::Running, ..) => return None,
        (Outcome::OomKilled, Some((t, pid)), _) => (Evidence::Memory, pid, t),
        (_, _, Some(error)) => error,
        (Outcome::Unknown, ..) if summary.stopped_near_limit().is_some() => (Evidence::Memory, None, end),
        (Outcome::Unknown, ..) if summary.end.is_some() => return None,
        _ if summary.end.is_none_or(|end| end.signal == Some(SIGKILL)) => (Evidence::Own, None, end),
        _ => (Evidence::Unexplained, None, end),
    };
    // Ranks take their first step together.
    let shared = timeline.first_step_s.filter(|_| by_steps).unwrap_or(0.0);
    Some(Failure { node: index, evidence, pid, at_s, clocks: [summary.unix_time + at_s, at_s - shared] })
}

/// Gives each node that failed its role.
pub fn assign_roles(nodes: &mut [Node], some_missing: bool) -> Option<FirstFailure> {
    if nodes.len() < 2 && !some_missing {
        return None;
    }
    let by_steps = nodes.iter().all(|node| node.run.timeline.first_step_s.is_some());
    let failures: Vec<_> = nodes.iter().enumerate().filter_map(|(index, it)| failure(index, it, by_steps)).collect();
    // With nodes missing, a failure must be plainly this node's own to be called the first.
    let plain = |it: &Failure| it.evidence == Evidence::Memory || (it.evidence == Evidence::Own && nodes.len() > 1);
    let first = earliest(&failures, nodes).filter(|first| !some_missing || plain(first));
    for failure in &failures {
        nodes[failure.node].role = match (failure.evidence, first) {
            (_, Some(first)) if first.node == failure.node => Some(Role::First),
            (Evidence::LostPeer, _) => Some(Role::LostPeer),
            (Evidence::Unexplained, Some(_)) => Some(Role::Followed),
            (_, Some(_)) => Some(Role::AlsoFailed),
            (_, None) => None,
        };
    }
    let first = first?;
    let mut others = failures.iter().filter(|it| it.evidence == first.evidence && it.node != first.node);
    let lead = |other: &Failure, clock: usize| other.clocks[clock] - first.clocks[clock];
    let clear = others.all(|other| lead(other, 1) > MIN_CLEAR_LEAD_S && (by_steps || lead(other, 0) > 0.0));
    let certain = clear && (!some_missing || first.evidence == Evidence::Memory);
    let node = &nodes[first.node];
    let summary = &node.run.summary;
    let rank = first.pid.and_then(|pid| summary.processes.get(&pid)?.rank);
    let rank = rank.or(node.ranks.first().copied().filter(|_| node.ranks.len() == 1));
    Some(FirstFailure { node: node.node.clone(), rank, at_s: first.at_s, certain })
}

fn earliest(failures: &[Failure], nodes: &[Node]) -> Option<Failure> {
    let suspects = || failures.iter().filter(|it| it.evidence != Evidence::LostPeer);
    let order = |a: &&Failure, b: &&Failure| a.evidence.cmp(&b.evidence).then(a.clocks[1].total_cmp(&b.clocks[1]));
    let best = suspects().min_by(order)?;
    let precedes = |it: &&Failure| (0..2).all(|clock| it.clocks[clock] + CLEARLY_EARLIER_S < best.clocks[clock]);
    let first = suspects().filter(precedes).min_by(order).unwrap_or(best);
    // A scheduler's signal or a power cut ends every node in the same way, so no node is to blame.
    let ending = |it: &Failure| (it.evidence, it.pid, nodes[it.node].run.summary.end);
    let alike = failures.len() == nodes.len() && failures.iter().all(|it| ending(it) == ending(first));
    let from_outside =
        first.evidence != Evidence::Memory && first.pid.is_none() && nodes[first.node].outcome != Outcome::Failed;
    (!(alike && from_outside)).then_some(*first)
}
