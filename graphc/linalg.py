"""Solving and factoring small matrices, which lie on the last two axes as in `numpy.linalg`.

Each elimination is written out in ops, so it is batched and differentiated as any formula is. A
matrix that has no answer gives NaN or infinities, where NumPy would raise.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphc import ops
from graphc.ops.arguments import common_shape
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike, describe, promoted

__all__ = ["cholesky", "inv", "slogdet", "solve"]

_MOST_ROWS = 32
"""Each row adds ops to the graph, and so to the time that compiling takes."""


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


class _Pivot(NamedTuple):
    """One step of Gaussian elimination, on the m rows and columns that are left."""

    chosen: Value
    """(..., m, 1): true in the row that changes places with the first."""
    row: Value
    """(..., 1, m): that row."""
    factors: Value
    """(..., m - 1, 1): how much of it to take from each other row."""


def solve(a: ValueLike, b: ValueLike) -> Value:
    """The `x` with `a @ x == b`, by partial pivoting. `b` is a vector, or (..., n, k)."""
    a, b = promoted(_square(a, "solve"), b)
    rest = b[:, None] if b.ndim == 1 else b
    if rest._node.shape[-2:-1] != a._node.shape[-1:]:
        raise shape_error(
            f"cannot solve {describe(a)} for {describe(b)}",
            f"Give one vector of {a.shape[-1]}, or vectors as columns: [..., {a.shape[-1]}, k]",
        )
    common_shape("solve with", [a[..., :1, :1], rest[..., :1, :]])
    triangle = []
    for pivot in _pivots(a):
        top, rest = _exchanged(rest, pivot.chosen)
        rest = rest - pivot.factors * top
        triangle.append((pivot.row, top))
    x = rest
    for row, top in reversed(triangle):
        x = ops.concat([(top - row[..., 1:] @ x) / row[..., :1], x], -2)
    return x[..., 0] if b.ndim == 1 else x


def inv(a: ValueLike) -> Value:
    """The inverse."""
    a = _square(a, "inv")
    return solve(a, ops.astype(np.eye(a.shape[-1]), a._node.dtype))


def slogdet(a: ValueLike) -> SlogdetResult:
    """The determinant's sign and the logarithm of its size. Of a singular matrix, 0 and -inf."""
    pivots = list(_pivots(_square(a, "slogdet")))
    diagonal = ops.concat([x.row[..., 0, :1] for x in pivots], -1)
    is_exchanged = ops.concat([~x.chosen[..., 0, :] for x in pivots], -1)
    size = ops.sum(ops.log(ops.abs(diagonal)), -1)
    flips = ops.sum(is_exchanged ^ (diagonal < 0), -1)
    sign = ops.min(ops.sign(ops.abs(diagonal)), -1)
    return SlogdetResult(ops.where(flips & 1, -sign, sign), size)


def cholesky(a: ValueLike, *, upper: bool = False) -> Value:
    """The lower triangular `L` with `L @ L.T == a`, which reads only the lower triangle of `a`.

    With `upper`, both are the upper triangles. Unless `a` is positive definite, some of it is NaN.
    """
    rest, columns = _square(a, "cholesky"), []
    if upper:
        return _transposed(cholesky(_transposed(rest)))
    for done in range(rest.shape[-1]):
        column = rest[..., :1] / ops.sqrt(rest[..., :1, :1])
        below = column[..., 1:, :]
        rest = rest[..., 1:, 1:] - below * _transposed(below)
        above = ops.zeros((*column.shape[:-2], done, 1), column._node.dtype)
        columns.append(ops.concat([above, column], -2))
    return ops.concat(columns, -1)


def _square(a: ValueLike, name: str) -> Value:
    (a,) = promoted(a, at_least="float")
    rows = a._node.shape[-1] if a.ndim > 1 else None
    if not isinstance(rows, int) or not rows or a._node.shape[-2] != rows:
        raise shape_error(
            f"`{name}` cannot take {describe(a)}",
            "It takes square matrices of a fixed size, on the last two axes",
        )
    if rows > _MOST_ROWS:
        raise shape_error(
            f"`{name}` takes matrices of up to {_MOST_ROWS} rows, not {describe(a)}",
            "Factor a constant matrix with NumPy beforehand, learn a triangular factor in place of "
            "the matrix, or iterate with `gx.scan`",
        )
    return a


def _transposed(x: Value) -> Value:
    return ops.transpose(x, [*range(x.ndim - 2), -1, -2])


def _pivots(rest: Value) -> Iterator[_Pivot]:
    for rows in range(rest.shape[-1], 0, -1):
        best = ops.argmax(ops.abs(rest[..., :1]), -2, keepdims=True)
        chosen = best == np.arange(rows)[:, None]
        row, others = _exchanged(rest, chosen)
        # The pivot is the largest of its column, so if it is 0 there is nothing to take away.
        factors = others[..., :1] / ops.where(row[..., :1] == 0, 1, row[..., :1])
        rest = others[..., 1:] - factors * row[..., 1:]
        yield _Pivot(chosen, row, factors)


def _exchanged(x: Value, chosen: Value) -> tuple[Value, Value]:
    """The first row and the others, once the `chosen` one has changed places with the first."""
    first = ops.sum(ops.where(chosen, x, 0), -2, keepdims=True)
    return first, ops.where(chosen[..., 1:, :], x[..., :1, :], x[..., 1:, :])
