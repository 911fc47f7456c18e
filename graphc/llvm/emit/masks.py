"""Marks where a product's factor is not 0: a word for each row, and in it a bit for each step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.llvm.emit.builder import BYTES, KINDS, Count, Local, Value
from graphc.llvm.emit.evaluate import Evaluator, Point, Position
from graphc.llvm.plan.formulas import REDUCED_AXES
from graphc.llvm.plan.sparsity import STRETCH

STEP = REDUCED_AXES[0]
_VECTORS_OF_MASKS = 4
"""So many, of adjacent rows, are made together, so that each step loads whole cache lines."""


class Stretch(NamedTuple):
    """The steps of a sum that one mask covers."""

    start: Value
    steps: Value

    @property
    def stop(self) -> Value:
        return self.start + self.steps

    @property
    def full_mask(self) -> Value:
        return self.start.fn.constant(-1, "i64").shift_in_zeros(STRETCH - self.steps)


class Masks(NamedTuple):
    """The masks of one stretch, for a block's rows from `first` to `stop`."""

    words: Value
    factor: Node
    row_axis: Node
    first: Count
    stop: Count
    stretch: Stretch

    def of(self, row: Count) -> Value:
        return self._word(row).load("i64")

    def _word(self, row: Count) -> Value:
        return self.words.at(row - self.first, "i64")

    def mark_along_the_sum(self, evaluator: Evaluator, depth: int) -> None:
        """A vector holds the steps of one row."""
        start, length = self.stretch.start, min(depth, STRETCH)
        begin = start.at_most(depth - length)  # the last stretch overlaps the one before
        for row in evaluator.fn.range(self.first, self.stop):
            at = {self.row_axis: Position(row), STEP: Position(begin)}
            values = evaluator.fork()(self.factor, Point(at, STEP, length, length))
            mask = values.ne(0).bitcast(f"i{length}", 1).widened()
            self._word(row).store(mask.shift_in_zeros(start - begin))

    def mark_along_the_rows(self, evaluator: Evaluator, rows: int) -> None:
        """A vector holds one step of adjacent rows. `rows` is how many the factor has."""
        fn, group = evaluator.fn, _VECTORS_OF_MASKS * evaluator.lanes
        rest = rows % group
        for top in fn.range(self.first, self.stop, group):
            if not rest:
                self._mark_adjacent(evaluator.fork(), top, group)
                continue
            with fn.either(fn.constant(top, "i64") < rows - rest) as otherwise:
                self._mark_adjacent(evaluator.fork(), top, group)
                otherwise()
                self._mark_adjacent(evaluator.fork(), top, rest)

    def _mark_adjacent(self, evaluator: Evaluator, top: Count, rows: int) -> None:
        """A lane of float32 holds only half of a mask."""
        fn, lanes, (start, steps) = evaluator.fn, evaluator.lanes, self.stretch
        bits = 8 * BYTES[KINDS[self.factor.dtype]]
        points = {}
        for i in range(0, rows, lanes):
            at = {self.row_axis: Position(top, i, lanes), STEP: Position(start)}
            points[self._word(top + i)] = Point(at, self.row_axis, min(lanes, rows - i), lanes)
        read = evaluator.reader(self.factor, list(points.values()), STEP)
        for place in points:
            place.store(fn.constant(0, "i64", lanes))
        for part in fn.range(0, steps, bits):
            bit = Local(fn.constant(1, f"i{bits}", lanes))
            found = [Local(fn.constant(0, f"i{bits}", lanes)) for _ in points]
            for step in fn.range(part, steps.at_most(part + bits)):
                for local, values in zip(found, read(step), strict=True):
                    local.set(local.get() | values.ne(0).select(bit.get(), 0))
                bit.set(bit.get() << 1)
            for local, place in zip(found, points, strict=True):
                place.store(place.load("i64", lanes, lanes) | local.get().widened() << part)


def marked_steps(mask: Value) -> Iterator[Value]:
    """Use with `for`: a loop over them, earliest first."""
    fn, left = mask.fn, Local(mask)
    with fn.repeat(is_hot=True) as go_on_if:
        bits = left.get()
        go_on_if(bits.ne(0))
        left.set(bits & (bits - 1))
        yield fn.call("llvm.cttz.i64", [bits, fn.constant(True, "i1")], "i64")
