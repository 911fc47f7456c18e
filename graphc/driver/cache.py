"""What is remembered between calls, so that nothing is traced, planned or compiled twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from graphc.model import Model

T = TypeVar("T")


class Cache:
    """Drops the least recently used entries.

    It takes no lock: two threads that miss at once both do the work, and one result is kept.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        entries = self._entries
        value: T | None = entries.pop(key, None)
        if value is None:
            value = make()
            for stale in list(entries)[: -self._capacity]:
                entries.pop(stale, None)
        entries[key] = value
        return value

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries = {}


class ModelCache(Cache):
    """One composition's objectives, queries and idle sessions, until its graph changes."""

    def __init__(self, model: Model) -> None:
        super().__init__(96)
        self.model, self._revision = model, model.revision

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._revision != self.model.revision:
            self._revision, self._entries = self.model.revision, {}
        return Cache.get(self, key, make)
