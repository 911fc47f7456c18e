"""Keeps long sums accurate.

The larger a running total grows, the more digits of each term it drops. So a long sum goes in legs:
after each, the total is added to a grand total in float64, and starts again from 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from graphc.llvm.builder import Count, Function, Local, least
from graphc.llvm.statements import Range

LEG = 1024
"""The terms of one running total. In float32, so many equal ones are off by 1e-5."""


def may_be_long(spans: Sequence[Range], leg: int = LEG) -> bool:
    is_bounded = all(span.is_bounded for span in spans)
    return not is_bounded or math.prod(span.expected for span in spans) > leg


class GrandTotals:
    """One for each running total, and that for each of `rows` rows that take turns with them."""

    def __init__(
        self, fn: Function, running: Sequence[Local], row: Count = 0, rows: int = 1
    ) -> None:
        self._fn = fn
        self._places = {
            total: fn.stack("double", rows * total.width).at(row * total.width, "double")
            for total in running
        }

    def clear(self) -> None:
        for total, place in self._places.items():
            place.store(self._fn.constant(0, "double", total.width))

    def end_leg(self) -> None:
        for total, place in self._places.items():
            place.store(place.load("double", total.width, total.width) + total.get().to("double"))
            total.set(0)

    def end_sum(self) -> None:
        """Leaves the results in the running totals."""
        self.end_leg()
        for total, place in self._places.items():
            total.set(place.load("double", total.width, total.width).to(total.kind))


class Legs:
    """Cuts the innermost loop of some sums into legs of `length` steps."""

    def __init__(self, fn: Function, running: Sequence[Local], length: int) -> None:
        self._fn, self._length = fn, length
        self._grand = GrandTotals(fn, running)
        self._grand.clear()
        self._taken = Local(fn.constant(0, "i64"))
        self._are_several = Local(fn.constant(False, "i1"))

    def of(self, start: Count, stop: Count) -> Iterator[tuple[Count, Count]]:
        """Use with `for`. If outer loops repeat a short span, a leg goes on through several."""
        for first in self._fn.range(start, stop, self._length):
            with self._fn.when(self._taken.get() >= self._length):
                self._grand.end_leg()
                self._taken.set(0)
                self._are_several.set(True)
            end = least(first + self._length, stop)
            self._taken.set(self._taken.get() + (end - first))
            yield first, end

    def finish(self) -> None:
        with self._fn.when(self._are_several.get()):
            self._grand.end_sum()
