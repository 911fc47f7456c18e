"""A chain of layers and plain functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from graphc.arguments import unknown
from graphc.composing.nesting import Nested
from graphc.errors import InputError
from graphc.nn.layer import Layer


class Sequential(Layer):
    """Calls each part on the result of the one before: layers, compositions or plain functions.

    As in PyTorch, the parts are named by their places from 0, or by the keys of one dict. A layer
    that is already added, here or elsewhere, keeps its name and shares its weights. A composition
    with one output passes on that value, and one with several a dict of them.
    """

    def __init__(self, *parts: Any) -> None:
        is_named = len(parts) == 1 and isinstance(parts[0], Mapping)
        named = parts[0].items() if is_named else enumerate(parts)
        self._parts = {str(name): _checked(name, part) for name, part in named}

    def append(self, part: Any) -> Self:
        """Add a part at the end, before the chain is first called."""
        if self._was_called:
            raise InputError("this `Sequential` was already called. Append all of its parts first.")
        name = next(x for x in map(str, itertools.count(len(self))) if x not in self._parts)
        self._parts[name] = _checked(name, part)
        if self._added_to is not None:
            Sequential.build(self)
        return self

    def build(self) -> None:
        for name, part in self._parts.items():
            if _can_be_added(part):
                self._parts[name] = self.add(name, part)

    def forward(self, x: Any) -> Any:
        for part in self:
            x = part(x)
            if isinstance(part, Nested) and len(x) == 1:
                (x,) = x.values()
        return x

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts.values())

    def __getitem__(self, key: int | str | slice) -> Any:
        """A part, by its place or its name. A slice gives a chain that shares the parts."""
        if isinstance(key, slice):
            return Sequential(dict(list(self._parts.items())[key]))
        if isinstance(key, str) and key not in self._parts:
            raise unknown("part of a `Sequential`", key, self._parts)
        return self._parts[key] if isinstance(key, str) else list(self)[key]

    def _has_own_names(self) -> bool:
        is_plain = type(self).build is Sequential.build
        return not is_plain or self._added_to is not None or any(map(_has_names_to_add, self))


def _checked(name: object, part: Any) -> Any:
    is_torchs = hasattr(part, "named_parameters")
    if isinstance(part, type) or is_torchs or not (callable(part) or _can_be_added(part)):
        raise InputError(
            f"part {name} of a `Sequential` is {part!r}. Give instances of `gx.nn.Layer`, "
            "compositions or functions, each as an argument of its own."
        )
    return part


def _has_names_to_add(part: object) -> bool:
    return _can_be_added(part) and (not isinstance(part, Layer) or part._has_own_names())


def _can_be_added(part: object) -> bool:
    return part._added_to is None if isinstance(part, Layer) else hasattr(part, "_attach")
