"""The weights that a fit moves, laid end to end as one vector, and where its searches start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from graphc.ir.node import Array
from graphc.model import Bounds, Variable

_WIDEST_SPREAD = 3.0
"""Of random starts about the first: so many times the weight's size, or 1 if that is more."""


class Weights:
    """Vectors are float64, whatever the variables are."""

    def __init__(self, variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> None:
        self.shapes = {name: arrays[name].shape for name in variables}
        ends = accumulate(arrays[name].size for name in variables)
        self._spans = {
            x: slice(i - arrays[x].size, i) for x, i in zip(variables, ends, strict=True)
        }
        bounds = [(x.bounds or Bounds(None, None)).dense(x.array.shape) for x in variables.values()]
        self.low, self.high = (_joined([*map(_as_written, x)]) for x in zip(*bounds, strict=True))
        self.first = np.clip(_joined([arrays[name] for name in variables]), self.low, self.high)
        self.sizes = np.ones(len(self))
        """The size of a typical value of each weight, as its first value and bounds suggest."""
        for span in self._spans.values():
            self.sizes[span] = np.sqrt(np.mean(self.first[span] ** 2)) or 1
        width = self.high - self.low
        self.sizes = np.where(width > 0, np.minimum(self.sizes, width), self.sizes)

    def __len__(self) -> int:
        return len(self.first)

    def split(self, vectors: Array) -> dict[str, Array]:
        """Rows of vectors as arrays by name."""
        return {
            name: vectors[:, span].reshape(len(vectors), *self.shapes[name])
            for name, span in self._spans.items()
        }

    def joined(self, arrays: Mapping[str, Array], prefix: str) -> Array:
        """The inverse of `split`, for arrays whose names have a prefix."""
        parts = [arrays[prefix + name] for name in self._spans]
        return np.concatenate([x.reshape(len(x), -1) for x in parts], axis=1)

    def inside(self) -> Array:
        """The first values, a little off any bound that they lie on."""
        margin = np.minimum(self.sizes, self.high - self.low) / 100
        inside: Array = self.first + margin * (self.first == self.low)
        inside -= margin * (self.first == self.high)
        return inside

    def draws(self, seed: int) -> Iterator[Array]:
        """Random starts: uniform between two bounds, and otherwise about the first values.

        Their spread varies from start to start, since a first value is a poor guide to a size.
        """
        rng, low, high = np.random.default_rng(seed), self.low, self.high
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        bound = np.where(has_low, low, np.where(has_high, high, 0))
        width = np.where(has_low & has_high, high - low, 0)
        room = np.where(self.first == bound, self.sizes, abs(self.first - bound))
        while True:
            normal, uniform = rng.standard_normal(len(self)), rng.random(len(self))
            spread = self.sizes * (_WIDEST_SPREAD / np.minimum(self.sizes, 1)) ** rng.random()
            yield np.select(
                [has_low & has_high, has_low, has_high],
                [
                    bound + uniform * width,
                    bound + room * np.exp(normal),
                    bound - room * np.exp(normal),
                ],
                self.first + spread * normal,
            )


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([x.ravel() for x in arrays], dtype=np.float64)


def _as_written(bounds: Array) -> Array:
    """In float64, by their shortest decimals: float32's 0.1 would let an estimate exceed 0.1."""
    distinct, places = np.unique(bounds, return_inverse=True)
    return np.asarray(distinct.astype(str).astype(np.float64)[places])
