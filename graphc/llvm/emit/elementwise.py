"""The lowering of each elementwise op."""

from __future__ import annotations

import operator
from collections.abc import Callable

from graphc.llvm.emit import vector_math
from graphc.llvm.emit.builder import Value


def _maximum(x: Value, y: Value) -> Value:
    return y.ne(y).select(y, x.at_least(y)) if y.is_float else x.at_least(y)


def _minimum(x: Value, y: Value) -> Value:
    return y.ne(y).select(y, x.at_most(y)) if y.is_float else x.at_most(y)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _floor(x: Value) -> Value:
    """For SSE2, LLVM's own would call a function that Windows cannot link."""
    nearest = x.intrinsic("rint")
    return (nearest > x).select(nearest - 1, nearest)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """NumPy's: the remainder has the divisor's sign, and integers divided by 0 give 0."""
    divisor = y if y.is_float else (y.eq(0) | y.eq(-1)).select(1, y)  # those two can trap
    rest = x.remainder(divisor)
    quotient = (x - rest) / divisor
    overshot = rest.ne(0) & ((rest < 0) ^ (y < 0))
    quotient, rest = overshot.select(quotient - 1, quotient), overshot.select(rest + y, rest)
    if y.is_float:
        return y.eq(0).select(x / y, quotient.intrinsic("rint")), rest
    return y.eq(0).select(0, y.eq(-1).select(-x, quotient)), rest


def _shift_right(x: Value, bits: Value) -> Value:
    return (bits & -64).eq(0).select(x.shift_in_zeros(bits & 63), 0)


def cast(x: Value, kind: str) -> Value:
    if kind == "i1":
        return x.ne(0)
    if x.is_float and kind == "i64":
        x = (abs(x) < 2.0**63).select(x, -(2.0**63))
    return x.to(kind)


EMITTERS: dict[str, Callable[..., Value]] = {
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": lambda x, y: _divmod(x, y)[0],
    "mod": lambda x, y: _divmod(x, y)[1],
    "pow": lambda x, y: x.intrinsic("pow", y),
    "abs": abs,
    "sign": _sign,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "round": lambda x: x.intrinsic("rint"),
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "tanh": vector_math.tanh,
    "sigmoid": vector_math.sigmoid,
    "erf": vector_math.erf,
    "lgamma": vector_math.lgamma,
    "relu": lambda x: x.at_least(0),
    "maximum": _maximum,
    "minimum": _minimum,
    "where": Value.select,
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_right": _shift_right,
    "stop_gradient": lambda x: x,
}


def combine(kind: str, total: Value, term: Value) -> Value:
    """One step of a reduction."""
    if kind == "sum":
        return total | term if total.kind == "i1" else total + term
    return _maximum(total, term) if kind == "max" else _minimum(total, term)
