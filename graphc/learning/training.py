"""The loop of `learn`. Python sees only the ends of blocks, never a single step of its own."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from graphc.errors import DivergenceError
from graphc.ir.node import Array
from graphc.learning.cache import Cache
from graphc.learning.compiled import Pace
from graphc.learning.data import Dataset
from graphc.learning.divergence import bad_data, diagnosis, spoiled_variable
from graphc.learning.evaluation import compile_run, example_losses, run_size
from graphc.learning.futility import nothing_to_learn
from graphc.learning.history import Event, History, Results
from graphc.learning.learner import Learner
from graphc.learning.lessons import Lesson
from graphc.learning.optimizers import Optimizer
from graphc.learning.options import BEFORE_MINIBATCH, LearnOptions
from graphc.learning.options import LearningScale as Scale
from graphc.learning.programs import LOSS, TRIAL_LOSSES
from graphc.learning.progress import Progress
from graphc.learning.recording import Recorder, block_examples, example_totals
from graphc.learning.schedule import Schedule, Steps
from graphc.learning.stepper import Stepper

T = TypeVar("T")
_WITHIN_EPOCHS = frozenset(
    {BEFORE_MINIBATCH, Scale.OPTIMIZATION_STEP, Scale.TRIAL, Scale.MINIBATCH}
)


class Owner(Protocol):
    """The composition that learns, whose optimizer a callback may replace."""

    optimizer: Optimizer


class Training:
    """One call of `learn`. Making it checks and compiles; only `run` changes anything."""

    def __init__(
        self,
        cache: Cache,
        lesson: Lesson,
        optimizer: Optimizer,
        options: LearnOptions,
        values: Results,
    ) -> None:
        self._values = values
        self._cache, self._lesson = cache, lesson
        self._options = options
        self._stepper = self._new_stepper(optimizer)
        if not self.learner.can_learn:
            raise nothing_to_learn(lesson.query)
        self._schedule = None
        if lesson.data is not None:
            self._schedule = self._scheduled(lesson.data, options.epochs, cache.model.epochs)
        epoch_steps = self._schedule.epoch_steps if self._schedule else None
        self._recorder = Recorder(options, epoch_steps, lesson.query.targets)
        self._bar = Progress(options.progress, self._schedule.length if self._schedule else None)
        self.whole: Steps | None = None
        """All the steps, if one block took them."""
        self._steps = 0
        self._first_epoch = self._epoch = self._minibatch = 0
        self._latest: tuple[Steps, Mapping[str, Array]] | None = None
        self._stopped = False
        self._best, self._stale_epochs = math.inf, 0

    @property
    def learner(self) -> Learner:
        return self._stepper.learner

    def _new_stepper(self, optimizer: Optimizer) -> Stepper:
        query, size = self._lesson.query, self._lesson.size
        learner = Learner(self._cache, query, optimizer, self._options, size)
        learner.variables.update(self._lesson.objective.variables)
        return Stepper(learner)

    def _scheduled(
        self, data: Dataset, epochs: int, counter: int, first: int = 0, number: int = 0
    ) -> Schedule:
        return Schedule(
            data,
            data.count if self._lesson.data is None else self._options.minibatch_size,
            self._cache.model.seed,
            counter,
            epochs=epochs,
            repeats=self._options.repeats,
            shuffle=self._options.shuffle,
            first_example=first,
            first_minibatch=number,
            volatile=self._options.backend.mode._uses_torch
            and not _WITHIN_EPOCHS.isdisjoint(self._options.callbacks),
        )

    def run(self, owner: Owner) -> History:
        """`owner` gets the optimizer once it is certain that no other call is learning."""
        self._owner = owner
        try:
            self._stepper.open()
            owner.optimizer = self.learner.optimizer
            self._first_epoch = self._cache.model.epochs  # another call may have ended meanwhile
            with self._bar:
                if self._schedule is None:
                    self._follow_minibatches()
                else:
                    self._schedule.counter = self._first_epoch
                    self._follow(self._schedule)
        finally:
            try:
                self._stepper.close()
            except KeyboardInterrupt:  # half of the weights must not be left behind
                self._stepper.close()
                raise
        self._raise_failure()
        self._recorder.close(Scale.EPOCH)
        self._recorder.close(Scale.RUN)
        if self._steps:
            self._arrive(Scale.RUN)
        return self._recorder.history

    def _follow_minibatches(self) -> None:
        for epoch in range(self._first_epoch, self._first_epoch + self._options.epochs):
            stream = enumerate(self._lesson.minibatches())
            while minibatch := self._call_out(partial(next, stream, None)):
                number, (first, data) = minibatch
                self._follow(self._scheduled(data, 1, epoch, first, number))
                if self._stopped:
                    if not self._lesson.is_last(number):
                        return
                    break
            self._recorder.close(Scale.EPOCH)
            self._end_epoch()
            if self._options.team.any(self._stopped):
                return

    def _follow(self, schedule: Schedule) -> None:
        pace, pause = Pace(self._stepper.compiled, schedule), self._pause(schedule)
        done, repeats = 0, schedule.repeats
        while done < schedule.length and not (self._stopped and done % repeats == 0):
            if done % repeats == 0 and BEFORE_MINIBATCH in self._options.callbacks:
                self._locate(schedule, done)
                self._call(BEFORE_MINIBATCH, self._recorder.spans[Scale.MINIBATCH].latest)
            if self._catch_up(schedule, done):
                pace = Pace(self._stepper.compiled, schedule)
            steps = self._stepper.agreed(pace.begin(done, pause))
            self._take(steps)
            pace.end(steps)
            if schedule is self._schedule and steps.stop - steps.start == schedule.length:
                self.whole = steps
            done = steps.stop
            self._locate(schedule, done - 1)
            self._arrive(Scale.OPTIMIZATION_STEP)
            if done % repeats == 0:
                self._arrive(Scale.TRIAL)
                self._arrive(Scale.MINIBATCH)
            if done % schedule.epoch_steps == 0 and schedule is self._schedule:
                self._end_epoch()
            self._stopped = self._options.team.any(self._stopped)

    def _catch_up(self, schedule: Schedule, step: int) -> bool:
        """Follow what callbacks have changed before this step. True if it takes a new program."""
        lesson, learner, callbacks = self._lesson, self.learner, self._options.callbacks
        # Lists are joined and labels are checked, which takes too long to do for every step.
        begins_epoch = schedule is self._schedule and step % schedule.epoch_steps == 0
        was_called = callbacks if step else BEFORE_MINIBATCH in callbacks
        if (begins_epoch and was_called and not lesson.is_read_in_place) or not lesson.catch_up():
            schedule.data = lesson.refresh()
        optimizer = self._owner.optimizer
        if learner.query is lesson.query and learner.optimizer is optimizer and learner.is_current:
            learner.variables.update(lesson.objective.variables)
            return False
        self._publish()
        successor = self._new_stepper(optimizer)
        self._stepper.close()
        self._stepper = successor
        self._stepper.open()
        return True

    def _pause(self, schedule: Schedule) -> int:
        """The number of steps after which something always needs Python."""
        options, callbacks = self._options, self._options.callbacks
        if Scale.OPTIMIZATION_STEP in callbacks:
            return 1
        if not _WITHIN_EPOCHS.isdisjoint(callbacks):
            return schedule.repeats
        if Scale.EPOCH in callbacks or self._lesson.validates or options.patience is not None:
            return schedule.epoch_steps
        return schedule.length

    def _locate(self, schedule: Schedule, step: int) -> None:
        epoch, minibatch = divmod(step // schedule.repeats, schedule.minibatches)
        self._epoch = schedule.counter + epoch - self._first_epoch
        self._minibatch = schedule.first_minibatch + minibatch

    def _take(self, steps: Steps) -> None:
        stepper, before = self._stepper, self._stepper.taken
        try:
            outputs = stepper.take(steps)
        finally:
            if completed := stepper.taken - before:
                self._cache.model.name_columns(self._lesson.new_columns)
        self._steps += completed
        if stepper.failure and not stepper.failure.spoiled:
            stepper.compiled.raise_fault(steps, completed, outputs)
            self._raise_failure(outputs[LOSS][completed])
        self._raise_failure()
        self._recorder.add(steps, outputs, self._lesson.outputs)
        self._latest = steps, outputs
        if self._bar.visible:
            totals = example_totals(outputs[LOSS], steps.bounds, self._options.reduction)
            self._bar.show(self._steps, f"loss={totals.sum() / steps.bounds[-1]:.4g}")

    def _raise_failure(self, loss: float | None = None) -> None:
        """Raise if a step has spoiled a variable, or has halted on this `loss`."""
        stepper = self._stepper
        if (failure := stepper.failure) is None:
            return
        before = stepper.journal.snapshot
        self._locate(failure.step.schedule, failure.step.start)
        number = self._steps - (stepper.taken - before.taken)
        step = f"step {number} (epoch {self._epoch}, minibatch {self._minibatch})"
        problem = f"the loss is {loss} at {step}, which was not applied."
        if failure.spoiled:
            spoiled = spoiled_variable(self.learner, failure)
            problem = f"{spoiled} is not finite after {step}, which was undone."
        raise DivergenceError(f"{problem} {diagnosis(self.learner, failure, before)}")

    def _end_epoch(self) -> None:
        options, watched = self._options, self._recorder.spans[Scale.EPOCH].latest
        if self._lesson.validates:
            watched = self._validate()
            self._recorder.history._validation_losses.extend(np.array([watched]))
        self._arrive(Scale.EPOCH)
        if options.patience is not None and watched is not None:
            if watched < self._best - options.min_delta:
                self._best, self._stale_epochs = watched, 0
            else:
                self._stale_epochs += 1
                self._stopped |= self._stale_epochs >= options.patience

    def _validate(self) -> float:
        query, data, objective = self._lesson.validation()
        compiled = compile_run(self._cache, query, run_size(query, None), self._options.backend)
        variables = {**self._stepper.variables(), **objective.variables}
        self._raise_failure()
        losses = example_losses(compiled, query, data, variables)
        bad = np.flatnonzero(~np.isfinite(losses))
        if len(bad):
            raise DivergenceError(
                f"the validation loss of example {bad[0]} is {losses[bad[0]]} after step "
                f"{self._steps - 1} (epoch {self._epoch}). {bad_data(data, bad[:1], 0)}".strip()
            )
        return float(losses.mean(dtype=np.float64))

    def _arrive(self, scale: Scale) -> None:
        """A span of this scale has ended: sync what is due, then call back."""
        assert self._latest is not None
        steps, outputs = self._latest
        sync = self._options.sync
        if sync.get("parameters") == scale:
            self._publish()
        if sync.get("values") == scale:
            self._sync_values(steps, outputs)
        if scale not in self._options.callbacks:
            return
        if scale is Scale.TRIAL:
            for loss in outputs[TRIAL_LOSSES][steps.bounds[-2] :].tolist():
                self._call(scale, loss)
        else:
            self._call(scale, self._recorder.spans[scale].latest)

    def _sync_values(self, steps: Steps, outputs: Mapping[str, Array]) -> None:
        data, last = steps.schedule.data, slice(int(steps.bounds[-2]), None)
        self._values.clear()
        for field in data.fields:
            if field.kind == "input":
                self._values[field.name] = data.pick(field, steps.indices[last])
        for field in self._lesson.values:
            self._values[field.name] = copy.deepcopy(block_examples(field, steps, outputs)[last])

    def _call(self, moment: str, loss: float | None) -> None:
        if self._stepper.journal.is_small:  # then no callback need hear of a step that is undone
            self._stepper.journal.check(self._stepper.taken)
            self._raise_failure()
        event = Event(self._epoch, self._minibatch, loss, self._recorder.history, self._stop)
        self._call_out(partial(self._options.callbacks[moment], event))

    def _call_out(self, user_code: Callable[[], T]) -> T:
        result = self._stepper.call_out(user_code)
        self._raise_failure()
        return result

    def _publish(self) -> None:
        self._stepper.publish()
        self._raise_failure()

    def _stop(self) -> None:
        self._stopped = True
