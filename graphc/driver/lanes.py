"""An `Ensemble` that lays members into the lanes of a vectorized program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.ir.ensemble import Blocks, Ensemble, Outcome
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Array
from graphc.ir.program import Column, Program
from graphc.passes.vectorize import (
    COMPLETED,
    HALTED,
    STEPS,
    TAKING,
    Lanes,
    size_column,
    varies,
)
from graphc.ragged import offsets_of


class InLanes:
    """Runs an ensemble of a vectorized program, whose members are groups of lanes."""

    def __init__(
        self, program: Program, lanes: Lanes, varying: frozenset[str], inner: Ensemble
    ) -> None:
        """The program is what `vectorize` has made for these `lanes` and `varying` names."""
        self.program, self.lanes, self._inner = program, lanes, inner
        variables = self.program.placeholders("variable")
        updated = {name for name, x in variables.items() if x in self.program.updates}
        self._variables = variables
        self._columns = {
            name: (x.op, x.dtype)
            for name, x in self.program.placeholders("data").items()
            if isinstance(x.op, Placeholder)
        }
        laid = {name for name, (op, _) in self._columns.items() if varies(op, {*varying, STEPS})}
        self._varying = varying | updated | laid | {HALTED}
        self._scalars = program.placeholders("step")

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        groups = _Groups(self.lanes, blocks)
        own = {HALTED: groups.is_padding, COMPLETED: np.zeros(groups.members.shape, np.int64)}
        for name in self._variables.keys() - own.keys():
            x = variables[name]
            own[name] = groups.of_variable(x) if name in self._varying else x
        inner = self._blocks(groups, blocks)
        outcome = self._inner.run(own, inner)
        new = {name: groups.by_member(x, 1) for name, x in outcome.variables.items()}
        new.pop(HALTED, None)
        outputs = {
            name: groups.by_member(outcome.outputs[name], 3)
            if axis is None
            else groups.rows_by_member(outcome.outputs[name], axis, inner)
            for name, (_, axis) in self.program.outputs.items()
        }
        return Outcome(new.pop(COMPLETED), new, outputs)

    def _blocks(self, groups: _Groups, blocks: Blocks) -> Blocks:
        by_step = {size_column(axis): cut.sizes for axis, cut in groups.cuts.items()}
        by_step[TAKING] = ~groups.resting
        by_step |= {n: groups.split(x) for n, x in blocks.scalars.items() if n in self._varying}
        data, starts = {}, {}
        for name, (op, dtype) in self._columns.items():
            if op.axis == STEPS:
                data[name], starts[name] = groups.of_scalars(by_step[name], dtype)
            elif name in self._varying:
                assert op.axis is not None
                column, start = blocks.data[name], blocks.starts[name]
                data[name], starts[name] = groups.of_column(column, start, op.axis)
            else:
                data[name], starts[name] = blocks.data[name], blocks.starts[name]
        bounds = {axis: cut.padded for axis, cut in groups.cuts.items()}
        bounds[STEPS] = np.arange(blocks.longest + 1, dtype=np.int64)[None, None]
        scalars = {
            name: np.broadcast_to(by_step[name], (*by_step[name].shape[:3], self.lanes.width))
            if x.shape
            else blocks.scalars[name]
            for name, x in self._scalars.items()
        }
        return Blocks(groups.steps, bounds, data, starts, scalars)


class _Cut(NamedTuple):
    """How one axis is cut into steps."""

    own: Array
    """`(groups, passes, longest + 1, lanes)`: the members' bounds."""
    sizes: Array
    """`(groups, passes, longest, lanes)`: the rows that each lane is fed."""
    padded: Array
    """`(groups, passes, longest + 1)`: bounds with room for the longest lane of each step."""


class _Groups:
    """Which member is in which lane during one call, and the arrays that follow from that.

    As in `Blocks`, an axis of length 1 stands for all, and is never expanded without need.
    """

    def __init__(self, lanes: Lanes, blocks: Blocks) -> None:
        self._lanes, self._blocks = lanes, blocks
        count, passes = blocks.steps.shape
        steps = _compact(blocks.steps, 2)
        bounds = {axis: _compact(x, 1) for axis, x in blocks.bounds.items()}
        work = np.zeros(count, np.int64)
        for x in bounds.values():
            work += (x[..., -1] * (steps > 0)).sum(1)
        order = np.argsort(-work, kind="stable")
        places = np.arange(-(-count // lanes.width) * lanes.width).reshape(-1, lanes.width)
        self.members, self.is_padding = order[np.minimum(places, count - 1)], places >= count
        self._group, self._lane = np.divmod(np.argsort(order), lanes.width)
        self._is_in_order = (work[1:] <= work[:-1]).all()

        own = self.split(steps[..., None])
        most, step = own.max(-1, keepdims=True), np.arange(blocks.longest)[:, None]
        self.steps = np.broadcast_to(most[..., 0, 0], (len(places), passes))
        is_even = (own == most).all()
        self.resting = np.zeros([1] * 4, bool) if is_even else (own <= step) & (step < most)
        self._leader = own.argmax(-1, keepdims=True)
        self.cuts = {axis: self._cut(self.split(x)) for axis, x in bounds.items()}
        self._rows: dict[tuple[str, int, int, int], tuple[slice | Array, Array]] = {}

    def split(self, x: Array) -> Array:
        """From `(members, ...)` to `(groups, ..., lanes)`."""
        return x[..., None] if len(x) == 1 else _moved(self._grouped(x), 1, -1)

    def _grouped(self, x: Array) -> Array:
        """From `(members, ...)` to `(groups, lanes, ...)`, with no copy where none is needed."""
        if self._is_in_order and len(x) == self.members.size:
            return x.reshape(*self.members.shape, *x.shape[1:])
        grouped: Array = x[self.members if len(x) > 1 else np.zeros_like(self.members[:1])]
        return grouped

    def _led(self, x: Array) -> Array:
        """A resting lane is fed the same as the lane with the most steps, whose data is sound."""
        if x.shape[-1] == 1 or not self.resting.any():
            return x
        return np.where(self.resting, np.take_along_axis(x, self._leader, -1), x)

    def _cut(self, own: Array) -> _Cut:
        sizes = self._led(np.diff(own, axis=2))
        padded = np.zeros((*sizes.shape[:2], own.shape[2]), np.int64)
        np.cumsum(sizes.max(-1), -1, out=padded[..., 1:])
        return _Cut(own, sizes, padded)

    def of_variable(self, x: Array) -> Array:
        return self._grouped(x) if self._lanes.first else _moved(self._grouped(x), 1, -1)

    def of_scalars(self, x: Array, dtype: str) -> tuple[Column, Array]:
        """A column with a row for each step, and where each block starts in it."""
        blocks, longest, width = x.shape[:2], self._blocks.longest, self._lanes.width
        rows = np.empty((*blocks, longest, width), dtype)
        rows[...] = x
        starts = np.arange(blocks[0] * blocks[1], dtype=np.int64).reshape(blocks) * longest
        return Column(rows.reshape(-1, width)), starts

    def of_column(self, x: Column, starts: Array, axis: str) -> tuple[Column, Array]:
        """The backend gathers its rows: a device from its own copy, a thread into its cache."""
        key = axis, id(starts), id(x.rows), len(x.source)
        if key not in self._rows:  # columns are mostly shuffled alike
            self._rows[key] = self._rows_of(x, starts, self.cuts[axis])
        rows, starts = self._rows[key]
        return Column(x.source, rows), starts

    def _rows_of(self, x: Column, starts: Array, cut: _Cut) -> tuple[slice | Array, Array]:
        """`(rows, lanes)` indices of the source, and where each block starts among them."""
        # A lane's rows are consecutive for a step, or for a whole block if all lanes keep pace.
        first = self.split(starts[..., None])
        is_even = cut.own.shape[-1] == 1 and not self.resting.any()
        first = first if is_even else self._led(first + cut.own[:, :, :-1])
        lengths = cut.padded[..., -1:] if is_even else np.diff(cut.padded)
        shape = np.broadcast_shapes(first.shape[:3], lengths.shape)
        lengths = np.broadcast_to(lengths, shape)
        first = np.broadcast_to(first, (*shape, self._lanes.width))
        rows = _runs(first.reshape(-1, self._lanes.width), lengths.ravel())
        return x.pick(rows).rows, offsets_of(lengths.sum(-1).ravel())[:-1].reshape(shape[:2])

    def by_member(self, x: Array, axes: int) -> Array:
        """From `(groups, ...)` to `(members, ...)`. `axes` come before the program's own."""
        by_lane = _moved(x, axes if self._lanes.first else -1, 1)
        if self._is_in_order:  # which may take no copy
            return by_lane.reshape(self.members.size, *by_lane.shape[2:])[: len(self._group)]
        return np.asarray(by_lane[self._group, self._lane])

    def rows_by_member(self, x: Array, axis: str, inner: Blocks) -> Array:
        """An output's rows without their padding."""
        cut, (groups, passes) = self.cuts[axis], self.steps.shape
        if cut.own.shape[0] == cut.own.shape[-1] == 1:
            rows = self.by_member(x.reshape(groups, len(x) // groups, *x.shape[1:]), 2)
            return rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
        blocks = inner.output_offsets(axis)[:-1].reshape(groups, passes, 1)
        first = (blocks + cut.padded[..., :-1])[self._group]
        lengths = np.broadcast_to(np.diff(self._blocks.bounds[axis]), first.shape)
        x = x if self._lanes.first else _moved(x, -1, 1)
        if not len(x):  # all of the rows belong to steps that were not taken
            return np.empty((lengths.sum(), *x.shape[2:]), x.dtype)
        rows = _runs(first.reshape(-1, 1), lengths.ravel())[:, 0].clip(max=len(x) - 1)
        return np.asarray(x[rows, np.repeat(self._lane, lengths.sum((1, 2)))])


def _moved(x: Array, source: int, target: int) -> Array:
    """`np.moveaxis`, whose checks would take much of a brief call."""
    axes = list(range(x.ndim))
    axes.insert(target % x.ndim, axes.pop(source))
    return x.transpose(axes)


def _runs(first: Array, lengths: Array) -> Array:
    """Each row of `first`, followed by the next integers until there are `lengths` rows."""
    ends = offsets_of(lengths)
    rows: Array = np.repeat(first - ends[:-1, None], lengths, axis=0)
    rows += np.arange(ends[-1])[:, None]
    return rows


def _compact(x: Array, axes: int) -> Array:
    """With length 1 along any of the first `axes` that it merely repeats along."""
    for axis in range(axes):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if (x == first).all() else x
    return x
