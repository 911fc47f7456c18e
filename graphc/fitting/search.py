"""The stages of a fit: all starts descend, each group keeps its best, and Hessians finish it."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

import numpy as np

from graphc.fitting.curvature import Curvature, Dense, Limited
from graphc.fitting.descent import ROUNDING, Descent, Points, Show
from graphc.fitting.hessians import Hessians
from graphc.fitting.objective import Objectives
from graphc.ir.node import Array

MOST_DENSE = 100
"""With more weights, BFGS has limited memory, and the Hessian serves only for standard errors."""
MOST_FOR_ERRORS = 4096
"""With more weights, a Hessian takes too much memory and time."""
_ROUGH, _LIMITED, _FINE = 1e-10, 1e-16, 1e-22
"""Tolerances: of a descent that Hessians will finish, of one that they will not, and of theirs."""
_LIMITED_ROUNDS = 15_000
_SPARE_STARTS = 20
_MOST_HESSIANS = 6
_UNMOVED = 1e-16
"""After a step so short, as `Hessians.distances` has it, the Hessian is still that of the point."""
_TIE = 1e-9
_NUDGE = 0.01
"""The most by which a weight moves off a suspected saddle, in its own size."""
_HESSIAN_BYTES = 1 << 27
"""Of the groups whose Hessians are taken together."""


class Optima(NamedTuple):
    points: Points
    """A row for each group."""
    standard_errors: Array | None


def search(objectives: Objectives, seed: int, show: Show) -> Optima:
    weights, points = objectives.weights, _starts(objectives, seed)
    size, starts = len(weights), points.weights.copy()
    _descend(objectives, points, show)
    best, errors = _best(points, objectives.restarts), None
    # Hessians find a saddle among few weights, unless it is level, as that of `a * b * c` at 0 is.
    has_stayed = (best.weights == starts[best.members]) & (weights.low < best.weights)
    is_suspect = (has_stayed & (best.weights < weights.high)).any(axis=1) | (size > MOST_DENSE)
    if len(suspects := np.flatnonzero(best.converged & is_suspect)):
        _leave_saddles(objectives, best, suspects, seed)
    with np.errstate(all="ignore"):
        if size <= MOST_FOR_ERRORS:
            errors, found = np.full_like(best.weights, np.nan), np.flatnonzero(best.is_finite)
            together = max(1, _HESSIAN_BYTES // (8 * size**2))
            for first in range(0, len(found), together):
                _finish(objectives, best, errors, found[first : first + together])
        # Beside a bound that had to move, the objective may go on falling without end.
        gaps = np.where(best.weights == best.low, best.low - weights.low, 0)
        gaps += np.where(best.weights == best.high, weights.high - best.high, 0)
        best.converged &= abs(best.gradient * gaps).sum(axis=1) <= 1e-6 * best.scale
    return Optima(best, errors)


def _descend(objectives: Objectives, points: Points, show: Show = lambda *_: None) -> None:
    (count, size), sizes = points.weights.shape, objectives.weights.sizes
    is_dense = size <= MOST_DENSE
    curvature: Curvature = (
        Dense(np.empty((count, size, size))) if is_dense else Limited(count, size)
    )
    curvature.forget(np.arange(count), np.maximum(abs(points.weights), sizes))
    descent = Descent(objectives, points, sizes, curvature, _ROUGH if is_dense else _LIMITED)
    descent.run(_dense_rounds(size) if is_dense else _LIMITED_ROUNDS, show)


def _leave_saddles(objectives: Objectives, best: Points, groups: Array, seed: int) -> None:
    """Some groups descend again from a random point close by, and keep that if it ends lower.

    A descent ends on a saddle only from a start that is symmetric, as zeros are.
    """
    old, new, sizes = best[groups], best[groups], objectives.weights.sizes
    nudge = _NUDGE * np.random.default_rng(seed).uniform(-1, 1, len(sizes))
    nudged = np.clip(old.weights + nudge * np.maximum(abs(old.weights), sizes), old.low, old.high)
    new.weights[:] = nudged
    new.objective[:], new.gradient[:] = objectives(new.members, nudged)
    _descend(objectives, new)
    # A weight that has no effect keeps its value.
    is_idle = (new.weights == nudged) & (new.gradient == 0)
    new.weights[is_idle] = old.weights[is_idle]
    new.objective[:], new.gradient[:] = objectives(new.members, new.weights)
    is_lower = new.is_finite & (new.objective < old.objective - _TIE * old.scale)
    best[groups[is_lower]] = new[is_lower]


def _dense_rounds(size: int) -> int:
    return 1000 + 20 * size


def _starts(objectives: Objectives, seed: int) -> Points:
    """All groups have the same. One at which the objective is not finite gives way to another.

    So does one that lies on a bound and has no slope there, which no descent would ever leave.
    """
    weights, restarts = objectives.weights, objectives.restarts
    members, draws = np.arange(objectives.groups * restarts), weights.draws(seed)
    starts = np.array([weights.first, *islice(draws, restarts - 1)])[members % restarts]
    low, high = (np.tile(x, (len(members), 1)) for x in (weights.low, weights.high))
    unit, converged = np.ones(len(members)), np.zeros(len(members), bool)
    points = Points(members, starts, low, high, *objectives(members, starts), unit, converged)
    is_level = (points.gradient == 0) & ((starts == low) != (starts == high))
    for attempt in range(_SPARE_STARTS):
        is_useless = ~points.is_finite | (is_level.any(axis=1) & (not attempt))
        if not len(failed := np.flatnonzero(is_useless)):
            break
        spares = np.array(list(islice(draws, restarts)))
        if not attempt:
            spares[0] = weights.inside()
        starts[failed] = spares[failed % restarts]
        points.objective[failed], points.gradient[failed] = objectives(failed, starts[failed])
    unit[:] = np.where(points.objective == 0, 1, np.fmin(1, abs(points.objective)))
    return points


def _best(points: Points, restarts: int) -> Points:
    """Of each group's lowest, the first that converged, so that rounding decides nothing."""
    objectives = np.where(points.is_finite, points.objective, np.inf).reshape(-1, restarts)
    margins = _TIE * np.where(points.is_finite, points.scale, 0).reshape(-1, restarts)
    is_lowest = objectives <= objectives.min(axis=1, keepdims=True) + margins
    merits = is_lowest * (1 + points.converged.reshape(-1, restarts))
    return points[merits.argmax(axis=1) + restarts * np.arange(len(merits))]


def _finish(objectives: Objectives, best: Points, errors: Array, groups: Array) -> None:
    """Fill in some groups' standard errors, and first make sure that they stand at minima.

    BFGS stops early along a direction whose curvature it overrates, and stays on a saddle. So a
    descent goes on from the exact Hessian, until that moves nothing.
    """
    low, high, weights = best.low, best.high, objectives.weights
    sizes = np.maximum(weights.sizes, np.minimum(1, weights.high - weights.low))  # 1e-9 may mean 0
    is_last = np.full(len(groups), len(sizes) > MOST_DENSE)
    for remaining in reversed(range(_MOST_HESSIANS)):
        old = best[groups]
        hessians = Hessians(objectives.hessians(groups, old.weights), old, sizes)
        errors[groups] = hessians.standard_errors()
        if is_last.all() or not remaining:
            return
        new, escapes = best[groups], hessians.escapes()
        if len(saddles := np.flatnonzero(escapes.any(axis=1))):
            nudged = np.clip(new.weights + escapes, low[groups], high[groups])[saddles]
            new.weights[saddles] = nudged
            new.objective[saddles], new.gradient[saddles] = objectives(new.members[saddles], nudged)
        descent = Descent(objectives, new, sizes, hessians.curvature(), _FINE)
        descent.run(_dense_rounds(len(sizes)), lambda *_: None)
        is_kept = ~is_last & (new.objective <= old.objective + 100 * ROUNDING * old.scale)
        best[groups[is_kept]] = new[is_kept]
        has_moved = is_kept & (hessians.distances(new.weights - old.weights) > _UNMOVED)
        groups, is_last = groups[has_moved], ~new.converged[has_moved]
        if not len(groups):
            return
