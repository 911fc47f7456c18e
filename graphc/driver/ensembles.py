"""The plain `Ensemble`: members take turns in one session."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.node import Array
from graphc.ir.program import Block, Executable, Program


class InTurn:
    """Runs one member after another. Each may be a whole group of a vectorized program."""

    def __init__(self, program: Program, executable: Executable) -> None:
        self._program, self._executable = program, executable
        variables = program.placeholders("variable")
        self._updated = [name for name, x in variables.items() if x in program.updates]
        self._axes = {name: x.op.axis for name, x in program.placeholders("data").items()}  # type: ignore[attr-defined]

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        members, passes = blocks.steps.shape
        offsets = {axis: blocks.output_offsets(axis) for axis in blocks.bounds}
        outputs = {
            name: np.empty((members, passes, blocks.longest, *node.shape), node.dtype)  # type: ignore[arg-type]
            if axis is None
            else np.empty((offsets[axis][-1], *node.shape[1:]), node.dtype)  # type: ignore[arg-type]
            for name, (node, axis) in self._program.outputs.items()
        }
        new = {name: np.array(variables[name], order="C") for name in self._updated}
        completed, session = np.zeros(members, np.int64), self._executable.start()
        for member in range(members):
            session.write({name: x[member % len(x)] for name, x in variables.items()})
            for number in np.flatnonzero(blocks.steps[member]):
                block = self._block(blocks, member, number)
                places = {
                    name: outputs[name][member, number, : block.steps]
                    if axis is None
                    else outputs[name][offsets[axis][member * passes + number] :][
                        : block.bounds[axis][-1]
                    ]
                    for name, (_, axis) in self._program.outputs.items()
                }
                session.run(block, places)
                completed[member] += session.completed
                if session.completed < block.steps:
                    break
            for name, array in session.read(self._updated).items():
                new[name][member] = array
        return Outcome(completed, new, outputs)

    def _block(self, blocks: Blocks, member: int, number: int) -> Block:
        def own(x: Array) -> Array:
            return np.asarray(x[member % x.shape[0], number % x.shape[1]])

        steps = int(blocks.steps[member, number])
        bounds = {axis: own(x)[: steps + 1] for axis, x in blocks.bounds.items()}
        data = {}
        for name, axis in self._axes.items():
            start = int(own(blocks.starts[name]))
            data[name] = blocks.data[name].part(start, start + int(bounds[axis][-1]))
        scalars = {
            name: np.array(np.broadcast_to(own(x)[:steps], steps))
            for name, x in blocks.scalars.items()
        }
        return Block(steps, bounds, data, scalars)
