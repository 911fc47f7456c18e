"""Finds the lengths at which an import is right, so that it can refuse an example of any other.

A trace is right where its guards hold. Most guards only mark an op's shortcut, as for a length of
1, so they are dropped if the import agrees with the module where they fail. Export also assumes,
without a guard, that an example is long enough for each op. That is found by calling the module.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np

from graphc.errors import TraceError
from graphc.importers.torch.capture import LARGEST_TRIAL, Trace
from graphc.importers.torch.comparison import Comparison
from graphc.importers.torch.formulas import evaluate
from graphc.importers.torch.guards import FEW, Guard
from graphc.importers.torch.original import Original
from graphc.importers.torch.sampling import Sizes

_LONGEST_TRIAL = 600


def length_limits(trace: Trace, original: Original, comparison: Comparison) -> list[Guard]:
    """The guards that each example must pass. Raises if the import is wrong in spite of them."""
    return _Search(trace, original, comparison).limits()


class _Search:
    def __init__(self, trace: Trace, original: Original, comparison: Comparison) -> None:
        self._guards, self._original, self._comparison = trace.guards, original, comparison
        self._traced = dict(trace.guards.traced)
        self._shapes = {tuple(map(_formula, fake.shape)) for fake in trace.fakes()}
        self._kept: list[Guard] = []
        self._difference = cache(lambda *sizes: comparison.difference([self._named(sizes)]))

    def limits(self) -> list[Guard]:
        doubtful = []
        for guard in self._guards.found.values():
            if guard.is_branch and not guard.is_rare:
                self._keep(guard)
            else:
                doubtful.append(guard)
        if difference := self._difference(*self._traced.values()):
            raise self._comparison.refusal(difference)
        leasts = {axis: self._least(axis) for axis in self._traced}
        doubtful.sort(key=lambda x: np.sum(x.holds(self._guards.samples)))  # the strictest first
        for guard in doubtful:
            if not self._is_harmless(guard):
                self._keep(guard)
        for axis, least in leasts.items():
            self._try_others(axis, least)
        for guard in [x for x in self._kept if not x.is_branch]:
            self._kept.remove(guard)
            if self._breaking(guard):  # or else the others imply it
                self._kept.append(guard)
        return self._kept

    def _named(self, sizes: Iterable[int]) -> dict[str, int]:
        return dict(zip(self._traced, map(int, sizes), strict=True))

    def _admits(self, sizes: Mapping[str, Any]) -> Any:
        return reduce(operator.and_, (guard.holds(sizes) for guard in self._kept), True)

    def _keep(self, guard: Guard) -> None:
        given = self._original.batch.lengths
        for number in np.flatnonzero(~guard.holds({k: np.array(x) for k, x in given.items()})):
            lengths = " and ".join(str(given[axis][number]) for axis in guard.axes)
            remedy = (
                "A trace keeps one side of a Python branch. Choose with `torch.where`, clip with a "
                "slice or `min`, or import each side and join them with `gx.cond`"
                if guard.is_branch
                else "At that length the module fails, or its trace does not hold. Leave it out"
            )
            raise TraceError(
                f"{guard.line}{guard.subject} must {guard.condition}, but example {number} has "
                f"{lengths}. {remedy}."
            )
        self._kept.append(guard)

    def _breaking(self, guard: Guard) -> list[Sizes]:
        """Admitted sizes that break a guard, one for each length of its axes, the nearest first."""
        samples = self._guards.samples
        points = np.stack([*samples.values()], 1)[self._admits(samples) & ~guard.holds(samples)]
        order = np.argsort(abs(points - [*self._traced.values()]).sum(1), kind="stable")
        own = [axis in guard.axes for axis in self._traced]
        _, firsts = np.unique(points[order][:, own], axis=0, return_index=True)
        return [self._named(x) for x in points[order][np.sort(firsts)[:FEW]]]

    def _is_harmless(self, guard: Guard) -> bool:
        return all(
            self._is_affordable(sizes)
            and self._runs(sizes)
            and not self._difference(*sizes.values())
            for sizes in self._breaking(guard)
        )

    def _is_affordable(self, sizes: Sizes) -> bool:
        if all(n <= 2 * self._traced[axis] + 1 for axis, n in sizes.items()):
            return True
        symbols = self._guards.by_symbol(sizes)
        elements = (
            math.prod(x if isinstance(x, int) else int(evaluate(x, symbols)) for x in shape)
            for shape in self._shapes
        )
        return max(sizes.values()) <= _LONGEST_TRIAL and max(elements) <= LARGEST_TRIAL

    def _runs(self, sizes: Sizes) -> bool:
        return self._original.runs(self._original.sampler.plain(sizes))

    def _with_length(self, axis: str, length: int) -> list[Sizes]:
        """Admitted sizes: with the other axes as traced, as short, or shifted by as much."""
        shift = length - self._traced[axis]
        choices = [
            self._traced | {axis: length},
            dict.fromkeys(self._traced, length),
            {other: max(n + shift, 0) for other, n in self._traced.items()},
        ]
        distinct = [x for i, x in enumerate(choices) if x not in choices[:i]]
        return [x for x in distinct if self._admits(x)]

    def _least(self, axis: str) -> int:
        """The least length on which the module runs. A window or a maximum needs some rows."""

        def is_enough(length: int) -> bool:
            return any(map(self._runs, self._with_length(axis, length)))

        samples = self._guards.samples
        is_traced = reduce(
            operator.and_,
            (x.holds(samples) | (samples[axis] <= FEW) for x in self._guards.found.values()),
            self._admits(samples) & (samples[axis] <= self._traced[axis]),
        )
        lengths = np.unique(samples[axis][is_traced]).tolist()
        place = next((i for i, n in enumerate(lengths[: FEW + 1]) if is_enough(n)), None)
        if place is None:
            place = bisect.bisect_left(lengths, True, FEW + 1, len(lengths) - 1, key=is_enough)
        if place:
            self._keep(Guard.on(axis, operator.gt, lengths[place - 1]))
        return int(lengths[place])

    def _try_others(self, axis: str, least: int) -> None:
        """The shortest lengths, and some near the traced one and far from it."""
        traced = self._traced[axis]
        for length in sorted({least, least + 1, least + 2, traced + 1, 2 * traced + 1}):
            for sizes in self._with_length(axis, length)[: 2 if length == least else 1]:
                if not self._admits(sizes) or not (difference := self._difference(*sizes.values())):
                    continue
                if length > least + 1:
                    raise self._comparison.refusal(difference)
                self._keep(Guard.on(axis, operator.ne, length))


def _formula(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr
