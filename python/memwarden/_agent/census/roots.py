"""Where a walk starts: the user's modules and frames, then the libraries'."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .. import PACKAGE
from ..core import packages, sources
from .shapes import INERT, LEAVES, mro_of, namespace_of

Variables = Iterable[tuple[str, Any]]
Namespace = dict[str, Any]

# Libraries' dicts that often leak, and so are in every census: a module, its class, and that class's attribute.
REGISTRIES = (("matplotlib._pylab_helpers", "Gcf", "figs"),)
# These keep the list of source files within one datagram.
MAX_FILES, MAX_PATH_CHARACTERS = 300, 200
# A deeper stack is a recursion, whose frames repeat.
MAX_FRAMES = 200
# Libraries have thousands of strings and byte constants. Only one above this size can matter.
MIN_LIBRARY_LEAF_BYTES = 16 << 10
# A snapshot of locals is held by its frame, our variable and `getrefcount`'s argument.
_OWN_SNAPSHOT_REFERENCES = 3
# `inspect.CO_OPTIMIZED`: the code is a function's.
_OPTIMIZED = 1
_namespace_of_module = namespace_of(types.ModuleType)["__dict__"].__get__
_CODE = INERT | frozenset(
    map(id, (types.FunctionType, types.BuiltinFunctionType, classmethod, staticmethod, property, int, float))
)


def is_user_file(file: object) -> bool:
    return type(file) is str and not sources.is_library(file)


def _namespace(name: str) -> Namespace | None:
    module = sys.modules.get(name)
    return _namespace_of_module(module) if issubclass(type(module), types.ModuleType) else None


def _is_user_namespace(namespace: Namespace | None) -> bool:
    if namespace is None or type(name := namespace.get("__name__")) is not str or name.startswith(PACKAGE):
        return False
    return name in ("__main__", "__mp_main__") or is_user_file(namespace.get("__file__"))


def is_user_class(kind: type) -> bool:
    module = namespace_of(kind).get("__module__")
    return type(module) is str and _is_user_namespace(_namespace(module))


def package_of(kind: type) -> str:
    """Empty for Python's own containers, and for most classes that are written in C."""
    module = namespace_of(kind).get("__module__")
    package = module.partition(".")[0] if type(module) is str else ""
    return "" if package in ("builtins", "collections", "types") else package


def is_library_scope(scope: str) -> bool:
    namespace = _namespace(scope.partition(".")[0])
    return namespace is not None and type(namespace.get("__file__")) is str and not _is_user_namespace(namespace)


def is_module_namespace(value: dict[Any, Any]) -> bool:
    return dict.__contains__(value, "__spec__") and dict.__contains__(value, "__loader__")


def user_namespaces() -> list[Namespace]:
    """Returns the namespaces of the user's modules.

    It checks each package first, because looking at a framework's thousands of modules would copy a fork's pages.
    """
    names = ["__main__", "__mp_main__"]
    for package, modules in list(packages.imported.items()):
        top = _namespace(package)
        if top is not None and (top.get("__file__") is None or _is_user_namespace(top)):
            names += list(modules)[:MAX_FILES]
    found = {id(namespace): namespace for namespace in map(_namespace, names) if _is_user_namespace(namespace)}
    return [namespace for namespace in found.values() if namespace is not None]


def frames() -> list[types.FrameType]:
    """Returns every thread's frames, outermost first, without the agent's own."""
    found = []
    # No variable may be left holding this very frame: that cycle would keep every caller's locals alive.
    frame: types.FrameType | None
    for frame in sys._current_frames().values():
        stack = []
        while frame is not None:
            if not scope_of(frame).startswith(PACKAGE):
                stack.append(frame)
            frame = frame.f_back
        found += stack[::-1][:MAX_FRAMES]
    return found


def scope_of(frame: types.FrameType) -> str:
    module = dict.get(frame.f_globals, "__name__")
    return f"{module if type(module) is str else ''}.{frame.f_code.co_name}"


def source_files(namespaces: list[Namespace], stack: list[types.FrameType]) -> list[str]:
    files = [frame.f_code.co_filename for frame in stack] + [namespace.get("__file__", "") for namespace in namespaces]
    own = dict.fromkeys(
        file for file in files if is_user_file(file) and file.endswith(".py") and len(file) < MAX_PATH_CHARACTERS
    )
    return list(own)[:MAX_FILES]


def _variables(namespace: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in list(namespace.items()) if type(key) is str and not key.startswith("__")]


def locals_of(frame: types.FrameType) -> Variables:
    code = frame.f_code
    if not code.co_flags & _OPTIMIZED:
        return (
            _variables(frame.f_globals) if frame.f_locals is frame.f_globals and is_user_file(code.co_filename) else ()
        )
    snapshot = frame.f_locals
    variables = _variables(snapshot)
    # Before 3.13 this leaves a copy on the frame, which would keep each local alive after the job has let it go.
    # A debugger, or the job's own `locals()`, may be using that copy.
    in_use = (
        frame.f_trace is not None
        or sys.getprofile() is not None
        or sys.getrefcount(snapshot) > _OWN_SNAPSHOT_REFERENCES
    )
    if type(snapshot) is dict and not in_use:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def suspended_variables(frame: types.FrameType | None) -> tuple[str, Variables] | None:
    """Returns the variables of a user's suspended generator or coroutine, which is on no thread's stack."""
    return (scope_of(frame), locals_of(frame)) if frame is not None and is_user_file(frame.f_code.co_filename) else None


def user_variables(namespaces: list[Namespace], stack: list[types.FrameType]) -> Iterator[tuple[str, Variables]]:
    for namespace in namespaces:
        yield namespace["__name__"], _variables(namespace)
    for frame in stack:
        if is_user_file(frame.f_code.co_filename):
            yield scope_of(frame), locals_of(frame)


def library_locals(stack: list[types.FrameType]) -> Iterator[tuple[str, Variables]]:
    """Yields the locals of library frames, which are the only way to reach a worker's data set."""
    for frame in stack:
        if not is_user_file(frame.f_code.co_filename):
            yield scope_of(frame), locals_of(frame)


def library_variables(users: list[Namespace]) -> Iterator[tuple[str, Variables]]:
    """Each library module's data, and that of the classes it defines. Functions are passed over."""
    done = set(map(id, users))
    for module in list(sys.modules):
        namespace = _namespace(module) if type(module) is str and not module.startswith(PACKAGE) else None
        if namespace is None or id(namespace) in done:
            continue
        done.add(id(namespace))
        variables = []
        for key, value in _data(namespace):
            if not issubclass(type(value), type):
                variables.append((key, value))
            # An extension's class that has never been used has no namespace yet.
            elif type(home := (members := namespace_of(value) or {}).get("__module__")) is str and home == module:
                variables += [
                    (f"{key}.{member}", item) for member, item in _data(members) if not _is_member(item, value)
                ]
        if variables:
            yield module, variables


def registries() -> Iterator[tuple[str, str, dict[Any, Any]]]:
    for module, owner, attribute in REGISTRIES:
        kind = (_namespace(module) or {}).get(owner)
        if type(kind) is type and issubclass(type(registry := namespace_of(kind).get(attribute)), dict):
            yield module, f"{owner}.{attribute}", registry


def _is_member(item: object, kind: type) -> bool:
    """Whether `item` is a member of the enumeration `kind`."""
    return mro_of(type(item))[0] is kind


def _data(namespace: Any) -> list[tuple[str, Any]]:
    return [
        (key, value)
        for key, value in list(namespace.items())
        if id(type(value)) not in _CODE
        and type(key) is str
        and key[:2] != "__"
        and key != "_abc_impl"
        and (id(type(value)) not in LEAVES or value.__sizeof__() > MIN_LIBRARY_LEAF_BYTES)
    ]
