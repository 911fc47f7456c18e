"""The loop of a population's `learn`. Members begin each epoch together."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from graphc.data.dataset import Results
from graphc.data.sampler import Sampler
from graphc.driver.compiled import FAULT
from graphc.driver.progress import Progress
from graphc.errors import InputError
from graphc.interrupts import ensuring
from graphc.ir.node import Array
from graphc.learning.optimizers import Optimizer
from graphc.learning.options import BEFORE_MINIBATCH
from graphc.learning.options import LearningScale as Scale
from graphc.learning.streams import Stream
from graphc.learning.validation import EarlyStopping
from graphc.marks import map_each
from graphc.model import Variable
from graphc.populations import divergence
from graphc.populations.best import BestEpochs
from graphc.populations.data import MemberData
from graphc.populations.histories import Histories, MemberEvent
from graphc.populations.learner import MemberLearner, Taken
from graphc.populations.members import Members, Memory
from graphc.populations.recording import MemberRecorder
from graphc.populations.sampler import MemberSampler, Part, even_cuts
from graphc.populations.task import MemberTask, MemberValidation

_SYNCED_WITH: dict[str, Scale] = {Scale.TRIAL: Scale.MINIBATCH, Scale.EPOCH: Scale.RUN}
"""A scale whose ends are not all announced, and one that ends with it."""


class Owner(Protocol):
    """The population that learns. A callback may replace its optimizer."""

    optimizer: Optimizer
    _optimizers: list[Optimizer]
    _values: Results

    def _memory_of(self, optimizer: Optimizer) -> Memory: ...


def _beginning(task: MemberTask, optimizer: Optimizer, validates: bool) -> Iterator[object]:
    """What all processes must agree on. The first and the last rows stand for the data."""
    options, data, members = task.options, task.data, task.members
    yield options.epochs, options.minibatch_size, options.repeats, options.shuffle, validates
    yield options.patience, options.min_delta, options.reduction, options.max_grad_norm
    yield options.restore_best, bool(options.metrics)
    yield options.needs_trial_losses, [field.name for field in task.query.results]
    settings = map_each(optimizer._arguments(), lambda x: x.values.tolist())
    yield re.sub(r" at 0x\w+", "", repr(settings))  # a function's address is a process's own
    yield from (*members.variables.values(), *members.position.values(), data.counts)
    for column in (data.columns | data.shared.columns).values():
        yield from (column[:1], column[-1:])


class MemberTraining:
    """One call of `learn`. Making it checks; only `run` changes anything."""

    def __init__(
        self,
        owner: Owner,
        task: MemberTask,
        optimizer: Optimizer,
        validation: MemberValidation | None,
    ) -> None:
        self._owner, self._task, self._validation = owner, task, validation
        self._team = team = task.options.team
        self._options, self._members, size = task.options, task.members, len(task.members)
        beginning = _beginning(task, optimizer, validation is not None)
        team.require_same("population, optimizer, options and data", beginning)
        self._learner = MemberLearner(task, optimizer, owner._memory_of(optimizer))
        self._recorder = MemberRecorder(task)
        self._diverged = self._recorder.histories._diverged
        self._running, self._stopping = np.ones(size, bool), np.zeros(size, bool)
        """Who still learns, and who is to stop when the current minibatch ends."""
        self._patience = EarlyStopping(task.options)
        self._best_epochs = BestEpochs(task.members)
        self._epoch = self._minibatch = self._steps = 0
        """Where the next callback is told that learning stands, and all members' steps so far."""
        self._cause = ""
        """Why the first member diverged."""
        self._start: Members | None = None
        """Through the first epoch, what to go back to if a step finds an example at fault."""
        self._earlier = owner._optimizers, task.members.memory

    def run(self) -> Histories:
        ensuring(self._learn, lambda: self._members.end_call(self._task.cache.model))
        divergence.report(self._diverged, self._cause)
        self._recorder.close(Scale.EPOCH, ~self._diverged)
        self._arrive(Scale.RUN, ~self._diverged)
        return self._recorder.histories

    def _learn(self) -> None:
        task, options, members = self._task, self._options, self._members
        self._owner.optimizer = self._learner.optimizer
        self._within_epochs, self._by_step, self._by_epoch = self._team.any(self._pauses())
        self._counters = members.position["epochs"].copy()
        if task.stream:
            with Progress(options.progress) as self._bar:
                self._follow_stream(task.stream)
        else:
            if FAULT in self._learner.runner.program.outputs:
                self._start = members.snapshot()
            sampler = self._sampler(task.data, options.minibatch_size)
            steps = options.epochs * round(sampler.epoch_steps.mean())
            with Progress(options.progress, steps) as self._bar:
                self._follow_epochs(sampler)
        self._best_epochs.restore(~self._diverged)

    def _pauses(self) -> Array:
        """Whether something needs Python after each minibatch, each step, and each epoch."""
        options = self._options
        by_epoch = options.callbacks.keys() - {Scale.RUN} or options.patience is not None
        by_step = Scale.OPTIMIZATION_STEP in options.callbacks
        return np.array([options.calls_within_epochs, by_step, by_epoch or self._validation], bool)

    def _sampler(self, data: MemberData, size: int, seen: Array | None = None) -> MemberSampler:
        """For all the epochs, or with the examples `seen` so far, for one minibatch of a stream."""
        options, seeds = self._options, self._members.position["seed"]
        counters = self._counters + (0 if seen is None else self._epoch)
        seen = np.zeros(len(seeds), np.int64) if seen is None else seen
        number, is_stream = self._minibatch, self._task.stream is not None

        @functools.cache
        def alone(member: int) -> Sampler:
            own, seed, counter = sampler.data.member(member), int(seeds[member]), counters[member]
            if is_stream:
                return options.minibatch_sampler(own, seed, int(counter), seen[member], number)
            return options.sampler(own, seed, int(counter))

        self._alone, cuts = alone, even_cuts(data.counts, size)
        repeats, shuffle = options.repeats, options.shuffle
        sampler = MemberSampler(
            data, cuts, seeds, counters, repeats=repeats, shuffle=shuffle, seen=seen
        )
        return sampler

    def _follow_epochs(self, sampler: MemberSampler) -> None:
        epoch, last = 0, self._options.epochs
        while epoch < last and len(members := np.flatnonzero(self._running)):
            count, self._epoch, self._minibatch = 1, epoch, 0
            if not self._by_epoch:
                fitting = self._learner.runner.fitting_steps(sampler, len(members))
                count = min(max(1, fitting // sampler.longest(members)), last - epoch)
            has_finished = self._follow(sampler, range(epoch, epoch + count))
            epoch, self._epoch, self._start = epoch + count, epoch + count - 1, None
            self._end_epoch(has_finished)

    def _follow_stream(self, stream: Stream) -> None:
        for epoch in range(self._options.epochs):
            self._epoch, seen = epoch, np.zeros(len(self._members), np.int64)
            has_finished = self._running.copy()
            for number, data in enumerate(stream.epoch(self._task.minibatch)):
                assert isinstance(data, MemberData)
                self._minibatch = number
                is_in = self._follow(self._sampler(data, data.count, seen), range(1))
                has_finished, seen = has_finished & is_in, seen + data.counts
                if not self._running.any():
                    has_finished &= stream.is_last(number)
                    break
            self._end_epoch(has_finished)
            if not self._running.any():
                return

    def _follow(self, sampler: MemberSampler, epochs: range) -> Array:
        """Take some epochs, in parts that end wherever Python is needed. Who took all of them?"""
        repeats, first, done = sampler.repeats, self._minibatch, 0
        last = sampler.longest(np.flatnonzero(self._running))
        pause = 1 if self._by_step else repeats if self._within_epochs else last
        has_finished: Array = self._running & (sampler.epoch_steps == 0)
        while done < last and self._running.any():
            self._minibatch = first + done // repeats
            if done % repeats == 0 and BEFORE_MINIBATCH in self._options.callbacks:
                self._call(BEFORE_MINIBATCH, self._recorder.spans[Scale.MINIBATCH].latest)
            self._catch_up(sampler, begins_epoch=not done)
            self._take(sampler, epochs, range(done, done := done + pause))
            self._minibatch = first + (done - 1) // repeats
            has_finished |= self._running & (sampler.epoch_steps <= done)
            self._arrive(Scale.OPTIMIZATION_STEP, self._running)
            if done % repeats == 0:
                self._arrive(Scale.MINIBATCH, self._running)
                self._stop()
        return has_finished

    def _catch_up(self, sampler: MemberSampler, *, begins_epoch: bool) -> None:
        """Follow what callbacks have changed: the loss, the data and the optimizer."""
        task, callbacks = self._task, self._options.callbacks
        was_called = bool(callbacks) if self._steps else BEFORE_MINIBATCH in callbacks
        if task.catch_up(rereads=begins_epoch and was_called and not task.stream):
            if not np.array_equal(task.data.counts, sampler.data.counts):
                raise InputError("the members' numbers of examples changed during `learn`.")
            sampler.data = task.data
            self._alone.cache_clear()
        optimizer = self._owner.optimizer
        if task.may_change and not (
            self._learner.optimizer is optimizer and self._learner.is_current
        ):
            self._learner = MemberLearner(task, optimizer, self._members.memory)
            self._start = None

    def _take(self, sampler: MemberSampler, epochs: range, steps: range) -> None:
        """All who are running take these steps of these epochs, cohort by cohort."""
        runner = self._learner.runner
        for cohort in runner.cohorts(np.flatnonzero(self._running)):
            done = steps.start
            while len(members := cohort[(self._running & (sampler.epoch_steps > done))[cohort]]):
                stop = min(steps.stop, sampler.longest(members))
                if len(epochs) == 1 and stop > done + 1:
                    stop = min(stop, done + runner.fitting_steps(sampler, len(members)))
                self._take_part(sampler, Part(members, epochs, range(done, done := stop)))
                if done == steps.stop:
                    break
            if not self._within_epochs:
                sampler.forget_orders()

    def _take_part(self, sampler: MemberSampler, part: Part) -> None:
        try:
            taken = self._learner.take(sampler, part)
        except InputError:
            if self._start is not None:
                with Variable.lock:
                    self._members.restore(self._start)
                    self._owner._optimizers, self._members.memory = self._earlier
            raise
        if self._task.new_columns and taken.done.any():
            self._task.cache.model.name_columns(self._task.new_columns)
        self._recorder.add(taken, self._alone)
        if self._options.restore_best and len(part.epochs) > 1:
            self._seek_best(taken, self._recorder.epochs_in_block)
        failed = np.flatnonzero((taken.done < taken.blocks.steps).any(axis=1))
        if len(failed):
            self._diverge(
                part.members[failed], self._cause or self._explain(sampler, taken, failed[0])
            )
        self._steps += int(taken.outcome.completed.sum())
        if self._bar.visible:
            self._bar.show(self._steps // len(self._members), self._recorder.note(self._running))

    def _seek_best(self, taken: Taken, losses: Array) -> None:
        """Among the epochs of one block, which have these `losses` by member."""
        members, least = taken.part.members, losses.min(axis=1)
        if len(places := np.flatnonzero(least < self._best_epochs.losses[members])):
            steps = taken.blocks.steps[places, 0] * (losses[places].argmin(axis=1) + 1)
            arrays = self._learner.rewound(taken, places, steps)
            self._best_epochs.keep(members[places], least[places], arrays)

    def _explain(self, sampler: MemberSampler, taken: Taken, place: int) -> str:
        (members, epochs, steps), blocks, outcome, _ = taken
        member = int(members[place])
        number, step = divmod(int(outcome.completed[place]), int(blocks.steps[place, 0]))
        examples = sampler.examples(member, epochs[number], steps[step])
        epoch, minibatch = epochs[number], steps[step] // sampler.repeats
        if self._task.stream:
            epoch, minibatch = self._epoch, self._minibatch
        seen = int(sampler.seen[member % len(sampler.seen)])
        data, when = sampler.data.member(member), f"in epoch {epoch}, minibatch {minibatch}"
        return divergence.of_step(self._task.query, member, data, examples, seen, when)

    def _diverge(self, members: Array, cause: str) -> None:
        self._diverged[members], self._running[members] = True, False
        self._cause = self._cause or cause

    def _end_epoch(self, has_finished: Array) -> None:
        options, recorder = self._options, self._recorder
        members = recorder.close(Scale.EPOCH, has_finished & ~self._diverged)
        if not len(members):
            return
        watched = recorder.spans[Scale.EPOCH].latest[members]
        if self._validation:
            members, watched = self._validate(self._validation, members)
        if options.restore_best:
            is_best, stacks = watched < self._best_epochs.losses[members], self._members.variables
            updated = stacks.keys() & self._learner.runner.program.updated
            arrays = {name: stacks[name][members[is_best]] for name in updated}
            self._best_epochs.keep(members[is_best], watched[is_best], arrays)
        self._announce(Scale.EPOCH)
        losses = np.full(len(self._members), np.inf)  # for those who have stopped already
        losses[members] = watched
        self._stopping |= self._patience.stops_after(losses)
        self._stop()

    def _validate(self, validation: MemberValidation, members: Array) -> tuple[Array, Array]:
        """Those of the members whose validation loss is finite, and that loss."""
        found = validation.by_member(members, self._learner.counts)
        is_finite = np.isfinite(found.losses)
        for member in members[~is_finite][:1].tolist():
            data = validation.data.member(member)
            cause = divergence.of_validation(self._task.query, member, data, self._epoch)
            self._diverge(members[~is_finite], cause)
        self._recorder.add_validation(members, found, is_finite)
        return members[is_finite], found.losses[is_finite]

    def _arrive(self, scale: Scale, is_ending: Array) -> None:
        """A span of this scale has ended for some members."""
        if scale not in self._recorder.spans:
            return self._announce(scale)
        members = self._recorder.close(scale, is_ending)
        if scale is Scale.MINIBATCH and Scale.TRIAL in self._options.callbacks:
            self._announce(Scale.TRIAL)
            for losses in self._recorder.trial_losses(members):
                self._call(Scale.TRIAL, losses)
        if len(members):
            self._announce(scale)

    def _announce(self, scale: Scale) -> None:
        """Sync the values if that is due, then call back. The weights are always in step."""
        options, recorder = self._options, self._recorder
        if (due := options.sync.get("values")) and scale in (due, _SYNCED_WITH.get(due)):
            self._owner._values = recorder.values()
        if scale in options.callbacks and scale in recorder.spans:
            self._call(scale, recorder.spans[scale].latest)

    def _call(self, moment: str, losses: Array) -> None:
        histories, place = self._recorder.histories, (self._epoch, self._minibatch)
        self._options.callbacks[moment](
            MemberEvent(*place, losses.copy(), histories, self._stopping)
        )

    def _stop(self) -> None:
        if self._by_epoch:
            self._running &= ~self._team.any(self._stopping)
