"""What `learn` returns, and what its callbacks receive."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import MissingExtraError
from graphc.ir.node import Array
from graphc.learning.data import Examples
from graphc.ragged import Ragged, offsets_of

Results: TypeAlias = dict[str, Any]
"""By name: an array or a `Ragged`, or with `batched_results` a list of them."""
_MOST_PIECES = 1024
_NO_NUMBERS = np.empty(0)


class Series:
    """Numbers that are only ever added to, and can be read cheaply at any time.

    They are joined when they are read, which touches less fresh memory than growing as they come.
    """

    def __init__(self) -> None:
        self._buffer = _NO_NUMBERS
        self._length = 0
        self._pieces: list[Array] = []

    def extend(self, numbers: Array) -> None:
        """The array is taken over. The first sets the dtype."""
        if not self._length:
            self._buffer, self._length = numbers, len(numbers)
        elif len(numbers):
            self._pieces.append(numbers)
            if len(self._pieces) == _MOST_PIECES:
                self._join()

    def _join(self) -> None:
        start, stop = self._length, self._length + sum(map(len, self._pieces))
        if stop > len(self._buffer):
            grown = np.empty(max(stop, 2 * start), self._buffer.dtype)
            grown[:start] = self._buffer[:start]
            self._buffer = grown
        np.concatenate(self._pieces, out=self._buffer[start:stop])
        self._length, self._pieces = stop, []

    @property
    def array(self) -> Array:
        if self._pieces:
            self._join()
        return self._buffer[: self._length]


class Collected:
    """Retained examples, kept as they come and joined when they are read."""

    def __init__(self, batched: bool) -> None:
        self._batched = batched
        self._pieces: list[tuple[Mapping[str, Examples], Array, Array | None]] = []
        self._joined: Results | None = None

    def add(self, examples: Mapping[str, Examples], bounds: Array, places: Array | None) -> None:
        """`bounds` cuts the examples into minibatches. `places`, if given, sorts them."""
        self._pieces.append((examples, bounds, places))
        self._joined = None

    def clear(self) -> None:
        self._pieces, self._joined = [], None

    @property
    def results(self) -> Results:
        if self._joined is None:
            self._joined = self._join() if self._pieces else {}
        return self._joined

    def _join(self) -> Results:
        pieces, bounds, places = zip(*self._pieces, strict=True)
        joined = {name: _concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        if places[0] is not None:
            order = np.argsort(np.concatenate(places))
            joined = {name: examples[order] for name, examples in joined.items()}
        if not self._batched:
            return joined
        cuts = offsets_of(np.concatenate([np.diff(part) for part in bounds]))
        return {name: split(examples, cuts) for name, examples in joined.items()}


def split(examples: Examples, bounds: Array) -> list[Examples]:
    return [examples[start:stop] for start, stop in pairwise(bounds.tolist())]


def _concatenate(parts: list[Any]) -> Examples:
    first: Examples = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Ragged):
        return np.asarray(np.concatenate(parts))
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))


class History:
    """The record of one call of `learn`. What was not retained is empty."""

    def __init__(self, batched: bool = False) -> None:
        self._losses = Series()
        self._epoch_losses = Series()
        self._validation_losses = Series()
        self._outputs = Collected(batched)
        self._targets = Collected(batched)

    @property
    def losses(self) -> Array:
        """One loss for each span of the scale `retain["losses"]`."""
        return self._losses.array

    @property
    def epoch_losses(self) -> Array:
        """The plain mean of each epoch's steps."""
        return self._epoch_losses.array

    @property
    def validation_losses(self) -> Array:
        """The mean loss of the validation examples after each epoch."""
        return self._validation_losses.array

    @property
    def outputs(self) -> Results:
        """By node, at the scale `retain["outputs"]`, as they were before each step's update."""
        return self._outputs.results

    @property
    def targets(self) -> Results:
        """By node, at the scale `retain["targets"]`."""
        return self._targets.results

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draw the loss curves on matplotlib axes, and return those. `path` saves the figure."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise MissingExtraError(
                "`plot` needs matplotlib: pip install 'graphc[plot]'."
            ) from error
        if ax is None:
            _, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
        epochs, detail = len(self.epoch_losses), len(self.losses)
        if detail > epochs:
            times = np.arange(1, detail + 1) * (max(epochs, 1) / detail)
            ax.plot(times, self.losses, "C0", alpha=0.3, linewidth=0.8, label="within epochs")
        curves = {"training": self.epoch_losses, "validation": self.validation_losses}
        for colour, (label, losses) in enumerate(curves.items()):
            if len(losses):
                style = f"C{colour}{'o' if len(losses) <= 30 else ''}-"
                ax.plot(np.arange(1, len(losses) + 1), losses, style, markersize=4, label=label)
        ax.set(xlabel="epoch", ylabel="loss")
        ax.locator_params(axis="x", integer=True)
        if ax.lines:
            ax.legend()
        if path is not None:
            ax.figure.savefig(path)
        return ax

    def __repr__(self) -> str:
        last = {"loss": self.epoch_losses, "validation_loss": self.validation_losses}
        shown = "".join(f", {name}={x[-1]:.4g}" for name, x in last.items() if len(x))
        return f"History(epochs={len(self.epoch_losses)}{shown})"


@dataclass(frozen=True)
class Event:
    """Where learning stands when a callback is called."""

    epoch: int
    """From 0, in this call of `learn`."""
    minibatch: int
    """From 0, in this epoch."""
    loss: float | None
    """Of the span that has just ended. Before a minibatch, that of the one before, if any."""
    history: History
    _stop: Callable[[], None] = field(repr=False)

    def stop(self) -> None:
        """End learning after the current minibatch."""
        self._stop()
