"""Finds matrix products that were written as sums, such as `sum(weights * x, axis=1)`.

Assumes a simplified batched graph, in which the examples may be what one factor lacks. Guarantees
the same terms, in a form that every backend tiles and that no gradient has to broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.ir.arrays import Reduce, contract, reshape
from graphc.ir.elementwise import is_a
from graphc.ir.graph import rewrite
from graphc.ir.node import Dim, Node, is_float


def find_products(roots: Sequence[Node]) -> list[Node]:
    def rule(node: Node, operands: list[Node]) -> Node:
        node = node.with_operands(operands)
        if not isinstance(node.op, Reduce) or node.op.kind != "sum" or not is_float(node.dtype):
            return node
        return (is_a(operands[0], "mul") and _product(node, node.op.axes)) or node

    return rewrite(roots, rule)


def _product(total: Node, summed: Sequence[int]) -> Node | None:
    """None unless each factor is used again along an axis of the other, as tiles need."""
    terms = total.operands[0]
    left, right = (_long_axes(factor, terms.rank) for factor in terms.operands)
    if not set(summed) <= left.keys() & right.keys():
        return None
    if left.keys() <= right.keys() or right.keys() <= left.keys():
        return None
    out = sorted((left.keys() | right.keys()) - set(summed))
    a, b = terms.operands
    return reshape(contract(*_side(a, left, summed), *_side(b, right, summed), out), total.shape)


def _long_axes(factor: Node, rank: int) -> dict[int, Dim]:
    return {axis: dim for axis, dim in enumerate(factor.shape, rank - factor.rank) if dim != 1}


def _side(factor: Node, dims: dict[int, Dim], summed: Sequence[int]) -> tuple[Node, list[int]]:
    """With its labels. Neighbouring summed axes become one, as layouts are chosen only for that."""
    sizes = [size for axis in summed if isinstance(size := dims[axis], int)]
    if len(sizes) == len(summed) == summed[-1] - summed[0] + 1:
        dims = {axis: dim for axis, dim in dims.items() if axis not in summed[1:]}
        dims[summed[0]] = math.prod(sizes)
    return reshape(factor, list(dims.values())), list(dims)
