"""Emits a product that skips the zeros of one factor. `plan/sparsity.py` says when.

The sum goes in stretches. For each row, a mask marks the steps of a stretch at which the factor is
not 0, and the row visits only those. The others add nothing, so the bits are those of the dense
product, unless the wide factor is not finite: 0 times infinity is NaN. Rows therefore visit every
step until one has finite sums, which proves the wide factor finite.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, reduce
from operator import or_

from graphc.llvm.emit.builder import BYTES, KINDS, Count, Local, Value
from graphc.llvm.emit.cascade import GrandTotals, may_be_long
from graphc.llvm.emit.evaluate import Evaluator, Point, Position
from graphc.llvm.emit.kernels import KernelEmitter, Positions, Spill, Vector
from graphc.llvm.emit.masks import STEP, Masks, Stretch, marked_steps
from graphc.llvm.plan.formulas import AXES
from graphc.llvm.plan.machine import LINE_BYTES
from graphc.llvm.plan.nests import GROUP, LoopNest
from graphc.llvm.plan.sparsity import SPILLED_ROWS, STRETCH, factors, is_one_stretch
from graphc.llvm.plan.statements import Kernel

_CYCLES_PER_SAMPLE = 2000
"""Of the product, so that looking costs it about 1%."""
_SCATTERING = 49471, 37345
"""Fractions of 2^16 whose multiples cover a square evenly: inverse powers of the plastic number."""
_FEWEST_ROWS = 8
"""Fewer would not repay the first one, which skips nothing."""


class SkippingEmitter(KernelEmitter):
    def __init__(self, entry: Evaluator, kernel: Kernel, nest: LoopNest) -> None:
        super().__init__(entry, kernel, nest)
        assert nest.skipping is not None
        self.skipping, (self.narrow, self.wide) = nest.skipping, factors(kernel, nest.simd)
        self.row_axis = AXES[nest.blocks.axis if nest.blocks else len(kernel.domain)]
        """For a single row, one that nothing varies along."""
        self.depth = self.fn.constant(self.new_evaluator().count(kernel.reduced[0].stop), "i64")

    # Whole panels and the last one share these, since a thread's stack may be small.
    @cached_property
    def _spill(self) -> Spill:
        return Spill(self.fn, self.totals[0], self.nest, min(self.block_rows, SPILLED_ROWS))

    @cached_property
    def _grand_totals(self) -> Value:
        return self.fn.stack("double", min(self.block_rows, SPILLED_ROWS) * self.panel_width)

    def is_sparse(self) -> Value:
        """Whether a sample of the narrow factor has enough zeros."""
        fn, rows = self.fn, self.fn.constant(self.rows, "i64")
        samples = min(max(int(self.nest.cycles) // _CYCLES_PER_SAMPLE, 8), 64)
        fewest = 1 if self.skipping.trusts_weights else _FEWEST_ROWS
        is_suited = (rows >= fewest) & (self.depth > 0)
        if is_one_stretch(self.kernel):
            is_suited &= self.depth <= STRETCH
        found = Local(fn.constant(0, "i64"))
        with fn.when(is_suited):
            for i in fn.range(0, samples):
                at = {
                    axis: Position((i * share & 0xFFFF) * size >> 16)
                    for axis, share, size in zip(
                        (self.row_axis, STEP), _SCATTERING, (rows, self.depth), strict=True
                    )
                }
                value = self.new_evaluator()(self.narrow, Point(at))
                found.set(found.get() + value.ne(0).to("i64"))
        return is_suited & (found.get() <= int(self.skipping.densest * samples))

    def keeps_busy(self, threads: Value) -> Value:
        """Whether its units, which are larger than the dense ones, leave at most a sixth idle."""
        by_panel = self.nest.blocks and self.nest.blocks.panels_first
        shares = self.grid["panel"] if by_panel else self.units()
        return (threads + shares - 1) // threads * threads * 5 <= shares * 6

    def _block(self, outer: Positions, panel: list[Vector], first: Count, stop: Count) -> None:
        fn = self.fn
        for stretch in self._stretches():
            masks, begin = self._marked(first, stop, stretch), {STEP: Position(stretch.start)}
            points = [self._point(begin, vector) for vector in panel]
            read_wide = self.new_evaluator().reader(self.wide, points, STEP)
            # The steps that every row visits, until the wide factor is proved finite.
            is_trusted = self.skipping.trusts_weights
            unchecked = Local(fn.constant(0, "i64") if is_trusted else stretch.full_mask)
            for row in fn.range(first, stop):
                at, sums = (
                    {self.row_axis: Position(row)},
                    self._resumed(row - first, panel, stretch),
                )
                read_narrow = self.new_evaluator().reader(self.narrow, [Point(at | begin)], STEP)
                self._prefetch_next_stretch(Point(at | begin))
                for step in marked_steps(masks.of(row) | unchecked.get()):
                    (factor,) = read_narrow(step)
                    for vector, local in zip(read_wide(step), sums, strict=True):
                        local.set(factor.fma(vector, local.get()))
                with fn.when(unchecked.get().ne(0)):
                    unchecked.set(_are_finite(panel, sums).select(0, unchecked.get()))
                if may_be_long(self.kernel.reduced):
                    self._end_any_group(sums, row - first, stretch.stop)
                totals = [{self.totals[0]: local.get()} for local in sums]
                with fn.either(stretch.stop < self.depth) as otherwise:
                    self._spill.write([row - first], totals)
                    otherwise()
                    self._finish([at], panel, totals)

    def _stretches(self) -> Iterator[Stretch]:
        fn = self.fn
        if is_one_stretch(self.kernel):  # `is_sparse` has turned a longer sum away
            yield Stretch(fn.constant(0, "i64"), self.depth)
            return
        for start in fn.range(0, self.depth, STRETCH):
            yield Stretch(fn.constant(start, "i64"), (self.depth - start).at_most(STRETCH))

    def _marked(self, first: Count, stop: Count, stretch: Stretch) -> Masks:
        words = self.fn.stack("i64", self.block_rows)
        masks = Masks(words, self.narrow, self.row_axis, first, stop, stretch)
        if self.skipping.masks_along_the_sum:
            masks.mark_along_the_sum(self.new_evaluator(), self.kernel.reduced[0].expected)
        else:
            assert isinstance(self.rows, int)
            masks.mark_along_the_rows(self.new_evaluator(), self.rows)
        return masks

    def _prefetch_next_stretch(self, start: Point) -> None:
        """Of one row, or marking it would wait for memory with nothing else to do."""
        if self.skipping.masks_along_the_sum and self.nest.blocks:
            evaluator, line = self.new_evaluator(), LINE_BYTES // BYTES[KINDS[self.narrow.dtype]]
            for ahead in range(STRETCH, 2 * STRETCH, line):
                evaluator.prefetch(self.narrow, start, ahead)

    def _resumed(self, place: Count, panel: list[Vector], stretch: Stretch) -> list[Local]:
        """The sums of the row at this place in its block, as the stretch before left them."""
        (total,) = self.totals
        sums = [self._accumulators(vector.width)[total] for vector in panel]
        with self.fn.when(stretch.start > 0):
            for local, so_far in zip(sums, self._spill.read(place, panel), strict=True):
                local.set(so_far[total])
        return sums

    def _end_any_group(self, sums: list[Local], place: Count, taken: Value) -> None:
        """The cascade of a long sum, at the same steps as in the dense product."""
        fn = self.fn
        grand = GrandTotals(sums, self._grand_totals.at(place * self.panel_width, "double"))
        with fn.when((taken % GROUP).eq(0) & (taken < self.depth)):
            with fn.when(taken.eq(GROUP)):
                grand.clear()
            grand.end_group()
        with fn.when(taken.eq(self.depth) & (taken > GROUP)):
            grand.end_sum()


def _are_finite(panel: list[Vector], sums: list[Local]) -> Value:
    vectors = zip(panel, (local.get() for local in sums), strict=True)
    return ~reduce(or_, ((x - x).ne(0).shuffle(range(v.length)).any() for v, x in vectors))
