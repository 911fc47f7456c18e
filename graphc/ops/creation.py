"""Values made from a shape. It may hold ragged axes, so `gx.zeros(x.shape)` always works."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.ir import arrays
from graphc.ir.example import TRAINING
from graphc.ir.leaves import as_node, iota
from graphc.ops.arguments import is_integer, parse_axis, parse_dim, parse_shape
from graphc.ops.elementwise import astype
from graphc.tracing.blame import shape_error
from graphc.tracing.dtypes import parse_dtype
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, asarray


def zeros(shape: Any, dtype: Any = None) -> Value:
    """Zeros, in the composition's precision unless `dtype` says otherwise."""
    return Value(arrays.full(parse_shape(shape), 0, parse_dtype(dtype, None)), None)


def ones(shape: Any, dtype: Any = None) -> Value:
    """Ones, in the composition's precision unless `dtype` says otherwise."""
    return Value(arrays.full(parse_shape(shape), 1, parse_dtype(dtype, None)), None)


def zeros_like(x: ValueLike) -> Value:
    """Zeros of the shape and dtype of `x`."""
    x = asarray(x)
    return Value(arrays.full(x._node.shape, 0, x._node.dtype), x._model)


def ones_like(x: ValueLike) -> Value:
    """Ones of the shape and dtype of `x`."""
    x = asarray(x)
    return Value(arrays.full(x._node.shape, 1, x._node.dtype), x._model)


def arange(start: Any, stop: Any = None, step: float = 1, dtype: Any = None) -> Value:
    """As NumPy's. `gx.arange(gx.length(x))` numbers the rows of a ragged `x`, on the same axis."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(step, int | float | np.number) or step == 0:
        raise shape_error(f"`arange` cannot step by {step!r}", "Give a number other than 0")
    if not isinstance(start, Value | str) and not isinstance(stop, Value | str):
        check_size((int(max((stop - start) / step, 0)),))
        result = asarray(np.arange(start, stop, step))
    else:
        if not is_integer(step):
            raise shape_error("`arange` over a length steps by integers", "Scale its result")
        first, last = (
            Value(as_node(parse_dim(end)), None) if isinstance(end, str) else asarray(end)
            for end in (start, stop)
        )
        from_zero = is_integer(start) and start == 0
        span = first - last if step < 0 else last if from_zero else last - first
        count = span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)
        result = Value(iota(parse_dim(count)), count._model)
        result = result if step == 1 else result * step
        result = result if from_zero else result + first
    return result if dtype is None else astype(result, dtype)


def length(x: ValueLike, axis: int = 0) -> Value:
    """This example's size along an axis, fixed or ragged, as an int64 scalar."""
    x = asarray(x)
    return Value(as_node(x._node.shape[parse_axis(x, axis)]), x._model)


def training() -> Value:
    """A boolean that is true under `learn` and `gradients`, and false under `run`."""
    return Value(TRAINING, None)
