"""BFGS approximations of each member's Hessian. Methods take the members' numbers, and rows."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from graphc.ir.node import Array

_PAIRS = 10
"""The steps that limited memory keeps."""
_RIDGE = 1e-14
"""Added to a unit diagonal, so that one member's singular matrix cannot fail the solve of all."""


def dot(a: Array, b: Array) -> Array:
    products: Array = np.einsum("...i,...i->...", a, b)
    return products


def outer(a: Array) -> Array:
    return a[:, :, None] * a[:, None, :]


class Curvature(Protocol):
    is_blank: Array
    """By member: whether it knows only the weights' sizes, and so no step's length."""

    def forget(self, members: Array, sizes: Array) -> None:
        """Begin again, from the sizes of the weights."""

    def update(self, members: Array, steps: Array, changes: Array) -> None:
        """Learn from steps and the gradients' changes over them, whose product is positive."""

    def solve(self, members: Array, vectors: Array, free: Array) -> Array:
        """The vectors, divided by the part of the matrix that is `free`. The rest is 0."""


class Dense:
    """A whole matrix for each member. `matrices` are positive definite."""

    def __init__(self, matrices: Array) -> None:
        self._matrices, self.is_blank = matrices, np.zeros(len(matrices), bool)

    def forget(self, members: Array, sizes: Array) -> None:
        self._matrices[members] = np.eye(sizes.shape[1]) / outer(sizes)
        self.is_blank[members] = True

    def update(self, members: Array, steps: Array, changes: Array) -> None:
        matrices, along = self._matrices[members], dot(steps, changes)
        if (is_blank := self.is_blank[members]).any():
            factors = dot(changes, changes / _diagonals(matrices)) / along
            matrices *= np.where(is_blank, factors, 1)[:, None, None]
        expected = dot(matrices, steps[:, None])
        matrices += outer(changes / np.sqrt(along)[:, None])
        matrices -= outer(expected / np.sqrt(dot(steps, expected))[:, None])
        is_sound = np.isfinite(matrices).all(axis=(1, 2)) & (_diagonals(matrices) > 0).all(axis=1)
        self._matrices[members[is_sound]] = matrices[is_sound]
        self.is_blank[members[is_sound]] = False

    def solve(self, members: Array, vectors: Array, free: Array) -> Array:
        matrices = self._matrices[members]
        scales = free / np.sqrt(_diagonals(matrices))
        matrices *= outer(scales)
        _diagonals(matrices)[...] = 1 + _RIDGE
        solved: Array = np.linalg.solve(matrices, (scales * vectors)[..., None])[..., 0] * scales
        return solved


def _diagonals(matrices: Array) -> Array:
    """A view that can be written to."""
    diagonals: Array = np.einsum("...ii->...i", matrices)
    return diagonals


class Limited:
    """The latest steps, on top of a diagonal that learns the scale of each weight.

    The diagonal's update is that of Gilbert and Lemaréchal.
    """

    def __init__(self, members: int, size: int) -> None:
        self._diagonal, self.is_blank = np.ones((members, size)), np.ones(members, bool)
        self._pairs = np.zeros((2, _PAIRS, members, size))
        self._counts = np.zeros(members, np.int64)

    def forget(self, members: Array, sizes: Array) -> None:
        self._diagonal[members], self._pairs[:, :, members] = sizes**-2, 0
        self.is_blank[members] = True

    def update(self, members: Array, steps: Array, changes: Array) -> None:
        self._pairs[:, self._counts[members] % _PAIRS, members] = steps, changes
        self._counts[members] += 1
        old, along = self._diagonal[members], dot(steps, changes)[:, None]
        new = old * dot(changes, changes / old)[:, None] / along
        expected = new * steps
        new += changes**2 / along - expected**2 / dot(steps, expected)[:, None]
        self._diagonal[members] = np.where((new > 0) & (new < np.inf), new, old)
        self.is_blank[members] = False

    def solve(self, members: Array, vectors: Array, free: Array) -> Array:
        newest_first = (self._counts[members] - 1 - np.arange(_PAIRS)[:, None]) % _PAIRS
        pairs = self._pairs[:, newest_first, members]
        steps, changes = pairs if free.all() else pairs * free
        along = dot(steps, changes)
        weights, shares = np.where(along > 0, 1 / along, 0), np.empty_like(along)
        solved: Array = vectors * free
        for i in range(_PAIRS):
            shares[i] = weights[i] * dot(steps[i], solved)
            solved -= shares[i, :, None] * changes[i]
        solved /= self._diagonal[members]
        for i in reversed(range(_PAIRS)):
            solved += (shares[i] - weights[i] * dot(changes[i], solved))[:, None] * steps[i]
        return solved
