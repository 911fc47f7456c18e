"""Derivatives of one example's values, which are values themselves, and so nest to any order."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from graphc.derivatives.variables import distinguished
from graphc.ir.arrays import fixed_size
from graphc.ir.derivatives import Derivative
from graphc.ir.node import is_float
from graphc.ops import concat
from graphc.ops.shapes import reshaped
from graphc.tracing.blame import shape_error, trace_error, users_line
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import check_size, ragged_axes
from graphc.tracing.trees import leaves, rebuilt
from graphc.value import Value, apply, describe, owner, promoted, with_recipes


def grad(y: Any, x: Any) -> Any:
    """The derivative of one example's scalar `y`, shaped like `x`.

    `x` is a float value that `y` was computed from, or a tuple, list or dict of them.
    """
    return jacobian(_scalar(y, "grad"), x)


def jacobian(y: Any, x: Any) -> Any:
    """The derivative of each element of `y` by each of `x`, shaped `(*y.shape, *x.shape)`.

    Where either is a tuple, list or dict, the result is nested as `y` is, and inside that as `x`.
    """
    xs = [_variable(leaf) for leaf in leaves(x)]
    ys = list(map(_result, leaves(y)))
    return rebuilt(y, [rebuilt(x, row) for row in _blocks(ys, xs)])


def hessian(y: Any, x: Any) -> Any:
    """The second derivatives of one example's scalar `y`, shaped `(*x.shape, *x.shape)`.

    For a tuple, list or dict `x`, `result[i][j]` is the block of `x[i]` and `x[j]`.
    """
    return jacobian(jacobian(_scalar(y, "hessian"), x), x)


def _blocks(ys: Sequence[Value], xs: Sequence[Value]) -> list[list[Value]]:
    """By `y`, then by `x`. Several `ys` are joined if they can be, to share one backward pass."""
    if len(ys) < 2 or any(ragged_axes(y._node.shape) for y in ys):
        return [_derivatives(y, xs) for y in ys]
    joined = _derivatives(concat([y.flatten() for y in ys]), xs)
    ends = accumulate(fixed_size(y._node.shape) for y in ys)
    return [
        [
            reshaped(rows[end - fixed_size(y._node.shape) : end], y._node.shape + x._node.shape)
            for rows, x in zip(joined, xs, strict=True)
        ]
        for y, end in zip(ys, ends, strict=True)
    ]


def _derivatives(y: Value, xs: Sequence[Value]) -> list[Value]:
    model = owner([y, *xs])
    for x in xs:
        captured(x._node)  # refuses one that has left its loop
    operands = distinguished(apply(lambda node: node, y), xs, model)
    operands[0] = captured(operands[0], even_constant=True)
    found = []
    for position in range(len(xs)):
        node = captured(Derivative(position)(*operands))
        check_size(node.shape)
        node.site = users_line()
        found.append(Value(node, model))
    return with_recipes(found, lambda y, *xs: _derivatives(y, xs), y, *xs)


def _scalar(y: Any, call: str) -> Value:
    y = _result(y)
    if any(dim != 1 for dim in y._node.shape):
        raise shape_error(
            f"`{call}` takes a scalar for one example, not {describe(y)}",
            "Reduce it with `gx.sum`, or use `gx.jacobian` for the derivative of each element",
        )
    return reshaped(y, ())


def _result(y: Any) -> Value:
    if callable(y):
        raise trace_error(
            "a derivative is taken of a value, not of a function",
            "Call the function first, as in `gx.grad(f(x), x)`",
        )
    return promoted(y, at_least="float")[0]


def _variable(x: Any) -> Value:
    if not isinstance(x, Value):
        raise trace_error(
            f"a derivative is taken with respect to values, not to a `{type(x).__name__}`",
            "Pass the value that the result was computed from; `gx.asarray` makes one of an array",
        )
    if not is_float(x._node.dtype):
        raise shape_error(
            f"a derivative cannot be taken with respect to {describe(x)}",
            "Convert it with `gx.astype(x, float)`, and compute the result from that",
        )
    return x
