"""Rebuilding buffers that no checkpoint holds, such as position ids and rotary tables, or refusing to run without."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Buffer(NamedTuple):
    module: Any
    attribute: str
    value: Any


def _modules(module: Any, initializer: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each module, with the `_init_weights` of the nearest Hugging Face model around it."""
    initializer = getattr(module, "_init_weights", initializer)
    yield module, initializer
    for child in module.children():
        yield from _modules(child, initializer)


def rebuilt(model: Any, device: Any, torch: Any) -> list[Buffer]:
    """The values that a Hugging Face model gives its unsaved meta buffers. The model is left as it was."""
    found = []
    for module, initializer in _modules(model):
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        unsaved = {name: it for name, it in unsaved.items() if it is not None and it.is_meta}
        # The initializer also draws the module's weights, which is harmless only while they are meta.
        if unsaved and initializer and all(it.is_meta for it in (*module.parameters(), *module.buffers())):
            # A buffer that the initializer leaves alone keeps its fill value, and so differs between the two runs.
            first, second = (_initialized(module, initializer, unsaved, device, fill, torch) for fill in (0, 1))
            found += [Buffer(module, name, first[name]) for name in unsaved if torch.equal(first[name], second[name])]
    return found


def guard_unfilled(model: Any) -> None:
    """Makes a module that still has a meta tensor raise when it is called.

    PyTorch accepts a meta tensor in some operations on real ones, and returns uninitialized memory. A caller may still
    fill the tensor, as from a second checkpoint, so the error waits until the module is run.
    """
    for module in model.modules():
        guards = [key for key, hook in module._forward_pre_hooks.items() if hook is _refuse_meta]
        for key in guards:
            del module._forward_pre_hooks[key]
        if _meta_names(module):
            module.register_forward_pre_hook(_refuse_meta)


def _meta_names(module: Any) -> list[str]:
    tensors = (*module._parameters.items(), *module._buffers.items())
    return [name for name, tensor in tensors if tensor is not None and tensor.is_meta]


def _refuse_meta(module: Any, args: Any) -> None:
    if (names := _meta_names(module)) and not any(getattr(it, "is_meta", False) for it in args):
        raise RuntimeError(
            f"{type(module).__name__}.{names[0]} has no value: it is on the meta device, and the checkpoint that "
            "load_into read does not hold it. Assign it a tensor, or build that module outside torch.device('meta')."
        )


def _initialized(
    module: Any, initializer: Any, unsaved: dict[str, Any], device: Any, fill: int, torch: Any
) -> dict[str, Any]:
    module._buffers.update({name: torch.full_like(it, fill, device=device) for name, it in unsaved.items()})
    try:
        with torch.no_grad(), torch.device(device), torch.random.fork_rng(devices=[]):
            initializer(module)
        return {name: module._buffers[name] for name in unsaved}
    finally:
        module._buffers.update(unsaved)
