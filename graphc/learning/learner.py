"""A compiled learning step, with the weights and the optimizer's memory that it changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.learning.cache import Cache
from graphc.learning.compiled import Compiled
from graphc.learning.optimizers import Coefficients, Optimizer, Slot
from graphc.learning.options import LearnOptions
from graphc.learning.programs import MAX_GRAD_NORM, Forward, coefficient_name
from graphc.learning.query import Query
from graphc.model import Model, Variable


class Group(NamedTuple):
    """Parameters with the same key in `rates`, which have taken the same number of steps."""

    rate_key: str | None
    slots: list[Slot]


def group_parameters(
    optimizer: Optimizer, model: Model, parameters: dict[str, Variable]
) -> tuple[dict[str, int], list[Group]]:
    """The number of each parameter's group, and the groups."""
    optimizer._check(model)
    numbers: dict[tuple[str | None, int], int] = {}
    members: dict[str, int] = {}
    groups: list[Group] = []
    names = model.variable_names()
    for name, parameter in parameters.items():
        key, slot = optimizer._rate_key(names[parameter]), optimizer._slot(name, parameter)
        members[name] = number = numbers.setdefault((key, slot.steps), len(numbers))
        if number == len(groups):
            groups.append(Group(key, []))
        groups[number].slots.append(slot)
    return members, groups


class Learner:
    def __init__(
        self, cache: Cache, query: Query, optimizer: Optimizer, options: LearnOptions, size: int
    ) -> None:
        model = cache.model
        shape = query, size, options.team
        forward = cache.get(shape, lambda: Forward(*shape, differentiable=True))
        self.parameters = {name: model.variables[name] for name in forward.parameters}
        members, self._groups = group_parameters(optimizer, model, self.parameters)
        self.query, self.options, self.optimizer = query, options, optimizer
        self.can_learn = forward.can_learn
        self._structure = self._optimizer_structure()
        flags = {
            "clipped": options.max_grad_norm is not None,
            "trial_losses": options.needs_trial_losses,
        }
        key = options.reduction, self._structure[0], *members.values(), *flags.values()
        self.compiled = cache.get(
            (forward, options.backend, key),
            lambda: Compiled(
                forward.learning(options.reduction, optimizer, members, **flags), options.backend
            ),
        )
        self.variables = dict(model.variables)
        for name, (parameter, kind) in self.compiled.plan.moments.items():
            variable = model.variables[parameter]
            self.variables[name] = optimizer._slot(parameter, variable).moment(kind, variable)
        self.updated = {name: self.variables[name] for name in self.compiled.updated}
        self.watched = [name for name, x in self.updated.items() if x.initial is None]
        """What must stay finite: weights, moments and statistics. A state may hold anything."""

    @property
    def is_current(self) -> bool:
        """False once someone has changed the optimizer in a way that needs another program."""
        for _, slots in self._groups:
            for slot in slots:
                if slot.steps != slots[0].steps:
                    return False
        return self._structure == self._optimizer_structure()

    def _optimizer_structure(self) -> tuple[object, ...]:
        return self.optimizer._formula(), *self.optimizer.rates

    def rates(self) -> list[float]:
        return [self.optimizer._rate(key) for key, _ in self._groups]

    def counts(self) -> list[int]:
        """How many steps each group has taken."""
        return [slots[0].steps for _, slots in self._groups]

    def set_counts(self, earlier: Sequence[int], taken: int) -> None:
        for group, (_, slots) in enumerate(self._groups):
            for slot in slots:
                slot.steps = earlier[group] + taken

    def scalars(self, earlier: Sequence[int], taken: int, steps: int) -> Coefficients:
        """For `steps` steps, when each group has taken its `earlier` ones and `taken` more."""
        optimizer = self.optimizer
        scalars: Coefficients = {MAX_GRAD_NORM: self.options.max_grad_norm or 0.0}
        for group, (key, _) in enumerate(self._groups):
            found = optimizer._coefficients(optimizer._rate(key), earlier[group] + taken, steps)
            for kind, value in found.items():
                scalars[coefficient_name(group, kind)] = value
        return scalars
