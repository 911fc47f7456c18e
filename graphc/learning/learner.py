"""A compiled learning step, with the weights and the optimizer's memory that it changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphc.driver.batched import batched
from graphc.driver.compiled import Compiled
from graphc.driver.objective import Objective
from graphc.learning.optimizers import Coefficients, Optimizer, Slot
from graphc.learning.step import (
    MAX_GRAD_NORM,
    StepOptions,
    coefficient_name,
    learning_program,
    moment_name,
)
from graphc.learning.task import Task
from graphc.model import Model, Variable


class Group(NamedTuple):
    """Parameters with the same key in `rates`, which have taken the same number of steps."""

    rate_key: str | None
    slots: list[Slot]


def group_parameters(
    optimizer: Optimizer, model: Model, parameters: Iterable[str]
) -> tuple[dict[str, int], list[Group]]:
    """The number of each parameter's group, and the groups."""
    optimizer._check(model)
    numbers: dict[tuple[str | None, int], int] = {}
    members: dict[str, int] = {}
    groups: list[Group] = []
    names = model.variable_names()
    for name in parameters:
        parameter = model.variables[name]
        key, slot = optimizer._rate_key(names[parameter]), optimizer._slot(name, parameter)
        members[name] = number = numbers.setdefault((key, slot.steps), len(numbers))
        if number == len(groups):
            groups.append(Group(key, []))
        groups[number].slots.append(slot)
    return members, groups


def _is_watched(variable: Variable) -> bool:
    return variable.initial is None and variable.array.dtype.kind == "f"


class Learner:
    """A task's compiled step under one optimizer, and all of the `variables` that it reads."""

    def __init__(self, task: Task, optimizer: Optimizer) -> None:
        model, query, options = task.cache.model, task.query, task.options
        self.model, self.query, self.options, self.optimizer = model, query, options, optimizer
        self.batched = step = batched(query, task.size, options.team, differentiable=True)
        groups, self._groups = group_parameters(optimizer, model, step.parameters)
        self.structure = self._optimizer_structure()
        is_clipped = options.max_grad_norm is not None
        chosen = StepOptions(options.reduction, is_clipped, options.needs_trial_losses)
        self.compiled = step.compiled(
            Compiled,
            (chosen, optimizer._formula(), *groups.values()),
            lambda: learning_program(step, optimizer, groups, chosen),
            options.backend,
        )
        self.objective = task.objective
        self.variables = {**model.variables, **task.objective.variables}
        self.moments: dict[str, tuple[str, str]] = {}
        """The parameter and the kind of each variable that belongs to the optimizer."""
        updated = set(self.compiled.updated)
        for parameter in step.parameters:
            weight = model.variables[parameter]
            for kind in optimizer._moments:
                if (name := moment_name(parameter, kind)) in updated:
                    self.moments[name] = parameter, kind
                    self.variables[name] = optimizer._slot(parameter, weight).moment(kind, weight)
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
        for _, slots in self._groups:
            for slot in slots:
                if slot.steps != slots[0].steps:
                    return False
        return self.structure == self._optimizer_structure()

    def _optimizer_structure(self) -> tuple[object, ...]:
        return self.optimizer._formula(), *self.optimizer.rates

    def rates(self) -> list[float]:
        return [self.optimizer._rate(key) for key, _ in self._groups]

    def counts(self) -> list[int]:
        """How many steps each group has taken."""
        return [slots[0].steps for _, slots in self._groups]

    def set_counts(self, earlier: Sequence[int], taken: int, epochs: int) -> None:
        """Set each group's count of steps to `earlier` plus `taken`, and the model's epochs."""
        self.model.epochs = epochs
        for group, (_, slots) in enumerate(self._groups):
            for slot in slots:
                slot.steps = earlier[group] + taken

    def scalars(self, earlier: Sequence[int], taken: int, steps: int) -> Coefficients:
        """The coefficients of the `steps` steps that follow `earlier` plus `taken` others."""
        optimizer = self.optimizer
        scalars: Coefficients = {MAX_GRAD_NORM: self.options.max_grad_norm or 0.0}
        if self.objective.weights:
            scalars |= self.objective.scalars(max(earlier, default=0) + taken, steps)
        for group, (key, _) in enumerate(self._groups):
            found = optimizer._coefficients(optimizer._rate(key), earlier[group] + taken, steps)
            for kind, value in found.items():
                scalars[coefficient_name(group, kind)] = value
        return scalars
