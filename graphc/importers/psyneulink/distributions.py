"""PsyNeuLink's distributions, with graphc's draws, and its analytic diffusion model.

The rule of a distribution takes the shape to draw, and then its parameters by name.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import psyneulink as pnl

from graphc import ops, random
from graphc.control import while_loop
from graphc.importers.psyneulink.functions import Rule
from graphc.importers.psyneulink.traced import Signal as S
from graphc.importers.psyneulink.traced import Traced, value_of
from graphc.value import Value

Shape: TypeAlias = tuple[int, ...]

_LARGEST_EXPONENT = -np.log(np.finfo(float).tiny)
"""Beyond it, PsyNeuLink's exponentials underflow, and it takes the diffusion for deterministic."""


def _normal(shape: Shape, mean: S, standard_deviation: S) -> S:
    if not isinstance(standard_deviation, Traced) and not np.any(standard_deviation):
        return mean + np.zeros(shape)
    return mean + standard_deviation * Traced(random.normal(shape))


def _uniform(shape: Shape, low: S, high: S) -> S:
    return low + (high - low) * Traced(random.uniform(shape))


def _exponential(shape: Shape, beta: S) -> S:
    return -beta * np.log1p(-Traced(random.uniform(shape)))


def _wald(shape: Shape, mean: S, scale: S) -> S:
    """By the method of Michael, Schucany and Haas."""
    y = mean * Traced(random.normal(shape)) ** 2
    root = mean + mean / (2 * scale) * (y - np.sqrt(4 * scale * y + y * y))
    return np.where(Traced(random.uniform(shape)) <= mean / (mean + root), root, mean**2 / root)


def _gamma(shape: Shape, dist_shape: S, scale: S) -> S:
    """By Marsaglia and Tsang's rejection for a shape greater by 1, where 95% of draws pass."""
    d = value_of(dist_shape + 2 / 3)

    def retry(draws: Value) -> Value:
        z = random.normal(shape)
        v = ops.maximum(1 + z / ops.sqrt(9 * d), 1e-100) ** 3
        passes = ops.log(random.uniform(shape)) < z * z / 2 + d * (1 - v + ops.log(v))
        return ops.where((draws == 0) & passes, d * v, draws)

    draws, _ = while_loop(lambda x: ops.any(x == 0), retry, ops.zeros(shape), max_steps=100)
    return scale * Traced(draws) * Traced(random.uniform(shape)) ** (1 / dist_shape)


DISTRIBUTIONS: dict[type, Rule] = {
    pnl.NormalDist: _normal,
    pnl.UniformToNormalDist: _normal,
    pnl.UniformDist: _uniform,
    pnl.ExponentialDist: _exponential,
    pnl.WaldDist: _wald,
    pnl.GammaDist: _gamma,
}


def analytic_diffusion(
    x: S, drift_rate: S, starting_value: S, threshold: S, noise: S, non_decision_time: S
) -> S:
    """The mean time, the chance of the lower bound, and three moments of the time to each."""
    drift, start, bound, noise, delay = (
        np.reshape(y, ())
        for y in (x * drift_rate, starting_value, threshold, noise, non_decision_time)
    )
    bias = (start + bound) / (2 * bound)
    bias = np.where(bias <= 0, 1e-8, np.where(bias >= 1, 1 - 1e-8, bias))
    start, is_flat = (2 * bias - 1) * bound, abs(drift) < 1e-8
    time, lower = _first_passage(np.where(is_flat, 1.0, drift), bias, bound, noise)
    time = np.where(is_flat, (bound**2 - start**2) / noise**2, time)
    lower = np.where(is_flat, (bound - start) / (2 * bound), lower)
    drift = np.where(abs(drift) < 0.01, 0.01, drift)
    moments = (_moments(drift, sign * start, bound, noise, delay) for sign in (1, -1))
    return [time + delay, lower, *(moment for side in moments for moment in side)]


def _first_passage(drift: S, bias: S, bound: S, noise: S) -> tuple[S, S]:
    speed, is_down = abs(drift), drift < 0
    bias = np.where(is_down, 1 - bias, bias)
    start = noise**2 / 2 * np.log(bias / (1 - bias))
    start = np.where(abs(start) > bound, np.where(is_down, -bound, bound), start) / speed
    z, a = bound / speed, (speed / noise) ** 2
    is_certain = 2 * z * a > _LARGEST_EXPONENT
    safe = np.where(is_certain, 1 / z, a)
    high = np.exp(2 * z * safe)
    shift = (1 - np.exp(-2 * start * safe)) / (high - 1 / high)
    time = np.where(is_certain, z / a, z * np.tanh(z * a) + 2 * z * shift) - start
    error = np.where(is_certain, 0.0, 1 / (1 + high) - shift)
    return time, np.where(is_down, 1 - error, error)


def _moments(drift: S, start: S, bound: S, noise: S, delay: S) -> tuple[S, S, S]:
    """The mean, variance and skew of the time to the upper bound (Srivastava et al., 2016)."""
    x, z = (np.clip(drift * y / noise**2, -100, 100) for y in (start, bound))
    z = np.where(abs(z) < 1e-4, 1e-4, z)

    def terms(y: S) -> tuple[S, S, S]:
        first, second = y / np.tanh(y), (y / np.sinh(y)) ** 2
        return first, second, first * second

    a, b, c = (far - near for far, near in zip(terms(2 * z), terms(z + x), strict=True))
    unit = (noise / drift) ** 2
    variance = unit**2 * (a + b)
    return unit * a + delay, variance, unit**3 * (3 * (a + b) + 2 * c) / variance**1.5
