"""A chain of layers and plain functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from graphc.errors import InputError
from graphc.nn.layer import Layer


class Sequential(Layer):
    """Calls each part on the result of the one before: layers, compositions or plain functions.

    As in PyTorch, the parts are named by their places from 0, or by the keys of one dict. A layer
    that is already added, here or elsewhere, keeps its name and shares its weights.
    """

    def __init__(self, *parts: Any) -> None:
        is_named = len(parts) == 1 and isinstance(parts[0], Mapping)
        self._parts = {str(k): x for k, x in (parts[0].items() if is_named else enumerate(parts))}
        for name, part in self._parts.items():
            is_torchs = hasattr(part, "named_parameters")
            if isinstance(part, type) or is_torchs or not (callable(part) or _can_be_added(part)):
                raise InputError(
                    f"part {name} of a `Sequential` is {part!r}. Give instances of `gx.nn.Layer`, "
                    "compositions or functions, each as an argument of its own."
                )

    def build(self) -> None:
        for name, part in self._parts.items():
            if _can_be_added(part):
                self._parts[name] = self.add(name, part)

    def forward(self, x: Any) -> Any:
        for part in self:
            x = part(x)
        return x

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts.values())

    def __getitem__(self, key: int | str) -> Any:
        """A part, by its place or its name."""
        return self._parts[key] if isinstance(key, str) else list(self)[key]


def _can_be_added(part: object) -> bool:
    return part._added_to is None if isinstance(part, Layer) else hasattr(part, "_attach")
