"""Emits a kernel's loop nest. Maps, reductions, segments and matrix products all take this path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import cycle, product
from operator import mul
from typing import NamedTuple

from graphc.ir.arrays import Reduction, identity
from graphc.ir.node import Node, is_float
from graphc.llvm.emit.builder import BYTES, KINDS, Count, Function, Local, Value, least
from graphc.llvm.emit.cascade import Cascade, may_be_long
from graphc.llvm.emit.elementwise import combine
from graphc.llvm.emit.evaluate import Evaluator, Point, Position
from graphc.llvm.emit.shuffles import joined, lane_totals, power_of_two
from graphc.llvm.plan.cost import instructions, is_long_chain
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Total, buffer_of, computed
from graphc.llvm.plan.machine import LINE_BYTES
from graphc.llvm.plan.nests import GROUP, LoopNest
from graphc.llvm.plan.statements import Kernel, Range
from graphc.llvm.plan.tiling import partial_sums

Positions = Mapping[Node, Position]
Totals = dict[Node, Value]
Sums = dict[Node, Local]
"""The running totals."""
Advance = Callable[[Positions, Position, int], None]
"""Takes some steps along the last reduced axis, from a position, at a point of the others."""
_INTERLEAVED = 5
"""Vectors whose long chains of instructions advance together. More would spill."""
_SHORT_EPILOGUE = 6
"""Instructions. Longer stores are written once, in a loop over a tile's rows, to compile soon."""


class Vector(NamedTuple):
    """One of a panel's vectors: `length` columns from `start`."""

    start: Position
    length: int

    @property
    def width(self) -> int:
        return power_of_two(self.length)


def _fixed(size: Count) -> int:
    return size if isinstance(size, int) else 0


def _parts(length: Count, size: int) -> Count:
    return length if size == 1 else (length + (size - 1)) // size


def _leftovers(
    fn: Function, span: Range, start: Count, stop: Count, stride: int
) -> Iterator[tuple[Count, int]]:
    """Use with `for`: the start and length of each piece that whole strides leave of a span.

    It is one piece if its length is known, or is as expected. Otherwise they are single steps.
    """
    rest = 0 if stride == 1 else (stop - start) % stride
    if isinstance(rest, int):
        yield from [(stop - rest, rest)] if rest else []
        return
    first, usual = stop - rest, span.expected % stride
    if span.is_bounded and usual > 1:
        with fn.when(rest.eq(usual)):
            yield first, usual
        first = rest.eq(usual).select(stop, first)
    for step in fn.range(first, stop):
        yield step, 1


def _kind(total: Node) -> Reduction:
    assert isinstance(total.op, Total)
    return "sum" if total.op.kind == "dot" else total.op.kind


def _is_rounded(total: Node) -> bool:
    return _kind(total) == "sum" and is_float(total.dtype)


class Spill:
    """The totals of some rows on the stack, where a loop over the rows can index them."""

    def __init__(self, fn: Function, total: Node, nest: LoopNest, rows: int) -> None:
        self._total, self._kind, self._nest = total, KINDS[total.dtype], nest
        self._start = fn.stack(self._kind, rows * nest.panel_width)

    def _at(self, row: Count, vector: int) -> Value:
        offset = row * self._nest.panel_width + vector * self._nest.simd.lanes
        return self._start.at(offset, self._kind)

    def write(self, rows: Sequence[Count], totals: list[Totals]) -> None:
        vectors = len(totals) // len(rows)
        for i, found in enumerate(totals):
            self._at(rows[i // vectors], i % vectors).store(found[self._total])

    def read(self, row: Count, panel: list[Vector]) -> list[Totals]:
        return [
            {self._total: self._at(row, i).load(self._kind, vector.width, vector.width)}
            for i, vector in enumerate(panel)
        ]


class KernelEmitter:
    def __init__(
        self, entry: Evaluator, kernel: Kernel, nest: LoopNest, fixed: Positions | None = None
    ) -> None:
        """`fixed` has the position along any axis that the caller loops over."""
        self.fn, self.lanes, self.kernel, self.nest = entry.fn, entry.lanes, kernel, nest
        self.fixed = fixed = fixed or {}
        entry = entry.fork()
        for size in kernel.sizes:  # LLVM simplifies only addresses whose strides are read once
            entry.count(size)
        for load in kernel.loads if fixed else []:
            if load.dtype == "int64" and load.free <= fixed.keys():
                entry.count(load, fixed)
        self.new_evaluator = entry.fork
        self.totals = kernel.totals
        self.column_axis, self.panel_width = AXES[nest.simd.axis], nest.panel_width
        evaluator = self.new_evaluator()
        self.extents = [evaluator.count(span.stop, fixed) for span in kernel.spans]
        self.columns = self.extents[nest.simd.axis]
        self.rows = self.extents[nest.blocks.axis] if nest.blocks else 1
        self.block_rows = nest.blocks.rows if nest.blocks else 1

        self.outer_axes = [axis for axis in nest.outer_axes(kernel) if AXES[axis] not in fixed]
        self.grid: dict[int | str, Count] = {axis: self.extents[axis] for axis in self.outer_axes}
        """The extents of the loops that make a unit of work, outermost first."""
        if nest.cuts_panels(kernel):
            blocks = _parts(self.rows, self.block_rows)
            inner = [("block", blocks), ("panel", _parts(self.columns, self.panel_width))]
            self.grid.update(reversed(inner) if nest.blocks and nest.blocks.panels_first else inner)

    def units(self) -> Count:
        """How many independent pieces of work there are."""
        return reduce(mul, self.grid.values(), 1)

    def cycles(self) -> Count:
        """The nest's expected cycles, scaled to the real size of the result."""
        sizes = zip(self.extents, self.kernel.spans, strict=True)
        open_sizes = [
            (size, max(span.expected, 1)) for size, span in sizes if isinstance(size, Value)
        ]
        total: Count = math.ceil(self.nest.cycles / math.prod(guess for _, guess in open_sizes))
        for size, _ in open_sizes:
            total = size * total
        return total

    def emit(self, begin: Count, end: Count) -> None:
        for unit in self.fn.range(begin, end, unroll=2 if self.nest.cycles < 200 else 1):
            self._unit(unit, self.fixed)

    def _unit(self, unit: Count, fixed: Positions) -> None:
        at = self._coordinates(unit)
        outer = {**fixed, **{AXES[axis]: Position(at[axis]) for axis in self.outer_axes}}
        for panel in self._panel(at["panel"]) if "panel" in at else self._all_panels():
            first = at.get("block", 0) * self.block_rows
            self._block(outer, panel, first, least(first + self.block_rows, self.rows))

    def _coordinates(self, unit: Count) -> dict[int | str, Count]:
        at: dict[int | str, Count] = dict.fromkeys(self.grid, 0)
        long = [(key, n) for key, n in self.grid.items() if isinstance(n, Value) or n > 1]
        for key, size in reversed(long[1:]):
            at[key], unit = unit % size, unit // size
        return at | {key: unit for key, _ in long[:1]}

    def _vectors(self, start: Count, columns: int) -> list[Vector]:
        lanes, first = self.nest.simd.lanes, Position(start, 0, self.panel_width)
        return [Vector(first.moved(i), min(lanes, columns - i)) for i in range(0, columns, lanes)]

    def _last_panel(self) -> Iterator[list[Vector]]:
        span = self.kernel.spans[self.nest.simd.axis]
        for first, length in _leftovers(self.fn, span, 0, self.columns, self.panel_width):
            yield self._vectors(first, length) if length > 1 else [Vector(Position(first), 1)]

    def _all_panels(self) -> Iterator[list[Vector]]:
        for number in self.fn.range(0, self.columns // self.panel_width):
            yield self._vectors(number * self.panel_width, self.panel_width)
        yield from self._last_panel()

    def _panel(self, number: Count) -> Iterator[list[Vector]]:
        columns, width = self.columns, self.panel_width
        all_whole = width == 1 or (isinstance(columns, int) and columns % width == 0)
        is_whole = all_whole or number < columns // width
        if isinstance(is_whole, bool):
            yield from [self._vectors(number * width, width)] if is_whole else self._last_panel()
            return
        with self.fn.either(is_whole) as otherwise:
            yield self._vectors(number * width, width)
            otherwise()
            yield from self._last_panel()

    def _block(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        """Tiles down a panel, from row `first` to `stop`."""
        if self.nest.blocks is None:
            self._finish([outer], panel, self._reduce([outer], panel))
            return
        fn, kernel, height = self.fn, self.kernel, self.nest.tile.rows
        span = kernel.domain[self.nest.blocks.axis]
        is_long = instructions(store.value for store in kernel.stores) > _SHORT_EPILOGUE
        may_store_twice = kernel.is_in_place and not isinstance(span.stop, int)  # in a short tile
        spills = height > 1 and (is_long or may_store_twice)
        spill = Spill(fn, self.totals[0], self.nest, height) if spills else None
        for top in fn.range(first, stop, height, unroll=2 if height == 1 else 1):
            count = 1 if height == 1 else least(stop - top, height)
            for rows in self._row_tiles(count, span):
                tile = self._rows(outer, top, rows)
                self._prefetch_stores(tile, panel)
                totals = self._reduce(tile, panel)
                if spill:
                    spill.write(rows, totals)
                else:
                    self._finish(tile, panel, totals)
            if spill:
                for rows in self._groups(count, self._rows_together(panel)):
                    totals = [found for row in rows for found in spill.read(row, panel)]
                    self._finish(self._rows(outer, top, rows), panel, totals)

    def _rows(self, outer: Positions, top: Count, rows: Sequence[Count]) -> list[Positions]:
        """The positions of some rows of the tile that starts at row `top`."""
        assert self.nest.blocks is not None
        axis, height = AXES[self.nest.blocks.axis], self.nest.tile.rows
        along = (
            Position(top, x, height) if isinstance(x, int) else Position(top + x) for x in rows
        )
        return [{**outer, axis: position} for position in along]

    def _rows_together(self, panel: list[Vector]) -> int:
        """How many narrow rows to finish at once, so that their long chains can be interleaved."""
        has_chain = any(map(is_long_chain, computed(store.value for store in self.kernel.stores)))
        height, lanes = self.nest.tile.rows, sum(vector.width for vector in panel)
        most = (
            _INTERLEAVED * self.lanes // lanes if has_chain and not self.kernel.is_in_place else 1
        )
        return max((n for n in range(2, most + 1) if height % n == 0), default=1)

    def _row_tiles(self, count: Count, span: Range) -> Iterator[Sequence[Count]]:
        """A full tile, or as many short ones as cover `count` rows."""
        height = self.nest.tile.rows
        short = span.expected % height
        if isinstance(count, int) or (isinstance(self.rows, int) and not short):
            yield range(count if isinstance(count, int) else height)
            return
        with self.fn.either(count.eq(height)) as otherwise:
            yield range(height)
            otherwise()
            if isinstance(self.rows, int):
                yield range(short)
            else:
                is_likely = span.is_bounded and short > 0
                yield from self._groups(count, short if is_likely else max(short, height // 2))

    def _groups(self, count: Count, size: int) -> Iterator[list[Count]]:
        """`count` rows, `size` at a time. The last row fills up a group that would be short."""
        for start in self.fn.range(0, count, size):
            yield [least(start + i, count - 1) if i else start for i in range(size)]

    def _point(self, positions: Positions, vector: Vector) -> Point:
        at = {**positions, self.column_axis: vector.start}
        return Point(at, self.column_axis, vector.length, vector.width, _fixed(self.columns))

    def _finish(self, rows: Sequence[Positions], panel: list[Vector], totals: list[Totals]) -> None:
        evaluator = self.new_evaluator()
        points = [self._point(row, vector) for row in rows for vector in panel]
        formulas = [store.value for store in self.kernel.stores]
        for point, found in zip(points, totals, strict=True):
            for total, value in found.items():
                if self.nest.in_order:  # a sum that underflows is -0 only until a 0 is added
                    value += self.fn.constant(0, value.kind, value.width)
                varies = self.column_axis in total.free
                evaluator.assume(total, point, value if varies else value.lane(0))
        for i, vector in enumerate(panel):
            if not self.totals and 1 < self.nest.tile.rows == len(rows) <= vector.width:  # a copy
                evaluator.transpose(formulas[0], points[i :: len(panel)])
        vectors = sum(point.width for point in points) / self.nest.simd.lanes
        groups = math.ceil(vectors / _INTERLEAVED)
        size = math.ceil(len(points) / groups)
        for start in range(0, len(points), size):
            group = points[start : start + size]
            evaluator.interleave(formulas, group)
            for point in group:
                evaluator.store_all(self.kernel.stores, point)

    def _reduce(self, rows: Sequence[Positions], panel: list[Vector]) -> list[Totals]:
        """The totals of each vector of each row."""
        points = [self._point(row, vector) for row in rows for vector in panel]
        if not self.totals:
            return [{} for _ in points]
        return [self._across(points[0])] if self.nest.simd.across else self._along(points, panel)

    def _accumulators(self, width: int) -> Sums:
        def start(total: Node) -> Value:
            value = identity(_kind(total), total.dtype)
            return self.fn.constant(value, KINDS[total.dtype], width)

        return {total: Local(start(total)) for total in self.totals}

    def _steps(self, spans: Sequence[Range], positions: Positions) -> Iterator[Positions]:
        """Nested loops over the first reduced axes."""
        if not spans:
            yield {}
            return
        evaluator = self.new_evaluator()
        start, stop = (evaluator.count(end, positions) for end in spans[-1][:2])
        for outer in self._steps(spans[:-1], positions):
            for k in self.fn.range(start, stop, unroll=2):
                yield {**outer, REDUCED_AXES[len(spans) - 1]: Position(k)}

    def _sweep(
        self, point: Point, sums: Sequence[Sums], parts: int, stride: int, advance: Advance
    ) -> None:
        """Every step of the reduction, `stride` at a time. A total runs in so many `parts`."""
        fn, (*outer, last) = self.fn, self.kernel.reduced
        start, stop = (self.new_evaluator().count(end, point.positions) for end in last[:2])
        rest = 0 if stride == 1 else (stop - start) % stride
        whole, group = stop - rest, parts * GROUP // stride * stride
        rounded = [x for totals in sums for total, x in totals.items() if _is_rounded(total)]
        is_long = bool(rounded) and may_be_long(self.kernel.reduced, group)
        cascade = Cascade(fn, rounded, group) if is_long else None
        for step in self._steps(outer, point.positions):
            for first, end in cascade.of(start, stop) if cascade else [(start, whole)]:
                for k in fn.range(first, least(end, whole), stride, max(self.nest.unroll, 2)):
                    advance(step, Position(k, 0, stride if start == 0 else 1), stride)
            for first, length in _leftovers(fn, last, start, stop, stride):
                advance(step, Position(first), length)
        if cascade:
            cascade.finish()

    def _advance(self, evaluator: Evaluator, point: Point, total: Node, so_far: Value) -> Value:
        terms = [evaluator.spread(term, point) for term in total.operands]
        if len(terms) == 2:
            return terms[0].fma(terms[1], so_far)
        return combine(_kind(total), so_far, terms[0])

    def _along(self, points: list[Point], panel: list[Vector]) -> list[Totals]:
        """Each lane has a total of its own."""
        axis, tile = REDUCED_AXES[len(self.kernel.reduced) - 1], self.nest.tile
        # An example's bits must not depend on whether it falls in a short tile.
        vectors = len(panel) if _fixed(self.columns) else tile.vectors
        ways = 1 if self.nest.in_order else partial_sums(self.kernel, tile.rows * vectors)
        stride = math.lcm(ways, self.nest.stride)
        parts = [[self._accumulators(point.width) for point in points] for _ in range(ways)]

        def advance(step: Positions, first: Position, count: int) -> None:
            for i, part in zip(range(count), cycle(parts)):
                evaluator, at = self.new_evaluator(), {**step, axis: first.moved(i)}
                self._prefetch(evaluator, points[0], at[axis])
                for point, totals in zip(points, part, strict=True):
                    here = point._replace(positions={**point.positions, **at})
                    for total, local in totals.items():
                        local.set(self._advance(evaluator, here, total, local.get()))
                    evaluator.store_all(self.kernel.inner_stores, here)

        self._sweep(points[0], [x for part in parts for x in part], ways, stride, advance)
        return [
            {total: joined([part[total].get() for part in sums], _kind(total)) for total in sums[0]}
            for sums in zip(*parts, strict=True)
        ]

    def _prefetch(self, evaluator: Evaluator, corner: Point, step: Position) -> None:
        """The cache lines that each prefetch's place enters at this step."""
        for fetch in self.nest.prefetches:
            assert self.nest.blocks is not None
            begin = evaluator.count(self.kernel.reduced[0].start, corner.positions)
            start = {**corner.positions, REDUCED_AXES[0]: Position(begin)}
            origin = Point(self._next_panel(start) if fetch.in_next_panel else start)
            factor, top = self.totals[0].operands[fetch.factor], start[AXES[self.nest.blocks.axis]]
            tiles_above = top.base % self.block_rows // self.nest.tile.rows
            ahead = tiles_above * fetch.per_tile + (step.base - begin) * fetch.per_step + fetch.lead
            line, first = LINE_BYTES // BYTES[KINDS[factor.dtype]], step.offset * fetch.per_step
            for offset in range(first + -first % line, first + fetch.length, line):
                evaluator.prefetch(factor, origin, ahead + offset, into_l1=fetch.into_l1)

    def _prefetch_stores(self, rows: Sequence[Positions], panel: list[Vector]) -> None:
        """The lines that a tile will change, so that they arrive while it takes its sums."""
        evaluator = self.new_evaluator()
        for place in self.kernel.places if self.nest.prefetches_stores else []:
            vectors_in_line = max(LINE_BYTES // (self.lanes * BYTES[KINDS[place.dtype]]), 1)
            for row, vector in product(rows, panel[::vectors_in_line]):
                evaluator.prefetch(place, self._point(row, vector), 0, into_l1=True)

    def _next_panel(self, corner: Positions) -> Positions:
        """Where the unit after the one at `corner` starts to read the wide factor."""
        return {**corner, self.column_axis: corner[self.column_axis].moved(self.panel_width)}

    def _across(self, point: Point) -> Totals:
        """Each column has a vector along the last reduced axis, whose lanes are combined last."""
        fn, (*outer, last) = self.fn, self.kernel.reduced
        axis, columns = REDUCED_AXES[len(outer)], [point.lane(i) for i in range(point.length)]
        start, stop = (self.new_evaluator().count(end, point.positions) for end in last[:2])
        length = stop - start
        width = self.lanes
        if isinstance(length, int) or last.is_bounded:
            width = min(width, max(power_of_two(last.expected), point.width))
        sums = [self._accumulators(width) for _ in columns]

        def advance(step: Positions, first: Position, steps: int) -> None:
            evaluator = self.new_evaluator()
            for column, totals in zip(columns, sums, strict=True):
                for i in range(0, steps, width):
                    at = {**column.positions, **step, axis: first.moved(i)}
                    here = Point(at, axis, min(width, steps - i), width, _fixed(length))
                    for total, local in totals.items():
                        new = self._advance(evaluator, here, total, local.get())
                        if here.length < width:
                            is_real = fn.vector([x < here.length for x in range(width)], "i1")
                            new = is_real.select(new, local.get())
                        local.set(new)
                    evaluator.store_all(self.kernel.inner_stores, here)

        # Stores to adjacent places are quicker, so inner ones go through a whole panel at a time.
        panels = next((buffer_of(x.place).panels for x in self.kernel.inner_stores), None)
        vectors = panels.width // self.lanes if panels else 1
        self._sweep(point, sums, width, width * vectors, advance)
        return {
            total: lane_totals([totals[total].get() for totals in sums], _kind(total))
            for total in self.totals
        }
