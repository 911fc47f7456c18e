"""An iterable of minibatches, which `learn` takes in place of inputs and targets."""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from graphc.coercion import is_iterable, is_tensor
from graphc.data.dataset import Dataset
from graphc.data.statistics import Statistics
from graphc.errors import InputError
from graphc.learning.options import LearnOptions
from graphc.marks import Each
from graphc.model import Model
from graphc.ragged import Ragged

Check: TypeAlias = Callable[[Any], Dataset]
"""Turns an item of the iterable into data."""
_LOOK_AHEAD = 64
"""Minibatches of one row, after which a batch norm is taken never to get two."""


class Stream:
    """Reads the iterable once an epoch."""

    def __init__(self, source: Any, options: LearnOptions) -> None:
        require_stream(source, options)
        self._source = source
        self.is_list = isinstance(source, list | tuple)
        """If so, no code of the user's makes the minibatches, and all can be checked at once."""
        self._may_keep = not options.callbacks
        self._kept: list[Dataset] | None = None
        self._begun: Iterator[Any] | None = None
        """The first epoch, with what has been read of it put back."""

    def peek(self) -> Any:
        """The first item, which is not used up."""
        items = iter(self._source)
        first = list(itertools.islice(items, 1))
        if not first:
            raise InputError("the iterable of minibatches is empty.")
        self._begun = itertools.chain(first, items)
        return first[0]

    def look_ahead(self, check: Check, model: Model, statistics: Sequence[Statistics]) -> None:
        """Check all of a list, and of any stream, that each batch norm gets two rows soon."""
        items, read = self._begun, []
        assert items is not None
        most = 0 if not statistics else None if self.is_list else _LOOK_AHEAD
        for number, item in enumerate(itertools.islice(items, most)):
            data = _checked(check, number, item)
            read.append(item if self.is_list else _copied(item))
            if not (statistics := [x for x in statistics if not x.has_rows(data, data.count)]):
                break
        for unmet in statistics:
            if len(read) > 1:
                raise unmet.error("minibatches of 2 or more examples")
            unmet.check(model, data, max(2, data.count))
        self._begun = itertools.chain(read, items)
        if self.is_list:
            checked = list(self.epoch(check))
            self._kept = checked if self._may_keep else None

    def epoch(self, check: Check) -> Iterator[Dataset]:
        if self._kept is not None:
            yield from self._kept
            return
        items, self._begun, number = self._begun or self._source, None, -1
        for number, item in enumerate(items):
            yield _checked(check, number, item)
        if number < 0:
            raise InputError("the iterable gave no minibatches when it was read again.")

    def is_last(self, number: int) -> bool:
        """Whether the stream is known to end with this minibatch, without reading on."""
        source = self._source
        return not isinstance(source, Iterator) and operator.length_hint(source) == number + 1


def _checked(check: Check, number: int, item: Any) -> Dataset:
    try:
        return check(item)
    except InputError as error:
        raise InputError(f"in minibatch {number}: {error}") from None


def _copied(item: Any) -> Any:
    """A generator may refill the arrays that it has yielded."""
    if is_tensor(item):
        return item.detach().clone()
    if isinstance(item, Mapping):
        return {name: _copied(part) for name, part in item.items()}
    return list(map(_copied, item)) if isinstance(item, list | tuple) else copy.deepcopy(item)


def is_stream(model: Model, inputs: Any, targets: Any, minimize: object) -> bool:
    """Whether `learn` is to take `inputs` as an iterable of pairs, and not as data."""
    if targets is not None or minimize is None:
        return targets is None
    if not isinstance(inputs, Sequence):
        return not _is_data(inputs)
    if not (inputs and isinstance(first := inputs[0], list | tuple) and len(first) == 2):
        return False
    # The first of two rows of an example has fewer axes than the example, and a minibatch has not.
    ranks = [node.rank for node in model.inputs.values()]
    return len(ranks) != 1 or _rank(first[0]) >= ranks[0]


def _rank(data: Any) -> float:
    """How deep its first number lies. Data by name or by member counts as deeper than any array."""
    if isinstance(data, list | tuple | Ragged):
        return 1 + (_rank(data[0]) if len(data) else 0)
    return math.inf if isinstance(data, Mapping | Each) else getattr(data, "ndim", 0)


def _is_data(source: Any) -> bool:
    is_array = hasattr(source, "__array__") or is_tensor(source)
    return is_array or isinstance(source, Mapping | Ragged) or not is_iterable(source)


def require_stream(source: Any, options: LearnOptions) -> None:
    if _is_data(source):
        raise InputError(
            "`learn` needs `targets`, or an iterable of (inputs, targets) pairs, or a node to "
            "`minimize`."
        )
    if options.shuffle or options.minibatch_size != 1:
        raise InputError(
            "an iterable brings its own minibatches in its own order: leave out `minibatch_size` "
            "and `shuffle`."
        )
    if options.epochs > 1 and isinstance(source, Iterator):
        raise InputError(
            f"an iterator or a generator can be read only once, not for {options.epochs} epochs. "
            "Pass a list, a DataLoader or another object that can be iterated again."
        )
