"""One step of running, bound once to arrays of its own and then taken on a caller's data."""

from __future__ import annotations

from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Borrow, Borrower
from graphc.learning.claims import in_turn
from graphc.learning.compiled import NOISE, Compiled
from graphc.learning.data import Dataset, Field
from graphc.learning.labels import Labels, is_unlabelled
from graphc.learning.query import Query
from graphc.learning.schedule import Schedule, lone_noise_key
from graphc.model import Variable

_EXACT_KINDS = {"f": "fiub", "i": "ib", "b": "b"}


class BoundStep:
    """Copies one example into a bound block, and its results out. One thread uses it at a time."""

    def __init__(self, query: Query, compiled: Compiled, blank: Dataset) -> None:
        model, fields = query.model, blank.fields
        self._model, self._revision, self._latest = model, model.revision, -1
        self._bare_name = fields[0].name if len(fields) == len(query.inputs) == 1 else None
        self._states = [model.variables[name] for name in compiled.updated]

        # One step on whole arrays of the right dtypes, so the block holds views and no copies.
        block = compiled.block(Schedule(blank, blank.count, 0, 0).steps(0, 1), {})
        outputs = compiled.allocate(block, {})
        self._inputs = {x.name: (x, *self._room(x, blank.columns)) for x in fields}
        self._outputs = [(x.name, *self._room(x, outputs)) for x in query.results]
        self._bounds = block.bounds
        self._lengths = {axis: blank.lengths(axis) for axis in blank.offsets}
        self._noise_key = block.data[NOISE].source.view(np.uint64) if NOISE in block.data else None
        self._runner = compiled.acquire()
        self._runner.load(model.variables)
        self._call = self._runner.session.bind(block, outputs)

    def _room(self, field: Field, arrays: Mapping[str, Array]) -> tuple[Array, str | None]:
        """Where the caller's array for a field lies, and the axis along which its length varies."""
        array = arrays[field.column]
        return (array[0, ...], None) if field.axis == EXAMPLES else (array, field.axis)

    def run(self, given: Any) -> dict[str, Array] | None:
        if self._revision != self._model.revision:
            return None
        lengths = self._copy_in(given if type(given) is dict else {self._bare_name: given})
        if lengths is None:
            return None
        for axis, length in lengths.items():
            if axis in self._bounds:
                self._bounds[axis][1] = length
            if axis in self._lengths:
                self._lengths[axis][0] = length
        if self._states:
            with in_turn(self._states):
                is_done = self._take_step()
        else:
            is_done = self._take_step()
        if not is_done:
            return None
        return {
            name: (room if axis is None else room[: lengths[axis]]).copy()
            for name, room, axis in self._outputs
        }

    def _copy_in(self, given: dict[Any, Any]) -> dict[str, int] | None:
        """The length along each axis that varies, if all fits."""
        if len(given) != len(self._inputs):
            return None
        lengths: dict[str, int] = {}
        labels = None
        for name, (field, room, axis) in self._inputs.items():
            try:
                if type(x := given[name]) is not np.ndarray:
                    if not is_unlabelled(x, room.ndim):
                        labels = labels or Labels(self._model)
                        x = labels.removed(name, x, has_examples=axis == EXAMPLES)
                    x = as_array(x, name)
            except (KeyError, InputError):
                return None
            if axis is not None and x.ndim:
                room = room[: lengths.setdefault(axis, len(x))]
                if len(room) < lengths[axis]:
                    return None
            if x.shape != room.shape or x.dtype.kind not in _EXACT_KINDS[field.dtype.kind]:
                return None
            room[...] = x
        return lengths

    def _take_step(self) -> bool:
        model, is_done = self._model, False
        counter = model.count_run()
        try:
            if self._noise_key is not None:
                self._noise_key[0] = lone_noise_key(model.seed, counter)
            if self._latest != Variable.latest:
                self._load()
            self._call()
            is_done = self._runner.session.completed == 1
            if is_done and self._states:
                self._runner.store(model.variables)
        finally:
            if not is_done:
                model.uncount_run(counter)
        return is_done

    def _load(self) -> None:
        latest = Variable.latest
        self._runner.load(self._model.variables)
        self._latest = latest

    def _borrower(self, part: slice | EllipsisType) -> Borrow:
        """For arrays that are like this part of each input's room."""
        session = self._runner.session
        if self._states or not isinstance(session, Borrower):
            return _declined
        inputs = {name: (x.column, room[part]) for name, (x, room, _) in self._inputs.items()}
        return session.borrower(inputs) or _declined


class BorrowingStep(BoundStep):
    """With no ragged axis, noise or state, one example may be read where it lies."""

    def __init__(self, query: Query, compiled: Compiled, blank: Dataset) -> None:
        super().__init__(query, compiled, blank)
        self._borrow = self._borrower(...)

    def run(self, given: Any) -> dict[str, Array] | None:
        model = self._model
        if type(given) is not dict:
            given = {self._bare_name: given}
        if self._revision != model.revision:
            return None
        if self._latest != Variable.latest:
            self._load()
        if self._borrow(given):  # true if it declines
            return super().run(given)
        model.position.runs += 1
        results = {}
        for name, room, _ in self._outputs:
            results[name] = room.copy()
        return results


class MinibatchStep(BoundStep):
    """The examples of a `run` that fit one step. Their number varies as a ragged length would."""

    def __init__(self, query: Query, compiled: Compiled, blank: Dataset) -> None:
        super().__init__(query, compiled, blank)
        self._first_name, self._most = blank.fields[0].name, blank.count
        self._borrowers: dict[int, Borrow] = {}
        """By the number of examples."""

    def _room(self, field: Field, arrays: Mapping[str, Array]) -> tuple[Array, str | None]:
        return arrays[field.column], EXAMPLES

    def run(self, given: Any) -> dict[str, Array] | None:
        if type(given) is not dict:
            given = {self._bare_name: given}
        first = given.get(self._first_name)
        count = len(first) if type(first) is np.ndarray and first.ndim else 0
        if not 0 < count <= self._most or self._revision != self._model.revision:
            return None
        if self._latest != Variable.latest:
            self._load()
        self._bounds[EXAMPLES][1] = count
        if count not in self._borrowers:
            self._borrowers[count] = self._borrower(slice(count))
        if self._borrowers[count](given):  # true if it declines
            return super().run(given)
        self._model.position.runs += 1
        return {name: room[:count].copy() for name, room, _ in self._outputs}


def _declined(given: dict[str, Any]) -> bool:
    return True
