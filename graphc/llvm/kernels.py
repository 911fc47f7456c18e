"""Emits a kernel's loop nest. Maps, reductions, segments and matrix products all take this path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphc.ir.arrays import Reduction, identity
from graphc.ir.node import Node, is_float
from graphc.llvm.builder import BYTES, KINDS, Count, Function, Local, Value, least
from graphc.llvm.elementwise import combine
from graphc.llvm.evaluate import Evaluator, Point, Position
from graphc.llvm.formulas import AXES, REDUCED_AXES, Buffer, Total
from graphc.llvm.legs import LEG, Legs, may_be_long
from graphc.llvm.shuffles import joined, lane_totals, power_of_two
from graphc.llvm.statements import Kernel, Range
from graphc.llvm.tiling import INTERLEAVED, Plan, domain_of, partial_sums, rows_together

Positions = Mapping[Node, Position]
Totals = dict[Node, Value]
Sums = dict[Node, Local]
"""The running totals."""
Advance = Callable[[Positions, Position, int], None]
"""Takes some steps along the last reduced axis, from a position, at a point of the others."""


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

    def __init__(self, fn: Function, total: Node, plan: Plan, rows: int) -> None:
        self._total, self._kind, self._plan = total, KINDS[total.dtype], plan
        self._start = fn.stack(self._kind, rows * plan.tile.vectors * plan.lanes)

    def _at(self, row: Count, vector: int) -> Value:
        return self._start.at(
            (row * self._plan.tile.vectors + vector) * self._plan.lanes, self._kind
        )

    def write(self, rows: Sequence[Count], totals: list[Totals], first: int = 0) -> None:
        """`first` is the number in their panel of each row's first vector, as in `read`."""
        vectors = len(totals) // len(rows)
        for i, found in enumerate(totals):
            self._at(rows[i // vectors], first + i % vectors).store(found[self._total])

    def read(self, rows: Sequence[Count], panel: list[Vector], first: int = 0) -> list[Totals]:
        return [
            {self._total: self._at(row, i).load(self._kind, vector.width, vector.width)}
            for row in rows
            for i, vector in enumerate(panel, first)
        ]


class KernelEmitter:
    def __init__(
        self,
        fn: Function,
        kernel: Kernel,
        plan: Plan,
        pointer: Callable[[Buffer], Value],
        lanes: int,
        fixed: Positions | None = None,
    ) -> None:
        """`fixed` has the position along any axis that the caller loops over."""
        self.fn, self.kernel, self.plan, self.lanes = fn, kernel, plan, lanes
        self.fixed = fixed = fixed or {}
        entry = Evaluator(fn, pointer, lanes)
        for size in kernel.sizes:  # LLVM simplifies only addresses whose strides are read once
            entry.count(size)
        for load in kernel.loads if fixed else []:
            if load.dtype == "int64" and load.free <= fixed.keys():
                entry.count(load, fixed)
        self.new_evaluator = entry.fork
        self.totals = kernel.totals
        self.column_axis = AXES[plan.column]
        self.panel_width = plan.tile.vectors * plan.lanes
        evaluator = self.new_evaluator()
        self.extents = [evaluator.count(span.stop, fixed) for span in domain_of(kernel)]
        self.rows = 1 if plan.row is None else self.extents[plan.row]

        self.grid: dict[int | str, Count] = {axis: self.extents[axis] for axis in plan.outer}
        if plan.by_panel:
            panels = _parts(self.extents[plan.column], self.panel_width)
            group = 2 if plan.evens_blocks else 1
            inner = [("block", _parts(self.rows, group * plan.block) * group), ("panel", panels)]
            self.grid.update(reversed(inner) if plan.panels_first else inner)

    def units(self) -> Count:
        """How many independent pieces of work there are."""
        total: Count = 1
        for size in self.grid.values():
            total = total * size
        return total

    def most_tasks(self, threads: Value) -> Count:
        """Into how many spans its units may be cut."""
        return self.units()

    def cycles(self) -> Count:
        """The plan's guess, scaled to the real size of the result."""
        sizes = zip(self.extents, domain_of(self.kernel), strict=True)
        open_sizes = [
            (size, max(span.expected, 1)) for size, span in sizes if isinstance(size, Value)
        ]
        total: Count = math.ceil(self.plan.cycles / math.prod(guess for _, guess in open_sizes))
        for size, _ in open_sizes:
            total = size * total
        return total

    def emit(self, begin: Count, end: Count) -> None:
        plan = self.plan
        for unit in self.fn.range(begin, end, unroll=2 if plan.cycles < 200 else 1):
            at = self._coordinates(begin + end - 1 - unit if plan.backwards else unit)
            outer = {**self.fixed, **{AXES[axis]: Position(at[axis]) for axis in plan.outer}}
            for panel in self._panel(at["panel"]) if plan.by_panel else self._all_panels():
                first, stop = self._block_edges(at.get("block", 0))
                self._rows(outer, panel, first, least(stop, self.rows))

    def _block_edges(self, number: Count) -> tuple[Count, Count]:
        if not self.plan.evens_blocks:
            first = number * self.plan.block
            return first, first + self.plan.block
        height, blocks = self.plan.tile.rows, self.grid["block"]
        tiles = _parts(self.rows, height)
        return number * tiles // blocks * height, (number + 1) * tiles // blocks * height

    def _coordinates(self, unit: Count) -> dict[int | str, Count]:
        at: dict[int | str, Count] = dict.fromkeys(self.grid, 0)
        long = [(key, n) for key, n in self.grid.items() if isinstance(n, Value) or n > 1]
        for key, size in reversed(long[1:]):
            at[key], unit = unit % size, unit // size
        return at | {key: unit for key, _ in long[:1]}

    def _vectors(self, start: Count, columns: int) -> list[Vector]:
        lanes, first = self.plan.lanes, Position(start, 0, self.panel_width)
        return [Vector(first.moved(i), min(lanes, columns - i)) for i in range(0, columns, lanes)]

    def _last_panel(self) -> Iterator[list[Vector]]:
        columns, span = self.extents[self.plan.column], domain_of(self.kernel)[self.plan.column]
        for first, length in _leftovers(self.fn, span, 0, columns, self.panel_width):
            yield self._vectors(first, length) if length > 1 else [Vector(Position(first), 1)]

    def _all_panels(self) -> Iterator[list[Vector]]:
        for number in self.fn.range(0, self.extents[self.plan.column] // self.panel_width):
            yield self._vectors(number * self.panel_width, self.panel_width)
        yield from self._last_panel()

    def _panel(self, number: Count) -> Iterator[list[Vector]]:
        columns, width = self.extents[self.plan.column], self.panel_width
        all_whole = width == 1 or (isinstance(columns, int) and columns % width == 0)
        is_whole = all_whole or number < columns // width
        if isinstance(is_whole, bool):
            yield from [self._vectors(number * width, width)] if is_whole else self._last_panel()
            return
        with self.fn.either(is_whole) as otherwise:
            yield self._vectors(number * width, width)
            otherwise()
            yield from self._last_panel()

    def _rows(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        """Tiles down a panel."""
        if self.plan.row is None:
            self._finish([outer], panel, self._reduce([outer], panel))
            return
        fn, axis, height = self.fn, AXES[self.plan.row], self.plan.tile.rows
        spill = Spill(fn, self.totals[0], self.plan, height) if self.plan.spills else None

        def at(top: Count, rows: Sequence[Count]) -> list[Positions]:
            def position(row: Count) -> Position:
                return Position(top, row, height) if isinstance(row, int) else Position(top + row)

            return [{**outer, axis: position(row)} for row in rows]

        for top in fn.range(first, stop, height, unroll=2 if height == 1 else 1):
            count = 1 if height == 1 else least(stop - top, height)
            for rows in self._row_tiles(count):
                tile = at(top, rows)
                totals = self._reduce(tile, panel)
                if spill:
                    spill.write(rows, totals)
                else:
                    self._finish(tile, panel, totals)
            if spill:
                vectors = sum(vector.width for vector in panel) / self.lanes
                for rows in self._groups(count, rows_together(self.kernel, vectors, height)):
                    self._finish(at(top, rows), panel, spill.read(rows, panel))

    def _row_tiles(self, count: Count) -> Iterator[Sequence[Count]]:
        """A full tile, or as many short ones as cover `count` rows."""
        assert self.plan.row is not None
        height = self.plan.tile.rows
        span = self.kernel.domain[self.plan.row]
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
        extent = _fixed(self.extents[self.plan.column])
        return Point(at, self.column_axis, vector.length, vector.width, extent)

    def _finish(self, rows: Sequence[Positions], panel: list[Vector], totals: list[Totals]) -> None:
        evaluator = self.new_evaluator()
        points = [self._point(row, vector) for row in rows for vector in panel]
        formulas = [store.value for store in self.kernel.stores]
        for point, found in zip(points, totals, strict=True):
            for total, value in found.items():
                if self.plan.has_twin:  # a sum that underflows is -0 only until a 0 is added
                    value += self.fn.constant(0, value.kind, value.width)
                varies = self.column_axis in total.free
                evaluator.assume(total, point, value if varies else value.lane(0))
        for i, vector in enumerate(panel):
            if self.plan.transposes and self.plan.tile.rows == len(rows) <= vector.width:
                evaluator.transpose(formulas[0], points[i :: len(panel)])
        groups = math.ceil(sum(point.width for point in points) / (INTERLEAVED * self.plan.lanes))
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
        return [self._across(points[0])] if self.plan.across else self._along(points, panel)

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
        whole, leg = stop - rest, parts * LEG // stride * stride
        rounded = [x for totals in sums for total, x in totals.items() if _is_rounded(total)]
        has_legs = bool(rounded) and may_be_long(self.kernel.reduced, leg)
        legs = Legs(fn, rounded, leg) if has_legs else None
        for step in self._steps(outer, point.positions):
            for first, end in legs.of(start, stop) if legs else [(start, whole)]:
                for k in fn.range(first, least(end, whole), stride, unroll=2):
                    advance(step, Position(k, 0, stride if start == 0 else 1), stride)
            for first, length in _leftovers(fn, last, start, stop, stride):
                advance(step, Position(first), length)
        if legs:
            legs.finish()

    def _advance(self, evaluator: Evaluator, point: Point, total: Node, so_far: Value) -> Value:
        terms = [evaluator.spread(term, point) for term in total.operands]
        if len(terms) == 2:
            return terms[0].fma(terms[1], so_far)
        return combine(_kind(total), so_far, terms[0])

    def _along(self, points: list[Point], panel: list[Vector]) -> list[Totals]:
        """Each lane has a total of its own."""
        axis, tile = REDUCED_AXES[len(self.kernel.reduced) - 1], self.plan.tile
        # An example's bits must not depend on whether it falls in a short tile.
        vectors = len(panel) if _fixed(self.extents[self.plan.column]) else tile.vectors
        ways = 1 if self.plan.in_order else partial_sums(self.kernel, tile.rows * vectors)
        parts = [[self._accumulators(point.width) for point in points] for _ in range(ways)]
        # Unrolled, a tall tile that is cut short or has vectors of two widths makes LLVM spill.
        is_regular = len(points) == tile.rows * tile.vectors and panel[0].width == panel[-1].width
        stride = ways * max(self.plan.unroll // ways if is_regular or tile.rows == 1 else 1, 1)

        def advance(step: Positions, first: Position, count: int) -> None:
            sums = {
                x: x.get() for part in parts[:count] for totals in part for x in totals.values()
            }
            for i in range(count):
                evaluator, at = self.new_evaluator(), {**step, axis: first.moved(i)}
                self._fetch_ahead(evaluator, points[0], at[axis])
                for point, totals in zip(points, parts[i % ways], strict=True):
                    here = point._replace(positions={**point.positions, **at})
                    for total, local in totals.items():
                        sums[local] = self._advance(evaluator, here, total, sums[local])
                    evaluator.store_all(self.kernel.passing, here)
            for local, value in sums.items():
                local.set(value)

        self._sweep(points[0], [x for part in parts for x in part], ways, stride, advance)
        return [
            {total: joined([part[total].get() for part in sums], _kind(total)) for total in sums[0]}
            for sums in zip(*parts, strict=True)
        ]

    def _fetch_ahead(self, evaluator: Evaluator, corner: Point, step: Position) -> None:
        plan, start = self.plan, {**corner.positions, REDUCED_AXES[0]: Position(0)}
        for stream in plan.rows_ahead + plan.panels_ahead:
            assert plan.row is not None
            factor = self.totals[0].operands[stream.factor]
            tiles_above = start[AXES[plan.row]].base % plan.block // plan.tile.rows
            for line in stream.lines(step.offset, BYTES[KINDS[factor.dtype]]):
                ahead = tiles_above * stream.per_tile + step.base * stream.per_step
                evaluator.prefetch(
                    factor, Point(start), ahead + (stream.lead + line), into_l1=stream.into_l1
                )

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
                    evaluator.store_all(self.kernel.passing, here)

        self._sweep(point, sums, width, width * self.plan.unroll, advance)
        return {
            total: lane_totals([totals[total].get() for totals in sums], _kind(total))
            for total in self.totals
        }
