"""Emits a kernel whose extents differ from one example to the next. See `plan/pairs.py`."""

from __future__ import annotations

from dataclasses import replace

from graphc.llvm.emit.builder import Count, Local
from graphc.llvm.emit.evaluate import Evaluator, Position
from graphc.llvm.emit.kernels import KernelEmitter
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.statements import EXAMPLE, Kernel

_PARTS = 16
"""Units of each example, so that threads can share a few long ones."""


class ExamplesEmitter:
    """Goes through the examples, with an ordinary loop nest for each."""

    def __init__(self, entry: Evaluator, kernel: Kernel, nest: LoopNest) -> None:
        self.fn, self.entry, self.kernel, self.nest = entry.fn, entry, kernel, nest
        self.examples = entry.fork().count(kernel.domain[0].stop)

    def _for(self, example: Count) -> KernelEmitter:
        examples, *spans = self.kernel.domain
        kernel = replace(self.kernel, domain=(examples._replace(stop=1, expected=1), *spans))
        cycles = self.nest.cycles / max(examples.expected, 1)
        nest = self.nest._replace(cycles=cycles)
        return KernelEmitter(self.entry, kernel, nest, {EXAMPLE: Position(example)})

    def units(self) -> Count:
        return self.examples * _PARTS

    def cycles(self) -> Count:
        total = Local(self.fn.constant(0, "i64"))
        for example in self.fn.range(0, self.examples):
            total.set(total.get() + self._for(example).cycles())
        return total.get()

    def emit(self, begin: Count, end: Count) -> None:
        fn = self.fn
        for example in fn.range(begin // _PARTS, (end + (_PARTS - 1)) // _PARTS):
            inner = self._for(example)
            parts = (fn.constant(edge - example * _PARTS, "i64") for edge in (begin, end))
            first, stop = (part.at_least(0).at_most(_PARTS) * inner.units() for part in parts)
            inner.emit(first // _PARTS, stop // _PARTS)
