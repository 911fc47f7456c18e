"""What an optimizer knows of one model, apart from that model's variables: for copies and files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.ir.node import Array
from graphc.learning.optimizers.base import Optimizer
from graphc.model import Model, Variable


class OptimizerState(NamedTuple):
    settings: Optimizer
    """It remembers nothing."""
    steps: Mapping[str, int]
    moments: Mapping[str, Array]
    """By `<moment>:<parameter>`."""

    @classmethod
    def of(cls, optimizer: Optimizer, model: Model) -> OptimizerState:
        optimizer._check_size(None)
        slots = {n: slot for n, x in model.variables.items() if (slot := optimizer._find(n, x))}
        moments = {
            f"{moment}:{name}": variable.array
            for name, slot in slots.items()
            for moment, variable in slot.moments.items()
        }
        return cls(optimizer._mapped(), {name: x.steps for name, x in slots.items()}, moments)

    def restored(self, model: Model) -> Optimizer:
        """A new optimizer that goes on with `model`'s variables."""
        optimizer = self.settings._mapped()
        for name, steps in self.steps.items():
            optimizer._slot(name, model.variables[name]).steps = steps
        for key, array in self.moments.items():
            moment, name = key.split(":", 1)
            optimizer._slots[model.variables[name]].moments[moment] = Variable(np.array(array))
        return optimizer
