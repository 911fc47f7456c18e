"""What a population's `learn` returns, and what its callbacks receive."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, overload

import numpy as np

from graphc.attributes import Strict
from graphc.data.dataset import Results
from graphc.ir.node import Array
from graphc.learning.history import Event, History, extend_all
from graphc.learning.plots import as_loss_curves, new_axes
from graphc.populations.members import chosen_members
from graphc.tables import import_pandas

_MOST_CURVES = 1000
"""More would only darken a plot, and slowly."""


class Curves:
    """A series of numbers for each member, which are only ever added to."""

    def __init__(self, size: int) -> None:
        self._buffer, self.lengths = np.empty((size, 0)), np.zeros(size, np.int64)

    def extend(self, members: Array, values: Array, kept: Array | None = None) -> None:
        """A row for each member, of which only what is `kept` counts. It may be taken over."""
        size, room = self._buffer.shape
        if not room and len(members) == size and kept is None:
            self._buffer, self.lengths = values, np.full(size, values.shape[1])
            return
        starts = self.lengths[members]
        stops = starts + (values.shape[1] if kept is None else kept.sum(axis=1))
        if stops.max(initial=0) > room:
            # In the values' own order, which need not be by member: to transpose them is slow.
            grown = np.empty_like(values, shape=(size, max(stops.max(), 2 * room)))
            grown[:, :room] = self._buffer
            self._buffer = grown
        if kept is None and len(members) and (starts == starts[0]).all():
            chosen = slice(None) if len(members) == size else members
            self._buffer[chosen, starts[0] : stops[0]] = values
        else:
            kept = np.ones(values.shape, bool) if kept is None else kept
            places = (starts[:, None] + kept.cumsum(axis=1) - 1)[kept]
            self._buffer[np.repeat(members, stops - starts), places] = values[kept]
        self.lengths[members] = stops

    def of(self, member: int) -> Array:
        return self._buffer[member, : self.lengths.item(member)]

    def padded(self) -> Array:
        """A row for each member, with NaN after its end."""
        numbers = self._buffer[:, : self.lengths.max()]
        return np.where(np.arange(numbers.shape[1]) < self.lengths[:, None], numbers, np.nan)


class Histories(Strict, Sequence[History]):
    """The `History` of each member in one call of `learn`."""

    def __init__(self, size: int, batched: bool, steps_a_loss: int) -> None:
        self._losses, self._epoch_losses, self._validation_losses = (Curves(size) for _ in range(3))
        self._metrics: dict[str, Curves] = {}
        self._validation_metrics: dict[str, Curves] = {}
        self._diverged = np.zeros(size, bool)
        self._batched, self._steps_a_loss = batched, steps_a_loss
        self._retained: dict[int, History] = {}
        """By member, a history of just what is retained for each example."""

    @property
    def diverged(self) -> Array:
        """For each member, whether it stopped because a loss or a weight was not finite."""
        return self._diverged.copy()

    @property
    def epoch_losses(self) -> Array:
        """`(members, epochs)`, with NaN for the epochs after a member has stopped."""
        return self._epoch_losses.padded()

    @property
    def validation_losses(self) -> Array:
        """`(members, epochs)`, with NaN for the epochs after a member has stopped."""
        return self._validation_losses.padded()

    @property
    def metrics(self) -> dict[str, Array]:
        """By name, as `epoch_losses`."""
        return {name: curves.padded() for name, curves in self._metrics.items()}

    @property
    def validation_metrics(self) -> dict[str, Array]:
        """By name, as `validation_losses`."""
        return {name: curves.padded() for name, curves in self._validation_metrics.items()}

    def __len__(self) -> int:
        return len(self._diverged)

    @overload
    def __getitem__(self, index: int) -> History: ...
    @overload
    def __getitem__(self, index: slice | Array) -> list[History]: ...
    def __getitem__(self, index: Any) -> History | list[History]:
        chosen = chosen_members(index, len(self))
        if isinstance(chosen, int):
            return MemberHistory(self, chosen)
        return [MemberHistory(self, member) for member in chosen.tolist()]

    def __iter__(self) -> Iterator[History]:
        return map(MemberHistory, itertools.repeat(self), range(len(self)))

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draw the members' curves, their median, and the band that holds the middle half of them.

        It returns the matplotlib axes, and `path` saves the figure. Of more than 1,000 members,
        1,000 have their own curves. Metrics are drawn as medians.
        """
        ax = new_axes() if ax is None else ax
        curves = {"training": self.epoch_losses, "validation": self.validation_losses}
        for number, (label, losses) in enumerate(curves.items()):
            if not losses.shape[1]:
                continue
            epochs, colour = np.arange(1, losses.shape[1] + 1), f"C{number}"
            shown = losses[:: -(-len(losses) // _MOST_CURVES)]
            style = {"color": colour, "marker": "o" if len(epochs) == 1 else "", "markersize": 4}
            ax.plot(epochs, shown.T, alpha=min(0.5, len(shown) ** -0.5), linewidth=0.6, **style)
            low, median, high = np.nanpercentile(losses, (25, 50, 75), axis=0)
            band = f"{label}, middle half"
            ax.fill_between(epochs, low, high, color=colour, alpha=0.3, linewidth=0, label=band)
            ax.plot(epochs, median, linewidth=2, label=f"{label}, median", **style)
        return as_loss_curves(ax, path, _medians(self.metrics), _medians(self.validation_metrics))

    def to_frame(self) -> Any:
        """A pandas frame with a row for each member's each epoch, both numbered from 0.

        Its columns are `member`, `epoch`, `loss`, `validation_loss` if any, the same for each
        metric, and `diverged`.
        """
        pandas = import_pandas("to_frame")
        lengths = self._epoch_losses.lengths
        members, epochs = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        curves = {"loss": self.epoch_losses}
        if self._validation_losses.lengths.any():
            curves["validation_loss"] = self.validation_losses
        curves |= self.metrics | {f"validation_{x}": y for x, y in self.validation_metrics.items()}
        columns = {"member": members, "epoch": epochs}
        for name, curve in curves.items():
            missing = [(0, 0), (0, lengths.max() - curve.shape[1])]
            columns[name] = np.pad(curve, missing, constant_values=np.nan)[members, epochs]
        return pandas.DataFrame(columns | {"diverged": self._diverged[members]})

    def __repr__(self) -> str:
        lengths = self._epoch_losses.lengths
        last = [self._epoch_losses.of(i)[-1] for i in np.flatnonzero(lengths)]
        loss = f", median_loss={np.median(last):.4g}" if last else ""
        counts = f"members={len(self)}, epochs={lengths.max()}, diverged={self._diverged.sum()}"
        return f"Histories({counts}{loss})"


def _medians(metrics: dict[str, Array]) -> dict[str, Array]:
    """Each epoch's, over the members who have one."""
    return {
        name: np.array([np.median(x[x == x]) if (x == x).any() else np.nan for x in curves.T])
        for name, curves in metrics.items()
    }


class MemberHistory(History):
    """One member's part of `Histories`. It holds nothing itself, so thousands are quick to list."""

    _source: tuple[Histories, int]

    def __init__(self, histories: Histories, member: int) -> None:
        self.__dict__["_source"] = histories, member

    @property
    def _retained(self) -> History:
        histories, member = self._source
        return histories._retained.get(member) or History(histories._batched)

    @property
    def losses(self) -> Array:
        histories, member = self._source
        losses, span = histories._losses.of(member), histories._steps_a_loss
        if span > 1:
            losses = losses[: len(losses) // span * span].reshape(-1, span)
            losses = losses.mean(axis=1, dtype=np.float64)
        return losses if len(losses) else self._retained.losses

    @property
    def epoch_losses(self) -> Array:
        histories, member = self._source
        return histories._epoch_losses.of(member)

    @property
    def validation_losses(self) -> Array:
        histories, member = self._source
        return histories._validation_losses.of(member)

    @property
    def metrics(self) -> dict[str, Array]:
        histories, member = self._source
        return {name: curves.of(member) for name, curves in histories._metrics.items()}

    @property
    def validation_metrics(self) -> dict[str, Array]:
        histories, member = self._source
        return {name: curves.of(member) for name, curves in histories._validation_metrics.items()}

    @property
    def outputs(self) -> Results:
        return self._retained.outputs

    @property
    def targets(self) -> Results:
        return self._retained.targets

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain `History`, without the other members."""
        history, retained = History(self._source[0]._batched), self._retained
        vars(history).update(_outputs=retained._outputs, _targets=retained._targets)
        history._losses.extend(self.losses)
        history._epoch_losses.extend(self.epoch_losses)
        history._validation_losses.extend(self.validation_losses)
        extend_all(history._metrics, self.metrics)
        extend_all(history._validation_metrics, self.validation_metrics)
        return History, (), vars(history)


class MemberEvent(Strict):
    """Where a population's learning stands when a callback is called."""

    _remedies: ClassVar = Event._remedies

    epoch: int
    """From 0, in this call of `learn`."""
    minibatch: int
    """From 0, in this epoch."""
    loss: Array
    """By member, of the span that has just ended. It is NaN for one who had no part in that."""
    history: Histories
    _stopping: Array

    def __init__(
        self, epoch: int, minibatch: int, loss: Array, history: Histories, stopping: Array
    ) -> None:
        vars(self).update(epoch=epoch, minibatch=minibatch, loss=loss, history=history)
        self._stopping = stopping

    def stop(self, members: Any = None) -> None:
        """End learning after the current minibatch: for all, or for these indices or this mask."""
        chosen = slice(None) if members is None else members
        self._stopping[chosen_members(chosen, len(self._stopping))] = True

    def __repr__(self) -> str:
        return f"MemberEvent(epoch={self.epoch}, minibatch={self.minibatch}, loss={self.loss})"
