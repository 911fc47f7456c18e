"""Noise. Each call gives every example, loop step and element a draw of its own.

Draws are the same in every execution mode and at every minibatch size.
"""

from __future__ import annotations

import math
from typing import Any

from graphc import ops
from graphc.ir import arrays
from graphc.ir.elementwise import cast, cos, log, log1p, shift_right, sqrt, where
from graphc.ir.leaves import iota
from graphc.ir.node import Dim, Node
from graphc.ops.arguments import parse_axis, parse_shape
from graphc.ops.elementwise import less
from graphc.ops.indexing import checked
from graphc.tracing.noise import fresh_key, split
from graphc.tracing.scopes import captured
from graphc.value import Value, ValueLike, apply, asarray, promoted

__all__ = ["bernoulli", "categorical", "gumbel", "normal", "uniform"]


def _bits(shape: Any) -> Node:
    """64 random bits for each element: one split for each ragged axis, then one for the rest."""
    dims = parse_shape(shape)
    key = fresh_key()
    for axis, dim in enumerate(dims):
        if isinstance(dim, Node):
            place: list[Dim] = [dim, *[1] * (len(dims) - axis - 1)]
            key = split(key, arrays.reshape(captured(iota(dim)), place))
    elements = arrays.fixed_size(dims)
    if elements != 1:
        place = [dim if isinstance(dim, int) else 1 for dim in dims]
        key = split(key, arrays.reshape(captured(iota(elements)), place))
    return arrays.reshape(key, dims)


def uniform(shape: Any = ()) -> Value:
    """Draws from [0, 1). The shape may hold ragged axes, as `x.shape` does."""
    draws = cast(shift_right(_bits(shape), 11), "float") * 2.0**-53
    return Value(where(draws < 1, draws, 1 - 2.0**-24), None)  # float32 may round up to 1


def normal(shape: Any = ()) -> Value:
    """Draws with mean 0 and variance 1. The shape may hold ragged axes, as `x.shape` does."""
    bits = _bits(
        shape
    )  # Box-Muller: 40 bits for the radius, which sets the tails, 24 for the angle
    inside = (cast(shift_right(bits, 24), "float") + 0.5) * 2.0**-40
    angle = (cast(bits & (2**24 - 1), "float") + 0.5) * (math.pi * 2.0**-24)
    return Value(sqrt(-2 * log(inside)) * cos(angle), None)


def bernoulli(p: Any, shape: Any = None) -> Value:
    """Booleans that are true with probability `p`, by default in the shape of `p`."""
    if isinstance(p, int | float) and 0 <= p <= 1:  # needs no floats, so precision cannot matter
        return Value(
            shift_right(_bits(() if shape is None else shape), 11) < round(p * 2**53), None
        )
    return less(uniform(asarray(p).shape if shape is None else shape), p)


def gumbel(shape: Any = ()) -> Value:
    """Draws from the standard Gumbel distribution. The shape may hold ragged axes."""
    # Floats are dense near 0, which this turns into the long tail.
    inside = (cast(shift_right(_bits(shape), 12), "float") + 0.5) * 2.0**-52
    return Value(-log(-log1p(-where(inside < 1, inside, 1 - 2.0**-24))), None)


def categorical(logits: ValueLike, axis: int = -1) -> Value:
    """Positions along a fixed or ragged axis, drawn with the probabilities `softmax(logits)`."""
    (logits,) = promoted(logits, at_least="float")
    size = logits._node.shape[parse_axis(logits, axis)]
    draws = ops.argmax(logits - ops.max(logits, axis, keepdims=True) + gumbel(logits.shape), axis)
    is_possible = ops.isfinite(ops.max(logits, axis))
    what = "the draw of `categorical`, whose logits are none, all -inf, or hold NaN or inf,"
    return apply(lambda x: checked(x, size, what, wrap=False), ops.where(is_possible, draws, -1))
