"""Torch's elementwise ops in graphc's, by their ATen names and with their ATen arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from graphc import ops
from graphc.value import Value, ValueLike, apply


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _truth(x: ValueLike) -> Value:
    return ops.astype(x, bool)


def _trunc(x: Value) -> Value:
    return ops.sign(x) * ops.floor(ops.abs(x))


def _fmod(x: Value, y: ValueLike) -> Value:
    return ops.where(x < 0, -(-x % ops.abs(y)), x % ops.abs(y))


def _divide(x: Value, y: ValueLike, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return ops.sign(x) * ops.sign(y) * (ops.abs(x) // ops.abs(y))
    return ops.floor_divide(x, y) if rounding_mode == "floor" else ops.divide(x, y)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = ops.expm1(_scaled(ops.where(x > 0, 0, x), input_scale))
    return ops.where(x > 0, x, negative * alpha) * scale


def _hardtanh(x: Value, lowest: float = -1, highest: float = 1) -> Value:
    """Unlike `clip`, it passes no gradient at its bounds."""
    return ops.where(x <= lowest, lowest, ops.where(x >= highest, highest, x))


def _same(x: Value) -> Value:
    """Another value all the same, since a derivative may be taken by one and not the other."""
    return apply(lambda node: node, x)


def _asinh(x: Value) -> Value:
    sign = ops.where(x < 0, -1.0, 1.0)
    size = x * sign
    return sign * ops.log1p(size + size * (size / (1 + ops.sqrt(1 + size * size))))


def _is_negative(x: ValueLike) -> Value:
    """True for -0 too."""
    return ops.less(x, 0) | (ops.divide(1, x) < 0)


def _unless_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: ops.where(ops.isnan(y) | choose(x, y), x, y)


_SAME_NAME = """abs bitwise_and bitwise_or bitwise_xor ceil cos erf exp expm1 floor floor_divide
gelu isinf isnan leaky_relu lgamma log log1p logaddexp maximum minimum relu round sigmoid sign
sin softplus sqrt stop_gradient tanh where"""

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **dict.fromkeys(("alias", "clone", "_to_copy", "lift_fresh_copy"), _same),
    "add": lambda x, y, alpha=1: ops.add(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: ops.subtract(x, _scaled(y, alpha)),
    "mul": ops.multiply,
    "div": _divide,
    "remainder": ops.mod,
    "fmod": _fmod,
    "pow": ops.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
    "asinh": _asinh,
    "acosh": lambda x: ops.log(x + ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    "erfc": lambda x: 2 * ops.exp(ops.log_ndtr(x * -math.sqrt(2))),
    "hypot": lambda x, y: ops.sqrt(x * x + y * y),
    "signbit": _is_negative,
    "copysign": lambda x, y: ops.where(_is_negative(y), -ops.abs(x), ops.abs(x)),
    "fmax": _unless_nan(operator.ge),
    "fmin": _unless_nan(operator.le),
    "special_log_ndtr": ops.log_ndtr,
    "log_sigmoid": ops.log_sigmoid,
    "trunc": _trunc,
    "clamp": ops.clip,
    "hardtanh": _hardtanh,
    "elu": _elu,
    "bitwise_not": ops.invert,
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
    "copy": lambda x, source, non_blocking=False: ops.broadcast_to(source, x.shape),
}
