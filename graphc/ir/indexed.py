"""Ops that read and write one example's elements by an index for each of several axes.

The indices have one shape and are in range. Batching makes of them one index into flat rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.ir.arrays import Reduction, broadcast
from graphc.ir.elementwise import broadcast_shapes
from graphc.ir.leaves import as_dim, as_node
from graphc.ir.node import Dim, Node, Op, Shape, Type, require


def _shape_of(indices: Sequence[Node]) -> Shape:
    fits = indices and all(index.type == ("int64", indices[0].shape) for index in indices)
    require(fits, "indices are integers of one shape")
    return indices[0].shape


def _broadcast(indices: Sequence[Node]) -> list[Node]:
    shape = broadcast_shapes(index.shape for index in indices)
    return [broadcast(index, shape) for index in indices]


@dataclass(frozen=True)
class Take(Op):
    """`(x, *indices)`: `x[*indices]`."""

    def infer(self, *operands: Node) -> Type:
        x, *indices = operands
        require(len(indices) <= x.rank, "too many indices")
        return Type(x.dtype, _shape_of(indices) + x.shape[len(indices) :])


def take(x: Node, indices: Sequence[Node]) -> Node:
    return Take()(x, *_broadcast(indices))


@dataclass(frozen=True)
class Put(Op):
    """`(values, *indices, *sizes)`: at each place, the reduction of the values sent to it.

    Where none is sent it is `identity(kind, dtype)`. The sum of booleans is `or`.
    """

    kind: Reduction

    def infer(self, *operands: Node) -> Type:
        values, *rest = operands
        indices, sizes = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        shape = _shape_of(indices)
        require(len(indices) == len(sizes), "one size is needed for each index")
        require(values.shape[: len(shape)] == shape, "an index is needed for each value")
        require(values.dtype != "bool" or self.kind == "sum", "booleans have only a sum")
        return Type(values.dtype, (*map(as_dim, sizes), *values.shape[len(shape) :]))


def put(
    values: Node, indices: Sequence[Node], sizes: Sequence[Dim], kind: Reduction = "sum"
) -> Node:
    return Put(kind)(values, *_broadcast(indices), *map(as_node, sizes))


def indices_of(node: Node) -> list[tuple[Node, Dim]]:
    """The indices of a `Gather`, `Take` or `Put`, each with the size of its axis."""
    if isinstance(node.op, Put):
        return list(zip(node.operands[1 : 1 + len(node.operands) // 2], node.shape, strict=False))
    return list(zip(node.operands[1:], node.operands[0].shape, strict=False))
