"""Emits a product whose sum is too long for the cache, one section of that sum at a time.

Several units take a section before any takes the next, so that the rows and the panels which they
share are read again while they are cached. The sections are the groups of `cascade.py`, and meet in
float64 as those do, so the bits are those of the product that skips zeros.
"""

from __future__ import annotations

from dataclasses import replace

from graphc.ir.elementwise import minimum
from graphc.llvm.emit.builder import KINDS, Count, Value, least
from graphc.llvm.emit.evaluate import Evaluator, Position
from graphc.llvm.emit.kernels import KernelEmitter, Positions, Vector
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES
from graphc.llvm.plan.nests import GROUP, LoopNest
from graphc.llvm.plan.statements import Kernel, Range

_START = AXES[-1]
"""Stands for the first step of the section."""


class SectionsEmitter(KernelEmitter):
    def __init__(self, entry: Evaluator, kernel: Kernel, nest: LoopNest) -> None:
        (summed,) = kernel.reduced
        section = Range(_START, minimum(_START + GROUP, summed.stop), GROUP)
        super().__init__(entry, replace(kernel, reduced=(section,)), nest)
        self.depth = self.fn.constant(self.new_evaluator().count(summed.stop), "i64")

    def emit(self, begin: Count, end: Count) -> None:
        fn, abreast, size = self.fn, self.nest.abreast, self.block_rows * self.panel_width
        grand_totals = fn.stack("double", abreast * size)
        for first in fn.range(fn.constant(begin, "i64"), end, abreast):
            stop = fn.constant(least(first + abreast, end), "i64")
            for start in fn.range(0, self.depth.at_least(1), GROUP):
                for unit in fn.range(first, stop):
                    is_last = stop.eq(unit + 1)
                    self._next_unit = is_last.select(first, unit + 1)
                    self._next_start = is_last.select(start + GROUP, start)
                    self._grand_totals = grand_totals.at((unit - first) * size, "double")
                    self._unit(unit, {_START: Position(start)})

    def _next_panel(self, corner: Positions) -> Positions:
        width = self.panel_width
        column = Position(self._coordinates(self._next_unit)["panel"] * width, 0, width)
        return {**corner, self.column_axis: column, REDUCED_AXES[0]: Position(self._next_start)}

    def _block(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        assert self.nest.blocks is not None
        fn, (total,), height = self.fn, self.totals, self.nest.tile.rows
        axis, start = self.nest.blocks.axis, fn.constant(outer[_START].base, "i64")
        column = panel[0].start.base % self.panel_width  # a last panel may come in pieces

        def places(row: Count) -> list[tuple[Value, int]]:
            """Of a row's grand totals, each with its width."""
            at = self._grand_totals.at((row - first) * self.panel_width + column, "double")
            return [(at.at(vector.start.offset, "double"), vector.width) for vector in panel]

        with fn.when(start.eq(0)):
            for row in fn.range(first, stop):
                for place, width in places(row):
                    place.store(fn.constant(0, "double", width))
        for top in fn.range(first, stop, height):
            count = 1 if height == 1 else least(stop - top, height)
            for rows in self._row_tiles(count, self.kernel.domain[axis]):
                found = self._reduce(self._rows(outer, top, rows), panel)
                tile = [place for row in rows for place in places(top + row)]
                # All are read first, since a short tile may hold its last row twice.
                before = [place.load("double", width, width) for place, width in tile]
                for (place, _), old, new in zip(tile, before, found, strict=True):
                    place.store(old + new[total].to("double"))
        with fn.when(start + GROUP >= self.depth):
            for row in fn.range(first, stop):
                sums = (place.load("double", width, width) for place, width in places(row))
                totals = [{total: x.to(KINDS[total.dtype])} for x in sums]
                self._finish([{**outer, AXES[axis]: Position(row)}], panel, totals)
