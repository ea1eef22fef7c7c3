"""Making unseeded generators draw the same numbers in every attempt, so that the script's set-up repeats.

Each process has a random key, which a save keeps. Where Python, NumPy or PyTorch would ask the system for a seed, it
gets one derived from that key, the calling function, and the number of times that function has asked.

This is loaded before the job's code, so it imports no module that one of the job's files might shadow.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from ..core import link, sources, stdlib
from ..core.hooks import RESCUE, Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# These variables tell ranks apart before there is a process group.
RANK_VARIABLES = ("RANK", "NODE_RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# Tasks of an array run one command, and differ only in these: Slurm, PBS, Grid Engine, LSF, AWS Batch.
TASK_VARIABLES = (
    "SLURM_ARRAY_TASK_ID",
    "PBS_ARRAY_INDEX",
    "SGE_TASK_ID",
    "LSB_JOBINDEX",
    "AWS_BATCH_JOB_ARRAY_INDEX",
)
# In the rescue state: a directory of this attempt's keys, and a file of those that the saves hold. See `state.rs`.
KEYS, SAVED_KEYS = "seeds", "saved-seeds"
# Keys are kept for at most this many processes with the same command, and until their directory is this large.
MAX_ALIKE, MAX_DIRECTORY_BYTES = 256, 256 << 10
# PyTorch's own seeds fit in a double.
KEY_BITS, TORCH_SEED_BITS = 128, 53
_PREPARATION_KEY = "memwarden_seed"
_AGENT = __name__.partition(".")[0]

_native = stdlib.load_privately("_random")
_state_directory = os.environ.get(link.RESCUE_STATE_VARIABLE, "")
_key: int | None = None
_counts: dict[str, int] = {}
# Other threads ask in no fixed order, so they get the system's seeds.
_main_thread: int | None = None
_childs_keys: dict[int, int] = {}


def _mix(*parts: object, bits: int = KEY_BITS) -> int:
    return int(_native.Random(int.from_bytes(ascii(parts).encode(), "little")).getrandbits(bits))


def _from_system(bits: int = KEY_BITS) -> int:
    return int.from_bytes(os.urandom(bits // 8 + 1), "little") % (1 << bits)


def _restart_prefix() -> str:
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}-"


def _claim_key() -> int:
    """Returns this process's saved key, or a new one. Processes with the same command take keys in order."""
    command = [os.path.basename(word) if word.endswith(".py") else word for word in sys.orig_argv[1:]]
    # A process that `multiprocessing` starts gets its key from its parent.
    if any(word.startswith("from multiprocessing.") for word in command):
        return _from_system()
    who = _mix(command, [os.environ.get(variable) for variable in RANK_VARIABLES + TASK_VARIABLES], bits=64)
    try:
        with open(f"{_state_directory}/{SAVED_KEYS}") as file:
            saved = dict(line.partition(" ")[::2] for line in reversed(file.readlines()))
        has_room = os.stat(f"{_state_directory}/{KEYS}").st_size < MAX_DIRECTORY_BYTES
        for name in (f"{who:x}-{number}" for number in range(MAX_ALIKE * has_room)):
            key = int(saved[name]) if name in saved else _from_system()
            try:
                os.symlink(str(key), f"{_state_directory}/{KEYS}/{_restart_prefix()}{name}")
            except FileExistsError:
                continue
            return key
    except (OSError, ValueError) as error:
        link.reraise_if_jobs(error)
        link.log(f"this process's unseeded draws will not repeat: {type(error).__name__}")
    return _from_system()


def of_this_node() -> str:
    """The keys of the processes that have run so far, as a save holds them."""
    directory, lines = f"{_state_directory}/{KEYS}", []
    for entry in sorted(os.listdir(directory)) if _main_thread else ():
        # A launcher's own process is not restarted with its workers.
        if entry.startswith(("0-", _restart_prefix())):
            lines.append(f"{entry.partition('-')[2]} {os.readlink(f'{directory}/{entry}')}\n")
    return "".join(reversed(lines))


def _asker() -> str:
    """Names the function that asks for a seed, so that each function has its own sequence.

    A library may ask only in some attempts, as when it fills a cache, and that must not shift the script's draws.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (package := module.partition(".")[0]) not in (_AGENT, "numpy") and package not in sys.stdlib_module_names:
            return f"{module}.{frame.f_code.co_name}"
        frame = frame.f_back
    return ""


def _draw(asker: str, bits: int = KEY_BITS) -> int:
    global _key
    if get_ident() != _main_thread:
        return _from_system(bits)
    if _key is None:
        _key = _claim_key()
    _counts[asker] = number = _counts.get(asker, 0) + 1
    return _mix(_key, asker, number, bits=bits)


def capture() -> tuple[int | None, dict[str, int]]:
    return _key, dict(_counts)


def restore(key: int | None, counts: dict[str, int]) -> None:
    global _key, _counts
    _key, _counts = key, dict(counts)


def _before_fork() -> None:
    _childs_keys[get_ident()] = _draw(f"a fork in {_asker()}")


def _in_child() -> None:
    global _main_thread
    _main_thread = get_ident()
    restore(_childs_keys.pop(_main_thread, None) or _from_system(), {})


def start() -> None:
    global _main_thread
    _main_thread = get_ident()
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _is_for_unique_names(frame: Any) -> bool:
    """Libraries keep a `Random` of their own to name temporary files and caches, whatever the script's seed."""
    while frame is not None and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    if frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        return True
    return bool(frame.f_code.co_name == "<module>" and sources.is_installed(frame.f_code.co_filename))


def _hook_python(module: ModuleType) -> None:
    if not hasattr(module, "_inst"):
        return
    original = module.Random.seed

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        if a is None and (self is module._inst or not _is_for_unique_names(sys._getframe().f_back)):
            a = _draw(_asker())
        original(self, a, version)

    seed.__doc__ = original.__doc__
    module.Random.seed = seed
    vars(module).update(seed=module._inst.seed)
    _seed_python()
    # Python reseeds a forked child just before this handler runs.
    os.register_at_fork(after_in_child=_seed_python)


def _seed_python() -> None:
    if shared := getattr(sys.modules.get("random"), "_inst", None):
        shared.seed(_draw("Python"))


def _hook_numpy(module: ModuleType) -> None:
    if (source := sys.modules.get("numpy.random.bit_generator")) and hasattr(source, "randbits"):
        vars(source).update(randbits=lambda bits: _draw(_asker(), bits))
    key = _draw("NumPy")
    module.seed([key >> shift & 0xFFFF_FFFF for shift in range(0, KEY_BITS, 32)])


def _hook_pytorch(module: ModuleType) -> None:
    torch, original = sys.modules["torch"], module.seed

    def seed() -> int:
        return int(module.manual_seed(_draw(_asker(), TORCH_SEED_BITS)).initial_seed())

    seed.__doc__ = original.__doc__
    vars(module).update(seed=seed)
    if vars(torch).get("seed") is original:
        vars(torch).update(seed=seed)
    module.default_generator.manual_seed(_draw("PyTorch", TORCH_SEED_BITS))


def _hook_cuda(module: ModuleType) -> None:
    """Queues a seeding that PyTorch runs as it starts CUDA, before it applies any seed of the script's."""
    key = _draw("CUDA")

    def seed_devices() -> None:
        for index, generator in enumerate(module.default_generators):
            generator.manual_seed(_mix(key, index, bits=TORCH_SEED_BITS))

    if hasattr(module, "_lazy_call") and not module.is_initialized():
        module._lazy_call(seed_devices)


def _hook_spawn(module: ModuleType) -> None:
    describe, prepare = module.get_preparation_data, module.prepare

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**describe(name), _PREPARATION_KEY: _draw(f"a spawn in {_asker()}")}

    def prepare_with_key(data: dict[str, Any]) -> None:
        if _PREPARATION_KEY in data:
            restore(data[_PREPARATION_KEY], {})
            _seed_python()
        prepare(data)

    vars(module).update(get_preparation_data=get_preparation_data, prepare=prepare_with_key)


HOOKS = (
    Hook(RESCUE, "random", _hook_python, at_once=True),
    Hook(RESCUE, "numpy.random", _hook_numpy, at_once=True),
    Hook(RESCUE, "multiprocessing.spawn", _hook_spawn, at_once=True),
    Hook(RESCUE, "torch.random", _hook_pytorch),
    Hook(RESCUE, "torch.cuda", _hook_cuda),
)
