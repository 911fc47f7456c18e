"""Checks that data alone decides, made on the host before the first step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphc.data.checks import SELECTIONS, Check, describe_failure, find_checks, is_from_data
from graphc.data.dataset import Dataset
from graphc.errors import InputError
from graphc.ir import example
from graphc.ir.arrays import full
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.graph import substitute, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import EXAMPLES, Constant, Placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import placeholders
from graphc.nn.domains import domain_of, subjects
from graphc.nn.losses import LABEL_CHECK
from graphc.tracing.scopes import uncaptured

_ARITHMETIC = Elementwise | Cast | Constant
_EXAMPLES_AT_ONCE = 4096
_FEW = 64
"""Up to this many numbers, Python finds the extremes sooner than NumPy."""


class Screen:
    """A check that every example reaches. `subject` is the value that it looks at."""

    def __init__(self, check: Check, subject: Node) -> None:
        self.check, self._column = check, _source(subject)
        self._bounds: tuple[float, float] | None = None
        if domain := domain_of(check.op):
            self._bounds = domain.bounds
        elif check.valid:
            self._bounds = check.valid.start, check.valid.stop - 1

    def passes_at_a_glance(self, columns: Mapping[str, Array]) -> bool:
        """True if the subject is a part of a column, and all of that column would pass."""
        if self._column is None or self._bounds is None:
            return False
        column, (low, high) = columns[self._column], self._bounds
        if column.size > _FEW:
            return bool(low <= column.min().item() and column.max().item() <= high)
        numbers = column.ravel().tolist()
        return not numbers or (low <= min(numbers) and max(numbers) <= high)

    def _is_below_lengths(self, data: Dataset) -> bool:
        """True if it indexes a ragged axis, and each example's whole column lies within that."""
        limit = uncaptured(self.check.node.operands[-1]).op
        if self._column is None or not isinstance(limit, Placeholder) or limit.role != "size":
            return False
        column = data.columns[self._column]
        if column.dtype != np.int64 or not column.size or limit.name not in data.offsets:
            return False
        axis = next(field.axis for field in data.fields if field.column == self._column)
        starts = np.arange(data.count + 1) if axis == EXAMPLES else data.offsets[axis]
        has_rows = starts[1:] > starts[:-1]
        numbers = column.reshape(-1).view(np.uint64)  # so a negative one is too high
        highest = np.maximum.reduceat(numbers, starts[:-1][has_rows] * column[0].size)
        return bool((highest < np.diff(data.offsets[limit.name])[has_rows]).all())

    def apply(self, data: Dataset) -> None:
        if self.passes_at_a_glance(data.columns) or self._is_below_lengths(data):
            return
        for start in range(0, data.count, _EXAMPLES_AT_ONCE):
            examples = slice(start, min(start + _EXAMPLES_AT_ONCE, data.count))
            fails = next(iter(self.check.failures(data, examples).values())) >= 0
            for number in start + np.flatnonzero(fails)[:1]:
                raise InputError(self.check.complaint(self.check.culprits(data, number), number))


class LengthScreen(Screen):
    """A check of a number that is computed from each example's lengths alone."""

    def __init__(self, check: Check) -> None:
        super().__init__(check, check.index)
        self._sizes = placeholders([check.index], "size")
        self._measure = Interpreter([check.index])

    @staticmethod
    def fits(check: Check) -> bool:
        nodes = walk([check.index]) if check.valid and not check.index.shape else []
        others = [x.op for x in nodes if x.shape or not isinstance(x.op, _ARITHMETIC)]
        return bool(others) and all(isinstance(x, Placeholder) and x.role == "size" for x in others)

    def apply(self, data: Dataset) -> None:
        assert self.check.valid
        (index,) = self._measure({size: data.lengths(axis) for axis, size in self._sizes.items()})
        fails = (index < self.check.valid.start) | (index >= self.check.valid.stop)
        for number in np.flatnonzero(fails)[:1].tolist():
            lengths = " and ".join(f"`{x}` is {data.lengths(x)[number]}" for x in self._sizes)
            raise InputError(describe_failure(self.check.op, number, f" Its {lengths}."))


def screened(roots: Sequence[Node]) -> tuple[list[Node], list[Screen]]:
    """Specialized per-example nodes without the checks that need only the host, and the screens.

    Those are the checks of targets, of lengths, and of integers that are indices just as they are
    given. One that an example may never reach is left to its step.
    """
    nodes = walk(roots)
    regions = [node for node in nodes if isinstance(node.op, example.Scan | example.Fold)]
    certain = {region.operands[0] for region in regions if is_from_data(region.operands[1])}
    for region in reversed(regions):
        if not region.free <= certain:
            certain.discard(region.operands[0])

    screens: list[Screen] = []
    passed, checked_values = {}, subjects(nodes)
    for check in find_checks(roots):
        if not check.node.free and LengthScreen.fits(check):
            screens.append(LengthScreen(check))
        if not (check.node.free <= certain and check.columns):
            continue
        of_targets = all(name.startswith("target:") for name in check.columns)
        is_integral = all(column.dtype == "int64" for column in check.columns.values())
        if of_targets or domain_of(check.op) or (is_integral and _source(check.index)):
            screens.append(Screen(check, checked_values.get(check.node, check.index)))
        # No memory is read by these, so the step need not make them again.
        if of_targets and domain_of(check.op):
            passed[check.node] = full(check.node.shape, 0, "int64")
        elif of_targets and check.op == LABEL_CHECK:
            (passed[check.node],) = substitute([check.index], passed)
    return substitute(roots, passed), screens


def _source(node: Node) -> str | None:
    """The column that `node` is a selection of, if it is one."""
    while isinstance(node.op, SELECTIONS):
        node = node.operands[isinstance(node.op, example.Capture)]
    if isinstance(node.op, Placeholder) and node.op.role == "data":
        return node.op.name
    return None
