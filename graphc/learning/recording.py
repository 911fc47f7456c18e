"""Fills a `History` from the outputs of blocks, whichever way the steps fall into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.data import Examples, Field
from graphc.learning.history import Collected, History
from graphc.learning.options import LearningScale as Scale
from graphc.learning.options import LearnOptions
from graphc.learning.programs import LOSS, TRIAL_LOSSES
from graphc.learning.schedule import Steps
from graphc.ragged import Ragged, offsets_of, rows_of

_NONE = np.empty(0)
_CHUNK = 1024


class SpanMeans:
    """The means of consecutive spans of losses, whose bits do not depend on how they arrive.

    A span ends after `size` losses, if there is a size, or else when it is closed. It is summed in
    chunks that count from its own start.
    """

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._count = 0
        self._total = 0.0
        self._pending: list[Array] = []
        """The losses of the open span that are not yet in the total."""
        self.latest: float | None = None
        """The mean of the span that ended last."""

    def add(self, losses: Array) -> Array:
        """The means of the spans that these losses complete."""
        size = self._size
        if size == 1:
            self.latest = float(losses[-1])
            return losses
        means = []
        while size is not None and self._count + len(losses) >= size:
            if self._count or size > _CHUNK:
                head = size - self._count
                self._extend(losses[:head])
                means.append(self.close())
            else:
                head = len(losses) - len(losses) % size
                means.append(_row_sums(losses[:head], size) / size)
            losses, self.latest = losses[head:], float(means[-1][-1])
        self._extend(losses)
        return _joined(means)

    def close(self) -> Array:
        """End the open span, and give its mean if it holds anything."""
        if not self._count:
            return _NONE
        if rest := self._count % _CHUNK:
            self._total += _row_sums(_joined(self._pending), rest).item()
        self.latest = self._total / self._count
        self._count, self._total, self._pending = 0, 0.0, []
        return np.array([self.latest])

    def _extend(self, losses: Array) -> None:
        waiting = self._count % _CHUNK + len(losses)
        self._count += len(losses)
        if len(losses):
            self._pending.append(losses)
        if waiting >= _CHUNK:
            joined = _joined(self._pending)
            whole = waiting - waiting % _CHUNK
            for total in _row_sums(joined[:whole], _CHUNK).tolist():
                self._total += total
            self._pending = [joined[whole:]] if whole < waiting else []


def _joined(parts: list[Array]) -> Array:
    return np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else _NONE


def _row_sums(losses: Array, width: int) -> Array:
    sums: Array = np.add.reduce(losses.reshape(-1, width), axis=1, dtype=np.float64)
    return sums


def block_examples(field: Field, steps: Steps, outputs: Mapping[str, Array]) -> Examples:
    """A node's value for each of the examples that a block visited."""
    if field.axis == EXAMPLES:
        return outputs[field.column]
    lengths = steps.schedule.data.lengths(field.axis)[steps.examples]
    return Ragged(outputs[field.column], offsets_of(lengths))


class Recorder:
    """`epoch_steps` is None where epochs end by `close`, as those of an iterable do."""

    def __init__(
        self,
        options: LearnOptions,
        epoch_steps: int | None,
        outputs: Sequence[Field],
        targets: Sequence[Field],
    ) -> None:
        self.history = History(options.batched_results)
        self._retain = options.retain
        self._outputs = outputs
        self._targets = targets
        sizes = {
            Scale.OPTIMIZATION_STEP: 1,
            Scale.MINIBATCH: options.repeats,
            Scale.EPOCH: epoch_steps,
            Scale.RUN: None,
        }
        wanted = {Scale.MINIBATCH, Scale.EPOCH, options.retain["losses"], *options.callbacks}
        self.spans = {scale: SpanMeans(size) for scale, size in sizes.items() if scale in wanted}
        self._epoch_of: dict[Collected, int] = {}

    def add(self, steps: Steps, outputs: Mapping[str, Array]) -> None:
        history, retain, data = self.history, self._retain, steps.schedule.data
        for scale, spans in self.spans.items():
            self._keep(scale, spans.add(outputs[LOSS]))
        if retain["losses"] == Scale.TRIAL:
            history._losses.extend(outputs[TRIAL_LOSSES][_last_steps(steps)[1]])
        if retain["outputs"]:
            values = {x.name: block_examples(x, steps, outputs) for x in self._outputs}
            self._collect(history._outputs, retain["outputs"], steps, values)
        if retain["targets"]:
            values = {x.name: data.pick(x, steps.examples) for x in self._targets}
            self._collect(history._targets, retain["targets"], steps, values)

    def close(self, scale: Scale) -> None:
        if scale in self.spans:
            self._keep(scale, self.spans[scale].close())

    def _keep(self, scale: Scale, means: Array) -> None:
        if scale == Scale.EPOCH:
            self.history._epoch_losses.extend(means.astype(np.float64))
        if scale == self._retain["losses"]:
            self.history._losses.extend(means)

    def _collect(
        self, collected: Collected, scale: str, steps: Steps, values: Mapping[str, Examples]
    ) -> None:
        if scale == Scale.OPTIMIZATION_STEP:
            return collected.add(values, steps.bounds, None)
        schedule, first = steps.schedule, steps.start
        if scale == Scale.RUN:
            last_epoch = (steps.stop - 1) // schedule.epoch_steps
            first = max(first, last_epoch * schedule.epoch_steps)
            if self._epoch_of.get(collected) != schedule.counter + last_epoch:
                self._epoch_of[collected] = schedule.counter + last_epoch
                collected.clear()
        bounds, kept = _last_steps(steps, first - steps.start)
        places = None
        if schedule.shuffle and scale in (Scale.EPOCH, Scale.RUN):
            epochs = steps.for_examples(steps.numbers // schedule.epoch_steps)
            places = (epochs * schedule.data.count + steps.indices)[kept]
        collected.add({name: x[kept] for name, x in values.items()}, bounds, places)


def _last_steps(steps: Steps, first: int = 0) -> tuple[Array, slice | Array]:
    """The bounds and the visits of those steps, from `first` on, that end a minibatch."""
    repeats = steps.schedule.repeats
    first += -(steps.start + first + 1) % repeats
    return rows_of(steps.bounds, slice(first, None, repeats))
