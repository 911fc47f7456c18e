"""Ragged axes: how they are shown, which lengths are legal, and how shapes may change."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

import graphc  # for `graphc.asarray`, which is built on this module
from graphc.ir.arrays import filled_with, fixed_size
from graphc.ir.elementwise import Elementwise, is_a, maximum
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Placeholder, as_dim, as_node
from graphc.ir.node import Dim, Node, Shape
from graphc.ir.sliding import Unfold
from graphc.limits import MAX_ELEMENTS, MAX_RANK
from graphc.tracing.blame import shape_error, trace_error

# The ops that compute one length from others: how each is shown, and what it does.
_LENGTH_OPS: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "add": ("({} + {})", lambda a, b: a + b),
    "sub": ("({} - {})", lambda a, b: a - b),
    "mul": ("({} * {})", lambda a, b: a * b),
    "floordiv": ("({} // {})", lambda a, b: a // b),
    "maximum": ("max({}, {})", max),
    "minimum": ("min({}, {})", min),
}
_MOST_LENGTH_OPS = 1000
_LONGEST_DERIVED = 8 * MAX_ELEMENTS  # so that arithmetic on lengths never overflows


def _on_length(method: str) -> Any:
    def operator(axis: Axis, other: Any) -> Any:
        if type(other) is str:
            return getattr(str, method)(axis, other) if hasattr(str, method) else NotImplemented
        return getattr(graphc.asarray(axis), method)(other)

    return operator


class Axis(str):
    """A ragged axis in a value's shape. It equals its name, and in arithmetic it is its length."""

    _size: Node

    def __new__(cls, size: Node) -> Axis:
        axis = super().__new__(cls, _label(size))
        axis._size = size
        return axis

    __add__, __radd__ = _on_length("__add__"), _on_length("__radd__")
    __sub__, __rsub__ = _on_length("__sub__"), _on_length("__rsub__")
    __mul__, __rmul__ = _on_length("__mul__"), _on_length("__rmul__")
    __truediv__, __rtruediv__ = _on_length("__truediv__"), _on_length("__rtruediv__")
    __floordiv__, __rfloordiv__ = _on_length("__floordiv__"), _on_length("__rfloordiv__")
    __mod__, __pow__ = _on_length("__mod__"), _on_length("__pow__")
    __lt__, __le__ = _on_length("__lt__"), _on_length("__le__")
    __gt__, __ge__ = _on_length("__gt__"), _on_length("__ge__")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        meaning = str if ufunc in (np.equal, np.not_equal) else graphc.asarray
        meant = (meaning(x) if isinstance(x, Axis) else x for x in operands)
        return getattr(ufunc, method)(*meant, **options)

    def __index__(self) -> NoReturn:
        raise trace_error(
            f"the length of `{self}` differs between examples, so Python cannot count to it",
            "Use `gx.length(x)` for the length, or `gx.scan` to loop over the axis",
        )

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def _label(size: Node) -> str:
    labels: dict[Node, str] = {}
    for node in walk([size]):
        match node.op:
            case Placeholder(name=name):
                labels[node] = name
            case Constant():
                labels[node] = str(node.op.array)
            case Elementwise(name=name) if name in _LENGTH_OPS:
                parts = (labels[operand][:200] for operand in node.operands)
                labels[node] = _LENGTH_OPS[name][0].format(*parts)
            case _:
                labels[node] = "?"
    return labels[size]


def public_shape(shape: Shape) -> tuple[int | Axis, ...]:
    return tuple(dim if isinstance(dim, int) else Axis(dim) for dim in shape)


def format_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, public_shape(shape)))}]"


def ragged_axes(shape: Iterable[Dim]) -> list[Node]:
    return [dim for dim in shape if isinstance(dim, Node)]


def lowest_length(size: Node) -> int | None:
    """A lower bound on `size`, or None unless it is modest arithmetic on axes' lengths alone."""
    bounds: dict[Node, tuple[int, int]] = {}
    for node in walk([size]):
        if node.type != ("int64", ()) or len(bounds) > _MOST_LENGTH_OPS:
            return None
        match node.op:
            case Placeholder(role="size"):
                ends = [0, MAX_ELEMENTS]
            case Constant():
                ends = [int(node.op.array)]
            case Elementwise(name=name) if name in _LENGTH_OPS:
                left, right = (bounds[operand] for operand in node.operands)
                if name == "floordiv" and right[0] < 1:
                    return None
                ends = [_LENGTH_OPS[name][1](a, b) for a in left for b in right]
            case _:
                return None
        if max(map(abs, ends)) > _LONGEST_DERIVED:
            return None
        bounds[node] = min(ends), max(ends)
    return bounds[size][0]


def _addends(size: Dim) -> list[Dim]:
    """The lengths, none negative, of which `size` is the sum. Any other integer stays whole."""
    parts = size.operands if isinstance(size, Node) and is_a(size, "add") else ()
    if parts and all(low is not None and low >= 0 for low in map(lowest_length, parts)):
        return [addend for part in parts for addend in _addends(as_dim(part))]
    return [size]


def joined_length(sizes: Iterable[Dim]) -> Dim:
    """Their sum. It is one node in whatever order they come, so that such axes match."""
    addends = [addend for size in sizes for addend in _addends(size)]
    rows = sum(addend for addend in addends if isinstance(addend, int))
    if not (axes := sorted(ragged_axes(addends), key=_label)):
        return rows
    total = sum(axes[1:], axes[0])
    return total + rows if rows else total


def shortened(size: Node, rows: int) -> Node:
    """`max(size - rows, 0)`, merged with an earlier cut so that `x[1:][1:]` matches `x[2:]`."""
    if not rows:
        return size
    addends = _addends(size)
    if spare := min(rows, sum(addend for addend in addends if isinstance(addend, int))):
        size, rows = as_node(joined_length([*addends, -spare])), rows - spare  # a padded axis
    whole, cut = split_cut(size)
    return maximum(whole - (cut + rows), 0) if rows else size


def split_cut(size: Node) -> tuple[Node, int]:
    """Undo `shortened`."""
    if is_a(size, "maximum") and is_a(size.operands[0], "sub"):
        whole, cut = size.operands[0].operands
        rows = int(filled_with(cut) or 0)
        if rows > 0 and filled_with(size.operands[1]) == 0:
            return whole, rows
    return size, 0


def can_reshape(old: Shape, new: Shape) -> bool:
    """Whether the ragged axes stay in order, with as many elements between them as before."""

    def outline(shape: Shape) -> list[Dim]:
        parts: list[Dim] = []
        elements = 1
        for dim in shape:
            if isinstance(dim, int):
                elements *= dim
            else:
                parts += [elements, dim]
                elements = 1
        return [*parts, elements]

    return outline(old) == outline(new)


def check_size(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise shape_error(
            f"a value has {len(shape)} axes, above the limit of {MAX_RANK}", "Merge some of them"
        )
    if math.prod(dim for dim in shape if isinstance(dim, int) and dim) > MAX_ELEMENTS:
        raise shape_error(
            f"a value of shape {format_shape(shape)} has {fixed_size(shape):,} elements, "
            f"above the limit of {MAX_ELEMENTS:,}",
            "Shapes describe one example; split a value this large into several",
        )


def check_size_of(node: Node) -> None:
    """Windows are a view, so only their rank is limited."""
    is_view = isinstance(node.op, Unfold)
    check_size((1,) * node.rank if is_view else node.shape)


def mismatch_remedy(a: Dim, b: Dim) -> str:
    """What to do about two sizes that had to be equal."""
    first, second = public_shape((a, b))
    if isinstance(a, Node) and isinstance(b, Node):
        return f"`{first}` and `{second}` vary independently; declare one axis if they always match"
    if isinstance(a, int) and isinstance(b, int):
        return f"The sizes {a} and {b} must agree; reshape, transpose or slice one of the values"
    axis, size = (first, second) if isinstance(a, Node) else (second, first)
    return f"`{axis}` varies by example, so it cannot match {size}; reduce over it or transpose"
