"""A module's functions for kernels: one for each loop nest that differs from the others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphc.llvm.emit.builder import Function, Module
from graphc.llvm.emit.evaluate import Evaluator
from graphc.llvm.emit.examples import ExamplesEmitter
from graphc.llvm.emit.kernels import KernelEmitter
from graphc.llvm.emit.sections import SectionsEmitter
from graphc.llvm.emit.skipping import SkippingEmitter
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.statements import Kernel
from graphc.llvm.plan.step import StepPlan

LONGEST_FUNCTION = 48
"""Statements. LLVM's time grows faster than a function's length."""
_STRAIGHT_LINE_CYCLES = 1500
"""A step that is quicker than this has its kernels inlined, so that values stay in registers."""
_EXAMPLES_TO_FILL_TILES = 4
"""With fewer, the code between inner loops takes much of the time."""


class KernelFunctions:
    def __init__(self, plan: StepPlan) -> None:
        self.plan = plan
        self._inline = plan.cycles < _STRAIGHT_LINE_CYCLES and len(plan.nests) <= LONGEST_FUNCTION
        has_loops = plan.has_loops or plan.has_small_loops
        is_fine_grained = self._inline or has_loops or plan.examples < _EXAMPLES_TO_FILL_TILES
        self.module = Module(plan.target, plan.machine.vector_bytes, is_fine_grained)
        self._names: dict[tuple[Kernel, LoopNest], str] = {}

    def name(self, kernel: Kernel, nest: LoopNest) -> str:
        """The function takes the kernel's buffers, and if threads share it, a span of units."""
        kernel = self.plan.first_like[kernel]
        if (kernel, nest) not in self._names:
            span = ["i64", "i64"] if nest.is_shared else []
            fn = Function(self.module, ["ptr noalias"] * len(kernel.buffers) + span)
            pointer = dict(zip(kernel.buffers, fn.parameters, strict=False)).__getitem__
            entry = Evaluator(fn, pointer, self.plan.machine.lanes)
            for version in _versions(entry.fork(), kernel, nest.unroll):
                emitter = emitter_for(entry, version, nest)
                emitter.emit(*(fn.parameters[-2:] if span else [0, emitter.units()]))
            name = kernel.writes[0].name.rstrip("0123456789")
            self._names[kernel, nest] = self.module.define(fn, name, inline=self._inline)
        return self._names[kernel, nest]


def emitter_for(
    entry: Evaluator, kernel: Kernel, nest: LoopNest
) -> KernelEmitter | ExamplesEmitter:
    whole = ExamplesEmitter if kernel.is_by_example else KernelEmitter
    dense = SectionsEmitter if nest.abreast else whole
    return (SkippingEmitter if nest.skipping else dense)(entry, kernel, nest)


def _versions(evaluator: Evaluator, kernel: Kernel, usual: int) -> Iterator[Kernel]:
    """Use with `for`: the kernel for a sum of the `usual` length, if any, then the general one."""
    if not usual:
        yield kernel
        return
    (summed,) = kernel.reduced
    depth = evaluator.fn.constant(evaluator.count(summed.stop), "i64")
    with evaluator.fn.either(depth.eq(usual)) as otherwise:
        yield replace(kernel, reduced=(summed._replace(stop=usual),))
        otherwise()
        yield kernel
