"""What `learn` returns, and what its callbacks receive."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from graphc.attributes import Strict
from graphc.data.dataset import Examples, Results, split
from graphc.ir.node import Array
from graphc.learning.plots import as_loss_curves, new_axes
from graphc.ragged import Ragged, lengths_of, offsets_of

_MOST_PIECES = 1024
_NO_NUMBERS = np.empty(0)


class Series:
    """Numbers, or rows of them, that are only ever added to, and can be read cheaply at any time.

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
            grown = np.empty((max(stop, 2 * start), *self._buffer.shape[1:]), self._buffer.dtype)
            grown[:start] = self._buffer[:start]
            self._buffer = grown
        np.concatenate(self._pieces, out=self._buffer[start:stop])
        self._length, self._pieces = stop, []

    @property
    def array(self) -> Array:
        if self._pieces:
            self._join()
        return self._buffer[: self._length]


def extend_all(series: dict[str, Series], numbers: Mapping[str, Array]) -> None:
    for name, more in numbers.items():
        series.setdefault(name, Series()).extend(more)


class Retained:
    """One node's examples, to which more are added in a time that does not grow with them."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._rows, self._places = Series(), Series()
        self._offsets: Series | None = None
        self.minibatches: list[Examples] = []

    @property
    def examples(self) -> Examples:
        if self._offsets is None:
            return self._rows.array
        return Ragged._unchecked(self._rows.array, self._offsets.array)

    def extend(self, examples: Examples, sizes: Array | None, places: Array | None) -> None:
        """`places` sorts all the examples. With `sizes`, they are kept as `minibatches`."""
        if places is not None:
            earlier = self._places.array
            if len(earlier) and (places < earlier[-1]).any():  # it was read within this epoch
                examples = _concatenate([*(self.minibatches or [self.examples]), examples])
                places = np.r_[earlier, places]
                if sizes is not None:
                    sizes = np.r_[list(map(len, self.minibatches)), sizes]
                self._clear()
            order = np.argsort(places)
            examples = examples[order]
            self._places.extend(places[order])
        if sizes is not None:
            self.minibatches += split(examples, offsets_of(sizes))
            return
        if isinstance(examples, Ragged):
            if self._offsets is None:
                self._offsets = Series()
                self._offsets.extend(np.zeros(1, np.int64))
            self._offsets.extend(examples.offsets[1:] + self._offsets.array[-1])
            examples = examples.values
        self._rows.extend(examples)


class Collected:
    """Retained examples by node, kept as they come and joined when they are read."""

    def __init__(self, batched: bool) -> None:
        self._batched = batched
        self.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.clear()
        vars(self).update(state)

    def add(self, examples: Mapping[str, Examples], bounds: Array, places: Array | None) -> None:
        """`bounds` cuts the examples into minibatches. `places`, if given, sorts them."""
        self._pieces.append((examples, bounds, places))

    def clear(self) -> None:
        self._pieces: list[tuple[Mapping[str, Examples], Array, Array | None]] = []
        self._retained: dict[str, Retained] = {}

    @property
    def results(self) -> Results:
        pieces, self._pieces = self._pieces, []
        for name in dict.fromkeys(name for examples, _, _ in pieces for name in examples):
            # A callback may have changed the outputs, so not every piece need have the node.
            parts, bounds, places = zip(*(x for x in pieces if name in x[0]), strict=True)
            self._retained.setdefault(name, Retained()).extend(
                _concatenate([part[name] for part in parts]),
                np.concatenate(list(map(lengths_of, bounds))) if self._batched else None,
                None if places[0] is None else np.concatenate(places),
            )
        return {
            name: retained.minibatches if self._batched else retained.examples
            for name, retained in self._retained.items()
        }


def _concatenate(parts: list[Any]) -> Examples:
    first: Examples = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Ragged):
        return np.asarray(np.concatenate(parts))
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))


class History(Strict):
    """The record of one call of `learn`. What was not retained is empty."""

    _losses: Series
    _epoch_losses: Series
    _batched: bool

    def __init__(self, batched: bool = False) -> None:
        # To check each name, or to make the parts that few calls fill, would show on a brief one.
        vars(self).update(_losses=Series(), _epoch_losses=Series(), _batched=batched)

    @cached_property
    def _validation_losses(self) -> Series:
        return Series()

    @cached_property
    def _metrics(self) -> dict[str, Series]:
        return {}

    @cached_property
    def _validation_metrics(self) -> dict[str, Series]:
        return {}

    @cached_property
    def _outputs(self) -> Collected:
        return Collected(self._batched)

    @cached_property
    def _targets(self) -> Collected:
        return Collected(self._batched)

    @property
    def losses(self) -> Array:
        """One loss for each span of the scale `retain["losses"]`."""
        return self._losses.array

    @property
    def epoch_losses(self) -> Array:
        """The mean loss of each epoch's examples, or with `reduction="rows"` of its rows."""
        return self._epoch_losses.array

    @property
    def validation_losses(self) -> Array:
        """The mean loss of the validation examples after each epoch."""
        return self._validation_losses.array

    @property
    def metrics(self) -> dict[str, Array]:
        """By name, each epoch's mean over its examples, as they were before each step's update."""
        return {name: series.array for name, series in self._metrics.items()}

    @property
    def validation_metrics(self) -> dict[str, Array]:
        """By name, the mean over the validation examples after each epoch."""
        return {name: series.array for name, series in self._validation_metrics.items()}

    @property
    def outputs(self) -> Results:
        """By node, at the scale `retain["outputs"]`, as they were before each step's update."""
        return self._outputs.results

    @property
    def targets(self) -> Results:
        """By node, at the scale `retain["targets"]`."""
        return self._targets.results

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draw the loss curves on matplotlib axes, and return those. `path` saves the figure.

        Metrics get a second scale, on the right.
        """
        ax = new_axes() if ax is None else ax
        epochs, detail = len(self.epoch_losses), len(self.losses)
        if detail > epochs:
            times = np.arange(1, detail + 1) * (max(epochs, 1) / detail)
            ax.plot(times, self.losses, "C0", alpha=0.3, linewidth=0.8, label="within epochs")
        curves = {"training": self.epoch_losses, "validation": self.validation_losses}
        for colour, (label, losses) in enumerate(curves.items()):
            if len(losses):
                style = f"C{colour}{'o' if len(losses) <= 30 else ''}-"
                ax.plot(np.arange(1, len(losses) + 1), losses, style, markersize=4, label=label)
        return as_loss_curves(ax, path, self.metrics, self.validation_metrics)

    def __repr__(self) -> str:
        last = {"loss": self.epoch_losses, "validation_loss": self.validation_losses}
        last |= self.metrics | {f"validation_{x}": y for x, y in self.validation_metrics.items()}
        shown = "".join(f", {name}={x[-1]:.4g}" for name, x in last.items() if len(x))
        return f"History(epochs={len(self.epoch_losses)}{shown})"


class Event(Strict):
    """Where learning stands when a callback is called."""

    _remedies: ClassVar = dict.fromkeys(["stop", "stop_training"], "Call `event.stop()`.")

    epoch: int
    """From 0, in this call of `learn`."""
    minibatch: int
    """From 0, in this epoch."""
    loss: float | None
    """Of the span that has just ended. Before a minibatch, that of the one before, if any."""
    history: History
    _stop: Callable[[], None]

    def __init__(
        self,
        epoch: int,
        minibatch: int,
        loss: float | None,
        history: History,
        stop: Callable[[], None],
    ) -> None:
        vars(self).update(epoch=epoch, minibatch=minibatch, loss=loss, history=history, _stop=stop)

    def stop(self) -> None:
        """End learning after the current minibatch."""
        self._stop()

    def __repr__(self) -> str:
        return f"Event(epoch={self.epoch}, minibatch={self.minibatch}, loss={self.loss})"
