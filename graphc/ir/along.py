"""Ops that run along an axis, so that an element of the result depends on its whole line."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphc.ir.node import Array, Node, Op, Type, require


@dataclass(frozen=True)
class Along(Op):
    """`(x)`, or once a ragged axis is batched, `(x, positions)`.

    Then the axis is 0, and is cut into segments: `positions` counts the rows of each from 0.
    """

    axis: int
    reverse: bool

    def infer(self, *operands: Node) -> Type:
        x, *positions = operands
        require(0 <= self.axis < x.rank and x.dtype != "bool", "it runs along an axis of numbers")
        if positions:
            fits = [given.type for given in positions] == [("int64", x.shape[:1])]
            require(fits and self.axis == 0, "one position is needed for each row")
        return x.type

    def on_lines(self, x: Array) -> Array:
        """The meaning of the op where there are no segments."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        x, *positions = operands
        parts = np.split(x, np.flatnonzero(positions[0] == 0)[1:]) if positions else [x]
        return np.concatenate([self.on_lines(part) for part in parts])


@dataclass(frozen=True)
class Cumsum(Along):
    """The running sum, or with `reverse` that from the end."""

    def on_lines(self, x: Array) -> Array:
        flipped = (self.axis,) if self.reverse else ()
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return np.flip(np.cumsum(np.flip(x, flipped), self.axis, wide), flipped).astype(x.dtype)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return replace(self, reverse=not self.reverse)(cotangent, *node.operands[1:])


@dataclass(frozen=True)
class Argsort(Along):
    """The positions in rising order, or with `reverse` falling. It is stable. NaN is largest."""

    def infer(self, *operands: Node) -> Type:
        return Type("int64", super().infer(*operands).shape)

    def on_lines(self, x: Array) -> Array:
        if not self.reverse:
            return np.argsort(x, self.axis, kind="stable")
        from_end = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return np.asarray(x.shape[self.axis] - 1 - np.flip(from_end, self.axis))
