"""The rules for ops that make tensors from a shape, or move entries by their positions alone.

Where a size or a bound is symbolic, the result's size comes from `site.shape`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc import ops
from graphc.importers.torch.examples import Site
from graphc.limits import MAX_ELEMENTS
from graphc.ops.arguments import parse_shape
from graphc.tracing.sizes import can_reshape
from graphc.value import Value, asarray

Dims = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> tuple[int, ...]:
    """No dims means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in listed) if x.ndim else ()


def at(x: Value, dim: int, index: Any) -> Value:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def positions(x: Value, dim: int) -> Value:
    """0, 1, ... along `dim`, ready to broadcast against `x`."""
    return ops.arange(x.shape[dim]).reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))


def rows(x: Value, dim: int, start: Any, count: Any, step: int = 1) -> Value:
    """`count` rows along `dim`, from `start` on. Both may differ between examples."""
    if isinstance(start, int) and isinstance(count, int) and isinstance(x.shape[dim], int):
        return at(x, dim, slice(start, start + count * step, step))
    if count == x.shape[dim] and step == 1:
        return x
    return at(x, dim, ops.arange(count) * step + start)


def reshaped(x: Value, shape: Sequence[Any]) -> Value:
    """Unlike `gx.reshape` it merges and splits ragged axes, by looking up each row."""
    old, new = x._node.shape, parse_shape(shape)
    if can_reshape(old, new):
        return x.reshape(shape)
    x, kept = ops.squeeze(x), [size for size in shape if size != 1]
    shared = 0
    while shared < min(x.ndim, len(kept)) - 1 and x.shape[-1 - shared] == kept[-1 - shared]:
        shared += 1
    flat = asarray(0)
    for size in kept[: len(kept) - shared]:
        flat = flat[..., None] * asarray(size) + ops.arange(size)
    index: list[Value] = []
    for size in reversed(x.shape[1 : x.ndim - shared]):
        flat, index = flat // asarray(size), [flat % asarray(size), *index]
    return x[flat, *index].reshape(shape)


def _filled(site: Site, value: Any) -> Value:
    return ops.broadcast_to(value, site.shape)


def _arange(site: Site, *bounds: Any) -> Any:
    if not any(isinstance(bound, Value) for bound in bounds):
        return np.arange(*bounds)
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return ops.arange(site.shape[0]) * step + start


def _has_symbolic_bound(site: Site) -> bool:
    return any(not hasattr(x.meta["val"], "shape") for x in site.node.all_input_nodes)


def _first_row(x: Value, dim: int, start: Any) -> Any:
    """Where a slice starts, counted from 0."""
    start = 0 if start is None else start
    if isinstance(start, int) and start >= 0:
        return start
    return ops.where(start < 0, ops.maximum(start + ops.length(x, dim), 0), start)


def _slice(
    site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if isinstance(start, Value) or isinstance(end, Value):
        return rows(x, dim, _first_row(x, dim, start), site.shape[dim], step)
    if site.batch_axis(site.operand()) != dim % x.ndim and _has_symbolic_bound(site):
        raise site.mixes()
    return at(x, dim, slice(start, None if end is None or end > MAX_ELEMENTS else end, step))


def _slice_scatter(
    site: Site,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    if part.shape == x.shape and site.batch_axis(site.operand(1)) == site.batch_axis(site.result):
        return part
    site.within_examples([dim])
    if site.lengths is None and _has_symbolic_bound(site):
        raise site.mixes()
    part, size, count = ops.astype(part, x.dtype), x.shape[dim], part.shape[dim]
    if isinstance(size, int) and not _has_symbolic_bound(site):
        order = np.arange(size)
        order[start:end:step] = size + np.arange(count)
        return at(ops.concat([x, part], dim), dim, order)
    places = ops.arange(count) * step + _first_row(x, dim, start)
    return x.at[*[slice(None)] * (dim % x.ndim), places].set(part)


def _select_scatter(site: Site, x: Value, part: Value, dim: int, index: Any) -> Value:
    site.within_examples([dim])
    row = ops.arange(x.shape[dim])[index]
    return ops.where(positions(x, dim) == row, ops.expand_dims(part, dim), x)


def _split(site: Site, x: Value, sizes: Sequence[Any], dim: int = 0) -> list[Value]:
    site.within_examples([dim] if len(sizes) > 1 else [])
    parts, start = [], 0
    for size, fake in zip(sizes, site.node.meta["val"], strict=True):
        parts.append(rows(x, dim, start, site.shape_of(fake)[dim]))
        start += size
    return parts


def _repeat(site: Site, x: Value, repeats: Sequence[Any]) -> Value:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    times = [new if old == 1 else n for n, old, new in zip(repeats, sizes, site.shape, strict=True)]
    tiled = [n for pair in zip(times, sizes, strict=True) for n in pair]
    return reshaped(ops.broadcast_to(spaced, tiled), site.shape)


def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    site.within_examples(dims)
    return functools.reduce(lambda y, dim: at(y, dim, slice(None, None, -1)), dims, x)


def _pad(site: Site, x: Value, widths: Sequence[Any], value: float = 0) -> Value:
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.ndim - 1 - i
        if isinstance(before, Value) or isinstance(after, Value):
            source = ops.arange(site.shape[dim]) - before
            is_inside = (source >= 0) & (source < ops.length(x, dim))
            x = at(_margined(x, dim, 0, 1, value), dim, ops.where(is_inside, source, -1))
        elif before or after:
            site.within_examples([dim])
            x = at(x, dim, slice(max(-before, 0), after if after < 0 else None))
            x = _margined(x, dim, max(before, 0), max(after, 0), value)
    return x


def _margined(x: Value, dim: int, before: int, after: int, value: float) -> Value:
    widths = [(before, after) if axis == dim else (0, 0) for axis in range(x.ndim)]
    return ops.pad(x, widths, constant_values=value)


def _diagonal(site: Site, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = axes_of(x, [dim1, dim2])
    x = ops.transpose(x, [*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    if not all(isinstance(size, int) for size in x.shape[-2:]):
        steps = ops.arange(site.shape[-1])
        return x[..., steps - min(offset, 0), steps + max(offset, 0)]
    places = np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:]).diagonal(offset)
    return x.reshape(*x.shape[:-2], -1)[..., places]


def _triangle(keeps: Callable[[Value, Any], Value]) -> Callable[..., Value]:
    def rule(site: Site, x: Value, diagonal: Any = 0) -> Value:
        site.within_examples([-2, -1])
        return ops.where(keeps(positions(x, -1) - positions(x, -2), diagonal), x, 0)

    return rule


def _unfold(site: Site, x: Value, dim: int, size: int, step: int) -> Value:
    site.within_examples([dim])
    dim %= x.ndim
    windows = at(x, dim, ops.arange(site.shape[dim])[:, None] * step + ops.arange(site.shape[-1]))
    return ops.transpose(windows, [*(a for a in range(x.ndim + 1) if a != dim + 1), dim + 1])


SHAPING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("view", "_unsafe_view", "squeeze", "unsqueeze"),
        lambda site, x, *_: reshaped(x, site.shape),
    ),
    "permute": lambda site, x, dims: ops.transpose(x, dims),
    "expand": lambda site, x, *_, **__: ops.broadcast_to(x, site.shape),
    "repeat": _repeat,
    "cat": lambda site, parts, dim=0: ops.concat([x for x in parts if x.shape != (0,)], dim),
    "split_with_sizes": _split,
    "slice": _slice,
    "select": lambda site, x, dim, index: at(x, dim, index),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "flip": _flip,
    "constant_pad_nd": _pad,
    "diagonal": _diagonal,
    "tril": _triangle(ops.less_equal),
    "triu": _triangle(lambda above, diagonal: above >= diagonal),
    "unfold": _unfold,
    **dict.fromkeys(("full", "full_like", "fill"), lambda site, _, value: _filled(site, value)),
    **dict.fromkeys(
        ("empty", "empty_like", "empty_permuted", "empty_strided"),
        lambda site, *_: _filled(site, 0),
    ),
    "scalar_tensor": _filled,
    "arange": _arange,
}
