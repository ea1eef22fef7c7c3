"""What Lightning has summed so far for `self.log(on_epoch=True)`, which is in no checkpoint."""

from __future__ import annotations

from typing import Any

# For each logged name: its running value, and for a mean the number of samples.
EpochSums = dict[str, tuple[Any, Any]]


def _over_the_epoch(loop: Any) -> dict[str, Any]:
    return {key: it for key, it in loop._results.items() if it.meta.on_epoch and not it.has_reset}


def epoch_sums(loop: Any) -> EpochSums:
    metrics = {key: it for key, it in _over_the_epoch(loop).items() if it.is_tensor}
    return {key: (it.value.cpu(), int(getattr(it, "cumulated_batch_size", 0))) for key, it in metrics.items()}


def merge_epoch_sums(loop: Any, saved: EpochSums) -> None:
    """Adds each saved sum to its metric, and takes it out of `saved`. A metric exists once it has been logged."""
    for key, metric in _over_the_epoch(loop).items():
        if key in saved and metric.is_tensor:
            value, samples = saved.pop(key)
            value, meta = value.to(metric.value.device), metric.meta
            is_extreme = meta.is_max_reduction or meta.is_min_reduction
            metric.value = meta.reduce_fx(value, metric.value) if is_extreme else value + metric.value
            if meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size + samples
            metric._computed = None


def log_arguments(loop: Any) -> dict[str, dict[str, Any]]:
    """How each sum, or torchmetrics object, was logged."""
    names = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "metric_attribute")
    return {
        key: {name: getattr(it.meta, name) for name in names} | {"sync_dist": it.meta.sync.should}
        for key, it in _over_the_epoch(loop).items()
    }


def restore_epoch_sums(loop: Any, saved: EpochSums, arguments: dict[str, dict[str, Any]]) -> None:
    """Logs the saved sums, for an epoch that ends with no further step to log its metrics again."""
    for key, given in arguments.items():
        # A torchmetrics object keeps its own sums. Lightning reads and resets it only if it has been logged.
        if key not in saved and key not in loop._results and given.get("metric_attribute"):
            metric = loop.trainer.lightning_module.get_submodule(given["metric_attribute"])
            loop._results.log(value=metric, batch_size=1, **given)
    for key, (value, samples) in saved.items():
        if key in arguments and key not in loop._results:
            value, reduce = value.to(loop.trainer.strategy.root_device), loop.trainer.strategy.reduce
            loop._results.log(value=value, batch_size=1, sync_dist_fn=reduce, **arguments[key])
            metric = loop._results[key]
            metric.value, metric._computed = value, None
            if metric.meta.is_mean_reduction:
                metric.cumulated_batch_size.fill_(samples)
