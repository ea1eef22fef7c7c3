//! Where a device's memory was when an allocation failed.

use super::super::holders::largest;
use super::super::words::size;
use super::growth::censuses;
use super::oom::DeviceOom;
use crate::record::bill::{Bill, Item, Use};
use crate::record::evidence::Census;

/// The error's text rounds its figures, so a remainder below this share of the live tensors is not real.
const ROUNDING: f64 = 0.005;
/// Up to this many holders are listed, each with at least this share of the unexplained tensors.
const MAX_LISTED: usize = 3;
const MIN_LISTED_SHARE: f64 = 0.05;
/// A holder that is larger than all unexplained tensors, beyond sampling error, includes parameters. It is not listed.
const MAX_LISTED_SHARE: f64 = 1.05;

impl DeviceOom<'_> {
    /// Who asked for how much.
    pub fn request(&self) -> String {
        let request = self.error.request_bytes.map_or("memory".to_owned(), |bytes| size(bytes as f64));
        let room = match (self.by_fraction, self.error.free_bytes) {
            (true, _) => format!(", which would exceed its per-process fraction of {}", size(self.limit)),
            (false, Some(free)) => format!(" with {} free", size(free as f64)),
            (false, None) => String::new(),
        };
        format!("{} asked for {request}{room}", self.context.who(self.error.pid))
    }

    /// What held the device. `None` for an error that has no figures.
    pub fn bill(&self) -> Option<Bill> {
        let Self { error, shares, .. } = *self;
        let roles = error.roles.unwrap_or_default();
        let other = error.allocated_bytes.saturating_sub(roles.total());
        let other = if (other as f64) < ROUNDING * error.allocated_bytes as f64 { 0 } else { other };
        let census = censuses(self.context, &error.pool, error.pid).pop().filter(|_| error.roles.is_some());
        let activations = census.map_or(0, saved_activations).min(other);
        let named = census.map(|it| holders(it, other as f64)).unwrap_or_default();
        let own = [
            error.allocated_bytes,
            error.cached_bytes,
            error.graph_bytes,
            self.siblings as u64,
            self.unreported_ranks(),
        ];
        let parts = [
            (Use::Parameters, roles.parameters),
            (Use::Gradients, roles.gradients),
            (Use::Optimizer, roles.optimizer_state),
            (Use::Activations, activations),
            (Use::Other, other - activations),
            (Use::Graphs, error.graph_bytes),
            (Use::Cache, error.cached_bytes),
            (Use::Context, own.into_iter().fold(shares.job, u64::saturating_sub)),
            (Use::Siblings, shares.strays.saturating_add(self.siblings as u64).saturating_add(self.unreported_ranks())),
            (Use::Neighbours, shares.others),
        ];
        let item = |(purpose, bytes)| Item {
            purpose,
            bytes,
            modules: if purpose == Use::Other { named.clone() } else { Vec::new() },
        };
        let mut items: Vec<_> = parts.into_iter().filter(|part| part.1 > 0).map(item).collect();
        items.sort_by_key(|item| std::cmp::Reverse(item.bytes));
        (!items.is_empty()).then_some(Bill(items))
    }
}

/// What autograd keeps for a backward pass. A census counts it under whichever variable leads to the graph.
fn saved_activations(census: &Census) -> u64 {
    let variables = census.nodes.iter().filter(|node| node.parent.is_none());
    variables.fold(0, |sum, node| node.graph_bytes.saturating_add(sum))
}

/// The largest holders of the `unexplained` bytes. Their sizes leave out what their autograd graphs keep.
fn holders(census: &Census, unexplained: f64) -> Vec<(String, u64)> {
    let mut own = census.clone();
    own.nodes.iter_mut().for_each(|node| node.bytes = node.bytes.saturating_sub(node.graph_bytes));
    let named = largest(&own, (MIN_LISTED_SHARE * unexplained).max(1.0));
    let listed = named.iter().filter(|it| it.gained <= MAX_LISTED_SHARE * unexplained).take(MAX_LISTED);
    listed.map(|it| (it.path.clone(), it.gained as u64)).collect()
}
