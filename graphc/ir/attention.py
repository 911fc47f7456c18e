"""Attention as it is traced, and what it means in simpler ops.

`specialize` replaces each one by those ops, or by a `FusedAttention`, which stores no scores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphc.ir.arrays import contract, filled_with, reduce, reshape
from graphc.ir.elementwise import broadcast_shapes, eq, exp, stop_gradient, where
from graphc.ir.leaves import iota
from graphc.ir.node import Node, Op, Shape, Type, is_float, require

_QUERY, _KEY, _WIDTH = -1, -2, -3  # labels, beside 0, 1, ... for the leading axes


@dataclass(frozen=True)
class Attention(Op):
    """`(q, k, v, bias, factor)`: `(softmax(q @ k.T + bias) * factor) @ v`, for stacks of each.

    A key is hidden from a query where `bias` is -inf, and with `is_causal` if it comes later. What
    is hidden has no effect, even as NaN. A query that sees no key gives zeros.
    """

    is_causal: bool

    def infer(self, *operands: Node) -> Type:
        q, k, v, bias, factor = operands
        require(is_float(q.dtype) and {x.dtype for x in operands} == {q.dtype}, "dtypes differ")
        require(min(q.rank, k.rank, v.rank) >= 2, "attention takes matrices")
        require(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2], "sizes differ")
        pairs = (*leading_shape(q, k, v), q.shape[-2], k.shape[-2])
        require(broadcast_shapes([pairs, bias.shape, factor.shape]) == pairs, "a mask is too large")
        return Type(q.dtype, (*pairs[:-1], v.shape[-1]))


def leading_shape(*matrices: Node) -> Shape:
    return broadcast_shapes(x.shape[:-2] for x in matrices)


def matrix_shape(x: Node) -> Shape:
    """Its last two sizes, as it broadcasts."""
    return (1, 1, *x.shape)[-2:]


def composition(is_causal: bool, q: Node, k: Node, v: Node, bias: Node, factor: Node) -> Node:
    """An `Attention` by way of a score for each pair. Hidden rows must be finite."""
    shares, total = _shares(is_causal, q, k, bias)
    mixed = _product(shares * factor, (_QUERY, _KEY), v, (_KEY, _WIDTH), (_QUERY, _WIDTH))
    return mixed / total  # there are fewer results to divide than shares


def weights(is_causal: bool, q: Node, k: Node, bias: Node) -> Node:
    """`(..., queries, keys)`: the softmax."""
    shares, total = _shares(is_causal, q, k, bias)
    return shares / total


def flaws(x: Node) -> Node:
    """A column that is NaN for each row that is not finite, and otherwise 0."""
    return over_width(stop_gradient(x) - stop_gradient(x))


def over_width(x: Node) -> Node:
    """The sum along the last axis, which keeps a size of 1."""
    return reshape(reduce(x, "sum", [x.rank - 1]), [*x.shape[:-1], 1])


def _shares(is_causal: bool, q: Node, k: Node, bias: Node) -> tuple[Node, Node]:
    scores = _product(q, (_QUERY, _WIDTH), k, (_KEY, _WIDTH), (_QUERY, _KEY))
    if filled_with(bias) != 0:
        scores = where(eq(bias, -math.inf), -math.inf, scores + bias)
    if is_causal:
        queries, keys = scores.shape[-2:]
        scores = where(reshape(iota(queries), [queries, 1]) >= iota(keys), scores, -math.inf)
    peak = reduce(stop_gradient(scores), "max", [scores.rank - 1])
    shares = exp(scores - reshape(where(eq(peak, -math.inf), 0, peak), [*peak.shape, 1]))
    total = over_width(shares)
    return shares, where(eq(total, 0), 1, total)


def _product(
    a: Node, left: tuple[int, int], b: Node, right: tuple[int, int], out: tuple[int, int]
) -> Node:
    """Of stacks of matrices. An axis that would be broadcast is dropped instead."""
    stack = leading_shape(a, b)

    def side(x: Node, own: tuple[int, int]) -> tuple[Node, list[int]]:
        dims = enumerate(x.shape[:-2], len(stack) + 2 - x.rank)
        kept = [axis for axis, dim in dims if dim == stack[axis]]
        return reshape(x, [*(stack[axis] for axis in kept), *x.shape[-2:]]), [*kept, *own]

    return contract(*side(a, left), *side(b, right), [*range(len(stack)), *out])
