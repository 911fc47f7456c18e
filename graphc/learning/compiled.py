"""Compiled programs, and the sessions that take blocks of their steps."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import BackendError, InputError
from graphc.interrupts import keeping_interrupts
from graphc.ir.arrays import fixed_size
from graphc.ir.example import NOISE_KEY
from graphc.ir.graph import walk
from graphc.ir.interpreter import InterpretedProgram
from graphc.ir.leaves import EXAMPLES, Placeholder
from graphc.ir.loops import Iterate
from graphc.ir.node import Array, Node
from graphc.ir.program import Block, Column, Executable, Program
from graphc.learning.options import Backend, ExecutionMode
from graphc.learning.programs import FAULT, Plan
from graphc.learning.schedule import Schedule, Steps
from graphc.model import Variable
from graphc.passes import prepare
from graphc.ragged import rows_of

BLOCK_SECONDS = 0.1
"""How long a block should last, which is how long Ctrl-C and the progress bar may have to wait."""
BLOCK_BYTES = 1 << 22
"""The most that a block should hold of copied data and of outputs."""
BLOCK_STEPS = 1 << 15
_SMALL_EPOCH_BYTES = 1 << 17
_IDLE_SESSIONS = 4

assert isinstance(NOISE_KEY.op, Placeholder)
NOISE = NOISE_KEY.op.name


@keeping_interrupts()
def _executable(program: Program, backend: Backend) -> Executable:
    if backend.mode is ExecutionMode.NUMPY:
        return InterpretedProgram(prepare(program, differentiate=True))
    if backend.mode is ExecutionMode.LLVM:
        from graphc import llvm

        return llvm.compile_program(program)
    from graphc import torch

    compiled = backend.mode is ExecutionMode.TORCH
    return torch.compile_program(program, compiled=compiled, device=backend.device)


def _axis(column: Node) -> str:
    assert isinstance(column.op, Placeholder) and column.op.axis is not None
    return column.op.axis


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


class Compiled:
    """An executable, with what the host must know to feed it."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend = plan, backend
        program = plan.program
        self.executable = _executable(program, backend)
        variables = program.placeholders("variable")
        self.variables = list(variables)
        self.updated = [name for name, node in variables.items() if node in program.updates]
        self.scalars = {name: np.dtype(x.dtype) for name, x in program.placeholders("step").items()}
        self.columns = {n: _rows(x, _axis(x)) for n, x in program.placeholders("data").items()}
        self.outputs = {name: _rows(*output) for name, output in program.outputs.items()}
        self.ragged_axes = program.placeholders("size").keys() - {EXAMPLES}
        self.seconds_per_byte: float | None = None
        """As last measured. Bytes of data stand for work, so that lengths are allowed for."""
        self._idle: list[Runner] = []

    @cached_property
    def iterates(self) -> bool:
        return any(isinstance(node.op, Iterate) for node in walk(self.plan.program.roots))

    def acquire(self) -> Runner:
        try:
            return self._idle.pop()
        except IndexError:
            return Runner(self)

    def release(self, runner: Runner) -> None:
        """Keep a session for a later call. One that failed is simply never released."""
        if len(self._idle) < _IDLE_SESSIONS:
            self._idle.append(runner)

    def block(self, steps: Steps, scalars: Mapping[str, float | Array]) -> Block:
        data, count = steps.schedule.data, steps.stop - steps.start
        bounds, rows = {EXAMPLES: steps.bounds}, {EXAMPLES: steps.examples}
        for axis in self.ragged_axes:
            offsets, rows[axis] = rows_of(data.offsets[axis], steps.examples)
            bounds[axis] = offsets[steps.bounds]
        columns = {
            name: Column(steps.noise_keys())
            if name == NOISE
            else Column(data.columns[name], rows[column.axis])
            for name, column in self.columns.items()
        }
        if steps.schedule.volatile:  # a device must not keep a copy of the source
            columns = {
                name: Column(x.take(self.columns[name].dtype)) for name, x in columns.items()
            }
        by_step = {name: np.empty(count, dtype) for name, dtype in self.scalars.items()}
        for name, column in by_step.items():
            column[:] = scalars[name]
        return Block(count, bounds, columns, by_step)

    def allocate(self, block: Block, given: Mapping[str, Array]) -> dict[str, Array]:
        """An array for each of a block's outputs, except for those that are `given`."""
        outputs = dict(given)
        for name, (axis, shape, dtype, _) in self.outputs.items():
            if name not in outputs:
                rows = block.steps if axis is None else block.bounds[axis][-1]
                outputs[name] = np.empty((rows, *shape), dtype)
        return outputs

    def raise_fault(self, steps: Steps, step: int, outputs: Mapping[str, Array]) -> None:
        """Raise if it was an index check that halted the block at its step number `step`."""
        if FAULT in outputs:
            rows = slice(*steps.bounds[step : step + 2])
            faults, examples = outputs[FAULT][rows], steps.indices[rows]
            for i in np.flatnonzero(faults)[:1]:
                data, first = steps.schedule.data, steps.schedule.first_example
                raise InputError(self.plan.checks.explain(faults[i], data, int(examples[i]), first))


class Pace:
    """Cuts a schedule into blocks that are short in time and small in memory."""

    def __init__(self, compiled: Compiled, schedule: Schedule) -> None:
        self._compiled, self._schedule = compiled, schedule
        data, in_order = schedule.data, not schedule.shuffle and schedule.repeats == 1
        read = copied = 0
        for name, (axis, _, dtype, bytes_each) in compiled.columns.items():
            size = data.rows(axis) * bytes_each
            column = data.columns.get(name)
            is_ready = column is not None and column.dtype == dtype and column.flags.contiguous
            read, copied = read + size, copied + (0 if is_ready and in_order else size)
        # Running on into the next epoch takes a copy, which pays only if epochs are small.
        self._spans_epochs = not in_order or read < _SMALL_EPOCH_BYTES
        if self._spans_epochs and schedule.length > schedule.minibatches:
            copied = read
        if copied:
            copied += 8 * sum(map(data.rows, (EXAMPLES, *compiled.ragged_axes)))  # the indices
        for axis, _, _, bytes_each in compiled.outputs.values():
            copied += (schedule.minibatches if axis is None else data.rows(axis)) * bytes_each
        self._most = min(BLOCK_STEPS, BLOCK_BYTES * schedule.minibatches // max(1, copied))
        self._step_bytes = (read + data.count) / schedule.minibatches
        self._began = 0.0

    def fitting_steps(self) -> float:
        """How many a block has the time and the memory for."""
        cost = self._compiled.seconds_per_byte
        return 1 if cost is None else min(self._most, BLOCK_SECONDS / (cost * self._step_bytes))

    def begin(self, start: int, pause: int) -> Steps:
        """The block that starts at `start`, and ends by the next multiple of `pause`."""
        self._began = time.perf_counter()
        schedule, count = self._schedule, int(self.fitting_steps())
        if not self._spans_epochs:
            pause = min(pause, schedule.epoch_steps)
        stop = min(start + max(1, count), start - start % pause + pause, schedule.length)
        return schedule.steps(start, stop)

    def end(self, steps: Steps) -> None:
        seconds = max(1e-6, time.perf_counter() - self._began)
        self._compiled.seconds_per_byte = seconds / ((steps.stop - steps.start) * self._step_bytes)


class Runner:
    """A session, and which version of each variable it was last given."""

    def __init__(self, compiled: Compiled) -> None:
        self.session = compiled.executable.start()
        self._needed = compiled.variables
        self._updated = compiled.updated
        self._versions: dict[str, int] = {}

    def load(self, variables: Mapping[str, Variable]) -> dict[str, Array]:
        """Write those that have changed, and return what was written."""
        known = self._versions
        with Variable.lock:
            changed = {
                name: variables[name].array
                for name in self._needed
                if variables[name].version != known.get(name)
            }
            if not changed:
                return changed
            versions = {name: variables[name].version for name in changed}
        self.session.write(changed)
        known.update(versions)
        return changed

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        try:
            self.session.run(block, outputs)
        except MemoryError as error:
            raise BackendError(
                "one step needs more memory than this machine can give. Use a smaller "
                "minibatch_size, or shorter examples."
            ) from error

    def store(self, variables: Mapping[str, Variable]) -> None:
        """Read back what the steps changed."""
        self.assign(variables, self.session.read(self._updated))

    def held(self, variables: Mapping[str, Variable]) -> list[str]:
        """Those that the steps change, except for any that was assigned since it was loaded."""
        known = self._versions
        return [name for name in self._updated if variables[name].version == known.get(name)]

    def assign(self, variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> None:
        """Give the `held` variables the arrays that were read from the session."""
        with Variable.lock:
            for name in self.held(variables):
                variable = variables[name]
                variable.assign(arrays[name])
                self._versions[name] = variable.version

    def defer(self, variables: Mapping[str, Variable], fetch: Callable[[], None]) -> None:
        """Leave the `held` variables in the session until someone reads one."""
        for name in self.held(variables):
            variable = variables[name]
            variable.defer(fetch)
            self._versions[name] = variable.version
