"""Emits a product that skips the zeros of one factor. `sparsity.py` says when.

The sum goes in stretches. For each row, a mask marks the steps of a stretch at which the factor is
not 0, and a tile visits only those that one of its rows has marked. The others add nothing, so the
bits are those of the dense product, unless the wide factor is not finite: 0 times infinity is NaN.
Rows therefore visit every step until one has finite sums, which proves the wide factor finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import pairwise
from operator import add, or_
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.llvm.builder import BYTES, KINDS, Count, Local, Value, least
from graphc.llvm.evaluate import Point, Position, Reader
from graphc.llvm.formulas import AXES
from graphc.llvm.kernels import KernelEmitter, Positions, Spill, Vector
from graphc.llvm.legs import LEG, GrandTotals, may_be_long
from graphc.llvm.masks import STEP, Masks, MaskStore, Stretch, count_marks, marked_steps
from graphc.llvm.sparsity import SPILLED_ROWS, STRETCH, SparsePlan
from graphc.llvm.target import LINE_BYTES

_CYCLES_PER_SAMPLE = 2000
_SCATTERING = 49471, 37345
"""Fractions of 2^16 whose multiples cover a square evenly: inverse powers of the plastic number."""
_FEWEST_ROWS = 8
"""Fewer would not repay the first one, which skips nothing."""


class _Strip(NamedTuple):
    """The part of a panel that one tile covers, from its vector number `first`."""

    first: int
    vectors: list[Vector]
    read_wide: Reader


class SkippingEmitter(KernelEmitter):
    plan: SparsePlan
    _mask_store: MaskStore

    @property
    def _row_axis(self) -> Node:
        """For a single row, one that nothing varies along."""
        return AXES[len(self.kernel.domain) if self.plan.row is None else self.plan.row]

    @property
    def _narrow(self) -> Node:
        return self.plan.factors(self.kernel).narrow

    @property
    def _expected_panels(self) -> int:
        return math.ceil(self.kernel.domain[self.plan.column].expected / self.panel_width)

    @property
    def _expected_stretches(self) -> int:
        return math.ceil(self.kernel.reduced[0].expected / STRETCH)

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
        """Whether a sample of the steps has enough that rows, or tall tiles, could skip."""
        fn, plan, height = self.fn, self.plan, self.plan.tall.rows
        samples = min(max(int(plan.cycles) // _CYCLES_PER_SAMPLE, 8), 64)
        rows, steps = (fn.constant(size, "i64") for size in (self.rows, self._depth()))
        is_suited = (rows >= (1 if plan.trusts_weights else _FEWEST_ROWS)) & (steps > 0)
        if plan.is_one_stretch:
            is_suited &= steps <= STRETCH
        by_rows, by_tiles = (Local(fn.constant(0, "i64")) for _ in range(2))
        with fn.when(is_suited):
            for i in fn.range(0, samples):
                top, step = (
                    (i * share & 0xFFFF) * size >> 16
                    for share, size in zip(_SCATTERING, (rows // height, steps), strict=True)
                )
                evaluator, at = self.new_evaluator(), {STEP: Position(step)}
                points = (Point({**row, **at}) for row in self._rows_from(top * height, height))
                marks = [evaluator(self._narrow, x).ne(0).to("i64") for x in points]
                by_rows.set(reduce(add, marks, by_rows.get()))
                by_tiles.set(by_tiles.get() + reduce(or_, marks))
        rows_gain = by_rows.get() <= int(plan.densest * samples * height)
        return is_suited & (rows_gain | (by_tiles.get() <= int(plan.densest_if_tall * samples)))

    def keeps_busy(self, threads: Value) -> Value:
        """Whether its units, which are larger than the dense ones, leave at most a sixth idle."""
        shares = self.grid["panel"] if self.plan.panels_first else self.units()
        return (threads + shares - 1) // threads * threads * 5 <= shares * 6

    def units(self) -> Count:
        return self.rows if self.plan.cuts_anywhere else super().units()

    def most_tasks(self, threads: Value) -> Count:
        """One for each panel of each block, unless those are too few for the threads.

        The panels of a lone block go in pairs, which share their masks. With more blocks, the wait
        for the last pair would cost more than that saves.
        """
        is_lone = self.fn.constant(self.rows, "i64") <= self.plan.block
        together = is_lone.select(min(self._expected_panels, 2), 1)
        return threads.at_least(super().units() // together).at_most(self.units())

    def emit(self, begin: Count, end: Count) -> None:
        reused = self._expected_stretches if self._expected_panels > 1 else 0
        self._mask_store = MaskStore(self.fn, self.plan.block, reused)
        if not self.plan.cuts_anywhere:
            return super().emit(begin, end)
        for first in self.fn.range(begin, end, self.plan.block):
            for panel in self._panel(0):
                self._rows({}, panel, first, least(first + self.plan.block, end))

    def _rows(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        """A sum of several stretches must spill, so its block is cut to `SPILLED_ROWS`."""
        fn, block = self.fn, self.plan.block
        if block <= SPILLED_ROWS or self.plan.is_one_stretch:
            self._block(panel, first, stop)
            return
        size = (fn.constant(self._depth(), "i64") > STRETCH).select(SPILLED_ROWS, block)
        for top in fn.range(first, stop, size):
            self._block(panel, top, (size + top).at_most(stop))

    def _block(self, panel: list[Vector], first: Count, stop: Count) -> None:
        fn = self.fn
        for stretch in self._stretches():
            masks, whole = self._marked(first, stop, stretch), self._strip(panel, stretch)
            is_trusted = self.plan.trusts_weights
            # The steps that every row visits, until the wide factor is proved finite.
            unchecked = Local(fn.constant(0, "i64") if is_trusted else stretch.full_mask)
            for row in self._take_tall_tiles_or_yield_rows(panel, masks, unchecked):
                self._fetch_next_block(panel, masks, row)
                sums = self._sums(masks, row, 1, whole, masks.of(row) | unchecked.get())
                with fn.when(unchecked.get().ne(0)):
                    unchecked.set(_are_finite(panel, sums[0]).select(0, unchecked.get()))
                self._end_stretch(masks, row, whole, sums)
        self._mask_store.now_holds(first)

    def _stretches(self) -> Iterator[Stretch]:
        fn = self.fn
        depth = fn.constant(self._depth(), "i64")
        if self.plan.is_one_stretch:  # `is_sparse` has turned a longer sum away
            yield Stretch(fn.constant(0, "i64"), depth)
            return
        for start in fn.range(0, self._depth(), STRETCH):
            yield Stretch(fn.constant(start, "i64"), (depth - start).at_most(STRETCH))

    def _marked(self, first: Count, stop: Count, stretch: Stretch) -> Masks:
        words, depth = self._mask_store.words(stretch), self._depth()
        masks = Masks(words, self._narrow, self._row_axis, first, stop, stretch)
        with self.fn.when(self._mask_store.lacks(first, stretch)):
            if self.plan.masks_along_the_sum:
                assert isinstance(depth, int)
                masks.mark_along_the_sum(self.new_evaluator(), depth)
            else:
                assert isinstance(self.rows, int)
                masks.mark_along_the_rows(self.new_evaluator(), self.rows)
        return masks

    def _strip(self, vectors: list[Vector], stretch: Stretch, first: int = 0) -> _Strip:
        points = [self._point({STEP: Position(stretch.start)}, vector) for vector in vectors]
        wide = self.plan.factors(self.kernel).wide
        return _Strip(first, vectors, self.new_evaluator().reader(wide, points, STEP))

    def _rows_from(self, top: Count, height: int) -> list[Positions]:
        return [{self._row_axis: Position(top, i)} for i in range(height)]

    def _take_tall_tiles_or_yield_rows(
        self, panel: list[Vector], masks: Masks, unchecked: Local
    ) -> Iterator[Count]:
        """Use with `for`. Adjacent rows make a tall tile if their masks are alike."""
        fn, stop, (height, width) = self.fn, masks.stop, self.plan.tall
        if height == 1:
            yield from fn.range(masks.first, stop)
            return
        count = math.ceil(len(panel) / width)
        edges = pairwise(len(panel) * i // count for i in range(count + 1))
        strips = [self._strip(panel[left:right], masks.stretch, left) for left, right in edges]
        for top in fn.range(masks.first, stop, height):
            marks = [masks.of(least(top + i, stop - 1)) for i in range(height)]
            may_be_tall = unchecked.get().eq(0) & (top + height <= stop)
            with fn.either(may_be_tall & self._are_alike(marks)) as otherwise:
                for strip in strips:
                    sums = self._sums(masks, top, height, strip, reduce(or_, marks))
                    self._end_stretch(masks, top, strip, sums)
                otherwise()
                yield from fn.range(top, least(top + height, stop))

    def _are_alike(self, marks: list[Value]) -> Value:
        """Whether `densest` of a tall tile's terms are not 0. With fewer, lone rows are quicker."""
        terms = count_marks(reduce(or_, marks)) * len(marks)
        return reduce(add, map(count_marks, marks)) * 100 >= terms * int(100 * self.plan.densest)

    def _sums(
        self, masks: Masks, top: Count, height: int, strip: _Strip, visited: Value
    ) -> list[list[Local]]:
        """Those of a tile's rows, at the end of the stretch."""
        sums = [self._resumed(masks, top + i, strip) for i in range(height)]
        begin = {STEP: Position(masks.stretch.start)}
        corners = [Point({**row, **begin}) for row in self._rows_from(top, height)]
        read_narrow = self.new_evaluator().reader(self._narrow, corners, STEP)
        for step in marked_steps(visited):
            _add_products(sums, list(read_narrow(step)), strip.read_wide(step))
        return sums

    def _resumed(self, masks: Masks, row: Count, strip: _Strip) -> list[Local]:
        """A row's sums, as the stretch before left them."""
        (total,) = self.totals
        sums = [self._accumulators(vector.width)[total] for vector in strip.vectors]
        with self.fn.when(masks.stretch.start > 0):
            spilled = self._spill.read([row - masks.first], strip.vectors, strip.first)
            for local, so_far in zip(sums, spilled, strict=True):
                local.set(so_far[total])
        return sums

    def _end_stretch(
        self, masks: Masks, top: Count, strip: _Strip, sums: list[list[Local]]
    ) -> None:
        places, taken = [top - masks.first + i for i in range(len(sums))], masks.stretch.stop
        if may_be_long(self.kernel.reduced):
            for place, row in zip(places, sums, strict=True):
                self._end_any_leg(row, place * self.plan.tile.vectors + strip.first, taken)
        totals = [{self.totals[0]: local.get()} for row in sums for local in row]
        with self.fn.either(taken < self._depth()) as otherwise:
            self._spill.write(places, totals, strip.first)
            otherwise()
            self._finish(self._rows_from(top, len(sums)), strip.vectors, totals)

    def _end_any_leg(self, sums: list[Local], vectors_before: Count, taken: Value) -> None:
        """At the same steps as the dense product."""
        fn, depth = self.fn, self._depth()
        grand = GrandTotals(sums, self._grand_totals.at(vectors_before * self.plan.lanes, "double"))
        with fn.when((taken % LEG).eq(0) & (taken < depth)):
            with fn.when(taken.eq(LEG)):
                grand.clear()
            grand.end_leg()
        with fn.when(taken.eq(depth) & (taken > LEG)):
            grand.end_sum()

    def _fetch_next_block(self, panel: list[Vector], masks: Masks, row: Count) -> None:
        """A few cache lines for each pass of a row, which in all cover the thread's next block."""
        if not self.plan.rows_ahead:
            return
        first, stop, start = masks.first, masks.stop, masks.stretch.start
        line = LINE_BYTES // BYTES[KINDS[self._narrow.dtype]]
        lines = math.ceil(STRETCH / (line * self._expected_panels))
        panels_before = panel[0].start.base // self.panel_width
        stretch = start // STRETCH + panels_before * self._expected_stretches
        done = (stretch * (stop - first) + row - first) * lines
        # A thread that has part of the only block will have the same part of the next minibatch.
        rows = self.fn.constant(self.rows, "i64")
        top = (rows <= self.plan.block).select(rows + first, stop)
        evaluator, at = self.new_evaluator(), {self._row_axis: Position(top), STEP: Position(0)}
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
