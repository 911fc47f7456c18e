"""The bound call of a brief `learn`, of which online learning makes thousands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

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


class _Places(NamedTuple):
    """A block's arrays for a call's inputs, or for its targets, by name."""

    arrays: dict[str, Array]
    bare_name: str | None
    """That of data which is given without one."""

    def fill(self, given: Any) -> bool:
        """Copy `given` in, if it is just such arrays, or floats of another precision."""
        arrays, bare_name = self
        named = given if type(given) is dict else {} if given is None else {bare_name: given}
        if named.keys() != arrays.keys():
            return False
        for name, array in arrays.items():
            x = named[name]
            if type(x) is not np.ndarray or x.shape != array.shape:
                return False
            if x.dtype != array.dtype and not x.dtype.kind == array.dtype.kind == "f":
                return False
            array[...] = x
        return True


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
        self._steps = steps.stop
        self._places = self._plain_places(steps)

    def _plain_places(self, steps: Steps) -> list[_Places] | None:
        """For inputs and targets, unless data needs more than a look at its shape and a copy."""
        learner, data, columns = self._learner, steps.sampler.data, self._block.columns
        is_checked = learner.query.schema.screens or learner.query.statistics
        is_in_order = isinstance(steps.examples, slice) and not learner.options.shuffle
        fields = {x.column for x in data.fields}
        if is_checked or not is_in_order or data.offsets or columns.keys() != fields:
            return None
        found = []
        for kind, bare in ("input", learner.model.inputs), ("target", self._outputs):
            arrays = {x.name: columns[x.column] for x in data.fields if x.kind == kind}
            found.append(_Places(arrays, next(iter(bare)) if len(bare) == 1 else None))
        return found

    def take(self, pair: tuple[Any, Any]) -> History | None:
        learner = self._learner
        if not learner.is_current:
            return None
        give_up = partial(claims.give_up, self, learner.updated.values())
        if not ensuring(partial(self._learn, pair), give_up):
            return None
        history, losses = History(), self._block.outputs[LOSS].copy()
        history._losses.extend(losses)
        means = self._epoch_means.add(losses, self._block.bounds[EXAMPLES])
        history._epoch_losses.extend(means.astype(np.float64))
        return history

    def _learn(self, pair: tuple[Any, Any]) -> bool:
        learner, runner, count = self._learner, self._runner, self._steps
        claims.claim(self, learner.updated)
        is_copied = self._places and all(map(_Places.fill, self._places, pair))
        if not (is_copied or self._check_and_copy(*pair)):
            return False
        earlier = learner.counts()
        scalars = learner.scalars(earlier, 0, count)
        for name, array in self._block.scalars.items():
            if scalars[name] is not self._scalars.get(name):
                array[:] = self._scalars[name] = scalars[name]
        runner.load(learner.variables)
        runner.session.rewind()
        try:
            self._block.take()
            learned = runner.session.read(learner.updated)
            if runner.session.completed == count and are_finite(learned, learner.watched):
                epochs = learner.model.epochs + learner.options.epochs
                with Variable.lock:
                    finishing(partial(self._publish, learned, earlier, count, epochs))
                return True
        except MemoryError:
            pass
        runner.forget()
        return False

    def _check_and_copy(self, inputs: Any, targets: Any) -> bool:
        learner, options = self._learner, self._learner.options
        new_columns: dict[str, Columns] = {}
        try:
            pair = read_pair(learner.model, inputs, targets, self._outputs, new_columns)
            data = learner.query.schema.check(*pair)
            learner.query.check_statistics(learner.model, data, options.minibatch_size)
        except InputError:  # the general path may yet take it, as with labels for probabilities
            return False
        if data.count != self._count or new_columns:
            return False
        sampler = options.sampler(data, learner.model.seed, learner.model.epochs)
        steps = sampler.steps(0, self._steps) if options.shuffle else Steps(sampler, *self._layout)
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
        return True

    def _publish(
        self, learned: Mapping[str, Array], earlier: Sequence[int], taken: int, epochs: int
    ) -> None:
        self._runner.assign(self._learner.variables, learned)
        self._learner.set_counts(earlier, taken, epochs)
