"""Ops that rearrange, reduce and multiply arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np

from graphc.ir.elementwise import broadcast_shapes, cast, eq, where
from graphc.ir.leaves import Constant, Template, concrete_shape, constant, fill_shape, split_shape
from graphc.ir.node import Array, Dim, DType, Node, Op, Shape, Type, require

Reduction: TypeAlias = Literal["sum", "max", "min"]
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def identity(kind: Reduction, dtype: str) -> float:
    """The result of a reduction over nothing."""
    if kind == "sum":
        return 0
    if dtype == "int64":
        return -(2**63) if kind == "max" else 2**63 - 1
    return -math.inf if kind == "max" else math.inf


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Template

    def infer(self, *operands: Node) -> Type:
        shape = fill_shape(self.shape, operands[1:])
        require(broadcast_shapes([operands[0].shape, shape]) == shape, "cannot broadcast")
        return Type(operands[0].dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], concrete_shape(self.shape, operands[1:]))

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return cotangent


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    template, sizes = split_shape(shape)
    return x if x.shape == tuple(shape) else Broadcast(template)(x, *sizes)


def full(shape: Sequence[Dim], value: float, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def filled_with(node: Node) -> float | None:
    """The value of a node that is one constant throughout."""
    while isinstance(node.op, Broadcast | Reshape):
        node = node.operands[0]
    if isinstance(node.op, Constant) and node.op.array.size == 1:
        value: float = node.op.array.item()
        return value
    return None


@dataclass(frozen=True)
class Reshape(Op):
    """Row-major. Where sizes are run-time values, the builder answers for their product."""

    shape: Template

    def infer(self, *operands: Node) -> Type:
        old, new = operands[0].shape, fill_shape(self.shape, operands[1:])
        if [d for d in old if isinstance(d, Node)] == [d for d in new if isinstance(d, Node)]:
            require(fixed_size(old) == fixed_size(new), "a reshape keeps the number of elements")
        return Type(operands[0].dtype, new)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(concrete_shape(self.shape, operands[1:]))

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return reshape(cotangent, node.operands[0].shape)


def fixed_size(shape: Iterable[Dim]) -> int:
    """The product of the sizes that are known now."""
    return math.prod(dim for dim in shape if isinstance(dim, int))


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    template, sizes = split_shape(shape)
    return x if x.shape == tuple(shape) else Reshape(template)(x, *sizes)


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(sorted(self.axes) == list(range(x.rank)), "the axes must be a permutation")
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.axes))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.axes)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return transpose(cotangent, [self.axes.index(axis) for axis in range(node.rank)])


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == list(range(x.rank)) else Transpose(tuple(axes))(x)


@dataclass(frozen=True)
class Slice(Op):
    """A contiguous part of an axis of fixed size."""

    axis: int
    start: int
    stop: int

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(0 <= self.axis < x.rank, "no such axis")
        size = x.shape[self.axis]
        require(isinstance(size, int) and 0 <= self.start <= self.stop <= size, "bad slice")
        return Type(x.dtype, replaced(x.shape, self.axis, self.stop - self.start))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0][(slice(None),) * self.axis + (slice(self.start, self.stop),)]

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return self.padded(cotangent, node.operands[0].shape)

    def padded(self, part: Node, shape: Shape) -> Node:
        """Zeros of this shape, with `part` in the slice's place."""
        margins = self.start, fixed_size([shape[self.axis]]) - self.stop
        before, after = (full(replaced(shape, self.axis, n), 0, part.dtype) for n in margins)
        return concat([before, part, after], self.axis)


def slice_axis(x: Node, axis: int, start: int, stop: int) -> Node:
    return x if (start, stop) == (0, x.shape[axis]) else Slice(axis, start, stop)(x)


@dataclass(frozen=True)
class Concat(Op):
    """Joins along an axis of fixed size."""

    axis: int

    def infer(self, *parts: Node) -> Type:
        require(parts and all(0 <= self.axis < part.rank for part in parts), "no such axis")
        require(all(isinstance(part.shape[self.axis], int) for part in parts), "a ragged axis")
        others = {Type(part.dtype, replaced(part.shape, self.axis, 0)) for part in parts}
        require(len(others) == 1, "the parts must agree on every other axis")
        return Type(parts[0].dtype, replaced(parts[0].shape, self.axis, self.edges(parts)[-1]))

    def edges(self, parts: Sequence[Node]) -> list[int]:
        """Where each part starts, then where the last one ends."""
        sizes: list[Any] = [part.shape[self.axis] for part in parts]
        return list(accumulate(sizes, initial=0))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        start, stop = self.edges(node.operands)[position : position + 2]
        return slice_axis(cotangent, self.axis, start, stop)


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)


@dataclass(frozen=True)
class Reduce(Op):
    """Drops `axes`. Over nothing the result is `identity(kind, dtype)`. NaN propagates."""

    kind: Reduction
    axes: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(self.kind in UFUNCS and x.dtype != "bool", "numbers have a sum, max and min")
        require(list(self.axes) == [a for a in range(x.rank) if a in self.axes], "bad axes")
        return Type(x.dtype, tuple(d for axis, d in enumerate(x.shape) if axis not in self.axes))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        # NumPy adds rows one by one, which in float32 would lose more than any backend does.
        wide = np.float64 if x.dtype.kind == "f" and self.kind == "sum" else x.dtype
        start = identity(self.kind, x.dtype.name)
        return np.asarray(UFUNCS[self.kind].reduce(x, self.axes, wide, initial=start), x.dtype)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        (x,) = node.operands
        kept = [1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)]
        if self.kind == "sum":
            return broadcast(reshape(cotangent, kept), x.shape)
        wins = eq(x, reshape(node, kept))
        ties = reduce(cast(wins, x.dtype), "sum", self.axes)
        return where(wins, reshape(cotangent / ties, kept), 0)


def reduce(x: Node, kind: Reduction, axes: Iterable[int] | None = None) -> Node:
    chosen = tuple(sorted(range(x.rank) if axes is None else axes))
    return Reduce(kind, chosen)(x) if chosen else x


Labels: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Contract(Op):
    """An einsum of two operands. Each label stands in at least two of the three lists."""

    left: Labels
    right: Labels
    out: Labels

    def sizes(self, a: Node, b: Node) -> dict[int, Dim]:
        return dict(zip(self.left + self.right, a.shape + b.shape, strict=True))

    @property
    def summed(self) -> Labels:
        return tuple(label for label in self.left if label not in self.out)

    def infer(self, *operands: Node) -> Type:
        a, b = operands
        lists = self.left, self.right, self.out
        every = self.left + self.right + self.out
        require(a.dtype == b.dtype != "bool", "a product takes numbers of one dtype")
        require((a.rank, b.rank) == (len(self.left), len(self.right)), "one label an axis")
        require(all(len(set(labels)) == len(labels) for labels in lists), "a label repeats")
        require(all(every.count(label) > 1 for label in every), "a label stands alone")
        sizes = self.sizes(a, b)
        require(tuple(sizes[label] for label in self.left) == a.shape, "sizes differ")
        return Type(a.dtype, tuple(sizes[label] for label in self.out))

    def evaluate(self, *operands: Array) -> Array:
        a, b = operands
        sizes = dict(zip(self.left + self.right, a.shape + b.shape, strict=True))
        shared = [label for label in self.out if label in self.left and label in self.right]
        rows = [label for label in self.left if label not in self.right]
        columns = [label for label in self.right if label not in self.left]

        def as_matrices(x: Array, labels: Labels, *groups: Sequence[int]) -> Array:
            x = x.transpose([labels.index(label) for group in groups for label in group])
            return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

        a = as_matrices(a, self.left, shared, rows, self.summed)
        b = as_matrices(b, self.right, shared, self.summed, columns)
        order = shared + rows + columns
        product: Array = (a @ b).reshape([sizes[label] for label in order])
        return product.transpose([order.index(label) for label in self.out])

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        a, b = node.operands
        if position == 0:
            return contract(cotangent, self.out, b, self.right, self.left)
        return contract(a, self.left, cotangent, self.out, self.right)


def contract(
    a: Node, left: Sequence[int], b: Node, right: Sequence[int], out: Sequence[int]
) -> Node:
    """Labels are renumbered by first use, so that equal products are one node."""
    number = {label: i for i, label in enumerate(dict.fromkeys([*left, *right, *out]))}
    return Contract(*(tuple(number[label] for label in xs) for xs in (left, right, out)))(a, b)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape` by summing."""
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, dim in enumerate(x.shape) if dim != padded[axis]]
    return reshape(reduce(x, "sum", axes), shape)
