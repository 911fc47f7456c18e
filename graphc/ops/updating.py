"""`x.at[index]`: copies of a value in which the indexed elements are changed."""

from __future__ import annotations

from typing import Any

from graphc.ir import arrays
from graphc.ir.elementwise import broadcast_shapes, eq, where
from graphc.ir.indexed import put, take
from graphc.ir.leaves import as_node, constant, iota
from graphc.ir.node import ELEMENTWISE, Node
from graphc.ops.arguments import listed
from graphc.ops.indexing import Key, checked, getitem, naming, parse_key
from graphc.ops.shapes import broadcast_to, reshaped
from graphc.ops.slicing import moved, sliced
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.value import Value, ValueLike, apply, asarray, promoted


class At:
    """What `x.at` gives. Index it as `x` itself, then call `add` or `set`."""

    def __init__(self, x: Value) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Selection:
        return Selection(self._x, key)


class Selection:
    """The elements `x[key]`. New values broadcast to their shape, and promote as in a sum."""

    def __init__(self, x: Value, key: Any) -> None:
        self._x, self._key, self._selected = x, parse_key(x, key), getitem(x, key)

    def add(self, values: ValueLike) -> Value:
        """A copy of `x` with `values` added. An index that repeats gets the sum of its values."""
        return self._changed(values, replaces=False)

    def set(self, values: ValueLike) -> Value:
        """A copy of `x` with `values` in place. An index that repeats gets its last value."""
        return self._changed(values, replaces=True)

    def _changed(self, values: ValueLike, *, replaces: bool) -> Value:
        shape, given = self._selected._node.shape, asarray(values)
        extra = max(given.ndim - len(shape), 0)
        own = given._node.shape
        pairs = zip(own[::-1], [*shape[::-1], *[1] * extra], strict=False)
        if any(size not in (1, wanted) for size, wanted in pairs):
            raise shape_error(
                f"the indexed elements and their new values are {listed([self._selected, given])}",
                "The values must broadcast to the shape of `x[index]`",
            )
        x, new = promoted(self._x, values)
        new = broadcast_to(reshaped(new, own[extra:]), self._selected.shape)
        key, what = self._key, naming(self._x._node)
        return apply(lambda *nodes: _changed(key, what, replaces, *nodes), x, new, *key.indices)


def _changed(key: Key, what: str, replaces: bool, old: Node, values: Node, *given: Node) -> Node:
    """The indexed axes go first, then those that are sliced, which get indices too."""
    x = key.with_new_axes(old)
    slices = [axis for axis in range(x.rank) if axis not in key.places]
    cut = [axis for axis in slices if key.items[axis] not in (None, slice(None))]
    whole = [axis for axis in slices if axis not in cut]
    indices = [
        checked(index, x.shape[axis], what, wrap=True)
        for axis, index in zip(key.places, given, strict=True)
    ]
    block = broadcast_shapes(index.shape for index in indices)
    values = moved(values, key.target, 0, len(block))
    places = [len(block) + slices.index(axis) for axis in cut + whole]
    values = arrays.transpose(values, [*range(len(block)), *places])
    for axis in cut:
        rows = sliced(captured(iota(x.shape[axis])), 0, key.items[axis])
        indices = [*(arrays.reshape(index, [*index.shape, 1]) for index in indices), rows]

    order = [*key.places, *cut, *whole]
    x = arrays.transpose(x, order)
    if replaces:
        x = _replaced(x, values, indices, len(block)) if indices else values
    else:
        sums = put(values, indices, x.shape[: len(indices)]) if indices else values
        x = ELEMENTWISE["or" if x.dtype == "bool" else "add"](x, sums)
    return arrays.reshape(arrays.transpose(x, list(map(order.index, range(x.rank)))), old.shape)


def _replaced(x: Node, values: Node, indices: list[Node], repeating: int) -> Node:
    """Two values may have one place only if they differ along the first `repeating` axes."""

    def widened(mask: Node, rank: int) -> Node:
        return arrays.reshape(mask, mask.shape + (1,) * (rank - mask.rank))

    shape, sizes = broadcast_shapes(index.shape for index in indices), x.shape[: len(indices)]
    turn = constant(0, "int64")
    for axis, size in enumerate(shape[:repeating]):
        turn = turn * captured(as_node(size)) + widened(captured(iota(size)), len(shape) - axis)
    last = put(arrays.broadcast(turn, shape), indices, sizes, "max")
    if repeating:
        values = where(widened(eq(take(last, indices), turn), values.rank), values, 0)
    return where(widened(last >= 0, x.rank), put(values, indices, sizes), x)
