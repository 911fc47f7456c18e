"""A program that a backend has compiled, with what the host must know to feed it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphc.data.checks import Faults
from graphc.data.sampler import Steps
from graphc.driver.backends import Backend
from graphc.errors import InputError
from graphc.ir.arrays import fixed_size
from graphc.ir.leaves import EXAMPLES, Placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import Block, Column, Program

FAULT = "fault"
"""The output that has, for each example, the code of the first check that it failed, or 0."""


class Rows(NamedTuple):
    """A column's or an output's rows, which run along `axis`, or with none, along the steps."""

    axis: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bytes_each: int


def _rows(node: Node, axis: str | None) -> Rows:
    shape = tuple(dim for dim in node.shape[axis is not None :] if isinstance(dim, int))
    dtype = np.dtype(node.dtype)
    return Rows(axis, shape, dtype, fixed_size(shape) * dtype.itemsize)


def _column_rows(column: Node) -> Rows:
    assert isinstance(column.op, Placeholder)
    return _rows(column, column.op.axis)


class Signature:
    """What a program reads and gives, in the host's terms."""

    def __init__(self, program: Program, backend: Backend, faults: Faults) -> None:
        self.program, self.backend, self.faults = program, backend, faults
        variables = program.placeholders("variable")
        self.variables = list(variables)
        self.updated = [name for name, node in variables.items() if node in program.updates]
        self.scalars = {name: np.dtype(x.dtype) for name, x in program.placeholders("step").items()}
        self.columns = {name: _column_rows(x) for name, x in program.placeholders("data").items()}
        self.outputs = {name: _rows(*output) for name, output in program.outputs.items()}
        self.ragged_axes = program.placeholders("size").keys() - {EXAMPLES}
        self.seconds_per_byte: float | None = None
        """As last measured. Bytes of data stand for work, so that lengths are allowed for."""


class Compiled(Signature):
    """An executable and its signature. It holds no weights: a `Runner` does."""

    def __init__(self, program: Program, backend: Backend, faults: Faults) -> None:
        super().__init__(program, backend, faults)
        self.executable = backend.compile(program)

    def block(self, steps: Steps, scalars: Mapping[str, float | Array]) -> Block:
        """What the program reads in these steps. Each scalar is one for all, or one a step."""
        count = steps.stop - steps.start
        bounds, rows = {EXAMPLES: steps.bounds}, {EXAMPLES: steps.examples}
        for axis in self.ragged_axes:
            bounds[axis], rows[axis] = steps.rows_along(axis)
        columns = {name: steps.column(name, rows[x.axis]) for name, x in self.columns.items()}
        if steps.sampler.volatile:  # a device must not keep a copy of the source
            columns = {n: Column(x.take(self.columns[n].dtype)) for n, x in columns.items()}
        by_step = {}
        for name, dtype in self.scalars.items():
            by_step[name] = column = np.empty(count, dtype)
            column[:] = scalars[name]
        return Block(count, bounds, columns, by_step)

    def allocate(self, block: Block, given: Mapping[str, Array] = {}) -> dict[str, Array]:
        """An array for each of a block's outputs, except for those that are `given`."""
        outputs = dict(given)
        for name, (axis, shape, dtype, _) in self.outputs.items():
            if name not in outputs:
                rows = block.steps if axis is None else block.bounds[axis][-1]
                outputs[name] = np.empty((rows, *shape), dtype)
        return outputs

    def raise_fault(self, steps: Steps, step: int, outputs: Mapping[str, Array]) -> None:
        """Raise if it was a failed check that halted the block at its step number `step`."""
        if FAULT in outputs:
            rows = slice(*steps.bounds[step : step + 2])
            codes, examples = outputs[FAULT][rows], steps.indices[rows]
            for i in np.flatnonzero(codes)[:1]:
                data, first = steps.sampler.data, steps.sampler.first_example
                raise InputError(self.faults.explain(codes[i], data, int(examples[i]), first))
