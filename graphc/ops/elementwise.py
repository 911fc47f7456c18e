"""Arithmetic, comparisons and activations. They broadcast and promote as NumPy's do."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

from graphc.errors import InputError
from graphc.ir.node import ELEMENTWISE, DType, is_float
from graphc.ops.arguments import common_shape, is_integer, listed
from graphc.tracing.blame import shape_error
from graphc.tracing.dtypes import parse_dtype
from graphc.value import Value, ValueLike, apply, asarray, describe, promoted, retyped

Unary = Callable[[ValueLike], Value]
Binary = Callable[[ValueLike, ValueLike], Value]

_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_BITWISE = ("and", "or", "xor", "not")


def _primitive(name: str, verb: str, at_least: DType, *operands: ValueLike) -> Value:
    values = promoted(*operands, at_least=at_least)
    dtype = values[0]._node.dtype
    if name in _BITWISE and is_float(dtype):
        raise shape_error(
            f"cannot {verb} {listed(map(asarray, operands))}",
            "It takes booleans or integers; put comparisons in parentheses: `(a > 0) & (b > 0)`",
        )
    if name in ("neg", "sub") and dtype == "bool":
        raise shape_error(f"cannot {verb} {listed(values)}", "Use `~` or `^`, or `gx.astype` first")
    common_shape(verb, map(asarray, operands))
    return apply(ELEMENTWISE[_ON_BOOLEANS.get(name, name) if dtype == "bool" else name], *values)


def _unary(name: str, at_least: DType, doc: str, verb: str = "") -> Unary:
    def op(x: ValueLike) -> Value:
        return _primitive(name, verb, at_least, x)

    op.__name__, op.__qualname__, op.__doc__ = name, name, doc
    return op


def _binary(name: str, at_least: DType, doc: str, verb: str) -> Binary:
    def op(x: ValueLike, y: ValueLike) -> Value:
        return _primitive(name, verb, at_least, x, y)

    op.__name__, op.__qualname__, op.__doc__ = name, name, doc
    return op


exp = _unary("exp", "float", "e to the power of each element.")
expm1 = _unary("expm1", "float", "`exp(x) - 1`, accurate for small `x`.")
log = _unary("log", "float", "The natural logarithm.")
log1p = _unary("log1p", "float", "`log(1 + x)`, accurate for small `x`.")
sqrt = _unary("sqrt", "float", "The square root.")
sin = _unary("sin", "float", "The sine of radians.")
cos = _unary("cos", "float", "The cosine of radians.")
tanh = _unary("tanh", "float", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "float", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "float", "The error function.")
lgamma = _unary("lgamma", "float", "The logarithm of the size of the gamma function.")
abs = _unary("abs", "int64", "The absolute value. Its slope at 0 is 0.")
sign = _unary("sign", "int64", "-1, 0 or 1.")
relu = _unary("relu", "int64", "`maximum(x, 0)`. Its slope at 0 is 0.")
stop_gradient = _unary("stop_gradient", "bool", "`x`, as a constant to learning.")
negative = _unary("neg", "bool", "`-x`.", "negate")
invert = _unary("not", "bool", "`~x`.", "apply `~` to")

add = _binary("add", "bool", "`x + y`.", "add")
subtract = _binary("sub", "bool", "`x - y`.", "subtract")
multiply = _binary("mul", "bool", "`x * y`.", "multiply")
divide = _binary("div", "float", "`x / y`.", "divide")
floor_divide = _binary("floordiv", "int64", "`x // y`.", "divide")
mod = _binary("mod", "int64", "`x % y`.", "take the remainder of")
maximum = _binary("maximum", "bool", "The larger. A tie shares the gradient.", "compare")
minimum = _binary("minimum", "bool", "The smaller. A tie shares the gradient.", "compare")
equal = _binary("eq", "bool", "`x == y`.", "compare")
not_equal = _binary("ne", "bool", "`x != y`.", "compare")
less = _binary("lt", "int64", "`x < y`.", "compare")
less_equal = _binary("le", "int64", "`x <= y`.", "compare")
bitwise_and = _binary("and", "bool", "`x & y`.", "apply `&` to")
bitwise_or = _binary("or", "bool", "`x | y`.", "apply `|` to")
bitwise_xor = _binary("xor", "bool", "`x ^ y`.", "apply `^` to")


def power(x: ValueLike, y: ValueLike) -> Value:
    """`x ** y`. Powers of integers are exact."""
    base, exponent = promoted(x, y, at_least="int64")
    common_shape("take the power of", [base, exponent])
    if isinstance(y, int | float) and y in (2, 3):
        return base * base if y == 2 else base * base * base
    if is_float(base._node.dtype):
        return apply(ELEMENTWISE["pow"], base, exponent)
    if isinstance(y, int) and y < 0:
        raise shape_error(
            f"cannot raise {describe(base)} to a negative integer", f"Write the power as {y}.0"
        )
    # Past 63, and below 0, only the bases 0, 1 and -1 have powers that are int64.
    bits = where((exponent < 0) | (exponent > 63), 62 + (exponent & 1), exponent)
    result = where((exponent < 0) & (abs(base) != 1), 0, 1)
    for bit in range(6):
        result = where(bits & (1 << bit), result * base, result)
        base = base * base
    return result


def where(condition: ValueLike, x: ValueLike, y: ValueLike) -> Value:
    """`x` where the condition holds, else `y`. Both are computed: compare `gx.cond`."""
    values = [astype(condition, bool), *promoted(x, y)]
    common_shape("choose with", values)
    return apply(ELEMENTWISE["where"], *values)


def astype(x: ValueLike, dtype: Any) -> Value:
    """`x` as bool, int64, float32 or float64. Python's `float` is the composition's precision."""
    x = asarray(x)
    parsed = parse_dtype(dtype, x._model.dtype if x._model else None)
    return x != 0 if parsed == "bool" != x._node.dtype else retyped(x, parsed)


def clip(x: ValueLike, min: ValueLike | None = None, max: ValueLike | None = None) -> Value:
    """`x` held between the bounds. At a bound, the gradient still goes to `x`."""
    x = asarray(x)
    if min is not None:
        x = where(x >= min, x, maximum(x, min))
    if max is not None:
        x = where(x <= max, x, minimum(x, max))
    return x


def _whole(name: str, x: ValueLike) -> Value:
    x = asarray(x)
    return apply(ELEMENTWISE[name], x) if is_float(x._node.dtype) else x


def floor(x: ValueLike) -> Value:
    """The largest whole number that is not above `x`, in the dtype of `x`."""
    return _whole("floor", x)


def ceil(x: ValueLike) -> Value:
    """The smallest whole number that is not below `x`, in the dtype of `x`."""
    return _whole("ceil", x)


def round(x: ValueLike, decimals: int = 0) -> Value:
    """The nearest number with so many decimals, in the dtype of `x`. Halves go to the even one."""
    if not is_integer(decimals):
        raise InputError(f"`decimals` must be a whole number, not {decimals!r}.")
    x, scale = asarray(x), 10.0 ** builtins.abs(int(decimals))
    if decimals < 0:
        return retyped(_whole("round", x / scale) * scale, x._node.dtype)
    if decimals and is_float(x._node.dtype):
        return _whole("round", x * scale) / scale
    return _whole("round", x)


def isnan(x: ValueLike) -> Value:
    """Whether each element is NaN."""
    return not_equal(x, x)


def isinf(x: ValueLike) -> Value:
    """Whether each element is infinite."""
    return equal(abs(x), math.inf)


def isfinite(x: ValueLike) -> Value:
    """Whether each element is neither infinite nor NaN."""
    return abs(x) < math.inf


def square(x: ValueLike) -> Value:
    """`x * x`."""
    return power(x, 2)


def leaky_relu(x: ValueLike, negative_slope: ValueLike = 0.01) -> Value:
    """`x` where it is positive, else `negative_slope * x`."""
    x = asarray(x)
    return where(x > 0, x, x * negative_slope)


def gelu(x: ValueLike, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    x = asarray(x)
    if approximate == "none":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    raise InputError(f'`approximate` is "none" or "tanh", not {approximate!r}.')


def softplus(x: ValueLike, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, and simply `x` once `beta * x` passes the threshold."""
    x = asarray(x)
    scaled = x if beta == 1 else x * beta
    linear = scaled > threshold
    curve = log1p(exp(where(linear, 0.0, scaled)))  # an overflow would make the gradient NaN
    return where(linear, x, curve if beta == 1 else curve / beta)
