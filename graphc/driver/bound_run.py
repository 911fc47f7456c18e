"""The bound call of `run_one`, and of a `run` whose examples make one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from graphc.data.dataset import Dataset, Field
from graphc.data.keys import lone_noise_key
from graphc.data.reading import read_example, read_inputs
from graphc.data.sampler import NOISE
from graphc.driver.backends import ExecutionMode
from graphc.driver.bound import ROOM_BYTES, BoundBlock
from graphc.driver.cache import ModelCache
from graphc.driver.claims import in_turn
from graphc.driver.compiled import Compiled
from graphc.driver.query import Query
from graphc.driver.runner import Runner
from graphc.errors import InputError
from graphc.ir.arrays import fixed_size
from graphc.ir.leaves import EXAMPLES, lengths_column
from graphc.ir.node import Array
from graphc.ir.program import Borrow, Borrower
from graphc.model import Model, Variable

_MOST_VARIABLE_BYTES = 1 << 23
"""Above this, only the plainest `run_one` gains enough to repay its own copy of the weights."""
_EXACT_KINDS = {"f": "fiub", "i": "ib", "b": "b"}
"""For each kind of dtype, those that need no check to be converted to it."""


def bind_run(
    cache: ModelCache, query: Query, compiled: Compiled, data: Dataset, size: int | None
) -> BoundRun | None:
    """For data like this in minibatches of `size`, or with none, for `run_one`."""
    is_noisy = NOISE in compiled.columns
    if query.statistics:  # whether a batch norm has enough rows must be asked each time
        return None
    if size is not None or data.offsets or query.states or is_noisy:
        # The other modes would gain little, and a device would be sent all of the room.
        weights = sum(cache.model.variables[name].array.nbytes for name in compiled.variables)
        if compiled.backend.mode is not ExecutionMode.LLVM or weights > _MOST_VARIABLE_BYTES:
            return None
    row_bytes: Counter[str] = Counter()
    for field in (*data.fields, *query.results):
        row_bytes[field.axis] += fixed_size(field.shape) * field.dtype.itemsize
    room = {axis: ROOM_BYTES // max(each, 1) for axis, each in row_bytes.items()}
    room[EXAMPLES] = 1 if size is None else min(size, room.get(EXAMPLES, size))
    if size is not None and (data.offsets or is_noisy or not 0 < data.count <= room[EXAMPLES]):
        return None
    if data.offsets.keys() - {field.axis for field in data.fields}:  # lengths that are derived
        return None
    return BoundRun(cache.model, query, Runner.acquire(cache, compiled), data, room, size is None)


class BoundRun:
    """Takes arrays that have the shapes of `like`'s, but for their lengths along each axis.

    If it `is_one`, they have no axis of examples. Otherwise that is the only axis that varies.
    """

    form: Hashable

    def __init__(
        self,
        model: Model,
        query: Query,
        runner: Runner,
        like: Dataset,
        room: Mapping[str, int],
        is_one: bool,
    ) -> None:
        self._model, self._runner, self._is_one = model, runner, is_one
        self._block = block = BoundBlock(runner, 1, room)

        def place(field: Field, arrays: Mapping[str, Array]) -> tuple[Array, str | None]:
            """Where a field's array lies, and the axis along which its length varies."""
            array = arrays.get(field.column)
            if array is None:  # an input that the program does not read
                array = np.zeros((room[field.axis], *field.shape), field.dtype)
            return (
                (array[0, ...], None) if is_one and field.axis == EXAMPLES else (array, field.axis)
            )

        self._inputs = {x.name: (x.column, *place(x, block.columns)) for x in like.fields}
        self._results = [(x.name, *place(x, block.outputs)) for x in query.results]
        self._first_name = next(iter(self._inputs), None)
        self._bare_name = self._first_name if len(model.inputs) == 1 else None
        self._states = [model.variables[name] for name in runner.compiled.updated]
        self._noise = block.columns[NOISE].view(np.uint64) if NOISE in block.columns else None
        self._examples, self._most = block.bounds[EXAMPLES].data, room[EXAMPLES]
        self._loaded, self._position = -1, model.position
        self._may_borrow = not (like.offsets or self._states) and self._noise is None
        self._borrowed: dict[int, tuple[Borrow, list[tuple[str, Array]]]] = {}
        """By the number of examples: a native call on the caller's arrays, and its results."""

    def take(self, given: Any) -> dict[str, Array] | None:
        named: dict[Any, Any] = given if type(given) is dict else {self._bare_name: given}
        count = 1
        if not self._is_one:
            first = named.get(self._first_name)
            count = len(first) if type(first) is np.ndarray and first.ndim else 0
            if not 0 < count <= self._most:
                return None
            self._examples[1] = count
        if count in self._borrowed:
            borrow, views = self._borrowed[count]
            if self._loaded != Variable.latest:
                self._load()
            if not borrow(named):  # which is true if it declines
                self._position.runs += 1
                results = {}
                for name, view in views:
                    results[name] = view.copy()
                return results
        return self._take_copy(given, named, count)

    def _take_copy(self, given: Any, named: dict[Any, Any], count: int) -> dict[str, Array] | None:
        for x in named.values():
            if type(x) is not np.ndarray:
                try:
                    named = (read_example if self._is_one else read_inputs)(self._model, given)
                except InputError:
                    return None
                break
        if (lengths := self._copy_in(named)) is None:
            return None
        if self._states:
            with in_turn(self._states):
                is_done = self._take_step()
        else:
            is_done = self._take_step()
        if not is_done:
            return None
        if self._may_borrow:
            self._prepare_to_borrow(count)
        return {
            name: (array if axis is None else array[: lengths[axis]]).copy()
            for name, array, axis in self._results
        }

    def _copy_in(self, named: Mapping[str, Any]) -> dict[str, int] | None:
        """The length along each axis that varies, if everything fits."""
        if named.keys() != self._inputs.keys():
            return None
        lengths: dict[str, int] = {}
        for name, (_, array, axis) in self._inputs.items():
            if type(x := named[name]) is not np.ndarray:
                return None
            if axis is not None and x.ndim:
                array = array[: lengths.setdefault(axis, len(x))]
                if len(array) < lengths[axis]:
                    return None
            if x.shape != array.shape or x.dtype.kind not in _EXACT_KINDS[array.dtype.kind]:
                return None
            array[...] = x
        for axis, length in lengths.items():
            self._block.bounds[axis][1] = length
            if (column := self._block.columns.get(lengths_column(axis))) is not None:
                column[0] = length
        return lengths

    def _take_step(self) -> bool:
        model, runner, is_done = self._model, self._runner, False
        counter = model.count_run()
        try:
            if self._noise is not None:
                self._noise[0] = lone_noise_key(model.seed, counter)
            if self._loaded != Variable.latest:
                self._load()
            self._block.take()
            is_done = runner.session.completed == 1
            if is_done and self._states:
                runner.store(model.variables)
        finally:
            if not is_done:
                model.uncount_run(counter)
        return is_done

    def _load(self) -> None:
        latest = Variable.latest
        self._runner.load(self._model.variables)
        self._loaded = latest

    def _prepare_to_borrow(self, count: int) -> None:
        session, rows = self._runner.session, ... if self._is_one else slice(count)
        if count not in self._borrowed and isinstance(session, Borrower):
            inputs = {name: (column, x[rows]) for name, (column, x, _) in self._inputs.items()}
            views = [(name, array[rows]) for name, array, _ in self._results]
            self._borrowed[count] = session.borrower(inputs) or _decline, views


def _decline(given: dict[str, Any]) -> bool:
    return True
