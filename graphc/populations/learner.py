"""The members' learning step under one optimizer, and what a block of such steps changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphc.driver.batched import batched
from graphc.driver.updates import LAST_STEP
from graphc.interrupts import finishing
from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.node import Array
from graphc.learning.gradient_flow import require_gradient
from graphc.learning.optimizers import Coefficients, Optimizer
from graphc.learning.step import (
    MAX_GRAD_NORM,
    StepOptions,
    coefficient_name,
    learning_program,
    moment_name,
)
from graphc.marks import map_each
from graphc.model import Variable
from graphc.populations.members import Memory, collapsed, repeated, rows
from graphc.populations.runner import MemberProgram, MemberRunner
from graphc.populations.sampler import MemberSampler, Part
from graphc.populations.task import MemberTask
from graphc.populations.team import Team


class Taken(NamedTuple):
    """A part whose steps have been taken."""

    part: Part
    blocks: Blocks
    outcome: Outcome
    done: Array
    """`(members, epochs)`: the steps that count. Fewer than were asked for mean divergence."""


class MemberLearner:
    """Making it checks the optimizer, and changes only its `memory`, by adding zeros."""

    def __init__(self, task: MemberTask, optimizer: Optimizer, memory: Memory, team: Team) -> None:
        model, options, size = task.cache.model, task.options, len(task.members)
        self._task, self.optimizer, self._memory, self.query = task, optimizer, memory, task.query
        optimizer._check(model, size)
        step = batched(task.query, task.size, differentiable=True)
        require_gradient(model, task.query, step, task.objective.names)
        self._structure, groups = self._optimizer_structure(), self._group(list(step.parameters))
        is_clipped = options.max_grad_norm is not None
        chosen = StepOptions(options.reduction, is_clipped, options.needs_trial_losses)
        program = step.compiled(
            MemberProgram,
            (chosen, optimizer._formula(), *groups.values()),
            lambda: learning_program(step, self._numbers(np.arange(size)), groups, chosen),
            options.backend,
        )
        self._moments = {
            name: (parameter, kind)
            for parameter in groups
            for kind in optimizer._moments
            if (name := moment_name(parameter, kind)) in program.updated
        }
        for key in self._moments.values():
            zeros = np.zeros_like(model.variables[key[0]].array)
            memory.moments.setdefault(key, repeated(zeros, size))
        stacks = self._stacks()
        self._watched = [
            name
            for name in program.updated
            if name not in task.members.initial and stacks[name].dtype.kind == "f"
        ]
        """What must stay finite: weights, moments and statistics. A state may hold anything."""
        most = min(options.minibatch_size, int(task.data.counts.max()))
        step_bytes = task.query.working_set.step_bytes(task.data, max(most, task.size))
        self.runner = MemberRunner(program, stacks, size, step_bytes, team)

    def _group(self, parameters: Sequence[str]) -> dict[str, int]:
        """Number the parameters, alike where they share a key in `rates` and counts of steps."""
        model, optimizer, memory = self._task.cache.model, self.optimizer, self._memory
        names, numbers = model.variable_names(), dict[tuple[str | None, bytes], int]()
        self._groups: dict[int, tuple[str | None, str]] = {}
        """Each group's key in `rates`, and one of its parameters."""
        self._parameters, groups = parameters, {}
        for name in parameters:
            has_moments = any((name, kind) in memory.moments for kind in optimizer._moments)
            if name not in memory.counts or (
                optimizer._counts_from_its_moments and not has_moments
            ):
                memory.counts[name] = np.zeros(len(self._task.members), np.int64)
            key = optimizer._rate_key(names[model.variables[name]])
            groups[name] = numbers.setdefault((key, memory.counts[name].tobytes()), len(numbers))
            self._groups[groups[name]] = key, name
        return groups

    def _optimizer_structure(self) -> tuple[object, ...]:
        return self.optimizer._formula(), *self.optimizer.rates

    @property
    def is_current(self) -> bool:
        """False once a change to the optimizer or to the loss needs another program."""
        self.optimizer._check_size(len(self._task.members))
        return self.query is self._task.query and self._structure == self._optimizer_structure()

    @property
    def counts(self) -> Array:
        """What a schedule is given: for each member, the most steps that a parameter has taken."""
        return self._memory.most_steps([name for _, name in self._groups.values()])

    def _numbers(self, members: Array) -> Optimizer:
        """The optimizer, with an array of shape `(members, 1, 1)` for each `gx.each`."""
        arguments = self.optimizer._arguments()
        return self.optimizer._with(map_each(arguments, lambda x: x.values[members, None, None]))

    def _stacks(self) -> dict[str, Array]:
        moments = {name: self._memory.moments[key] for name, key in self._moments.items()}
        numbers = {name: x.array[np.newaxis] for name, x in self._task.objective.variables.items()}
        return {**self._task.members.variables, **moments, **numbers}

    def _scalars(self, sampler: MemberSampler, part: Part) -> Coefficients:
        members, steps, optimizer = part.members, len(part.steps), self._numbers(part.members)
        passes = np.arange(len(part.epochs))[:, None]
        earlier = rows(sampler.epoch_steps, members)[:, None, None] * passes

        def taken(counts: Array) -> Array:
            found: Array = collapsed(rows(counts, members))[:, None, None] + earlier
            return found

        numbers = np.arange(part.steps.start, part.steps.stop)
        scalars: Coefficients = {
            MAX_GRAD_NORM: self._task.options.max_grad_norm or 0.0,
            LAST_STEP: numbers % sampler.repeats == sampler.repeats - 1,
        }
        for group, (key, name) in self._groups.items():
            rate = optimizer.lr if key is None else optimizer.rates[key]
            found = optimizer._coefficients(rate, taken(self._memory.counts[name]), steps)
            for kind, value in (optimizer._constants() | found).items():
                scalars[coefficient_name(group, kind)] = value
        if self._task.objective.weights:
            scalars |= self._task.objective.scalars(taken(self.counts), steps)
        return scalars

    def take(self, sampler: MemberSampler, part: Part) -> Taken:
        """Take a part's steps, or for a member who diverges, those up to its last good one."""
        runner = self.runner
        given = runner.variables(self._stacks(), part.members)
        if self._task.options.restore_best and len(part.epochs) > 1:  # `given` may be overwritten
            self._start = given | {name: np.array(given[name]) for name in runner.program.updated}
        blocks, outcome = runner.take(given, sampler, part, self._scalars(sampler, part))
        is_halted = outcome.completed < blocks.steps.sum(axis=1)
        if len(spoiled := np.flatnonzero(self._are_spoiled(given, outcome.variables))):
            self._roll_back(given, blocks, outcome, spoiled)
            is_halted[spoiled] = False
        runner.raise_fault(sampler, part, blocks, outcome, np.flatnonzero(is_halted))
        done = blocks.up_to(outcome.completed).steps
        self._commit(sampler, part, outcome, done)
        return Taken(part, blocks, outcome, done)

    def rewound(self, taken: Taken, places: Array, steps: Array) -> dict[str, Array]:
        """The variables of some members of the latest part after the first `steps` of each."""
        arrays = {name: x[places] for name, x in taken.outcome.variables.items()}
        if len(early := np.flatnonzero(steps < taken.outcome.completed[places])):
            chosen = places[early]
            start = {name: x[chosen] if len(x) > 1 else x for name, x in self._start.items()}
            outcome = self.runner.run(start, taken.blocks.of(chosen).up_to(steps[early]))
            for name, array in outcome.variables.items():
                arrays[name][early] = array
        return arrays

    def _are_spoiled(self, old: Mapping[str, Array], new: Mapping[str, Array]) -> Array:
        """By member. An infinity that was there before is meant, as the log of 0 is."""
        spoiled = np.zeros(1, bool)
        for name in self._watched:
            if not (finite := np.isfinite(new[name])).all():
                is_good = finite | (new[name] == old[name])
                spoiled = spoiled | ~is_good.reshape(len(is_good), -1).all(axis=1)
        return spoiled

    def _roll_back(
        self, given: Mapping[str, Array], blocks: Blocks, outcome: Outcome, spoiled: Array
    ) -> None:
        """Put some members of an outcome at their last good steps, which bisection finds.

        The first guess is the last step but one, as a spoiled weight mostly halts the next.
        """
        good, bad = np.zeros(len(spoiled), np.int64), outcome.completed[spoiled]
        for name, array in outcome.variables.items():
            array[spoiled] = given[name][spoiled]
        guesses = bad - 1
        while len(open_ := np.flatnonzero(bad - good > 1)):
            places, steps = spoiled[open_], guesses[open_]
            start = {name: x[places] if len(x) > 1 else x for name, x in given.items()}
            found = self.runner.run(start, blocks.of(places).up_to(steps)).variables
            is_bad = np.broadcast_to(self._are_spoiled(start, found), len(places))
            for name, array in outcome.variables.items():
                array[places[~is_bad]] = found[name][~is_bad]
            good[open_[~is_bad]], bad[open_[is_bad]] = steps[~is_bad], steps[is_bad]
            guesses = (good + bad) // 2
        outcome.completed[spoiled] = good

    def _commit(self, sampler: MemberSampler, part: Part, outcome: Outcome, done: Array) -> None:
        members, memory, chosen = self._task.members, self._memory, part.members
        counts = {x: memory.counts[x][chosen] + outcome.completed for x in self._parameters}
        begun = np.count_nonzero(done, axis=1)  # an epoch that has begun has used its order
        epochs = rows(sampler.counters, chosen) + part.epochs.start + begun
        epochs = np.where(begun, epochs, members.position["epochs"][chosen])

        def assign() -> None:
            with Variable.lock:
                for name, array in outcome.variables.items():
                    if name in self._moments:
                        memory.moments.put(self._moments[name], chosen, array)
                    else:
                        members.variables.put(name, chosen, array)
                for name, array in counts.items():
                    memory.counts.put(name, chosen, array)
                members.position.put("epochs", chosen, epochs)

        finishing(assign)
