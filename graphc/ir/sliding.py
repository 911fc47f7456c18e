"""Ops on windows that slide along some axes. A convolution is a `Contract` of an `Unfold`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphc.ir.arrays import Reduce, Reduction, broadcast, fixed_size, reduce, reshape
from graphc.ir.elementwise import eq, ne, where
from graphc.ir.leaves import constant
from graphc.ir.node import Array, Dim, Node, Op, Shape, Type, is_float, require
from graphc.limits import MAX_ELEMENTS

LONGEST_SPAN = 2**24
"""Of a window with its margins. Float32 can number so many taps, and no offset overflows."""


class Stencil(NamedTuple):
    """How a window slides along one axis. Margins of zeros lie `before` and `after` that axis.

    Tap `k` at position `p` is element `p * stride + k * dilation - before`. A negative margin cuts.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def has_margins(self) -> bool:
        return self.before > 0 or self.after > 0

    @property
    def keeps_length(self) -> bool:
        """Whether there is a position for each element, as a ragged axis requires."""
        is_whole = self.before >= 0 and self.after >= 0 and self.stride == 1
        return is_whole and self.before + self.after == self.span - 1

    @property
    def overlaps(self) -> bool:
        """Whether two taps may fall on one element."""
        return self.size > self.stride // math.gcd(self.stride, self.dilation)

    def positions(self, length: int) -> int:
        return len(range(0, self.before + length + self.after - self.span + 1, self.stride))

    def length(self, positions: int) -> int:
        """The shortest axis that has so many positions."""
        return (positions - 1) * self.stride + self.span - self.before - self.after

    def fitted(self, length: Dim) -> Stencil:
        """The same windows on this axis, with a margin that ends where the last one does."""
        unused = length - self.length(self.positions(length)) if isinstance(length, int) else 0
        return self._replace(after=self.after - unused)


def padded_size(shape: Sequence[Dim], along: Mapping[int, Stencil]) -> int:
    """The elements of an array and its margins, where a ragged or empty axis counts as 1."""
    sizes = [max(fixed_size([size]), 1) for size in shape]
    for axis, stencil in along.items():
        sizes[axis] += max(stencil.before, 0) + max(stencil.after, 0)
    return math.prod(sizes)


@dataclass(frozen=True)
class Sliding(Op):
    """`(x)`, with a stencil for each of `axes`. Only one of those may be ragged."""

    axes: tuple[int, ...]
    stencils: tuple[Stencil, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(stencil.size for stencil in self.stencils)

    @property
    def along(self) -> dict[int, Stencil]:
        return dict(zip(self.axes, self.stencils, strict=True))

    def resized(self, x: Node, rank: int, *, to_positions: bool) -> Shape:
        """The first `rank` sizes of `x`, with lengths turned to positions or the other way."""
        require(is_float(x.dtype), "windows hold floats")
        require(0 < len(self.axes) == len(self.stencils), "one stencil is needed for each axis")
        require(len(self.along.keys() & range(rank)) == len(self.axes), "bad axes")
        require(sum(isinstance(x.shape[a], Node) for a in self.axes) < 2, "two ragged axes")
        require(math.prod(self.taps) <= LONGEST_SPAN, "a window is too large")
        shape = list(x.shape[:rank])
        for axis, stencil in self.along.items():
            require(min(stencil[:3]) > 0, "a window's size, stride and dilation are positive")
            require(max(stencil.span, *map(abs, stencil)) <= LONGEST_SPAN, "a window is too long")
            if isinstance(size := shape[axis], int):
                new = shape[axis] = (stencil.positions if to_positions else stencil.length)(size)
                require(new >= 0 and (new if to_positions else size) > 0, "no window fits")
            else:
                require(stencil.keeps_length, "a ragged axis keeps its length")
        elements = x.shape[:rank] if to_positions else shape
        require(padded_size(elements, self.along) <= MAX_ELEMENTS, "margins are too large")
        return tuple(shape)

    def fitted(self, x: Node) -> tuple[Stencil, ...]:
        return tuple(stencil.fitted(x.shape[axis]) for axis, stencil in self.along.items())


def _with_margins(x: Array, margins: dict[int, tuple[int, int]]) -> Array:
    widths = [margins.get(axis, (0, 0)) for axis in range(x.ndim)]
    x = np.pad(x, np.maximum(widths, 0)) if np.max(widths) > 0 else x
    cuts = zip(np.minimum(widths, 0).tolist(), x.shape, strict=True)
    return x[tuple(slice(-before, size + after) for (before, after), size in cuts)]


@dataclass(frozen=True)
class Unfold(Sliding):
    """Each of `axes` becomes the window's positions. Its taps lie along new axes at the end."""

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        return Type(x.dtype, self.resized(x, x.rank, to_positions=True) + self.taps)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        padded = _with_margins(x, {a: (s.before, s.after) for a, s in self.along.items()})
        shape, steps = [*x.shape, *self.taps], list(padded.strides)
        for axis, stencil in self.along.items():
            shape[axis] = stencil.positions(x.shape[axis])
            steps.append(steps[axis] * stencil.dilation)
            steps[axis] *= stencil.stride
        return np.lib.stride_tricks.as_strided(padded, shape, steps, writeable=False)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return OverlapAdd(self.axes, self.fitted(node.operands[0]))(cotangent)


@dataclass(frozen=True)
class OverlapAdd(Sliding):
    """The transpose of `Unfold`: it adds each tap to the element that it stands for."""

    def infer(self, *operands: Node) -> Type:
        (x,), rank = operands, operands[0].rank - len(self.axes)
        require(x.shape[rank:] == self.taps, "the last axes are the taps")
        return Type(x.dtype, self.resized(x, rank, to_positions=False))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        shape = list(x.shape[: -len(self.axes)])
        for axis, stencil in self.along.items():
            shape[axis] = stencil.before + stencil.length(shape[axis]) + stencil.after
        total, places = np.zeros(shape, np.float64), [slice(None)] * len(shape)
        for tap in np.ndindex(*self.taps):
            for k, (axis, (_, stride, dilation, *_)) in zip(tap, self.along.items(), strict=True):
                places[axis] = slice(k * dilation, k * dilation + x.shape[axis] * stride, stride)
            total[tuple(places)] += x[..., *tap]
        cuts = {axis: (-s.before, -s.after) for axis, s in self.along.items()}
        return _with_margins(total, cuts).astype(x.dtype)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return Unfold(self.axes, self.stencils)(cotangent)


@dataclass(frozen=True)
class ReduceWindow(Sliding):
    """Each window's sum or maximum, margins included. The first of a tie gets the gradient."""

    kind: Reduction

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(self.kind in ("sum", "max"), "not a pooling")
        return Type(x.dtype, self.resized(x, x.rank, to_positions=True))

    def parts(self, rank: int) -> tuple[Unfold, Reduce]:
        """Two ops that give the same values, one after the other, on an operand of this rank."""
        taps = tuple(range(rank, rank + len(self.axes)))
        return Unfold(self.axes, self.stencils), Reduce(self.kind, taps)

    def evaluate(self, *operands: Array) -> Array:
        unfold, total = self.parts(operands[0].ndim)
        return total.evaluate(unfold.evaluate(*operands))

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        unfold, total = self.parts(node.rank)
        windows, kept = unfold(*node.operands), node.shape + (1,) * len(self.axes)
        shares = reshape(cotangent, kept)
        if self.kind == "max":
            shares = where(_is_first(windows, reshape(node, kept), total.axes), shares, 0)
        return unfold.pull_back(windows, broadcast(shares, windows.shape), 0)


def _is_first(windows: Node, peaks: Node, axes: Sequence[int]) -> Node:
    """Taps are numbered in floats, which fill vectors as the values do."""
    taps = [fixed_size([windows.shape[axis]]) for axis in axes]
    numbers = constant(np.arange(math.prod(taps)).reshape(taps), windows.dtype)
    wins = eq(windows, peaks) | ne(windows, windows)
    return eq(numbers, reshape(reduce(where(wins, numbers, math.inf), "min", axes), peaks.shape))
