"""Functions that stay accurate, as do their derivatives, where the plain formula would not.

They choose with `where`, never with `abs` or `maximum`, so that each side is one smooth formula and
derivatives of any order are right where the sides meet.
"""

from __future__ import annotations

from graphc.ops.elementwise import exp, expm1, isinf, log, log1p, sigmoid, where
from graphc.value import Value, ValueLike, promoted

# fmt: off
_NORMAL_TAIL = (
    2.8383843787161206e-11, -1.568559272727184e-10, -2.644205925563388e-10,
    1.8537318074054237e-09, 1.4136091307961813e-09, -1.3480322359544063e-08,
    -7.75066184487168e-09, 8.669122038951507e-08, 6.674120701671954e-08,
    -5.537723266745881e-07, -7.958914361584099e-07, 3.3361687039280987e-06,
    9.95247293501536e-06, -1.1875117032688183e-05, -0.00010897979548908732,
    -0.00015957388568575725, 0.000598675352069527, 0.004159013360663894,
    0.013823727741391342, 0.03300407323403794, 0.06270663133425718,
    0.09906112319399613, 0.13307650057801138, 0.15383860995001258,
)
# fmt: on
"""Phi(-u) exp(u^2 / 2) / t for every u from 0 up, where t = 5 / (5 + u).

It is the polynomial in 2 t - 1 through the Chebyshev points, with its highest power first.
"""
_FAR_TAIL = 40.0
"""Beyond it the normal distribution's tail is below the smallest float64."""


def logaddexp(x: ValueLike, y: ValueLike) -> Value:
    """`log(exp(x) + exp(y))` without overflow."""
    x, y = promoted(x, y, at_least="float")
    high, low = where(x > y, x, y), where(x > y, y, x)
    return high + log1p(exp(where(isinf(high) & (x == y), 0, low - high)))


def log_sigmoid(x: ValueLike) -> Value:
    """`log(sigmoid(x))` without underflow."""
    (x,) = promoted(x, at_least="float")
    return where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x)))


def log_ndtr(x: ValueLike) -> Value:
    """The logarithm of the standard normal distribution function, accurate in both tails."""
    (x,) = promoted(x, at_least="float")
    u = where(x < 0, -x, where(x > _FAR_TAIL, _FAR_TAIL, x))
    t, exponent = 5 / (5 + u), -0.5 * u * u
    scaled = t * _polynomial(2 * t - 1, *_NORMAL_TAIL)
    return where(x < 0, exponent + log(scaled), log1p(-scaled * exp(exponent)))


def _polynomial(x: Value, highest: float, second: float, *others: float) -> Value:
    total = highest * x + second
    for coefficient in others:
        total = total * x + coefficient
    return total


def silu(x: ValueLike) -> Value:
    """`x * sigmoid(x)`."""
    return sigmoid(x) * x


def elu(x: ValueLike, alpha: ValueLike = 1.0) -> Value:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    (x,) = promoted(x, at_least="float")
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)
