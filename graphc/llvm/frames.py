"""Emits what lies between kernels: steps, loops, allocations and the calls of threads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from graphc.llvm.builder import Count, Function, Value
from graphc.llvm.evaluate import Evaluator
from graphc.llvm.formulas import Buffer
from graphc.llvm.memory import ALIGNMENT, Status, Word
from graphc.llvm.routines import ROUTINES
from graphc.llvm.sharing import TASK_CYCLES
from graphc.llvm.skipping import SkippingEmitter
from graphc.llvm.statements import (
    Halt,
    Kernel,
    Repeat,
    Routine,
    SideBySide,
    Statement,
)
from graphc.llvm.strands import StrandPlan
from graphc.llvm.tiling import Plan

if TYPE_CHECKING:
    from graphc.llvm.codegen import Codegen

_BYTES_PER_TICK = 1024
LONGEST_FUNCTION = 48
"""Statements. LLVM's time grows faster than a function's length."""


class Frame:
    """A function whose only state is the fixed block, so statements can be split off freely.

    In a loop that runs beside others, `own_words` sends some of the words to the loop's own copies.
    """

    def __init__(
        self,
        codegen: Codegen,
        extra: Sequence[str] = (),
        returns: str = "i64",
        own_words: Mapping[int, int] | None = None,
    ) -> None:
        self.codegen, self.memory, self.own_words = codegen, codegen.memory, own_words or {}
        self.fn = Function(codegen.module, ["ptr noalias", *extra], returns)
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
        return Evaluator(self.fn, self.pointer, self.codegen.schedule.machine.lanes)

    def leave_if(self, condition: Value, status: Count) -> None:
        with self.fn.when(condition):
            self.fn.leave(status)

    def take_steps(self) -> None:
        for step in self.fn.range(self.get(Word.STEP), self.get(Word.STOP)):
            self.point_at(step)
            self.set(Word.TOP, 0)
            self.statements(self.codegen.schedule.statements)
            self.set(Word.STEP, step + 1)
            if self.codegen.is_open_ended:
                with self.fn.when(step + 1 < self.get(Word.STOP)):  # or Python is next anyway
                    self.count_down(self.get(Word.TOP))
        self.fn.leave(Status.DONE)

    def point_at(self, step: Count) -> None:
        """Slice the minibatch out of each of the caller's arrays, without copying it."""
        schedule, memory = self.codegen.schedule, self.memory
        starts, counts = {}, {}
        for axis, word in memory.bounds.items():
            edge = self.get(word, "ptr").at(step, "i64")
            starts[axis] = edge.load("i64")
            counts[axis] = edge.at(1, "i64").load("i64") - starts[axis]
        for axis, buffer in schedule.sizes.items():
            self.pointer(buffer).store(counts[axis])
        for port in schedule.ports:
            first = step if port.axis is None else starts[port.axis]
            start = self.get(memory.arrays[port], "ptr").at(first * port.stride)
            if port.axis and port.role == "data":
                blank = self.block.at(memory.header + memory.blank_row)
                start = counts[port.axis].eq(0).select(blank, start)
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
            with self.apart("part") as frame:
                frame.statements(statements[start : start + size])

    @contextmanager
    def apart(self, name: str) -> Iterator[Frame]:
        """A function of its own, which is called here."""
        frame = Frame(self.codegen, own_words=self.own_words)
        yield frame
        frame.fn.leave(Status.DONE)
        status = self.fn.call(self.codegen.module.define(frame.fn, name), [self.block], "i64")
        self.leave_if(status.ne(Status.DONE), status)

    def allocate(self, buffer: Buffer) -> None:
        """If the arena is too small the step is taken again: it has changed no variable yet."""
        assert buffer.rows is not None
        module = self.codegen.module
        callee = Frame(self.codegen, ["i64"] * 3, "i1", self.own_words)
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
        is_full = self.fn.call(module.define(callee.fn, "allocate"), [self.block, *sizes], "i1")
        self.leave_if(is_full, Status.ARENA_FULL)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Kernel():
                self.kernel(statement)
            case Routine():
                pointers = [self.pointer(buffer) for buffer in statement.inputs + statement.writes]
                sizes = [self.evaluator().count(size) for size in statement.sizes]
                fn = Function(self.codegen.module, ["ptr"] * len(pointers) + ["i64"] * len(sizes))
                ROUTINES[statement.name](fn, *fn.parameters)
                self.fn.call(self.codegen.module.define(fn, statement.name), [*pointers, *sizes])
            case Halt():
                self.leave_if(self.pointer(statement.reads[0]).load("i1"), Status.HALTED)
            case Repeat():
                with self.apart("loop") as frame:
                    frame.repeat(statement)
            case SideBySide() if plan := self.codegen.strand_plans[statement]:
                with self.apart("loops") as frame:
                    frame.side_by_side(statement.loops, plan)
            case SideBySide():
                self.statements(statement.loops)

    def repeat(self, loop: Repeat) -> None:
        if loop.count is None:
            with self.fn.repeat() as go_on_if:
                go_on_if(self.pointer(loop.counter).load("i64") > 0)
                self.count_down(self.round(loop))
            return
        for _ in self.rounds(loop, 0):
            self.count_down(self.round(loop))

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

    def side_by_side(self, loops: Sequence[Repeat], plan: StrandPlan) -> None:
        """Each loop has a share of the arena, and all stop when it is time to poll."""
        fn, count, threads = self.fn, len(loops), self.get(Word.THREADS)
        work = fn.constant(0, "i64")
        for loop, cycles in zip(loops, plan.round_cycles, strict=True):
            work += self.length(loop) * cycles
        at_once = (threads > 1) & (threads <= plan.most_threads) & (work >= plan.least_work)

        strands, top = [self.memory.strands[loop] for loop in loops], self.get(Word.TOP)
        share = (self.get(Word.CAPACITY) - top) // count & -ALIGNMENT
        for i, own in enumerate(strands):
            self.set(own[Word.STEP], 0)
            self.set(own[Word.TOP], top + share * i)
            self.set(own[Word.CAPACITY], top + share * (i + 1))
            self.set(own[Word.THREADS], at_once.select(1, threads))
        with fn.repeat() as go_on_if:
            for own in strands:
                self.set(own[Word.COUNTDOWN], self.get(Word.COUNTDOWN))
            self.run_task(self.strands_task(loops), at_once, count, count)
            for own in strands:
                shortfall = self.get(own[Word.TOP]) - self.get(own[Word.CAPACITY])
                with fn.when(shortfall > 0):  # a task has no status, but `allocate` left its TOP
                    self.set(Word.TOP, top + (share + shortfall) * count)
                    fn.leave(Status.ARENA_FULL)
                left = self.get(own[Word.COUNTDOWN])
                self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN).at_most(left))
            go_on_if(self.get(Word.COUNTDOWN) <= 0)
            self.poll()

    def strands_task(self, loops: Sequence[Repeat]) -> str:
        """Its units are the loops. Each goes on from its STEP until its countdown runs out."""
        module, task = self.codegen.module, Frame(self.codegen, ["i64", "i64"], "void")
        block, begin, end = task.fn.parameters
        for i, loop in enumerate(loops):
            strand = Frame(self.codegen, own_words=self.memory.strands[loop])
            for number in strand.rounds(loop, strand.get(Word.STEP)):
                strand.tick(strand.round(loop))
                strand.set(Word.STEP, number + 1)
                strand.leave_if(strand.get(Word.COUNTDOWN) <= 0, Status.DONE)
            strand.fn.leave(Status.DONE)
            with task.fn.when((begin <= i) & (end > i)):
                task.fn.call(module.define(strand.fn, "strand"), [block], "i64")
        return module.define(task.fn, "task")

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
        dense, sparse = self.codegen.plans[kernel], self.codegen.sparse_plans.get(kernel)
        if sparse is None:
            return self.launch(kernel, dense)
        sampler = SkippingEmitter(self.fn, kernel, sparse, self.pointer, sparse.lanes)
        can_skip = sampler.is_sparse()
        if dense.is_shared:
            can_skip &= sampler.keeps_busy(self.get(Word.THREADS))
        if sparse.trusts_weights:
            can_skip &= self.get(Word.FINITE).ne(0)
        with self.fn.either(can_skip) as otherwise:
            self.launch(kernel, sparse)
            otherwise()
            return self.launch(kernel, dense)

    def launch(self, kernel: Kernel, plan: Plan) -> None:
        codegen = self.codegen
        name, buffers = codegen.function(kernel, plan), kernel.buffers
        if not plan.is_shared:
            self.fn.call(name, [self.pointer(buffer) for buffer in buffers])
            return
        task = Frame(codegen, ["i64", "i64"], "void")
        task.fn.call(name, [*map(task.pointer, buffers), *task.fn.parameters[1:]])
        task_name = codegen.module.define(task.fn, "task")

        emitter = codegen.emitter(self.fn, kernel, plan, self.pointer)
        threads = self.get(Word.THREADS)
        most = self.fn.constant(emitter.most_tasks(threads), "i64")
        tasks = most.at_most(plan.tasks or emitter.cycles() // TASK_CYCLES)
        self.run_task(task_name, (tasks > 1) & (threads > 1), emitter.units(), tasks)

    def run_task(self, name: str, is_shared: Value, units: Count, tasks: Count) -> None:
        self.codegen.uses_threads = True
        with self.fn.either(is_shared) as otherwise:
            job = [self.get(Word.POOL, "ptr"), self.fn.address_of(name), self.block]
            shares = [units, tasks, self.get(Word.THREADS)]
            self.fn.call(self.get(Word.DISPATCH, "ptr"), [*job, *shares])
            otherwise()
            self.fn.call(name, [self.block, 0, units])
