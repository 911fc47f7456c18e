"""Elementary functions on vectors, from range reduction and short series.

LLVM would call the C library once a lane. docs/guarantees.md gives each function's measured error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from graphc.ir.elementwise import BERNOULLI
from graphc.llvm.emit.builder import BYTES, Local, Number, Value


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    exp_terms: int
    coth_terms: int
    log_terms: int
    erf_terms: int
    lgamma_terms: int
    stirling_terms: int
    ln2_high: float
    """ln 2 with enough trailing zeros that its product with an exponent is exact."""
    ln2_low: float


_FORMATS = {
    "float": _Format("i32", 23, 127, 5, 2, 4, 11, 12, 3, 0.693359375, -2.1219444005469057e-4),
    "double": _Format(
        "i64", 52, 1023, 11, 5, 10, 19, 26, 7, 0.6931471803691238, 1.9082149292705877e-10
    ),
}
_LN2 = math.log(2)
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
"""Parts that add up to pi / 2. The first three have 33 bits, so their multiples are exact."""
_LARGEST_ANGLE = 1e6
_STIRLING_FROM = 8


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. Estrin's scheme keeps the chain of dependent operations short."""
    terms: list[Number] = list(coefficients)
    while len(terms) > 1:
        pairs = [x.fma(terms[i + 1], terms[i]) for i in range(0, len(terms) - 1, 2)]
        terms = [*pairs, *terms[2 * len(pairs) :]]
        x = x * x if len(terms) > 1 else x
    return x.fn.constant(terms[0], x.kind)


def _nearest(x: Value, scale: float, bias: int = 0) -> tuple[Value, Value]:
    """The whole number nearest to `x * scale`, and that plus `bias` in an integer's low bits."""
    form = _FORMATS[x.kind]
    shift = 1.5 * 2.0**form.mantissa + bias
    shifted = x.fma(scale, shift)
    return shifted - shift, shifted.bitcast(form.integer)


def _power_of_two(biased_exponent: Value, kind: str) -> Value:
    return (biased_exponent << _FORMATS[kind].mantissa).bitcast(kind)


def _fitted(function: Callable[[float], float], terms: int) -> list[float]:
    """Nearly the best polynomial between -1 and 1: the one through the Chebyshev points."""
    points = np.cos(np.pi * (np.arange(terms) + 0.5) / terms)
    powers = np.vander(points, increasing=True)
    return [float(c) for c in np.linalg.solve(powers, [function(point) for point in points])]


@cache
def _exp_series(terms: int) -> list[float]:
    """(exp(r) - 1 - r) / r^2 for r within ln(2) / 2. Only the far end of its series is fitted."""
    reach = _LN2 / 2

    def rest(t: float) -> float:
        return sum((t * reach) ** k / math.factorial(k + 2) for k in range(terms, terms + 12))

    tail = _fitted(rest, terms)
    return [1 / math.factorial(k + 2) + tail[k] / reach**k for k in range(terms)]


@cache
def _coth_series(terms: int) -> list[float]:
    """(r coth(r / 2) - 2) / r^2 in powers of r^2, for the same r and fitted in the same way."""
    reach = (_LN2 / 2) ** 2
    taylor = [2.0]
    for k in range(1, terms + 10):  # its product with sinh(r / 2) / r is cosh(r / 2)
        lower = sum(
            c / 4 ** (k - i) / math.factorial(2 * (k - i) + 1) for i, c in enumerate(taylor)
        )
        taylor.append(2 / 4**k / math.factorial(2 * k) - lower)

    def rest(t: float) -> float:
        return sum(c * (t * t * reach) ** k for k, c in enumerate(taylor[1:]) if k >= terms)

    tail = _fitted(rest, 2 * terms)[::2]
    return [taylor[k + 1] + tail[k] / reach**k for k in range(terms)]


def _reduced(x: Value, sign: int = 1, factors: int = 1) -> tuple[Value, Value]:
    """`n` and a small `r` such that x = sign n ln(2) + r.

    `n` is in the low bits, with the exponent's bias added once for each factor that it is to make.
    """
    form = _FORMATS[x.kind]
    n, bits = _nearest(x, sign / _LN2, factors * form.bias)
    return bits, n.fma(-sign * form.ln2_low, n.fma(-sign * form.ln2_high, x))


def _split_exp(x: Value, factors: int = 1) -> tuple[Value, Value]:
    """`n` as above, and `p` such that exp(x) = 2^n (1 + p)."""
    bits, r = _reduced(x, 1, factors)
    series = _polynomial(r, _exp_series(_FORMATS[x.kind].exp_terms))
    return bits, (r * r).fma(series, r)


def _exp_plus(x: Value, addend: float) -> Value:
    """exp(x) + addend, for an `x` whose power of two is a normal number."""
    n, p = _split_exp(x)
    scale = _power_of_two(n, x.kind)
    return p.fma(scale, scale + addend)


def exp(x: Value) -> Value:
    limit = (_FORMATS[x.kind].bias + _FORMATS[x.kind].mantissa + 4) * _LN2
    n, p = _split_exp(x.at_least(-limit).at_most(limit), factors=2)
    half = n >> 1  # 2^n alone may overflow when the result does not
    scale = _power_of_two(half, x.kind)
    return p.fma(scale, scale) * _power_of_two(n - half, x.kind)


def exp_of_negative(x: Value) -> Value:
    """For x <= 0. What would be subnormal is 0."""
    return _exp_plus(x.at_least(-_FORMATS[x.kind].bias * _LN2), -0.0)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.kind]
    low, high = -(form.mantissa + 4) * _LN2, (form.bias + 2) * _LN2
    n, p = _split_exp(x.at_least(low).at_most(high))
    # 2^n alone may overflow when the result does not. By then the 1 is lost in rounding.
    is_large = x > 60
    scale = _power_of_two(is_large.select(n - 2, n), x.kind)
    result = p.fma(scale, scale - 1)
    return is_large.select(4 * result, result)


def sigmoid(x: Value) -> Value:
    limit = _FORMATS[x.kind].bias * _LN2  # where the result is subnormal, and so becomes 0
    # Both ways give the same bits. A clamp takes fewer instructions, but delays all that follow.
    if x.width * BYTES[x.kind] > 2 * x.fn.module.vector_bytes:
        return _moderate_sigmoid(x.at_least(-limit).at_most(limit))
    return (x > limit).select(1, (x < -limit).select(0, _moderate_sigmoid(x)))


def _moderate_sigmoid(x: Value) -> Value:
    """A division is due anyway, so exp(r) is (c + r) / (c - r), where c has a very short series."""
    n, r = _reduced(x, -1)
    square = r * r
    c = square.fma(_polynomial(square, _coth_series(_FORMATS[x.kind].coth_terms)), 2)
    above = c + r
    return above / (c - r).fma(_power_of_two(n, x.kind), above)


def tanh(x: Value) -> Value:
    expm1 = _exp_plus(2 * abs(x).at_most(20), -1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    form = _FORMATS[x.kind]
    tiny = x < 2.0 ** (1 - form.bias)
    result = normal_log(tiny.select(x * 2.0**form.mantissa, x), tiny)
    special = (x < 0).select(math.nan, x.eq(0).select(-math.inf, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def normal_log(x: Value, is_scaled: Value | None = None) -> Value:
    """Of a positive normal number, which may be a subnormal one moved up by a whole mantissa."""
    form = _FORMATS[x.kind]
    bits = x.bitcast(form.integer)
    # x = 2^n (1 + f) with 1 + f between sqrt(1/2) and sqrt(2).
    root_half = x.fn.constant(math.sqrt(0.5), x.kind).bitcast(form.integer)
    exponent = (bits - root_half) >> form.mantissa
    f = (bits - (exponent << form.mantissa)).bitcast(x.kind) - 1
    n = exponent.to("i32").to(x.kind)
    n = is_scaled.select(n - form.mantissa, n) if is_scaled else n
    # log(1 + f) = 2 atanh(s), arranged so that the rounding of s hardly shows.
    s, half_square = f / (2 + f), 0.5 * f * f
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    correction = s.fma(half_square + rest, n * form.ln2_low) - half_square
    return n.fma(form.ln2_high, f + correction)


def log1p(x: Value) -> Value:
    u = 1 + x
    rounding = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)
    return log(u) + rounding


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """A small `r`, and `n` in an integer's low bits, such that x = n pi / 2 + r."""
    wide = x.to("double")
    n, bits = _nearest(wide, 2 / math.pi)
    exact, second = n.fma(-_HALF_PI[0], wide), n * _HALF_PI[1]
    wide = exact - second
    if x.kind == "double":  # carry the rounding along, so that the remainder is rounded just once
        wide = wide + n.fma(-_HALF_PI[3], n.fma(-_HALF_PI[2], (exact - wide) - second))
    else:
        wide = n.fma(-_HALF_PI[2], wide)
    return wide.to(x.kind), bits.to(_FORMATS[x.kind].integer)


def _turned_sine(r: Value, quadrant: Value) -> Value:
    powers = range(2, 11 if r.kind == "float" else 19, 2)
    square = r * r
    odd = _polynomial(square, [(-1) ** (k // 2) / math.factorial(k + 1) for k in powers])
    even = _polynomial(square, [(-1) ** (k // 2) / math.factorial(k) for k in powers])
    value = (quadrant & 1).eq(0).select((r * square).fma(odd, r), square.fma(even, 1))
    return (quadrant & 2).eq(0).select(value, -value)


def _sine(x: Value, quarter_turns: int, library_name: str) -> Value:
    r, quadrant = _quarter_turns(x)
    result = Local(_turned_sine(r, quadrant + quarter_turns))
    huge = abs(x) > _LARGEST_ANGLE
    with x.fn.when(huge.any()):  # reducing these takes a thousand digits of pi
        result.set(huge.select(x.intrinsic(library_name), result.get()))
    return result.get()


def sin(x: Value) -> Value:
    return _sine(x, 0, "sin")


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def near_cos(x: Value) -> Value:
    """For `x` from 0 to pi. So few quarter turns can be taken off in float32 itself."""
    if x.kind == "double":
        r, quadrant = _quarter_turns(x)
        return _turned_sine(r, quadrant + 1)
    high, shift = float(np.float32(math.pi / 2)), 1.5 * 2.0**23
    shifted = x * (2 / math.pi) + shift  # rounded twice, it turns where `cos` does
    n = shifted - shift
    return _turned_sine(n.fma(high - math.pi / 2, n.fma(-high, x)), shifted.bitcast("i32") + 1)


@cache
def _erfc_series(terms: int) -> list[float]:
    """erfc(x) exp(x^2) for x from 1 to 6, in powers of t = 9.6 / (x + 2) - 2.2."""

    def scaled_erfc(t: float) -> float:
        x = 9.6 / (t + 2.2) - 2
        return math.erfc(x) * math.exp(x * x)

    return _fitted(scaled_erfc, terms)


def erf(x: Value) -> Value:
    terms = _FORMATS[x.kind].erf_terms
    size = abs(x).at_most(6)
    square = size * size
    taylor = [
        (-1) ** k * 2 / math.sqrt(math.pi) / math.factorial(k) / (2 * k + 1) for k in range(terms)
    ]
    scaled = 16 * size  # or the correction to a tiny argument would be flushed to 0
    near = scaled.fma(_polynomial(square, [taylor[0] - 1, *taylor[1:]]), scaled) / 16
    far = 1 - _exp_plus(-square, 0) * _polynomial(9.6 / (size + 2) - 2.2, _erfc_series(terms - 2))
    return (size < 1).select(near, far).intrinsic("copysign", x)


@cache
def _lgamma_series(terms: int) -> list[float]:
    """lgamma(2 + z) / z, whose coefficients come from zeta(k) - 1."""

    def zeta_less_one(k: int, cut: int = 1000) -> float:
        tail = cut ** (1 - k) / (k - 1) + cut**-k / 2 + k * cut ** (-k - 1) / 12
        return math.fsum([*(n**-k for n in range(2, cut)), tail])

    return [1 - np.euler_gamma, *((-1) ** k * zeta_less_one(k) / k for k in range(2, terms + 1))]


def _positive_lgamma(x: Value) -> Value:
    """Stirling's series, or for a small `x` whole steps to near 2. They share one logarithm."""
    form, is_small = _FORMATS[x.kind], x < _STIRLING_FROM
    n, _ = _nearest(x, 1)
    z, product = x - n, (n < 2).select((n < 1).select(x.fma(x, x), x), 1)
    for k in range(2, _STIRLING_FROM):
        product = (n > k).select(product * (z + k), product)
    logarithm = log(is_small.select(product, x))
    near = z.fma(
        _polynomial(z, _lgamma_series(form.lgamma_terms)), (n < 2).select(-logarithm, logarithm)
    )
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[: form.stirling_terms], 1)]
    inverse = 1 / x
    rest = inverse.fma(_polynomial(inverse * inverse, series), math.log(2 * math.pi) / 2 - 0.5)
    return is_small.select(near, (x - 0.5).fma(logarithm - 1, rest))


def lgamma(x: Value) -> Value:
    result, is_reflected = Local(_positive_lgamma(abs(x))), (x < 0) & (x > -math.inf)
    with x.fn.when(is_reflected.any()):  # gamma(x) gamma(-x) = -pi / (x sin(pi x))
        sine = abs(sin(math.pi * (x - x.intrinsic("rint")))) / math.pi
        reflected = sine.eq(0).select(math.inf, -(log(sine) + (log(-x) + result.get())))
        result.set(is_reflected.select(reflected, result.get()))
    return result.get()
