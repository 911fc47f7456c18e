"""Which examples each step takes, and the keys of their noise.

All of it is arithmetic on step numbers, so results do not depend on how steps fall into blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphc.data.dataset import Dataset
from graphc.data.keys import Count, example_keys, permutations, step_keys
from graphc.ir.example import NOISE_KEY
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Array
from graphc.ir.program import Column
from graphc.ragged import lengths_of, rows_of

assert isinstance(NOISE_KEY.op, Placeholder)
NOISE = NOISE_KEY.op.name
"""The column that has a key for each example's noise."""


class Steps(NamedTuple):
    """Consecutive steps of a sampler."""

    sampler: Sampler
    start: int
    stop: int
    bounds: Array
    """Cuts `examples` into steps."""
    examples: slice | Array

    @property
    def numbers(self) -> Array:
        return np.arange(self.start, self.stop, dtype=np.int64)

    @property
    def indices(self) -> Array:
        """`examples` as an array."""
        if isinstance(self.examples, slice):
            return np.arange(self.examples.start, self.examples.stop, dtype=np.int64)
        return self.examples

    @property
    def ends_minibatch(self) -> Array:
        """For each step, whether it is the last on its minibatch."""
        repeats = self.sampler.repeats
        ends: Array = self.numbers % repeats == repeats - 1
        return ends

    def for_examples(self, by_step: Array) -> Array:
        return np.repeat(by_step, lengths_of(self.bounds))

    def rows_along(self, axis: str) -> tuple[Array, slice | Array]:
        """The bounds that cut a ragged axis's rows into steps, and which rows those are."""
        offsets, rows = rows_of(self.sampler.data.offsets[axis], self.examples)
        return offsets[self.bounds], rows

    def column(self, name: str, rows: slice | Array) -> Column:
        if name == NOISE:
            return Column(self.sampler.noise_keys(self))
        return Column(self.sampler.data.columns[name], rows)


class Sampler:
    """`epochs` passes over some data in minibatches, with `repeats` steps on each.

    `counter` keys the first pass's order and noise. `first_example` and `first_minibatch` count
    what came before, where the data is one minibatch of a longer stream. Data is `volatile` if it
    may be changed between any two blocks.
    """

    sample = 0
    """Which of a `run`'s repeats this is. Each has its own noise."""

    def __init__(
        self,
        data: Dataset,
        minibatch_size: int,
        seed: int,
        counter: int,
        *,
        epochs: int = 1,
        repeats: int = 1,
        shuffle: bool = False,
        first_example: int = 0,
        first_minibatch: int = 0,
        volatile: bool = False,
    ) -> None:
        self.data = data
        self.size = max(1, min(minibatch_size, data.count))
        self.seed = seed
        self.counter = counter
        self.repeats = repeats
        self.shuffle = shuffle
        self.first_example, self.first_minibatch = first_example, first_minibatch
        self.volatile = volatile
        self.minibatches = -(-data.count // self.size)
        self.epoch_steps = self.minibatches * repeats
        self.length = epochs * self.epoch_steps
        self._permuted: tuple[range, Array] | None = None

    def steps(self, start: int, stop: int) -> Steps:
        first, last = start // self.repeats, -(-stop // self.repeats)
        begin = self._visited(first)
        if self.data.count % self.size:
            bounds = self._visited(np.arange(first, last + 1, dtype=np.int64)) - begin
        else:
            bounds = np.arange(0, (last - first) * self.size + 1, self.size, dtype=np.int64)
        examples = self._order(begin, self._visited(last))
        steps = Steps(self, start, stop, bounds, examples)
        if self.repeats == 1:
            return steps
        bounds, visits = rows_of(bounds, steps.numbers // self.repeats - first)
        return Steps(self, start, stop, bounds, steps.indices[visits])

    def noise_keys(self, steps: Steps) -> Array:
        """A key for each example that these steps visit."""
        examples = steps.indices + self.first_example
        epoch = steps.start // self.epoch_steps
        if self.repeats == 1 and steps.stop <= (epoch + 1) * self.epoch_steps:
            key = step_keys(self.seed, self.counter + epoch, self.sample)  # the same for all steps
            return example_keys(key, examples)
        numbers = steps.numbers.view(np.uint64)
        counters = numbers // self.epoch_steps + self.counter
        keys = step_keys(self.seed, counters, numbers % self.repeats)
        return example_keys(steps.for_examples(keys), examples)

    def epochs_begun(self, steps: int) -> int:
        """The counter after that many steps. An epoch that has begun has used its order."""
        return self.counter - (-steps // self.epoch_steps)

    def _visited(self, minibatches: Count) -> Count:
        """How many examples that many minibatches hold."""
        epochs = minibatches // self.minibatches
        missing = self.minibatches * self.size - self.data.count  # from each epoch's last minibatch
        visits: Count = minibatches * self.size - epochs * missing
        return visits

    def _order(self, begin: int, end: int) -> slice | Array:
        """The examples of the visits from `begin` to `end`, which may span epochs."""
        count = self.data.count
        epochs = range(begin // count, -(-end // count))
        visits = slice(begin - epochs.start * count, end - epochs.start * count)
        if self.shuffle:
            return self._permutations(epochs)[visits]
        if len(epochs) == 1:
            return visits
        return np.tile(np.arange(count, dtype=np.int64), len(epochs))[visits]

    def _permutations(self, epochs: range) -> Array:
        if self._permuted is None or self._permuted[0] != epochs:
            counters = np.arange(epochs.start, epochs.stop, dtype=np.uint64) + self.counter
            self._permuted = epochs, permutations(self.seed, counters, self.data.count).ravel()
        return self._permuted[1]


class UnevenSampler(Sampler):
    """One pass in order, in the minibatches that the offsets in `cuts` mark."""

    def __init__(self, data: Dataset, cuts: Array, seed: int, counter: int) -> None:
        super().__init__(data, data.count, seed, counter)
        self._cuts = cuts
        self.minibatches = self.epoch_steps = self.length = len(cuts) - 1

    def steps(self, start: int, stop: int) -> Steps:
        begin, end = self._cuts.item(start), self._cuts.item(stop)
        return Steps(self, start, stop, self._cuts[start : stop + 1] - begin, slice(begin, end))


class TiledSampler(Sampler):
    """One step on `copies` of all the data, which are repeats of a `run` from `sample` on."""

    def __init__(self, data: Dataset, copies: int, seed: int, counter: int) -> None:
        super().__init__(data, data.count, seed, counter)
        self._copies = copies

    def steps(self, start: int, stop: int) -> Steps:
        examples = np.tile(np.arange(self.data.count, dtype=np.int64), self._copies)
        return Steps(self, 0, 1, np.array([0, len(examples)], np.int64), examples)

    def noise_keys(self, steps: Steps) -> Array:
        samples = np.arange(self._copies, dtype=np.uint64) + self.sample
        keys = step_keys(self.seed, np.full_like(samples, self.counter), samples)
        return example_keys(keys.repeat(self.data.count), steps.indices)
