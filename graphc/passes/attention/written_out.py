"""Finds attention that was written as `softmax(q @ k.T * scale) @ v`, perhaps with dropout.

One with a mask stays as it is, since there a hidden NaN spreads and an empty softmax is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphc.ir.arrays import Contract, reduce, reshape, transpose
from graphc.ir.attention import flaws, matrix_shape, over_width
from graphc.ir.elementwise import cast, eq, is_a, where
from graphc.ir.leaves import constant
from graphc.ir.node import Node


class WrittenOut(NamedTuple):
    q: Node
    k: Node
    v: Node
    factor: Node
    axes: list[int]
    """The transpose that takes the attention to the product."""


def written_out(product: Node, is_private: Callable[[Node], bool]) -> WrittenOut | None:
    """`is_private` says whether a value has one reader. If not, it would be stored anyway."""
    if not isinstance(op := product.op, Contract) or len(op.summed) != 1:
        return None
    sides = list(zip(product.operands, (op.left, op.right), strict=True))
    for (weights, labels), (values, own) in sides, reversed(sides):
        widths = [label for label in own if label not in labels]
        if len(labels) < 2 or labels[-1] != op.summed[0] or len(widths) != 1:
            continue
        v = _stacked(values, own, [*labels[:-2], labels[-1], *widths])
        choices = [(weights, constant(1, weights.dtype))]
        choices += [(a, b) for a, b in _both_ways(weights, "mul") if a.shape == weights.shape]
        for softmax, factor in choices:
            scores = _logits(softmax) if is_private(weights) and is_private(softmax) else None
            if v and scores and (found := _queries_and_keys(scores)):
                axes = [[*labels[:-1], *widths].index(label) for label in op.out]
                return WrittenOut(_spoiled(*found), found[1], v, factor, axes)
    return None


def _both_ways(node: Node, name: str) -> list[Sequence[Node]]:
    return [node.operands, node.operands[::-1]] if is_a(node, name) else []


def _logits(node: Node) -> Node | None:
    """Of a softmax along the last axis, as `ops.softmax` writes it."""
    shifted = node
    for name, position in ("where", 2), ("div", 0), ("exp", 0):
        if not is_a(shifted, name):
            return None
        shares, shifted = shifted, shifted.operands[position]
    if not is_a(shifted, "sub") or matrix_shape(shifted.operands[1])[1] != 1:
        return None
    is_empty = eq(total := over_width(shares), 0)
    softmax = where(is_empty, math.nan, shares / where(is_empty, 1, total))
    return (
        shifted.operands[0] if node is softmax and shifted.operands[0].shape == node.shape else None
    )


def _queries_and_keys(scores: Node) -> tuple[Node, Node] | None:
    quotients = [scores.operands] if is_a(scores, "div") else []
    for x, scale in _both_ways(scores, "mul") + quotients:
        is_by_query = x.shape == scores.shape and matrix_shape(scale)[1] == 1
        if is_by_query and (found := _queries_and_keys(x)):
            return scores.op(found[0], scale), found[1]
    if not isinstance(op := scores.op, Contract) or len(op.summed) != 1:
        return None
    *lead, query, key = op.out
    sides = list(zip(scores.operands, (op.left, op.right), strict=True))
    first, second = sides if query in op.left else reversed(sides)
    q, k = _stacked(*first, [*lead, query, *op.summed]), _stacked(*second, [*lead, key, *op.summed])
    return (q, k) if q and k else None


def _stacked(x: Node, labels: Sequence[int], wanted: Sequence[int]) -> Node | None:
    """With its axes in the wanted order. It may lack any but the last two."""
    if not set(wanted[-2:]) <= set(labels) <= set(wanted):
        return None
    moved = transpose(x, [labels.index(label) for label in wanted if label in labels])
    return reshape(
        moved, [x.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    )


def _spoiled(q: Node, k: Node) -> Node:
    """`q`, with NaN where infinities may make all scores -inf. Attention would give zeros there."""
    finite_keys = reduce(cast(eq(flaws(k), 0), "int64"), "sum", [k.rank - 2])
    return where(reshape(finite_keys, [*k.shape[:-2], 1, 1]) > 0, q + flaws(q), math.nan)
