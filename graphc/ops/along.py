"""Running sums, sorting, picking and padding along a fixed or ragged axis."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import InputError
from graphc.ir import arrays
from graphc.ir.along import Argsort, Cumsum
from graphc.ir.arrays import replaced
from graphc.ir.elementwise import maximum, minimum, mod
from graphc.ir.indexed import put, take
from graphc.ir.leaves import as_node, iota
from graphc.ir.node import Array, Dim, Node
from graphc.ir.rows import gather
from graphc.ops.arguments import common_shape, is_integer, listed, parse_axis
from graphc.ops.indexing import checked, integers
from graphc.ops.shapes import concat, reshape
from graphc.ops.slicing import moved
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import joined_length
from graphc.value import Value, ValueLike, apply, asarray, describe, promoted, retyped


def _line(x: ValueLike, axis: int | None) -> tuple[Value, int]:
    """The value and its axis. With None, that is the only axis of the flattened value."""
    x = asarray(x)
    return (reshape(x, -1), 0) if axis is None else (x, parse_axis(x, axis))


def cumsum(x: ValueLike, axis: int | None = None) -> Value:
    """The running sum along an axis, by default of the flattened `x`. Booleans are counted."""
    x, along = _line(x, axis)
    return apply(Cumsum(along, False), *promoted(x, at_least="int64"))


def argsort(x: ValueLike, axis: int | None = -1, *, descending: bool = False) -> Value:
    """The positions of the elements in sorted order. Ties keep their order, and NaN is largest."""
    x, along = _line(x, axis)
    return apply(Argsort(along, bool(descending)), *promoted(x, at_least="int64"))


def sort(x: ValueLike, axis: int | None = -1, *, descending: bool = False) -> Value:
    """The elements in the order of `argsort`."""
    x, along = _line(x, axis)
    order = argsort(x, along, descending=descending)
    return apply(lambda node, index: _taken(node, index, along), x, order)


class TopK(NamedTuple):
    values: Value
    indices: Value


def top_k(x: ValueLike, k: int, axis: int = -1) -> TopK:
    """The `k` largest elements, largest first, and their positions. Of a tie the first comes first.

    A ragged axis becomes a fixed one, so every example needs `k` rows.
    """
    x, along = _line(x, axis)
    size = x._node.shape[along]
    if not is_integer(k) or k < 0 or (isinstance(size, int) and k > size):
        raise shape_error(
            f"`top_k` cannot take {k!r} elements along axis {axis} of {describe(x)}",
            "`k` must be an int from 0 to the size of the axis",
        )

    def best(order: Node) -> Node:
        if isinstance(size, int):
            return arrays.slice_axis(order, along, 0, int(k))
        what = f"`k` = {k} in `top_k`, which needs as many rows of {describe(x)},"
        ranks = checked(iota(int(k)), size, what, wrap=False)
        return moved(gather(moved(order, along, 0), ranks), 0, along)

    indices = apply(best, argsort(x, along, descending=True))
    return TopK(apply(lambda node, index: _taken(node, index, along), x, indices), indices)


def take_along_axis(x: ValueLike, indices: ValueLike, axis: int | None = -1) -> Value:
    """From each line of `x` along an axis, the elements that that line of `indices` names."""
    (x, along), indices = _line(x, axis), integers(indices, "indices")
    if indices.ndim != x.ndim:
        raise shape_error(
            f"cannot take along an axis with {listed([x, indices])}", "They need equally many axes"
        )
    others = [replaced(value._node.shape, along, 1) for value in (x, indices)]
    common_shape("take along an axis with", [x, indices], others)
    size, what = x._node.shape[along], "the index given to `take_along_axis`"
    return apply(lambda node, i: _taken(node, checked(i, size, what, wrap=True), along), x, indices)


def _taken(x: Node, index: Node, axis: int) -> Node:
    places = [
        arrays.reshape(captured(iota(size)), [size, *[1] * (x.rank - 1 - own)])
        for own, size in enumerate(x.shape)
    ]
    return take(x, [*places[:axis], index, *places[axis + 1 :]])


def _mirrored(row: Node, period: Node, shift: int) -> Node:
    row = mod(row, maximum(period, 1))
    return minimum(row, period - shift - row)


_SOURCE_ROWS = {
    "edge": lambda row, size: maximum(minimum(row, size - 1), 0),
    "reflect": lambda row, size: _mirrored(row, 2 * size - 2, 0),
    "symmetric": lambda row, size: _mirrored(row, 2 * size, 1),
    "wrap": lambda row, size: mod(row, maximum(size, 1)),
}
"""By mode of `pad`: the row that stands for one that may lie outside the axis."""


def pad(x: ValueLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    """`x` with margins, as NumPy's. `pad_width` has a pair `(before, after)` for each axis.

    One pair or one int serves all axes. The modes are "constant", "edge", "reflect", "symmetric"
    and "wrap".
    """
    x = asarray(x)
    if mode != "constant" and mode not in _SOURCE_ROWS:
        choices = ", ".join(f'"{name}"' for name in ("constant", *_SOURCE_ROWS))
        raise InputError(f"the `mode` of `pad` is one of {choices}, not {mode!r}.")
    widths, fills = _pairs("pad_width", pad_width, x), _pairs("constant_values", constant_values, x)
    if not all(is_integer(width) and width >= 0 for pair in widths for width in pair):
        raise shape_error(
            f"cannot pad by {pad_width!r}",
            "Give ints of 0 or more, and slice to cut. For `n` rows of a ragged vector, write "
            "`gx.pad(x, (0, n))[gx.arange(n)]`",
        )
    if mode != "constant" and not all(_is_zero(fill) for pair in fills for fill in pair):
        raise InputError(f'`constant_values` is for the mode "constant", not {mode!r}.')
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _padded(x, axis, (int(before), int(after)), mode, fills[axis])
    return x


def _is_zero(fill: object) -> bool:
    return isinstance(fill, int | float) and fill == 0


def _pairs(name: str, given: Any, x: Value) -> list[list[Any]]:
    """What stands before and after each axis."""
    try:
        pairs: list[list[Any]] = np.broadcast_to(_objects(given), (x.ndim, 2)).tolist()
    except ValueError:
        raise shape_error(
            f"`{name}` is {given!r}, which does not fit {describe(x)}",
            "Give one number, one pair `(before, after)`, or a pair for each axis",
        ) from None
    return pairs


def _objects(given: Any) -> Array:
    """As `np.array(given, object)`, which would try to read a value's elements."""
    if isinstance(given, list | tuple) and given:
        return np.stack([_objects(part) for part in given])
    if isinstance(given, Value):
        return np.fromiter([given], object).reshape(())
    return np.array(given, object)


def _padded(x: Value, axis: int, widths: tuple[int, int], mode: str, fills: list[Any]) -> Value:
    shape, before = x._node.shape, widths[0]
    size = shape[axis]
    length: Dim = joined_length([size, *widths])

    def copied(node: Node) -> Node:
        rows = _SOURCE_ROWS[mode](captured(iota(length)) - before, captured(as_node(size)))
        what = f'the row that the mode "{mode}" of `pad` copies from an empty axis'
        return moved(gather(moved(node, axis, 0), checked(rows, size, what, wrap=False)), 0, axis)

    def shifted(node: Node) -> Node:
        return moved(put(moved(node, axis, 0), [captured(iota(size)) + before], [length]), 0, axis)

    def margin(width: int, fill: Any) -> Value:
        if x.dtype.kind == "i" and isinstance(fill, float) and not math.isfinite(fill):
            raise shape_error(
                f"cannot pad {describe(x)} with {fill}", "Give an int, or `gx.astype(x, float)`"
            )
        value = retyped(asarray(fill), x._node.dtype)
        if value.ndim:
            raise shape_error(f"cannot pad with {describe(value)}", "Give a scalar")
        return apply(lambda node: arrays.broadcast(node, replaced(shape, axis, width)), value)

    if mode != "constant":
        return apply(copied, x)
    if isinstance(size, Node) and all(map(_is_zero, fills)):
        return apply(shifted, x)
    first, last = map(margin, widths, fills)
    return concat([first, x, last], axis)
