"""Emits a schedule as a module with one entry point, `run`, which loops over a block's steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from graphc.ir.leaves import EXAMPLES
from graphc.llvm.builder import Function, Module, Value
from graphc.llvm.evaluate import Evaluator
from graphc.llvm.examples import ExamplesEmitter
from graphc.llvm.formulas import Buffer, buffer_of
from graphc.llvm.frames import LONGEST_FUNCTION, Frame
from graphc.llvm.kernels import KernelEmitter
from graphc.llvm.memory import MemoryPlan
from graphc.llvm.runtime import flushing_subnormals
from graphc.llvm.sharing import keeping_panels, share, shared_if_long, visits_pairs
from graphc.llvm.skipping import SkippingEmitter
from graphc.llvm.sparsity import SparsePlan, plan_sparse
from graphc.llvm.statements import (
    Kernel,
    Repeat,
    Schedule,
    SideBySide,
    flatten,
)
from graphc.llvm.strands import plan_strands
from graphc.llvm.target import Target
from graphc.llvm.tiling import Plan, plan_kernel

_STRAIGHT_LINE_CYCLES = 1500
"""A step that is quicker than this has its kernels inlined."""
_EXAMPLES_TO_FILL_TILES = 4


def _plans(kernel: Kernel, schedule: Schedule) -> tuple[Plan, SparsePlan | None]:
    """Where there are two, they add in the same order, so that either gives the same bits."""
    dense = keeping_panels(kernel, plan_kernel(kernel, schedule.machine), schedule.learned_weights)
    sparse = plan_sparse(kernel, dense, schedule.machine, schedule.fixed_weights)
    if sparse is None:
        return dense, None
    sparse = replace(sparse, has_twin=True, is_shared=shared_if_long(kernel, sparse))
    return replace(dense, has_twin=True, in_order=True), sparse


def _versions(evaluator: Evaluator, kernel: Kernel, plan: Plan) -> Iterator[tuple[Kernel, Plan]]:
    """Use with `for`: the kernel with its sum written out, if planned, then the general one."""
    if not plan.usual_depth:
        yield kernel, plan
        return
    (summed,) = kernel.reduced
    depth = evaluator.fn.constant(evaluator.count(summed.stop), "i64")
    with evaluator.fn.either(depth.eq(plan.usual_depth)) as otherwise:
        written_out = replace(kernel, reduced=(summed._replace(stop=plan.usual_depth),))
        yield written_out, replace(plan, unroll=plan.usual_depth)
        otherwise()
        yield kernel, plan


class Codegen:
    def __init__(self, schedule: Schedule, memory: MemoryPlan, target: Target) -> None:
        self.schedule, self.memory = schedule, memory
        statements = list(flatten(schedule.statements))
        kernels = [part for part in statements if isinstance(part, Kernel)]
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
        groups = [part for part in statements if isinstance(part, SideBySide)]
        self.strand_plans = {group: plan_strands(group, self.plans) for group in groups}
        self.cycles = sum(plan.cycles + 10 for plan in self.plans.values())
        self.inline = self.cycles < _STRAIGHT_LINE_CYCLES and len(kernels) <= LONGEST_FUNCTION
        self.uses_threads = False
        has_loops = any(isinstance(statement, Repeat) for statement in statements)
        self.is_open_ended = has_loops or bool(memory.bounds.keys() - {EXAMPLES})
        """Whether the data decides how long a step takes."""
        has_pairs = any(visits_pairs(kernel, schedule.examples) for kernel in kernels)
        self.is_linear = not (has_loops or has_pairs)
        """Whether that time is in proportion to the step's rows."""
        is_fine_grained = self.inline or has_loops or schedule.examples < _EXAMPLES_TO_FILL_TILES
        self.module = Module(target, is_fine_grained=is_fine_grained)

        steps = Frame(self)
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
            pointer = dict(zip(kernel.buffers, fn.parameters, strict=False)).__getitem__
            for version in _versions(Evaluator(fn, pointer, plan.lanes), kernel, plan):
                emitter = self.emitter(fn, *version, pointer)
                emitter.emit(*(fn.parameters[-2:] if span else [0, emitter.units()]))
            name = kernel.writes[0].name.rstrip("0123456789")
            self._functions[kernel, plan] = self.module.define(fn, name, inline=self.inline)
        return self._functions[kernel, plan]

    def emitter(
        self, fn: Function, kernel: Kernel, plan: Plan, pointer: Callable[[Buffer], Value]
    ) -> KernelEmitter | ExamplesEmitter:
        dense = ExamplesEmitter if kernel.is_by_example else KernelEmitter
        kind = SkippingEmitter if isinstance(plan, SparsePlan) else dense
        return kind(fn, kernel, plan, pointer, self.schedule.machine.lanes)
