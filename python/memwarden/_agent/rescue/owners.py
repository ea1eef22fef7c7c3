"""The objects in which a script keeps state, each under a path that leads to it again in the next attempt."""

from __future__ import annotations

import dis
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..census import roots
from ..core import link

Path = tuple[Any, ...]

# Enough for a Subset of a ConcatDataset of datasets that each hold a Compose of transforms.
MAX_LIBRARY_DEPTH = 10
# These keep the search to a fraction of a second, whatever a library's object leads to.
MAX_SCRIPT_OBJECTS, MAX_LIBRARY_OBJECTS = 200_000, 3000
# A longer collection holds data, and is saved as one value.
MAX_FOLLOWED_ITEMS = 64
# Enough for a list of batches.
MAX_TENSOR_DEPTH = 3
# The name under which an object's whole state is saved, if its class has a `state_dict`.
WHOLE_STATE = "state_dict()"
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# These packages save their own state, so they don't count as the script even when run from a checkout.
FRAMEWORKS = frozenset(
    {"torch", "torchmetrics", "transformers", "accelerate", "deepspeed", "memwarden"}
    | {"lightning", "lightning_fabric", "pytorch_lightning"}
)
# A framework's classes that exist to be subclassed. A subclass is like the script's own, wherever it is installed.
EXTENDED_CLASSES = frozenset({"Callback", "TrainerCallback", "LightningModule", "LightningDataModule"})


class Saves(Enum):
    """Which of an object's variables are the script's state, as opposed to a library's."""

    ALL = auto()
    # `OWN` leaves out what a library's base class assigns. `SUBCLASS` leaves out only what a framework's assigns.
    OWN = auto()
    SUBCLASS = auto()
    PUBLIC = auto()
    STATE_DICT = auto()
    # A module's buffers and a metric's sums are saved even so.
    NOTHING = auto()


OF_SCRIPT = (Saves.ALL, Saves.OWN, Saves.SUBCLASS)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_scripts(kind: type) -> bool:
    return package_of(kind) not in FRAMEWORKS and roots.is_user_class(kind)


def has_base(kind: type, name: str, package: str) -> bool:
    return any(it.__name__ == name and package_of(it) == package for it in kind.__mro__)


def code_of(namespace: Any) -> Iterator[CodeType]:
    """Yields the code objects of the functions in a class or a module."""
    for member in list(vars(namespace).values()):
        member = member.fset if type(member) is property else member
        while type(member) is FunctionType:
            yield member.__code__
            member = vars(member).get("__wrapped__")


@cache
def _assigned_by(kind: type) -> frozenset[str]:
    stores = dis.opmap["STORE_ATTR"]
    return frozenset(it.argval for code in code_of(kind) for it in dis.get_instructions(code) if it.opcode == stores)


@cache
def _inherited_names(kind: Any, only_frameworks: bool) -> frozenset[str]:
    """The attributes that a class's bases from libraries assign. Those are no state of the script's."""
    bases = [it for it in kind.__mro__ if (package_of(it) in FRAMEWORKS if only_frameworks else not is_scripts(it))]
    module = sys.modules["torch"].nn.Module
    return frozenset(vars(module()) if issubclass(kind, module) else ()).union(*map(_assigned_by, bases))


def _attributes(thing: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(thing, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _variables(thing: Any) -> dict[str, Any]:
    kind = type(thing)
    if kind is FunctionType:
        found = {}
        for name, cell in _cells(thing).items():
            # The variable may have no value yet.
            with suppress(ValueError):
                found[name] = cell.cell_contents
    else:
        found = dict(vars(thing)) if issubclass(kind, type) else _attributes(thing)
    return {name: it for name, it in found.items() if type(name) is str and name[:2] != "__" and name != "_abc_impl"}


def _holds_tensors(value: Any, depth: int) -> bool:
    if type(value) not in (list, tuple, dict) or not depth:
        return issubclass(type(value), sys.modules["torch"].Tensor)
    items = islice(value.values() if type(value) is dict else value, MAX_FOLLOWED_ITEMS)
    return any(_holds_tensors(it, depth - 1) for it in items)


class Owner:
    def __init__(self, path: Path, thing: Any, saves: Saves, is_trained: bool) -> None:
        self.path, self.reference, self.saves, self.is_trained = path, weakref.ref(thing), saves, is_trained

    def all_variables(self) -> dict[str, Any]:
        return _variables(self.reference())

    def variable(self, name: str) -> Any:
        """Reads one variable. It is fast for an attribute of an instance or a module."""
        thing: Any = self.reference()
        is_instance = type(thing) is not FunctionType and not issubclass(type(thing), type)
        return (getattr(thing, "__dict__", {}) if is_instance else _variables(thing)).get(name)

    def state(self) -> dict[str, Any]:
        try:
            return {} if (thing := self.reference()) is None else self._state_of(thing)
        except Exception as error:
            link.reraise_if_jobs(error)
            return {}

    def _state_of(self, thing: Any) -> dict[str, Any]:
        kind: Any = type(thing)
        variables = _variables(thing)
        if self.saves == Saves.STATE_DICT:
            return {WHOLE_STATE: thing.state_dict()}
        if self.saves == Saves.ALL:
            return variables
        found = {}
        if self.saves in (Saves.OWN, Saves.SUBCLASS):
            inherited = _inherited_names(kind, self.saves == Saves.SUBCLASS)
            found = {name: it for name, it in variables.items() if name not in inherited}
        elif self.saves == Saves.PUBLIC:
            found = {name: it for name, it in variables.items() if name[0] != "_"}
        if issubclass(kind, sys.modules["torch"].nn.Module):
            found |= self._module_state(kind, variables)
        elif has_base(kind, "Trainer", "transformers"):
            found |= self._trainer_state(kind, variables)
        return found

    def _trainer_state(self, kind: Any, variables: dict[str, Any]) -> dict[str, Any]:
        """The tensors that a library's Trainer subclass keeps between steps, such as generations, and their counters.

        Its other counters are left out. They may describe something that a restart makes anew, such as the weights in a
        serving engine.
        """
        added = {name: it for name, it in variables.items() if name not in _inherited_names(kind, True)}
        tensors = {name: it for name, it in added.items() if _holds_tensors(it, MAX_TENSOR_DEPTH)}
        beside = {other for name in tensors for other in self.names_used_with(name)}
        return tensors | {name: it for name, it in added.items() if name in beside and type(it) is int}

    def _module_state(self, kind: type, variables: dict[str, Any]) -> dict[str, Any]:
        found = {**variables.get("_buffers", {}), **({} if self.is_trained else variables.get("_parameters", {}))}
        found["training"] = variables.get("training")
        if kind.__module__.startswith("torch.nn.modules."):
            # Save plain floats too, since scripts put some on a schedule, such as a dropout rate.
            found |= {name: it for name, it in variables.items() if type(it) is float}
        if has_base(kind, "Metric", "torchmetrics"):
            found[WHOLE_STATE] = {name: variables.get(name) for name in (*variables["_defaults"], "_update_count")}
        return found

    def assign(self, name: str, value: Any) -> None:
        thing: Any = self.reference()
        if name == WHOLE_STATE and self.saves == Saves.STATE_DICT:
            thing.load_state_dict(value)
        elif name == WHOLE_STATE:
            vars(thing).update(value, _computed=None)
        elif type(thing) is FunctionType:
            _cells(thing)[name].cell_contents = value
        elif isinstance(thing, (type, sys.modules["torch"].nn.Module)):
            setattr(thing, name, value)
        else:
            vars(thing)[name] = value

    def label(self, name: str) -> str:
        """The variable's name, as the script would write it."""
        thing: Any = self.reference()
        if isinstance(thing, (ModuleType, FunctionType)):
            return name
        owner = thing.__name__ if isinstance(thing, type) else type(thing).__name__
        return owner if name == WHOLE_STATE else f"{owner}.{name}"

    def names_used_with(self, name: str) -> set[str]:
        """The names used by the functions that use `name`. One of them may be a flag that says it has been made."""
        thing: Any = self.reference()
        if type(thing) is FunctionType:
            return set(_cells(thing))
        spaces = [thing] if isinstance(thing, (type, ModuleType)) else type(thing).__mro__
        makers = [it for space in spaces for it in code_of(space) if name in it.co_names and it.co_name != "__init__"]
        return {other for code in makers for other in code.co_names}


def script_modules() -> dict[str, Any]:
    modules = (sys.modules.get(namespace["__name__"]) for namespace in roots.user_namespaces())
    found = (it for it in modules if it is not None and it.__name__.partition(".")[0] not in FRAMEWORKS)
    return {f"module {it.__name__}": it for it in found}


def _how_saved(thing: Any, is_held_by_script: bool, is_data: bool) -> Saves | None:
    """Decides which of an object's variables to save. None means that the object is not to be searched."""
    kind, torch = type(thing), sys.modules["torch"]
    if kind is FunctionType:
        return Saves.ALL if thing.__closure__ and roots.is_user_file(thing.__code__.co_filename) else None
    if issubclass(kind, type):
        return Saves.ALL if is_scripts(thing) else None
    if issubclass(kind, (ModuleType, torch.Tensor, dict, list, tuple)) or not kind.__dictoffset__:
        return None
    if any(map(is_scripts, kind.__mro__)) or package_of(kind) in ("types", "argparse"):
        return Saves.OWN
    if package_of(kind) in sys.stdlib_module_names and kind is not partial:
        return None
    if any(it.__name__ in EXTENDED_CLASSES and package_of(it) in FRAMEWORKS for it in kind.__mro__):
        return Saves.NOTHING if package_of(kind) in FRAMEWORKS else Saves.SUBCLASS
    if issubclass(kind, torch.utils.data.DataLoader) or hasattr(kind, "base_dataloader"):
        return Saves.NOTHING
    if is_data:
        return Saves.NOTHING if package_of(kind) == "accelerate" else Saves.PUBLIC
    is_other = issubclass(kind, torch.nn.Module) or hasattr(kind, "__iter__")
    has_state = hasattr(kind, "load_state_dict") and not is_other
    return Saves.STATE_DICT if has_state and is_held_by_script else Saves.NOTHING


def _below(thing: Any, saves: Saves | None) -> Iterable[tuple[Any, Any]]:
    kind: Any = type(thing)
    if kind in (list, tuple):
        return enumerate(thing) if len(thing) <= MAX_FOLLOWED_ITEMS else ()
    if issubclass(kind, dict):
        is_short = dict.__len__(thing) <= MAX_FOLLOWED_ITEMS
        return [(key, it) for key, it in dict.items(thing) if type(key) in SCALARS] if is_short else ()
    if kind is MethodType:
        return [("__self__", thing.__self__), ("__func__", thing.__func__)]
    if kind is partial:
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    if saves in (None, Saves.STATE_DICT):
        return ()
    variables = _variables(thing)
    if issubclass(kind, sys.modules["torch"].nn.Module):
        children = variables.pop("_modules", {})
        variables = {name: it for name, it in variables.items() if not name.endswith("_hooks")} | children
    elif any(has_base(kind, "Trainer", package) for package in FRAMEWORKS):
        variables = {name: it for name, it in variables.items() if name not in _inherited_names(kind, True)}
    classes = [(f"<{it.__name__}>", it) for it in kind.__mro__ if saves == Saves.OWN and is_scripts(it)]
    return [*variables.items(), *classes]


def find(
    starts: dict[str, Any],
    skipped: Iterable[Any] = (),
    model: Any = None,
    *,
    is_data: bool = False,
    max_objects: int = MAX_SCRIPT_OBJECTS,
) -> list[Owner]:
    """Finds the owners that `starts` lead to, without passing through the `skipped` objects."""
    torch = sys.modules["torch"]
    trained = set(map(id, model.modules())) if model is not None else set()
    seen, found = {id(it): it for it in skipped}, []
    script_objects = library_objects = 0
    for label, start in starts.items():
        queue: deque[tuple[Path, Any, int]] = deque([((label,), start, 0)])
        while queue and script_objects < max_objects:
            path, thing, depth = queue.popleft()
            if id(thing) in seen:
                continue
            seen[id(thing)] = thing
            is_module = len(path) == 1 and issubclass(type(thing), ModuleType)
            try:
                saves = Saves.ALL if is_module else _how_saved(thing, depth == 0, is_data)
                below = list(_below(thing, saves))
            except Exception as error:
                # Another thread has changed it, or its class has a metaclass that refuses to be looked at.
                link.reraise_if_jobs(error)
                continue
            if saves in OF_SCRIPT or issubclass(type(thing), torch.nn.Module):
                script_objects, depth = script_objects + 1, 0 if saves in OF_SCRIPT else 1
            elif saves is not None:
                library_objects, depth = library_objects + 1, depth + 1
                if depth > MAX_LIBRARY_DEPTH or library_objects > min(MAX_LIBRARY_OBJECTS, max_objects):
                    continue
            if saves is not None:
                # Skip an object that allows no weak reference, since tracking it would keep it alive.
                with suppress(TypeError):
                    found.append(Owner(path, thing, saves, id(thing) in trained))
            queue += [((*path, key), it, depth) for key, it in below if type(it) not in SCALARS]
    return found
