"""Takes learning steps in a backend, and keeps the model and the optimizer in step with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from graphc.ir.node import Array
from graphc.learning import claims
from graphc.learning.journal import Failure, Journal, Snapshot
from graphc.learning.learner import Learner
from graphc.learning.schedule import Steps
from graphc.learning.team import ALONE
from graphc.learning.updates import LAST_STEP
from graphc.model import Variable

T = TypeVar("T")


class Stepper:
    """One session of a learner. `close` must follow `open`, however learning ends.

    The model is only ever given the variables of a step that has been checked.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner, self.compiled = learner, learner.compiled
        self._variables, self._team = learner.variables, learner.options.team
        self._model = learner.query.model
        self._earlier: list[int] = []
        self._runner = self.compiled.acquire()
        self._counted, self._is_counting = 0, False
        self._published = 0
        self._is_paused = self._is_released = False
        self.journal = self._new_journal()

    def _new_journal(self) -> Journal:
        arrays = {name: self._variables[name].array for name in self.compiled.variables}
        start = Snapshot(0, arrays, self._model.epochs)
        return Journal(self.compiled, self._runner.session, self.learner.watched, start)

    @property
    def taken(self) -> int:
        """How many steps have been applied, wherever an interrupt has struck."""
        return self._counted + (self._runner.session.completed if self._is_counting else 0)

    @property
    def failure(self) -> Failure | None:
        return self.journal.failure

    def open(self) -> None:
        claims.claim(self, self.learner.updated)
        self._earlier = self.learner.counts()
        self.journal = self._new_journal()  # another call may have ended meanwhile
        self._team.require_same_start(self.compiled, self.journal.snapshot.arrays.values())

    def close(self) -> None:
        """It may be called again, to finish what an interrupt has cut short."""
        try:
            self._pause(False)
            self._settle()
            self.publish()
            if not (self._is_released or self.failure):
                self._is_released = True
                self.compiled.release(self._runner)
        finally:
            claims.give_up(self, self.learner.updated.values())

    def _settle(self) -> None:
        self._counted, self._is_counting = self.taken, False

    def agreed(self, steps: Steps) -> Steps:
        """As many of these steps as all processes will take."""
        return self._team.agreed(steps, self.learner.rates())

    def take(self, steps: Steps) -> dict[str, Array]:
        """The block's outputs. `taken` says how far it got, even if this raises."""
        before, count = self.taken, steps.stop - steps.start
        scalars = self.learner.scalars(self._earlier, before, count)
        if LAST_STEP in self.compiled.scalars:
            scalars[LAST_STEP] = steps.ends_minibatch
        block = self._team.block(self.compiled, steps, scalars)
        outputs = self.compiled.allocate(block, {})
        self.journal.record(before, self._runner.load(self._variables), steps, block)
        self._runner.session.rewind()
        self._is_counting = True
        self._runner.run(block, outputs)
        self._settle()
        halted = self.taken < before + count
        # A replay needs all processes, so none may leave the check to its own clock.
        if halted or self.journal.is_due or self._team != ALONE:
            self.journal.check(self.taken, halted=halted)
        return self._team.gathered(self.compiled, steps, outputs)

    def call_out(self, user_code: Callable[[], T]) -> T:
        """Run code that may change the data, and that may read the weights unless `sync` rules."""
        self.journal.detach(self.taken)
        try:
            self._pause(True)
            return user_code()
        finally:
            self._pause(False)

    def _pause(self, is_paused: bool) -> None:
        with Variable.lock:
            self._is_paused = is_paused and "parameters" not in self.learner.options.sync
            if self._is_paused and self._published != self.taken:
                self._runner.defer(self._variables, self._fetch)

    def _fetch(self) -> None:
        with Variable.lock:  # so that the steps cannot go on while another thread is in here
            if self._is_paused:
                self.publish()

    def publish(self) -> None:
        """Give the model and the optimizer the variables of the last good step."""
        if self._published == self.taken:
            return
        snapshot = self._checked()
        with Variable.lock:
            if self.failure:  # whatever callbacks have assigned since is undone with the steps
                for name, variable in self.learner.updated.items():
                    variable.assign(snapshot.arrays[name])
            else:
                self._runner.assign(self._variables, snapshot.arrays)
            self.learner.set_counts(self._earlier, snapshot.taken)
            self._model.epochs = snapshot.epochs
            self._published = self.taken

    def variables(self) -> dict[str, Variable]:
        """The variables as the next step would find them, without publishing them."""
        arrays = self._checked().arrays
        held = self._runner.held(self._variables)
        return self._variables | {name: Variable(arrays[name]) for name in held}

    def _checked(self) -> Snapshot:
        self.journal.check(self.taken)
        return self.journal.snapshot
