"""The `Ensemble` of LLVM mode. Threads take whole members, so none waits for another's step."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from graphc.interrupts import ensuring
from graphc.ir.arrays import fixed_size
from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.node import Array, DType
from graphc.ir.program import Column
from graphc.llvm.emit.members import JobWord, MembersEmitter
from graphc.llvm.plan.memory import WORDS_APART, Word, aligned
from graphc.llvm.plan.statements import Port
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import jit
from graphc.llvm.runtime.buffers import address_of
from graphc.llvm.runtime.governor import Governor
from graphc.llvm.runtime.pool import shared_pool
from graphc.llvm.runtime.session import NativeProgram, NativeSession, threads_worth

_Members = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_CHUNKS_PER_THREAD = 32
"""Enough that threads end together, and so few that they seldom meet at the counter."""
_CYCLES_TO_COPY_A_BYTE = 0.25
_CYCLES_TO_BEGIN_A_PASS = 100
_MOST_IDLE_BYTES = 1 << 25
"""Of a thread's work space between calls. An ensemble outlives the populations that use it."""
_NOTHING, _NO_AXES = np.empty(0, np.int64), (0, 0, 0)

_Arrays = dict[tuple[str, str], Array]
"""By role and name. The first axes are members, passes and steps, as far as an array has them."""


class _Job(NamedTuple):
    """One call's work. After a Ctrl-C, it is all that keeps a worker's arrays alive."""

    entry: Callable[[ctypes.c_void_p, int], None]
    words: Array
    arrays: _Arrays
    failures: list[BaseException]


class NativeEnsemble:
    def __init__(self, plan: StepPlan, step: NativeProgram) -> None:
        self.program, self.lanes, self._step = plan.program, plan.lanes, step
        variables = self.program.placeholders("variable")
        self._updated = [name for name, x in variables.items() if x in self.program.updates]
        emitter = MembersEmitter(plan, self._updated)
        self._library, self._keys = jit.load(emitter.module, ["members"]), list(emitter.arrays)
        self._entry = _Members(self._library["members"])
        self._variables = plan.schedule.variables
        self._bytes = sum(buffer.row_bytes for buffer in self._variables.values())
        self._governor = Governor()
        self._idle: list[_Workspace] = []

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        members, passes = blocks.steps.shape
        new = {
            name: np.empty((members, *variables[name].shape[1:]), self._variables[name].dtype)
            for name in self._updated
        }
        outcome = Outcome(np.empty(members, np.int64), new, {})
        rows = {axis: _total_rows(bounds, blocks.steps) for axis, bounds in blocks.bounds.items()}
        copying = _CYCLES_TO_COPY_A_BYTE * self._bytes + _CYCLES_TO_BEGIN_A_PASS * passes
        threads = threads_worth(
            self._step.cycles(int(blocks.steps.sum()), rows) + members * copying
        )
        arrays = self._inputs(variables, blocks, min(threads, members))
        arrays |= self._outputs(outcome, blocks)
        # Members that would leave half of the threads idle share out their kernels instead.
        rest = members % threads if self._step.uses_threads else 0
        most = members - rest if 2 * rest <= threads else members
        if most:
            self._side_by_side(self._job(arrays, passes, range(most), threads), min(threads, most))
        if most < members:
            job = self._job(arrays, passes, range(most, members), 1)
            self._one_by_one(job, sum(rows.values()) // members)
        return outcome

    def _inputs(self, variables: Mapping[str, Array], blocks: Blocks, threads: int) -> _Arrays:
        arrays = {("steps", ""): _compact(blocks.steps, "int64", 2)}
        for name, buffer in self._variables.items():
            arrays["variable", name] = _compact(variables[name], buffer.dtype, 1)
        for axis in self._step.memory.bounds:
            arrays["bounds", axis] = _compact(blocks.bounds[axis], "int64", 2)
        for port in self._step.memory.arrays:
            name, dtype = port.name, port.buffer.dtype
            if port.role == "step":
                arrays["step", name] = _compact(blocks.scalars[name], dtype, 3)
            elif port.role == "data":
                arrays |= {(role, name): x for role, x in _column(port, blocks, threads).items()}
        return arrays

    def _outputs(self, outcome: Outcome, blocks: Blocks) -> _Arrays:
        """Allocates the outcome's `outputs` too."""
        arrays = {("new", name): array for name, array in outcome.variables.items()}
        arrays["completed", ""], (members, passes) = outcome.completed, blocks.steps.shape
        for port in self._step.memory.arrays:
            if port.role != "output":
                continue
            dtype, shape = port.buffer.dtype, [fixed_size([dim]) for dim in port.buffer.shape]
            if port.axis is not None:
                offsets = blocks.output_offsets(port.axis)
                arrays["output starts", port.name] = offsets[:-1].reshape(members, passes)
                array = np.empty([offsets[-1], *shape[1:]], dtype)
            elif self.lanes:  # side by side, the groups' lanes can be seen as one axis of members
                array = np.empty([passes, blocks.longest, members, *shape], dtype)
                array = array.swapaxes(1, 2).swapaxes(0, 1)
            else:
                array = np.empty([members, passes, blocks.longest, *shape], dtype)
            arrays["output", port.name] = outcome.outputs[port.name] = array
        return arrays

    def _job(self, arrays: _Arrays, passes: int, members: range, threads: int) -> _Job:
        words = [0] * JobWord.ARRAYS
        words[JobWord.NEXT], words[JobWord.STOP] = members.start, members.stop
        words[JobWord.CHUNK] = math.ceil(len(members) / threads / _CHUNKS_PER_THREAD)
        words[JobWord.PASSES], words[JobWord.RUN] = passes, self._step.address
        for key in self._keys:
            array = arrays[key]
            (a, b, c, *_), (m, n, o, *_) = array.strides + _NO_AXES, array.shape + _NO_AXES
            words += address_of(array), a * (m > 1), b * (n > 1), c * (o > 1)
        return _Job(self._entry, np.array(words, np.int64), arrays, [])

    def _side_by_side(self, job: _Job, threads: int) -> None:
        try:
            if threads > 1:
                shared_pool().together(lambda: self._work(job), threads)
            else:
                self._work(job)
        except BaseException as error:
            job.failures.append(error)
        if job.failures:
            raise job.failures[0]

    def _one_by_one(self, job: _Job, rows: int) -> None:
        pool, governor, began = shared_pool(), self._governor, time.perf_counter()
        ensuring(
            lambda: self._work(job, pool.acquire(job) if governor.with_threads else 1),
            lambda: pool.release(job),
        )
        if job.failures:
            raise job.failures[0]
        governor.record(time.perf_counter() - began, 1, rows)

    def _work(self, job: _Job, kernel_threads: int = 1) -> None:
        """Take members until none is left, or until any thread has failed."""
        try:
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = _Workspace(self._step)
            workspace.work(job, kernel_threads)
            if not job.failures and workspace.size <= _MOST_IDLE_BYTES:
                self._idle.append(workspace)
        except BaseException as error:
            job.failures.append(error)


class _Workspace(NativeSession):
    """A thread's fixed block and arena, which its members use in turn."""

    @property
    def size(self) -> int:
        return self._block.size + self._arena.size

    def work(self, job: _Job, kernel_threads: int) -> None:
        words = self._words
        words[Word.THREADS] = kernel_threads
        if kernel_threads > 1:
            words[Word.POOL], words[Word.DISPATCH] = shared_pool().address, shared_pool().dispatch
        with closing(self._watch(job.failures, self._make_room)):
            job.entry(self._address, address_of(job.words))

    def _make_room(self) -> None:
        if self._words[Word.TOP] > self._words[Word.CAPACITY]:
            self._grow(self._words[Word.TOP])


def _column(port: Port, blocks: Blocks, threads: int) -> dict[str, Array]:
    """By role. Rows that are listed by index are left for each thread to gather, a pass at a time.

    An index with two axes has a row of the source for each lane, and the lanes come to lie last.
    """
    column, dtype = blocks.data[port.name], port.buffer.dtype
    source, rows = column
    index, lanes, copy = _NOTHING, 0, _NOTHING
    if isinstance(rows, slice):
        source = column.take(dtype)
    else:
        assert port.axis is not None
        index, lanes = np.ascontiguousarray(rows, np.int64), math.prod(rows.shape[1:])
        if rows.size < len(source) and not (source.dtype == dtype and source.flags.c_contiguous):
            source, index = column.take(dtype), np.arange(rows.size)  # which converts fewer rows
        source = Column(source).take(dtype)
        longest = int(blocks.bounds[port.axis][..., -1].max())
        copy = np.empty((threads, aligned(longest * port.stride) + 8 * WORDS_APART), np.uint8)
    starts = _compact(blocks.starts[port.name], "int64", 2)
    found = {"data": source, "data starts": starts, "index": index, "copy": copy}
    return found | {"lanes": np.array([lanes], np.int64)}


def _compact(array: Array, dtype: DType, axes: int) -> Array:
    """Contiguous, with length 1 along any of its first `axes` that it merely repeats along."""
    if 0 in array.strides[:axes]:
        array = array[tuple(slice(None if stride else 1) for stride in array.strides[:axes])]
    return np.ascontiguousarray(array, dtype)


def _total_rows(bounds: Array, steps: Array) -> int:
    rows = bounds[..., -1]
    return int(rows.sum()) * steps.size // max(rows.size, 1)
