"""A bounded quasi-Newton method, in which many members descend side by side.

A round evaluates one trial point for every member that is still going, wherever each stands in its
own line search. No member's arithmetic reads another's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from graphc.fitting.curvature import Curvature, dot
from graphc.ir.node import Array

Evaluate: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From some members, in rising order, and their weights: their objectives and gradients."""
Show: TypeAlias = Callable[[int, str], None]
"""Gets the number of members who have stopped, and a note."""

ROUNDING = 1e-14
"""Relative differences below this are taken for rounding errors."""
_DECREASE, _FLATTENING = 1e-4, 0.9
"""Wolfe's conditions: the shares of its first slope that a step must realise, and may keep."""
_FIRST_STRIDE, _LONGEST_STRIDE = 0.25, 3.0
"""How far a first trial moves a weight, in its own size: without curvature, and with it."""
_APPROACH = 0.75
"""The share of the way to a bound that a first step toward it may go. Likelihoods are often flat
on their bounds, as where a learning rate is 0, and a member that leapt there would stay."""
_MOST_TRIALS = 30
_SLIGHT_GAIN, _PATIENCE = 1e-10, 10
"""A member stops after so many steps in a row that each gain this share of its objective."""
_RUNAWAY = 1e100


class _Rows:
    """A base for dataclasses of arrays that have a row or a number for each member."""

    objective: Array
    gradient: Array

    def __getitem__(self, chosen: Array) -> Self:
        return type(self)(*(x[chosen] for x in vars(self).values()))

    def __setitem__(self, chosen: Array, rows: Self) -> None:
        for name, x in vars(self).items():
            x[chosen] = getattr(rows, name)

    @property
    def is_finite(self) -> Array:
        is_finite: Array = np.isfinite(self.objective) & np.isfinite(self.gradient).all(axis=1)
        return is_finite


@dataclass
class Points(_Rows):
    """Where members stand."""

    members: Array
    weights: Array
    low: Array
    high: Array
    """With `low`, the bounds. One on which the objective is not finite moves in by a hair."""
    objective: Array
    gradient: Array
    unit: Array
    """The least that a change of the objective is compared with."""
    converged: Array

    @property
    def scale(self) -> Array:
        """What the tolerances of the objective are shares of."""
        scale: Array = np.maximum(abs(self.objective), self.unit)
        return scale


@dataclass
class _Trials(_Rows):
    """The points that line searches try, and how they compare with where those began."""

    places: Array
    weights: Array
    objective: Array
    gradient: Array
    step: Array
    rise: Array
    first_slope: Array
    last_slope: Array
    """With `first_slope`, the products of the step and the gradients at its two ends."""
    pressing: Array
    """-1 or 1 where the floor or the ceiling cut the step short."""


class Descent:
    """Moves `points` to minima, until a step promises less than `tolerance` of the objective.

    `sizes` are those of typical weights. Methods take places in `points`, in rising order.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        points: Points,
        sizes: Array,
        curvature: Curvature,
        tolerance: float,
    ) -> None:
        self._evaluate, self._points, self._sizes = evaluate, points, sizes
        self._curvature, self._tolerance = curvature, tolerance
        count, shape = len(points.members), points.weights.shape
        self._direction, self._floor, self._ceiling = np.zeros((3, *shape))
        """A line search tries `clip(weights + length * direction, floor, ceiling)`."""
        self._length, self._too_short, self._too_long, self._promise = np.zeros((4, count))
        self._tried, self._idle = np.zeros((2, count), np.int64)
        self._pressing = np.zeros(shape)
        """That of the last step."""

    def run(self, rounds: int, show: Show) -> None:
        points = self._points
        points.converged[:] = False
        with np.errstate(all="ignore"):
            going = self._aim(np.flatnonzero(points.is_finite))
            for number in range(rounds):
                show(len(points.members) - len(going), f"round {number}")
                if not len(going):
                    break
                going = self._round(going)

    def _magnitudes(self, places: Array) -> Array:
        magnitudes: Array = np.maximum(abs(self._points.weights[places]), self._sizes)
        return magnitudes

    def _aim(self, places: Array) -> Array:
        """Begin a line search for those who have not converged, and return them."""
        points, curvature = self._points, self._curvature
        weights, gradient = points.weights[places], points.gradient[places]
        low, high = points.low[places], points.high[places]
        at_bounds = weights <= low, weights >= high
        direction = self._downhill(places, gradient, *at_bounds)
        if len(lost := np.flatnonzero(~(dot(gradient, direction) < 0))):
            curvature.forget(places[lost], self._magnitudes(places[lost]))
            at_low, at_high = (x[lost] for x in at_bounds)
            direction[lost] = self._downhill(places[lost], gradient[lost], at_low, at_high)
        is_blank = curvature.is_blank[places]
        stride = (abs(direction) / self._magnitudes(places)).max(axis=1, initial=0)
        length = np.where(is_blank, _FIRST_STRIDE / stride, np.minimum(1, _LONGEST_STRIDE / stride))
        promise = -dot(gradient, direction) * np.where(is_blank & (stride > 0), length, 1)
        is_done = promise <= np.where(is_blank, ROUNDING, self._tolerance) * points.scale[places]
        is_done |= ~is_blank & _is_lost(direction, weights)
        points.converged[places[is_done]] = True

        pressing, slack = self._pressing[places], 1 - _APPROACH
        self._floor[places] = np.where(
            pressing < 0, low, np.fmax(low, low + slack * (weights - low))
        )
        self._ceiling[places] = np.where(
            pressing > 0, high, np.fmin(high, high - slack * (high - weights))
        )
        self._direction[places], self._length[places] = direction, length
        self._promise[places], self._tried[places] = promise, 0
        self._too_short[places], self._too_long[places] = 0, np.inf
        going: Array = places[~is_done]
        return going

    def _downhill(self, places: Array, gradient: Array, at_low: Array, at_high: Array) -> Array:
        """The quasi-Newton step, with the weights held that it or the gradient would push out."""
        free = ~(at_low & (gradient >= 0) | at_high & (gradient <= 0))
        direction = self._curvature.solve(places, -gradient, free)
        blocked = at_low & (direction < 0) | at_high & (direction > 0)
        if len(again := np.flatnonzero(blocked.any(axis=1))):
            free = (free & ~blocked)[again]
            direction[again] = self._curvature.solve(places[again], -gradient[again], free)
            direction[at_low & (direction < 0) | at_high & (direction > 0)] = 0
        return direction

    def _trials_of(self, places: Array) -> _Trials:
        points = self._points
        straight = points.weights[places] + self._length[places, None] * self._direction[places]
        weights = np.clip(straight, self._floor[places], self._ceiling[places])
        objective, gradient = self._evaluate(points.members[places], weights)
        step, rise = weights - points.weights[places], objective - points.objective[places]
        slopes = dot(points.gradient[places], step), dot(gradient, step)
        pressing = np.sign(straight - weights)
        return _Trials(places, weights, objective, gradient, step, rise, *slopes, pressing)

    def _round(self, places: Array) -> Array:
        """Evaluate a trial point for each, and return those who go on."""
        trials, noise = self._trials_of(places), ROUNDING * self._points.scale[places]
        self._tried[places] += 1
        rise, first, last = trials.rise, trials.first_slope, trials.last_slope
        # Where rounding hides the decrease, the slopes still show it.
        is_lower = (rise <= _DECREASE * first) | (rise <= noise) & (last < -_FLATTENING * first)
        is_lower &= trials.is_finite & (first < 0)
        is_spent = self._tried[places] >= _MOST_TRIALS
        is_far_enough = (last >= _FLATTENING * first) | trials.pressing.any(axis=1)
        is_taken = is_lower & (is_far_enough | is_spent)
        if is_taken.all():
            return self._aim(self._take(trials))
        is_tiny = _is_lost(trials.step, trials.weights) | (-noise <= first) & (first <= 0)
        is_stuck = ~is_lower & (is_spent | is_tiny) & (self._too_short[places] == 0)
        is_open = ~is_taken & ~is_stuck
        self._avoid_bounds(trials[~trials.is_finite])
        self._bracket(trials[is_open], is_lower[is_open])
        aiming = np.union1d(self._take(trials[is_taken]), self._recover(trials[is_stuck]))
        return np.union1d(places[is_open], self._aim(aiming))

    def _take(self, trials: _Trials) -> Array:
        """Move to these trials, and return who goes on."""
        points, places = self._points, trials.places
        curved = trials[trials.last_slope - trials.first_slope > ROUNDING * -trials.first_slope]
        changes = curved.gradient - points.gradient[curved.places]
        self._curvature.update(curved.places, curved.step, changes)
        points.weights[places], points.objective[places] = trials.weights, trials.objective
        points.gradient[places], self._pressing[places] = trials.gradient, trials.pressing
        idle = self._idle[places] + ~trials.pressing.any(axis=1)
        self._idle[places] = np.where(-trials.rise <= self._slight(places), idle, 0)
        is_idle = self._idle[places] >= _PATIENCE
        points.converged[places] = is_idle & (self._tried[places] < _MOST_TRIALS)
        going: Array = places[~is_idle & (abs(trials.weights) < _RUNAWAY).all(axis=1)]
        return going

    def _slight(self, places: Array) -> Array:
        """A gain that is not worth a step."""
        points = self._points
        slight: Array = _SLIGHT_GAIN * np.maximum(points.scale[places], 10 * points.unit[places])
        return slight

    def _bracket(self, trials: _Trials, is_short: Array) -> None:
        """Choose the next lengths. Until one has been too short, they follow a parabola."""
        places, first = trials.places, trials.first_slope
        length, vertex = self._length[places], first / (2 * (first - trials.rise))
        shares = np.where(trials.is_finite, np.fmin(np.fmax(vertex, 0.1), 0.5), 0.25)
        short = self._too_short[places] = np.where(is_short, length, self._too_short[places])
        long = self._too_long[places] = np.where(is_short, self._too_long[places], length)
        # The path bends where it first meets a bound, and is sure to fall only up to there.
        direction = self._direction[places]
        ends = np.where(direction < 0, self._floor[places], self._ceiling[places])
        room = np.where(direction != 0, (ends - self._points.weights[places]) / direction, np.inf)
        bend = room.min(axis=1, initial=np.inf) * (1 + 1e-9)
        shorter = np.where(bend < length / 1.01, np.fmax(bend, shares * length), shares * length)
        length = np.where(short == 0, shorter, np.minimum(4 * short, (short + long) / 2))
        is_last = (self._tried[places] >= _MOST_TRIALS - 1) & (short > 0)
        self._length[places] = np.where(is_last, short, length)

    def _avoid_bounds(self, trials: _Trials) -> None:
        """These trials were not finite. A bound that they have just reached may be to blame."""
        places, weights, step = trials.places, trials.weights, trials.step
        hair = np.maximum(ROUNDING * abs(step), abs(np.spacing(weights)))
        moved = weights - np.sign(step) * np.minimum(hair, abs(step))
        for bounds in self._points.low, self._points.high:
            bounds[places] = np.where(weights == bounds[places], moved, bounds[places])

    def _recover(self, trials: _Trials) -> Array:
        """These ended line searches that found nothing lower. Return who tries afresh.

        A member whose last trial sloped uphill stands on a kink. Any other stands at a cliff, or
        its gradient is wrong, unless there was next to nothing to gain.
        """
        places, curvature = trials.places, self._curvature
        self._idle[places] += _PATIENCE // 3
        is_over = curvature.is_blank[places] | (self._idle[places] >= _PATIENCE)
        is_near = self._promise[places] <= self._slight(places)
        is_uphill = trials.is_finite & (trials.last_slope >= 0)
        self._points.converged[places] = is_near | is_over & is_uphill
        curvature.forget(places, self._magnitudes(places))
        going: Array = places[~(is_over | is_near)]
        return going


def _is_lost(steps: Array, weights: Array) -> Array:
    """Whether each step is lost in the rounding of its weights."""
    return np.asarray((abs(steps) <= ROUNDING * abs(weights)).all(axis=1))
