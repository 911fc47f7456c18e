"""Ops that rearrange and join values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from graphc.ir import arrays
from graphc.ir.arrays import fixed_size, replaced
from graphc.ir.indexed import put
from graphc.ir.leaves import as_node, iota
from graphc.ir.node import ELEMENTWISE, Dim, Node, Shape
from graphc.ops.arguments import (
    as_tuple,
    common_shape,
    is_integer,
    listed,
    parse_axes,
    parse_axis,
    parse_dim,
    parse_shape,
)
from graphc.ops.slicing import moved
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import (
    can_reshape,
    format_shape,
    joined_length,
    mismatch_remedy,
    ragged_axes,
)
from graphc.value import Axes, Value, ValueLike, apply, asarray, describe, promoted


def reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    """`reshape`, to a shape that the caller answers for."""
    return apply(lambda node: arrays.reshape(node, shape), x)


def reshape(x: ValueLike, shape: Any) -> Value:
    """The elements of `x` in another shape. One size may be -1, also for a ragged axis."""
    x, sizes = asarray(x), as_tuple(shape)
    old = x._node.shape
    new: Shape = tuple(-1 if is_integer(size) and size == -1 else parse_dim(size) for size in sizes)
    wanted = format_shape(new)
    if new.count(-1) == 1:
        unknown = new.index(-1)
        known = fixed_size(replaced(new, unknown, 1))
        guesses: list[Dim] = [*ragged_axes(old), *([fixed_size(old) // known] if known else [])]
        shapes = (replaced(new, unknown, guess) for guess in guesses)
        new = next((shape for shape in shapes if can_reshape(old, shape)), new)
    if -1 in new or not can_reshape(old, new):
        raise shape_error(
            f"cannot reshape {describe(x)} to {wanted}",
            "A ragged axis stays whole and in its place; reshape the axes beside it"
            if ragged_axes(old + new)
            else f"The new shape must hold {fixed_size(old)} elements, with one -1 at most",
        )
    return reshaped(x, new)


def expand_dims(x: ValueLike, axis: int | Sequence[int]) -> Value:
    """`x` with axes of size 1 at these places."""
    x = asarray(x)
    shape = list(x._node.shape)
    for place in sorted(parse_axes(x, axis, added=len(as_tuple(axis)))):
        shape.insert(place, 1)
    return reshaped(x, shape)


def squeeze(x: ValueLike, axis: Axes = None) -> Value:
    """`x` without these axes of size 1, or without all such. Ragged axes stay."""
    x = asarray(x)
    shape, axes = x._node.shape, parse_axes(x, axis)
    if axis is not None and any(shape[a] != 1 for a in axes):
        raise shape_error(f"cannot squeeze axis {axis} of {describe(x)}", "Its size must be 1")
    return reshaped(x, [dim for a, dim in enumerate(shape) if dim != 1 or a not in axes])


def transpose(x: ValueLike, axes: Axes = None) -> Value:
    """`x` with its axes in this order, by default reversed."""
    x = asarray(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else parse_axes(x, axes)
    if len(order) != x.ndim:
        raise shape_error(f"cannot transpose {describe(x)} to {axes}", "Give every axis once")
    return apply(lambda node: arrays.transpose(node, order), x)


def broadcast_to(x: ValueLike, shape: Any) -> Value:
    """`x` repeated to fill a shape."""
    x, new = asarray(x), parse_shape(shape)
    if common_shape("broadcast", [x, Value(arrays.full(new, 0, x._node.dtype), x._model)]) != new:
        raise shape_error(
            f"cannot broadcast {describe(x)} to {format_shape(new)}", "Only axes of size 1 grow"
        )
    return apply(lambda node: arrays.broadcast(node, new), x)


def _parts(verb: str, values: Iterable[ValueLike]) -> list[Value]:
    parts = promoted(*values)
    if not parts:
        raise shape_error(f"there is nothing to {verb}", "Give at least one value")
    if any(part.ndim != parts[0].ndim for part in parts):
        raise shape_error(
            f"cannot {verb} {listed(parts)}", "They need equally many axes; `x[None]` adds one"
        )
    return parts


def _require_agreement(verb: str, parts: list[Value], free_axis: int | None) -> None:
    for part in parts[1:]:
        for axis, (a, b) in enumerate(zip(parts[0]._node.shape, part._node.shape, strict=True)):
            if a != b and axis != free_axis:
                problem = f"cannot {verb} {listed([parts[0], part])}"
                raise shape_error(problem, mismatch_remedy(a, b))


def concat(values: Iterable[ValueLike], axis: int = 0) -> Value:
    """The values joined along an axis. If it is ragged in any, it is as long as all together."""
    parts = _parts("concat", values)
    along = parse_axis(parts[0], axis)
    _require_agreement("concat", parts, along)
    return apply(lambda *nodes: _joined(nodes, along), *parts)


def _joined(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    sizes = [part.shape[axis] for part in parts]
    if len(parts) == 1 or not ragged_axes(sizes):
        return arrays.concat(parts, axis)

    def in_place(number: int) -> Node:
        rows = captured(iota(sizes[number])) + captured(as_node(joined_length(sizes[:number])))
        return put(moved(parts[number], axis, 0), [rows], [joined_length(sizes)])

    add = ELEMENTWISE["or" if parts[0].dtype == "bool" else "add"]
    return moved(reduce(add, map(in_place, range(len(parts)))), 0, axis)


def stack(values: Iterable[ValueLike], axis: int = 0) -> Value:
    """Values of one shape, joined along a new axis."""
    parts = _parts("stack", values)
    _require_agreement("stack", parts, None)
    return concat([expand_dims(part, axis) for part in parts], axis)
