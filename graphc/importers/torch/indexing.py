"""The rules for ops that read or write entries by a tensor of indices, or that make one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import fx

from graphc import ops
from graphc.importers.torch.examples import Site
from graphc.importers.torch.shapes import at, positions, rows
from graphc.ir.indexed import put
from graphc.ir.rows import gather
from graphc.ops.arguments import parse_dim
from graphc.ops.indexing import checked
from graphc.value import Value, apply, asarray


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(
    site: Site, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False
) -> Value:
    given = {place: index for place, index in enumerate(indices) if index is not None}
    masks = {place: index for place, index in given.items() if index.dtype == bool}
    fakes: Any = fx.node.map_arg(site.node.args[1], lambda node: node.meta["val"])
    axis = site.batch_axis(site.result)
    if masks:
        place, mask = next(iter(masks.items()))
        rest = x.ndim - place - mask.ndim
        if len(given) > 1 or any(size != 1 for size in value.shape[: max(value.ndim - rest, 0)]):
            raise site.depends_on_values()
        if (own := site.batch_axis(fakes[place])) is not None and place + own != axis:
            raise site.mixes()
        mask = mask.reshape(*mask.shape, *[1] * rest)
        return ops.where(mask, x + value if accumulate else value, x).reshape(x.shape)
    if axis not in given and any(site.batch_axis(fakes[place]) is not None for place in given):
        raise site.mixes()
    selection = x.at[_key(indices)]
    return selection.add(value) if accumulate else selection.set(value)


def _index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    site.within_examples([dim])
    return at(x, dim, index.reshape(-1))


def in_range(site: Site, index: Value, size: Any) -> Value:
    """For the ops whose indices cannot count from the end."""
    what = f"the index in {site}"
    return apply(lambda node: checked(node, parse_dim(size), what, wrap=False), index)


def _cropped(x: Value, like: Value, spared: int | None = None) -> Value:
    """The corner of `x` that has the sizes of `like`, on all axes but one."""
    for axis, size in enumerate(like.shape):
        x = x if axis == spared else rows(x, axis, 0, size)
    return x


def _gather(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    site.within_examples([dim])
    dim %= x.ndim
    if site.batch_axis(site.operand()) is None and site.batch_axis(site.result) not in (None, dim):
        raise site.mixes()
    x, index = _cropped(x, index, dim), in_range(site, index, x.shape[dim])
    if not all(isinstance(size, int) for size in x.shape):
        return ops.take_along_axis(x, index, dim)
    places = np.arange(math.prod(x.shape)).reshape(x.shape).take([0], dim)
    return x.reshape(-1)[places + index * math.prod(x.shape[dim + 1 :])]


def _require_own_rows(site: Site, dim: int, *operands: int) -> None:
    """For an op that puts these operands' entries into its first operand, along `dim`."""
    site.within_examples([dim])
    if any(site.batch_axis(site.operand(i)) != site.batch_axis(site.operand()) for i in operands):
        raise site.mixes()


def _index_add(
    site: Site, x: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> Value:
    _require_own_rows(site, dim, 3)
    places = in_range(site, index.reshape(-1), x.shape[dim])
    return x.at[*[slice(None)] * (dim % x.ndim), places].add(source * alpha)


def _destinations(site: Site, x: Value, dim: int, index: Value) -> tuple[Any, ...]:
    """The key of the entries to which a scatter sends its source."""
    dim %= x.ndim
    others = [axis for axis in range(x.ndim) if axis != dim]
    steps = site.operand(2).stride()
    is_whole = all(index.shape[axis] == x.shape[axis] for axis in others)
    is_repeated = all(index.shape[axis] == 1 or _is_zero(steps[axis]) for axis in others)
    if is_whole and is_repeated and all(isinstance(x.shape[axis], int) for axis in others):
        line = index[tuple(0 if axis in others else slice(None) for axis in range(x.ndim))]
        return *[slice(None)] * dim, in_range(site, line, x.shape[dim])  # whole rows, at once
    places = [positions(index, axis) for axis in range(x.ndim)]
    places[dim] = in_range(site, index, x.shape[dim])
    return tuple(places)


def _is_zero(stride: Any) -> bool:
    return isinstance(stride, int) and stride == 0


def _scatter_add(site: Site, x: Value, dim: int, index: Value, source: Value) -> Value:
    _require_own_rows(site, dim, 2, 3)
    return x.at[_destinations(site, x, dim, index)].add(_cropped(source, index))


def _scatter(site: Site, x: Value, dim: int, index: Value, source: Value | float) -> Value:
    is_tensor = isinstance(source, Value) and source.ndim
    _require_own_rows(site, dim, *((2, 3) if is_tensor else (2,)))
    selection = x.at[_destinations(site, x, dim, index)]
    return selection.set(_cropped(asarray(source), index) if is_tensor else source)


def _scatter_reduce(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if reduce == "prod":
        raise site.unsupported()
    zeros, source = ops.zeros_like(x), _cropped(source, index)
    counts = _scatter_add(site, zeros, dim, index, ops.ones_like(source))
    if reduce in ("sum", "mean"):
        found = _scatter_add(site, x if include_self else zeros, dim, index, source)
        divide = ops.divide if x.dtype.kind == "f" else ops.floor_divide
        found = divide(found, ops.maximum(counts + include_self, 1)) if reduce == "mean" else found
    else:
        sign, places = 1 if reduce == "amax" else -1, [positions(index, i) for i in range(x.ndim)]
        places[dim] = in_range(site, index, x.shape[dim])
        sizes = x._node.shape
        found = apply(lambda rows, *key: put(rows, key, sizes, "max"), source * sign, *places)
        found = (ops.maximum(found, x * sign) if include_self else found) * sign
    return ops.where(counts > 0, found, x)


def _sort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Value]:
    site.within_examples([dim])
    order = ops.argsort(x, dim, descending=descending)
    return [ops.take_along_axis(x, order, dim), order]


def _top(
    site: Site, x: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    site.within_examples([dim])
    order = rows(ops.argsort(x, dim, descending=largest), dim, 0, site.shape[dim])
    return [ops.take_along_axis(x, order, dim), order]


def _embedding(
    site: Site,
    table: Value,
    index: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    site.within_examples([0])
    if scale_grad_by_freq:
        raise site.mixes()
    found = apply(gather, table, in_range(site, index, table.shape[0]))
    if padding_idx < 0:
        return found
    return ops.where((index == padding_idx)[..., None], ops.stop_gradient(found), found)


INDEXING: dict[str, Callable[..., Any]] = {
    "index": lambda site, x, indices: x[_key(indices)],
    "index_put": _index_put,
    "index_select": _index_select,
    "gather": _gather,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "scatter": _scatter,
    "scatter_reduce": _scatter_reduce,
    "sort": _sort,
    "topk": _top,
    "embedding": _embedding,
}
