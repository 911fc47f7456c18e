"""Fills a `History` from the outputs of blocks, whichever way the steps fall into them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from graphc.data.dataset import Examples, Field, Results
from graphc.data.sampler import Steps
from graphc.driver.batched import LOSS, SUMS, TRIAL_LOSSES
from graphc.driver.objective.ratios import Figures, Ratio, figures, same_layout
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.history import Collected, History, extend_all
from graphc.learning.options import LearningScale as Scale
from graphc.learning.options import LearnOptions
from graphc.ragged import Ragged, lengths_of, offsets_of, rows_of

_NONE = np.empty(0)
_CHUNK = 1024


class SpanMeans:
    """The means of consecutive spans of steps, whose bits do not depend on how the steps arrive.

    A span ends after `size` steps, if there is a size, or else when it is closed. It is summed in
    chunks that count from its own start. Given the `reduction` that made the steps' losses, a mean
    is over their examples. Otherwise it is over the steps.
    """

    def __init__(self, size: int | None, reduction: str | None = None) -> None:
        self._size, self._reduction = size, reduction
        self._steps = self._divisor = 0
        self._total = 0.0
        self._pending: list[Array] = []
        """The terms of the open span that are not yet in the total."""
        self.latest: float | None = None
        """The mean of the span that ended last."""

    def add(self, losses: Array, bounds: Array) -> Array:
        """The means of the spans that these steps complete. `bounds` cuts their examples."""
        size = self._size
        if size == 1 and self._reduction != "sum":
            self.latest = float(losses[-1])
            return losses
        if self._reduction is None:
            bounds = np.arange(len(losses) + 1)
        terms, means = example_totals(losses, bounds, self._reduction), []
        while size is not None and self._steps + len(terms) >= size:
            if self._steps or size > _CHUNK:
                head = size - self._steps
                self._extend(terms[:head], bounds)
                means.append(self.close())
            else:  # whole spans, which all hold as many examples
                head = len(terms) - len(terms) % size
                means.append(_row_sums(terms[:head], size) / (bounds.item(size) - bounds.item(0)))
            terms, bounds, self.latest = terms[head:], bounds[head:], float(means[-1][-1])
        if len(terms):
            self._extend(terms, bounds)
        return _joined(means)

    def close(self) -> Array:
        """End the open span, and give its mean if it holds anything."""
        if not self._steps:
            return _NONE
        if rest := self._steps % _CHUNK:
            self._total += _row_sums(_joined(self._pending), rest).item()
        self.latest = self._total / self._divisor
        self._steps, self._divisor, self._total, self._pending = 0, 0, 0.0, []
        return np.array([self.latest])

    def _extend(self, terms: Array, bounds: Array) -> None:
        waiting = self._steps % _CHUNK + len(terms)
        self._steps += len(terms)
        self._divisor += bounds.item(len(terms)) - bounds.item(0)
        self._pending.append(terms)
        if waiting >= _CHUNK:
            joined = _joined(self._pending)
            whole = waiting - waiting % _CHUNK
            for total in _row_sums(joined[:whole], _CHUNK).tolist():
                self._total += total
            self._pending = [joined[whole:]] if whole < waiting else []


class SpanSums:
    """The sums of a query's ratios over consecutive spans of steps, added in the steps' order.

    A span ends after `size` steps, if there is a size, or else when it is closed.
    """

    def __init__(self, size: int | None) -> None:
        self._size = size
        self.open: Array | None = None

    def add(self, first: int, rows: Array) -> Array:
        """A row for each span that these steps complete. They follow `first` others."""
        columns, size, steps = rows.T, self._size, len(rows)
        head = size - first % size if size else steps + 1
        begun = columns[:, :head].astype(np.float64)
        if self.open is not None:
            begun[:, 0] += self.open
        self.open = _in_order(begun)
        if head > steps:
            return rows[:0]
        assert size is not None
        ended, end = self.open, steps - (steps - head) % size
        whole = _in_order(columns[:, head:end].reshape(len(columns), -1, size))
        self.open = _in_order(columns[:, end:]) if end < steps else None
        sums: Array = np.concatenate([ended[:, np.newaxis], whole], axis=1)
        return sums.T

    def close(self) -> Array | None:
        sums, self.open = self.open, None
        return sums


def _in_order(terms: Array) -> Array:
    """Sums along the last axis in float64, from left to right, as `sum` does not promise."""
    if terms.shape[-1] ** 2 > terms.size:
        return terms.cumsum(axis=-1, dtype=np.float64)[..., -1]
    totals = terms[..., 0].astype(np.float64, order="C")  # NumPy is slow on many short lines
    for i in range(1, terms.shape[-1]):
        totals += terms[..., i]
    return totals


def example_totals(losses: Array, bounds: Array, reduction: str | None) -> Array:
    """For each step, the sum of its examples' losses."""
    if reduction not in (None, "sum") and bounds.item(-1) > len(losses):
        losses = losses * lengths_of(bounds)
    return losses


def _joined(parts: list[Array]) -> Array:
    return np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else _NONE


def _row_sums(losses: Array, width: int) -> Array:
    sums: Array = np.add.reduce(losses.reshape(-1, width), axis=1, dtype=np.float64)
    return sums


def block_examples(field: Field, steps: Steps, outputs: Mapping[str, Array]) -> Examples:
    """A node's value for each of the examples that a block visited."""
    if field.axis == EXAMPLES:
        return outputs[field.column]
    lengths = steps.sampler.data.lengths(field.axis)[steps.examples]
    return Ragged(outputs[field.column], offsets_of(lengths))


def last_values(steps: Steps, outputs: Mapping[str, Array], nodes: Sequence[Field]) -> Results:
    """Copies of the inputs, and of some nodes, in a block's last step."""
    data, last = steps.sampler.data, slice(int(steps.bounds[-2]), None)
    inputs = {x.name: data.pick(x, steps.indices[last]) for x in data.fields if x.kind == "input"}
    return inputs | {x.name: copy.deepcopy(block_examples(x, steps, outputs)[last]) for x in nodes}


class Recorder:
    """`epoch_steps` is None where epochs end by `close`, as those of an iterable do."""

    def __init__(self, options: LearnOptions, epoch_steps: int | None) -> None:
        self.history = History(options.batched_results)
        self._retain = options.retain
        spans = {
            Scale.OPTIMIZATION_STEP: (1, None),
            Scale.MINIBATCH: (options.repeats, None),
            Scale.EPOCH: (epoch_steps, options.reduction),
            Scale.RUN: (None, options.reduction),
        }
        wanted = {Scale.MINIBATCH, Scale.EPOCH, options.retain["losses"], *options.callbacks}
        self.spans = {scale: SpanMeans(*span) for scale, span in spans.items() if scale in wanted}
        self._epoch_of: dict[Collected, int] = {}
        self._ratios: Sequence[Ratio] = ()
        self._sums: dict[Scale, SpanSums] = {}
        self._epoch_steps, self._reduction = epoch_steps, options.reduction

    def add(
        self,
        steps: Steps,
        outputs: Mapping[str, Array],
        nodes: Sequence[Field],
        ratios: Sequence[Ratio],
    ) -> None:
        """`nodes` are those to retain, and `ratios` those that the steps have added up."""
        if ratios is not self._ratios and not same_layout(ratios, self._ratios):
            sums = {Scale.EPOCH: SpanSums(self._epoch_steps), Scale.RUN: SpanSums(None)}
            self._ratios, self._sums = ratios, sums if ratios else {}
        for scale, spans in self.spans.items():
            means = spans.add(outputs[LOSS], steps.bounds)
            if scale in self._sums:
                means = self._pooled(
                    scale, means, self._sums[scale].add(steps.start, outputs[SUMS])
                )
            self._keep(scale, means)
        self.add_examples(steps, outputs, nodes)

    def _pooled(self, scale: Scale, means: Array, sums: Array) -> Array:
        """The losses of spans that have ended, given their `sums`. The metrics are kept."""
        if not len(means):
            return means
        losses, metrics = figures(self._ratios, sums, means)
        if scale is Scale.EPOCH:
            extend_all(self.history._metrics, metrics)
        self.spans[scale].latest = float(losses[-1])
        return losses

    def note(self, steps: Steps, outputs: Mapping[str, Array]) -> str:
        """For the progress bar: the figures of a block, and the latest of validation."""
        totals = example_totals(outputs[LOSS], steps.bounds, self._reduction)
        sums = outputs[SUMS].sum(axis=0, keepdims=True) if self._ratios else _NONE
        loss, metrics = figures(self._ratios, sums, totals.sum(keepdims=True) / steps.bounds[-1])
        held_out = {f"validation_{x}": y for x, y in self.history.validation_metrics.items()}
        shown = {"loss": loss, **metrics, **held_out}
        return ", ".join(f"{name}={x[-1]:.4g}" for name, x in shown.items())

    def add_examples(
        self, steps: Steps, outputs: Mapping[str, Array], nodes: Sequence[Field]
    ) -> None:
        """Only what is retained for each example."""
        history, retain, data = self.history, self._retain, steps.sampler.data
        if retain["losses"] == Scale.TRIAL:
            history._losses.extend(outputs[TRIAL_LOSSES][_last_steps(steps)[1]])
        if retain["outputs"]:
            values = {x.name: block_examples(x, steps, outputs) for x in nodes}
            self._collect(history._outputs, retain["outputs"], steps, values)
        if retain["targets"]:
            values = {
                x.name: data.pick(x, steps.examples) for x in data.fields if x.kind == "target"
            }
            self._collect(history._targets, retain["targets"], steps, values)

    def add_validation(self, found: Figures) -> None:
        self.history._validation_losses.extend(found.losses)
        extend_all(self.history._validation_metrics, found.metrics)

    def close(self, scale: Scale) -> None:
        if scale in self.spans:
            means = self.spans[scale].close()
            if scale in self._sums and (sums := self._sums[scale].close()) is not None:
                means = self._pooled(scale, means, sums[np.newaxis])
            self._keep(scale, means)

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
        sampler, first = steps.sampler, steps.start
        if scale == Scale.RUN:
            last_epoch = (steps.stop - 1) // sampler.epoch_steps
            first = max(first, last_epoch * sampler.epoch_steps)
            if self._epoch_of.get(collected) != sampler.counter + last_epoch:
                self._epoch_of[collected] = sampler.counter + last_epoch
                collected.clear()
        bounds, kept = _last_steps(steps, first - steps.start)
        places = None
        if sampler.shuffle and scale in (Scale.EPOCH, Scale.RUN):
            epochs = steps.for_examples(steps.numbers // sampler.epoch_steps)
            places = (epochs * sampler.data.count + steps.indices)[kept]
        collected.add({name: x[kept] for name, x in values.items()}, bounds, places)


def _last_steps(steps: Steps, first: int = 0) -> tuple[Array, slice | Array]:
    """The bounds and the visits of those steps, from `first` on, that end a minibatch."""
    repeats = steps.sampler.repeats
    first += -(steps.start + first + 1) % repeats
    return rows_of(steps.bounds, slice(first, None, repeats))
