"""Times the weights loader beside its peers and beside plain parallel reads, on Linux.

    python benches/weights.py                    # gpt2, then the files of small tensors
    python benches/weights.py --model facebook/bart-large-cnn --rounds 3

Each trial is a fresh fork, imports done, and the contestants take turns within each round. A cold trial first drops
the file from the page cache. After the clock stops, a checksum of the whole result must equal the one that
`safetensors` gives, so no contestant can skip a byte. Needs the `bench` dependency group and a release build.
"""

import argparse
import gc
import importlib.util
import json
import mmap
import os
import statistics
import tempfile
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from memwarden import load_into, load_weights
from memwarden._native import Meter
from safetensors import safe_open
from safetensors.torch import load_file, save_file

MIB = 2**20
CORES = len(os.sched_getaffinity(0))
if importlib.util.find_spec("fastsafetensors"):
    from fastsafetensors import fastsafe_open
if importlib.util.find_spec("runai_model_streamer"):
    from runai_model_streamer import SafetensorsStreamer


def by_load_file(path):
    yield from load_file(path).items()


def by_safe_open(path, **options):
    with safe_open(path, "pt", **options) as file:
        for name in file.offset_keys():
            yield name, file.get_tensor(name)


def by_fastsafetensors(path):
    with fastsafe_open([str(path)], nogds=True) as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            yield name, file.get_tensor(name)


def by_runai(path):
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        yield from streamer.get_tensors()


# Each peer, and whether its tensors are the process's own already, or a mapping that must be copied to be so.
PEERS = {
    "safetensors load_file": (by_load_file, False),
    "safetensors safe_open": (by_safe_open, False),
    "safetensors safe_open, pread": (partial(by_safe_open, backend="pread"), True),
    **({"fastsafetensors": (by_fastsafetensors, True)} if "fastsafe_open" in globals() else {}),
    **({"Run:ai streamer": (by_runai, True)} if "SafetensorsStreamer" in globals() else {}),
}


def plain_reads(path, threads, keep):
    """The limit: the file's bytes and nothing else, into huge pages that are kept or into one reused piece each."""
    size, piece = path.stat().st_size, 4 * MIB if keep else MIB
    memory = mmap.mmap(-1, size + -size % piece if keep else threads * piece, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view, offsets = memoryview(memory), iter(range(0, size, piece))

    def read(thread):
        with open(path, "rb", buffering=0) as file:
            return sum(os.preadv(file.fileno(), [view[at if keep else thread * piece :][:piece]], at) for at in offsets)

    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(read, range(threads))) == size
    return memory


def owned(source, is_owned, path):
    return {name: tensor if is_owned else tensor.clone() for name, tensor in source(path)}


def bf16(source, path):
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in source(path)}


def summed(source, path):
    return {name: tensor.sum() for name, tensor in source(path)}


def into_model(source, is_owned, model, path):
    wanted, prefix = model.state_dict(), f"{model.base_model_prefix}."
    assign = next(model.parameters()).is_meta
    tensors = {}
    for stored, tensor in source(path):
        if (name := stored.removeprefix(prefix)) in wanted:
            if assign:
                tensors[name] = tensor if is_owned else tensor.clone()
            else:
                wanted[name].copy_(tensor)
    if assign:
        model.load_state_dict(tensors, strict=False, assign=True)
    return model


def ours_into_model(model, path):
    load_into(model, path)
    return model


def limits(keep):
    label = "kept" if keep else "not kept"
    return {
        f"plain reads, {label}, {n} threads": partial(plain_reads, threads=n, keep=keep) for n in (CORES, 4 * CORES)
    }


def contests(folder):
    """For each kind of work: what prepares a trial off the clock, and the contestants."""

    def model(meta):
        with torch.device("meta"):
            made = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
        if not meta:
            made.to_empty(device="cpu").tie_weights()
            for tensor in made.state_dict().values():
                tensor.zero_()
        return (made,)

    into = {name: partial(into_model, *peer) for name, peer in PEERS.items()} | {"memwarden": ours_into_model}
    if folder:
        model(meta=True)  # Imports its code, once.
    return {
        "owned": (
            tuple,
            {name: partial(owned, *peer) for name, peer in PEERS.items()}
            | {"memwarden": lambda path: dict(load_weights(path))}
            | limits(keep=True),
        ),
        "bf16": (
            tuple,
            {name: partial(bf16, source) for name, (source, _) in PEERS.items()}
            | {"memwarden": lambda path: dict(load_weights(path, dtype=torch.bfloat16))},
        ),
        "meta-model": (partial(model, meta=True), into),
        "model": (partial(model, meta=False), into),
        "once": (
            tuple,
            {name: partial(summed, source) for name, (source, _) in PEERS.items()}
            | {"memwarden": partial(summed, load_weights)}
            | limits(keep=False),
        ),
    }


def checksum(result):
    if isinstance(result, torch.nn.Module):
        # A parameter that is tied to one in the file stays on meta for some contestants: take each once.
        result = {name: tensor for name, tensor in result.named_parameters() if not tensor.is_meta}
    if not isinstance(result, dict):
        return None
    return sum(zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy()) for tensor in result.values())


def trial(prepare, work, path, cold, check):
    """Seconds, peak growth of anonymous memory, and the checksum. Nothing if the contestant fails."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(CORES)
            arguments = prepare()
            gc.freeze()  # Or one collection of the parent's objects would outweigh the work.
            with open(path, "rb", buffering=0) as file:
                if cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                else:
                    piece = bytearray(MIB)
                    while file.readinto(piece):
                        pass
            # The sampler takes some of a core, so the round that measures memory is not timed.
            meter = Meter() if check else None
            started = time.perf_counter()
            result = work(*arguments, path)
            seconds = time.perf_counter() - started
            os.write(writer, json.dumps([seconds, meter and meter.stop(), check and checksum(result)]).encode())
        except BaseException:
            traceback.print_exc(limit=-1)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        text = answer.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else None


def race(title, prepare, contestants, path, options):
    contestants = {name: work for name, work in contestants.items() if any(word in name for word in options.only)}
    checked = {name: trial(prepare, work, path, False, True) for name, work in contestants.items()}
    sums = {name: result[2] for name, result in checked.items() if result and result[2] is not None}
    assert len(set(sums.values())) <= 1, f"the results differ: {sums}"
    times = {(name, cache): [] for name in contestants for cache in options.caches}
    for cache in options.caches:
        for _ in range(options.rounds):
            for name, work in contestants.items():
                time.sleep(options.pause)
                if checked[name] and (result := trial(prepare, work, path, cache == "cold", False)):
                    times[name, cache].append(result[0] * 1000)
    print(f"\n| {title} | {' | '.join(f'{cache} ms' for cache in options.caches)} | peak MiB |")
    print("|---" * (len(options.caches) + 2) + "|")
    for name, result in checked.items():
        runs = [times[name, cache] for cache in options.caches]
        cells = [f"{statistics.median(ms):.0f} ({min(ms):.0f}-{max(ms):.0f})" if ms else "failed" for ms in runs]
        print(f"| {name} | {' | '.join(cells)} | {f'{result[1] / MIB:.0f}' if result else ''} |", flush=True)


def generate(path, count, elements):
    def write(path):
        values = torch.rand(elements, generator=torch.Generator().manual_seed(0)).view(-1, 32)
        save_file({f"layers.{n // 8}.weight{n % 8}": values + n for n in range(count)}, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # Dirty pages can't be dropped for a cold trial.

    path.touch()
    trial(tuple, write, path, False, False)  # In a child, so that this process stays small and single-threaded.
    return path


def drain(path):
    for _ in load_weights(path, budget="64M"):
        pass


def main():
    works = ["owned", "bf16", "meta-model", "model", "once", "small", "scale"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a model that has one model.safetensors")
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument("--caches", nargs="+", choices=["warm", "cold"], default=["warm", "cold"])
    parser.add_argument("--only", nargs="+", default=[""], help="the contestants whose names hold one of these words")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pause", type=float, default=0, help="idle seconds before each trial")
    options = parser.parse_args()
    os.environ["MEMWARDEN_QUIET"] = "1"
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["config.json", "model.safetensors"]))
    path, kinds = folder / "model.safetensors", contests(folder)
    print(f"{options.model}, {path.stat().st_size / MIB:.0f} MiB, {CORES} cores: median (range) of {options.rounds}")
    for work in options.works:
        if work in kinds:
            race(work, *kinds[work], path, options)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "generated.safetensors")
        if "small" in options.works:
            race("20,000 tensors of 4 KiB, owned", *kinds["owned"], generate(file, 20_000, 1024), options)
        if "scale" in options.works:
            for count, elements in [(20_000, 1024), (200_000, 1024), (50, MIB), (500, MIB)]:
                title = f"{count:,} tensors of {elements // 256:,} KiB, streamed"
                race(title, tuple, {"memwarden": drain}, generate(file, count, elements), options)


if __name__ == "__main__":
    main()
