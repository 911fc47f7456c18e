"""Emits the step function: what lies between kernels, such as loops, allocations and tasks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from graphc.llvm.emit.attention import attention_cycles, attention_function
from graphc.llvm.emit.builder import Count, Function, Module, Value
from graphc.llvm.emit.evaluate import Evaluator
from graphc.llvm.emit.functions import LONGEST_FUNCTION, KernelFunctions, emitter_for
from graphc.llvm.emit.pool import flushing_subnormals
from graphc.llvm.emit.routines import ROUTINES
from graphc.llvm.emit.skipping import SkippingEmitter
from graphc.llvm.emit.small_loops import burst_function, recurrence_function
from graphc.llvm.plan.attention import Attend
from graphc.llvm.plan.cost import TASK_CYCLES
from graphc.llvm.plan.formulas import Buffer
from graphc.llvm.plan.machine import LINE_BYTES
from graphc.llvm.plan.memory import ALIGNMENT, Status, Word
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.parallel_loops import Threading
from graphc.llvm.plan.statements import (
    Burst,
    Halt,
    Kernel,
    ParallelLoops,
    Recurrence,
    Repeat,
    Routine,
    Statement,
)
from graphc.llvm.plan.step import StepPlan

_BYTES_PER_TICK = 1024
"""To fill so much of the arena takes about as long as the shortest round does."""
_STEPS_AHEAD = 3
"""So many of the shortest steps take as long as a line does to come from memory."""
_CYCLES_PER_TICK = 256
"""Of a burst, or of attention. The longest countdown then lasts about a millisecond."""


def step_module(plan: StepPlan) -> Module:
    """Its one entry point, `run`, takes the fixed block and loops over the steps in its words."""
    steps = _Emitter(KernelFunctions(plan))
    steps.take_steps()
    name, fn = steps.module.define(steps.fn, "steps"), Function(steps.module, ["ptr"], "i64")
    with flushing_subnormals(fn):
        status = fn.call(name, fn.parameters, "i64")
    fn.leave(status)
    steps.module.define(fn, "run", export=True)
    return steps.module


class _Emitter:
    """Writes a function whose only state is the fixed block, so statements can be split off freely.

    In a loop that runs beside others, `own_words` sends some of the words to the loop's own copies.
    """

    def __init__(
        self,
        kernels: KernelFunctions,
        extra: Sequence[str] = (),
        returns: str = "i64",
        own_words: Mapping[int, int] | None = None,
    ) -> None:
        self.kernels, self.plan, self.module = kernels, kernels.plan, kernels.module
        self.memory, self.own_words = self.plan.memory, own_words or {}
        self.fn = Function(self.module, ["ptr noalias", *extra], returns)
        self.block = self.fn.parameters[0]

    def get(self, word: int, kind: str = "i64") -> Value:
        return self.block.at(8 * self.own_words.get(word, word)).load(kind)

    def set(self, word: int, value: Count) -> None:
        self.block.at(8 * self.own_words.get(word, word)).store(self.fn.constant(value, "i64"))

    def pointer(self, buffer: Buffer) -> Value:
        if buffer in self.memory.pointers:
            return self.get(self.memory.pointers[buffer], "ptr")
        return self.block.at(self.memory.header + self.memory.offsets[buffer])

    def evaluator(self) -> Evaluator:
        return Evaluator(self.fn, self.pointer, self.plan.machine.lanes)

    def leave_if(self, condition: Value, status: Count) -> None:
        with self.fn.when(condition):
            self.fn.leave(status)

    def take_steps(self) -> None:
        for step in self.fn.range(self.get(Word.STEP), self.get(Word.STOP)):
            self.point_at(step)
            self.set(Word.TOP, 0)
            self.statements(self.plan.schedule.statements)
            self.set(Word.STEP, step + 1)
            if self.plan.is_open_ended:
                with self.fn.when(step + 1 < self.get(Word.STOP)):  # or Python is next anyway
                    self.count_down(self.get(Word.TOP))
        self.fn.leave(Status.DONE)

    def point_at(self, step: Count) -> None:
        """Slice the minibatch out of each of the caller's arrays, without copying it."""
        schedule, memory = self.plan.schedule, self.memory
        starts, counts = {}, {}
        for axis, word in memory.bounds.items():
            edge = self.get(word, "ptr").at(step, "i64")
            starts[axis] = edge.load("i64")
            counts[axis] = edge.at(1, "i64").load("i64") - starts[axis]
        for axis, buffer in schedule.sizes.items():
            self.pointer(buffer).store(counts[axis])
        for port in schedule.ports:
            first = step if port.axis is None else starts[port.axis]
            stride = self.get(memory.strides[port]) if port in memory.strides else port.stride
            start = self.get(memory.arrays[port], "ptr").at(first * stride)
            if port.axis and port.role == "data":
                blank = self.block.at(memory.header + memory.blank_row)
                start = counts[port.axis].eq(0).select(blank, start)
            if self.plan.lanes and port.role == "output" and port.axis is None:
                for offset in range(0, port.stride, LINE_BYTES):  # other groups' lie in between
                    start.at(stride * _STEPS_AHEAD + offset).prefetch()
            self.set(memory.pointers[port.buffer], start)

    def statements(self, statements: Sequence[Statement]) -> None:
        if len(statements) <= LONGEST_FUNCTION:
            for statement in statements:
                for buffer in self.memory.allocations.get(statement, ()):
                    self.allocate(buffer)
                self.statement(statement)
            return
        size = max(LONGEST_FUNCTION, -(-len(statements) // LONGEST_FUNCTION))
        for start in range(0, len(statements), size):
            with self.apart("part") as inner:
                inner.statements(statements[start : start + size])

    @contextmanager
    def apart(self, name: str) -> Iterator[_Emitter]:
        """A function of its own, which is called here."""
        inner = _Emitter(self.kernels, own_words=self.own_words)
        yield inner
        inner.fn.leave(Status.DONE)
        status = self.fn.call(self.module.define(inner.fn, name), [self.block], "i64")
        self.leave_if(status.ne(Status.DONE), status)

    def allocate(self, buffer: Buffer) -> None:
        """If the arena is too small the step is taken again: it has changed no variable yet."""
        assert buffer.rows is not None
        callee = _Emitter(self.kernels, ["i64"] * 3, "i1", self.own_words)
        _, word, rows, row_bytes = callee.fn.parameters
        start = callee.get(Word.TOP)
        top = (start + rows.at_least(1) * row_bytes + (ALIGNMENT - 1)) & -ALIGNMENT
        callee.set(Word.TOP, top)
        callee.leave_if(top > callee.get(Word.CAPACITY), True)
        address = callee.get(Word.ARENA, "ptr").at(start)
        callee.block.at(word, "i64").store(address)
        with callee.fn.when(rows.eq(0)):  # see `Gather`: this row may be read, even as an index
            zero, volatile = callee.fn.constant(0, "i8"), callee.fn.constant(0, "i1")
            callee.fn.call("llvm.memset.p0.i64", [address, zero, row_bytes, volatile])
        callee.fn.leave(False)
        sizes = [
            self.memory.pointers[buffer],
            self.evaluator().count(buffer.rows),
            buffer.row_bytes,
        ]
        is_full = self.fn.call(
            self.module.define(callee.fn, "allocate"), [self.block, *sizes], "i1"
        )
        self.leave_if(is_full, Status.ARENA_FULL)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Kernel():
                self.kernel(statement)
            case Attend():
                self.attend(statement)
            case Routine():
                pointers = [self.pointer(buffer) for buffer in statement.inputs + statement.writes]
                sizes = [self.evaluator().count(size) for size in statement.sizes]
                fn = Function(self.module, ["ptr"] * len(pointers) + ["i64"] * len(sizes))
                ROUTINES[statement.name](fn, *statement.options, *fn.parameters)
                self.fn.call(self.module.define(fn, statement.name), [*pointers, *sizes])
            case Recurrence():
                name = recurrence_function(self.module, statement, self.plan.machine.lanes)
                self.fn.call(name, [self.pointer(buffer) for buffer in statement.reads])
            case Burst():
                self.burst(statement)
            case Halt():
                self.leave_if(self.pointer(statement.reads[0]).load("i1"), Status.HALTED)
            case Repeat():
                with self.apart("loop") as inner:
                    inner.repeat(statement)
            case ParallelLoops() if threading := self.plan.threadings[statement]:
                with self.apart("loops") as inner:
                    inner.in_parallel(statement.loops, threading)
            case ParallelLoops():
                self.statements(statement.loops)

    def repeat(self, loop: Repeat) -> None:
        if loop.count is None:
            with self.fn.repeat() as go_on_if:
                go_on_if(self.pointer(loop.counter).load("i64") > 0)
                self.count_down(self.round(loop))
            return
        for _ in self.rounds(loop, 0):
            self.count_down(self.round(loop))

    def burst(self, loop: Burst) -> None:
        """Each thread runs the same task, which takes rows until none is left or time is up."""
        task = _Emitter(self.kernels, ["i64", "i64"], "void")
        name = burst_function(self.module, loop, self.plan.machine.lanes)
        task.fn.call(name, [task.pointer(buffer) for buffer in loop.reads])
        name = self.module.define(task.fn, "task")
        if loop.is_shared:
            threads = self.get(Word.THREADS).at_most(self.pointer(loop.queue.length).load("i64"))
            self.run_task(name, threads > 1, threads, threads)
        else:
            self.fn.call(name, [self.block, 0, 1])
        ticks = self.pointer(loop.queue.rounds).load("i64") * loop.cycles // _CYCLES_PER_TICK
        self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN) - ticks)

    def attend(self, statement: Attend) -> None:
        task = _Emitter(self.kernels, ["i64", "i64"], "void")
        name, (segments,) = attention_function(self.module, statement), statement.sizes
        arguments = [*map(task.pointer, statement.buffers), task.evaluator().count(segments)]
        task.fn.call(name, [*arguments, *task.fn.parameters[1:]])
        count, queries = map(self.evaluator().count, (segments, statement.inputs[0].shape[0]))
        cycles = attention_cycles(statement, self.pointer(statement.segments), count)
        self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN) - cycles // _CYCLES_PER_TICK)
        tasks = cycles // TASK_CYCLES
        is_shared = (tasks > 1) & (self.get(Word.THREADS) > 1)
        units = queries * statement.heads + 1
        self.run_task(self.module.define(task.fn, "task"), is_shared, units, tasks)

    def length(self, loop: Repeat) -> Count:
        assert loop.count is not None
        return self.evaluator().count(loop.count)

    def rounds(self, loop: Repeat, first: Count) -> Iterator[Count]:
        count = self.length(loop)
        for number in self.fn.range(first, count):
            counter = count - 1 - number if loop.reverse else number
            self.pointer(loop.counter).store(self.fn.constant(counter, "i64"))
            yield number

    def round(self, loop: Repeat) -> Value:
        """Returns how much of the arena it used."""
        top = self.get(Word.TOP)
        self.statements(loop.body)
        used = self.get(Word.TOP) - top
        self.set(Word.TOP, top)
        return used

    def in_parallel(self, loops: Sequence[Repeat], threading: Threading) -> None:
        """Each loop has a share of the arena, and all stop when it is time to poll."""
        fn, count, threads = self.fn, len(loops), self.get(Word.THREADS)
        work = fn.constant(0, "i64")
        for loop, cycles in zip(loops, threading.round_cycles, strict=True):
            work += self.length(loop) * cycles
        at_once = (threads > 1) & (threads <= threading.most_threads)
        at_once &= work >= threading.least_work

        copies, top = [self.memory.own_words[loop] for loop in loops], self.get(Word.TOP)
        share = (self.get(Word.CAPACITY) - top) // count & -ALIGNMENT
        for i, own in enumerate(copies):
            self.set(own[Word.STEP], 0)
            self.set(own[Word.TOP], top + share * i)
            self.set(own[Word.CAPACITY], top + share * (i + 1))
            self.set(own[Word.THREADS], at_once.select(1, threads))
        with fn.repeat() as go_on_if:
            for own in copies:
                self.set(own[Word.COUNTDOWN], self.get(Word.COUNTDOWN))
            self.run_task(self.loops_task(loops), at_once, count, count)
            for own in copies:
                shortfall = self.get(own[Word.TOP]) - self.get(own[Word.CAPACITY])
                with fn.when(shortfall > 0):  # a task has no status, but `allocate` left its TOP
                    self.set(Word.TOP, top + (share + shortfall) * count)
                    fn.leave(Status.ARENA_FULL)
                left = self.get(own[Word.COUNTDOWN])
                self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN).at_most(left))
            go_on_if(self.get(Word.COUNTDOWN) <= 0)
            self.poll()

    def loops_task(self, loops: Sequence[Repeat]) -> str:
        """Its units are the loops. Each goes on from its STEP until its countdown runs out."""
        task = _Emitter(self.kernels, ["i64", "i64"], "void")
        block, begin, end = task.fn.parameters
        for i, loop in enumerate(loops):
            inner = _Emitter(self.kernels, own_words=self.memory.own_words[loop])
            for number in inner.rounds(loop, inner.get(Word.STEP)):
                inner.tick(inner.round(loop))
                inner.set(Word.STEP, number + 1)
                inner.leave_if(inner.get(Word.COUNTDOWN) <= 0, Status.DONE)
            inner.fn.leave(Status.DONE)
            with task.fn.when((begin <= i) & (end > i)):
                task.fn.call(self.module.define(inner.fn, "loop"), [block], "i64")
        return self.module.define(task.fn, "task")

    def count_down(self, arena_bytes: Value) -> None:
        self.tick(arena_bytes)
        self.poll()

    def tick(self, arena_bytes: Value) -> None:
        """Memory stands for work, so that a poll is not late when rows suddenly become many."""
        self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN) - 1 - arena_bytes // _BYTES_PER_TICK)

    def poll(self) -> None:
        with self.fn.when(self.get(Word.COUNTDOWN) <= 0):
            self.set(Word.COUNTDOWN, self.fn.call(self.get(Word.POLL, "ptr"), [], "i64"))
            self.leave_if(self.get(Word.COUNTDOWN) <= 0, Status.INTERRUPTED)

    def kernel(self, kernel: Kernel) -> None:
        dense, *others = self.plan.nests[kernel]
        if not others:
            return self.launch(kernel, dense)
        sampler = SkippingEmitter(self.evaluator(), kernel, others[0])
        can_skip = sampler.is_sparse()
        if dense.is_shared:
            can_skip &= sampler.keeps_busy(self.get(Word.THREADS))
        if sampler.skipping.trusts_weights:
            can_skip &= self.get(Word.FINITE).ne(0)
        with self.fn.either(can_skip) as otherwise:
            self.launch(kernel, others[0])
            otherwise()
            return self.launch(kernel, dense)

    def launch(self, kernel: Kernel, nest: LoopNest) -> None:
        name = self.kernels.name(kernel, nest)
        if not nest.is_shared:
            self.fn.call(name, [self.pointer(buffer) for buffer in kernel.buffers])
            return
        task = _Emitter(self.kernels, ["i64", "i64"], "void")
        task.fn.call(name, [*map(task.pointer, kernel.buffers), *task.fn.parameters[1:]])
        emitter = emitter_for(self.evaluator(), kernel, nest)
        units = self.fn.constant(emitter.units(), "i64")
        tasks = units.at_most(emitter.cycles() // TASK_CYCLES)
        is_shared = (tasks > 1) & (self.get(Word.THREADS) > 1)
        self.run_task(self.module.define(task.fn, "task"), is_shared, units, tasks)

    def run_task(self, name: str, is_shared: Value, units: Count, tasks: Count) -> None:
        with self.fn.either(is_shared) as otherwise:
            job = [self.get(Word.POOL, "ptr"), self.fn.address_of(name), self.block]
            shares = [units, tasks, self.get(Word.THREADS)]
            self.fn.call(self.get(Word.DISPATCH, "ptr"), [*job, *shares])
            otherwise()
            self.fn.call(name, [self.block, 0, units])
