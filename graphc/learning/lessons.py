"""What one call of `learn` learns from: checked data, and the queries that read it."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphc.coercion import is_iterable, is_tensor
from graphc.errors import InputError
from graphc.learning.cache import Cache
from graphc.learning.data import Dataset, Examples
from graphc.learning.evaluation import run_size
from graphc.learning.guards import Guarded
from graphc.learning.objective import Loss, Objective, trace_objective
from graphc.learning.options import LearnOptions
from graphc.learning.query import (
    Query,
    query_for,
    read_pair,
    required_inputs,
)
from graphc.learning.tuning import tuned_size
from graphc.model import Model
from graphc.ragged import Ragged
from graphc.tables import Columns

Pair: TypeAlias = tuple[dict[str, Examples], dict[str, Examples]]
"""Inputs and targets, by name."""

_LOOK_AHEAD = 64


class Lesson:
    """Either `data`, or, where `targets` is None, the minibatches that `inputs` yields.

    Callbacks may change the graph and the caller's data, so with any of them both are read again.
    """

    def __init__(
        self,
        cache: Cache,
        outputs: Callable[[], Sequence[str]],
        inputs: Any,
        targets: Any,
        loss: Loss,
        validation: Any,
        options: LearnOptions,
    ) -> None:
        self._cache, self._model, self._options = cache, cache.model, options
        self._inputs, self._targets, self._loss = inputs, targets, loss
        self._outputs, self._bare_targets = outputs, outputs()
        self._may_change = bool(options.callbacks) or (
            targets is None and not isinstance(inputs, list | tuple)
        )
        """Whether the user's code runs between steps, and so may change what the loss reads."""
        watched = loss if self._may_change else None
        self._training_loss: Guarded[Objective] = Guarded(watched)
        self._validation_loss: Guarded[Objective] = Guarded(watched)
        self._begun: Iterator[Any] | None = None
        self._checked: list[tuple[int, Dataset]] | None = None
        self._in_place: list[Any] = []
        self.new_columns: dict[str, Columns] = {}
        """The column names that the model is to keep once it has taken a step."""
        if targets is None:
            _check_stream(inputs, options)
            stream = iter(inputs)
            first = list(itertools.islice(stream, 1))
            if not first:
                raise InputError("the iterable of minibatches is empty.")
            self._begun = itertools.chain(first, stream)
            hint = "Without `targets`, `learn` takes an iterable of such pairs."
            self._pair = self._read(first[0], "each minibatch", hint)
        else:
            self._pair = self._read((inputs, targets), "the data")

        data = self._trace()
        self.data = None if targets is None else data
        if self.data is None:  # later minibatches may be of any size
            size, minibatches = max(2, data.count), operator.length_hint(inputs)
            self._check_statistics_ahead()
        else:
            size, minibatches = options.minibatch_size, -(-data.count // options.minibatch_size)
            for statistics in self.query.statistics:
                statistics.check(data, size)
        steps = options.epochs * minibatches * options.repeats
        self.size = tuned_size(cache, self.query, options.backend, size, steps)
        """What the program is compiled for."""
        if self.data is None and isinstance(inputs, list | tuple):
            checked = list(self.minibatches())
            self._checked = None if options.callbacks else checked

        self._held_out = validation
        self.validates = validation is not None
        self._validation = self._read_validation() if self.validates else None

    def _trace(self) -> Dataset:
        """Make the query from the graph as it stands, and check the latest pair against it."""
        cache, options, (given, wanted) = self._cache, self._options, self._pair
        retained: Sequence[str] = ()
        synced: Sequence[str] = ()
        if options.retain["outputs"]:
            retained = available(cache, (*wanted, *self._outputs()), given)
        if options.sync.get("values"):
            synced = available(cache, tuple(cache.model.nodes), given)
        self.objective = self._objective()
        self.query = query_for(
            cache,
            dict.fromkeys([*retained, *synced]),
            self.objective,
            training=True,
            update_state=options.update_state,
            repeated=options.repeats > 1,
        )
        self.outputs = [field for field in self.query.results if field.name in retained]
        self.values = [field for field in self.query.results if field.name in synced]
        self._revision = self._model.revision
        return _filled(self.query.dataset(given, wanted), "to learn from")

    @property
    def is_read_in_place(self) -> bool:
        """Whether steps see the caller's changes to the data with no `refresh`."""
        parts, known = _parts(self._inputs, self._targets), self._in_place
        return len(parts) == len(known) and all(map(operator.is_, parts, known))

    def _parts_in_place(self, data: Dataset) -> list[Any]:
        """What the caller gave, if steps read those very arrays and no value needs a check."""
        if self.query.screens or self._options.backend.mode._uses_torch:  # a device has a copy
            return []
        parts = _parts(self._inputs, self._targets)
        arrays = [x.values if type(x) is Ragged else x for x in parts if type(x) is not str]
        if all(type(x) is np.ndarray for x in arrays) and all(
            field.dtype.kind == "f" and np.may_share_memory(data.columns[field.column], x)
            for field, x in zip(data.fields, arrays, strict=True)
        ):
            return parts
        return []

    def _objective(self) -> Objective:
        return self._training_loss.get(
            self._model.revision, lambda: trace_objective(self._cache, self._loss, self._pair[1])
        )

    def catch_up(self) -> bool:
        """Take the numbers that the loss now reads. False if more has changed, so `refresh`."""
        if not self._may_change:
            return True
        before, self.objective = self.objective, self._objective()
        is_same_graph = self._revision == self._model.revision or not self._options.callbacks
        return is_same_graph and (self.objective is before or self.objective == before)

    def refresh(self) -> Dataset:
        """Read the graph and the data again. Of a stream, that is its latest minibatch."""
        if self.data is None:
            return self._trace()
        before = self.data.count, list(self._pair[1])
        self._pair = self._read((self._inputs, self._targets), "the data")
        self.data = self._trace()
        self._in_place = self._parts_in_place(self.data)
        if (self.data.count, list(self._pair[1])) != before:
            raise InputError(
                f"the data changed during `learn`, from {before[0]} examples of the targets "
                f"{before[1]} to {self.data.count} of {list(self._pair[1])}. Only its values may "
                "change. For other data, call `learn` again."
            )
        return self.data

    def validation(self) -> tuple[Query, Dataset, Objective]:
        if self._validation is None or self._may_change:
            self._validation = self._read_validation()
        return self._validation

    def _read_validation(self) -> tuple[Query, Dataset, Objective]:
        cache, loss = self._cache, self._loss
        try:
            given, wanted = self._read(self._held_out, "it")
            if isinstance(loss, Mapping):
                loss = {name: fn for name, fn in loss.items() if name in wanted}
            objective = self._validation_loss.get(
                (self._model.revision, *wanted), lambda: trace_objective(cache, loss, wanted)
            )
            query = query_for(cache, (), objective, update_state=self._options.update_state)
            data = _filled(query.dataset(given, wanted), "in it")
            for statistics in query.statistics:
                statistics.check(data, run_size(query, None))
            return query, data, objective
        except InputError as error:
            raise InputError(f"in `validation`: {error}") from None

    def minibatches(self) -> Iterator[tuple[int, Dataset]]:
        """One epoch of the stream: each minibatch, after the number of examples before it."""
        if self._checked is not None:
            yield from self._checked
            return
        stream, self._begun = self._begun or self._inputs, None
        first, names = 0, {field.name for field in self.query.targets}
        for number, minibatch in enumerate(stream):
            try:
                given, wanted = self._pair = self._read(minibatch, "it")
                if wanted.keys() != names:
                    raise InputError(f"its targets are {sorted(wanted)}, not {sorted(names)}.")
                data = _filled(self.query.dataset(given, wanted), "in it")
            except InputError as error:
                raise InputError(f"in minibatch {number}: {error}") from None
            yield first, data
            first += data.count
        if not first:
            raise InputError("the iterable gave no minibatches when it was read again.")

    def _check_statistics_ahead(self) -> None:
        """Read the stream until each batch norm has met two rows, as most do at once."""
        waiting, stream, read = self.query.statistics, self._begun, []
        if not waiting:
            return
        assert stream is not None
        most = None if isinstance(self._inputs, list | tuple) else _LOOK_AHEAD
        for _, data in itertools.islice(self.minibatches(), most):
            waiting = [x for x in waiting if not x.has_rows(data, data.count)]
            read.append(copy.deepcopy(self._pair))  # a generator may reuse its arrays
            if not waiting:
                break
        for statistics in waiting:
            if len(read) > 1:
                raise statistics.error("minibatches of 2 or more examples")
            statistics.check(data, max(2, data.count))
        self._begun = itertools.chain(read, stream)

    def is_last(self, number: int) -> bool:
        """Whether the stream is known to end with this minibatch, without reading on."""
        stream = self._inputs
        return not isinstance(stream, Iterator) and operator.length_hint(stream) == number + 1

    def _read(self, pair: Any, what: str, hint: str = "") -> Pair:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            problem = f"{what} must be a pair (inputs, targets), not {type(pair).__name__}."
            raise InputError(f"{problem} {hint}".strip())
        return read_pair(self._model, pair[0], pair[1], self._bare_targets, self.new_columns)


def _check_stream(stream: Any, options: LearnOptions) -> None:
    is_data = isinstance(stream, Mapping | Ragged) or hasattr(stream, "__array__")
    if is_data or is_tensor(stream) or not is_iterable(stream):
        raise InputError("`learn` needs `targets`, or an iterable of (inputs, targets) pairs.")
    if options.shuffle or options.minibatch_size != 1:
        raise InputError(
            "an iterable brings its own minibatches in its own order: leave out `minibatch_size` "
            "and `shuffle`."
        )
    if options.epochs > 1 and isinstance(stream, Iterator):
        raise InputError(
            f"an iterator or a generator can be read only once, not for {options.epochs} epochs. "
            "Pass a list, a DataLoader or another object that can be iterated again."
        )


def _parts(*given: Any) -> list[Any]:
    """The arguments, with a dict's names and values in its place."""
    return [part for x in given for part in ((*x, *x.values()) if type(x) is dict else (x,))]


def _filled(data: Dataset, where: str) -> Dataset:
    if not data.count:
        raise InputError(f"there are no examples {where}.")
    return data


def available(cache: Cache, names: tuple[str, ...], given: Collection[str]) -> list[str]:
    """Those of `names` that can be computed from the given inputs."""

    def is_available(model: Model, name: str) -> bool:
        required = required_inputs(model, [model.nodes[name]])
        return all(any(x in given for x in choices) for choices in required)

    def find() -> list[str]:
        return [name for name in dict.fromkeys(names) if is_available(cache.model, name)]

    return cache.get(("available", names, *given), find)
