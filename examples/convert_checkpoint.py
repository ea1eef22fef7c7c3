"""Converts a safetensors checkpoint to bf16 or int8 shards, in less memory than the checkpoint takes.

    hf download facebook/bart-large-cnn model.safetensors config.json --local-dir bart
    python examples/convert_checkpoint.py bart bart-bf16 --to bf16 --budget 512M

The bf16 folder loads with `from_pretrained`. In the int8 one, each matrix NAME comes with NAME.scale, one number for
each row, and their product is the weight. Needs torch and safetensors.
"""

import argparse
import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from memwarden import Stats, load_weights
from safetensors.torch import save_file


def to_int8(name: str, weight: torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
    if weight.ndim != 2 or not weight.is_floating_point() or not weight.numel():
        return weight
    values = torch.empty(weight.shape, dtype=torch.int8)
    scale = torch.empty(len(weight), 1)
    # A few rows at a time: the budget doesn't cover a stage's own temporaries.
    step = max(1, 2**18 // weight.shape[1])
    for rows, into, scales in zip(weight.split(step), values.split(step), scale.split(step), strict=True):
        rows = rows.float()
        scales.copy_(rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127)
        into.copy_((rows / scales).round_())
    return {name: values, f"{name}.scale": scale}


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path, shard_bytes: int) -> None:
    """Holds one shard at a time. The index comes last, so a folder that has one is whole."""
    parts: list[tuple[Path, list[str]]] = []
    shard: dict[str, torch.Tensor] = {}
    held = total = 0

    def save() -> None:
        parts.append((folder / f"{len(parts) + 1}.partial", list(shard)))
        save_file(shard, parts[-1][0], metadata={"format": "pt"})
        shard.clear()

    for name, tensor in tensors:
        shard[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
        del tensor
        if held >= shard_bytes:
            save()
            held = 0
    if shard or not parts:
        save()
    homes: dict[str, str] = {}
    for number, (part, names) in enumerate(parts, 1):
        final = part.replace(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        homes |= dict.fromkeys(names, final.name)
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a safetensors file, an index or a model's folder")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--to", choices=["bf16", "int8"], default="bf16")
    parser.add_argument("--budget", help="like 512M (default: from the true limit)")
    parser.add_argument("--shard-mib", type=int, default=128, help="a shard is saved on reaching this (default: 128)")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if options.output.is_dir() and any(options.output.iterdir()):
        parser.error(f"{options.output} is not empty")

    # The pieces are too small to share out, and PyTorch's idle threads would spin on the readers' cores.
    torch.set_num_threads(1)
    stats = Stats()
    dtype, quantize = (torch.bfloat16, None) if options.to == "bf16" else (None, to_int8)
    try:
        tensors = load_weights(options.source, budget=options.budget, dtype=dtype, quantize=quantize, stats=stats)
        options.output.mkdir(parents=True, exist_ok=True)
        write_shards(tensors, options.output, options.shard_mib * 2**20)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    config = (options.source if options.source.is_dir() else options.source.parent) / "config.json"
    if dtype and config.is_file():
        settings = json.loads(config.read_bytes()) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
        (options.output / "config.json").write_text(json.dumps(settings, indent=2))
    stats.log_time_info("safetensors")
    stats.log_mem_usage()


if __name__ == "__main__":
    main()
