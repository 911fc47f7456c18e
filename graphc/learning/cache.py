"""What a composition remembers between calls, so that none traces or compiles twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from graphc.model import Model

T = TypeVar("T")
CAPACITY = 96


class Cache:
    """Drops the least recently used entries, and all of them when the graph changes.

    It takes no lock: two threads that miss at once both do the work, and one result is kept.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._revision = model.revision
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._revision != self.model.revision:
            self._revision, self._entries = self.model.revision, {}
        entries = self._entries
        value: T | None = entries.pop(key, None)
        if value is None:
            value = make()
            for stale in list(entries)[:-CAPACITY]:
                entries.pop(stale, None)
        entries[key] = value
        return value

    def __reduce__(self) -> tuple[type[Cache], tuple[Model]]:
        return Cache, (self.model,)
