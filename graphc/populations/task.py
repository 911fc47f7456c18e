"""What one call of a population's `learn` minimises, and on which data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphc.data.dataset import Dataset
from graphc.data.reading import Pair
from graphc.driver.cache import ModelCache
from graphc.driver.objective import Loss, Objective
from graphc.driver.objective.penalties import Minimize
from graphc.driver.objective.ratios import Figures, figures
from graphc.driver.query import Query
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.options import LearnOptions
from graphc.learning.streams import is_stream, require_stream
from graphc.learning.task import Task, require_pair
from graphc.learning.validation import Validation
from graphc.marks import Each, blaming
from graphc.populations import running
from graphc.populations.data import MemberData
from graphc.populations.members import Members
from graphc.populations.reading import MemberPair, read_members

_ENDED = ...
"""Stands for the minibatch of a member whose iterable has ended. A copy of it is itself."""


class MemberTask(Task):
    """A `Task` whose data may be marked with `gx.each`."""

    data: MemberData

    def __init__(
        self,
        cache: ModelCache,
        members: Members,
        outputs: Callable[[], Sequence[str]],
        given: tuple[Any, Any],
        objective: tuple[Loss, Minimize],
        options: LearnOptions,
    ) -> None:
        self.members, (inputs, targets) = members, given
        if isinstance(inputs, Each):
            inputs.require_size(len(members), "the inputs")
            if is_stream(cache.model, inputs.values[0], targets, objective[1]):
                inputs = _side_by_side(inputs.values, options)
        super().__init__(cache, outputs, inputs, targets, *objective, options)
        most = int(self.data.counts.max())
        self.size = min(self.size, max(2, most) if self.stream else most)

    def read(self, pair: Any, what: str, hint: str = "") -> Pair:
        if not isinstance(pair, Each):
            return super().read(pair, what, hint)
        pair.require_size(len(self.members), "the pairs of inputs and targets")
        absent = {member for member, own in enumerate(pair.values) if own is _ENDED}
        for member, own in enumerate(pair.values):
            if member not in absent:
                with blaming(member):
                    require_pair(own, what, hint)
        inputs, targets = zip(*((x, x) if x is _ENDED else x for x in pair.values), strict=True)
        has_targets = any(x is not None and x is not _ENDED for x in targets)
        return self._read(Each(inputs), Each(targets) if has_targets else None, absent)

    def _read(self, inputs: Any, targets: Any, absent: set[int] | None = None) -> Pair:
        model, size = self.cache.model, len(self.members)
        outputs, columns = self._bare_targets, self.new_columns
        return read_members(model, size, inputs, targets, outputs, columns, absent or ())

    def check(self, query: Query, pair: Pair, where: str) -> Dataset:
        assert isinstance(pair, MemberPair)
        return pair.checked(query.schema, empty=f"there are no examples {where}.")

    def check_statistics(self, query: Query, data: Dataset, size: int) -> None:
        assert isinstance(data, MemberData)
        running.check_statistics(query, self.cache.model, self.members, data, size)


def _side_by_side(streams: Sequence[Any], options: LearnOptions) -> Any:
    """One iterable whose items are a `gx.each` of the members' minibatches."""
    for member, stream in enumerate(streams):
        with blaming(member):
            require_stream(stream, options)
    joined = _SideBySide(streams)
    return list(joined) if all(isinstance(x, list | tuple) for x in streams) else joined


class _SideBySide:
    def __init__(self, streams: Sequence[Any]) -> None:
        self._streams = streams

    def __iter__(self) -> Iterator[Each]:
        for number, items in enumerate(itertools.zip_longest(*self._streams, fillvalue=_ENDED)):
            for member in (i for i, x in enumerate(items) if x is _ENDED and not number):
                raise InputError(f"in member {member}: the iterable of minibatches is empty.")
            yield Each(items)


def numbers_of(objective: Objective, taken: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """The variables and the scalars that a loss reads, for members who have `taken` those steps."""
    variables = {name: x.array[np.newaxis] for name, x in objective.variables.items()}
    scalars = objective.scalars(taken[:, None])
    return variables, {name: np.reshape(x, -1) for name, x in scalars.items()}


class MemberValidation(Validation):
    _task: MemberTask
    _data: MemberData

    def by_member(self, chosen: Array, taken: Array) -> Figures:
        """Those of each `chosen` member. `taken` has the steps of all members."""
        task = self._task
        if task.may_change:
            self._read()
        numbers, backend = numbers_of(self._objective, taken), task.options.backend
        losses, sums = running.mean_losses(
            self._query, task.members, chosen, self._data, backend, task.options.team, numbers
        )
        for place in np.flatnonzero(~self._has_targets(sums))[:1]:
            with blaming(int(chosen[place])):
                raise self._no_targets()
        return figures(self._query.ratios, sums, losses)

    @property
    def data(self) -> MemberData:
        return self._data
