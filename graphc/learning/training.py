"""The loop of `learn`. The backend takes steps in blocks, and Python runs between them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Protocol

from graphc.data.dataset import Results
from graphc.data.sampler import Sampler, Steps
from graphc.driver.batched import TRIAL_LOSSES
from graphc.driver.pace import Pace
from graphc.driver.progress import Progress
from graphc.interrupts import ensuring
from graphc.ir.node import Array
from graphc.learning.gradient_flow import require_gradient
from graphc.learning.history import Event, History
from graphc.learning.learner import Learner
from graphc.learning.optimizers import Optimizer
from graphc.learning.options import BEFORE_MINIBATCH
from graphc.learning.options import LearningScale as Scale
from graphc.learning.recording import Recorder, last_values
from graphc.learning.stepper import Stepper
from graphc.learning.streams import Stream
from graphc.learning.task import Task
from graphc.learning.validation import BestEpoch, EarlyStopping, Validation


class Owner(Protocol):
    """The composition that learns. A callback may replace its optimizer."""

    optimizer: Optimizer
    _values: Results


class Training:
    """One call of `learn`. Making it checks and compiles; only `run` changes anything."""

    def __init__(
        self, owner: Owner, task: Task, optimizer: Optimizer, validation: Validation | None
    ) -> None:
        self._owner, self._task, self._validation = owner, task, validation
        self._model, self._options = task.cache.model, task.options
        self.learner = Learner(task, optimizer)
        require_gradient(self._model, task.query, self.learner.batched, task.objective.names)
        self._stepper = Stepper(task.cache, self.learner)
        self._stopping = EarlyStopping(task.options)
        self._stopped, self._best = False, BestEpoch()
        self._epoch = self._minibatch = 0
        """Where the next callback is told that learning stands."""
        self._latest: tuple[Steps, Mapping[str, Array]] | None = None
        """The latest block, and its outputs."""

    @property
    def only_block(self) -> Steps | None:
        """All of the call's steps, if one block took them."""
        if self._latest is None or self._task.stream:
            return None
        steps = self._latest[0]
        return steps if steps.stop - steps.start == steps.sampler.length else None

    def run(self) -> History:
        ensuring(self._learn, self._close)
        self._stepper.raise_failure()
        if self._options.restore_best:
            self._best.restore(self._model)
        self._recorder.close(Scale.EPOCH)
        self._recorder.close(Scale.RUN)
        if self._latest:
            self._arrive(Scale.RUN)
        return self._recorder.history

    def _learn(self) -> None:
        task, options = self._task, self._options
        self._stepper.open()  # only now is it certain that no other call is learning
        self._owner.optimizer = self.learner.optimizer
        if task.stream:
            self._recorder = Recorder(options, None)
            with Progress(options.progress) as self._bar:
                self._follow_stream(task.stream)
        else:
            sampler = options.sampler(task.data, self._model.seed, self._model.epochs)
            self._recorder = Recorder(options, sampler.epoch_steps)
            with Progress(options.progress, sampler.length) as self._bar:
                self._follow(sampler)

    def _close(self) -> None:
        self._stepper.close()
        for variable in self.learner.updated.values() if self._stepper.steps else ():
            variable.end_call()

    def _follow_stream(self, stream: Stream) -> None:
        first_epoch, seed = self._model.epochs, self._model.seed
        for epoch in range(first_epoch, first_epoch + self._options.epochs):
            read_next = partial(next, stream.epoch(self._task.minibatch), None)
            number = seen = 0
            while not self._stopped and (data := self._stepper.call_out(read_next)):
                self._follow(self._options.minibatch_sampler(data, seed, epoch, seen, number))
                if self._stopped and not stream.is_last(number):
                    return
                number, seen = number + 1, seen + data.count
            self._recorder.close(Scale.EPOCH)
            self._end_epoch()
            if self._options.team.any(self._stopped):
                return

    def _follow(self, sampler: Sampler) -> None:
        """Take the sampler's steps, in blocks that end wherever Python is needed."""
        options, has_epochs = self._options, not self._task.stream
        pace, pause = Pace(self.learner.compiled, sampler), self._pause(sampler)
        done, repeats = 0, sampler.repeats
        while done < sampler.length and not (self._stopped and done % repeats == 0):
            if done % repeats == 0 and BEFORE_MINIBATCH in options.callbacks:
                self._epoch, self._minibatch = self._stepper.locate(sampler, done)
                self._call(BEFORE_MINIBATCH, self._recorder.spans[Scale.MINIBATCH].latest)
            if self._catch_up(sampler, done):
                pace = Pace(self.learner.compiled, sampler)
            steps = options.team.agreed(pace.begin(done, pause), self.learner.rates)
            (self._take_seeking_best if options.restore_best else self._take)(steps)
            pace.end(steps)
            done = steps.stop
            self._epoch, self._minibatch = self._stepper.locate(sampler, done - 1)
            self._arrive(Scale.OPTIMIZATION_STEP)
            if done % repeats == 0:
                self._arrive(Scale.TRIAL)
                self._arrive(Scale.MINIBATCH)
            if has_epochs and done % sampler.epoch_steps == 0:
                self._end_epoch()
            self._stopped = options.team.any(self._stopped)

    def _pause(self, sampler: Sampler) -> int:
        """The number of steps after which something always needs Python."""
        options = self._options
        if Scale.OPTIMIZATION_STEP in options.callbacks:
            return 1
        if options.calls_within_epochs:
            return sampler.repeats
        if options.watches_epochs or self._validation:
            return sampler.epoch_steps
        return sampler.length

    def _catch_up(self, sampler: Sampler, step: int) -> bool:
        """Follow what callbacks have changed before this step. True if it takes a new program."""
        task, learner, callbacks = self._task, self.learner, self._options.callbacks
        # Reading the data again is slow, so it is done only as an epoch begins.
        begins_epoch = not task.stream and step % sampler.epoch_steps == 0
        was_called = bool(callbacks) if step else BEFORE_MINIBATCH in callbacks
        if task.catch_up(rereads=begins_epoch and was_called):
            sampler.data = task.data
        optimizer = self._owner.optimizer
        if learner.query is task.query and learner.optimizer is optimizer and learner.is_current:
            learner.follow(task.objective)
            return False
        self._stepper.publish()  # the new learner reads the optimizer's counts
        self.learner = Learner(task, optimizer)
        self._stepper.switch_to(self.learner)
        return True

    def _take(self, steps: Steps) -> None:
        stepper, before = self._stepper, self._stepper.steps
        try:
            outputs = stepper.take(steps)
        finally:
            if self._task.new_columns and stepper.steps > before:
                self._model.name_columns(self._task.new_columns)
        self._recorder.add(steps, outputs, self._task.retained, self.learner.query.ratios)
        self._latest = steps, outputs
        if self._bar.visible:
            self._bar.show(stepper.steps, self._recorder.note(steps, outputs))

    def _take_seeking_best(self, steps: Steps) -> None:
        """An epoch may end inside a block. If it stays the best, its steps are taken again."""
        size, history = steps.sampler.epoch_steps, self._recorder.history
        ends = range(size - steps.start % size, steps.stop - steps.start, size)
        if not ends:
            return self._take(steps)
        start, earlier = self._stepper.arrays(), len(history.epoch_losses)
        self._take(steps)
        losses = history.epoch_losses[earlier:][: len(ends)]
        if losses[best := losses.argmin()] < self._best.loss:
            self._best.loss, self._best.arrays = (
                losses[best],
                self._stepper.replay(start, ends[best]),
            )

    def _end_epoch(self) -> None:
        watched = self._recorder.spans[Scale.EPOCH].latest
        if self._validation:
            when = f"after step {self._stepper.steps - 1} (epoch {self._epoch})"
            found = self._validation.figures(self._stepper.variables(), self._stepper.count, when)
            self._recorder.add_validation(found)
            watched = found.losses.item()
        if self._options.restore_best and watched is not None and watched < self._best.loss:
            now = self._stepper.arrays()
            self._best.loss, self._best.arrays = (
                watched,
                {x: now[x] for x in self.learner.updated}.copy,
            )
        self._arrive(Scale.EPOCH)
        if watched is not None and self._stopping.stops_after(watched):
            self._stop()

    def _arrive(self, scale: Scale) -> None:
        """A span of this scale has ended: sync what is due, then call back."""
        assert self._latest is not None
        steps, outputs = self._latest
        if sync := self._options.sync:
            if sync.get("parameters") == scale:
                self._stepper.publish()
            if sync.get("values") == scale:
                self._owner._values = last_values(steps, outputs, self._task.synced)
        if scale not in self._options.callbacks:
            return
        if scale is Scale.TRIAL:
            for loss in outputs[TRIAL_LOSSES][steps.bounds[-2] :].tolist():
                self._call(scale, loss)
        else:
            self._call(scale, self._recorder.spans[scale].latest)

    def _call(self, moment: str, loss: float | None) -> None:
        event = Event(self._epoch, self._minibatch, loss, self._recorder.history, self._stop)
        self._stepper.check_if_cheap()  # so that no callback need hear of a step that is undone
        self._stepper.call_out(partial(self._options.callbacks[moment], event))

    def _stop(self) -> None:
        self._stopped = True
