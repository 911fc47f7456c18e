"""The bound call of a brief `learn`, of which online learning makes thousands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphc.data.dataset import Dataset
from graphc.data.reading import read_pair
from graphc.data.sampler import Steps
from graphc.driver import claims
from graphc.driver.batched import LOSS
from graphc.driver.bound import ROOM_BYTES, BoundBlock
from graphc.driver.cache import ModelCache
from graphc.driver.pace import BLOCK_BYTES, Pace
from graphc.driver.runner import Runner
from graphc.errors import InputError
from graphc.interrupts import ensuring, finishing
from graphc.ir.graph import walk
from graphc.ir.leaves import EXAMPLES
from graphc.ir.loops import Iterate
from graphc.ir.node import Array
from graphc.learning.history import History
from graphc.learning.journal import are_finite
from graphc.learning.learner import Learner
from graphc.learning.optimizers import Coefficients
from graphc.learning.recording import SpanMeans
from graphc.model import Variable
from graphc.tables import Columns

_MOST_VARIABLE_BYTES = 1 << 20
"""Every call reads them all back. Above this, that outweighs what binding saves."""


def count_of(data: Any) -> int | None:
    """The number of examples, as far as it can be told without reading them."""
    try:
        return len(next(iter(data.values())) if type(data) is dict else data)
    except (StopIteration, TypeError):
        return None


def bind_learn(
    cache: ModelCache, learner: Learner, outputs: Sequence[str], steps: Steps | None
) -> BoundLearn | None:
    """For calls like the one whose only block was `steps`. Bare targets are for `outputs`."""
    compiled = learner.compiled
    weights = sum(x.array.nbytes for x in learner.variables.values())
    if steps is None or weights > _MOST_VARIABLE_BYTES:
        return None
    room = {EXAMPLES: steps.bounds.item(-1)}
    growth = Pace(compiled, steps.sampler).fitting_steps() / steps.stop
    for axis in compiled.ragged_axes:
        each = sum(x.bytes_each for x in compiled.columns.values() if x.axis == axis)
        rows, most = steps.rows_along(axis)[0].item(-1), ROOM_BYTES // max(1, each)
        # Rows may grow until the block is too long for Ctrl-C, but one step is never cut.
        room[axis] = max(rows, most if steps.stop == 1 else min(most, int(growth * rows)))
    if sum(room[x.axis] * x.bytes_each for x in compiled.columns.values()) > BLOCK_BYTES:
        return None
    if any(isinstance(node.op, Iterate) for node in walk(compiled.program.roots)):
        return None  # a loop that the data ends may run long, and Ctrl-C would lose its steps
    return BoundLearn(learner, outputs, Runner.acquire(cache, compiled), steps, room)


class BoundLearn:
    """Takes all of a call's steps in one block, or none. It keeps none of the caller's arrays."""

    form: Hashable

    def __init__(
        self,
        learner: Learner,
        outputs: Sequence[str],
        runner: Runner,
        steps: Steps,
        room: Mapping[str, int],
    ) -> None:
        self._learner, self._outputs, self._runner, self._room = learner, outputs, runner, room
        self._count, self._layout = steps.sampler.data.count, steps[1:]
        self._block = BoundBlock(runner, steps.stop, room)
        self._block.bounds[EXAMPLES][:] = steps.bounds
        self._scalars: Coefficients = {}
        """What the block's scalars were last set to."""
        self._epoch_means = SpanMeans(steps.sampler.epoch_steps, learner.options.reduction)

    def take(self, pair: tuple[Any, Any]) -> History | None:
        learner = self._learner
        if not learner.is_current or (data := self._checked(*pair)) is None:
            return None
        give_up = partial(claims.give_up, self, learner.updated.values())
        if not ensuring(partial(self._learn, data), give_up):
            return None
        history, losses = History(), self._block.outputs[LOSS].copy()
        history._losses.extend(losses)
        means = self._epoch_means.add(losses, self._block.bounds[EXAMPLES])
        history._epoch_losses.extend(means.astype(np.float64))
        return history

    def _checked(self, inputs: Any, targets: Any) -> Dataset | None:
        learner = self._learner
        new_columns: dict[str, Columns] = {}
        try:
            pair = read_pair(learner.model, inputs, targets, self._outputs, new_columns)
            data = learner.query.schema.check(*pair)
            learner.query.check_statistics(learner.model, data, learner.options.minibatch_size)
        except InputError:  # the general path may yet take it, as with labels for probabilities
            return None
        return data if data.count == self._count and not new_columns else None

    def _learn(self, data: Dataset) -> bool:
        learner, runner, options = self._learner, self._runner, self._learner.options
        claims.claim(self, learner.updated)
        sampler = options.sampler(data, learner.model.seed, learner.model.epochs)
        count, earlier = sampler.length, learner.counts()
        steps = sampler.steps(0, count) if options.shuffle else Steps(sampler, *self._layout)
        if not self._copy_in(steps, learner.scalars(earlier, 0, count)):
            return False
        runner.load(learner.variables)
        runner.session.rewind()
        try:
            self._block.take()
            learned = runner.session.read(learner.updated)
            if runner.session.completed == count and are_finite(learned, learner.watched):
                epochs = sampler.epochs_begun(count)
                with Variable.lock:
                    finishing(partial(self._publish, learned, earlier, count, epochs))
                return True
        except MemoryError:
            pass
        runner.forget()
        return False

    def _copy_in(self, steps: Steps, scalars: Coefficients) -> bool:
        block, compiled, rows = self._block, self._runner.compiled, {EXAMPLES: steps.examples}
        for axis in compiled.ragged_axes:
            bounds, rows[axis] = steps.rows_along(axis)
            if bounds.item(-1) > self._room[axis]:
                return False
            block.bounds[axis][:] = bounds
        for name, array in block.columns.items():
            source, chosen = steps.column(name, rows[compiled.columns[name].axis])
            part = source[chosen]
            array[: len(part)] = part
        for name, array in block.scalars.items():
            if scalars[name] is not self._scalars.get(name):
                array[:] = self._scalars[name] = scalars[name]
        return True

    def _publish(
        self, learned: Mapping[str, Array], earlier: Sequence[int], taken: int, epochs: int
    ) -> None:
        self._runner.assign(self._learner.variables, learned)
        self._learner.set_counts(earlier, taken, epochs)
