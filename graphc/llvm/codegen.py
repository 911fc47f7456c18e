"""Emits a schedule as a module with one entry point, `run`, which loops over a block's steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from graphc.ir.leaves import EXAMPLES
from graphc.llvm.builder import Count, Function, Module, Value
from graphc.llvm.evaluate import Evaluator
from graphc.llvm.formulas import Buffer, buffer_of
from graphc.llvm.kernels import KernelEmitter
from graphc.llvm.memory import ALIGNMENT, MemoryPlan, Status, Word
from graphc.llvm.routines import ROUTINES
from graphc.llvm.runtime import flushing_subnormals
from graphc.llvm.sharing import TASK_CYCLES, share, shared_if_long
from graphc.llvm.skipping import SkippingEmitter
from graphc.llvm.sparsity import SparsePlan, plan_sparse
from graphc.llvm.statements import Halt, Kernel, Repeat, Routine, Schedule, Statement, flatten
from graphc.llvm.target import Target
from graphc.llvm.tiling import Plan, plan_kernel

_STRAIGHT_LINE_CYCLES = 1500
"""A step that is quicker than this has its kernels inlined."""
_BYTES_PER_TICK = 1024
_LONGEST_FUNCTION = 48
"""Statements. LLVM's time grows faster than a function's length."""


def _plans(kernel: Kernel, schedule: Schedule) -> tuple[Plan, SparsePlan | None]:
    """Where there are two, they add in the same order, so that either gives the same bits."""
    dense = plan_kernel(kernel, schedule.machine)
    sparse = plan_sparse(kernel, dense, schedule.machine, schedule.fixed_weights)
    if sparse is None:
        return dense, None
    return replace(dense, in_order=True), replace(sparse, is_shared=shared_if_long(kernel, sparse))


class Codegen:
    def __init__(self, schedule: Schedule, memory: MemoryPlan, target: Target) -> None:
        self.schedule, self.memory = schedule, memory
        kernels = [part for part in flatten(schedule.statements) if isinstance(part, Kernel)]
        firsts: dict[Hashable, Kernel] = {}
        fixed = schedule.fixed_weights
        self._first_like = {
            k: firsts.setdefault((k.signature(), *(b in fixed for b in k.buffers)), k)
            for k in kernels
        }
        self._functions: dict[tuple[Kernel, Plan], str] = {}
        plans = {kernel: _plans(kernel, schedule) for kernel in firsts.values()}
        self.plans = share({k: plans[first][0] for k, first in self._first_like.items()}, schedule)
        self.sparse_plans = {k: plan for k in kernels if (plan := plans[self._first_like[k]][1])}
        self.cycles = sum(plan.cycles + 10 for plan in self.plans.values())
        self.inline = self.cycles < _STRAIGHT_LINE_CYCLES and len(kernels) <= _LONGEST_FUNCTION
        self.uses_threads = False
        has_loops = any(isinstance(statement, Repeat) for statement in schedule.statements)
        self.is_open_ended = has_loops or bool(memory.bounds.keys() - {EXAMPLES})
        """Whether the data decides how long a step takes."""
        is_fine_grained = has_loops or self.cycles <= TASK_CYCLES * len(kernels)
        self.module = Module(target, is_fine_grained=is_fine_grained)

        steps = _Frame(self)
        steps.take_steps()
        name = self.module.define(steps.fn, "steps")
        fn = Function(self.module, ["ptr"], "i64")
        with flushing_subnormals(fn):
            status = fn.call(name, fn.parameters, "i64")
        fn.leave(status)
        self.module.define(fn, "run", export=True)

    @property
    def trusted_weights(self) -> set[str]:
        """Those that `Word.FINITE` must answer for."""
        fixed = self.schedule.fixed_weights
        wide = (plan.factors(kernel).wide for kernel, plan in self.sparse_plans.items())
        return {fixed[buffer] for buffer in map(buffer_of, wide) if buffer in fixed}

    def function(self, kernel: Kernel, plan: Plan) -> str:
        """It takes the kernel's buffers, and if threads share it, a span of units."""
        kernel = self._first_like[kernel]
        if (kernel, plan) not in self._functions:
            span = ["i64", "i64"] if plan.is_shared else []
            fn = Function(self.module, ["ptr noalias"] * len(kernel.buffers) + span)
            emitter = self.emitter(
                fn, kernel, plan, lambda b: fn.parameters[kernel.buffers.index(b)]
            )
            emitter.emit(*(fn.parameters[-2:] if span else [0, emitter.units()]))
            name = kernel.writes[0].name.rstrip("0123456789")
            self._functions[kernel, plan] = self.module.define(fn, name, inline=self.inline)
        return self._functions[kernel, plan]

    def emitter(
        self, fn: Function, kernel: Kernel, plan: Plan, pointer: Callable[[Buffer], Value]
    ) -> KernelEmitter:
        kind = SkippingEmitter if isinstance(plan, SparsePlan) else KernelEmitter
        return kind(fn, kernel, plan, pointer, self.schedule.machine.lanes)


class _Frame:
    """A function whose only state is the fixed block, so statements can be split off freely."""

    def __init__(self, codegen: Codegen, extra: Sequence[str] = (), returns: str = "i64") -> None:
        self.codegen, self.memory = codegen, codegen.memory
        self.fn = Function(codegen.module, ["ptr noalias", *extra], returns)
        self.block = self.fn.parameters[0]

    def get(self, word: int, kind: str = "i64") -> Value:
        return self.block.at(8 * word).load(kind)

    def set(self, word: int, value: Count) -> None:
        self.block.at(8 * word).store(self.fn.constant(value, "i64"))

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
        if len(statements) <= _LONGEST_FUNCTION:
            for statement in statements:
                for buffer in self.memory.allocations.get(statement, ()):
                    self.allocate(buffer)
                self.statement(statement)
            return
        size = max(_LONGEST_FUNCTION, -(-len(statements) // _LONGEST_FUNCTION))
        for start in range(0, len(statements), size):
            with self.apart("part") as frame:
                frame.statements(statements[start : start + size])

    @contextmanager
    def apart(self, name: str) -> Iterator[_Frame]:
        """A function of its own, which is called here."""
        frame = _Frame(self.codegen)
        yield frame
        frame.fn.leave(Status.DONE)
        status = self.fn.call(self.codegen.module.define(frame.fn, name), [self.block], "i64")
        self.leave_if(status.ne(Status.DONE), status)

    def allocate(self, buffer: Buffer) -> None:
        """If the arena is too small the step is taken again: it has changed no variable yet."""
        assert buffer.rows is not None
        module = self.codegen.module
        callee = _Frame(self.codegen, ["i64"] * 3, "i1")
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

    def repeat(self, loop: Repeat) -> None:
        if loop.count is None:
            with self.fn.repeat() as go_on_if:
                go_on_if(self.pointer(loop.counter).load("i64") > 0)
                self.round(loop.body)
            return
        count = self.evaluator().count(loop.count)
        for number in self.fn.range(0, count):
            number = count - 1 - number if loop.reverse else number
            self.pointer(loop.counter).store(self.fn.constant(number, "i64"))
            self.round(loop.body)

    def round(self, body: Sequence[Statement]) -> None:
        top = self.get(Word.TOP)
        self.statements(body)
        used = self.get(Word.TOP) - top
        self.set(Word.TOP, top)
        self.count_down(used)

    def count_down(self, arena_bytes: Value) -> None:
        """Memory stands for work, so that a poll is not late when rows suddenly become many."""
        self.set(Word.COUNTDOWN, self.get(Word.COUNTDOWN) - 1 - arena_bytes // _BYTES_PER_TICK)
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
        codegen.uses_threads = True
        task = _Frame(codegen, ["i64", "i64"], "void")
        task.fn.call(name, [*map(task.pointer, buffers), *task.fn.parameters[1:]])
        task_name = codegen.module.define(task.fn, "task")

        emitter = codegen.emitter(self.fn, kernel, plan, self.pointer)
        units = self.fn.constant(emitter.units(), "i64")
        tasks = units.at_most(plan.tasks or emitter.cycles() // TASK_CYCLES)
        with self.fn.either((tasks > 1) & (self.get(Word.THREADS) > 1)) as otherwise:
            job = [self.get(Word.POOL, "ptr"), self.fn.address_of(task_name), self.block]
            self.fn.call(self.get(Word.DISPATCH, "ptr"), [*job, units, tasks])
            otherwise()
            self.fn.call(task_name, [self.block, 0, units])
