"""A bounded quasi-Newton method, in which many members descend side by side.

A round evaluates one trial point for every member that is still going, wherever each stands in its
own line search. No member's arithmetic reads another's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphc.fitting.curvature import Curvature, dot
from graphc.ir.node import Array

Evaluate: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From some members, in rising order, and their weights: their objectives and gradients."""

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


@dataclass
class Points:
    """Where members stand, with a row or a number for each."""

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

    def __getitem__(self, chosen: Array) -> Points:
        return Points(*(x[chosen] for x in vars(self).values()))

    def __setitem__(self, chosen: Array, points: Points) -> None:
        for name, x in vars(self).items():
            x[chosen] = getattr(points, name)

    @property
    def is_finite(self) -> Array:
        return are_finite(self.objective, self.gradient)

    @property
    def scale(self) -> Array:
        """What the tolerances of the objective are shares of."""
        scale: Array = np.maximum(abs(self.objective), self.unit)
        return scale


def are_finite(objective: Array, gradient: Array) -> Array:
    finite: Array = np.isfinite(objective) & np.isfinite(gradient).all(axis=1)
    return finite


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
        self._trials, self._idle = np.zeros((2, count), np.int64)
        self._pressing = np.zeros(shape)
        """-1 or 1 where the last step ended on the floor or on the ceiling."""

    def run(self, rounds: int, show: Callable[[int], None]) -> None:
        """`show` gets the number of members who have stopped."""
        points = self._points
        points.converged[:] = False
        with np.errstate(all="ignore"):
            going = self._aim(np.flatnonzero(points.is_finite))
            for _ in range(rounds):
                show(len(points.members) - len(going))
                if not len(going):
                    break
                going = self._try(going)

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
        is_done |= ~is_blank & (abs(direction) <= ROUNDING * abs(weights)).all(axis=1)
        points.converged[places[is_done]] = True

        pressing, slack = self._pressing[places], 1 - _APPROACH
        self._floor[places] = np.where(
            pressing < 0, low, np.fmax(low, low + slack * (weights - low))
        )
        self._ceiling[places] = np.where(
            pressing > 0, high, np.fmin(high, high - slack * (high - weights))
        )
        self._direction[places], self._length[places] = direction, length
        self._promise[places], self._trials[places] = promise, 0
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

    def _try(self, places: Array) -> Array:
        """Evaluate a trial point for each, and return those who go on."""
        points, length = self._points, self._length[places]
        weights, before = points.weights[places], points.objective[places]
        straight = weights + length[:, None] * self._direction[places]
        trial = np.clip(straight, self._floor[places], self._ceiling[places])
        objective, gradient = self._evaluate(points.members[places], trial)
        step, is_finite = trial - weights, are_finite(objective, gradient)
        first, last = dot(points.gradient[places], step), dot(gradient, step)
        rise, noise = objective - before, ROUNDING * points.scale[places]
        # Where rounding hides the decrease, the slopes still show it.
        is_lower = (rise <= _DECREASE * first) | (rise <= noise) & (last < -_FLATTENING * first)
        is_lower &= is_finite & (first < 0)
        pressing = np.sign(straight - trial)
        is_pressed = pressing.any(axis=1)
        self._trials[places] += 1
        is_spent = self._trials[places] >= _MOST_TRIALS
        is_taken = is_lower & ((last >= _FLATTENING * first) | is_pressed | is_spent)

        going = np.ones(len(places), bool)
        if not is_taken.all():
            is_tiny = (abs(step) <= ROUNDING * abs(weights)).all(axis=1) | (abs(first) <= noise)
            is_stuck = ~is_lower & (is_spent | is_tiny) & (first <= 0)
            is_stuck = (is_stuck | ~is_lower & is_spent) & (self._too_short[places] == 0)
            self._avoid_bounds(places[~is_finite], trial[~is_finite])
            shares = np.where(is_finite, np.clip(first / (2 * (first - rise)), 0.1, 0.5), 0.25)
            retry = ~is_taken & ~is_stuck
            self._bracket(places[retry], is_lower[retry], shares[retry])
            going[is_stuck] = self._recover(places[is_stuck], (is_finite & (last >= 0))[is_stuck])

        taken, changes = places[is_taken], (gradient - points.gradient[places])[is_taken]
        is_curved = (last - first > ROUNDING * -first)[is_taken]
        self._curvature.update(taken[is_curved], step[is_taken][is_curved], changes[is_curved])
        points.weights[taken], points.objective[taken] = trial[is_taken], objective[is_taken]
        points.gradient[taken], self._pressing[taken] = gradient[is_taken], pressing[is_taken]
        is_slight = -rise[is_taken] <= _SLIGHT_GAIN * points.scale[taken]
        self._idle[taken] = np.where(is_slight, self._idle[taken] + ~is_pressed[is_taken], 0)
        is_idle, has_fled = self._idle[taken] >= _PATIENCE, (abs(trial) > _RUNAWAY).any(axis=1)
        points.converged[taken] = is_idle & ~is_spent[is_taken]
        going[is_taken] = ~is_idle & ~has_fled[is_taken]
        aiming = going & (is_taken | (self._trials[places] == 0))
        return np.sort(np.concatenate([places[going & ~aiming], self._aim(places[aiming])]))

    def _bracket(self, places: Array, is_short: Array, shares: Array) -> None:
        """Choose the next lengths. A member that has only gone too far tries its share of that."""
        length = self._length[places]
        short = self._too_short[places] = np.where(is_short, length, self._too_short[places])
        long = self._too_long[places] = np.where(is_short, self._too_long[places], length)
        # The path bends where it first meets a bound, and is sure to fall only up to there.
        direction = self._direction[places]
        ends = np.where(direction < 0, self._floor[places], self._ceiling[places])
        room = np.where(direction != 0, (ends - self._points.weights[places]) / direction, np.inf)
        bend = room.min(axis=1, initial=np.inf) * (1 + 1e-9)
        shorter = np.where(bend < length / 1.01, np.fmax(bend, shares * length), shares * length)
        length = np.where(short == 0, shorter, np.minimum(4 * short, (short + long) / 2))
        is_last = (self._trials[places] >= _MOST_TRIALS - 1) & (short > 0)
        self._length[places] = np.where(is_last, short, length)

    def _avoid_bounds(self, places: Array, trial: Array) -> None:
        """These trials were not finite. A bound that they have just reached may be to blame."""
        weights = self._points.weights[places]
        for bounds in self._points.low, self._points.high:
            room = weights - trial
            hair = np.maximum(ROUNDING * abs(room), abs(np.spacing(trial)))
            moved = trial + np.sign(room) * np.minimum(hair, abs(room))
            bounds[places] = np.where(trial == bounds[places], moved, bounds[places])

    def _recover(self, places: Array, is_uphill: Array) -> Array:
        """Whether each goes on, after a line search that found nothing lower.

        If its nearest trial sloped uphill, it stands on a kink. Otherwise it stands at a cliff, or
        its gradient is wrong, unless there was next to nothing to gain.
        """
        points, curvature = self._points, self._curvature
        self._idle[places] += _PATIENCE // 3
        is_over = curvature.is_blank[places] | (self._idle[places] >= _PATIENCE)
        is_near = self._promise[places] <= _SLIGHT_GAIN * points.scale[places]
        points.converged[places] = is_near | is_over & is_uphill
        curvature.forget(places, self._magnitudes(places))
        self._trials[places] = 0
        going: Array = ~(is_over | is_near)
        return going
