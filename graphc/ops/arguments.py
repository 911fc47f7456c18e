"""Reading the axes and shapes that ops are given."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

from graphc.ir.elementwise import broadcast_shapes, maximum
from graphc.ir.example import Capture, Named
from graphc.ir.graph import rewrite, walk
from graphc.ir.leaves import Constant, Placeholder, axis_size
from graphc.ir.node import Dim, Node, Shape
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import Axis, check_size, lowest_length, mismatch_remedy
from graphc.value import Axes, Value, describe


def is_integer(x: object) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def as_tuple(items: Any) -> tuple[Any, ...]:
    """One item stands for a tuple of one."""
    is_many = isinstance(items, tuple | list | range) or (
        isinstance(items, np.ndarray) and items.ndim == 1
    )
    return tuple(items) if is_many else (items,)


def parse_axis(x: Value, axis: Any, *, added: int = 0) -> int:
    """An axis of `x`, or of a value with `added` more, counted from 0."""
    rank = x.ndim + added
    if isinstance(axis, str) and not added and x.shape.count(axis) == 1:
        return x.shape.index(axis)
    if not is_integer(axis) or not -rank <= axis < rank:
        choice = f"Give an int from {-rank} to {rank - 1}" if rank else "A scalar has no axes"
        raise shape_error(
            f"{describe(x)} has no axis {axis!r}", f"{choice}; shapes describe one example"
        )
    return int(axis) % rank


def parse_axes(x: Value, axes: Axes, *, added: int = 0) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(x.ndim))
    parsed = tuple(parse_axis(x, axis, added=added) for axis in as_tuple(axes))
    if len(set(parsed)) < len(parsed):
        raise shape_error(f"the axes {axes} of {describe(x)} repeat", "Give each axis once")
    return parsed


def parse_dim(size: Any) -> Dim:
    """An int, a ragged axis from a shape or by name, or a value computed from `gx.length`."""
    if isinstance(size, Axis):
        return size._size
    if isinstance(size, str) and size:
        return axis_size(size)
    if isinstance(size, Value):
        return _length_of(size)
    if not is_integer(size) or size < 0:
        raise shape_error(
            f"{size!r} is not a size", "Give an int of 0 or more, or the name of a ragged axis"
        )
    return int(size)


def _length_of(size: Value) -> Dim:
    def unmarked(node: Node, operands: list[Node]) -> Node:
        return (
            operands[-1] if isinstance(node.op, Capture | Named) else node.with_operands(operands)
        )

    (node,) = rewrite([size._node], unmarked)
    lowest = lowest_length(node)
    if lowest is None:
        raise shape_error(
            f"a size cannot depend on the data in {describe(size)}",
            "Compute it from `gx.length` alone, or take the largest size and mask with `gx.where`",
        )
    if isinstance(node.op, Constant) or not any(
        isinstance(part.op, Placeholder) for part in walk([node])
    ):
        return max(lowest, 0)
    return node if lowest >= 0 else maximum(node, 0)


def parse_shape(shape: Any) -> Shape:
    parsed = tuple(parse_dim(size) for size in as_tuple(shape))
    check_size(parsed)
    return parsed


def listed(values: Iterable[Value]) -> str:
    *others, last = map(describe, values)
    return f"{', '.join(others)} and {last}" if others else last


def common_shape(verb: str, values: Iterable[Value], shapes: Iterable[Shape] = ()) -> Shape:
    """What the values' shapes, or these parts of them, broadcast to."""
    values = list(values)
    shapes = list(shapes) or [value._node.shape for value in values]
    for dims in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        sizes = [dim for dim in dict.fromkeys(dims) if dim != 1]
        if len(sizes) > 1:
            raise shape_error(f"cannot {verb} {listed(values)}", mismatch_remedy(*sizes[:2]))
    return broadcast_shapes(shapes)
