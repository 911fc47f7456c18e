"""The plain `Ensemble`: members take turns in one session."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.ir.arrays import fixed_size
from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import Block, Column, Executable, Program, Session
from graphc.ragged import offsets_of

_JOINED_BYTES = 1 << 22
"""Brief passes go to the session as one block, until their data and outputs are this large."""


class InTurn:
    """Runs one member after another. Each may be a whole group of a vectorized program."""

    def __init__(self, program: Program, executable: Executable) -> None:
        self._executable, self._outputs = executable, program.outputs
        variables = program.placeholders("variable")
        self._updated = {name: x for name, x in variables.items() if x in program.updates}
        self._columns = {
            name: (x, x.op.axis)
            for name, x in program.placeholders("data").items()
            if isinstance(x.op, Placeholder) and x.op.axis is not None
        }
        self._idle: list[Session] = []

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        members, passes = blocks.steps.shape
        new = {name: _empty([members], x) for name, x in self._updated.items()}
        outputs = {
            name: _empty([members, passes, blocks.longest], x)
            if axis is None
            else _empty([blocks.output_offsets(axis)[-1]], x, 1)
            for name, (x, axis) in self._outputs.items()
        }
        starts = {x: blocks.output_offsets(x)[:-1].reshape(members, passes) for x in blocks.bounds}
        completed, together = np.zeros(members, np.int64), self._passes_together(blocks)
        session = self._session()
        for member in range(members):
            changed = (name for name, x in variables.items() if member < len(x) or name in new)
            session.write({name: _own(variables[name], member) for name in changed})
            numbers = np.flatnonzero(blocks.steps[member])
            for first in range(0, len(numbers), together):
                joined = _Passes(blocks, member, numbers[first : first + together])
                self._take(session, joined, outputs, starts)
                completed[member] += session.completed
                if session.completed < joined.steps:
                    break
            for name, array in session.read(new).items():
                new[name][member] = array
        self._idle.append(session)
        return Outcome(completed, new, outputs)

    def _session(self) -> Session:
        """Starting one may be costly, as where it records CUDA graphs."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._executable.start()

    def _passes_together(self, blocks: Blocks) -> int:
        size = 1
        for node, axis in (*self._outputs.values(), *self._columns.values()):
            rows = blocks.longest if axis is None else blocks.bounds[axis][..., -1].max(initial=0)
            size += int(rows) * fixed_size(node.shape) * np.dtype(node.dtype).itemsize
        return max(1, _JOINED_BYTES // size)

    def _take(
        self,
        session: Session,
        passes: _Passes,
        outputs: Mapping[str, Array],
        starts: Mapping[str, Array],
    ) -> None:
        """`starts` has, by axis, the first row of each block in `outputs`."""
        blocks = passes.blocks
        bounds = {axis: passes.bounds(axis) for axis in blocks.bounds}
        data = {name: passes.column(name, axis) for name, (_, axis) in self._columns.items()}
        scalars = {name: passes.by_step(x) for name, x in blocks.scalars.items()}
        results = {
            name: _empty([passes.steps], x) if axis is None else _empty([bounds[axis][-1]], x, 1)
            for name, (x, axis) in self._outputs.items()
        }
        session.run(Block(passes.steps, bounds, data, scalars), results)
        for name, (_, axis) in self._outputs.items():
            place = passes.places if axis is None else passes.rows(axis, starts[axis])
            outputs[name][place] = results[name]


class _Passes:
    """Some of a member's blocks, laid end to end."""

    def __init__(self, blocks: Blocks, member: int, numbers: Array) -> None:
        self.blocks, self._member, self._numbers = blocks, member, numbers
        self._counts = blocks.steps[member, numbers]
        which, step = np.nonzero(np.arange(blocks.longest) < self._counts[:, None])
        self.steps, self.places = len(step), (member, numbers[which], step)

    def by_step(self, x: Array) -> Array:
        own: Array = x[tuple(i % n for i, n in zip(self.places, x.shape[:3], strict=True))]
        return own

    def bounds(self, axis: str) -> Array:
        ends = self.blocks.bounds[axis]
        return offsets_of(self.by_step(ends[..., 1:]) - self.by_step(ends[..., :-1]))

    def rows(self, axis: str, starts: Array) -> slice | Array:
        """The rows of the steps, given where each block's begin."""
        ends, starts = _own(self.blocks.bounds[axis], self._member), _own(starts, self._member)
        lengths, first = ends[self._numbers % len(ends), self._counts], _own(starts, self._numbers)
        if len(first) == 1:
            return slice(first[0], first[0] + lengths[0])
        joined = offsets_of(lengths)
        return np.asarray(np.repeat(first - joined[:-1], lengths) + np.arange(joined[-1]))

    def column(self, name: str, axis: str) -> Column:
        column, rows = self.blocks.data[name], self.rows(axis, self.blocks.starts[name])
        return column.part(rows.start, rows.stop) if isinstance(rows, slice) else column.pick(rows)


def _own(x: Array, index: int | Array) -> Array:
    """An axis of length 1 stands for all."""
    return np.asarray(x[index % len(x)])


def _empty(outer: list[int], node: Node, first_axis: int = 0) -> Array:
    return np.empty([*outer, *(fixed_size([dim]) for dim in node.shape[first_axis:])], node.dtype)
