"""Distributions of real numbers. Each is that of `loc + scale * z`, for a standard `z`."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphc import linalg, ops
from graphc.errors import InputError
from graphc.ops import lgamma, log
from graphc.stats.distributions import Continuous
from graphc.stats.support import Support
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike, describe, promoted

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _located(standard: Callable[..., Value], *given: ValueLike, is_wide: bool = False) -> Value:
    """`given` is x, loc, scale and the shapes, all positive, that `standard` takes after z."""
    support = Support(*given, is_wide=is_wide)
    x, loc, *others = support.arguments
    scale, *shapes = map(support.positive, others)
    return support.result(standard(support, support.finite(x - loc) / scale, *shapes) - log(scale))


@Continuous
def norm(x: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1) -> Value:
    """The normal distribution, with the mean `loc` and the standard deviation `scale`."""
    return _located(lambda support, z: _normal(z), x, loc, scale)


def _normal(z: Value) -> Value:
    return -0.5 * z * z - LOG_ROOT_TWO_PI


@Continuous
def lognorm(x: ValueLike, s: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1) -> Value:
    """That of `exp(y)`, for a normal `y` with the mean `log(scale)` and the deviation `s`."""

    def standard(support: Support, z: Value, s: Value) -> Value:
        y = log(support.within(z, z > 0, 1))
        return _normal(y / s) - y - log(s)

    return _located(standard, x, loc, scale, s)


@Continuous
def expon(x: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1) -> Value:
    """The exponential distribution, with the rate `1 / scale`."""
    return _located(lambda support, z: -support.within(z, z >= 0, 0), x, loc, scale)


@Continuous
def gamma(x: ValueLike, a: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1) -> Value:
    """The gamma distribution, with the shape `a` and the rate `1 / scale`."""

    def standard(support: Support, z: Value, a: Value) -> Value:
        z = support.within(z, z >= 0, 1)
        return support.log_power(z, a - 1) - z - lgamma(a)

    return _located(standard, x, loc, scale, a, is_wide=True)


@Continuous
def beta(
    x: ValueLike, a: ValueLike, b: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1
) -> Value:
    """The beta distribution, with the mean `a / (a + b)`."""

    def standard(support: Support, z: Value, a: Value, b: Value) -> Value:
        z = support.within(z, (z >= 0) & (z <= 1), 0.5)
        powers = support.log_power(z, a - 1) + support.log_power_of_rest(z, b - 1)
        return powers - (lgamma(a) + lgamma(b) - lgamma(a + b))

    return _located(standard, x, loc, scale, a, b, is_wide=True)


@Continuous
def t(x: ValueLike, df: ValueLike, loc: ValueLike = 0, scale: ValueLike = 1) -> Value:
    """Student's t distribution, with `df` degrees of freedom."""

    def standard(support: Support, z: Value, df: Value) -> Value:
        df = ops.minimum(df, 1e100)  # as good as infinite
        return _peak_of_t(df / 2) - LOG_ROOT_TWO_PI - (df + 1) / 2 * ops.log1p(z * z / df)

    return _located(standard, x, loc, scale, df, is_wide=True)


def _peak_of_t(a: Value) -> Value:
    """`lgamma(a + 1/2) - lgamma(a) - log(a) / 2`. Where those would cancel, it is a series."""
    inverse = 1 / ops.where(a > 100, a, 100)
    series = inverse * (-1 / 8 + inverse**2 * (1 / 192 - inverse**2 / 640))
    return ops.where(a > 100, series, lgamma(a + 0.5) - lgamma(a) - log(a) / 2)


@Continuous
def multivariate_normal(
    x: ValueLike, mean: ValueLike | None = None, cov: ValueLike = 1, allow_singular: bool = False
) -> Value:
    """The normal distribution of vectors, which lie on the last axis.

    `cov` is a number, a diagonal, or matrices on the last two axes, whose lower triangles are read.
    """
    if allow_singular:
        raise InputError("`cov` cannot be singular. Add a small number to its diagonal.")
    x, mean, cov = promoted(x, 0 if mean is None else mean, cov, at_least="float")
    size, *others = (*cov.shape[-2:], *mean.shape[-1:]) or (1,)
    if size == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if any(other != size for other in others) or x.shape[-1:] != (size,):
        raise shape_error(
            f"x is {describe(x)}, but `mean` is {describe(mean)} and `cov` {describe(cov)}",
            "Their last axes, and both of a matrix, must have one size",
        )
    offset = x - mean
    support = Support(ops.sum(ops.abs(offset), -1))
    support.finite(*support.arguments)
    offset = ops.where(ops.isfinite(offset), offset, 0)
    if cov.ndim < 2:
        deviations = ops.sqrt(cov)
        terms = _normal(offset / deviations) - log(deviations)
        return support.result(ops.sum(terms, -1))
    factor, terms = linalg.cholesky(cov), ops.zeros((), x._node.dtype)
    for i in range(size):  # each coordinate, given those before it
        z = offset[..., 0] / factor[..., i, i]
        offset = offset[..., 1:] - z[..., None] * factor[..., i + 1 :, i]
        terms += _normal(z) - log(factor[..., i, i])
    return support.result(terms)
