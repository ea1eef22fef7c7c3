//! Comparing two censuses, to find the names that grew.

use crate::record::evidence::{Census, Node};
use std::collections::HashMap;

/// A longer path is cut, so that a damaged census can't make one without end.
const MAX_PATH_BYTES: usize = 400;
/// A collection grew by gaining items if its relative gain in items is at least this share of its relative gain in
/// bytes.
const LENGTHENED_SHARE: f64 = 0.3;
/// Autograd nodes keep more memory than their own size. So a graph that gained this share of its nodes counts, whatever
/// its bytes.
const MIN_GRAPH_GAIN: f64 = 0.02;
/// A node's children are reported instead of the node when they explain this share of its gain.
const CHILDREN_EXPLAIN: f64 = 0.6;
/// A holder is a retained graph when this share of its gain is kept alive by autograd nodes.
const GRAPH_SHARE: f64 = 0.5;
/// An array was filled, not enlarged, if its previously unwritten pages explain this share of its gain.
const FILLED_SHARE: f64 = 0.95;
/// A variable in a library's running function is mostly a temporary, so it must have this share of the growth so far.
const MIN_SHARE_IN_LIBRARY_CALL: f64 = 0.2;
/// A holder has at least this share of all the growth so far.
const MIN_SHARE_HELD: f64 = 0.05;

pub struct Holder<'a> {
    /// `trainer.seen_logits`.
    pub path: String,
    pub node: &'a Node,
    /// From its variable down to `node`.
    pub lineage: Vec<&'a Node>,
    pub gained: f64,
    pub graph_gained: f64,
    pub graph_nodes_gained: f64,
    /// The holder gained items, autograd nodes, frames or written pages. It does not just happen to be larger now.
    pub accumulates: bool,
    /// It is an array that was allocated whole, and has now been written to its end.
    pub is_filled: bool,
}

impl Holder<'_> {
    pub fn is_graph(&self) -> bool {
        self.graph_nodes_gained > 0.0 && self.graph_gained >= GRAPH_SHARE * self.gained
    }

    /// Whether this is an array that a library function is filling in its own local variable, to return it.
    pub fn is_result_of_call(&self) -> bool {
        let node = self.node;
        self.lineage.len() == 1 && node.in_library && node.stage == 0 && node.capacity > 0 && node.items == 0
    }

    /// Whether the holder is large enough to explain the growth so far. Any small variable may seem to keep pace
    /// between two close censuses. A graph always passes, because it keeps more memory than a census shows.
    pub fn could_explain(&self, grown_bytes: f64) -> bool {
        let is_temporary = !self.accumulates && self.lineage.first().is_some_and(|it| it.in_library && it.stage == 0);
        let min_share = if is_temporary { MIN_SHARE_IN_LIBRARY_CALL } else { MIN_SHARE_HELD };
        self.graph_nodes_gained > 0.0 || self.node.bytes as f64 >= min_share * grown_bytes
    }

    /// What it will take once it is full, if it has a capacity and has not reached it.
    pub fn full_bytes(&self) -> Option<f64> {
        let &Node { bytes, items, capacity, unfilled_bytes, .. } = self.node;
        match items {
            _ if capacity <= items => None,
            0 => Some(bytes as f64 + unfilled_bytes as f64),
            _ => Some(bytes as f64 * capacity as f64 / items as f64),
        }
    }
}

struct Named<'a> {
    scope: &'a str,
    path: String,
    node: &'a Node,
}

fn named(census: &Census) -> Vec<Named<'_>> {
    let mut all: Vec<Named> = Vec::new();
    for node in &census.nodes {
        let (scope, path) = match node.parent.and_then(|parent| all.get(parent)) {
            Some(parent) if parent.path.len() < MAX_PATH_BYTES => {
                (parent.scope, format!("{}{}", parent.path, node.label))
            }
            _ => (node.scope.as_str(), node.label.clone()),
        };
        all.push(Named { scope, path, node });
    }
    all
}

/// From a variable down to a node.
pub fn lineage(census: &Census, index: usize) -> Vec<&Node> {
    let upward = std::iter::successors(Some(index), |&at| census.nodes[at].parent.filter(|&parent| parent < at));
    let mut nodes: Vec<_> = upward.map(|at| &census.nodes[at]).collect();
    nodes.reverse();
    nodes
}

/// For each node, how much the gradients of tensors that it already had have gained. That is no growth, since the same
/// weights have gradients in one part of a step and none in another.
fn gradients_of_old_tensors(nodes: &[Node], befores: &[Option<&Node>]) -> Vec<f64> {
    let mut gains = vec![0.0; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        // A node with more tensors keeps the sum of its children's figures.
        if let Some(before) = befores[index].filter(|it| node.tensors <= it.tensors) {
            gains[index] = node.gradient_bytes as f64 - before.gradient_bytes as f64;
        }
        if let Some(parent) = node.parent.filter(|&parent| parent < index) {
            gains[parent] += gains[index];
        }
    }
    gains
}

/// The most specific names that each gained at least `min_bytes` bytes, or whose graph lengthened.
pub fn grown<'a>(earlier: &Census, later: &'a Census, min_bytes: f64) -> Vec<Holder<'a>> {
    let (old, new) = (named(earlier), named(later));
    let old: HashMap<_, _> = old.iter().map(|it| ((it.scope, it.path.as_str()), it.node)).collect();
    let same = |node: &Node| {
        earlier.nodes.iter().find(|it| it.address != 0 && (it.address, &it.class) == (node.address, &node.class))
    };
    let nothing = Node::default();
    let before = |Named { scope, path, node }: &Named| {
        let before = old.get(&(*scope, path.as_str())).copied().or_else(|| same(node));
        // A node that the earlier census never reached may not have been empty, so it can't be compared.
        before.or((node.stage < earlier.stages).then_some(&nothing))
    };
    let befores: Vec<_> = new.iter().map(before).collect();
    let gradients = gradients_of_old_tensors(&later.nodes, &befores);
    let compare = |index: usize| {
        let (Named { path, node, .. }, before) = (&new[index], befores[index]?);
        let gain = |value: fn(&Node) -> u64| value(node) as f64 - value(before) as f64;
        let (gained, items) = (gain(|it| it.bytes) - gradients[index], gain(|it| it.items));
        let longer = items > 0.0 && items / node.items as f64 >= LENGTHENED_SHARE * gained / node.bytes as f64;
        let graph_nodes_gained = gain(|it| it.graph_nodes);
        let fills = node.capacity > 0 && node.address == before.address && gain(|it| it.unfilled_bytes) < 0.0;
        let holder = Holder {
            path: path.clone(),
            node,
            lineage: lineage(later, index),
            gained,
            graph_gained: gain(|it| it.graph_bytes),
            graph_nodes_gained,
            is_filled: node.address == before.address
                && node.unfilled_bytes == 0
                && before.unfilled_bytes as f64 >= FILLED_SHARE * gained.max(1.0),
            accumulates: before.bytes > 0
                && (longer || graph_nodes_gained > 0.0 || fills || gain(|it| it.other_frames) > 0.0),
        };
        let lengthened = holder.accumulates && graph_nodes_gained > MIN_GRAPH_GAIN * node.graph_nodes as f64;
        (gained >= min_bytes || lengthened).then_some((index, longer, holder))
    };
    let below = |parent: Option<usize>| {
        let start = parent.map_or(0, |parent| parent + 1);
        (start..new.len()).filter(|&index| new[index].node.parent == parent).filter_map(compare).collect::<Vec<_>>()
    };

    let (mut open, mut holders) = (below(None), Vec::new());
    while let Some((index, longer, holder)) = open.pop() {
        // Stop at a data frame, because users don't know its internal blocks.
        let parts = if longer || holder.node.package == "pandas" { Vec::new() } else { below(Some(index)) };
        if !parts.is_empty() && parts.iter().map(|part| part.2.gained).sum::<f64>() >= CHILDREN_EXPLAIN * holder.gained
        {
            open.extend(parts);
        } else {
            holders.push(holder);
        }
    }
    holders
}

/// The most specific names that each hold at least `min_bytes`, largest first.
pub fn largest(census: &Census, min_bytes: f64) -> Vec<Holder<'_>> {
    let mut holders = grown(&Census { stages: u8::MAX, ..Census::default() }, census, min_bytes);
    holders.sort_by(|a, b| b.gained.total_cmp(&a.gained));
    holders
}

#[cfg(test)]
mod tests {
    use super::*;

    fn census(stages: u8, nodes: &[(Option<usize>, &str, u64, u64)]) -> Census {
        let node = |&(parent, label, bytes, items): &(_, &str, _, _)| Node {
            parent,
            label: label.into(),
            bytes,
            items,
            ..Node::default()
        };
        Census { stages, nodes: nodes.iter().map(node).collect(), ..Census::default() }
    }

    fn paths(earlier: &Census, later: &Census) -> Vec<String> {
        grown(earlier, later, 50.0).into_iter().map(|holder| holder.path).collect()
    }

    #[test]
    fn the_collection_that_lengthens_is_named_and_not_the_large_one() {
        let at = |count: u64| {
            let (bytes, top) = (count * 100, Some(0));
            census(
                1,
                &[
                    (None, "t", 9000 + bytes, 0),
                    (top, ".model", 9000, 0),
                    (top, ".seen", bytes, count),
                    (Some(2), "[*]", bytes, 0),
                ],
            )
        };
        assert_eq!(paths(&at(5), &at(9)), ["t.seen"]);
    }

    #[test]
    fn an_object_reached_by_another_path_is_known_again() {
        let (mut earlier, mut later) =
            (census(1, &[(None, "registry", 9000, 90)]), census(1, &[(None, "self", 9900, 99)]));
        (earlier.nodes[0].address, later.nodes[0].address) = (7, 7);
        assert_eq!(grown(&earlier, &later, 50.0)[0].gained, 900.0);
    }

    #[test]
    fn gradients_are_growth_only_where_there_are_more_tensors() {
        let at = |tensors: u64, gradient_bytes| {
            let mut census = census(1, &[(None, "weights", 100 * tensors + gradient_bytes, 0)]);
            census.nodes[0] = Node { tensors, gradient_bytes, ..census.nodes[0].clone() };
            census
        };
        assert!(paths(&at(9, 0), &at(9, 900)).is_empty());
        assert_eq!(grown(&at(9, 900), &at(12, 1200), 50.0)[0].gained, 600.0);
    }

    #[test]
    fn gradients_beside_a_list_that_lengthens_do_not_hide_it() {
        let at = |count: u64, gradient_bytes| {
            let (weights, seen, top) = (900 + gradient_bytes, 100 * count, Some(0));
            let mut census =
                census(1, &[(None, "t", weights + seen, 0), (top, ".model", weights, 0), (top, ".seen", seen, count)]);
            let figures = [(9 + count, gradient_bytes), (9, gradient_bytes), (count, 0)];
            census.nodes.iter_mut().zip(figures).for_each(|(it, new)| (it.tensors, it.gradient_bytes) = new);
            census
        };
        for (before, after) in [(0, 900), (900, 0), (300, 900)] {
            assert_eq!(paths(&at(5, before), &at(7, after)), ["t.seen"]);
        }
    }

    #[test]
    fn what_a_cut_walk_missed_is_not_growth() {
        let later = census(1, &[(None, "table", 9000, 4)]);
        assert!(paths(&census(0, &[]), &later).is_empty());
        assert_eq!(paths(&census(1, &[]), &later), ["table"]);
    }
}
