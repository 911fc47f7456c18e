"""The sliding windows of convolution and pooling, on values shaped `[..., channels, *space]`.

The IR slides along fixed axes, and along one ragged axis if that keeps its length. Any other
windows on a ragged axis are gathered.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from graphc import ops
from graphc.arguments import whole
from graphc.errors import InputError
from graphc.ir import arrays
from graphc.ir.elementwise import floordiv
from graphc.ir.leaves import iota
from graphc.ir.node import Node
from graphc.ir.rows import gather
from graphc.ir.sliding import LONGEST_SPAN, ReduceWindow, Stencil, Unfold, padded_size
from graphc.limits import MAX_ELEMENTS
from graphc.nn.layer import Layer
from graphc.ops.arguments import as_tuple
from graphc.ops.slicing import moved
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import shortened
from graphc.value import Value, ValueLike, apply, describe, promoted

Sizes: TypeAlias = int | Sequence[int]
Along: TypeAlias = Mapping[int, Stencil]


def last_axes(x: Value, stencils: Sequence[Stencil]) -> dict[int, Stencil]:
    return dict(enumerate(stencils, x.ndim - len(stencils)))


def padded(x: Value, along: Along, mode: str = "constant", fill: float = 0) -> tuple[Value, Along]:
    """`x` with its margins filled as by `gx.pad`, and the stencils that then need none."""
    margins = [along[axis][-2:] if axis in along else (0, 0) for axis in range(x.ndim)]
    bare = {axis: stencil._replace(before=0, after=0) for axis, stencil in along.items()}
    return ops.pad(x, margins, mode, constant_values=fill), bare


def unfold(x: Value, along: Along) -> tuple[Value, list[int], tuple[slice, ...]]:
    """The windows of `x`; the axis that each new last axis has the taps of; the positions to keep.

    It is cheaper to drop positions from a product of windows than from the windows.
    """
    ragged = [axis for axis in along if not isinstance(x.shape[axis], int)]
    stretched = [axis for axis in ragged if along[axis].stride == 1][-1:]
    gathered = [axis for axis in ragged if axis not in stretched]
    native = {axis: stencil for axis, stencil in along.items() if axis not in gathered}
    kept = [slice(None)] * x.ndim
    for axis in stretched:
        x, native[axis], kept[axis] = _stretched(x, axis, along[axis])
    for axis in gathered:
        x = _gathered(x, axis, along[axis])
    if native:
        x = apply(Unfold(tuple(native), tuple(native.values())), x)
    return x, [*gathered, *native], tuple(kept)


def _stretched(x: Value, axis: int, stencil: Stencil) -> tuple[Value, Stencil, slice]:
    """For a stride of 1: `x`, a stencil that keeps its length, and the positions that are meant."""
    before = min(stencil.before, stencil.span - 1)
    after = stencil.span - 1 - before
    excess = Stencil(1, before=stencil.before - before, after=max(stencil.after - after, 0))
    kept = slice(min(stencil.after - after, 0) or None)
    return padded(x, {axis: excess})[0], stencil._replace(before=before, after=after), kept


def _gathered(x: Value, axis: int, stencil: Stencil) -> Value:
    """An `Unfold` along one ragged axis. An example that is too short has no positions."""
    x, _ = padded(x, {axis: stencil})

    def build(node: Node) -> Node:
        length, (size, stride, dilation, *_) = node.shape[axis], stencil
        assert isinstance(length, Node)
        count = shortened(length, stencil.span - 1)
        count = count if stride == 1 else floordiv(count + (stride - 1), stride)
        rows = arrays.reshape(iota(count), [count, 1]) * stride + iota(size) * dilation
        taken = gather(moved(node, axis, 0), captured(rows))
        return moved(moved(taken, 1, node.rank), 0, axis)

    return apply(build, x)


def pool(x: Value, stencils: Sequence[Stencil], kind: arrays.Reduction) -> Value:
    """The sum or the maximum of each window. Margins count for nothing."""
    along = last_axes(x, stencils)
    # From the last axis, so that the first of equal maxima is the first in row-major order.
    fixed = {axis: isinstance(x.shape[axis], int) for axis in along}
    for is_fixed, run in groupby(reversed(along), fixed.get):
        part: Along = {axis: along[axis] for axis in sorted(run)}
        x, part = padded(x, part, fill=-math.inf) if kind == "max" else (x, part)
        if is_fixed:
            x = apply(ReduceWindow(tuple(part), tuple(part.values()), kind), x)
            continue
        for axis, stencil in reversed(list(part.items())):
            x = _pooled_along_ragged(x, axis, stencil, kind)
    return x


def _pooled_along_ragged(x: Value, axis: int, stencil: Stencil, kind: arrays.Reduction) -> Value:
    if stencil.stride > 1:
        over_taps = ReduceWindow((x.ndim,), (Stencil(stencil.size),), kind)
        return apply(over_taps, _gathered(x, axis, stencil))[..., 0]
    x, stencil, kept = _stretched(x, axis, stencil)
    return apply(ReduceWindow((axis,), (stencil,), kind), x)[*[slice(None)] * axis, kept]


def per_axis(name: str, given: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An argument that is one int for all axes of space, or one for each."""
    sizes = tuple(whole(name, size, least) for size in as_tuple(given))
    if len(sizes) not in (1, rank):
        raise InputError(f"`{name}` is an int or a tuple of {rank}, not {given!r}.")
    if math.prod(sizes) > LONGEST_SPAN:
        raise InputError(f"`{name}` is {given!r}, above the limit of {LONGEST_SPAN:,} elements.")
    return sizes * (rank // len(sizes))


def image(
    layer: Layer,
    x: ValueLike,
    rank: int,
    channels: int | None = None,
    stencils: Sequence[Stencil] = (),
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
    for size, stencil in zip(x.shape[-rank:], stencils, strict=False):
        if stencil.span > LONGEST_SPAN or (isinstance(size, int) and not stencil.positions(size)):
            raise shape_error(
                f"the window of {who} spans {stencil.span}, which does not fit {describe(x)}",
                "Give a smaller `kernel_size`, more `padding` or a larger input",
            )
    if (size := padded_size(x._node.shape, last_axes(x, stencils))) > MAX_ELEMENTS:
        raise shape_error(
            f"{who} pads {describe(x)} to {size:,} elements, above the limit of {MAX_ELEMENTS:,}",
            "Give less `padding`",
        )
    return x
