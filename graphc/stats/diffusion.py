"""The time at which a drifting diffusion first meets one of two bounds.

With the bounds 1 apart and no drift, the density is a sum over the start's mirror images, which
converges quickly for short times, or else a Fourier series. Each is taken relative to its first
term, so that nothing underflows in either tail.
"""

from __future__ import annotations

import math

from graphc import ops
from graphc.ops import exp, log, where
from graphc.stats.continuous import LOG_ROOT_TWO_PI
from graphc.stats.distributions import Continuous
from graphc.stats.support import Support
from graphc.value import Value, ValueLike

_SHORT = 0.25
"""The scaled time at which the series change over. There, what each leaves out is below 1e-16."""
_FOURIER_TERMS = 5


@Continuous
def wiener(
    rt: ValueLike,
    upper: ValueLike,
    drift: ValueLike,
    separation: ValueLike,
    start: ValueLike = 0.5,
    delay: ValueLike = 0.0,
) -> Value:
    """The joint density of the time `rt` and of the bound that a diffusion meets first.

    It has unit variance, and begins after `delay` at `start * separation`, between bounds at 0 and
    at `separation`. `upper` is true or 1 for the upper bound, and false or 0 for the lower.
    """
    support = Support(rt, upper, drift, separation, start, delay)
    rt, upper, drift, separation, start, delay = support.arguments
    is_upper = support.valid(upper, (upper == 0) | (upper == 1), 0) == 1
    drift = support.valid(drift, ops.isfinite(drift), 0)
    separation = support.valid(separation, (separation > 0) & (separation < math.inf), 1)
    start = support.valid(start, (start >= 0) & (start <= 1), 0.5)
    start = support.within(start, (start > 0) & (start < 1), 0.5)
    time = support.finite(rt - delay)
    time = support.within(time, time > 0, 1)

    # Mirrored, so that the bound that is met is the lower one.
    drift, distance = where(is_upper, -drift, drift), where(is_upper, 1 - start, start)
    margin, is_near = where(start > 0.5, 1 - start, start), (start > 0.5) == is_upper
    scaled, way = time / separation**2, distance * separation
    is_short = scaled < _SHORT
    series = where(is_short, _images(scaled, margin, is_near), _fourier(scaled, margin, is_near))
    first = where(
        is_short,
        -((way + drift * time) ** 2) / (2 * time) - 1.5 * log(scaled) - LOG_ROOT_TWO_PI,
        -drift * (way + drift * time / 2) - math.pi**2 / 2 * scaled + math.log(math.pi),
    )
    return support.result(first + log(series) - 2 * log(separation))


def _images(time: Value, margin: Value, is_near: Value) -> Value:
    """The sum of x exp((w^2 - x^2) / 2t) over x = w + 2k, for a start at w.

    `margin` is the start's distance from the nearer bound, and `is_near` whether that one is met.
    The images lie in pairs on either side of whole numbers, and are summed so, since they cancel.
    """
    distance, pairs = where(is_near, margin, 1 - margin), []
    for odd in (1, 3):
        centre = ops.astype(is_near, time._node.dtype) + odd
        gap = where(is_near, centre - 2 * margin, odd - 1)  # from the start to the nearer image
        difference = -(centre + margin) * ops.expm1(-2 * centre * margin / time) - 2 * margin
        pairs.append(difference * exp(-gap * (gap / 2 + distance) / time))
    total = pairs[0] + pairs[1]
    return where(is_near, margin - total, total)


def _fourier(time: Value, margin: Value, is_near: Value) -> Value:
    """The sum of k sin(k pi w) exp((1 - k^2) pi^2 t / 2) over k from 1."""
    sine, cosine = ops.sin(math.pi * margin), ops.cos(math.pi * margin)
    turn, decay = where(is_near, 2 * cosine, -2 * cosine), exp(-(math.pi**2) / 2 * time)
    before, total = ops.zeros_like(sine), sine
    weight, step = ops.ones_like(decay), decay
    for k in range(2, _FOURIER_TERMS + 1):
        before, sine = sine, turn * sine - before
        step = step * decay**2
        weight = weight * step
        total = total + k * sine * weight
    return total
