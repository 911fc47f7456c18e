"""Reductions over fixed and ragged axes, and the functions built on them.

Each guards against an empty axis only where the axis can be empty.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.ir.arrays import Reduction, fixed_size, identity, reduce
from graphc.ir.leaves import iota
from graphc.ir.node import is_float
from graphc.ops.arguments import parse_axes, parse_axis
from graphc.ops.elementwise import astype, exp, log, maximum, sqrt, stop_gradient, where
from graphc.ops.shapes import reshaped, squeeze
from graphc.tracing.sizes import ragged_axes
from graphc.value import Axes, Value, ValueLike, apply, asarray, promoted


def count(x: Value, axes: Sequence[int]) -> Value | int:
    """How many elements a reduction over `axes` takes in."""
    dims = [x._node.shape[axis] for axis in axes]
    total: Value | int = fixed_size(dims)
    for size in ragged_axes(dims):
        length = Value(size, x._model)
        total = length if isinstance(total, int) and total == 1 else total * length
    return total


def _reduced(x: Value, kind: Reduction, axes: Sequence[int], keepdims: bool) -> Value:
    (x,) = promoted(x, at_least="int64")
    result = apply(lambda node: reduce(node, kind, axes), x)
    kept = [1 if axis in axes else dim for axis, dim in enumerate(x._node.shape)]
    return reshaped(result, kept) if keepdims else result


def _unless_empty(result: Value, elements: Value | int, otherwise: int) -> Value:
    if isinstance(elements, int) and elements:
        return result
    return where(elements > 0, result, otherwise)


def sum(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum over some axes, by default all. Booleans are counted."""
    x = asarray(x)
    return _reduced(x, "sum", parse_axes(x, axis), keepdims)


def mean(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean over some axes, by default all. Over nothing it is 0."""
    (x,) = promoted(x, at_least="float")
    elements = count(x, parse_axes(x, axis))
    divisor = (elements or 1) if isinstance(elements, int) else maximum(elements, 1)
    return sum(x, axis, keepdims) / divisor


def centred(x: Value, axis: Axes) -> Value:
    """`x` less its mean. Far from 0 a mean's rounding can outweigh the spread, so it takes two."""
    roughly = x - stop_gradient(mean(x, axis, keepdims=True))
    return roughly - mean(roughly, axis, keepdims=True)


def var(x: ValueLike, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
    """The variance, divided by the count less `ddof` as in NumPy. Over nothing it is 0."""
    x = asarray(x)
    squares = centred(x, axis) ** 2
    if ddof == 0:
        return mean(squares, axis, keepdims)
    elements = count(x, parse_axes(x, axis))
    return sum(squares, axis, keepdims) / _unless_empty(maximum(elements - ddof, 0), elements, 1)


def std(x: ValueLike, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
    """The square root of `var`. Where it is 0, so is its slope."""
    variance = var(x, axis, keepdims, ddof=ddof)
    return where(variance == 0, 0, sqrt(where(variance == 0, 1, variance)))


def _extreme(x: ValueLike, kind: Reduction, axis: Axes, keepdims: bool) -> Value:
    x = asarray(x)
    axes = parse_axes(x, axis)
    result = _unless_empty(_reduced(x, kind, axes, keepdims), count(x, axes), 0)
    return astype(result, bool) if x.dtype == bool else result


def max(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """The largest element. Ties share the gradient evenly. Over nothing it is 0."""
    return _extreme(x, "max", axis, keepdims)


def min(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """The smallest element. Ties share the gradient evenly. Over nothing it is 0."""
    return _extreme(x, "min", axis, keepdims)


def any(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether some element is true."""
    return sum(astype(x, bool), axis, keepdims) > 0


def all(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether every element is true."""
    return ~any(~astype(x, bool), axis, keepdims)


def _first_extreme(x: ValueLike, kind: Reduction, axis: int | None, keepdims: bool) -> Value:
    x = stop_gradient(x)
    axes = parse_axes(x, None) if axis is None else (parse_axis(x, axis),)
    position = asarray(0)
    for a in axes:
        size = x._node.shape[a]
        along = reshaped(Value(iota(size), None), [size, *[1] * (x.ndim - a - 1)])
        position = along if a == axes[0] else position * count(x, [a]) + along
    wins = x == _reduced(x, kind, axes, keepdims=True)
    if is_float(x._node.dtype):
        wins = wins | (x != x)  # a NaN is the extreme, but equals nothing
    first = _reduced(where(wins, position, identity("min", "int64")), "min", axes, keepdims)
    return _unless_empty(first, count(x, axes), -1)


def argmax(x: ValueLike, axis: int | None = None, keepdims: bool = False) -> Value:
    """Where the first largest element is, by default in the flattened `x`. Over nothing, -1."""
    return _first_extreme(x, "max", axis, keepdims)


def argmin(x: ValueLike, axis: int | None = None, keepdims: bool = False) -> Value:
    """Where the first smallest element is, by default in the flattened `x`. Over nothing, -1."""
    return _first_extreme(x, "min", axis, keepdims)


def _peak(x: Value, axis: Axes) -> Value:
    """What to subtract so that `exp` cannot overflow. It cancels, so it needs no gradient."""
    peak = _reduced(stop_gradient(x), "max", parse_axes(x, axis), keepdims=True)
    return where(peak == -math.inf, 0, peak)


def _log_total(shifted: Value, axis: Axes) -> Value:
    """`log(sum(exp(shifted)))`, with the axes kept. Over -inf alone its slope is 0, not 0 / 0."""
    total = sum(exp(shifted), axis, keepdims=True)
    return where(total == 0, -math.inf, log(where(total == 0, 1, total)))


def logsumexp(x: ValueLike, axis: Axes = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))` without overflow. Over nothing, or over -inf alone, it is -inf."""
    (x,) = promoted(x, at_least="float")
    peak = _peak(x, axis)
    peak = where(peak < math.inf, peak, 0)
    result = _log_total(x - peak, axis) + peak
    return result if keepdims else squeeze(result, parse_axes(x, axis))


def softmax(x: ValueLike, axis: Axes = -1) -> Value:
    """`exp(x)`, scaled to sum to 1 along an axis. Of -inf alone it is NaN."""
    (x,) = promoted(x, at_least="float")
    weights = exp(x - _peak(x, axis))
    total = sum(weights, axis, keepdims=True)
    # The NaN comes last, so that it spoils no gradient where the caller masks it.
    return where(total == 0, math.nan, weights / where(total == 0, 1, total))


def log_softmax(x: ValueLike, axis: Axes = -1) -> Value:
    """The logarithm of `softmax`, without underflow."""
    (x,) = promoted(x, at_least="float")
    shifted = x - _peak(x, axis)
    return shifted - _log_total(shifted, axis)
