"""Emits a product that skips the zeros of one factor. `sparsity.py` says when.

The sum goes in stretches. For each row, a mask marks the steps of a stretch at which the factor is
not 0, and a tile visits only those that one of its rows has marked. The others add nothing, so the
bits are those of the dense product, unless the wide factor is not finite: 0 times infinity is NaN.
Tiles therefore visit every step until a row has finite sums, which proves the wide factor finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from operator import or_

from graphc.ir.node import Node
from graphc.llvm.builder import BYTES, KINDS, Count, Local, Value
from graphc.llvm.evaluate import Point, Position
from graphc.llvm.formulas import AXES, REDUCED_AXES
from graphc.llvm.kernels import KernelEmitter, Positions, Spill, Vector
from graphc.llvm.legs import LEG, GrandTotals, may_be_long
from graphc.llvm.sparsity import SPILLED_ROWS, STRETCH, SparsePlan
from graphc.llvm.target import LINE_BYTES

_STEP = REDUCED_AXES[0]
_CYCLES_PER_SAMPLE = 2000
_SCATTERING = 49471, 37345
"""Fractions of 2^16 whose multiples cover a square evenly: inverse powers of the plastic number."""
_VECTORS_OF_MASKS = 4
"""Those of adjacent rows that are made together, so that each step loads whole cache lines."""
_FEWEST_ROWS = 8
"""Fewer would not repay the first one, which skips nothing."""


class SkippingEmitter(KernelEmitter):
    plan: SparsePlan

    @property
    def _row_axis(self) -> Node:
        """For a single row, one that nothing varies along."""
        return AXES[len(self.kernel.domain) if self.plan.row is None else self.plan.row]

    @property
    def _narrow(self) -> Node:
        return self.plan.factors(self.kernel).narrow

    # Whole panels and the last one share these, since a thread's stack may be small.
    @cached_property
    def _spill(self) -> Spill:
        return Spill(self.fn, self.totals[0], self.plan, min(self.plan.block, SPILLED_ROWS))

    @cached_property
    def _grand_totals(self) -> Value:
        return self.fn.stack("double", min(self.plan.block, SPILLED_ROWS) * self.panel_width)

    def _depth(self) -> Count:
        return self.new_evaluator().count(self.kernel.reduced[0].stop)

    def is_sparse(self) -> Value:
        """Whether a sample of the tiles' steps has enough that could be skipped."""
        fn, depth, height = self.fn, self._depth(), self.plan.tile.rows
        samples = min(max(int(self.plan.cycles) // _CYCLES_PER_SAMPLE, 8), 64)
        spare = Local(fn.constant(-1, "i64"))  # how many more non-zeros the sample could have
        fewest = 1 if self.plan.trusts_weights else _FEWEST_ROWS
        rows, steps = (fn.constant(size, "i64") for size in (self.rows, depth))
        with fn.when((rows >= fewest) & (steps > 0)):
            spare.set(int(self.plan.densest * samples))
            for i in fn.range(0, samples):
                top, step = (
                    (i * share & 0xFFFF) * size >> 16
                    for share, size in zip(_SCATTERING, (rows // height, steps), strict=True)
                )
                evaluator, at = self.new_evaluator(), {_STEP: Position(step)}
                points = (Point({**row, **at}) for row in self._rows_from(top * height, height))
                is_marked = reduce(or_, (evaluator(self._narrow, x).ne(0) for x in points))
                spare.set(spare.get() - is_marked.to("i64"))
        return spare.get() >= 0

    def keeps_busy(self, threads: Value) -> Value:
        """Whether its units, which are larger than the dense ones, leave at most a sixth idle."""
        shares = self.grid["panel"] if self.plan.panels_first else self.units()
        return (threads + shares - 1) // threads * threads * 5 <= shares * 6

    def _rows(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        """A sum of several stretches must spill, so its block is cut to `SPILLED_ROWS`."""
        fn, block = self.fn, self.plan.block
        if block <= SPILLED_ROWS:
            self._block(panel, first, stop)
            return
        size = (fn.constant(self._depth(), "i64") > STRETCH).select(SPILLED_ROWS, block)
        for top in fn.range(first, stop, size):
            self._block(panel, top, (size + top).at_most(stop))

    def _block(self, panel: list[Vector], first: Count, stop: Count) -> None:
        fn, depth, (total,) = self.fn, self._depth(), self.totals
        wide, masks = self.plan.factors(self.kernel).wide, fn.stack("i64", self.plan.block)
        is_trusted, has_legs = self.plan.trusts_weights, may_be_long(self.kernel.reduced)
        for start in fn.range(0, depth, STRETCH):
            start = fn.constant(start, "i64")
            count = (depth - start).at_most(STRETCH)
            self._mark(masks, first, stop, start, count)
            begin, evaluator = {_STEP: Position(start)}, self.new_evaluator()
            read_wide = evaluator.reader(wide, [self._point(begin, x) for x in panel], _STEP)
            unchecked = Local(fn.constant(0, "i64") if is_trusted else _lowest_bits(count))
            for top, height in self._tiles(first, stop):
                rows = self._rows_from(top, height)
                places = [top - first + i for i in range(height)]
                sums = [self._resumed(panel, place, start) for place in places]
                self._fetch_next_block(panel, start, first, top, stop)
                corners = [Point({**row, **begin}) for row in rows]
                read_narrow = self.new_evaluator().reader(self._narrow, corners, _STEP)
                marks = (masks.at(place, "i64").load("i64") for place in places)
                for step in _set_bits(reduce(or_, marks) | unchecked.get()):
                    _add_products(sums, list(read_narrow(step)), read_wide(step))
                with fn.when(unchecked.get().ne(0)):
                    unchecked.set(_are_finite(panel, sums[0]).select(0, unchecked.get()))
                if has_legs:
                    self._end_any_leg(sums, places[0], start + count)
                totals = [{total: local.get()} for row in sums for local in row]
                with fn.either(start + count < depth) as otherwise:
                    self._spill.write(places, totals)
                    otherwise()
                    self._finish(rows, panel, totals)

    def _rows_from(self, top: Count, height: int) -> list[Positions]:
        return [{self._row_axis: Position(top, i)} for i in range(height)]

    def _tiles(self, first: Count, stop: Count) -> Iterator[tuple[Count, int]]:
        """The top and the height of each. The rows that whole tiles leave go one at a time."""
        height = self.plan.tile.rows
        rest = stop if height == 1 else stop - (stop - first) % height
        for top in self.fn.range(first, rest, height):
            yield top, height
        if height > 1:
            for row in self.fn.range(rest, stop):
                yield row, 1

    def _resumed(self, panel: list[Vector], place: Count, start: Value) -> list[Local]:
        """A row's sums, as the stretch before left them."""
        (total,) = self.totals
        sums = [self._accumulators(vector.width)[total] for vector in panel]
        with self.fn.when(start > 0):
            for local, so_far in zip(sums, self._spill.read([place], panel), strict=True):
                local.set(so_far[total])
        return sums

    def _end_any_leg(self, sums: list[list[Local]], top: Count, taken: Value) -> None:
        """At the same steps as the dense product."""
        fn, depth = self.fn, self._depth()
        start = self._grand_totals.at(top * self.panel_width, "double")
        grand = GrandTotals([local for row in sums for local in row], start)
        with fn.when((taken % LEG).eq(0) & (taken < depth)):
            with fn.when(taken.eq(LEG)):
                grand.clear()
            grand.end_leg()
        with fn.when(taken.eq(depth) & (taken > LEG)):
            grand.end_sum()

    def _mark(self, masks: Value, first: Count, stop: Count, start: Value, count: Value) -> None:
        """Write each row's mask."""
        fn, depth = self.fn, self._depth()
        if self.plan.masks_along_the_sum:
            assert isinstance(depth, int)
            length = min(depth, STRETCH)
            begin = start.at_most(depth - length)  # the last stretch overlaps the one before
            for row in fn.range(first, stop):
                at = {self._row_axis: Position(row), _STEP: Position(begin)}
                values = self.new_evaluator()(self._narrow, Point(at, _STEP, length, length))
                mask = values.ne(0).bitcast(f"i{length}", 1).widened()
                masks.at(row - first, "i64").store(mask.shift_in_zeros(start - begin))
            return
        assert isinstance(self.rows, int)
        group = _VECTORS_OF_MASKS * self.lanes
        rest = self.rows % group
        for top in fn.range(first, stop, group):
            place = masks.at(top - first, "i64")
            if not rest:
                self._mark_adjacent(place, top, group, start, count)
                continue
            with fn.either(fn.constant(top, "i64") < self.rows - rest) as otherwise:
                self._mark_adjacent(place, top, group, start, count)
                otherwise()
                self._mark_adjacent(place, top, rest, start, count)

    def _mark_adjacent(
        self, masks: Value, top: Count, rows: int, start: Value, count: Value
    ) -> None:
        """One row in each lane. A lane of float32 holds only half of a mask."""
        fn, lanes, evaluator = self.fn, self.lanes, self.new_evaluator()
        bits = 8 * BYTES[KINDS[self._narrow.dtype]]
        points = {}
        for i in range(0, rows, lanes):
            at = {self._row_axis: Position(top, i, lanes), _STEP: Position(start)}
            points[masks.at(i, "i64")] = Point(at, self._row_axis, min(lanes, rows - i), lanes)
        read = evaluator.reader(self._narrow, list(points.values()), _STEP)
        for place in points:
            place.store(fn.constant(0, "i64", lanes))
        for part in fn.range(0, count, bits):
            bit = Local(fn.constant(1, f"i{bits}", lanes))
            found = [Local(fn.constant(0, f"i{bits}", lanes)) for _ in points]
            for step in fn.range(part, count.at_most(part + bits)):
                for local, values in zip(found, read(step), strict=True):
                    local.set(local.get() | values.ne(0).select(bit.get(), 0))
                bit.set(bit.get() << 1)
            for local, place in zip(found, points, strict=True):
                place.store(place.load("i64", lanes, lanes) | local.get().widened() << part)

    def _fetch_next_block(
        self, panel: list[Vector], start: Value, first: Count, row: Count, stop: Count
    ) -> None:
        """A few cache lines for each pass of a row, which in all cover the rows from `stop` on."""
        if not self.plan.rows_ahead:
            return
        line = LINE_BYTES // BYTES[KINDS[self._narrow.dtype]]
        panels = math.ceil(self.kernel.domain[self.plan.column].expected / self.panel_width)
        stretches = math.ceil(self.kernel.reduced[0].expected / STRETCH)
        lines = math.ceil(STRETCH / (line * panels))
        stretch = start // STRETCH + panel[0].start.base // self.panel_width * stretches
        done = (stretch * (stop - first) + row - first) * lines
        evaluator, at = self.new_evaluator(), {self._row_axis: Position(stop), _STEP: Position(0)}
        for i in range(lines):
            evaluator.prefetch(self._narrow, Point(at), (done + i) * line)


def _add_products(sums: list[list[Local]], factors: list[Value], vectors: Iterable[Value]) -> None:
    """Each vector serves all rows before the next is loaded, so it needs only one register."""
    for vector, *column in zip(vectors, *sums, strict=True):
        for factor, local in zip(factors, column, strict=True):
            local.set(factor.fma(vector, local.get()))


def _are_finite(panel: list[Vector], sums: list[Local]) -> Value:
    vectors = zip(panel, (local.get() for local in sums), strict=True)
    return ~reduce(or_, ((x - x).ne(0).shuffle(range(v.length)).any() for v, x in vectors))


def _lowest_bits(count: Value) -> Value:
    return count.fn.constant(-1, "i64").shift_in_zeros(STRETCH - count)


def _set_bits(mask: Value) -> Iterator[Value]:
    """Use with `for`: a loop over their places, lowest first."""
    fn, left = mask.fn, Local(mask)
    with fn.repeat() as go_on_if:
        bits = left.get()
        go_on_if(bits.ne(0))
        left.set(bits & (bits - 1))
        yield fn.call("llvm.cttz.i64", [bits, fn.constant(True, "i1")], "i64")
