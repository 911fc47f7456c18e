"""Takes learning steps in a backend, and keeps the model and the optimizer in step with it."""

from __future__ import annotations

from graphc.ir.node import Array
from graphc.learning import claims
from graphc.learning.learner import Learner
from graphc.learning.schedule import Steps
from graphc.learning.updates import LAST_STEP
from graphc.model import Variable


class Stepper:
    """One session of a learner. `close` must follow `open`, however learning ends."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.compiled = learner, learner.compiled
        self._variables, self._team = learner.variables, learner.options.team
        self._earlier: list[int] = []
        self._runner = self.compiled.acquire()
        self._counted, self._is_counting = 0, False
        self._published = 0
        self._is_released = False

    @property
    def taken(self) -> int:
        """How many steps have been applied, wherever an interrupt has struck."""
        return self._counted + (self._runner.session.completed if self._is_counting else 0)

    def open(self) -> None:
        claims.claim(self, self.learner.updated)
        self._earlier = self.learner.counts()
        arrays = (self._variables[name].array for name in self.compiled.variables)
        self._team.require_same_start(self.compiled, arrays)

    def close(self) -> None:
        """It may be called again, to finish what an interrupt has cut short."""
        try:
            self._settle()
            self.publish()
            if not self._is_released:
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
        scalars = self.learner.scalars(self._earlier, self.taken, steps.stop - steps.start)
        if LAST_STEP in self.compiled.scalars:
            scalars[LAST_STEP] = steps.ends_minibatch
        block = self._team.block(self.compiled, steps, scalars)
        outputs = self.compiled.allocate(block, {})
        self._runner.load(self._variables)
        self._runner.session.rewind()
        self._is_counting = True
        self._runner.run(block, outputs)
        self._settle()
        return self._team.gathered(self.compiled, steps, outputs)

    def publish(self) -> None:
        """Copy the backend's weights, states and moments to the model and the optimizer."""
        if self._published != (taken := self.taken):
            self._runner.store(self._variables)
            self.learner.set_counts(self._earlier, taken)
            self._published = taken

    def snapshot(self, names: list[str]) -> dict[str, Variable]:
        """These variables as the next step would find them, without publishing them."""
        self._runner.load(self._variables)
        arrays = self._runner.session.read(set(names).intersection(self.compiled.updated))
        return self._variables | {name: Variable(array) for name, array in arrays.items()}
