//! A device's OOM error, with the figures that every explanation weighs.

use super::super::context::Context;
use super::super::holders::{Holder, grown, largest};
use super::super::result::Diagnosis;
use super::growth::{censuses, censuses_between_steps, live_gain};
use crate::common::text::shell_word;
use crate::record::devices::{DeviceError, Shares};
use crate::record::finding::CauseKind;

/// A full device always has some cache, neighbours or growth that would have made room for one request. They are
/// blamed only from this share of the limit.
pub const BLAME_SHARE: f64 = 0.1;
/// A job that began nearly full dies of a small leak, so growth that was forecast is blamed from this share.
const FORECAST_BLAME_SHARE: f64 = 0.02;
/// A holder must account for this share of the growth.
const MIN_HOLDER_SHARE: f64 = 0.5;
/// A holder with fewer items is probably a tuple of results, not a growing collection.
const MIN_ITEMS: u64 = 3;
/// From this step on, a length that equals the step is no coincidence.
const MIN_STEPS_TO_MATCH: u64 = 4;
/// The first step allocates the optimizer's state, so only the second shows a steady state.
const STEADY_STEPS: u64 = 2;
/// A loader runs a few batches ahead of the work.
const STEADY_BATCHES: u64 = 5;

/// A longer command would bury the advice.
const MAX_COMMAND_BYTES: usize = 120;

const FIX_FRACTION: &str = "raise the share given to `set_per_process_memory_fraction`; the device has room";

pub struct DeviceOom<'a> {
    pub context: Context<'a>,
    pub error: &'a DeviceError,
    pub limit: f64,
    pub shares: Shares,
    /// The job's other processes that work on this device.
    pub siblings: f64,
    /// How much more would have had to be free.
    pub shortfall: f64,
    /// The device had room for the request, but the process's memory fraction did not.
    pub by_fraction: bool,
    /// What live tensors gained from step to step, if that is enough to be blamed.
    pub live_gain: Option<f64>,
    /// The variable in which tensors accumulated.
    pub holder: Option<Holder<'a>>,
}

impl<'a> DeviceOom<'a> {
    pub fn of(context: Context<'a>, error: &'a DeviceError) -> Self {
        let usage = context.evidence.device_uses(&error.pool).iter().map(|it| &it.1).rfind(|usage| usage.at_error);
        let allocators = usage.iter().flat_map(|usage| &usage.allocators);
        let (request, free) = (error.request_bytes.unwrap_or(0), error.free_bytes.unwrap_or(0));
        let pool_limit = context.alerts.limit(&error.pool).map(|limit| limit.bytes);
        let limit = error.allowed_bytes.or(pool_limit).unwrap_or(error.allocated_bytes.saturating_add(free)) as f64;
        let was_forecast = context.alerts.trend(&error.pool).is_some();
        let min_bytes = limit * if was_forecast { FORECAST_BLAME_SHARE } else { BLAME_SHARE };
        let live_gain = Some(live_gain(context, &error.pool, error.pid)).filter(|&gain| gain >= min_bytes);
        Self {
            context,
            error,
            limit,
            shares: usage.and_then(|usage| usage.shares).unwrap_or_default(),
            siblings: allocators.filter(|it| it.pid != error.pid && !it.stray).map(|it| it.on_device() as f64).sum(),
            shortfall: request.saturating_sub(free) as f64,
            by_fraction: error.allowed_bytes.is_some() && free > request,
            live_gain,
            holder: holder(context, error, min_bytes, live_gain),
        }
    }

    /// Whether these bytes are at least `share` of the limit, and would have made room.
    pub fn is_decisive(&self, bytes: f64, share: f64) -> bool {
        bytes >= share * self.limit && bytes >= self.shortfall && !self.by_fraction
    }

    /// Reports the holder's bytes as waste, if `holds` can describe it.
    pub fn held(&self, kind: CauseKind, fix: &str, holds: fn(&Holder) -> Option<String>) -> Option<(f64, Diagnosis)> {
        let holder = self.holder.as_ref()?;
        let diagnosis = Diagnosis::new(kind, format!("{} on {}", holds(holder)?, self.error.pool), fix);
        Some((holder.node.bytes as f64, diagnosis.with_holder(Some(holder.path.clone()))))
    }

    /// What the other ranks hold on this device before their first report, which comes only after a step.
    pub fn unreported_ranks(&self) -> u64 {
        self.context.rank_of(self.error.pid).map_or(0, |_| self.shares.unreported)
    }

    /// `about ` where the driver's figures could not be matched to processes.
    pub fn about(&self) -> &'static str {
        if self.shares.inferred { "about " } else { "" }
    }

    /// Earlier steps had fitted.
    pub fn was_steady(&self) -> bool {
        let progress = self.context.alerts.pace().latest();
        self.error.step >= STEADY_STEPS || progress.is_some_and(|it| it.batches && it.step >= STEADY_BATCHES)
    }

    /// Adds the `memwarden fit` command to a fix that rests on little evidence, since `fit` may find a better one.
    pub fn with_rehearsal(&self, fix: &str) -> String {
        let words: Vec<_> = self.context.summary.command.iter().map(|it| shell_word(it)).collect();
        let command =
            Some(words.join(" ")).filter(|it| (1..=MAX_COMMAND_BYTES).contains(&it.len()) && !it.contains('`'));
        let command = command.as_deref().unwrap_or("YOUR COMMAND");
        format!(
            "{}; `memwarden fit -- {command}` looks for wasted memory, and tries settings",
            self.or_raise_fraction(fix)
        )
    }

    /// Adds the option of raising the process's memory fraction, if that was the limit.
    pub fn or_raise_fraction(&self, fix: &str) -> String {
        if self.by_fraction { format!("{fix}; or {FIX_FRACTION}") } else { fix.to_owned() }
    }
}

fn holder<'a>(context: Context<'a>, error: &DeviceError, min_bytes: f64, live_gain: Option<f64>) -> Option<Holder<'a>> {
    let censuses = censuses(context, &error.pool, error.pid);
    if let [first, .., later] = censuses[..] {
        let earlier = censuses_between_steps(context, &error.pool, error.pid).first().copied().unwrap_or(first);
        let lengthened = grown(earlier, later, MIN_HOLDER_SHARE * min_bytes).into_iter();
        let large = lengthened.filter(|it| it.accumulates && it.gained > 0.0 && it.node.bytes as f64 >= min_bytes);
        // A step's own graph may be longer at a second error only because the step failed later, so ignore it.
        if let Some(holder) = large.filter(|it| !(earlier.at_error && it.is_graph())).max_by_key(|it| it.node.bytes) {
            return Some(holder);
        }
    }
    // With one census, a holder must match the growth that was seen, or have an item for each step.
    let matches = |holder: &Holder| {
        // If the model is not being trained, a variable outside the model has no reason to keep a graph.
        let is_outside = holder.lineage.first().is_some_and(|it| !it.in_library && !it.scope.ends_with(".forward"));
        if holder.is_graph()
            && is_outside
            && error.step == 0
            && error.roles.is_some_and(|it| it.evaluating_with_gradients)
        {
            return true;
        }
        let piles_up = holder.node.items >= MIN_ITEMS || holder.node.graph_nodes > 0;
        let by_size = live_gain.is_some_and(|gain| holder.gained >= MIN_HOLDER_SHARE * gain);
        (piles_up && by_size) || (error.step >= MIN_STEPS_TO_MATCH && error.step.abs_diff(holder.node.items) <= 1)
    };
    // Prefer a list to a graph, because the graph may belong only to this step.
    largest(censuses.last()?, min_bytes).into_iter().filter(matches).min_by_key(|holder| holder.node.items < MIN_ITEMS)
}
