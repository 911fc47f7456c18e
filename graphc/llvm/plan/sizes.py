"""Guesses at run-time sizes. They steer tiles and fusion, and never change a result's meaning."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graphc.ir.elementwise import is_a
from graphc.ir.leaves import EXAMPLES, Constant, axis_size
from graphc.ir.node import Dim
from graphc.ir.rows import PairCount

ROWS_PER_EXAMPLE = 32
"""For every ragged axis. Real lengths are not used, so that new ones compile nothing."""


class Sizes:
    def __init__(self, examples: int) -> None:
        self.examples = max(examples, 1)

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if isinstance(dim.op, Constant):
            return int(dim.op.array)
        if is_a(dim, "mul"):
            return self.elements(dim.operands)
        if is_a(dim, "add"):
            return sum(map(self, dim.operands))
        if isinstance(dim.op, PairCount) and not dim.free:
            return self(dim.operands[1].shape[0]) * ROWS_PER_EXAMPLE
        return self.examples * (1 if self.is_bounded(dim) or dim.free else ROWS_PER_EXAMPLE)

    def elements(self, shape: Iterable[Dim]) -> int:
        return math.prod(map(self, shape))

    def is_bounded(self, dim: Dim) -> bool:
        """Whether the guess is also the most that it is likely to be."""
        if isinstance(dim, int) or isinstance(dim.op, Constant) or dim is axis_size(EXAMPLES):
            return True
        return is_a(dim, "mul") and all(map(self.is_bounded, dim.operands))
