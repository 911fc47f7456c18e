"""What exact Hessians say about points: how sure each weight is, and where a minimum lies."""

from __future__ import annotations

import numpy as np

from graphc.fitting.curvature import Dense, dot, outer
from graphc.fitting.descent import Points
from graphc.ir.node import Array

_NO_EFFECT = 1e-12
"""A weight is flat if to double it would change the objective by less than this share."""
_SADDLE = -1e-3
"""Where the diagonal is 1, a direction with an eigenvalue below this leads downhill."""
_FLAT, _NEVER_FLAT = 1e-13, 1e-6
"""One below the first, as a share of the largest, is flat. One above the second is not."""
_INVOLVED = 1e-8
"""The most that a determined weight may lie in flat directions, as a squared cosine."""
_NEAR_BOUND = 1e-7
"""In standard errors."""
_LEAST_CURVATURE = 1e-8
"""What a Newton step takes for that of a flat direction, so that noise moves nothing far."""
_NUDGE = 0.01


class Hessians:
    """The spectrum of each point's Hessian, among the weights that are off their bounds.

    Matrices are scaled to a unit diagonal, so nothing depends on the units of the weights.
    """

    def __init__(self, matrices: Array, points: Points, sizes: Array) -> None:
        weights, scale = points.weights, points.scale[:, None]
        self._magnitudes, self._scale = np.maximum(abs(weights), sizes), scale
        diagonal = abs(matrices.diagonal(axis1=1, axis2=2))
        is_curved = diagonal * self._magnitudes**2 > _NO_EFFECT * scale
        self._scales = np.where(is_curved, diagonal**-0.5, self._magnitudes / np.sqrt(scale))
        room = np.minimum(weights - points.low, points.high - weights)
        is_inside = room > np.where(is_curved, _NEAR_BOUND * self._scales, 0)
        is_broken = (~np.isfinite(matrices) & outer(is_inside)).any(axis=2)
        self._is_free = is_inside & is_curved & ~is_broken
        # A weight without curvature of its own may still make a saddle with another, as in a * b.
        scaled = np.where(outer(is_inside & ~is_broken), matrices * outer(self._scales), 0)
        scaled = np.nan_to_num((scaled + scaled.swapaxes(1, 2)) / 2, posinf=0, neginf=0)
        self._values, self._vectors = np.linalg.eigh(scaled)
        # A flat ridge that bends, as where only a * b counts, has curvature beside its crest.
        radii = np.maximum(abs(weights), np.minimum(self._scales, self._magnitudes) / 100)
        offsets = np.where(self._is_free, abs(points.gradient) * self._scales**2 / radii, 0)
        flat = _FLAT * np.maximum(1, self._values[:, -1]) + 100 * offsets.max(axis=1)
        self._is_flat = self._values <= np.minimum(flat, _NEVER_FLAT)[:, None]

    def standard_errors(self) -> Array:
        """From the pseudo-inverse, which is right for all weights that no flat direction moves."""
        is_flat, squares = self._is_flat, self._vectors**2
        variances = dot(squares, np.where(is_flat, 0, 1 / self._values)[:, None])
        is_determined = self._is_free & (dot(squares, is_flat[:, None]) < _INVOLVED)
        return np.where(is_determined, np.sqrt(variances) * self._scales, np.nan)

    def curvature(self) -> Dense:
        """The nearest matrices that are positive definite."""
        values = np.maximum(abs(self._values), _LEAST_CURVATURE)
        scaled = (self._vectors * values[:, None]) @ self._vectors.swapaxes(1, 2)
        scaled = np.where(outer(self._is_free), scaled, np.eye(values.shape[1]))
        return Dense(scaled / outer(self._scales))

    def escapes(self) -> Array:
        """A short step downhill from each saddle, and zeros for the other points."""
        downhill = dot(self._vectors, (self._values < _SADDLE)[:, None]) * self._scales
        stride = (abs(downhill) / self._magnitudes).max(axis=1, keepdims=True)
        return np.where(stride > 0, _NUDGE * downhill / stride, 0)

    def distances(self, steps: Array) -> Array:
        """The squared lengths of steps, as shares of the objective that they might change."""
        scaled = steps / self._scales
        shares: Array = dot(scaled, scaled) / self._scale[:, 0]
        return shares
