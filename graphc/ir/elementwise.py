"""Elementwise ops, one row each. Operands share a dtype and broadcast as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from graphc.ir.leaves import constant, numpy_dtype
from graphc.ir.node import (
    DTYPES,
    ELEMENTWISE,
    Array,
    Dim,
    DType,
    Node,
    Op,
    Operand,
    Shape,
    Type,
    require,
)

FLOATS: tuple[DType, ...] = ("float", "float32", "float64")
NUMBERS: tuple[DType, ...] = ("int64", *FLOATS)
BITS: tuple[DType, ...] = ("bool", "int64")
COMPARISONS = ("eq", "ne", "lt", "le")
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The numbers B2, B4 and so on, of Stirling's series."""
_DIGAMMA_STEPS = 9

Builder = Callable[..., Node]
Slope = Builder | None


class Rules(NamedTuple):
    evaluate: Callable[..., Any]
    accepts: tuple[DType, ...]
    slopes: tuple[Slope, ...]
    """For each operand, `(cotangent, result, *operands) -> its cotangent`, or None."""


RULES: dict[str, Rules] = {}


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """NumPy's rule. A run-time size matches only itself and 1."""
    result: list[Dim] = []
    for dims in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        sizes = set(dims) - {1}
        require(len(sizes) <= 1, "shapes do not broadcast")
        result.append(sizes.pop() if sizes else 1)
    return tuple(reversed(result))


@dataclass(frozen=True)
class Elementwise(Op):
    name: str

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *operands: Node) -> Type:
        rules = RULES[self.name]
        require(len(operands) == len(rules.slopes), "wrong number of operands")
        values = operands
        if self.name == "where":
            require(operands[0].dtype == "bool", "the condition must be boolean")
            values = operands[1:]
        dtype = values[0].dtype
        require(all(value.dtype == dtype for value in values), "dtypes differ")
        require(dtype in rules.accepts, "the op does not take this dtype")
        shape = broadcast_shapes(operand.shape for operand in operands)
        return Type("bool" if self.name in COMPARISONS else dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.asarray(RULES[self.name].evaluate(*operands))

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        slope = RULES[self.name].slopes[position]
        return slope(cotangent, node, *node.operands) if slope else None


def elementwise(
    name: str, evaluate: Callable[..., Any], accepts: tuple[DType, ...], *slopes: Slope
) -> Builder:
    """Define an op. Its builder gives Python numbers the dtype of the operands beside them."""
    op = Elementwise(name)

    def build(*operands: Operand) -> Node:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
        return op(*(x if isinstance(x, Node) else constant(x, dtype) for x in operands))

    RULES[name] = Rules(evaluate, accepts, slopes)
    ELEMENTWISE[name] = build
    return build


def is_a(node: Node, name: str) -> bool:
    return isinstance(node.op, Elementwise) and node.op.name == name


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _lgamma(x: Array) -> Any:
    def one(number: float) -> float:
        try:
            return math.lgamma(number)
        except (OverflowError, ValueError):  # the second at a pole
            return math.inf

    return np.vectorize(one, otypes=[np.float64])(x).astype(x.dtype)


def _digamma(x: Node) -> Node:
    """The slope of `lgamma`. It is written in ops, so that it has slopes of every order itself."""
    is_reflected = x < 0
    y = where(is_reflected, 1 - x, x)
    far = y + _DIGAMMA_STEPS  # from where Stirling's series has converged
    inverse = 1 / far
    series = constant(0, x.dtype)
    for k, bernoulli in reversed(list(enumerate(BERNOULLI, 1))):
        series = (series + bernoulli / (2 * k)) * (inverse * inverse)
    steps = sum((1 / (y + k) for k in reversed(range(_DIGAMMA_STEPS))), series + 0.5 * inverse)
    angle = math.pi * where(is_reflected, x - rint(x), 0.5)
    return log(far) - steps - where(is_reflected, math.pi * cos(angle) / sin(angle), 0)


def _shift_right(x: Array, bits: Array) -> Any:
    return (x.astype(np.uint64) >> bits.astype(np.uint64)).astype(np.int64)


def _share(g: Node, mine: Node, other: Node, loses: Node) -> Node:
    """The cotangent of one side of a maximum or minimum. A tie splits it evenly."""
    return where(loses, 0, where(eq(mine, other), g * 0.5, g))


def _base_slope(g: Node, out: Node, x: Node, y: Node) -> Node:
    return where(eq(y, 0), 0, g * y * power(x, y - 1))


def _exponent_slope(g: Node, out: Node, x: Node, y: Node) -> Node:
    return where(eq(x, 0) & (y >= 0), 0, g * out * log(x))


# Slopes use these before their rows define them.
sign: Builder
cos: Builder
where: Builder

# fmt: off
neg = elementwise("neg", np.negative, NUMBERS, lambda g, out, x: -g)
add = elementwise("add", np.add, NUMBERS, lambda g, *_: g, lambda g, *_: g)
sub = elementwise("sub", np.subtract, NUMBERS, lambda g, *_: g, lambda g, *_: -g)
mul = elementwise("mul", np.multiply, NUMBERS,
                  lambda g, out, x, y: g * y, lambda g, out, x, y: g * x)
div = elementwise("div", np.divide, FLOATS,
                  lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out) / y)
floordiv = elementwise("floordiv", np.floor_divide, NUMBERS, None, None)
mod = elementwise("mod", np.mod, NUMBERS,
                  lambda g, *_: g, lambda g, out, x, y: -g * floordiv(x, y))
power = elementwise("pow", np.power, FLOATS, _base_slope, _exponent_slope)
absolute = elementwise("abs", np.abs, NUMBERS, lambda g, out, x: g * sign(x))
sign = elementwise("sign", np.sign, NUMBERS, None)
floor = elementwise("floor", np.floor, FLOATS, None)
ceil = elementwise("ceil", np.ceil, FLOATS, None)
rint = elementwise("round", np.rint, FLOATS, None)
exp = elementwise("exp", np.exp, FLOATS, lambda g, out, x: g * out)
expm1 = elementwise("expm1", np.expm1, FLOATS, lambda g, out, x: g * exp(x))
log = elementwise("log", np.log, FLOATS, lambda g, out, x: g / x)
log1p = elementwise("log1p", np.log1p, FLOATS, lambda g, out, x: g / (1 + x))
sqrt = elementwise("sqrt", np.sqrt, FLOATS, lambda g, out, x: g / (2 * out))
sin = elementwise("sin", np.sin, FLOATS, lambda g, out, x: g * cos(x))
cos = elementwise("cos", np.cos, FLOATS, lambda g, out, x: -g * sin(x))
tanh = elementwise("tanh", np.tanh, FLOATS, lambda g, out, x: g * (1 - out * out))
sigmoid = elementwise("sigmoid", _sigmoid, FLOATS, lambda g, out, x: g * (out * (1 - out)))
erf = elementwise("erf", _erf, FLOATS,
                  lambda g, out, x: g * (2 / math.sqrt(math.pi) * exp(-(x * x))))
lgamma = elementwise("lgamma", _lgamma, FLOATS, lambda g, out, x: g * _digamma(x))
relu = elementwise("relu", lambda x: np.maximum(x, 0), NUMBERS,
                   lambda g, out, x: where(out <= 0, 0, g))
maximum = elementwise("maximum", np.maximum, NUMBERS,
                      lambda g, out, x, y: _share(g, x, y, x < y),
                      lambda g, out, x, y: _share(g, y, x, y < x))
minimum = elementwise("minimum", np.minimum, NUMBERS,
                      lambda g, out, x, y: _share(g, x, y, x > y),
                      lambda g, out, x, y: _share(g, y, x, y > x))
where = elementwise("where", np.where, DTYPES, None,
                    lambda g, out, c, x, y: where(c, g, 0), lambda g, out, c, x, y: where(c, 0, g))
eq = elementwise("eq", np.equal, DTYPES, None, None)
ne = elementwise("ne", np.not_equal, DTYPES, None, None)
lt = elementwise("lt", np.less, NUMBERS, None, None)
le = elementwise("le", np.less_equal, NUMBERS, None, None)
bit_and = elementwise("and", np.bitwise_and, BITS, None, None)
bit_or = elementwise("or", np.bitwise_or, BITS, None, None)
bit_xor = elementwise("xor", np.bitwise_xor, BITS, None, None)
bit_not = elementwise("not", np.invert, BITS, None)
shift_right = elementwise("shift_right", _shift_right, ("int64",), None, None)  # fills with zeros
stop_gradient = elementwise("stop_gradient", lambda x: x, DTYPES, None)
# fmt: on


@dataclass(frozen=True)
class Cast(Op):
    """A float that no int64 can hold (NaN too) becomes the lowest int64, on every machine."""

    dtype: DType

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(self.dtype in DTYPES, "unknown dtype")
        return Type(self.dtype, x.shape)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        if self.dtype == "int64" and x.dtype.kind == "f":
            x = np.where(np.abs(x) < 2.0**63, x, -(2.0**63))
        return x.astype(numpy_dtype(self.dtype))

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        return cast(cotangent, node.operands[0].dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)
