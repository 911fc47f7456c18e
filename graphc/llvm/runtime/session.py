"""A compiled program, and the sessions that hold its memory and call it."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping

import numpy as np

from graphc.interrupts import ensuring
from graphc.ir.leaves import EXAMPLES, Constant
from graphc.ir.node import Array
from graphc.ir.program import Block, Borrow
from graphc.limits import memory_limit
from graphc.llvm.plan.memory import Status, Word
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import borrowing, jit
from graphc.llvm.runtime.buffers import View, address_of, aligned_bytes
from graphc.llvm.runtime.governor import Governor
from graphc.llvm.runtime.pool import most_threads, shared_pool

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Poll = ctypes.CFUNCTYPE(ctypes.c_int64)
_STEP, _STOP, _COUNTDOWN, _THREADS = map(int, (Word.STEP, Word.STOP, Word.COUNTDOWN, Word.THREADS))
_FIRST_COUNTDOWN, _LONGEST_COUNTDOWN = 16, 1 << 14
"""Ticks. A call starts low, since nothing is known yet of how long its ticks take."""
_POLL_SECONDS = 0.02
"""Between looks for Ctrl-C. The countdown grows or shrinks to last so long."""
_WAKING_CYCLES = 400_000
"""A shorter call would lose more to the Python that manages threads than they save."""
_CYCLES_TO_READ_A_BYTE = 0.1
"""Of a product's weight, which a step on few examples spends most of its time waiting for."""


class NativeProgram:
    """The `Executable` of LLVM mode. Its plan's `memory` says what its sessions must hold."""

    def __init__(self, plan: StepPlan, library: jit.Library) -> None:
        self.schedule, self.memory = plan.schedule, plan.memory
        self.uses_threads, self._is_linear = plan.uses_threads, plan.is_linear
        self.is_open_ended, self.trusted_weights = plan.is_open_ended, plan.trusted_weights
        self._ragged_axes = [axis for axis in self.memory.bounds if axis != EXAMPLES]
        self._example_cycles = plan.cycles / plan.examples
        weights = [buffer for buffer in self.schedule.variables.values() if buffer.panels]
        self._step_cycles = _CYCLES_TO_READ_A_BYTE * sum(weight.row_bytes for weight in weights)
        self.governor = Governor()
        self.ports = [
            (word, port.role, port.name, port.axis, np.dtype(port.buffer.dtype), port.stride)
            for port, word in self.memory.arrays.items()
        ]
        self._library, self.address = library, library["run"]
        self.entry = _Entry(self.address)

    def is_brief(self, steps: int, bounds: Mapping[str, Array]) -> bool:
        """Whether a call is too short for threads. `bounds` cuts each axis's rows into steps."""
        if not self._is_linear:
            return False
        examples = bounds[EXAMPLES].item(-1)
        for axis in self._ragged_axes:
            examples = max(examples, bounds[axis].item(-1) / ROWS_PER_EXAMPLE)
        return bool(self._step_cycles * steps + self._example_cycles * examples <= _WAKING_CYCLES)

    def cycles(self, steps: int, rows: Mapping[str, int]) -> float:
        """A guess for steps with so many rows in all. It is infinite if only the run can tell."""
        if not self._is_linear:
            return math.inf
        examples = max([rows[EXAMPLES], *(rows[x] / ROWS_PER_EXAMPLE for x in self._ragged_axes)])
        return self._step_cycles * steps + self._example_cycles * examples

    def start(self) -> NativeSession:
        return NativeSession(self)


def threads_worth(cycles: float) -> int:
    """How many repay their waking, if they share so much work."""
    if cycles <= _WAKING_CYCLES:
        return 1
    return math.ceil(min(cycles / max(_WAKING_CYCLES, 1), most_threads()))


def _watch_signals(
    caught: list[BaseException], attend: Callable[[], object]
) -> Generator[int, None, None]:
    """Long calls resume this now and then, which lets Python run its signal handlers and `attend`.

    It is a generator so that it is already inside `try` when either raises. It stops the call as
    soon as anything is `caught`, by this thread or another.
    """
    countdown, last = _FIRST_COUNTDOWN, time.perf_counter()
    try:
        yield countdown
        while not caught:
            attend()
            before, last = last, time.perf_counter()
            is_early = last - before < _POLL_SECONDS
            countdown = min(2 * countdown, _LONGEST_COUNTDOWN) if is_early else countdown // 4 + 1
            yield countdown
    except GeneratorExit:
        raise
    except BaseException as error:
        caught.append(error)
    yield 0


class NativeSession:
    """The fixed block and the arena of one program, and the calls of its code on them."""

    def __init__(self, program: NativeProgram) -> None:
        self._program = program
        plan = program.memory
        self._block = aligned_bytes(plan.header + plan.size)
        self._address = ctypes.c_void_p(self._block.ctypes.data)
        self._words = self._block[: plan.header].data.cast("q")
        self._words[_THREADS] = 1
        for port, word in plan.strides.items():
            self._words[word] = port.stride
        self._arena = aligned_bytes(0)
        self._bound: dict[int, Array] = {}
        """The arrays whose addresses the block holds, by word."""
        self._steps = 0
        self._bounds: Mapping[str, Array] = {}

        memory, schedule = self._block[plan.header :], program.schedule
        self._variables = {
            name: View(buffer, memory[plan.offsets[buffer] :])
            for name, buffer in schedule.variables.items()
        }
        for node, buffer in schedule.constants.items():
            assert isinstance(node.op, Constant)
            View(buffer, memory[plan.offsets[buffer] :]).write(node.op.array)

        self._finite: dict[str, bool] = {}
        self._caught: list[BaseException] = []
        self._poll: object = None

    def _watch(
        self, caught: list[BaseException], attend: Callable[[], object] = lambda: None
    ) -> Generator[int, None, None]:
        watcher = _watch_signals(caught, attend)
        next(watcher)
        poll = _Poll(watcher.__next__)
        self._words[Word.POLL] = ctypes.cast(poll, ctypes.c_void_p).value or 0
        self._poll = poll
        return watcher

    @property
    def completed(self) -> int:
        return self._words[_STEP]

    def rewind(self) -> None:
        self._words[_STEP] = 0

    def write(self, variables: Mapping[str, Array]) -> None:
        for name, array in variables.items():
            if view := self._variables.get(name):
                view.write(array)
            if name in self._program.trusted_weights:
                self._finite[name] = bool(np.isfinite(array).all())
                self._words[Word.FINITE] = all(self._finite.values())

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return {name: self._variables[name].read() for name in names}

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        try:
            self.bind(block, outputs)()
        finally:
            self._bound = {}

    def bind(self, block: Block, outputs: Mapping[str, Array]) -> Callable[[], object]:
        words, self._bound = self._words, {}
        rows: dict[str | None, int] = {None: block.steps}
        for axis, word in self._program.memory.bounds.items():
            edges = np.ascontiguousarray(block.bounds[axis], np.int64)
            assert len(edges) == block.steps + 1, axis
            words[word], rows[axis] = address_of(edges), edges.item(block.steps)
            self._bound[word] = edges
        for word, role, name, along, dtype, stride in self._program.ports:
            if role == "data":
                array = block.data[name].take(dtype)
            elif role == "step":
                array = np.ascontiguousarray(block.scalars[name], dtype)
            else:
                array = outputs[name]
            assert array.flags.c_contiguous and array.dtype == dtype, name
            assert array.nbytes >= rows[along] * stride, name
            words[word] = address_of(array)
            self._bound[word] = array
        self._steps, self._bounds = block.steps, block.bounds
        return self._take_block

    def _take_block(self) -> None:
        self._words[_STOP] = self._steps
        if self._program.uses_threads and not self._program.is_brief(self._steps, self._bounds):
            return self._call_with_threads()
        return self._call()

    def borrower(self, inputs: Mapping[str, tuple[str, Array]]) -> Borrow | None:
        if self._program.is_open_ended or not self._program.is_brief(self._steps, self._bounds):
            return None
        arrays, block = self._program.memory.arrays, self._block.ctypes.data
        words = {port.name: word for port, word in arrays.items() if port.role == "data"}
        places = {
            key: (row, block + 8 * words.get(column, Word.UNREAD))
            for key, (column, row) in inputs.items()
        }
        return borrowing.borrower(self._program.address, block, places)

    def _call_with_threads(self) -> None:
        words, pool, governor = self._words, shared_pool(), self._program.governor
        words[Word.POOL], words[Word.DISPATCH] = pool.address, pool.dispatch
        words[_STEP] = words[_STOP] = 0

        def take_steps() -> None:
            """Until the governor changes its mind."""
            with_threads = governor.with_threads
            words[_THREADS] = pool.acquire(self) if with_threads else 1
            if with_threads and words[_THREADS] == 1:  # none to be had, so nothing to time
                words[_STOP] = self._steps
                return self._call(words[_STEP])
            while governor.with_threads == with_threads and self._has_steps_left():
                self._take_slice(governor)

        def release() -> None:
            words[_THREADS] = 1
            pool.release(self)

        while self._has_steps_left():
            ensuring(take_steps, release)

    def _has_steps_left(self) -> bool:
        """A halt leaves a slice unfinished."""
        return self._words[_STEP] == self._words[_STOP] < self._steps

    def _take_slice(self, governor: Governor) -> None:
        first, began = self._words[_STEP], time.perf_counter()
        self._words[_STOP] = stop = min(first + governor.steps_in_slice(), self._steps)
        self._call(first)
        if self._words[_STEP] == stop:
            edges = [self._bound[word] for word in self._program.memory.bounds.values()]
            rows = sum(x.item(stop) - x.item(first) for x in edges)
            governor.record(time.perf_counter() - began, stop - first, rows)

    def _call(self, first: int = 0) -> None:
        words = self._words
        words[_STEP], words[_COUNTDOWN] = first, _FIRST_COUNTDOWN
        if self._program.is_open_ended and self._poll is None:
            self._watch(self._caught)
        while status := self._program.entry(self._address):
            if status == Status.HALTED:
                return
            if status == Status.INTERRUPTED:
                self._poll = None
                raise self._caught.pop()
            self._grow(words[Word.TOP])

    def _grow(self, needed: int) -> None:
        """The step stopped at its first shortfall, so it is likely to want a good deal more."""
        self._words[Word.CAPACITY], self._arena = 0, aligned_bytes(0)
        self._arena = aligned_bytes(max(min(4 * needed, memory_limit() // 2), needed, 1 << 16))
        self._words[Word.ARENA] = self._arena.ctypes.data
        self._words[Word.CAPACITY] = self._arena.size
