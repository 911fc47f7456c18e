"""The short way through `learn`: a brief call, made again on other arrays of the same form.

Online learning makes thousands of them, and to check and plan one takes longer than its steps.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Column, Rerunner
from graphc.learning import claims
from graphc.learning.compiled import BLOCK_SECONDS, NOISE
from graphc.learning.divergence import is_finite
from graphc.learning.history import History
from graphc.learning.learner import Learner
from graphc.learning.optimizers import Coefficients
from graphc.learning.options import ExecutionMode, LearningScale
from graphc.learning.programs import LOSS
from graphc.learning.query import read_inputs, read_targets
from graphc.learning.recording import SpanMeans
from graphc.learning.schedule import Steps

_SCALARS = frozenset({type(None), bool, int, float, str, ExecutionMode, LearningScale})
_CAPACITY = 8
_MOST_BYTES = 1 << 20
"""Each has its own copy of the variables. To read back more would outweigh what is saved."""


def call_form(inputs: Any, targets: Any, *options: Any) -> Hashable | None:
    """Equal for calls that differ only in what their arrays hold. None if that cannot be told."""
    kinds = tuple(map(type, options))
    settings = (kinds, options) if _SCALARS.issuperset(kinds) else _form(options)
    data = _form((inputs, targets))
    return None if settings is None or data is None else (settings, data)


def _form(arguments: Iterable[Any]) -> Hashable | None:
    form: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _SCALARS:
            form += kind, argument
        elif kind is np.ndarray and not argument.dtype.hasobject:
            form += argument.dtype, argument.shape, argument.strides
        elif kind is dict and (inner := _form(argument.values())) is not None:
            form += tuple(argument), inner
        else:
            return None
    return tuple(form)


class Rehearsals:
    """Those for one optimizer, by form. A thread takes one out while it uses it."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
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
        if form is None:
            return
        if form not in self._seen:
            self._seen = {form, *self._seen} if len(self._seen) < _CAPACITY else {form}
        elif whole is not None and _is_plain(learner, whole):
            self._ready[form] = Rehearsal(learner, whole)
            for least_recent in list(self._ready)[:-_CAPACITY]:
                self._ready.pop(least_recent, None)


def _is_plain(learner: Learner, steps: Steps) -> bool:
    """Whether the steps depend on nothing but the arrays, and only their losses are wanted."""
    options = learner.options
    is_watched = options.progress or options.patience is not None or options.sync.get("values")
    retained = [options.retain[key] for key in ("losses", "outputs", "targets")]
    return (
        options.backend.mode is ExecutionMode.LLVM
        and not (is_watched or options.shuffle or NOISE in learner.compiled.columns)
        and (options.repeats, retained) == (1, [LearningScale.MINIBATCH, None, None])
        and all(field.axis == EXAMPLES for field in steps.schedule.data.fields)
        and sum(x.array.nbytes for x in learner.variables.values()) <= _MOST_BYTES
        # A loop that the data ends might run long, and Ctrl-C would then lose its finished steps.
        and not learner.compiled.iterates
    )


class Rehearsal:
    """A session that stays bound to the steps of one call. It keeps none of the caller's arrays."""

    def __init__(self, learner: Learner, steps: Steps) -> None:
        compiled, schedule, fields = learner.compiled, steps.schedule, steps.schedule.data.fields
        self._learner, self._revision = learner, learner.query.model.revision
        self._count, self._examples = schedule.length, steps.examples
        self._fields = [(x, x.column) for x in fields if x.column in compiled.columns]
        self._has_integers = any(field.dtype.kind != "f" for field in fields)
        self._epoch_means = SpanMeans(schedule.epoch_steps)
        self._scalars: Coefficients = {}
        """What the bound block's scalars were last set to."""

        blanks = {
            name: Column(np.empty((steps.bounds[-1], *rows.shape), rows.dtype))
            for name, rows in compiled.columns.items()
        }
        block = compiled.block(steps, dict.fromkeys(compiled.scalars, 0))._replace(data=blanks)
        self._bound_scalars, self._runner = block.scalars, compiled.acquire()
        self._runner.session.bind(block, compiled.allocate(block, {}))
        assert isinstance(self._runner.session, Rerunner)
        self._rerun = self._runner.session.rerun

    def repeat(self, inputs: Any, targets: Any) -> History | None:
        """None, with nothing changed, if anything is unusual: the long way then explains it."""
        learner, model = self._learner, self._learner.query.model
        if self._revision != model.revision or not learner.is_current:
            return None
        if self._has_integers:  # whose values need the full checks
            names = [field.name for field in learner.query.targets]
            learner.query.dataset(read_inputs(model, inputs), read_targets(model, targets, names))
        losses = np.empty(self._count, model.dtype)
        arrays = {LOSS: losses}
        for field, column in self._fields:
            given = inputs if field.kind == "input" else targets
            source = given[field.name] if type(given) is dict else given
            arrays[column] = Column(source, self._examples).take(field.dtype)
        try:
            claims.claim(self, learner.updated)
            if not self._learn(arrays):
                return None
        finally:
            try:
                claims.give_up(self, learner.updated.values())
            except KeyboardInterrupt:
                claims.give_up(self, learner.updated.values())
                raise
        history = History()
        history._losses.extend(losses)
        history._epoch_losses.extend(self._epoch_means.add(losses).astype(np.float64))
        return history

    def _learn(self, arrays: Mapping[str, Array]) -> bool:
        """The model takes all of the steps or none."""
        learner, runner = self._learner, self._runner
        earlier = learner.counts()
        scalars = learner.scalars(earlier, 0, self._count)
        for name, column in self._bound_scalars.items():
            if scalars[name] is not self._scalars.get(name):
                column[:] = self._scalars[name] = scalars[name]
        runner.load(learner.variables)
        if self._rerun(arrays) < self._count:
            return False
        learned = runner.session.read(learner.updated)
        for name in learner.parameters:
            if not is_finite(learned[name]):
                return False
        epochs = learner.query.model.epochs + learner.options.epochs
        try:
            self._publish(learned, earlier, epochs)
        except KeyboardInterrupt:  # half of the weights must not be left behind
            self._publish(learned, earlier, epochs)
            raise
        return True

    def _publish(self, learned: Mapping[str, Array], earlier: list[int], epochs: int) -> None:
        learner = self._learner
        self._runner.assign(learner.variables, learned)
        learner.set_counts(earlier, self._count)
        learner.query.model.epochs = epochs
