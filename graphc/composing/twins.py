"""Twins: weights that start equal only because their compositions have the default seed.

Twins that get the same gradients stay equal for ever, so a model never holds a pair of them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping

import numpy as np

from graphc.errors import InputError
from graphc.interrupts import keeping_interrupts
from graphc.model import Model, Origin, Variable


@keeping_interrupts()  # NumPy imports `random` on first use
def generator(seed: int, name: str) -> np.random.Generator:
    """For the initial weights of the layer called `name`."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return np.random.default_rng([seed, int.from_bytes(digest[:16])])


class Twins:
    """Finds twins as weights join a model, and draws one of each pair again."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._holders: dict[Hashable, tuple[str, Variable]] = {}
        """A weight and its name, by its `Origin.signature`."""
        for name, variable in model.variables.items():
            if variable in model.origins:
                self._holders[model.origins[variable].signature] = name, variable

    def admit(self, arrivals: Mapping[str, Origin]) -> None:
        """Take note of some of the model's newest weights. If it raises, none has changed."""
        fresh = {name: origin for name, origin in arrivals.items() if origin.is_intact}
        redrawn = [self._to_redraw(name, origin) for name, origin in fresh.items()]
        for name, origin in filter(None, redrawn):
            rng = generator(self._model.seed, name)
            while origin.signature in self._holders:
                origin.redraw(rng)
            self._holders[origin.signature] = name, origin.weight
        for name, origin in fresh.items():
            self._model.origins[origin.weight] = origin
            self._holders[origin.signature] = name, origin.weight

    def _to_redraw(self, name: str, origin: Origin) -> tuple[str, Origin] | None:
        model = self._model
        if origin.signature not in self._holders:
            return None
        other_name, weight = self._holders[origin.signature]
        other = model.origins.get(weight)
        if not other or not other.is_intact or other.signature != origin.signature:
            return None
        if other is origin or (origin.is_seeded and other.is_seeded):
            return None
        if (origin.is_copy or other.is_copy) and model.learns(weight) != model.learns(
            origin.weight
        ):
            return None  # a frozen copy, as a target network is, is meant to start equal
        for candidate in (name, origin), (other_name, other):
            if candidate[1].may_be_redrawn:
                return candidate
        raise InputError(
            f"{name!r} and {other_name!r} start from the same random numbers, so they may never "
            "learn to differ. Build each part with a seed of its own, as in "
            "`gx.Composition(seed=i)`, and not as a copy. If they are meant to start equal, give "
            "them the same seed."
        )
