"""Takes learning steps in a backend, and keeps the model and the optimizer in step with it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphc.ir.node import Array
from graphc.learning import claims
from graphc.learning.cache import Cache
from graphc.learning.compiled import Compiled
from graphc.learning.optimizers import Optimizer, Slot
from graphc.learning.options import LearnOptions
from graphc.learning.programs import MAX_GRAD_NORM, Forward, coefficient_name
from graphc.learning.query import Query
from graphc.learning.schedule import Steps
from graphc.learning.updates import LAST_STEP
from graphc.model import Variable


class Group(NamedTuple):
    """Parameters with the same key in `rates`, which have taken the same number of steps."""

    rate_key: str | None
    slots: list[Slot]


def group_parameters(
    optimizer: Optimizer, parameters: dict[str, Variable]
) -> tuple[dict[str, int], list[Group]]:
    """The number of each parameter's group, and the groups."""
    numbers: dict[tuple[str | None, int], int] = {}
    members: dict[str, int] = {}
    groups: list[Group] = []
    for name, parameter in parameters.items():
        key, slot = optimizer._rate_key(name), optimizer._slot(name, parameter)
        members[name] = number = numbers.setdefault((key, slot.steps), len(numbers))
        if number == len(groups):
            groups.append(Group(key, []))
        groups[number].slots.append(slot)
    return members, groups


class Stepper:
    """One session of one learning program. `close` must follow `open`, however learning ends."""

    def __init__(
        self, cache: Cache, query: Query, optimizer: Optimizer, options: LearnOptions, size: int
    ) -> None:
        model = cache.model
        optimizer._check_rates(model)
        shape = query, size, options.team
        forward = cache.get(shape, lambda: Forward(*shape, differentiable=True))
        self._parameters = {name: model.variables[name] for name in forward.parameters}
        members, self._groups = group_parameters(optimizer, self._parameters)
        self._optimizer, self._options = optimizer, options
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
        self._variables = dict(model.variables)
        for name, (parameter, kind) in self.compiled.plan.moments.items():
            variable = model.variables[parameter]
            self._variables[name] = optimizer._slot(parameter, variable).moment(kind, variable)
        self._updated = {name: self._variables[name] for name in self.compiled.updated}
        self._runner = self.compiled.acquire()
        self._counted, self._is_counting = 0, False
        self._published = 0
        self._is_released = False
        self._earlier: list[int] = []
        """Each group's number of steps at `open`."""

    @property
    def taken(self) -> int:
        """How many steps have been applied, wherever an interrupt has struck."""
        return self._counted + (self._runner.session.completed if self._is_counting else 0)

    @property
    def is_current(self) -> bool:
        """False once someone has changed the optimizer in a way that needs another program."""
        for _, slots in self._groups:
            for slot in slots:
                if slot.steps != slots[0].steps:
                    return False
        return self._structure == self._optimizer_structure()

    def _optimizer_structure(self) -> tuple[object, ...]:
        return self._optimizer._formula(), *self._optimizer.rates

    def open(self) -> None:
        """It may be opened again after `close`, if it is current."""
        if self._is_released:
            self._runner, self._is_released = self.compiled.acquire(), False
            self._counted = self._published = 0
        claims.claim(self, self._updated)
        self._earlier = [slots[0].steps for _, slots in self._groups]
        arrays = (self._variables[name].array for name in self.compiled.variables)
        self._options.team.require_same_start(self.compiled, arrays)

    def close(self) -> None:
        """It may be called again, to finish what an interrupt has cut short."""
        try:
            self._settle()
            self.publish()
            if not self._is_released:
                self._is_released = True
                self.compiled.release(self._runner)
        finally:
            claims.give_up(self, self._updated.values())

    def _settle(self) -> None:
        self._counted, self._is_counting = self.taken, False

    def agreed(self, steps: Steps) -> Steps:
        """As many of these steps as all processes will take."""
        rates = [self._optimizer._rate(key) for key, _ in self._groups]
        return self._options.team.agreed(steps, rates)

    def take(self, steps: Steps) -> dict[str, Array]:
        """The block's outputs. `taken` says how far it got, even if this raises."""
        team = self._options.team
        block = team.block(self.compiled, steps, self._scalars(steps))
        outputs = self.compiled.allocate(block, {})
        self._runner.load(self._variables)
        self._runner.session.rewind()
        self._is_counting = True
        self._runner.run(block, outputs)
        self._settle()
        return team.gathered(self.compiled, steps, outputs)

    def _scalars(self, steps: Steps) -> dict[str, float | Array]:
        optimizer, count = self._optimizer, steps.stop - steps.start
        scalars: dict[str, float | Array] = {MAX_GRAD_NORM: self._options.max_grad_norm or 0}
        for group, (key, _) in enumerate(self._groups):
            taken = self._earlier[group] + self.taken
            found = optimizer._coefficients(optimizer._rate(key), taken, count)
            scalars.update({coefficient_name(group, kind): x for kind, x in found.items()})
        if LAST_STEP in self.compiled.scalars:
            scalars[LAST_STEP] = steps.ends_minibatch
        return scalars

    def publish(self) -> None:
        """Copy the backend's weights, states and moments to the model and the optimizer."""
        if self._published != (taken := self.taken):
            self._runner.store(self._variables)
            for (_, slots), earlier in zip(self._groups, self._earlier, strict=True):
                for slot in slots:
                    slot.steps = earlier + taken
            self._published = taken

    def snapshot(self, names: list[str]) -> dict[str, Variable]:
        """These variables as the next step would find them, without publishing them."""
        self._runner.load(self._variables)
        arrays = self._runner.session.read(set(names).intersection(self.compiled.updated))
        return self._variables | {name: Variable(array) for name, array in arrays.items()}

    def diverged_weights(self) -> list[str]:
        diverged = []
        for name, parameter in self._parameters.items():
            finite = np.isfinite(parameter.array)
            if np.count_nonzero(finite) < finite.size:  # quicker than `all` on small arrays
                diverged.append(name)
        return diverged
