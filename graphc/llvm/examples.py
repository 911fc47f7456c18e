"""Emits a kernel whose extents differ from one example to the next. `pairs.py` makes those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from graphc.llvm.builder import Count, Function, Local, Value
from graphc.llvm.evaluate import Evaluator, Position
from graphc.llvm.formulas import Buffer
from graphc.llvm.kernels import KernelEmitter
from graphc.llvm.statements import EXAMPLE, Kernel
from graphc.llvm.tiling import Plan

_PARTS = 16
"""Units of each example, so that threads can share a few long ones."""


class ExamplesEmitter:
    """Goes through the examples, with an ordinary loop nest for each."""

    def __init__(
        self,
        fn: Function,
        kernel: Kernel,
        plan: Plan,
        pointer: Callable[[Buffer], Value],
        lanes: int,
    ) -> None:
        self.fn, self.kernel, self.plan, self.pointer, self.lanes = fn, kernel, plan, pointer, lanes
        self.examples = Evaluator(fn, pointer, lanes).count(kernel.domain[0].stop)

    def _for(self, example: Count) -> KernelEmitter:
        examples, *spans = self.kernel.domain
        kernel = replace(self.kernel, domain=(examples._replace(stop=1, expected=1), *spans))
        cycles = self.plan.cycles / max(examples.expected, 1)
        plan = replace(self.plan, outer=tuple(n for n in self.plan.outer if n > 0), cycles=cycles)
        fixed = {EXAMPLE: Position(example)}
        return KernelEmitter(self.fn, kernel, plan, self.pointer, self.lanes, fixed)

    def units(self) -> Count:
        return self.examples * _PARTS

    def most_tasks(self, threads: Value) -> Count:
        return self.units()

    def cycles(self) -> Count:
        total = Local(self.fn.constant(0, "i64"))
        for example in self.fn.range(0, self.examples):
            total.set(total.get() + self._for(example).cycles())
        return total.get()

    def emit(self, begin: Count, end: Count) -> None:
        fn = self.fn
        for example in fn.range(begin // _PARTS, (end + (_PARTS - 1)) // _PARTS):
            nest = self._for(example)
            parts = (fn.constant(edge - example * _PARTS, "i64") for edge in (begin, end))
            first, stop = (part.at_least(0).at_most(_PARTS) * nest.units() for part in parts)
            nest.emit(first // _PARTS, stop // _PARTS)
