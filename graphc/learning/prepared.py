"""The short way through `run_one` and a small `run`: which calls keep a bound step for later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from graphc.ir.arrays import fixed_size
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.bound_steps import BorrowingStep, BoundStep, MinibatchStep
from graphc.learning.call_forms import Sightings
from graphc.learning.compiled import NOISE, Compiled
from graphc.learning.data import Dataset, Examples, Field
from graphc.learning.options import ExecutionMode
from graphc.learning.query import Query
from graphc.ragged import Ragged

Options: TypeAlias = tuple[Any, ...]

_ROOM_BYTES = 1 << 19
"""For the rows of one axis. To copy more would cost as much as the general way."""
_CAPACITY = 16
_MOST_BYTES = 1 << 23
"""Of variables, since each step has its own copy. Only a `BorrowingStep` gains enough for more."""


class PreparedCalls:
    """Those of one method, by its options and inputs' names. A thread takes one out to use it."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[BoundStep]] = {}
        self._latest: dict[Options, list[BoundStep]] = {}
        """Those that served last. To look up the names each time would show on a quick step."""
        self._sightings = Sightings(_CAPACITY)
        self._revision = -1

    def run(self, options: Options, given: Any) -> dict[str, Array] | None:
        """The results, or None if anything is unusual: the general way converts or explains it."""
        try:
            idle = self._latest[options]
            step = idle.pop()
        except (KeyError, TypeError):
            return None
        except IndexError:
            results = None
        else:
            results = step.run(given)
            idle.append(step)
        if results is None and (others := self._idle.get(_key(options, given), idle)) is not idle:
            self._latest[options] = others
            return self.run(options, given)
        return results

    def note(
        self, options: Options, given: Any, revision: int, prepare: Callable[[], BoundStep | None]
    ) -> None:
        """After a call that went the general way, on this revision of the model."""
        if revision != self._revision:
            self._idle, self._latest, self._revision = {}, {}, revision
        key = _key(options, given)
        if not self._idle.get(key) and self._sightings.is_repeat(key) and (step := prepare()):
            if len(self._idle) >= _CAPACITY:
                self._idle, self._latest = {}, {}
            self._latest[options] = idle = self._idle.setdefault(key, [])
            idle.append(step)


def _key(options: Options, given: Any) -> Hashable:
    return options, frozenset(given) if type(given) is dict else None


def prepare_one(query: Query, compiled: Compiled, data: Dataset) -> BoundStep | None:
    """For `run_one`."""
    ragged_axes = {field.axis for field in data.fields} - {EXAMPLES}
    if data.offsets.keys() != ragged_axes:  # some lengths are derived from others
        return None
    if not (ragged_axes or query.states or NOISE in compiled.columns):
        return BorrowingStep(query, compiled, _blank(query, data, 1))
    if not _gains(query, compiled):
        return None
    return BoundStep(query, compiled, _blank(query, data, 1))


def prepare_few(query: Query, compiled: Compiled, data: Dataset, size: int) -> BoundStep | None:
    """For `run` in minibatches of `size`."""
    if data.offsets or query.statistics or NOISE in compiled.columns or not _gains(query, compiled):
        return None
    most = min(size, _rows_with_room([*data.fields, *query.results])[EXAMPLES])
    is_small = 0 < data.count <= most
    return MinibatchStep(query, compiled, _blank(query, data, most)) if is_small else None


def _gains(query: Query, compiled: Compiled) -> bool:
    """The other modes would gain little, and a device would be sent all of the room."""
    size = sum(query.model.variables[name].array.nbytes for name in compiled.variables)
    return compiled.backend.mode is ExecutionMode.LLVM and size <= _MOST_BYTES


def _rows_with_room(fields: Iterable[Field]) -> dict[str, int]:
    row_bytes: Counter[str] = Counter()
    for field in fields:
        row_bytes[field.axis] += fixed_size(field.shape) * field.dtype.itemsize
    return {axis: _ROOM_BYTES // max(size, 1) for axis, size in row_bytes.items()}


def _blank(query: Query, like: Dataset, count: int) -> Dataset:
    """Zeros. Where there are ragged axes, the one example is as long as there is room for."""
    rows = _rows_with_room([*like.fields, *query.results]) | {EXAMPLES: count}

    def zeros(field: Field) -> Examples:
        values = np.zeros((rows[field.axis], *field.shape), field.dtype)
        return values if field.axis == EXAMPLES else Ragged(values, [0, len(values)])

    return Dataset(((field, zeros(field)) for field in like.fields), count)
