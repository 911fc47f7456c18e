"""Ops that move rows by index, and those that compute the indices.

Ragged values, branches and loops all come down to these. Only `Gather` occurs before batching.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphc.ir.arrays import UFUNCS, Reduction, fixed_size, identity
from graphc.ir.elementwise import cast, eq, is_a, where
from graphc.ir.leaves import EXAMPLES, Constant, Iota, as_dim, as_node, axis_size, constant, iota
from graphc.ir.node import Array, Dim, Node, Op, Type, require

MANY_TERMS = 4096
"""So many equal terms are off by 4e-5 in float32. Float64 takes twice as long."""


@dataclass(frozen=True)
class Gather(Op):
    """`x[index]`. Indices are in range, except that row 0 of an `x` with no rows may be read.

    That happens only in a step whose results are discarded for a failed index check.
    """

    def infer(self, *operands: Node) -> Type:
        x, index = operands
        require(x.rank > 0 and index.dtype == "int64", "rows are gathered by integers")
        return Type(x.dtype, index.shape + x.shape[1:])

    def evaluate(self, *operands: Array) -> Array:
        x, index = operands
        return np.asarray(x[index]) if len(x) else np.zeros(index.shape + x.shape[1:], x.dtype)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        x, index = node.operands
        return scatter(cotangent, index, x.shape[0])


def gather(x: Node, index: Node) -> Node:
    return Gather()(x, index)


@dataclass(frozen=True)
class Scatter(Op):
    """`size` rows, each the reduction of the values sent to it. The sum of booleans is `or`.

    With an `Owners` index it is a reduction over segments.
    """

    kind: Reduction

    def infer(self, *operands: Node) -> Type:
        values, index, size = operands
        require(index.dtype == "int64", "rows are scattered by integers")
        require(values.shape[: index.rank] == index.shape, "one index is needed for each row")
        return Type(values.dtype, (as_dim(size), *values.shape[index.rank :]))

    def evaluate(self, *operands: Array) -> Array:
        values, index, size = operands
        shape = (int(size), *values.shape[index.ndim :])
        wide = np.float64 if values.dtype.kind == "f" else values.dtype
        result = np.full(shape, identity(self.kind, values.dtype.name), wide)
        if size:
            UFUNCS[self.kind].at(result, index, values.astype(wide, copy=False))
        return result.astype(values.dtype, copy=False)

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        values, index, _ = node.operands
        if self.kind == "sum":
            return gather(cotangent, index)
        wins = eq(values, gather(node, index))
        ties = scatter(cast(wins, node.dtype), index, node.shape[0])
        return where(wins, gather(cotangent / ties, index), 0)


def scatter(values: Node, index: Node, size: Dim, kind: Reduction = "sum") -> Node:
    return Scatter(kind)(values, index, as_node(size))


def _is_fixed_per_example(dim: Dim) -> bool:
    if isinstance(dim, int) or isinstance(dim.op, Constant) or dim is axis_size(EXAMPLES):
        return True
    return is_a(dim, "mul") and all(map(_is_fixed_per_example, dim.operands))


def is_pooling(node: Node) -> bool:
    """Whether it adds any number of float32 rows, in any order, into a fixed number of them.

    One running total for each would be swamped, so backends keep those totals in float64.
    """
    if node.op != Scatter("sum") or node.dtype != "float32" or node.free:
        return False
    index = node.operands[1]
    is_few = all(map(_is_fixed_per_example, index.shape)) and fixed_size(index.shape) <= MANY_TERMS
    return _is_fixed_per_example(node.shape[0]) and not is_few and not isinstance(index.op, Indices)


@dataclass(frozen=True)
class Indices(Op):
    """An op that makes a vector of integers, as long as its last operand says."""

    def infer(self, *operands: Node) -> Type:
        require(all(operand.dtype == "int64" for operand in operands), "indices are integers")
        return Type("int64", (as_dim(operands[-1]),))


@dataclass(frozen=True)
class Window(Indices):
    """`(bounds, part, size)`: the consecutive rows from `bounds[part]` up to `bounds[part + 1]`."""

    def evaluate(self, *operands: Array) -> Array:
        bounds, part, _ = operands
        return np.arange(bounds[part], bounds[part + 1], dtype=np.int64)


def window(bounds: Node, part: Node) -> Node:
    start, stop = (x if isinstance(bounds.op, Iota) else row(bounds, x) for x in (part, part + 1))
    return Window()(bounds, part, stop - start)


@dataclass(frozen=True)
class Offsets(Indices):
    """`(lengths, size)`: 0, then the running sum of the lengths."""

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate([np.zeros(1, np.int64), np.cumsum(operands[0])])


def offsets(lengths: Node) -> Node:
    count = lengths.shape[0]
    return Offsets()(lengths, as_node(count + 1))


@dataclass(frozen=True)
class Owners(Indices):
    """`(offsets, size)`: for each row, the segment that it lies in."""

    def evaluate(self, *operands: Array) -> Array:
        lengths = np.diff(operands[0])
        return np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)


def owners(starts: Node, size: Dim) -> Node:
    return Owners()(starts, as_node(size))


@dataclass(frozen=True)
class PairCount(Op):
    """`(pair_starts, examples, column_starts)`: the size of a value with two ragged axes.

    Such a value is each example's matrix, row by row. `examples` is the `Owners` of the rows, and
    the others are `Offsets`: of each row's pairs, and of each example along the second axis.
    """

    def infer(self, *operands: Node) -> Type:
        require([x.op for x in operands] == [Offsets(), Owners(), Offsets()], "not of pairs")
        return Type("int64", ())

    def evaluate(self, *operands: Array) -> Array:
        return np.asarray(operands[0][-1])


def places_of_pairs(count: Node) -> tuple[Node, Node]:
    """For each of the pairs that a `PairCount` counts, its row along either ragged axis."""
    pair_starts, examples, column_starts = count.operands
    rows = owners(pair_starts, count)
    position = iota(count) - gather(pair_starts, rows)
    return rows, gather(column_starts, gather(examples, rows)) + position


@dataclass(frozen=True)
class Ranks(Indices):
    """`(keys, bounds, size)`: each row's place in a stable sort by key.

    `bounds[k]` is the number of keys below k, which lets a backend sort by counting.
    """

    def evaluate(self, *operands: Array) -> Array:
        return Inverse().evaluate(np.argsort(operands[0], kind="stable"))


def ranks(keys: Node, bounds: Node) -> Node:
    return Ranks()(keys, bounds, as_node(keys.shape[0]))


@dataclass(frozen=True)
class Inverse(Indices):
    """`(permutation, size)`: the permutation that undoes it."""

    def evaluate(self, *operands: Array) -> Array:
        result = np.empty(len(operands[0]), np.int64)
        result[operands[0]] = np.arange(len(result))
        return result


def inverse(permutation: Node) -> Node:
    if isinstance(permutation.op, Inverse):
        return permutation.operands[0]
    return Inverse()(permutation, as_node(permutation.shape[0]))


@dataclass(frozen=True)
class Depths(Indices):
    """`(children, size)`: each row's height above the leaves. Children are earlier rows, or -1."""

    def evaluate(self, *operands: Array) -> Array:
        depths = [0] * len(operands[0]) + [-1]
        for row, children in enumerate(operands[0].tolist()):
            depths[row] = 1 + max((depths[child] for child in children), default=-1)
        return np.array(depths[:-1], np.int64)


def depths(children: Node) -> Node:
    return Depths()(children, as_node(children.shape[0]))


def row(x: Node, position: Dim) -> Node:
    return gather(x, position if isinstance(position, Node) else constant(position, "int64"))
