"""Reductions of the rows that share an index, as a graph network makes over each vertex's edges."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from graphc.ir.arrays import Reduction
from graphc.ir.indexed import put
from graphc.ir.node import Dim
from graphc.ir.rows import gather
from graphc.ops.arguments import listed, parse_dim
from graphc.ops.creation import ones_like
from graphc.ops.elementwise import astype, exp, maximum, stop_gradient, where
from graphc.ops.indexing import checked, integers
from graphc.ops.shapes import reshaped
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike, apply, asarray, promoted


class _Segments(NamedTuple):
    """A checked index, and the number of segments."""

    ids: Value
    size: Dim

    @classmethod
    def of(cls, call: str, values: Value, index: ValueLike, size: Any) -> _Segments:
        index, count = integers(index, f"the segments given to `{call}`"), parse_dim(size)
        if values._node.shape[: index.ndim] != index._node.shape:
            raise shape_error(
                f"`{call}` needs an index for each row, but got {listed([values, index])}",
                "The shape of `values` must start with that of `index`",
            )
        what = f"the index given to `{call}`"
        return cls(apply(lambda node: checked(node, count, what, wrap=False), index), count)

    def reduce(self, values: Value, kind: Reduction = "sum") -> Value:
        return apply(lambda x, index: put(x, [index], [self.size], kind), values, self.ids)

    def spread(self, by_segment: Value) -> Value:
        return apply(gather, by_segment, self.ids)

    def counts(self, like: Value) -> Value:
        """Each segment's number of rows, ready to broadcast against a result."""
        return reshaped(self.reduce(ones_like(self.ids)), [self.size, *[1] * (like.ndim - 1)])


def segment_sum(values: ValueLike, index: ValueLike, size: Any) -> Value:
    """`size` rows, of which row `k` is the sum of the rows of `values` whose index is `k`.

    `size` is an int or a ragged axis, such as `h.shape[0]`. Indices count from 0, in any order.
    """
    (x,) = promoted(values, at_least="int64")
    return _Segments.of("segment_sum", x, index, size).reduce(x)


def segment_mean(values: ValueLike, index: ValueLike, size: Any) -> Value:
    """As `segment_sum`, with the mean. An empty segment gives 0."""
    (x,) = promoted(values, at_least="float")
    segments = _Segments.of("segment_mean", x, index, size)
    totals = segments.reduce(x)
    return totals / astype(maximum(segments.counts(totals), 1), totals._node.dtype)


def segment_max(values: ValueLike, index: ValueLike, size: Any) -> Value:
    """As `segment_sum`, with the largest. Ties share the gradient. An empty segment gives 0."""
    given = asarray(values)
    (x,) = promoted(given, at_least="int64")
    segments = _Segments.of("segment_max", x, index, size)
    largest = segments.reduce(x, "max")
    result = where(segments.counts(largest) > 0, largest, 0)
    return astype(result, bool) if given.dtype == bool else result


def segment_softmax(values: ValueLike, index: ValueLike, size: Any) -> Value:
    """`exp(values)`, scaled to sum to 1 over the rows that share an index. Of -inf alone, NaN."""
    (x,) = promoted(values, at_least="float")
    segments = _Segments.of("segment_softmax", x, index, size)
    peak = segments.reduce(stop_gradient(x), "max")
    weights = exp(x - segments.spread(where(peak == -math.inf, 0, peak)))
    total = segments.spread(segments.reduce(weights))
    # The NaN comes last, so that it spoils no gradient where the caller masks it.
    return where(total == 0, math.nan, weights / where(total == 0, 1, total))
