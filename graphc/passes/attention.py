"""Replaces each `Attention` by a `FusedAttention`, or where that cannot serve, by its composition.

Assumes a simplified per-example graph whose derivatives are regions. Guarantees that no fused one
is differentiated twice, and that no weight reaches its mask.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from graphc.ir.arrays import (
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    filled_with,
    fixed_size,
    reshape,
    transpose,
)
from graphc.ir.attention import Attention, composition, leading_shape, over_width
from graphc.ir.derivatives import Perturbed
from graphc.ir.elementwise import Cast, Elementwise, cast, eq, stop_gradient, where
from graphc.ir.example import Capture, Carry, Children, Pool, Result
from graphc.ir.fused_attention import FusedAttention, Mask
from graphc.ir.graph import rewrite, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import Constant, Iota, Placeholder, constant, placeholder
from graphc.ir.node import Node, Shape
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
    if not any(isinstance(node.op, Attention) for node in nodes):
        return list(roots)
    regions = (node for node in nodes if isinstance(node.op, Perturbed))
    orders = Counter(node for region in regions for node in walk([region]) if node.free)

    def rule(node: Node, operands: list[Node]) -> Node:
        if not isinstance(node.op, Attention):
            return node.with_operands(operands)
        q, k, v, bias, factor = operands
        is_causal = node.op.is_causal
        if _is_causal_mask(bias, q, k):
            is_causal, bias = True, constant(0, q.dtype)
        parts = (*_guarded(is_causal, q, k, v, bias), factor)
        order = derivatives + orders[node]
        may_fuse = order == 0 or (order == 1 and not _may_learn(bias, factor))
        fused = may_fuse and _pays(q, k, v) and _fused(is_causal, *parts)
        result = fused or composition(is_causal, *parts)
        for new in walk([result], lambda x: () if x in operands else x.operands):
            new.site = new.site if new in operands or not new.operands else node.site
        return result

    return simplify(rewrite(roots, rule))


def _is_causal_mask(bias: Node, q: Node, k: Node) -> bool:
    """Whether it is a table of what `is_causal` says, as PyTorch's layers ask for."""
    shape = q.shape[-2], k.shape[-2]
    if bias.shape[-2:] != shape or not all(isinstance(x.op, _PLAIN) for x in walk([bias])):
        return False
    (table,) = Interpreter([bias])({})
    return bool((table == np.where(np.tri(*table.shape[-2:]), 0, -math.inf)).all())


def _guarded(is_causal: bool, q: Node, k: Node, v: Node, bias: Node) -> tuple[Node, ...]:
    """A weight of 0 would not stop a NaN. So rows are made finite, and spoil their scores."""

    def cleaned(x: Node) -> tuple[Node, Node]:
        """With a column that is NaN for the rows that were not finite, and otherwise 0."""
        zeros = stop_gradient(x) - stop_gradient(x)
        return where(eq(zeros, 0), x, 0), over_width(zeros)

    if filled_with(bias) == 0:
        if not is_causal:
            return q, k, v, bias
        v, flaws = cleaned(v)  # a later key's score is replaced, whatever it is
        return q, k + flaws, v, bias
    (k, of_k), (v, of_v) = cleaned(k), cleaned(v)
    flaws = of_k + of_v
    flaws = reshape(flaws, [*flaws.shape[:-2], 1, k.shape[-2]])
    is_hidden = eq(bias, -math.inf)
    if is_causal or _matrix_shape(bias)[0] != 1:
        q, of_q = cleaned(q)
        flaws += of_q
    else:  # the bias stays one row for all queries, which either all see a key or none does
        q = where(
            over_width(cast(~broadcast(is_hidden, [*bias.shape[:-1], k.shape[-2]]), "int64")) > 0,
            q,
            0,
        )
    return q, k, v, where(is_hidden, -math.inf, bias + flaws)


def _matrix_shape(x: Node) -> Shape:
    return (1, 1, *x.shape)[-2:]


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


def _fused(is_causal: bool, q: Node, k: Node, v: Node, bias: Node, factor: Node) -> Node | None:
    """None if a mask is no formula. The fixed leading axes become one of heads."""
    lead = leading_shape(q, k, v)
    order = sorted(
        range(len(lead) + 2),
        key=lambda a: (a > len(lead), a < len(lead) and isinstance(lead[a], int)),
    )

    def by_row(x: Node, *, shares_heads: bool = False) -> Node:
        own = [1 if shares_heads and isinstance(dim, int) else dim for dim in lead]
        moved = transpose(broadcast(x, [*own, *x.shape[-2:]]), order)
        return reshape(moved, [*ragged(lead), x.shape[-2], fixed_size(own), x.shape[-1]])

    def feature(x: Node, length: Shape) -> Node:
        column = reshape(x, [*x.shape[:-2], *(length if _matrix_shape(x) != (1, 1) else [1]), 1])
        column = broadcast(column, [*x.shape[:-2], *length, 1])
        rows = by_row(column, shares_heads=fixed_size(x.shape[:-2]) == 1)
        return reshape(rows, rows.shape[:-1])

    formulas = _Formulas()
    try:
        terms = [
            None if filled_with(x) == n else formulas.of(x) for x, n in ((bias, 0), (factor, 1))
        ]
    except _NoFormulaError:
        return None
    mask = Mask(
        terms[0], terms[1], tuple(formulas.by_query.values()), tuple(formulas.by_key.values())
    )
    lengths = fixed((q.shape[-2], k.shape[-2]))
    op = FusedAttention(is_causal, mask, (lengths[0], lengths[1]) if len(lengths) == 2 else None)
    mixed = op(
        *map(by_row, (q, k, v)),
        *(feature(x, q.shape[-2:-1]) for x in formulas.by_query),
        *(feature(x, k.shape[-2:-1]) for x in formulas.by_key),
    )
    shape = (*lead, q.shape[-2], v.shape[-1])
    moved = reshape(mixed, [shape[axis] for axis in order])
    return transpose(moved, [order.index(axis) for axis in range(len(order))])


class _NoFormulaError(Exception):
    pass


class _Formulas:
    """Takes values of pairs apart, down to those that vary along the queries or the keys alone."""

    def __init__(self) -> None:
        self.by_query: dict[Node, Node] = {}
        self.by_key: dict[Node, Node] = {}
        """Each such value, with the placeholder that stands for it."""

    def of(self, root: Node, placed: Callable[[Node], Node] = lambda x: x) -> Node:
        """`placed` takes a value that broadcasts against `root` to the axes of the scores."""

        def parts(node: Node) -> Sequence[Node]:
            if 1 in _matrix_shape(node) or isinstance(node.op, Reshape):
                return ()
            if isinstance(node.op, Capture | Broadcast):
                return [node.operands[isinstance(node.op, Capture)]]
            if isinstance(node.op, Elementwise | Cast):
                return node.operands
            raise _NoFormulaError

        found: dict[Node, Node] = {}
        for node in walk([root], parts):
            operands = [found[x] for x in parts(node)]
            if (value := filled_with(node)) is not None:
                found[node] = constant(value, node.dtype)
            elif 1 in _matrix_shape(node):
                found[node] = self._feature(placed(node))
            elif isinstance(node.op, Reshape):
                found[node] = self._of_reshape(node, placed)
            else:
                is_view = isinstance(node.op, Capture | Broadcast)
                found[node] = operands[0] if is_view else node.op(*operands)
        return found[root]

    def _of_reshape(self, node: Node, placed: Callable[[Node], Node]) -> Node:
        source = node.operands[0]
        if source.shape[-2:] != node.shape[-2:]:
            raise _NoFormulaError

        def reshaped(x: Node) -> Node:
            if x.rank > 2:
                x = broadcast(x, source.shape[:-2] + x.shape[-2:])
                x = reshape(x, node.shape[:-2] + x.shape[-2:])
            return placed(x)

        return self.of(source, reshaped)

    def _feature(self, x: Node) -> Node:
        side, name = (self.by_query, "query") if _matrix_shape(x)[1] == 1 else (self.by_key, "key")
        return side.setdefault(x, placeholder("data", f"{name} {len(side)}", x.dtype))
