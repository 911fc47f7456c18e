"""Cuts a call's steps into blocks: what a backend takes without coming back to Python."""

from __future__ import annotations

import time

from graphc.data.sampler import Sampler, Steps
from graphc.driver.compiled import Compiled
from graphc.ir.leaves import EXAMPLES

BLOCK_SECONDS = 0.1
"""How long a block should last, which is how long Ctrl-C and the progress bar may have to wait."""
BLOCK_BYTES = 1 << 22
"""The most that a block should hold of copied data and of outputs."""
BLOCK_STEPS = 1 << 15
_SMALL_EPOCH_BYTES = 1 << 17
"""Running on into the next epoch takes a copy of the data, which pays only below this."""


class Pace:
    """Chooses blocks that are short in time and small in memory."""

    def __init__(self, compiled: Compiled, sampler: Sampler) -> None:
        self._compiled, self._sampler = compiled, sampler
        data, in_order = sampler.data, not sampler.shuffle and sampler.repeats == 1
        read = copied = 0
        for name, (axis, _, dtype, bytes_each) in compiled.columns.items():
            size = data.rows(axis) * bytes_each
            column = data.columns.get(name)
            is_ready = column is not None and column.dtype == dtype and column.flags.contiguous
            read, copied = read + size, copied + (0 if is_ready and in_order else size)
        self._spans_epochs = not in_order or read < _SMALL_EPOCH_BYTES
        if self._spans_epochs and sampler.length > sampler.minibatches:
            copied = read
        if copied:
            copied += 8 * sum(map(data.rows, (EXAMPLES, *compiled.ragged_axes)))  # the indices
        for axis, _, _, bytes_each in compiled.outputs.values():
            copied += (sampler.minibatches if axis is None else data.rows(axis)) * bytes_each
        self._most = min(BLOCK_STEPS, BLOCK_BYTES * sampler.minibatches // max(1, copied))
        self._step_bytes = (read + data.count) / sampler.minibatches
        self._began = 0.0

    def fitting_steps(self) -> float:
        """How many a block has the time and the memory for."""
        cost = self._compiled.seconds_per_byte
        return 1 if cost is None else min(self._most, BLOCK_SECONDS / (cost * self._step_bytes))

    def begin(self, start: int, pause: int) -> Steps:
        """The block that starts at `start`, and ends by the next multiple of `pause`."""
        self._began = time.perf_counter()
        sampler, count = self._sampler, int(self.fitting_steps())
        if not self._spans_epochs:
            pause = min(pause, sampler.epoch_steps)
        stop = min(start + max(1, count), start - start % pause + pause, sampler.length)
        return sampler.steps(start, stop)

    def end(self, steps: Steps) -> None:
        seconds = max(1e-6, time.perf_counter() - self._began)
        self._compiled.seconds_per_byte = seconds / ((steps.stop - steps.start) * self._step_bytes)
