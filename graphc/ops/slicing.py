"""Slices of fixed and ragged axes. Each example keeps the rows that NumPy's slice would."""

from __future__ import annotations

import numpy as np

from graphc.ir.arrays import slice_axis, transpose
from graphc.ir.elementwise import floordiv, maximum, minimum
from graphc.ir.leaves import constant, iota
from graphc.ir.node import Dim, Node
from graphc.ir.rows import gather
from graphc.limits import MAX_ELEMENTS
from graphc.ops.arguments import is_integer
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import shortened


def moved(x: Node, source: int, target: int, count: int = 1) -> Node:
    """`x` with `count` neighbouring axes moved."""
    block = range(source, source + count)
    others = [axis for axis in range(x.rank) if axis not in block]
    return transpose(x, [*others[:target], *block, *others[target:]])


def sliced(x: Node, axis: int, part: slice) -> Node:
    bounds = part.start, part.stop, part.step
    if not all(bound is None or is_integer(bound) for bound in bounds):
        raise shape_error(
            "the bounds of a slice must be Python ints",
            "Take a window with `x[start + gx.arange(size)]`, a row for each of `y`'s with "
            "`x[gx.arange(gx.length(y))]`, or mask with `gx.where`",
        )
    if part.step == 0:
        raise shape_error("a slice cannot step by 0", "Give another step")
    start, stop, step = (
        None if bound is None else max(-MAX_ELEMENTS, min(int(bound), MAX_ELEMENTS))
        for bound in bounds
    )
    size = x.shape[axis]
    if isinstance(size, int):
        rows = range(size)[start:stop:step]
        if rows.step == 1 or len(rows) < 2:
            first = rows[0] if rows else 0
            return slice_axis(x, axis, first, first + len(rows))
        index = constant(np.arange(rows.start, rows.stop, rows.step), "int64")
    elif not start and stop is None and step in (None, 1):
        return x
    else:
        index = captured(_ragged_rows(size, start, stop, step or 1))
    return moved(gather(moved(x, axis, 0), index), 0, axis)


def _ragged_rows(size: Node, start: int | None, stop: int | None, step: int) -> Node:
    if step < 0:  # the same slice of the reversed axis, in which row i is row ~i
        start, stop = (None if bound is None else ~bound for bound in (start, stop))
        return size - 1 - _ragged_rows(size, start, stop, -step)
    start = start or 0
    count = _count(size, start, stop)
    if step > 1 and isinstance(count, Node):
        count = floordiv(count + (step - 1), step)
    rows = iota(count) if step == 1 else iota(count) * step
    return rows + shortened(size, -start) if start < 0 else rows + start if start else rows


def _count(size: Node, start: int, stop: int | None) -> Dim:
    """Slices that are always equally long, as `x[1:]` and `x[:-1]` are, get the same node."""
    if stop is not None and stop >= 0:
        if start < 0:
            return maximum(minimum(size, stop) - shortened(size, -start), 0) if stop else 0
        return minimum(shortened(size, start), stop - start) if stop > start else 0
    tail = -(stop or 0)
    if start >= 0:
        return shortened(size, start + tail)
    return minimum(shortened(size, tail), -start - tail) if -start > tail else 0
