"""Cascade summation, which keeps long sums accurate.

The larger a running total grows, the more digits of each term it drops. So after each group of
terms it is added to a grand total in float64, and starts again from 0. Either precision does so.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from graphc.llvm.emit.builder import Count, Function, Local, Value, least
from graphc.llvm.plan.nests import GROUP
from graphc.llvm.plan.statements import Range, expected_points


def may_be_long(spans: Sequence[Range], group: int = GROUP) -> bool:
    is_bounded = all(span.is_bounded for span in spans)
    return not is_bounded or expected_points(spans) > group


class GrandTotals:
    """One for each running total, side by side from `start`."""

    def __init__(self, running: Sequence[Local], start: Value) -> None:
        offsets = accumulate((total.width for total in running), initial=0)
        self._places = {total: start.at(next(offsets), "double") for total in running}

    def clear(self) -> None:
        for total, place in self._places.items():
            place.store(place.fn.constant(0, "double", total.width))

    def end_group(self) -> None:
        for total, place in self._places.items():
            place.store(place.load("double", total.width, total.width) + total.get().to("double"))
            total.set(0)

    def end_sum(self) -> None:
        """Leaves the results in the running totals."""
        self.end_group()
        for total, place in self._places.items():
            total.set(place.load("double", total.width, total.width).to(total.kind))


class Cascade:
    """Cuts the innermost loop of some sums into groups of `length` steps."""

    def __init__(self, fn: Function, running: Sequence[Local], length: int) -> None:
        self._fn, self._length = fn, length
        self._grand = GrandTotals(running, fn.stack("double", sum(x.width for x in running)))
        self._grand.clear()
        self._taken = Local(fn.constant(0, "i64"))
        self._are_several = Local(fn.constant(False, "i1"))

    def of(self, start: Count, stop: Count) -> Iterator[tuple[Count, Count]]:
        """Use with `for`. Where outer loops repeat a span, a group may run to twice its length."""
        for first in self._fn.range(start, stop, self._length):
            with self._fn.when(self._taken.get() >= self._length):
                self._grand.end_group()
                self._taken.set(0)
                self._are_several.set(True)
            end = least(first + self._length, stop)
            self._taken.set(self._taken.get() + (end - first))
            yield first, end

    def finish(self) -> None:
        with self._fn.when(self._are_several.get()):
            self._grand.end_sum()
