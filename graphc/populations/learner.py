"""The members' learning step under one optimizer, and what a block of such steps changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.driver.batched import batched
from graphc.driver.updates import LAST_STEP
from graphc.interrupts import finishing
from graphc.ir.ensemble import Blocks, Outcome, picked
from graphc.ir.node import Array
from graphc.learning.gradient_flow import require_gradient
from graphc.learning.optimizers import Coefficients, Optimizer
from graphc.learning.optimizers.descent import descent_of
from graphc.learning.step import MAX_GRAD_NORM, compiled_step
from graphc.model import Variable
from graphc.populations.members import Memory, collapsed, rows
from graphc.populations.runner import MemberProgram, MemberRunner
from graphc.populations.sampler import MemberSampler, Part
from graphc.populations.task import MemberTask


class Taken(NamedTuple):
    """A part whose steps have been taken."""

    part: Part
    blocks: Blocks
    outcome: Outcome
    done: Array
    """`(members, epochs)`: the steps that count. Fewer than were asked for mean divergence."""


class MemberLearner:
    """Making it checks the optimizer, and changes only its `memory`, by adding moments."""

    def __init__(self, task: MemberTask, optimizer: Optimizer, memory: Memory) -> None:
        model, options, size = task.cache.model, task.options, len(task.members)
        self._task, self.optimizer, self._memory, self.query = task, optimizer, memory, task.query
        optimizer._check(model, size)
        step = batched(task.query, task.size, differentiable=True)
        require_gradient(model, task.query, step, task.objective.names)
        self._parameters = list(step.parameters)
        self._keeps, restarts = self._momentum()
        lacking = {name: self._start_count(name, restarts) for name in self._parameters}
        self._descent = descent = descent_of(optimizer, model, step.parameters, memory, size)
        program = compiled_step(MemberProgram, step, descent, options)
        self._moments = descent.moments(set(program.updated))
        for key in self._moments.values():
            memory.moments[key] = descent.ready(*key, task.members.variables[key[0]])
        for name, _ in self._moments.values():
            memory.lacking.pop(name, None)
            if (still := lacking[name] & ~self._keeps).any():
                memory.lacking[name] = still
        stacks = self._stacks()
        self._watched = [
            name
            for name in program.updated
            if name not in task.members.initial and stacks[name].dtype.kind == "f"
        ]
        """What must stay finite: weights, moments and statistics. A state may hold anything."""
        self._start: dict[str, Array] = {}
        """For `restore_best`, the variables with which the latest part of several epochs began."""
        most = min(options.minibatch_size, int(task.data.counts.max()))
        step_bytes = task.query.working_set.step_bytes(task.data, max(most, task.size))
        self.runner = MemberRunner(program, stacks, size, step_bytes, options.team)

    def _momentum(self) -> tuple[Array, Array]:
        """By member: whether steps make moments, and whether the first of them is counted as 0."""
        own, shape = self.optimizer._marked(lambda x: x.values), len(self._task.members)
        return np.full(shape, own._keeps_moments), np.full(shape, own._counts_from_its_moments)

    def _start_count(self, parameter: str, restarts: Array) -> Array:
        """Set the count of steps from which each member goes on. Returns who has no moments."""
        memory, kinds = self._memory, self.optimizer._moments
        has_any = any((parameter, kind) in memory.moments for kind in kinds)
        lacks = memory.lacking.get(parameter, np.full(len(restarts), not has_any))
        counts = memory.counts.setdefault(parameter, np.zeros(len(restarts), np.int64))
        if counts[restarts := restarts & lacks].any():
            self.optimizer._check_restart()
            memory.counts[parameter] = np.where(restarts, 0, counts)
        return lacks

    @property
    def is_current(self) -> bool:
        """False once a change to the optimizer or to the loss needs another program."""
        self.optimizer._check_size(len(self._task.members))
        is_same = self.query is self._task.query and self._descent.is_current
        if is_same and self._memory.lacking:  # a member may have been given a momentum
            return np.array_equal(self._keeps, self._momentum()[0])
        return is_same

    @property
    def counts(self) -> Array:
        """What a schedule is given: for each member, the most steps that a parameter has taken."""
        return self._memory.most_steps(self._parameters)

    def _stacks(self) -> dict[str, Array]:
        moments = {name: self._memory.moments[key] for name, key in self._moments.items()}
        numbers = {name: x.array[np.newaxis] for name, x in self._task.objective.variables.items()}
        return {**self._task.members.variables, **moments, **numbers}

    def _scalars(self, sampler: MemberSampler, part: Part) -> Coefficients:
        members, steps = part.members, len(part.steps)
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
        counts = [taken(self._memory.counts[x.parameters[0]]) for x in self._descent.groups]
        most = taken(self.counts)
        scalars |= self._descent.scalars(counts, most, steps, members)
        if self._task.objective.weights:
            scalars |= self._task.objective.scalars(most, steps)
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
            start = picked(self._start, chosen)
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
            start = picked(given, places)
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
