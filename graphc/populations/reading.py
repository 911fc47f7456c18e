"""Reads and checks a population's data, of which any part may be marked with `gx.each`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from graphc.data.dataset import Dataset, Examples
from graphc.data.reading import Pair, read_example, read_pair
from graphc.data.schema import Schema
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.marks import Each, blaming, map_each, marks_in
from graphc.model import Model
from graphc.populations.data import MemberData, with_common_lengths
from graphc.ragged import Ragged, offsets_of
from graphc.tables import Columns, is_table

_KINDS = "buif"
"""NumPy's kinds of numbers, from the narrowest."""


class MemberPair(tuple[dict[str, Any], dict[str, Any]]):
    """Inputs and targets by name that show what the members' data is like, for tracing a loss.

    Where it is easy, all members' examples are read and checked at once. Whatever that declines is
    read member by member, which alone reports errors.
    """

    _reader: _Reader
    _counts: Array | None
    """By member, if this pair has the examples of them all."""

    def checked(self, schema: Schema, *, empty: str = "") -> MemberData:
        """The data, or an `InputError`. `empty` is the message if a member must have examples."""
        if not self._reader.is_marked:
            data = _not_empty(schema.check(*self, self._reader.count), empty)
            return MemberData(data, data, np.array([data.count]))
        if self._counts is not None and self._counts.all():
            with contextlib.suppress(InputError):
                return with_common_lengths(schema.check(*self), {}, self._counts)
        return self._reader.by_member(schema, empty)


def _not_empty(data: Dataset, message: str) -> Dataset:
    if message and not data.count:
        raise InputError(message)
    return data


class _Examples(dict[str, Any]):
    """Inputs of one example a member, which count as one even if there are none."""


def one_example(model: Model, size: int, example: Any) -> Any:
    """What `run_one` is given, as what `run` takes."""
    reader = _Reader(model, size, (example, None), (), None, ())
    if not reader.is_marked:
        return _Examples({x: y[np.newaxis] for x, y in read_example(model, example).items()})
    found = []
    for member in range(size):
        with blaming(member):
            found.append(read_example(model, _of_member([example], member)[0]))
    if not _is_named(example):
        return Each([{name: x[np.newaxis] for name, x in own.items()} for own in found])
    return {
        name: Each([own[name][np.newaxis] for own in found])
        if isinstance(example[name], Each)
        else found[0][name][np.newaxis]
        for name in example
    }


def read_members(
    model: Model,
    size: int,
    inputs: Any,
    targets: Any = None,
    outputs: Collection[str] = (),
    new_columns: dict[str, Columns] | None = None,
    absent: Collection[int] = (),
) -> MemberPair:
    """As `read_pair`, for `size` members. Those who are `absent` have no examples."""
    reader = _Reader(model, size, (inputs, targets), outputs, new_columns, absent)
    sample, counts = reader.pooled() or (reader.sample(), None)
    pair = MemberPair(sample)
    pair._reader, pair._counts = reader, counts
    return pair


class _Reader:
    def __init__(
        self,
        model: Model,
        size: int,
        given: tuple[Any, Any],
        outputs: Collection[str],
        new_columns: dict[str, Columns] | None,
        absent: Collection[int],
    ) -> None:
        self._model, self._size, self._given = model, size, given
        self._outputs, self._new_columns = outputs, new_columns
        self._present = [i for i in range(size) if i not in absent] if absent else range(size)
        self.count = int(isinstance(given[0], _Examples))
        """The number of examples, if there is no column to count."""
        self.is_marked = False
        for kind, data in zip(("input", "target"), given, strict=True):
            named = {f"{kind} {n!r}": x for n, x in data.items()} if _is_named(data) else {}
            for what, part in (named or {f"the {kind}s": data}).items():
                if isinstance(part, Each):
                    part.require_size(size, what)
                    self.is_marked = True

    def _read(self, inputs: Any, targets: Any) -> Pair:
        return read_pair(self._model, inputs, targets, self._outputs, self._new_columns)

    def first(self) -> Pair:
        if not self.is_marked:
            return self._read(*self._given)
        with blaming(member := self._present[0]):
            return self._read(*_of_member(self._given, member))

    def sample(self) -> Pair:
        """The first member's data, but with a later member's target where that has a wider type.

        A user's loss is traced for these types, so they must hold every member's values.
        """
        inputs, targets = self.first()
        if marks_in(self._given[1]) and any(x.dtype.kind != "f" for x in targets.values()):
            given, _ = self._read_shared()
            for member in self._present[1:]:
                with blaming(member):
                    _, own = self._read(*_of_member(given, member))
                targets = {name: _wider(x, own.get(name, x)) for name, x in targets.items()}
        return inputs, targets

    def pooled(self) -> tuple[Pair, Array] | None:
        """All members' examples, and their counts, if all columns are marked and easy to join."""
        if not self.is_marked or len(self._present) < self._size:
            return None
        counts: list[list[int]] = []
        try:
            pair = self._read(*(_pooled(data, counts) for data in self._given))
        except InputError:
            return None
        agree = counts and all(x == counts[0] for x in counts)
        return (pair, np.array(counts[0])) if agree else None

    def by_member(self, schema: Schema, empty: str) -> MemberData:
        given, shared = self._read_shared()
        counts, parts = np.zeros(self._size, np.int64), list[Dataset]()
        for member in self._present:
            with blaming(member):
                data = _not_empty(schema.check(*self._read(*_of_member(given, member))), empty)
                if parts and {*data.fields} != {*parts[0].fields}:
                    mine, first = ([x.name for x in one.fields] for one in (data, parts[0]))
                    raise InputError(f"its data has {mine}, but the first member's has {first}.")
            for column in shared if parts else ():
                del data.columns[column]
            counts[member] = data.count
            parts.append(data)
        pooled = Dataset(int(counts.sum()))
        pooled.fields = parts[0].fields
        for axis in parts[0].offsets:
            pooled.add_axis(axis, offsets_of(np.concatenate([x.lengths(axis) for x in parts])))
        for field in pooled.fields:
            if field.column not in shared:
                own = [part.columns[field.column] for part in parts]
                pooled.columns[field.column] = np.concatenate(
                    own, dtype=field.dtype, casting="unsafe"
                )
        return with_common_lengths(pooled, {x: parts[0].columns[x] for x in shared}, counts)

    def _read_shared(self) -> tuple[tuple[Any, ...], list[str]]:
        """The data with its shared parts read once, and the names of their columns.

        Tables stay as they are, so that their rows are lined up with each member's.
        """
        given, columns = [], []
        for kind, data, read in zip(("input", "target"), self._given, self.first(), strict=True):
            if not (isinstance(data, Each) or data is None):
                raw = data if _is_named(data) else dict.fromkeys(read, data)
                shared = [name for name in read if not isinstance(raw[name], Each)]
                columns += [f"{kind}:{name}" for name in shared]
                if not is_table(data):
                    data = {**raw, **{x: read[x] for x in shared if not is_table(raw[x])}}
            given.append(data)
        return tuple(given), columns


def _wider(first: Examples, other: Examples) -> Examples:
    """`other` only if it has the form of `first`, and a kind of number that `first` cannot hold."""
    ranks = {(x.values.ndim + 1 if isinstance(x, Ragged) else x.ndim) for x in (first, other)}
    is_wider = _KINDS.index(other.dtype.kind) > _KINDS.index(first.dtype.kind)
    return other if is_wider and len(ranks) == 1 and len(other) else first


def _is_named(data: Any) -> bool:
    return isinstance(data, Mapping)


def _of_member(given: Sequence[Any], member: int) -> list[Any]:
    return [
        map_each(x, lambda each: each.values[member]) if type(x) is not tuple else x for x in given
    ]


def _pooled(data: Any, counts: list[list[int]]) -> Any:
    """Marked data as one member's would be. Each column's counts by member are added to a list."""
    if data is None:
        return None
    if _is_named(data):
        return {name: _pooled(x, counts) for name, x in data.items()}
    if not isinstance(data, Each):
        raise InputError("some of the data is shared.")
    parts = data.values
    if type(parts) is np.ndarray and parts.ndim > 1:
        counts.append([parts.shape[1]] * len(parts))
        return parts.reshape(len(parts) * parts.shape[1], *parts.shape[2:])
    kinds, first = set(map(type, parts)), parts[0]
    if kinds == {dict} and all(x.keys() == first.keys() for x in parts):
        return {name: _pooled(Each([x[name] for x in parts]), counts) for name in first}
    if kinds == {list}:
        counts.append(list(map(len, parts)))
        return list(chain.from_iterable(parts))
    if kinds == {np.ndarray} and len({(x.ndim > 0, x.shape[1:], x.dtype) for x in parts}) == 1:
        counts.append([len(x) if x.ndim else 0 for x in parts])
        return np.concatenate(parts) if first.ndim else first
    raise InputError("the members' data differs in form.")
