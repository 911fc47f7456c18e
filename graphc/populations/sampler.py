"""Which examples each member's steps take: the arithmetic of `data/sampler.py`, for all at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.data.dataset import Dataset
from graphc.data.keys import example_keys, permutations, step_keys
from graphc.data.sampler import NOISE
from graphc.driver.compiled import Signature
from graphc.ir.ensemble import Blocks
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Column
from graphc.populations.data import MemberData
from graphc.populations.members import collapsed, rows
from graphc.ragged import offsets_of, rows_of, spans

_ZERO = np.zeros(1, np.int64)


class Part(NamedTuple):
    """The same steps of one or more epochs, which some members take in one call of a backend."""

    members: Array
    epochs: range
    steps: range


class _Visits(NamedTuple):
    """Examples in the order in which a part visits them, by member and by epoch."""

    edges: Array
    """`(members, epochs, steps + 1)`: cuts the visits into steps."""
    examples: Array | None
    """None if the visits are the examples themselves, in order."""


def even_cuts(counts: Array, size: int) -> Array:
    """For each count, offsets that cut it into minibatches. A short row repeats its last."""
    most = int(counts.max())
    size = max(1, min(size, most))
    cuts: Array = np.minimum(np.arange(0, most + size, size, dtype=np.int64), counts[:, None])
    return cuts


class MemberSampler:
    """Passes over each member's data, in the minibatches that its row of `cuts` marks.

    Any array may have one entry that stands for all members. Member `i` has the data of
    `owners[i]`, and `counters` key the first pass. There are `repeats` steps on each minibatch.
    `samples` say which of a `run`'s repeats a member is; or else a pass covers that many `copies`
    of the data, as repeats. `seen` counts the examples before, in a longer stream.
    """

    def __init__(
        self,
        data: MemberData,
        cuts: Array,
        seeds: Array,
        counters: Array,
        *,
        repeats: int = 1,
        shuffle: bool = False,
        owners: Array | None = None,
        samples: Array = _ZERO,
        copies: int = 1,
        seen: Array = _ZERO,
    ) -> None:
        self.data, self.repeats, self.shuffle, self.copies = data, repeats, shuffle, copies
        self.seeds, self.counters, self.seen = map(collapsed, (seeds, counters, seen))
        self._samples, self._owners = samples, owners
        self.cuts = self.by_member(cuts)
        self.epoch_steps: Array = repeats * (self.cuts[:, 1:] > self.cuts[:, :-1]).sum(axis=1)
        self.size = int(np.diff(self.cuts).max(initial=1))
        """The most examples in a step."""
        self.is_in_order = repeats == copies == 1 and not shuffle
        self._orders: dict[bytes, Array] = {}
        self._ordered_epochs = range(0)

    def by_member(self, by_owner: Array) -> Array:
        return by_owner if self._owners is None or len(by_owner) == 1 else by_owner[self._owners]

    def owners(self, members: Array) -> Array:
        return members if self._owners is None else self._owners[members]

    @property
    def tuned_size(self) -> int:
        """The minibatch size to compile for. A power of two serves many sizes, and 1 is exact."""
        return 1 << (self.size - 1).bit_length()

    def longest(self, members: Array) -> int:
        """The most steps that any of them takes in an epoch."""
        return int(rows(self.epoch_steps, members).max())

    def blocks(self, signature: Signature, part: Part, scalars: Mapping[str, Array]) -> Blocks:
        """What a program reads in these steps."""
        data, members = self.data, part.members
        taken = np.clip(rows(self.epoch_steps, members) - part.steps.start, 0, len(part.steps))
        steps = np.broadcast_to(taken[:, None], (len(members), len(part.epochs)))
        local = self._visits(part)
        visits = {True: local, False: _shifted(local, rows(self.by_member(data.firsts), members))}
        found: dict[tuple[str, bool], tuple[Array, Array, slice | Array]] = {}

        def along(axis: str, is_shared: bool) -> tuple[Array, Array, slice | Array]:
            """Columns get the very same starts and rows, so that a backend can share its work."""
            if (axis, is_shared) not in found:
                source = data.shared if is_shared else data
                edges, chosen = _rows_along(source, axis, visits[is_shared])
                found[axis, is_shared] = edges, edges[..., 0], chosen
            return found[axis, is_shared]

        bounds = {EXAMPLES: self.bounds(members, part.steps)[:, None]}
        for axis in signature.ragged_axes:
            edges, *_ = along(axis, axis in data.shared.offsets)
            bounds[axis] = edges - edges[..., :1]
        columns, starts = {}, {}
        for name, (axis, *_) in signature.columns.items():
            if name == NOISE:
                columns[name], starts[name] = self._noise(part)
                continue
            is_shared = name in data.shared.columns
            _, starts[name], chosen = along(axis, is_shared)
            source = (data.shared if is_shared else data).columns[name]
            columns[name] = Column(source, chosen)
        given = {name: scalars[name].astype(dtype) for name, dtype in signature.scalars.items()}
        return Blocks(steps, bounds, columns, starts, given)

    def _minibatches(self, members: Array, steps: range) -> tuple[Array, Array]:
        """Where each step's examples begin in its epoch's order, and how many they are."""
        cuts, numbers = rows(self.cuts, members), np.arange(steps.start, steps.stop) // self.repeats
        begins = cuts.take(numbers, axis=1, mode="clip")
        return begins, cuts.take(numbers + 1, axis=1, mode="clip") - begins

    def bounds(self, members: Array, steps: range) -> Array:
        """`(members, steps + 1)`: cuts the examples that these steps of an epoch visit."""
        _, sizes = self._minibatches(members, steps)
        bounds = np.zeros((len(sizes), len(steps) + 1), np.int64)
        np.cumsum(sizes, axis=1, out=bounds[:, 1:])
        return bounds

    def _visits(self, part: Part) -> _Visits:
        if self.is_in_order:
            places = np.arange(part.steps.start, part.steps.stop + 1)
            cuts = rows(self.cuts, part.members)
            return _Visits(cuts.take(places, axis=1, mode="clip")[:, None], None)
        shape = len(rows(self.cuts, part.members)), 1
        if self.shuffle:
            shape = self._order(part).shape[:2]
        return self._listed(part, shape)[0]

    def _listed(self, part: Part, shape: tuple[int, ...]) -> tuple[_Visits, Array]:
        """The visits of `shape` members and epochs, and which copy of the data each lies in."""
        begins, sizes = (x[:, None] for x in self._minibatches(part.members, part.steps))
        bounds = self.bounds(part.members, part.steps)[:, None]
        totals = np.broadcast_to(bounds[..., -1], shape)
        edges = offsets_of(totals.ravel())[:-1].reshape(*shape, 1) + bounds
        if self.repeats == 1:
            begins, sizes = begins[..., :1], bounds[..., -1:]
        if self.shuffle:
            order = self._order(part)
            if begins.size == self.copies == 1:  # all take the same stretch of their orders
                stretch = order[..., begins.item() :][..., : sizes.item()]
                return _Visits(
                    edges, np.broadcast_to(stretch, (*shape, sizes.item())).ravel()
                ), _ZERO
            begins = begins + np.arange(0, order.size, order.shape[2]).reshape(*order.shape[:2], 1)
        begins, sizes = (np.broadcast_to(x, (*shape, x.shape[2])).ravel() for x in (begins, sizes))
        examples, copies = spans(begins, sizes)[1], _ZERO
        if self.shuffle:
            examples = order.ravel()[examples]
        if self.copies > 1:
            counts = rows(self.by_member(self.data.counts), part.members)
            divisors = counts if len(counts) == 1 else np.repeat(counts, totals.ravel())
            copies, examples = np.divmod(examples, np.maximum(divisors, 1))
        return _Visits(edges, examples), copies

    def _order(self, part: Part) -> Array:
        """`(members, epochs, examples)`: permutations, kept while their epochs last."""
        if part.epochs != self._ordered_epochs:
            self._orders, self._ordered_epochs = {}, part.epochs
        if (key := part.members.tobytes()) not in self._orders:
            seeds, counters = self._keys(part)
            counts = rows(self.by_member(self.data.counts), part.members)[:, None]
            self._orders[key] = permutations(seeds, counters, counts)
        return self._orders[key]

    def forget_orders(self) -> None:
        """The members who have taken parts so far are done with these epochs."""
        self._orders = {}

    def _keys(self, part: Part) -> tuple[Array, Array]:
        """Seeds and counters that broadcast to `(members, epochs)`."""
        seeds, counters = (rows(x, part.members)[:, None] for x in (self.seeds, self.counters))
        epochs = np.arange(part.epochs.start, part.epochs.stop)
        return seeds, (counters + epochs).view(np.uint64)

    def _noise(self, part: Part) -> tuple[Column, Array]:
        """A key for each example that is visited, and where each block's keys begin."""
        members, (seeds, counters) = part.members, self._keys(part)
        samples, seen = rows(self._samples, members), rows(self.seen, members)
        width = max(map(len, (seeds, counters, samples, seen, rows(self.cuts, members))))
        shape = width, len(part.epochs)
        (edges, examples), copies = self._listed(part, shape)
        assert examples is not None
        numbers = samples[:, None, None]
        if self.repeats > 1:
            numbers = np.arange(part.steps.start, part.steps.stop) % self.repeats
        else:
            edges = edges[..., [0, -1]]
        sizes = np.diff(edges)

        def for_visits(x: Array) -> Array:
            return np.repeat(np.broadcast_to(x, sizes.shape).ravel(), sizes.ravel())

        seeds, counters = seeds[..., None], counters[..., None]
        if self.copies > 1:
            keys = step_keys(for_visits(seeds), for_visits(counters), copies.view(np.uint64))
        else:
            keys = for_visits(step_keys(seeds, counters, numbers.astype(np.uint64)))
        if seen.any():
            examples = examples + for_visits(seen[:, None, None])
        return Column(example_keys(keys, examples)), edges[..., 0]

    def examples(self, member: int, epoch: int, step: int) -> Array:
        """Those that one member takes in one step."""
        part = Part(np.array([member]), range(epoch, epoch + 1), range(step, step + 1))
        examples = self._listed(part, (1, 1))[0].examples
        assert examples is not None
        return examples


def _shifted(visits: _Visits, firsts: Array) -> _Visits:
    """Visits of each member's own examples, as visits of all members' examples end to end."""
    edges, examples = visits
    if not firsts.any():
        return visits
    if examples is None:
        return _Visits(edges + firsts[:, None, None], None)
    if len(edges) < len(firsts):
        edges = edges + len(examples) * np.arange(len(firsts))[:, None, None]
        return _Visits(edges, (examples + firsts[:, None]).ravel())
    return _Visits(edges, examples + np.repeat(firsts, edges[:, -1, -1] - edges[:, 0, 0]))


def _rows_along(data: Dataset, axis: str, visits: _Visits) -> tuple[Array, slice | Array]:
    """The edges that cut the visited rows along an axis into steps, and which rows those are."""
    edges, examples = visits
    if examples is None:
        edges = edges if axis == EXAMPLES else data.offsets[axis][edges]
        first = int(edges[..., 0].min())
        return edges - first, slice(first, int(edges[..., -1].max()))
    if axis == EXAMPLES:
        return edges, examples
    offsets, chosen = rows_of(data.offsets[axis], examples)
    return offsets[edges], chosen
