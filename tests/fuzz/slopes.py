"""The derivatives in random programs, and a twin that checks each one where it stands."""

import graphc as gx

STEP = 1e-6


def slopes(fn, x):
    """The Jacobian of `fn` alone at `x`, though `fn` may also close over `x`."""
    argument = x * 1
    y = fn(argument)
    try:
        return gx.jacobian(y, argument) if y.ndim else gx.grad(y, argument)
    except gx.TraceError as error:  # `fn` ignores its argument, and has made an equal value
        assert "not computed from" in str(error)
        return gx.zeros(y.shape + x.shape)


def checked_slopes(fn, x):
    """`slopes`, or NaN if finite differences along one direction disagree."""
    found, direction = slopes(fn, x), gx.ones_like(x)
    for axis in range(x.ndim):
        along = gx.cos(gx.arange(gx.length(x, axis)) * (axis + 1.3) + 0.4)
        direction = direction * along[(slice(None), *[None] * (x.ndim - axis - 1))]
    y = fn(x * 1)
    slope = gx.sum(found * direction, range(y.ndim, found.ndim))
    left, right = ((fn(x + step * direction) - y) / step for step in (-STEP, STEP))
    mean, bend = (left + right) / 2, gx.abs(left - right)
    is_jump = gx.abs(mean) > 1e3
    is_wrong = gx.abs(mean - slope) > bend + 1e-6 * (1 + gx.abs(slope) + gx.abs(y))
    return gx.where(gx.any(is_wrong & ~is_jump), float("nan"), found)
