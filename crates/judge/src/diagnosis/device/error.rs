//! Explaining a device's out-of-memory error: where the memory was, and which part was to blame.

use super::super::holders::{Holder, grown};
use super::super::wording::{self, size};
use super::super::{Case, Found};
use super::{FIX_NEIGHBOUR, holders, retention};
use crate::devices::{DeviceError, Shares};
use crate::finding::CauseKind;

/// A full device always has some cache, neighbours or growth that would have made room for one request. They are
/// blamed only from this share of the limit.
const BLAME: f64 = 0.1;
/// Stray contexts are pure waste, so less of them is enough.
const BLAME_STRAYS: f64 = 0.01;
/// A job that began nearly full dies of a small leak.
const BLAME_FORESEEN: f64 = 0.02;

const FIX_STRAYS: &str = "call `torch.cuda.set_device(local_rank)` before any other CUDA call, and load checkpoints \
                          with `map_location=\"cpu\"`";
const FIX_SIZES: &str = "pad batches to a few fixed sizes, or run the largest first";
const FIX_BATCH: &str =
    "lower the batch size (accumulate gradients to keep the effective one), or checkpoint activations";
const FIX_SPIKE: &str = "cap the batch's size or length at that line, or do that step in pieces";
const FIX_NO_GRAD: &str = "evaluate under `torch.no_grad()`";
const FIX_OPTIMIZER: &str = "shard or offload the optimizer's state (FSDP, ZeRO), or use an optimizer that keeps less";
const FIX_MODEL: &str = "shard or offload the model (FSDP, ZeRO), or hold it in a smaller dtype";
const FIX_SIBLINGS: &str = "give each process its own device (`torch.cuda.set_device(local_rank)`), or run fewer";
const FIX_FRACTION: &str = "raise the share given to `set_per_process_memory_fraction`; the device has room";
const FIX_UNNAMED: &str = "look for tensors kept from step to step; `torch.cuda.memory._record_memory_history()` \
                           shows where they were made";

/// The figures that every explanation weighs.
struct Scene<'a> {
    error: &'a DeviceError,
    limit: f64,
    shares: Shares,
    /// The job's other processes that work on this device.
    siblings: f64,
    /// How much more would have had to be free.
    shortfall: f64,
    /// The request would have fitted, but for the process's fraction.
    by_fraction: bool,
}

impl Case<'_> {
    pub(super) fn device_error(&self, error: &DeviceError) -> Vec<Found> {
        let usage = self.evidence.devices.of(&error.pool).iter().rfind(|(_, usage)| usage.at_error).map(|it| &it.1);
        let allocators = usage.iter().flat_map(|usage| &usage.allocators);
        let (request, free) = (error.request_bytes.unwrap_or(0), error.free_bytes.unwrap_or(0));
        let pool_limit = self.judge.limit(&error.pool).map(|limit| limit.bytes);
        let scene = Scene {
            error,
            limit: error.allowed_bytes.or(pool_limit).unwrap_or(error.allocated_bytes.saturating_add(free)) as f64,
            shares: usage.and_then(|usage| usage.shares).unwrap_or_default(),
            siblings: allocators.filter(|it| it.pid != error.pid && !it.stray).map(|it| it.reserved as f64).sum(),
            shortfall: request.saturating_sub(free) as f64,
            by_fraction: error.allowed_bytes.is_some() && free > request,
        };
        let mut blamed: Vec<(f64, Found)> = self.wasted(&scene).into_iter().chain(self.kept(&scene)).collect();
        blamed.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut found: Vec<Found> = blamed.into_iter().map(|(_, found)| found).collect();
        if found.is_empty() {
            found.push(self.needed(&scene));
        }
        found[0].cause.summary += &format!(". {}", self.account(&scene));
        let at_line = |mut found: Found| {
            found.lead.clone_from(&error.site);
            let site = error.site.clone().filter(|_| found.cause.holder.is_none());
            found.at(site)
        };
        found.into_iter().map(at_line).collect()
    }

    fn blame(&self, scene: &Scene, kind: CauseKind, summary: String, fix: &str) -> Found {
        self.found(kind, summary, fix, None, Some(scene.error.pid))
    }

    /// Memory that did the process no good, and that would have been enough.
    fn wasted(&self, scene: &Scene) -> Vec<(f64, Found)> {
        let Scene { error, shares, limit, shortfall, .. } = *scene;
        let (pool, cached) = (&error.pool, error.cached_bytes as f64);
        let about = if shares.inferred { "about " } else { "" };
        let decisive = |bytes: f64, share: f64| bytes >= share * limit && bytes >= shortfall && !scene.by_fraction;
        let mut found = Vec::new();
        if decisive(shares.others as f64, BLAME) {
            let summary = format!("other processes hold {about}{} of {pool}", size(shares.others as f64));
            found.push((shares.others as f64, self.blame(scene, CauseKind::Neighbour, summary, FIX_NEIGHBOUR)));
        }
        if decisive(shares.strays as f64, BLAME_STRAYS) {
            let (count, bytes) = (wording::count(shares.stray_count.into(), "context"), size(shares.strays as f64));
            let summary = format!("the job's processes that work elsewhere keep {count} on {pool}, {about}{bytes}");
            found.push((shares.strays as f64, self.blame(scene, CauseKind::StrayContext, summary, FIX_STRAYS)));
        }
        let unmet = if scene.by_fraction { error.request_bytes.unwrap_or(0) as f64 } else { shortfall };
        if cached >= BLAME * limit && error.request_bytes.is_some() && cached >= unmet {
            let summary = format!("{} of PyTorch's cache on {pool} is unused, but in pieces too small", size(cached));
            let setting = |name| format!("add `expandable_segments:True` to `{name}`");
            let fix = error.allocator_variable.as_ref().map_or(FIX_SIZES.to_owned(), setting);
            found.push((cached, self.blame(scene, CauseKind::Fragmentation, summary, &fix)));
        }
        found
    }

    /// Tensors that piled up from step to step.
    fn kept(&self, scene: &Scene) -> Option<(f64, Found)> {
        let error = scene.error;
        let was_forecast = self.judge.trends().any(|(pool, _)| pool == error.pool);
        let least = scene.limit * if was_forecast { BLAME_FORESEEN } else { BLAME };
        let growth = self.evidence.live_growth(&error.pool, error.pid, self.window.since);
        let censuses = self.evidence.device_censuses(&error.pool, error.pid);
        let lengthened = match censuses[..] {
            [earlier, .., later] => {
                grown(earlier, later, 0.5 * least).into_iter().filter(|it| it.accumulates).collect()
            }
            _ => Vec::new(),
        };
        // With one census, a holder must match the growth that was seen, or have an item for each step.
        let matches = |holder: &Holder| {
            let piles = holder.node.items >= 3 || holder.node.graph_nodes > 0;
            let by_size = growth >= least && holder.gained >= 0.5 * growth;
            piles && by_size || error.step >= 4 && (error.step - 1..=error.step + 1).contains(&holder.node.items)
        };
        let large = censuses.last().map(|census| holders(census, least)).unwrap_or_default();
        let holder = lengthened.into_iter().filter(|it| it.node.bytes as f64 >= least).max_by_key(|it| it.node.bytes);
        let mut likely: Vec<Holder> = large.into_iter().filter(matches).collect();
        // A list outranks a graph, which may be only this step's.
        likely.sort_by_key(|holder| holder.node.items < 3);
        let Some(holder) = holder.or(likely.into_iter().next()) else {
            let summary = format!("live tensors on {} grew by {}; no holder was found", error.pool, size(growth));
            return (growth >= least).then(|| (growth, self.blame(scene, CauseKind::Unknown, summary, FIX_UNNAMED)));
        };
        let (kind, holds, fix) = retention(&holder);
        let mut found = self.blame(scene, kind, format!("{holds} on {}", error.pool), fix);
        found.cause.holder = Some(holder.path.clone());
        Some((holder.node.bytes as f64, found))
    }

    /// Nothing was wasted: the work itself needed more.
    fn needed(&self, scene: &Scene) -> Found {
        let error = scene.error;
        let (pool, roles) = (&error.pool, error.roles.unwrap_or_default());
        let steady = error.step >= 2 || self.judge.pace().latest().is_some_and(|it| it.batches && it.step > 4);
        let (kind, summary, fix) = if scene.siblings >= (BLAME * scene.limit).max(scene.shortfall) && !scene.by_fraction
        {
            (CauseKind::TooManyProcesses, format!("several of the job's processes work on {pool}"), FIX_SIBLINGS)
        } else if error.in_optimizer && error.step == 0 {
            (
                CauseKind::Spike,
                format!("the optimizer's state, made at its first step, doesn't fit on {pool}"),
                FIX_OPTIMIZER,
            )
        } else if steady && roles.evaluating_with_gradients {
            (
                CauseKind::Spike,
                format!("an evaluation with gradients on needed more of {pool} than training"),
                FIX_NO_GRAD,
            )
        } else if steady {
            (CauseKind::Spike, format!("earlier steps fitted on {pool}, and this one needed more"), FIX_SPIKE)
        } else {
            let model = roles.total() as f64 >= 0.6 * scene.limit || error.in_optimizer || error.in_model_setup;
            let fix = if model { FIX_MODEL } else { FIX_BATCH };
            (CauseKind::TooLarge, format!("{pool} ran out before any steady state"), fix)
        };
        let roomy = scene.by_fraction && fix != FIX_NO_GRAD;
        self.blame(scene, kind, summary, &if roomy { format!("{fix}; or {FIX_FRACTION}") } else { fix.to_owned() })
    }

    /// The request, and where the memory was.
    fn account(&self, scene: &Scene) -> String {
        let Scene { error, shares, .. } = *scene;
        let roles = error.roles.unwrap_or_default();
        // The error's text rounds its figures, so a sliver of a remainder is not real.
        let other = error.allocated_bytes.saturating_sub(roles.total());
        let other = if other < error.allocated_bytes / 200 { 0 } else { other };
        let census = self.evidence.device_censuses(&error.pool, error.pid).pop().filter(|_| error.roles.is_some());
        let named = census.map(|census| holders(census, (0.05 * other as f64).max(1.0))).unwrap_or_default();
        let named: Vec<_> = named
            .iter()
            .filter(|it| it.gained <= 1.05 * other as f64)
            .take(3)
            .map(|it| format!("`{}` {}", it.path, size(it.gained)))
            .collect();
        let part = |name: &str, bytes: u64| (bytes > 0).then(|| format!("{name} {}", size(bytes as f64)));
        let tensors = part(if error.roles.is_some() { "other live tensors" } else { "live tensors" }, other);
        let own = [error.allocated_bytes, error.cached_bytes, scene.siblings as u64];
        let parts = [
            part("parameters", roles.parameters),
            part("gradients", roles.gradients),
            part("optimizer state", roles.optimizer_state),
            tensors.map(|text| if named.is_empty() { text } else { format!("{text} ({})", named.join(", ")) }),
            part("cache", error.cached_bytes),
            part("contexts and libraries", own.into_iter().fold(shares.job, u64::saturating_sub)),
            part("the job's other processes", shares.strays.saturating_add(scene.siblings as u64)),
            part("other processes", shares.others),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        let request = error.request_bytes.map_or("memory".to_owned(), |bytes| size(bytes as f64));
        let room = match (scene.by_fraction, error.free_bytes) {
            (true, _) => format!(" beyond its fraction of {}", size(scene.limit)),
            (false, Some(free)) => format!(" with {} free", size(free as f64)),
            (false, None) => String::new(),
        };
        let held = if parts.is_empty() { String::new() } else { format!("; held: {}", parts.join(", ")) };
        format!("{} asked for {request}{room}{held}", self.who(error.pid))
    }
}
