"""A compiled learning step, with the weights and the optimizer's memory that it changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from graphc.driver.batched import batched
from graphc.driver.compiled import Compiled
from graphc.driver.objective import Objective
from graphc.ir.node import Array
from graphc.learning.optimizers import Coefficients, Optimizer
from graphc.learning.optimizers.descent import descent_of
from graphc.learning.step import MAX_GRAD_NORM, compiled_step
from graphc.learning.task import Task
from graphc.model import Model, Variable


class Slots:
    """What an optimizer remembers of some of a model's weights."""

    def __init__(self, optimizer: Optimizer, model: Model, weights: Iterable[str]) -> None:
        optimizer._check(model)
        self.by_name = {name: optimizer._slot(name, model.variables[name]) for name in weights}

    def steps(self, parameter: str) -> int:
        return self.by_name[parameter].steps

    def moment(self, parameter: str, kind: str) -> Array | None:
        variable = self.by_name[parameter].moments.get(kind)
        return None if variable is None else variable.array

    def variable(self, parameter: str, kind: str, ready: Array) -> Variable:
        """That of a moment, which is made to hold `ready`."""
        known, moments = self.moment(parameter, kind), self.by_name[parameter].moments
        if known is None:
            moments[kind] = Variable(np.array(ready, order="C"))
        elif ready is not known:
            moments[kind].assign(np.array(ready, order="C"))
        return moments[kind]


def _is_watched(variable: Variable) -> bool:
    return variable.initial is None and variable.array.dtype.kind == "f"


class Learner:
    """A task's compiled step under one optimizer, and all of the `variables` that it reads."""

    def __init__(self, task: Task, optimizer: Optimizer) -> None:
        model, query, options = task.cache.model, task.query, task.options
        self.model, self.query, self.options, self.optimizer = model, query, options, optimizer
        self.batched = step = batched(query, task.size, options.team, differentiable=True)
        slots = Slots(optimizer, model, step.parameters)
        self.descent = descent = descent_of(optimizer, model, step.parameters, slots)
        self._groups = [[slots.by_name[name] for name in x.parameters] for x in descent.groups]
        self.compiled = compiled_step(Compiled, step, descent, options)
        self.objective = task.objective
        self.variables = {**model.variables, **task.objective.variables}
        self.moments = descent.moments(set(self.compiled.updated))
        """The parameter and the kind of each variable that belongs to the optimizer."""
        for name, (parameter, kind) in self.moments.items():
            ready = descent.ready(parameter, kind, model.variables[parameter].array)
            self.variables[name] = slots.variable(parameter, kind, ready)
        self.updated = {name: self.variables[name] for name in self.compiled.updated}
        self.watched = [name for name, x in self.updated.items() if _is_watched(x)]
        """What must stay finite: weights, moments and statistics. A state may hold anything."""

    def follow(self, objective: Objective) -> None:
        """Take the numbers of an objective that equals the one which was compiled."""
        self.objective = objective
        self.variables.update(objective.variables)

    @property
    def is_current(self) -> bool:
        """False once someone has changed the optimizer in a way that needs another program."""
        for slots in self._groups:
            for slot in slots:
                if slot.steps != slots[0].steps:
                    return False
        return self.descent.is_current

    def rates(self) -> list[float]:
        """Each group's, at the step where the model stands."""
        counts = np.array([max(self.counts(), default=0)])
        return [np.ravel(self.descent.rate(x, counts)).item() for x in self.descent.groups]

    def counts(self) -> list[int]:
        """How many steps each group has taken."""
        return [slots[0].steps for slots in self._groups]

    def set_counts(self, earlier: Sequence[int], taken: int, epochs: int) -> None:
        """Set each group's count of steps to `earlier` plus `taken`, and the model's epochs."""
        self.model.epochs = epochs
        for group, slots in enumerate(self._groups):
            for slot in slots:
                slot.steps = earlier[group] + taken

    def scalars(self, earlier: Sequence[int], taken: int, steps: int) -> Coefficients:
        """The coefficients of the `steps` steps that follow `earlier` plus `taken` others."""
        counts = [count + taken for count in earlier] if taken else earlier
        most = max(counts) if counts else taken
        scalars = self.descent.scalars(counts, most, steps)
        scalars[MAX_GRAD_NORM] = self.options.max_grad_norm or 0.0
        if self.objective.weights:
            scalars |= self.objective.scalars(most, steps)
        return scalars
