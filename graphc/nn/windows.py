"""The sliding windows of convolution and pooling.

Users' values have PyTorch's layout, `[..., channels, *space]`. Windows are taken with channels
last, where a window's elements lie in long runs and a convolution is one matrix product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from graphc import ops
from graphc.arguments import whole
from graphc.errors import InputError
from graphc.ir import arrays
from graphc.ir.elementwise import floordiv
from graphc.ir.leaves import iota
from graphc.ir.node import Dim, Node
from graphc.ir.rows import gather
from graphc.nn.layer import Layer
from graphc.ops.arguments import as_tuple
from graphc.ops.slicing import moved
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import shortened
from graphc.value import Value, ValueLike, apply, describe, promoted

Sizes: TypeAlias = int | Sequence[int]

_MOST_SLICES = 16
"""A longer window is gathered, as its slices would take long to compile."""


class Window(NamedTuple):
    """How a window slides along one axis, which has margins `before` and `after` it."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, padded: Dim) -> Dim:
        """How many fit along an axis that has its margins. It is the axis of a like slice."""
        if isinstance(padded, int):
            return len(range(0, padded - self.span + 1, self.stride))
        starts = shortened(padded, self.span - 1)
        return starts if self.stride == 1 else floordiv(starts + (self.stride - 1), self.stride)


def windows(x: Value, along: Sequence[Window], fill: float = 0, mode: str = "constant") -> Value:
    """`[..., *space, channels]` to `[..., *positions, *window, channels]`, which is stored.

    The margins are filled as by `gx.pad`. A ragged example that is too short has no positions.
    """
    first = x.ndim - 1 - len(along)
    margins = [*[(0, 0)] * first, *((w.before, w.after) for w in along), (0, 0)]
    x = ops.pad(x, margins, mode, constant_values=fill)

    def build(node: Node) -> Node:
        for axis, window in reversed(list(enumerate(along, first))):
            node = _slid(node, axis, window, first + len(along))
        return node

    return apply(build, x)


def _slid(x: Node, axis: int, window: Window, target: int) -> Node:
    """`x` with the window's positions along `axis`, and its elements along a new axis `target`."""
    count, (size, stride, dilation, *_) = window.positions(x.shape[axis]), window
    if isinstance(count, int) and size == stride == window.span:
        tiled = [*x.shape[:axis], count, size, *x.shape[axis + 1 :]]
        tiles = arrays.reshape(arrays.slice_axis(x, axis, 0, count * size), tiled)
        return moved(tiles, axis + 1, target)
    if isinstance(count, int) and stride == 1 and size <= _MOST_SLICES:
        x = arrays.reshape(x, [*x.shape[:target], 1, *x.shape[target:]])
        starts = range(0, window.span, dilation)
        return arrays.concat([arrays.slice_axis(x, axis, i, i + count) for i in starts], target)
    rows = arrays.reshape(iota(count), [count, 1]) * stride + iota(size) * dilation
    return moved(moved(gather(moved(x, axis, 0), captured(rows)), 0, axis, 2), axis + 1, target)


def channels_last(x: Value, rank: int) -> Value:
    """`[..., channels, *space]`, with `rank` axes of space, to `[..., *space, channels]`."""
    return apply(lambda node: moved(node, node.rank - 1 - rank, node.rank - 1), x)


def channels_first(x: Value, rank: int) -> Value:
    """Undoes `channels_last`."""
    return apply(lambda node: moved(node, node.rank - 1, node.rank - 1 - rank), x)


def per_axis(name: str, given: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An argument that is one int for all axes of space, or one for each."""
    sizes = tuple(whole(name, size, least) for size in as_tuple(given))
    if len(sizes) not in (1, rank):
        raise InputError(f"`{name}` is an int or a tuple of {rank}, not {given!r}.")
    return sizes * (rank // len(sizes))


def image(
    layer: Layer, x: ValueLike, rank: int, channels: int | None = None, along: Sequence[Window] = ()
) -> Value:
    """A layer's input as floats, `[..., channels, *space]`. Each window must fit a fixed axis."""
    (x,) = promoted(x, at_least="float")
    who = f"{type(layer).__name__} `{layer._added_as}`".removesuffix(" ``")
    if x.ndim <= rank or channels not in (None, x.shape[-1 - rank]):
        space = "length" if rank == 1 else "height, width"
        raise shape_error(
            f"{who} takes [..., {channels or 'channels'}, {space}], not {describe(x)}",
            "Channels come first, as in PyTorch; transpose the value, or add one with `x[None]`",
        )
    for size, window in zip(x.shape[-rank:], along, strict=False):
        if isinstance(size, int) and not window.positions(window.before + size + window.after):
            raise shape_error(
                f"the window of {who} spans {window.span}, which does not fit {describe(x)}",
                "Give a smaller `kernel_size`, more `padding` or a larger input",
            )
    return x
