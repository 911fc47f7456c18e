"""Tells cheaply that nothing has changed which a Python function can read.

Tracing a loss again takes longer than a small model's step, so it is done after a callback only
if these guards fail. They fail always for what they cannot see into, such as a file or a tensor.
"""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

from graphc.marks import Each
from graphc.schedules import Schedule
from graphc.value import Value

_MOST_OBJECTS, _MOST_BYTES = 256, 1 << 16
_IMMUTABLE: tuple[type, ...] = (
    NoneType,
    bool,
    int,
    float,
    str,
    bytes,
    range,
    np.number,
    np.bool_,
    np.ufunc,
)
_IMMUTABLE += Value, Each, Schedule
_PURE_PACKAGES = frozenset({"graphc", "numpy", "math", "operator", "_operator", "functools"})
_PURE_BUILTINS = frozenset(
    map(id, (abs, all, any, bool, dict, enumerate, float, getattr, int, isinstance, len, list))
) | frozenset(map(id, (max, min, object, range, reversed, round, sum, tuple, zip)))
_UNUSED_METHODS = frozenset({"__init__", "__repr__", "__eq__"})

T = TypeVar("T")
Reader = Callable[[], Collection[object]]


class Guarded(Generic[T]):
    """A value that was made by calling `root`, kept for as long as that would give the same."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._kept: tuple[object, Guards, T] | None = None

    def get(self, key: object, make: Callable[[], T]) -> T:
        """`key` stands for all else that `make` depends on."""
        if self._kept is None or self._kept[0] != key or not self._kept[1].hold():
            value = make()  # first, since a function may change what it reads
            self._kept = key, Guards(self._root), value
        return self._kept[2]


class _OpaqueError(Exception):
    """An object may change in ways that no guard would see."""


class Guards:
    """What can be reached from `root` now: closures, globals, attributes and items."""

    def __init__(self, root: object) -> None:
        self._objects: dict[int, object] = {}
        """By id. They are kept, so that no other object takes the id."""
        self._ids: list[tuple[Reader, list[int]]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        try:
            self._add(root)
            self._is_complete = True
        except _OpaqueError:
            self._is_complete = False

    def hold(self) -> bool:
        for read, ids in self._ids:
            if list(map(id, read())) != ids:
                return False
        for array, data in self._arrays:
            if array.tobytes() != data:
                return False
        return self._is_complete

    def _add(self, root: object) -> None:
        pending = [root]
        while pending:
            if id(x := pending.pop()) in self._objects:
                continue
            self._objects[id(x)] = x
            if type(x) is np.ndarray and x.nbytes <= _MOST_BYTES and not x.dtype.hasobject:
                self._arrays.append((x, x.tobytes()))
            elif not _is_fixed(x):
                read = _reader(x)
                if len(self._objects) + len(parts := read()) > _MOST_OBJECTS:
                    raise _OpaqueError
                self._ids.append((read, list(map(id, parts))))
                pending += parts


def _is_fixed(x: object) -> bool:
    if isinstance(x, ModuleType):
        return x.__name__.partition(".")[0] in _PURE_PACKAGES
    if isinstance(x, FunctionType | type | type(len)):
        return id(x) in _PURE_BUILTINS or str(x.__module__).partition(".")[0] in _PURE_PACKAGES
    return isinstance(x, _IMMUTABLE)


def _reader(x: Any) -> Reader:
    """A function that gives the objects which `x` refers to at the time."""
    kind = type(x)
    if kind is list or kind is tuple:
        return lambda: x
    if kind is dict:
        return lambda: [*x, *x.values()]
    if kind is FunctionType:
        return _function_reader(x)
    if kind is MethodType:
        return lambda: (x.__func__, x.__self__)
    if kind is functools.partial:
        return lambda: (x.func, x.args, x.keywords)
    if kind is property:
        return lambda: (x.fget,)
    if kind is SimpleNamespace:
        return lambda: (vars(x),)
    if kind is type and _is_plain(x):
        return lambda: [*x.__bases__, *(v for k, v in vars(x).items() if _is_member(k, v))]
    if _is_plain(kind):
        return lambda: (type(x), vars(x))
    raise _OpaqueError


def _is_plain(kind: type) -> bool:
    """Whether a class is the user's, and keeps all that its instances hold in their `__dict__`."""
    members = {name for base in kind.__mro__[:-1] for name in vars(base)}
    is_open = "__dict__" in members and members.isdisjoint(("__slots__", "__new__"))
    return is_open and not _is_fixed(kind)


def _is_member(name: str, value: object) -> bool:
    return not name.startswith("__") or (callable(value) and name not in _UNUSED_METHODS)


def _function_reader(function: FunctionType) -> Reader:
    scope, cells = function.__globals__, function.__closure__ or ()
    names = _global_names(function.__code__)

    def read() -> list[object]:
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        found += function.__dict__.values()
        for name in names:
            found.append(scope[name] if name in scope else getattr(builtins, name, None))
        for cell in cells:
            try:
                found.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                found.append(None)
        return found

    return read


@functools.lru_cache(maxsize=64)
def _global_names(code: CodeType) -> tuple[str, ...]:
    def names(code: CodeType) -> Iterator[str]:
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval
            elif instruction.opname == "IMPORT_NAME":
                yield "__import__"
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names(inner)

    return tuple(dict.fromkeys(names(code)))
