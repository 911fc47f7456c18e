"""Matrix products. Each is one contraction, with no copy or transpose before it."""

from __future__ import annotations

from graphc.ir.arrays import contract
from graphc.ops.arguments import common_shape, listed
from graphc.ops.shapes import reshape, reshaped
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import mismatch_remedy
from graphc.value import Value, ValueLike, apply, asarray, promoted

_ROW, _INNER, _COLUMN = -1, -2, -3  # labels, beside 0, 1, ... for the axes that stack matrices


def matmul(a: ValueLike, b: ValueLike) -> Value:
    """`a @ b`, as in NumPy. Any of the axes may be ragged."""
    a, b = given = asarray(a), asarray(b)
    problem = f"cannot take the matrix product of {listed(given)}"
    if not a.ndim or not b.ndim:
        raise shape_error(problem, "Multiply by a scalar with `*`")
    inner = a._node.shape[-1], b._node.shape[-2:][0]
    if inner[0] != inner[1]:
        raise shape_error(problem, mismatch_remedy(*inner))
    stack = common_shape("take the matrix product of", given, [x._node.shape[:-2] for x in given])

    def labelled(x: Value, own: list[int]) -> tuple[Value, list[int]]:
        """An axis that would be broadcast is dropped instead."""
        dims = x._node.shape[:-2]
        kept = [i for i, dim in enumerate(dims, len(stack) - len(dims)) if dim == stack[i]]
        return reshaped(x, [*(stack[i] for i in kept), *x._node.shape[-2:]]), kept + own

    rows, columns = [_ROW] * (a.ndim > 1), [_COLUMN] * (b.ndim > 1)
    a, b = promoted(a, b, at_least="int64")
    a, left = labelled(a, [*rows, _INNER])
    b, right = labelled(b, [_INNER, *columns])
    out = [*range(len(stack)), *rows, *columns]
    product = apply(lambda x, y: contract(x, left, y, right, out), a, b)
    return product != 0 if all(x.dtype == bool for x in given) else product


def linear(x: Value, weight: Value) -> Value:
    """`x @ weight.T` for a matrix of weights whose size the caller has checked."""
    rows = list(range(x.ndim - 1))
    return apply(
        lambda a, b: contract(a, [*rows, _INNER], b, [_COLUMN, _INNER], [*rows, _COLUMN]),
        *promoted(x, weight),
    )


def outer(a: ValueLike, b: ValueLike) -> Value:
    """Every element of `a` times every element of `b`, as a matrix."""
    return reshape(a, -1)[:, None] * reshape(b, -1)
