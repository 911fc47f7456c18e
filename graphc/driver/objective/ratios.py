"""Means over examples that need not count alike: a sum of totals over a sum of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphc.ir.elementwise import cast, eq
from graphc.ir.leaves import constant
from graphc.ir.node import Array, Node
from graphc.nn.means import Mean
from graphc.value import Value, node_in

_ONE = constant(1, "float")


class Ratio(NamedTuple):
    """What one example adds to the mean of a `metric`, or with none, of a term of the loss."""

    metric: str | None
    total: Node
    weight: Node


class Figures(NamedTuple):
    """The means of some spans of examples."""

    losses: Array
    metrics: dict[str, Array]


def rows_of(node: Node) -> Node | None:
    """The length of its ragged axis, if it has one."""
    return node.shape[0] if node.shape and isinstance(node.shape[0], Node) else None


def total_of(total: Node, rows: Node | None) -> Ratio:
    """A term whose mean is over `rows`, or else over examples."""
    return Ratio(None, total, _ONE if rows is None else cast(rows, "float"))


def ratio_of(metric: str | None, value: Value, rows: Node | None, *, by_rows: bool) -> Ratio:
    """For the `value` of an example that may have ragged `rows`.

    Fixed shapes, and rows if they go `by_rows`, are pooled as PyTorch pools a minibatch. Otherwise
    a sequence counts once, unless all that it holds is ignored.
    """
    node, is_by_row = value._node, by_rows and rows is not None
    if isinstance(value, Mean) and (is_by_row or not value.is_even):
        total, count = (cast(node_in(x, value._model), "float") for x in (value.total, value.count))
        if rows is None or by_rows:
            return Ratio(metric, total, count)
        return Ratio(metric, node, cast((count > 0) | eq(rows, 0), "float"))
    if by_rows and rows is not None:
        return Ratio(metric, node * cast(rows, "float"), cast(rows, "float"))
    return Ratio(metric, node, _ONE)


def unless_empty(ratio: Ratio, rows: Node | None) -> Ratio:
    """The same, except that a sequence without `rows` has no weight."""
    return ratio if rows is None else ratio._replace(weight=ratio.weight * cast(rows > 0, "float"))


def are_pooled(terms: Sequence[Ratio]) -> bool:
    """False if their means are plain ones over examples."""
    return any(term.weight is not _ONE for term in terms)


def same_layout(some: Sequence[Ratio], others: Sequence[Ratio]) -> bool:
    """Whether their sums may be added to each other."""
    return [x.metric for x in some] == [x.metric for x in others]


def figures(ratios: Sequence[Ratio], sums: Array, losses: Array) -> Figures:
    """From the totals and weights along the last axis of `sums`, and the plain mean `losses`.

    Where nothing counts, a term of the loss is 0 and a metric is NaN.
    """
    terms, metrics = [], {}
    for i, ratio in enumerate(ratios):
        total, count = sums[..., 2 * i], sums[..., 2 * i + 1]
        if ratio.metric is None:
            terms.append(total / np.where(count > 0, count, 1))
        else:
            metrics[ratio.metric] = total / np.where(count > 0, count, np.nan)
    return Figures(np.sum(terms, axis=0) if terms else losses, metrics)
