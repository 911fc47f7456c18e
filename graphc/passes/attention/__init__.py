"""Replaces each `Attention` by a `FusedAttention`, or where that cannot serve, by its composition.

Assumes a simplified per-example graph whose derivatives are regions. Guarantees that no fused one
is differentiated twice, and that no gradient has to reach its mask.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from graphc.ir.arrays import (
    Broadcast,
    Contract,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    filled_with,
    fixed_size,
    reshape,
    transpose,
)
from graphc.ir.attention import (
    Attention,
    composition,
    flaws,
    leading_shape,
    matrix_shape,
    over_width,
)
from graphc.ir.derivatives import Perturbed
from graphc.ir.elementwise import Cast, Elementwise, cast, eq, where
from graphc.ir.example import Carry, Children, Pool, Result
from graphc.ir.fused_attention import FusedAttention
from graphc.ir.graph import rewrite, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import Constant, Iota, Placeholder, constant
from graphc.ir.node import Node
from graphc.passes.attention.formulas import as_mask
from graphc.passes.attention.written_out import written_out
from graphc.passes.autodiff import upstream
from graphc.passes.frames import fixed, ragged
from graphc.passes.simplify import simplify

_FEW = 8
"""Queries or keys. With fewer of either, scores take little memory, and would fill no tile."""
_WIDEST = 1024
"""Of a head. A kernel keeps some rows on its stack."""
_PLAIN = Constant | Iota | Elementwise | Cast | Broadcast | Reshape | Slice | Transpose


def lower_attention(roots: Sequence[Node], derivatives: int) -> list[Node]:
    """The caller will differentiate the batched graph so many times."""
    nodes = walk(roots)
    readers = Counter([*roots, *(x for node in nodes for x in node.operands)])
    products = {
        x for x in nodes if isinstance(x.op, Contract) and written_out(x, lambda y: readers[y] == 1)
    }
    if not products and not any(isinstance(node.op, Attention) for node in nodes):
        return list(roots)
    regions = (node for node in nodes if isinstance(node.op, Perturbed))
    orders = Counter(node for region in regions for node in walk([region]) if node.free)

    def rule(node: Node, operands: list[Node]) -> Node:
        result, order = node.with_operands(operands), derivatives + orders[node]
        if isinstance(node.op, Attention):
            parts = _guarded(node.op.is_causal, *operands)
            result = _fused(order, *parts) or composition(*parts)
        elif node in products and (found := written_out(result, lambda _: True)):
            q, k, v, factor, axes = found
            if fused := _fused(order, False, q, k, v, constant(0, q.dtype), factor):
                result = transpose(fused, axes)
        else:
            return result
        for new in set(walk([result])).difference(walk(operands)):
            new.site = node.site if new.operands else new.site
        return result

    return simplify(rewrite(roots, rule))


def _is_causal_table(bias: Node, q: Node, k: Node) -> bool:
    """Whether it is a constant that says what `is_causal` does, as PyTorch's layers ask for."""
    shape = q.shape[-2], k.shape[-2]
    if bias.shape[-2:] != shape or not all(isinstance(x.op, _PLAIN) for x in walk([bias])):
        return False
    (table,) = Interpreter([bias])({})
    return bool((table == np.where(np.tri(*table.shape[-2:]), 0, -math.inf)).all())


def _guarded(
    is_causal: bool, q: Node, k: Node, v: Node, bias: Node, factor: Node
) -> tuple[bool, Node, Node, Node, Node, Node]:
    """A weight of 0 would not stop a NaN. So rows are made finite, and spoil their scores."""

    def finite(x: Node) -> Node:
        return where(eq(x - x, 0), x, 0)

    if _is_causal_table(bias, q, k):
        is_causal, bias = True, constant(0, q.dtype)
    if filled_with(bias) == 0:
        if is_causal:  # a later key's score is replaced, whatever it is
            k, v = k + flaws(v), finite(v)
        return is_causal, q, k, v, bias, factor
    is_hidden, keys, column = eq(bias, -math.inf), k.shape[-2], flaws(k) + flaws(v)
    added = bias + reshape(column, [*column.shape[:-2], 1, keys])
    if is_causal or matrix_shape(bias)[0] != 1:
        added, q = added + flaws(q), finite(q)
    else:  # it stays one row for all queries, which either all see a key or none does
        seen = over_width(cast(~broadcast(is_hidden, [*bias.shape[:-1], keys]), "int64"))
        q = where(seen > 0, q, 0)
    return is_causal, q, finite(k), finite(v), where(is_hidden, -math.inf, added), factor


def _may_learn(*masks: Node) -> bool:
    return any(
        isinstance(x.op, Carry | Children | Result)
        or (isinstance(x.op, Placeholder) and x.op.role == "variable")
        for x in upstream(masks)
    )


def _pays(q: Node, k: Node, v: Node) -> bool:
    lengths, widths = (q.shape[-2], k.shape[-2]), (q.shape[-1], v.shape[-1])
    if min(fixed(lengths), default=_FEW) < _FEW or not fixed_size(leading_shape(q, k, v)):
        return False
    reached = walk([q, k, v], lambda x: () if isinstance(x.op, Pool) else x.operands)
    varies = any(isinstance(x.op, Placeholder) and x.op.role in ("data", "size") for x in reached)
    return varies and all(isinstance(width, int) and 0 < width <= _WIDEST for width in widths)


def _fused(
    order: int, is_causal: bool, q: Node, k: Node, v: Node, bias: Node, factor: Node
) -> Node | None:
    """For derivatives up to this `order`, if it can be. Fixed leading axes become one of heads."""
    is_possible = order == 0 or (order == 1 and not _may_learn(bias, factor))
    if not (is_possible and _pays(q, k, v) and (found := as_mask(bias, factor))):
        return None
    (mask, features), lead = found, leading_shape(q, k, v)
    heads = [axis for axis, dim in enumerate(lead) if isinstance(dim, int)]
    axes = [*(axis for axis in range(len(lead) + 1) if axis not in heads), *heads, len(lead) + 1]

    def by_row(x: Node, *, shares_heads: bool = False) -> Node:
        own = [1 if shares_heads and isinstance(dim, int) else dim for dim in lead]
        moved = transpose(broadcast(x, [*own, *x.shape[-2:]]), axes)
        return reshape(moved, [*ragged(lead), x.shape[-2], fixed_size(own), x.shape[-1]])

    def feature(x: Node, is_by_key: bool) -> Node:
        column = reshape(x, [*x.shape[:-2], matrix_shape(x)[is_by_key], 1])
        column = broadcast(column, [*x.shape[:-2], (k if is_by_key else q).shape[-2], 1])
        rows = by_row(column, shares_heads=fixed_size(x.shape[:-2]) == 1)
        return reshape(rows, rows.shape[:-1])

    queries, keys = q.shape[-2], k.shape[-2]
    lengths = (queries, keys) if isinstance(queries, int) and isinstance(keys, int) else None
    op = FusedAttention(is_causal, mask, lengths)
    mixed = op(*map(by_row, (q, k, v)), *map(feature, features, op.is_by_key[3:]))
    shape = (*lead, queries, v.shape[-1])
    moved = reshape(mixed, [shape[axis] for axis in axes])
    return transpose(moved, [axes.index(axis) for axis in range(len(axes))])
