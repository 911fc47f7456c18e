"""The Python state that a module can reach, recorded so that changes can be found and undone.

A module cannot simply be copied: a copy's closures and globals still lead to the original, and
pruned layers refuse to be copied at all.
"""

from __future__ import annotations

import inspect
import operator
import pickle
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from types import SimpleNamespace as Bag
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphc.importers.torch.blame import is_library

_PLAIN = {bool, bytes, complex, float, int, str, type(None)}
_REGISTRIES = ("_buffers", "_modules", "_parameters")
"""A module shows the entries of these dicts as its attributes."""
_LARGEST_ARRAY = 1 << 20
"""Larger ones are data, and too costly to copy."""


class Slot(NamedTuple):
    """An attribute, a variable or an entry of a dict."""

    name: str
    value: Any
    assign: Callable[[Any], object]


class _Table:
    """The slots of one owner, and what they held."""

    def __init__(
        self,
        label: Callable[[Any], str],
        read: Callable[[], Mapping[Any, Any]],
        put: Callable[[Any, Any], object],
        drop: Callable[[Any], object],
    ) -> None:
        self.label, self.read, self._put, self._drop = label, read, put, drop
        self.saved = dict(read())

    def slot(self, key: Any) -> Slot:
        return Slot(self.label(key), self.read().get(key), partial(self._put, key))

    def restore(self) -> None:
        now = dict(self.read())
        for key in now.keys() - self.saved.keys():
            self._drop(key)
        for key, value in self.saved.items():
            if key not in now or now[key] is not value:
                self._put(key, value)


class _Contents:
    """What an object holds that has no slots: a list's items, or a generator's position."""

    def __init__(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], object]) -> None:
        self._read, self._write, self.saved = read, write, read()

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self.saved) or not all(map(_is_same, now, self.saved))

    def restore(self) -> None:
        if self.has_changed():
            self._write(self.saved)


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _PLAIN and a == b)


def _pickled(get: Callable[[], Any], put: Callable[[Any], object]) -> _Contents:
    return _Contents(lambda: [pickle.dumps(get())], lambda saved: put(pickle.loads(saved[0])))


def global_generators() -> dict[str, _Contents]:
    """The positions of Python's and NumPy's own random numbers."""
    return {
        "random": _pickled(random.getstate, random.setstate),
        "numpy.random": _pickled(partial(np.random.get_state, legacy=False), np.random.set_state),
    }


def _contents(x: Any) -> _Contents | None:
    if isinstance(x, list | deque | set):
        fill = x.update if isinstance(x, set) else x.extend
        return _Contents(lambda: list(x), lambda items: (x.clear(), fill(items)))
    if isinstance(x, np.ndarray) and x.size <= _LARGEST_ARRAY and not x.dtype.hasobject:
        return _pickled(x.copy, partial(np.copyto, x))
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return _pickled(x.getstate, x.setstate)
    if isinstance(x, np.random.RandomState):
        return _pickled(partial(x.get_state, legacy=False), x.set_state)
    if isinstance(x, np.random.Generator):
        return _pickled(lambda: x.bit_generator.state, partial(setattr, x.bit_generator, "state"))
    if isinstance(x, torch.Generator):
        return _pickled(lambda: x.get_state().numpy(), lambda s: x.set_state(torch.from_numpy(s)))
    return None


def _entries(
    label: Callable[[Any], str], x: dict[Any, Any], only: Collection[str] | None = None
) -> _Table:
    read = (lambda: x) if only is None else lambda: {key: x[key] for key in only if key in x}
    return _Table(label, read, partial(operator.setitem, x), partial(operator.delitem, x))


def _attributes(label: Callable[[Any], str], x: Any, read: Callable[[], Any]) -> _Table:
    base: Any = type if isinstance(x, type) else object  # past any `__setattr__` of the user's
    return _Table(label, read, partial(base.__setattr__, x), partial(base.__delattr__, x))


def _fields(x: Any, names: Collection[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(x, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue
    return found


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


class Snapshot:
    """Follows attributes, containers, hooks, classes, closures, and the globals that code names.

    It stays out of the objects of libraries, torch's modules aside.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[Tensor, str] = {}
        self.modules: dict[str, nn.Module] = {}
        self._tables: list[_Table] = []
        self._contents: dict[int, _Contents] = {}
        self._seen: dict[Hashable, object] = {}
        self._pending: deque[tuple[str, Any]] = deque([("", module)])
        while self._pending:  # breadth first, so that each thing gets its shortest name
            name, x = self._pending.popleft()
            if type(x) not in _PLAIN and self._is_new(x):
                self._visit(name, x)

    def restore(self) -> None:
        for table in self._tables:
            table.restore()
        for contents in self._contents.values():
            contents.restore()

    def changes(self) -> list[Slot]:
        """The slots that are new, or hold something else, or whose contents have changed."""
        changed = {key for key, contents in self._contents.items() if contents.has_changed()}
        return [
            table.slot(key)
            for table in self._tables
            for key, x in table.read().items()
            if key not in table.saved or not _is_same(x, table.saved[key]) or id(x) in changed
        ]

    def iterators(self) -> list[Slot]:
        """The slots whose changes could be neither seen nor undone."""
        slots = ((table, key, x) for table in self._tables for key, x in table.saved.items())
        return [table.slot(key) for table, key, x in slots if issubclass(type(x), Iterator)]

    def _is_new(self, x: object) -> bool:
        is_new = id(x) not in self._seen
        self._seen[id(x)] = x
        return is_new

    def _add(self, table: _Table) -> None:
        self._tables.append(table)
        held = ((key, x) for key, x in table.saved.items() if type(x) not in _PLAIN)
        self._pending += ((table.label(key), x) for key, x in held)

    def _visit(self, name: str, x: Any) -> None:
        def dotted(key: str) -> str:
            return f"{name}.{key}" if name else key

        if (contents := _contents(x)) is not None:
            self._contents[id(x)] = contents
        if isinstance(x, Tensor):
            self.tensors[x] = name
            self._pending.append((dotted("hooks"), x._backward_hooks))
        elif isinstance(x, dict):
            self._add(_entries(lambda key: f"{name}[{key!r}]", x))
        elif isinstance(x, list | tuple | deque | set):
            items = ((i, item) for i, item in enumerate(x) if type(item) not in _PLAIN)
            self._pending += ((f"{name}[{i}]", item) for i, item in items)
        elif isinstance(x, FunctionType):
            self._visit_function(x)
        elif isinstance(x, MethodType | partial | property | staticmethod | classmethod):
            parts = _fields(x, ("__self__", "__func__", "func", "args", "keywords", "fget"))
            self._pending += ((name, part) for part in parts.values())
        elif isinstance(x, type):
            if not is_library(x.__module__):
                self._add(_attributes(lambda key: f"{x.__name__}.{key}", x, partial(vars, x)))
                self._pending += ((name, base) for base in x.__bases__)
        elif isinstance(x, nn.Module | Bag | Namespace) or not is_library(type(x).__module__):
            self._visit_instance(name, dotted, x)

    def _visit_instance(self, name: str, dotted: Callable[[str], str], x: Any) -> None:
        self._pending.append((name, type(x)))
        if isinstance(x, nn.Module):
            self.modules[name] = x
            for registry in filter(self._is_new, _fields(x, _REGISTRIES).values()):
                if isinstance(registry, dict):
                    self._add(_entries(dotted, registry))
        if not isinstance(x, ModuleType):
            for entries in filter(self._is_new, _fields(x, ["__dict__"]).values()):
                self._add(_entries(dotted, entries))
        if "__slots__" in dir(type(x)):
            members = inspect.getmembers(type(x), lambda a: isinstance(a, MemberDescriptorType))
            self._add(_attributes(dotted, x, partial(_fields, x, dict(members))))

    def _visit_function(self, x: FunctionType) -> None:
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            if self._is_new(cell):
                read = partial(_fields, cell, ["cell_contents"])
                self._add(_attributes(partial(lambda name, key: name, name), cell, read))
        self._pending += ((x.__name__, part) for part in (x.__defaults__, x.__kwdefaults__))
        if not is_library(x.__globals__.get("__name__")):
            self._add(_entries(lambda key: f"{x.__name__}.{key}", vars(x)))
            names = sorted(_names_in(x.__code__))
            named = (x.__globals__.get(name) for name in names)
            imported = [m for m in named if type(m) is ModuleType and not is_library(m.__name__)]
            for variables in (x.__globals__, *map(vars, imported)):
                self._add(_entries(str, variables, names))
