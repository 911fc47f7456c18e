"""Episodic memory, made of ordinary ops and an `update`."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from graphc import ops
from graphc.arguments import whole, within
from graphc.errors import InputError
from graphc.nn.layer import Layer
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, asarray, describe

_SMALLEST_NORM = 1e-12


class EpisodicMemory(Layer):
    """Retrieves stored examples by their likeness to a query, and stores each new one.

    `fields` gives each field's size. Those in `weights` are keys; the others are only stored. A
    slot's score is `gain` times the weighted mean of its keys' cosines with the query, or without
    `normalize` of their dot products. Slots whose score is within `threshold` of 0 are masked, and
    a softmax over the rest weighs what is retrieved. Storing fades every slot by `decay` and
    overwrites the weakest.
    """

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, int],
        weights: Mapping[str, float | None],
        gain: float = 1.0,
        threshold: float = 0.0,
        decay: float = 0.0,
        normalize: bool = True,
    ) -> None:
        self.capacity = whole("capacity", capacity, 1)
        if not isinstance(fields, Mapping) or not isinstance(weights, Mapping) or "store" in fields:
            raise InputError('`fields` and `weights` are dicts by name, and no field is "store".')
        self.fields = {name: whole(f"fields[{name!r}]", n) for name, n in fields.items()}
        if unknown := [name for name in weights if name not in fields]:
            raise InputError(f"`weights` names {unknown}, but the fields are {list(fields)}.")
        keys = {
            name: within(f"weights[{name!r}]", weight, 0, math.inf)
            for name, weight in weights.items()
            if weight is not None
        }
        if not 0 < sum(keys.values()) < math.inf:
            raise InputError("`weights` must give at least one field a finite weight above 0.")
        self.weights = {name: w / sum(keys.values()) for name, w in keys.items() if w}
        self.gain = within("gain", gain, -math.inf, math.inf)
        self.threshold = within("threshold", threshold, -math.inf, math.inf)
        self.decay = within("decay", decay, 0, 1)
        self.normalize = normalize

    def build(self) -> None:
        check_size((self.capacity, max(self.fields.values())))
        self._slots = {
            name: self.state(name, np.zeros((self.capacity, size)))
            for name, size in self.fields.items()
        }

    def forward(self, /, *, store: bool = True, **fields: ValueLike) -> dict[str, Value]:
        """What is retrieved, by field. With `store=False` it only queries, and needs only keys."""
        given = self._checked(fields, needed=self.fields if store else self.weights)
        terms = [
            (self.gain * weight) * self._likeness(self._slots[name], given[name])
            for name, weight in self.weights.items()
        ]
        shares = softmax_beyond(sum(terms[1:], terms[0]), self.threshold)
        if store:
            self.update(self._slots, self._stored, given)
        return {name: shares @ slots for name, slots in self._slots.items()}

    def _checked(
        self, fields: Mapping[str, ValueLike], needed: Mapping[str, object]
    ) -> dict[str, Value]:
        if not needed.keys() <= fields.keys() <= self.fields.keys():
            raise InputError(
                f"{self._added_as!r} has the fields {list(self.fields)} and here needs "
                f"{list(needed)}, but was given {list(fields)}. With `store=False`, keys suffice."
            )
        given = {name: asarray(value) for name, value in fields.items()}
        for name, value in given.items():
            if value._node.shape != (self.fields[name],):
                raise shape_error(
                    f"the field `{name}` of `{self._added_as}` is [{self.fields[name]}], "
                    f"not {describe(value)}",
                    "Give one vector for each field",
                )
        return given

    def _likeness(self, slots: Value, query: Value) -> Value:
        return slots @ (query / _norm(query)) / _norm(slots) if self.normalize else slots @ query

    def _stored(self, slots: dict[str, Value], given: dict[str, Value]) -> dict[str, Value]:
        first, *others = (ops.sqrt(ops.sum(rows * rows, -1)) for rows in slots.values())
        weakest = (ops.arange(self.capacity) == ops.argmin(sum(others, first)))[:, None]
        return {
            name: ops.where(weakest, given[name], rows * (1 - self.decay))
            for name, rows in slots.items()
        }


def softmax_beyond(scores: Value, threshold: float) -> Value:
    """A softmax in which the scores within `threshold` of 0 get no share."""
    masked = ops.abs(scores) <= threshold
    hidden = ops.where(ops.all(masked), 0.0, -math.inf)  # a softmax of -inf alone would be NaN
    return ops.where(masked, 0.0, ops.softmax(ops.where(masked, hidden, scores)))


def _norm(x: Value) -> Value:
    """Floored before the root, whose slope at 0 is infinite."""
    return ops.sqrt(ops.maximum(ops.sum(x * x, -1), _SMALLEST_NORM**2))
