"""NumPy's indexing. An index is checked while composing if it can be, and else for each example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import arrays
from graphc.ir.elementwise import broadcast_shapes, cast, eq, ne, where
from graphc.ir.example import Checked, Named
from graphc.ir.indexed import take
from graphc.ir.leaves import Constant, Placeholder, as_node, constant, iota
from graphc.ir.node import Dim, Node
from graphc.ir.rows import gather
from graphc.ops.arguments import common_shape, parse_dim
from graphc.ops.elementwise import astype
from graphc.ops.shapes import reshaped
from graphc.ops.slicing import moved, sliced
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured, uncaptured
from graphc.value import Value, ValueLike, apply, asarray, describe

_MASKED = 64
"""Elements. Along a longer axis, to look at them all costs more than to fetch one."""


def checked(index: Node, size: Dim, what: str, *, wrap: bool) -> Node:
    """`index`, known to lie in `range(size)`. With `wrap` it may count from the end."""
    if not isinstance(index.op, Constant) or not isinstance(size, int):
        # Captured, so that a check in a branch that is not taken cannot fail.
        return Checked(what, wrap)(captured(index, even_constant=True), captured(as_node(size)))
    rows, lowest = index.op.array, -size if wrap else 0
    outside = rows[(rows < lowest) | (rows >= size)]
    if outside.size:
        raise shape_error(
            f"{what} is {outside[0]}, out of range for size {size}",
            f"It must be at least {lowest} and below {size}",
        )
    return constant(np.where(rows < 0, rows + size, rows), "int64")


def integers(x: ValueLike, role: str) -> Value:
    x = asarray(x)
    if x._node.dtype != "int64":
        raise shape_error(
            f"{role} must be integers, not {describe(x)}",
            "A mask would make the shape depend on the data; use `gx.where`"
            if x.dtype == bool
            else 'Declare the input with `dtype="int64"`, or use `gx.astype(x, "int64")`',
        )
    return x


def one_hot(x: ValueLike, num_classes: int, dtype: Any = None) -> Value:
    """Floats with a new last axis: 1 at each index and 0 elsewhere. Indices count from 0."""
    size = parse_dim(num_classes)
    index = apply(
        lambda node: checked(node, size, "the index given to `one_hot`", wrap=False),
        integers(x, "the classes given to `one_hot`"),
    )
    return astype(reshaped(index, [*index._node.shape, 1]) == Value(iota(size), None), dtype)


class Key(NamedTuple):
    """What stands between the brackets of `x[key]`."""

    items: list[Any]
    """None for each new axis, and a slice or an integer `Value` for each axis of `x`."""
    places: list[int]
    """Which of the items are values."""
    target: int
    """Where the axes of those values stand in the result."""

    @property
    def indices(self) -> list[Value]:
        return [self.items[place] for place in self.places]

    def with_new_axes(self, x: Node) -> Node:
        dims = iter(x.shape)
        return arrays.reshape(x, [1 if item is None else next(dims) for item in self.items])


def parse_key(x: Value, key: Any) -> Key:
    given = key if isinstance(key, tuple) else (key,)
    items = _one_for_each_axis(x, given)
    places = [place for place, item in enumerate(items) if isinstance(item, Value)]
    if places:
        common_shape("index by", [items[place] for place in places])
    # As in NumPy, the indices' axes replace the indexed ones if those are neighbours, else lead.
    spots = [spot for spot, item in enumerate(given) if not _is_basic(item)]
    return Key(items, places, places[0] if spots and spots[-1] - spots[0] < len(spots) else 0)


def getitem(x: Value, key: Any) -> Value:
    """`x[key]`."""
    items, places, target = parsed = parse_key(x, key)
    what = naming(x._node)

    def build(node: Node, *index_nodes: Node) -> Node:
        node = parsed.with_new_axes(node)
        by_place = {
            place: checked(index, node.shape[place], what, wrap=True)
            for place, index in zip(places, index_nodes, strict=True)
        }
        node, by_place = _neighbours_joined(node, by_place)
        pending: list[tuple[int, Node]] = []  # arrays of indices, by axis from the end
        for axis, item in reversed(list(enumerate(items))):
            if isinstance(item, slice):
                node = sliced(node, axis, item)
            elif axis in by_place:
                index = by_place[axis]
                if index.shape:
                    pending.insert(0, (axis - node.rank, index))
                else:
                    node = _row(node, axis, index)
        return _picked(node, pending, target) if pending else node

    return apply(build, x, *parsed.indices)


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _one_for_each_axis(x: Value, given: Sequence[Any]) -> list[Any]:
    items: list[Any] = []
    masks: dict[int, tuple[int, ...]] = {}  # the shape of each constant mask, by its first item
    for item in given:
        if _is_basic(item):
            items.append(item)
            continue
        index = asarray(np.zeros(0, np.int64) if isinstance(item, list) and not item else item)
        if isinstance(mask := index._node.op, Constant) and mask.dtype == "bool" and mask.shape:
            masks[len(items)] = mask.shape
            items += [asarray(rows) for rows in np.nonzero(mask.array)]
        else:
            items.append(integers(index, "indices"))

    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise shape_error(
            f"too many indices for {describe(x)}",
            "Give at most one for each axis of one example, and one `...`",
        )
    for place, shape in masks.items():
        axis = sum(spare if item is ... else item is not None for item in items[:place])
        if x._node.shape[axis : axis + len(shape)] != shape:
            raise shape_error(
                f"a mask of shape {list(shape)} does not fit axis {axis} of {describe(x)}",
                "It needs one entry for each element; on a ragged axis use `gx.where`",
            )
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[slice(None)] * spare, *items[gap + 1 :]]


def naming(x: Node) -> str:
    x = uncaptured(x)
    if isinstance(x.op, Named | Placeholder):
        return f"the index into `{x.op.name.removeprefix('input:')}`"
    return "an index"


def _neighbours_joined(x: Node, indices: Mapping[int, Node]) -> tuple[Node, dict[int, Node]]:
    """Adjacent fixed axes become one, so that a single gather finds an element of them all.

    Axes of size 1 keep their places. A constant scalar is left alone, as it makes a free slice.
    """
    shape, joined = list(x.shape), dict(indices)
    looked_up = [axis for axis, i in indices.items() if i.shape or not isinstance(i.op, Constant)]
    for axis in reversed(looked_up):
        sizes = shape[axis - 1 : axis + 1]
        if axis - 1 in looked_up and all(isinstance(size, int) and size for size in sizes):
            joined[axis - 1] = joined[axis - 1] * shape[axis] + joined[axis]
            joined[axis] = constant(0, "int64")
            shape[axis - 1 : axis + 1] = arrays.fixed_size(sizes), 1
    return arrays.reshape(x, shape), joined


def _row(x: Node, axis: int, index: Node) -> Node:
    if isinstance(index.op, Constant):
        row = int(index.op.array)
        rest = x.shape[:axis] + x.shape[axis + 1 :]
        return arrays.reshape(arrays.slice_axis(x, axis, row, row + 1), rest)
    return gather(moved(x, axis, 0), index)


def _picked(x: Node, indices: Sequence[tuple[int, Node]], target: int) -> Node:
    """Index several axes at once. If all but the first are short, those are masked instead."""
    axes = [x.rank + axis for axis, _ in indices]
    x = arrays.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    shape = broadcast_shapes(index.shape for _, index in indices)
    if not all(isinstance(size, int) and size <= _MASKED for size in x.shape[1 : len(axes)]):
        return moved(take(x, [index for _, index in indices]), 0, target, len(shape))
    x = gather(x, arrays.broadcast(indices[0][1], shape))
    for _, index in indices[1:]:
        size, *rest = x.shape[len(shape) :]
        ones = [1] * len(rest)
        choices = arrays.reshape(captured(iota(size)), [size, *ones])
        chosen = eq(arrays.reshape(index, [*index.shape, 1, *ones]), choices)
        numbers = cast(x, "int64") if x.dtype == "bool" else x
        total = arrays.reduce(where(chosen, numbers, 0), "sum", [len(shape)])
        x = ne(total, 0) if x.dtype == "bool" else total
    return moved(x, 0, target, len(shape))
