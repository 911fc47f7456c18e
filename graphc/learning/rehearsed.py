"""The short way through `learn`: a brief call, made again on other data of the same form.

Online learning makes thousands of them, and to check and plan one takes longer than its steps.
"""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphc.ir.leaves import EXAMPLES, lengths_column
from graphc.ir.node import Array
from graphc.ir.program import Column, Rerunner
from graphc.learning import claims
from graphc.learning.call_forms import Sightings
from graphc.learning.compiled import BLOCK_SECONDS, NOISE, Pace
from graphc.learning.data import Dataset
from graphc.learning.history import History
from graphc.learning.journal import are_finite
from graphc.learning.learner import Learner
from graphc.learning.optimizers import Coefficients
from graphc.learning.options import ExecutionMode, LearningScale
from graphc.learning.programs import LOSS
from graphc.learning.query import read_pair
from graphc.learning.recording import SpanMeans
from graphc.learning.schedule import Schedule, Steps
from graphc.model import Variable
from graphc.ragged import Ragged, rows_of

ByName: TypeAlias = dict[str, Array]
_CAPACITY = 8
_MOST_BYTES = 1 << 20
"""Each has its own copy of the variables. To read back more would outweigh what is saved."""


class Rehearsals:
    """Those for one optimizer, by form. A thread takes one out while it uses it."""

    def __init__(self) -> None:
        self._sightings = Sightings(_CAPACITY)
        self._ready: dict[Hashable, Rehearsal] = {}

    def repeat(self, form: Hashable | None, inputs: Any, targets: Any) -> History | None:
        rehearsal = self._ready.pop(form, None)
        if rehearsal is None:
            return None
        began = time.perf_counter()
        history = rehearsal.repeat(inputs, targets)
        if history is not None and time.perf_counter() - began < 2 * BLOCK_SECONDS:
            self._ready[form] = rehearsal
        return history

    def note(self, form: Hashable | None, learner: Learner, whole: Steps | None) -> None:
        """After a call that went the long way. `whole` has its steps, if one block took them."""
        if form is None or not self._sightings.is_repeat(form):
            return
        if whole is not None and _is_plain(learner):
            is_random = learner.options.shuffle or NOISE in learner.compiled.columns
            self._ready[form] = (Rehearsal if is_random else BoundRehearsal)(learner, whole)
            for least_recent in list(self._ready)[:-_CAPACITY]:
                self._ready.pop(least_recent, None)


def _is_plain(learner: Learner) -> bool:
    """Whether nothing needs Python between the steps, and only their losses are wanted."""
    options = learner.options
    is_watched = options.progress or options.patience is not None or options.sync.get("values")
    retained = [options.retain[key] for key in ("losses", "outputs", "targets")]
    return (
        options.backend.mode is ExecutionMode.LLVM
        and not is_watched
        and (options.repeats, retained) == (1, [LearningScale.MINIBATCH, None, None])
        and sum(x.array.nbytes for x in learner.variables.values()) <= _MOST_BYTES
        # A loop that the data ends might run long, and Ctrl-C would then lose its finished steps.
        and not learner.compiled.iterates
    )


class Rehearsal:
    """The plan and the session of one call. It keeps none of the caller's arrays."""

    def __init__(self, learner: Learner, steps: Steps) -> None:
        self._learner, self._revision = learner, learner.query.model.revision
        self._count = steps.schedule.length
        self._edges = steps.bounds
        self._epoch_means = SpanMeans(steps.schedule.epoch_steps, learner.options.reduction)
        self._runner = learner.compiled.acquire()

    def repeat(self, inputs: Any, targets: Any) -> History | None:
        """None, with nothing changed, if anything is unusual: the long way then explains it."""
        learner = self._learner
        if self._revision != learner.query.model.revision or not learner.is_current:
            return None
        try:
            claims.claim(self, learner.updated)
            losses = self._learn(inputs, targets)
        finally:
            try:
                claims.give_up(self, learner.updated.values())
            except KeyboardInterrupt:
                claims.give_up(self, learner.updated.values())
                raise
        if losses is None:
            return None
        history = History()
        history._losses.extend(losses)
        history._epoch_losses.extend(self._epoch_means.add(losses, self._edges).astype(np.float64))
        return history

    def _learn(self, inputs: Any, targets: Any) -> Array | None:
        """The model takes all of the steps or none."""
        learner, runner = self._learner, self._runner
        earlier = learner.counts()
        runner.load(learner.variables)
        losses = self._take(inputs, targets, learner.scalars(earlier, 0, self._count))
        if losses is None:
            return None
        learned = runner.session.read(learner.updated)
        if not are_finite([learned[name] for name in learner.watched]):
            return None
        epochs = learner.query.model.epochs + learner.options.epochs
        try:
            self._publish(learned, earlier, epochs)
        except KeyboardInterrupt:  # half of the weights must not be left behind
            self._publish(learned, earlier, epochs)
            raise
        return losses

    def _take(self, inputs: Any, targets: Any, scalars: Coefficients) -> Array | None:
        """The losses, if the session took all of the steps in one block."""
        learner, model = self._learner, self._learner.query.model
        compiled, options = learner.compiled, learner.options
        schedule = Schedule(
            self._checked(inputs, targets),
            options.minibatch_size,
            model.seed,
            model.epochs,
            epochs=options.epochs,
            shuffle=options.shuffle,
        )
        pace = Pace(compiled, schedule)
        steps = pace.begin(0, self._count)
        if steps.stop < self._count:
            return None
        block = compiled.block(steps, scalars)
        outputs = compiled.allocate(block, {})
        self._runner.run(block, outputs)
        pace.end(steps)
        return outputs[LOSS] if self._runner.session.completed == self._count else None

    def _checked(self, inputs: Any, targets: Any) -> Dataset:
        query = self._learner.query
        names = [field.name for field in query.targets]
        return query.dataset(*read_pair(query.model, inputs, targets, names))

    def _publish(self, learned: Mapping[str, Array], earlier: list[int], epochs: int) -> None:
        learner = self._learner
        with Variable.lock:
            self._runner.assign(learner.variables, learned)
            learner.set_counts(earlier, self._count)
            learner.query.model.epochs = epochs


class BoundRehearsal(Rehearsal):
    """Where every call visits its examples in one order, the session stays bound to one block."""

    def __init__(self, learner: Learner, steps: Steps) -> None:
        super().__init__(learner, steps)
        compiled, data = learner.compiled, steps.schedule.data
        self._examples = steps.examples
        self._fields = [(field, field.column) for field in data.fields]
        is_float = all(field.dtype.kind == "f" for field in data.fields)
        self._has_few_checks = is_float and not learner.query.derives_axes
        """Whether shapes, offsets and bounds are all that there is to check."""
        self._scalars: Coefficients = {}
        """What the bound block's scalars were last set to."""
        growth = max(Pace(compiled, steps.schedule).fitting_steps() / self._count, 1)
        self._most_rows = {
            axis: math.inf if self._count == 1 else growth * data.rows(axis)
            for axis in compiled.ragged_axes
        }
        """That one block can take. A step is never cut."""

        block = compiled.block(steps, dict.fromkeys(compiled.scalars, 0))
        blanks = {
            name: Column(np.empty((block.bounds[rows.axis][-1], *rows.shape), rows.dtype))
            for name, rows in compiled.columns.items()
        }
        self._block, session = block._replace(data=blanks), self._runner.session
        session.bind(self._block, compiled.allocate(block, {}))
        assert isinstance(session, Rerunner)
        self._rerun = session.rerun

    def _take(self, inputs: Any, targets: Any, scalars: Coefficients) -> Array | None:
        found = self._as_given(inputs, targets) if self._has_few_checks else None
        if found is None:
            data = self._checked(inputs, targets)
            found = data.columns, data.offsets
        (columns, offsets), rows = found, {EXAMPLES: self._examples}
        for axis, most in self._most_rows.items():
            ends, rows[axis] = offsets[axis], slice(None)
            if ends.item(-1) > most:
                return None
            if not isinstance(self._examples, slice):  # several epochs
                ends, rows[axis] = rows_of(ends, self._examples)
            self._block.bounds[axis][:] = ends[self._edges]
        losses = np.empty(self._count, self._learner.query.model.dtype)
        arrays = {LOSS: losses}
        for name, (axis, _, dtype, _) in self._learner.compiled.columns.items():
            arrays[name] = Column(columns[name], rows[axis]).take(dtype)
        for name, column in self._block.scalars.items():
            if scalars[name] is not self._scalars.get(name):
                column[:] = self._scalars[name] = scalars[name]
        return losses if self._rerun(arrays) == self._count else None

    def _as_given(self, inputs: Any, targets: Any) -> tuple[ByName, ByName] | None:
        """The columns and the offsets, unless in doubt. A call of this form has passed."""
        columns: ByName = {}
        offsets: ByName = {}
        for field, name in self._fields:
            given = inputs if field.kind == "input" else targets
            x = given[field.name] if type(given) is dict else given
            if field.axis != EXAMPLES:
                if type(x) is not Ragged:
                    return None
                if field.axis not in offsets:
                    offsets[field.axis], columns[lengths_column(field.axis)] = x.offsets, x.lengths
                elif x.offsets.tobytes() != offsets[field.axis].tobytes():
                    return None
                x = x.values
            if type(x) is not np.ndarray:
                return None
            if x.shape[1:] != field.shape and (x.ndim, field.shape) != (1, (1,)):
                return None
            columns[name] = x
        for screen in self._learner.query.screens:
            if not screen.passes_at_a_glance(columns):
                return None
        return columns, offsets
