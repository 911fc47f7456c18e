"""Means in which some terms count for more than others, or for nothing."""

from __future__ import annotations

from graphc import ops
from graphc.value import Value, with_recipes


class Mean(Value):
    """One example's loss, with the `total` and the `count` that it adds to a minibatch's mean.

    `kept` says which of its terms count, unless all do. If it `is_even`, all count alike.
    """

    __slots__ = ("count", "is_even", "kept", "total")

    def __init__(
        self, value: Value, total: Value, count: Value, kept: Value | None, *, is_even: bool = False
    ) -> None:
        super().__init__(value._node, value._model)
        with_recipes([self], lambda x: [x], value)
        self.total, self.count, self.kept, self.is_even = total, count, kept, is_even

    def with_value(self, value: Value) -> Mean:
        return Mean(value, self.total, self.count, self.kept, is_even=self.is_even)


def mean(terms: Value, kept: Value | None, weights: Value | None = None) -> Value:
    """Of the `kept` terms, which have been multiplied by any `weights`. Over nothing it is 0.

    A lone term is not divided, as that would undo its weight.
    """
    if kept is None and weights is None:
        return ops.mean(terms)
    counts = ops.ones(terms.shape) if weights is None else weights
    total, count = ops.sum(only(kept, terms)), ops.stop_gradient(ops.sum(only(kept, counts)))
    value = total / ops.where(count > 0, count, 1) if terms.ndim else total
    return Mean(value, total, count, kept)


def only(kept: Value | None, x: Value) -> Value:
    """`x`, with 0 for what is not kept."""
    return x if kept is None else ops.where(kept, x, 0)
