"""Emits the loop in which a thread takes members of an ensemble through a compiled step.

It is a module of its own, so that the step's code is the same as for one member alone.
"""

from __future__ import annotations

import math
from enum import IntEnum

from graphc.ir.arrays import fixed_size
from graphc.ir.elementwise import absolute, cast
from graphc.llvm.emit.builder import BYTES, KINDS, Count, Function, Local, Module, Value
from graphc.llvm.emit.evaluate import Evaluator
from graphc.llvm.emit.kernels import KernelEmitter
from graphc.llvm.plan.formulas import REDUCED_AXES, Buffer, Total, axes_for
from graphc.llvm.plan.machine import LINE_BYTES
from graphc.llvm.plan.memory import WORDS_APART, Status, Word
from graphc.llvm.plan.statements import Kernel, Port, Range, Store
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.plan.tiling import choose_nest


class JobWord(IntEnum):
    """What the threads of one call share."""

    NEXT = 0
    """The first member that no thread has taken."""
    THREADS = 1
    """How many have joined in. Each takes the count before it as its number."""
    STOP = WORDS_APART
    CHUNK = WORDS_APART + 1
    """How many members a thread takes at a time."""
    PASSES = WORDS_APART + 2
    RUN = WORDS_APART + 3
    ARRAYS = WORDS_APART + 4
    """For each: its address, and the bytes to the next member's, pass's and step's part."""


class MembersEmitter:
    """The entry point, `members`, takes a thread's own fixed block and the job.

    It calls POLL between passes, and when the arena is full, so that Python may grow it.
    """

    def __init__(self, plan: StepPlan, updated: list[str]) -> None:
        self._plan, self._memory = plan, plan.memory
        self.module = Module(plan.target, plan.machine.vector_bytes)
        self.arrays: dict[tuple[str, str], int] = {}
        """The job's first word for each array, by its role and name."""
        self._fn = fn = Function(self.module, ["ptr", "ptr"])
        self._block, self._job = fn.parameters
        stop, chunk = self._read(JobWord.STOP), self._read(JobWord.CHUNK)
        self._thread = self._job.at(JobWord.THREADS, "i64").fetch_add(1)
        self._staged = {
            port: [Local(fn.constant(-1, "i64")) for _ in range(2)] for port in plan.memory.arrays
        }
        """The first and the number of the rows that the thread last gathered."""
        is_first = Local(fn.constant(1, "i1"))
        self._set(Word.FINITE, 1)
        self._set(Word.COUNTDOWN, 1)
        with fn.repeat() as go_on_if:
            first = self._job.at(JobWord.NEXT, "i64").fetch_add(chunk)
            go_on_if(first < stop)
            for member in fn.range(first, (first + chunk).at_most(stop)):
                for name in plan.schedule.variables:
                    varies = self._stride("variable", name, 0).ne(0)
                    with fn.when(varies | is_first.get() | (name in updated)):
                        self._load(name, self._part("variable", name, member))
                is_first.set(0)
                self._part("completed", "", member).store(self._take_passes(member))
                for name in updated:
                    self._store(name, self._part("new", name, member))
        self.module.define(fn, "members", export=True)

    def _get(self, word: int, kind: str = "i64") -> Value:
        return self._block.at(word, "i64").load(kind)

    def _set(self, word: int, value: Count) -> None:
        self._block.at(word, "i64").store(self._fn.constant(value, "i64"))

    def _read(self, word: int, kind: str = "i64") -> Value:
        return self._job.at(word, "i64").load(kind)

    def _word(self, role: str, name: str) -> int:
        return self.arrays.setdefault((role, name), JobWord.ARRAYS + 4 * len(self.arrays))

    def _stride(self, role: str, name: str, axis: int) -> Value:
        return self._read(self._word(role, name) + 1 + axis)

    def _part(self, role: str, name: str, *index: Count) -> Value:
        """The address of a member's part of an array, or of its part for one pass."""
        address = self._read(self._word(role, name), "ptr")
        for axis, position in enumerate(index):
            address = address.at(self._stride(role, name, axis) * position)
        return address

    def _take_passes(self, member: Count) -> Value:
        """Returns how many steps were applied."""
        fn, completed = self._fn, Local(self._fn.constant(0, "i64"))
        number, status = Local(fn.constant(0, "i64")), Local(fn.constant(Status.DONE, "i64"))
        with fn.repeat() as go_on_if:
            go_on_if((number.get() < self._read(JobWord.PASSES)) & status.get().eq(Status.DONE))
            self._point_at(member, number.get())
            with fn.repeat() as try_again_if:
                status.set(fn.call(self._read(JobWord.RUN, "ptr"), [self._block], "i64"))
                try_again_if(status.get().eq(Status.ARENA_FULL))
                self._poll()
            with fn.when(status.get().eq(Status.INTERRUPTED)):
                fn.leave()
            completed.set(completed.get() + self._get(Word.STEP))
            self._set(Word.COUNTDOWN, self._get(Word.COUNTDOWN) - 1)
            with fn.when(self._get(Word.COUNTDOWN) <= 0):
                self._poll()
            number.set(number.get() + 1)
        return completed.get()

    def _point_at(self, *block: Count) -> None:
        self._set(Word.STEP, 0)
        self._set(Word.STOP, self._part("steps", "", *block).load("i64"))
        for axis, word in self._memory.bounds.items():
            self._set(word, self._part("bounds", axis, *block))
        for port, word in self._memory.arrays.items():
            if port.axis is None:
                self._set(word, self._part(port.role, port.name, *block))
                continue
            row = self._part(f"{port.role} starts", port.name, *block).load("i64")
            self._set(word, self._part(port.role, port.name).at(row * port.stride))
            if port.role == "data":
                lanes = self._part("lanes", port.name).load("i64")
                with self._fn.when(lanes > 0):
                    self._set(word, self._gathered(port, row, lanes))
        for port, word in self._memory.strides.items():
            self._set(word, self._stride(port.role, port.name, 2))

    def _gathered(self, port: Port, first: Value, lanes: Value) -> Value:
        """The thread's own copy of a pass's rows, which the column lists by index."""
        assert port.axis is not None
        bounds = self._get(self._memory.bounds[port.axis], "ptr")
        count, was = bounds.at(self._get(Word.STOP), "i64").load("i64"), self._staged[port]
        copy, source = self._part("copy", port.name, self._thread), self._part("data", port.name)
        with self._fn.when(was[0].get().ne(first) | was[1].get().ne(count)):
            index = self._part("index", port.name).at(first * lanes, "i64")
            gather = _gather(self.module, KINDS[port.buffer.dtype])
            self._fn.call(gather, [copy, source, index, count, lanes, port.stride // lanes])
            was[0].set(first)
            was[1].set(count)
        return copy

    def _poll(self) -> None:
        self._set(Word.COUNTDOWN, self._fn.call(self._get(Word.POLL, "ptr"), [], "i64"))
        with self._fn.when(self._get(Word.COUNTDOWN) <= 0):
            self._fn.leave()

    def _variable(self, name: str) -> tuple[Buffer, Value, Buffer]:
        """Its buffer and address in the fixed block, and a buffer like the caller's array."""
        inner = self._plan.schedule.variables[name]
        address = self._block.at(self._memory.header + self._memory.offsets[inner])
        return inner, address, Buffer("outer", inner.dtype, inner.shape)

    def _load(self, name: str, source: Value) -> None:
        inner, address, outer = self._variable(name)
        self._call(_copy(outer, inner), {outer: source, inner: address})
        if (
            name in self._plan.trusted_weights
        ):  # once it is cleared, all members' products are dense
            flag, finite = Buffer("finite", "int64", ()), self._block.at(Word.FINITE, "i64")
            self._call(_check(outer, flag), {outer: source, flag: finite})

    def _store(self, name: str, target: Value) -> None:
        inner, address, outer = self._variable(name)
        self._call(_copy(inner, outer), {outer: target, inner: address})

    def _call(self, kernel: Kernel, addresses: dict[Buffer, Value]) -> None:
        machine, fn = self._plan.machine, Function(self.module, ["ptr noalias"] * len(addresses))
        pointer = dict(zip(addresses, fn.parameters, strict=True)).__getitem__
        entry = Evaluator(fn, pointer, machine.lanes)
        emitter = KernelEmitter(entry, kernel, choose_nest(kernel, machine))
        emitter.emit(0, emitter.units())
        self._fn.call(self.module.define(fn, "variable"), list(addresses.values()))


def _gather(module: Module, kind: str) -> str:
    """Each row of the copy interleaves the elements of `lanes` rows of the source."""
    fn = Function(module, ["ptr noalias"] * 3 + ["i64"] * 3)
    copy, source, index, count, lanes, row_bytes = fn.parameters
    with fn.either(lanes.eq(1) & (row_bytes >= LINE_BYTES)) as otherwise:
        for row in fn.range(0, count):
            start = source.at(index.at(row, "i64").load("i64") * row_bytes)
            sizes = [row_bytes, fn.constant(False, "i1")]
            fn.call("llvm.memcpy.p0.p0.i64", [copy.at(row_bytes * row), start, *sizes])
        otherwise()
        for row in fn.range(0, count):
            for offset in fn.range(0, row_bytes, BYTES[kind]):
                target = copy.at((row_bytes * row + offset) * lanes)
                for lane in fn.range(0, lanes):
                    start = index.at(lanes * row + lane, "i64").load("i64") * row_bytes
                    target.at(lane, kind).store(source.at(start + offset).load(kind))
    return module.define(fn, "gather")


def _ranges(buffer: Buffer) -> tuple[Range, ...]:
    return tuple(Range(0, dim, fixed_size([dim])) for dim in buffer.shape if dim != 1)


def _copy(source: Buffer, target: Buffer) -> Kernel:
    index = axes_for(source.shape)
    return Kernel(_ranges(source), (), [Store(target[index], source[index])])


def _check(weight: Buffer, flag: Buffer) -> Kernel:
    """Clears the flag unless the weight is finite."""
    is_finite = absolute(weight[axes_for(weight.shape, REDUCED_AXES)]) < math.inf
    all_are = Total("min")(cast(is_finite, weight.dtype))
    return Kernel((), _ranges(weight), [Store(flag[()], cast(all_are, "int64"), "min")])
