"""Fills `Histories` from the outputs of blocks, whichever way members and steps fall into them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphc.data.dataset import Results
from graphc.data.sampler import Sampler, Steps
from graphc.driver.batched import LOSS, TRIAL_LOSSES
from graphc.driver.objective.ratios import Figures, Ratio, figures, same_layout
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.options import BEFORE_MINIBATCH
from graphc.learning.options import LearningScale as Scale
from graphc.learning.recording import Recorder, last_values
from graphc.populations.histories import Curves, Histories
from graphc.populations.learner import Taken
from graphc.populations.running import sums_by_pass
from graphc.populations.task import MemberTask


class Means:
    """Each member's mean loss over a span that is still open."""

    def __init__(self, size: int) -> None:
        self._totals, self._counts = np.zeros(size), np.zeros(size)
        self.latest = np.full(size, np.nan)
        """Of the span that ended last, and NaN for those who had no part in it."""

    def add(self, members: Array, totals: Array, counts: Array) -> None:
        self._totals[members] += totals
        self._counts[members] += counts

    def close(self, is_ending: Array) -> Array:
        """End the span of some members, and return those for whom it held anything."""
        members = np.flatnonzero(is_ending & (self._counts > 0))
        self.latest = np.full(len(self.latest), np.nan)
        self.latest[members] = self._totals[members] / self._counts[members]
        self._totals[members] = self._counts[members] = 0
        return members


class MemberRecorder:
    """Losses are filed for all members at once. What is kept by example is filed for each alone."""

    def __init__(self, task: MemberTask) -> None:
        self._task, options, size = task, task.options, len(task.members)
        self._scale = scale = options.retain["losses"]
        steps_a_loss = options.repeats if scale == Scale.MINIBATCH else 1
        self.histories = Histories(size, options.batched_results, steps_a_loss)
        wanted = {Scale.EPOCH, Scale.RUN, *options.callbacks}
        if wanted & {BEFORE_MINIBATCH, Scale.TRIAL}:
            wanted.add(Scale.MINIBATCH)
        self.spans = {x: Means(size) for x in Scale if x in wanted - {Scale.TRIAL}}
        is_kept = (
            options.retain["outputs"] or options.retain["targets"] or options.sync.get("values")
        )
        self._is_by_example = bool(is_kept or options.needs_trial_losses)
        self._recorders: dict[int, Recorder] = {}
        self._latest: dict[int, tuple[Steps, Mapping[str, Array]]] = {}
        """By member: its steps in its latest block, and their outputs."""
        self.epochs_in_block = np.empty((0, 0))
        """Their losses by member, for the latest block that had several. Infinite if cut short."""
        self._ratios: Sequence[Ratio] = ()
        self._sums = {x: np.zeros((size, 0)) for x in (Scale.EPOCH, Scale.RUN)}
        """Of the ratios, by member, in the open spans."""

    def add(self, taken: Taken, sampler_of: Callable[[int], Sampler]) -> None:
        """`sampler_of` gives the sampler that a member would have had alone."""
        (members, epochs, _), blocks, outcome, done = taken
        losses, bounds = outcome.outputs[LOSS], blocks.bounds[EXAMPLES]
        kept = None
        if (done < blocks.longest).any():
            kept = np.arange(blocks.longest) < done[..., None]
            losses = np.where(kept, losses, 0)
        if self._scale in (Scale.OPTIMIZATION_STEP, Scale.MINIBATCH):
            flat = None if kept is None else kept.reshape(len(members), -1)
            self.histories._losses.extend(members, losses.reshape(len(members), -1), flat)
        for scale in self.spans.keys() & {Scale.OPTIMIZATION_STEP, Scale.MINIBATCH}:
            self.spans[scale].add(members, losses.sum((1, 2), np.float64), outcome.completed)

        sizes = np.diff(bounds) if self._task.options.reduction != "sum" else np.ones((1, 1, 1))
        # In float64 throughout, or the last bits would depend on where blocks happen to end.
        totals = np.einsum("mps,mps->mp", losses, np.broadcast_to(1.0 * sizes, losses.shape))
        examples = np.take_along_axis(bounds[:, 0], done, axis=1)
        self.spans[Scale.RUN].add(members, totals.sum(axis=1), examples.sum(axis=1))
        if not same_layout(ratios := self._task.query.ratios, self._ratios):
            self._ratios = ratios
            self._sums = {x: np.zeros((len(self.histories), 2 * len(ratios))) for x in self._sums}
        sums = sums_by_pass(outcome, done) if ratios else np.zeros((*done.shape, 0))
        self._sums[Scale.RUN][members] += sums.sum(axis=1)
        self._block = totals[:, -1], examples[:, -1], sums[:, -1]
        if len(epochs) == 1:
            self.spans[Scale.EPOCH].add(members, totals[:, 0], examples[:, 0])
            self._sums[Scale.EPOCH][members] += sums[:, 0]
        else:
            is_whole = done == blocks.steps
            means = figures(ratios, sums, totals / np.maximum(examples, 1))
            self.epochs_in_block = np.where(is_whole, means.losses, np.inf)
            self._keep(Scale.EPOCH, members, means, None if is_whole.all() else is_whole)
        if self._is_by_example:
            self._add_examples(taken, sampler_of)

    def _add_examples(self, taken: Taken, sampler_of: Callable[[int], Sampler]) -> None:
        (members, epochs, part), blocks, outcome, _ = taken
        task = self._task
        axes = {x.column: x.axis for x in task.query.results} | {TRIAL_LOSSES: EXAMPLES}
        axes = {name: axis for name, axis in axes.items() if name in outcome.outputs}
        starts = {axis: blocks.output_offsets(axis)[:: len(epochs)] for axis in axes.values()}
        for place in np.flatnonzero(outcome.completed).tolist():
            sampler = sampler_of(member := int(members[place]))
            first = epochs.start * sampler.epoch_steps + part.start
            steps, outputs = sampler.steps(first, first + int(outcome.completed[place])), {}
            for name, axis in axes.items():
                count = (steps.bounds if axis == EXAMPLES else steps.rows_along(axis)[0])[-1]
                outputs[name] = outcome.outputs[name][starts[axis][place] :][:count]
            if member not in self._recorders:
                self._recorders[member] = Recorder(task.options, None)
                self.histories._retained[member] = self._recorders[member].history
            self._recorders[member].add_examples(steps, outputs, task.retained)
            self._latest[member] = steps, outputs

    def close(self, scale: Scale, is_ending: Array) -> Array:
        """End a span for some members, and return those for whom it held anything."""
        spans = self.spans[scale]
        members = spans.close(is_ending)
        if (sums := self._sums.get(scale)) is not None:
            means = figures(self._ratios, sums[members, None], spans.latest[members, None])
            sums[members], spans.latest[members] = 0, means.losses[:, 0]
            self._keep(scale, members, means)
        return members

    def _keep(
        self, scale: Scale, members: Array, means: Figures, kept: Array | None = None
    ) -> None:
        if scale is Scale.EPOCH:
            self.histories._epoch_losses.extend(members, means.losses, kept)
            for name, values in means.metrics.items():
                self._curves(self.histories._metrics, name).extend(members, values, kept)
        if scale == self._scale:
            self.histories._losses.extend(members, means.losses.copy(), kept)

    def add_validation(self, members: Array, found: Figures, kept: Array) -> None:
        """`kept` chooses among the members."""
        self.histories._validation_losses.extend(members[kept], found.losses[kept, None])
        for name, values in found.metrics.items():
            curves = self._curves(self.histories._validation_metrics, name)
            curves.extend(members[kept], values[kept, None])

    def _curves(self, by_name: dict[str, Curves], name: str) -> Curves:
        return by_name.get(name) or by_name.setdefault(name, Curves(len(self.histories)))

    def note(self, running: Array) -> str:
        """For the progress bar: the latest block's medians, and who is still learning."""
        totals, examples, sums = (x[self._block[1] > 0] for x in self._block)
        losses, metrics = figures(self._ratios, sums, totals / examples)
        medians = (
            f"median {name}={np.median(x) if len(x) else np.nan:.4g}"
            for name, x in {"loss": losses, **metrics}.items()
        )
        return ", ".join([*medians, f"members={np.count_nonzero(running)}"])

    def trial_losses(self, members: Array) -> Array:
        """`(trials, all members)`: those of these members' latest steps, and otherwise NaN."""
        found = {}
        for member in members.tolist():
            steps, outputs = self._latest[member]
            found[member] = outputs[TRIAL_LOSSES][steps.bounds[-2] :]
        losses = np.full((max(map(len, found.values()), default=0), len(self.histories)), np.nan)
        for member, own in found.items():
            losses[: len(own), member] = own
        return losses

    def values(self) -> Results:
        """The inputs and nodes of each member's latest step, stacked where they are alike."""
        found = {i: last_values(*x, self._task.synced) for i, x in self._latest.items()}
        values: Results = {}
        for name in next(iter(found.values()), ()):
            parts = [found.get(member, {}).get(name) for member in range(len(self.histories))]
            shapes = {x.shape if isinstance(x, np.ndarray) else None for x in parts}
            values[name] = np.array(parts) if len(shapes) == 1 and None not in shapes else parts
        return values
