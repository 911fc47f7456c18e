"""When two results count as the same."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.ir.node import Array


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    def exceeded(self, found: Array | float, expected: Array | float) -> Array:
        return ~np.isclose(found, expected, self.rtol, self.atol, equal_nan=True)

    def differing(
        self, found: Mapping[str, Array], expected: Mapping[str, Array], *, overall: bool
    ) -> dict[str, str]:
        """By how much arrays differ, of those that do so against their own or the overall norm."""
        norms = {name: _norm(x[np.isfinite(x)]) for name, x in expected.items()}
        total, differences = math.hypot(*norms.values()), {}
        for name in (name for name in found if name in expected):
            scale, gap = (
                total if overall else norms[name],
                distance(found[name], expected[name]),
            )
            if not gap <= self.atol + self.rtol * scale:
                differences[name] = f"{gap:.3g}, against a norm of {scale:.3g}"
        return differences


def _norm(x: Array) -> float:
    return float(np.linalg.norm(x.astype(np.float64).ravel()))


def distance(found: Array, expected: Array) -> float:
    if found.size != expected.size:
        return math.inf
    a, b = found.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return _norm(a[unequal] - b[unequal])
