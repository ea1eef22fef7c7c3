"""vLLM: its refusals to start, and what a rehearsal reads and sets of its engine."""

from __future__ import annotations

import copy
import sys
from types import ModuleType
from typing import Any

from ..core.hooks import EVIDENCE, REHEARSAL, Hook, reporting_failure
from ..core.patching import around, patched

TRAINER_MODULES: tuple[str, ...] = ()
# A rehearsal's settings, as `EngineArgs` names them.
SETTINGS = {
    "max_length": "max_model_len",
    "share": "gpu_memory_utilization",
    "max_requests": "max_num_seqs",
    "cache_type": "kv_cache_dtype",
    "tensor_parallel": "tensor_parallel_size",
}
# A request really generates this many tokens: one from its prompt, and one in a step of decoding.
REAL_TOKENS = 2


def _report_core_errors(module: ModuleType) -> None:
    around(module.EngineCore, "__init__")(reporting_failure)


def _report_worker_errors(module: ModuleType) -> None:
    stages = "init_device load_model determine_available_memory initialize_from_config compile_or_warm_up_model"
    for name in stages.split():
        around(module.Worker, name)(reporting_failure)


def _rehearse_arguments(module: ModuleType) -> None:
    from ..rehearsal import engines, findings

    @around(module.EngineArgs, "create_engine_config", required=True)
    def _(create: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
        for setting in SETTINGS.keys() & findings.changes.keys():
            setattr(arguments, SETTINGS[setting], findings.changes[setting])
        config = create(arguments, *args, **kwargs)
        if config.parallel_config.distributed_executor_backend != "external_launcher":
            engines.require_devices(config.parallel_config.world_size)
        _tell_settings(config)
        return config


def _tell_settings(config: Any) -> None:
    from ..rehearsal import engines, findings

    cache, model = config.cache_config, config.model_config
    findings.tell(
        {
            "engine": {
                "name": "vllm",
                "has_options": engines.is_command("vllm"),
                "max_length": model.max_model_len,
                "max_requests": config.scheduler_config.max_num_seqs,
                "share": getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization),
                "tensor_parallel": config.parallel_config.tensor_parallel_size,
                "attention_heads": getattr(model.hf_text_config, "num_attention_heads", 1),
                "is_cache_quantized": "fp8" in cache.cache_dtype,
            }
        }
    )


def _cache_bytes(cache: Any) -> int:
    """The KV cache's size. In a pipeline, it is that of the largest stage."""
    if stages := getattr(cache, "pipeline_stages", None):
        return int(cache.num_blocks * max(it.bytes_per_block for it in stages))
    return sum(it.size for it in cache.kv_cache_tensors)


def _rehearse_core(module: ModuleType) -> None:
    from ..rehearsal import findings

    @around(module.EngineCore, "_initialize_kv_caches", required=True)
    def _(initialize: Any, core: Any, config: Any) -> Any:
        result = initialize(core, config)
        with findings.own_work("reading the size of vLLM's KV cache"):
            concurrency = sys.modules["vllm.v1.core.kv_cache_utils"].get_max_concurrency_for_kv_cache_config
            # vLLM may have shortened the maximum length to fit.
            _tell_settings(config)
            if (cache := result[-1] if type(result) is tuple else result).kv_cache_groups:
                findings.tell({"kv_cache": {"bytes": _cache_bytes(cache), "requests": concurrency(config, cache)}})
        return result


def _rehearse_worker(module: ModuleType) -> None:
    from ..rehearsal import bill, engines, findings, labels

    @around(module.Worker, "init_device", required=True)
    def _(start: Any, worker: Any) -> Any:
        if worker.parallel_config.distributed_executor_backend != "external_launcher":
            engines.run_every_rank()
        return start(worker)

    @around(module.Worker, "load_model", required=True)
    def _(load: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load(worker, *args, **kwargs)
        model = worker.model_runner.get_model()
        bill.name_blocks("engine_weights", [*model.parameters(), *model.buffers()])
        around(model, "load_weights")(engines.in_phase(labels.WEIGHT_TRANSFER))
        findings.tell({"engine_memory": {"weights": int(worker.model_runner.model_memory_usage)}})
        return result

    @around(module.Worker, "determine_available_memory", required=True)
    def _(measure: Any, worker: Any) -> Any:
        available = measure(worker)
        activations = getattr(worker, "peak_activation_memory", 0)
        # Later versions count their estimate of the graphs among the activations.
        activations -= worker.cudagraph_memory_estimate if hasattr(worker, "total_consumed") else 0
        findings.tell({"engine_memory": {"activations": int(activations), "lacking": max(0, -int(available))}})
        return available

    @around(module.Worker, "compile_or_warm_up_model", required=True)
    def _(warm_up: Any, worker: Any) -> Any:
        runner, capture = worker.model_runner, worker.model_runner.capture_model
        bill.name_blocks("kv_cache", getattr(runner, "kv_caches", ()))

        def measured(*args: Any, **kwargs: Any) -> Any:
            size = capture(*args, **kwargs)
            findings.tell({"engine_memory": {"graphs": max(0, int(size or 0))}})
            return size

        with patched(runner, capture_model=measured):
            result = warm_up(worker)
        bill.report()
        return result

    for name in ("init_device", "determine_available_memory", "compile_or_warm_up_model"):
        around(module.Worker, name)(engines.in_phase(labels.LOADING))
    for name in ("execute_model", "sample_tokens"):
        around(module.Worker, name)(engines.in_phase(labels.GENERATION))
    for name in ("wake_up", "reload_weights", "update_weights"):
        around(module.Worker, name)(engines.in_phase(labels.WEIGHT_TRANSFER))


def _lengthen(completion: Any, length: int) -> None:
    """Extends a completion to `length` by repeating its tokens, text and log probabilities."""
    if (real := len(completion.token_ids)) and real < length:
        times = -(-length // real)
        completion.token_ids = (list(completion.token_ids) * times)[:length]
        completion.text *= times
        if completion.logprobs:
            completion.logprobs = (list(completion.logprobs) * times)[:length]


def _rehearse_generation(module: ModuleType) -> None:
    """Generates only a few real tokens, and pads them for the caller. The engine's memory is fixed when it starts."""
    lengths: dict[str, int | None] = {}

    @around(module.LLMEngine, "add_request", required=True)
    def _(add: Any, engine: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(params, "ignore_eos"):
            lengths[request_id], params = params.max_tokens, copy.copy(params)
            params.max_tokens = min(params.max_tokens or REAL_TOKENS, REAL_TOKENS)
            params.min_tokens, params.ignore_eos = 0, True
        return add(engine, request_id, prompt, params, *args, **kwargs)

    @around(module.LLMEngine, "step", required=True)
    def _(step: Any, engine: Any) -> Any:
        outputs = step(engine)
        for output in (it for it in outputs if it.finished and it.request_id in lengths):
            room = engine.model_config.max_model_len - len(output.prompt_token_ids or ())
            length = min(lengths.pop(output.request_id) or room, room)
            for completion in output.outputs:
                _lengthen(completion, length)
        return outputs


def _require_workspace(module: ModuleType) -> None:
    """Reports a missing workspace. vLLM would continue without it, with a larger cache than on real devices."""
    import torch

    from ..rehearsal import findings

    @around(module, "_create_workspace")
    def _(create: Any, /, *args: Any, **kwargs: Any) -> Any:
        workspace = create(*args, **kwargs)
        if workspace is None and torch.cuda.can_device_access_peer(0, 1):
            findings.tell_once({"fault": "standing in for FlashInfer's all-reduce"})
        return workspace


def _rehearse_registry(module: ModuleType) -> None:
    """vLLM imports itself in a new process to inspect a model's class. A fork isolates as well, and is far quicker."""
    from ..rehearsal import engines

    around(module, "_run_in_subprocess")(lambda _, action: engines.in_fork(action))


HOOKS = (
    Hook(EVIDENCE, "vllm.v1.engine.core", _report_core_errors, at_once=True),
    Hook(EVIDENCE, "vllm.v1.worker.gpu_worker", _report_worker_errors, at_once=True),
    Hook(REHEARSAL, "vllm.engine.arg_utils", _rehearse_arguments),
    Hook(REHEARSAL, "vllm.v1.engine.core", _rehearse_core),
    Hook(REHEARSAL, "vllm.v1.engine.llm_engine", _rehearse_generation),
    Hook(REHEARSAL, "vllm.v1.worker.gpu_worker", _rehearse_worker),
    Hook(REHEARSAL, "vllm.distributed.device_communicators.flashinfer_all_reduce", _require_workspace),
    Hook(REHEARSAL, "vllm.model_executor.models.registry", _rehearse_registry),
)
