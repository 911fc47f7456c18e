"""Takes learning steps in a backend, and keeps the model and the optimizer in step with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from graphc.data.sampler import Sampler, Steps
from graphc.driver import claims
from graphc.driver.batched import LOSS
from graphc.driver.cache import ModelCache
from graphc.driver.runner import Runner
from graphc.driver.team import ALONE
from graphc.driver.updates import LAST_STEP
from graphc.ir.node import Array
from graphc.learning.divergence import divergence_error
from graphc.learning.journal import Journal, Snapshot, part_of
from graphc.learning.learner import Learner
from graphc.model import Variable

T = TypeVar("T")


class Stepper:
    """The session of one call of `learn`. `close` must follow `open`, however learning ends.

    Three copies of the variables may stand at different steps. The session's is the latest. The
    journal's is the latest that was found finite. The model's is one that the journal has passed,
    and is brought up to date by `publish`. Once a check has failed, every method but `close` raises
    `DivergenceError`.
    """

    def __init__(self, cache: ModelCache, learner: Learner) -> None:
        self._cache, self._model, self._learner = cache, cache.model, learner
        self._team = learner.options.team
        self._is_lazy = "parameters" not in learner.options.sync
        self._counted, self._is_in_block = 0, False
        """The steps of the blocks that have ended, and whether the session is in another."""
        self._is_open = False
        self._is_paused = False
        """While user code runs, in which reading a variable publishes them all."""

    @property
    def steps(self) -> int:
        """How many have been applied, wherever an interrupt has struck."""
        return self._counted + (self._runner.session.completed if self._is_in_block else 0)

    @property
    def count(self) -> int:
        """The optimizer's count of steps, across calls."""
        return max(self._base_counts, default=0) + self.steps

    def open(self) -> None:
        claims.claim(self, self._learner.updated)
        self._first_epoch = self._model.epochs
        self._start_session()

    def _start_session(self) -> None:
        learner, compiled = self._learner, self._learner.compiled
        self._runner = Runner.acquire(self._cache, compiled)
        self._published = self.steps
        """The step at which the model stands."""
        self._base_counts = [count - self.steps for count in learner.counts()]
        """Each of the optimizer's groups has taken this many steps plus `steps`."""
        arrays = {name: learner.variables[name].array for name in compiled.variables}
        start = Snapshot(self.steps, arrays, self._model.epochs)
        self._journal = Journal(compiled, self._runner.session, learner.watched, start)
        self._is_open = True
        names = [*compiled.outputs, *compiled.variables, *compiled.scalars]
        same = self._team.require_same
        same("model, optimizer, `retain`, `sync` and callbacks by trial", names)
        same("weights and state, as they do from one seed or one file", arrays.values())

    def switch_to(self, learner: Learner) -> None:
        """Go on with another program."""
        self.close()
        self._learner = learner
        claims.claim(self, learner.updated)
        self._start_session()

    def close(self) -> None:
        """It may be called again, to finish what an interrupt has cut short."""
        try:
            if self._is_open:
                self._resume()
                self._counted, self._is_in_block = self.steps, False
                self._publish()
                self._is_open = False
                if not self._journal.failure:
                    self._runner.release(self._cache)
        finally:
            claims.give_up(self, self._learner.updated.values())

    def locate(self, sampler: Sampler, step: int) -> tuple[int, int]:
        """The epoch of this call, and the minibatch, in which a sampler's step lies."""
        epoch, minibatch = divmod(step // sampler.repeats, sampler.minibatches)
        return sampler.counter + epoch - self._first_epoch, sampler.first_minibatch + minibatch

    def take(self, steps: Steps) -> dict[str, Array]:
        """Take the steps as one block, and return its outputs."""
        learner, runner, journal = self._learner, self._runner, self._journal
        compiled, before, count = learner.compiled, self._counted, steps.stop - steps.start
        scalars = learner.scalars(self._base_counts, before, count)
        if LAST_STEP in compiled.scalars:
            scalars[LAST_STEP] = steps.ends_minibatch
        self._block = block = self._team.block(compiled, steps, scalars)
        outputs = compiled.allocate(block)
        journal.record(before, runner.load(learner.variables), steps, block)
        runner.session.rewind()
        self._is_in_block = True
        runner.run(block, outputs)
        self._counted, self._is_in_block = self.steps, False
        outputs, completed = self._team.gathered(compiled, steps, outputs), self._counted - before
        # Several processes check after every block, since a replay needs all of them at once.
        if completed < count or journal.is_due or self._team is not ALONE:
            journal.check(self._counted, halted=completed < count)
            if journal.failure and not journal.failure.spoiled:
                compiled.raise_fault(steps, completed, outputs)
                self.raise_failure(outputs[LOSS][completed])
            self.raise_failure()
        return outputs

    def raise_failure(self, loss: float | None = None) -> None:
        """Raise if a step has spoiled a variable, or has halted on this `loss`."""
        if failure := self._journal.failure:
            place = self.locate(failure.step.sampler, failure.step.start)
            raise divergence_error(self._learner, failure, self._journal.snapshot, place, loss)

    def check_if_cheap(self) -> None:
        if self._journal.is_small:
            self._journal.check(self._counted)
            self.raise_failure()

    def variables(self) -> dict[str, Variable]:
        """The variables as the next step would find them, without publishing them."""
        self._journal.check(self._counted)
        self.raise_failure()
        arrays, variables = self._journal.snapshot.arrays, self._learner.variables
        return variables | {name: Variable(arrays[name]) for name in self._runner.held(variables)}

    def arrays(self) -> dict[str, Array]:
        """Those of all the program's variables, as the next step would find them."""
        variables = self.variables()
        return {name: variables[name].array for name in self._learner.compiled.variables}

    def replay(self, start: Mapping[str, Array], steps: int) -> Callable[[], dict[str, Array]]:
        """A function for what the first `steps` of the latest block made of the `start` arrays."""
        compiled = self._learner.compiled
        block = part_of(compiled, self._block, 0, steps)

        def take_again() -> dict[str, Array]:
            runner = Runner(compiled)
            runner.session.write(start)
            runner.run(block, compiled.allocate(block))
            return runner.session.read(compiled.updated)

        return take_again

    def call_out(self, user_code: Callable[[], T]) -> T:
        """Run code that may change the data, and that may read the weights unless `sync` rules."""
        self._journal.detach(self._counted)
        try:
            if self._is_lazy and self._published != self._counted:
                with Variable.lock:
                    self._is_paused = True
                    self._runner.defer(self._learner.variables, self._fetch)
            result = user_code()
        finally:
            self._resume()
        self.raise_failure()
        return result

    def _resume(self) -> None:
        with Variable.lock:  # another thread may be in `_fetch`
            self._is_paused = False

    def _fetch(self) -> None:
        with Variable.lock:
            if self._is_paused:
                self._publish()

    def publish(self) -> None:
        """Give the model and the optimizer the variables of the last good step."""
        self._publish()
        self.raise_failure()

    def _publish(self) -> None:
        if self._published == self._counted:
            return
        self._journal.check(self._counted)
        learner, snapshot = self._learner, self._journal.snapshot
        with Variable.lock:
            if self._journal.failure:  # whatever callbacks have assigned since is undone as well
                for name, variable in learner.updated.items():
                    variable.assign(snapshot.arrays[name])
            else:
                self._runner.assign(learner.variables, snapshot.arrays)
            learner.set_counts(self._base_counts, snapshot.taken, snapshot.epochs)
            self._published = self._counted
