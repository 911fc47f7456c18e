"""Torch's other core ops in graphc's: `(site, *ATen's arguments) -> result or results`.

Most ways of mixing examples show in the result's shape. A rule whose op would not show it asks its
site to check.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphc import linalg, ops
from graphc.importers.torch import noise
from graphc.importers.torch.examples import Site, batch_axis, value_dtype
from graphc.importers.torch.recurrent import recur
from graphc.importers.torch.windows import WINDOWED
from graphc.ir.rows import gather
from graphc.ops.indexing import checked
from graphc.ops.products import linear
from graphc.value import Value, apply

Dims = int | Sequence[int] | None
Rule = Callable[..., Any]


def _axes(x: Value, dims: Dims) -> tuple[int, ...]:
    """No dims means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in listed) if x.ndim else ()


def _at(x: Value, dim: int, index: Any) -> Value:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _positions(x: Value, dim: int) -> Value:
    """0, 1, ... along `dim`, ready to broadcast against `x`."""
    return ops.arange(x.shape[dim]).reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _reshape(site: Site, x: Value, *_: object) -> Value:
    return x.reshape(site.shape)


def _filled(site: Site, value: float) -> Value:
    return ops.broadcast_to(value, site.shape)


def _slice(
    site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if batch_axis(site.operand()) != dim % x.ndim and _has_symbolic_bound(site):
        raise site.mixes()
    return _at(x, dim, slice(start, end, step))


def _has_symbolic_bound(site: Site) -> bool:
    return any(not hasattr(x.meta["val"], "shape") for x in site.node.all_input_nodes)


def _slice_scatter(
    site: Site,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    if part.shape == x.shape and batch_axis(site.operand(1)) == batch_axis(site.result):
        return part
    site.within_examples([dim])
    if _has_symbolic_bound(site):
        raise site.mixes()
    order = np.arange(x.shape[dim])
    order[start:end:step] = x.shape[dim] + np.arange(part.shape[dim])
    return _at(ops.concat([x, ops.astype(part, x.dtype)], dim), dim, order)


def _select_scatter(site: Site, x: Value, part: Value, dim: int, index: int) -> Value:
    site.within_examples([dim])
    return ops.where(_positions(x, dim) == index % x.shape[dim], ops.expand_dims(part, dim), x)


def _split(site: Site, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    site.within_examples([dim] if len(sizes) > 1 else [])
    return [_at(x, dim, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def _repeat(site: Site, x: Value, repeats: Sequence[int]) -> Value:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    tiled = [n for pair in zip(repeats, sizes, strict=True) for n in pair]
    return ops.broadcast_to(spaced, tiled).reshape(site.shape)


def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    site.within_examples(dims)
    return functools.reduce(lambda y, dim: _at(y, dim, slice(None, None, -1)), dims, x)


def _pad(site: Site, x: Value, widths: Sequence[int], value: float = 0) -> Value:
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.ndim - 1 - i
        site.within_examples([dim] if before or after else [])
        x = _at(x, dim, slice(max(-before, 0), x.shape[dim] + min(after, 0)))
        shapes = ((*x.shape[:dim], max(n, 0), *x.shape[dim + 1 :]) for n in (before, after))
        left, right = (ops.broadcast_to(ops.astype(value, x.dtype), shape) for shape in shapes)
        x = ops.concat([left, x, right], dim)
    return x


def _diagonal(site: Site, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = _axes(x, [dim1, dim2])
    x = ops.transpose(x, [*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    places = np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:]).diagonal(offset)
    return x.reshape(*x.shape[:-2], -1)[..., places]


def _index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _assign_where(
    site: Site, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False
) -> Value:
    """Only `x[mask] = number`."""
    mask, *others = indices
    if others or mask is None or mask.dtype != bool or value.ndim or accumulate:
        raise site.unsupported()
    return ops.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), value, x)


def _index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    site.within_examples([dim])
    return _at(x, dim, index.reshape(-1))


def _in_range(site: Site, index: Value, size: int) -> Value:
    """For the ops whose indices cannot count from the end."""
    return apply(lambda node: checked(node, size, f"the index in {site}", wrap=False), index)


def _gather(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    site.within_examples([dim])
    if batch_axis(site.operand()) is None and batch_axis(site.result) not in (None, dim % x.ndim):
        raise site.mixes()
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    places = np.arange(math.prod(x.shape)).reshape(x.shape).take([0], dim)
    index = _in_range(site, index, x.shape[dim])
    return x.reshape(-1)[places + index * math.prod(x.shape[dim + 1 :])]


def _require_own_rows(site: Site, dim: int) -> None:
    """For an op that adds its last operand into its first, along `dim`."""
    site.within_examples([dim])
    if batch_axis(site.operand(3)) != batch_axis(site.operand()):
        raise site.mixes()


def _index_add(
    site: Site, x: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> Value:
    _require_own_rows(site, dim)
    rows = _in_range(site, index.reshape(-1), x.shape[dim])
    return x.at[*[slice(None)] * (dim % x.ndim), rows].add(source * alpha)


def _scatter_add(site: Site, x: Value, dim: int, index: Value, source: Value) -> Value:
    _require_own_rows(site, dim)
    if batch_axis(site.operand(2)) != batch_axis(site.operand()):
        raise site.mixes()
    places = [_positions(index, axis) for axis in range(x.ndim)]
    places[dim] = _in_range(site, index, x.shape[dim])
    return x.at[*places].add(source[*map(slice, index.shape)])


def _cumsum(site: Site, x: Value, dim: int) -> Value:
    site.within_examples([dim])
    return ops.cumsum(ops.astype(x, value_dtype(site.result.dtype)), dim)


def _sort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Value]:
    site.within_examples([dim])
    order = ops.argsort(x, dim, descending=descending)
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
    what = f"the index in {site}"
    rows = apply(lambda x, i: gather(x, checked(i, len(table), what, wrap=False)), table, index)
    if padding_idx < 0:
        return rows
    return ops.where((index == padding_idx)[..., None], ops.stop_gradient(rows), rows)


def _reduction(op: Callable[..., Value]) -> Rule:
    return lambda site, x, dim=None, keepdim=False: op(x, _axes(x, dim), keepdim)


def _any(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Unlike the other reductions, it takes an empty list to mean no axis."""
    return ops.any(x, () if dim == [] else _axes(x, dim), keepdim)


def _extreme(reduce: Callable[..., Value], find: Callable[..., Value]) -> Rule:
    """`max(dim)` gives the whole gradient to the first of tied entries, and `max()` shares it."""

    def rule(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x)
        first = find(x, dim, keepdims=True)
        picked = ops.sum(ops.where(_positions(x, dim) == first, x, 0), dim)
        return [picked.reshape(site.shape), first.reshape(site.shape)]

    return rule


def _variance(
    site: Site, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Value:
    return ops.var(x, _axes(x, dim), keepdim, ddof=1 if correction is None else correction)


def _root(x: Value, order: float = 2) -> Value:
    """Its gradient at 0 is 0, as that of torch's norms is."""
    nonzero = ops.where(x == 0, 1, x)
    return ops.where(x == 0, 0, ops.sqrt(nonzero) if order == 2 else nonzero ** (1 / order))


def _deviation(site: Site, x: Value, dim: Dims = None, **options: Any) -> Value:
    return _root(_variance(site, x, dim, **options))


def _with_mean(spread: Rule) -> Rule:
    def rule(site: Site, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
        return [spread(site, x, dim, **options), ops.mean(x, _axes(x, dim)).reshape(site.shape)]

    return rule


def _trilinear(site: Site, *arguments: Any) -> Value:
    a, b, c = (
        ops.expand_dims(x, new) for x, new in zip(arguments[:3], arguments[3:6], strict=True)
    )
    return ops.sum(a * b * c, arguments[6])


def _product(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    factors = (_at(x, dim, i) for i in range(x.shape[dim]))
    return math.prod(factors, start=ops.ones_like(ops.sum(x, dim))).reshape(site.shape)


def _norm(site: Site, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Value:
    axes, sizes = _axes(x, dim), ops.abs(x)
    if math.isinf(order):
        return (ops.max if order > 0 else ops.min)(sizes, axes, keepdim)
    if order in (0, 1):
        return ops.sum(sizes if order else x != 0, axes, keepdim)
    return _root(ops.sum(sizes**order, axes, keepdim), order)


def _softmax(op: Callable[..., Value]) -> Rule:
    def rule(site: Site, x: Value, dim: int, half_to_float: bool) -> Value:
        site.within_examples([dim])
        return op(x, dim)

    return rule


def _standardized(x: Value, axes: Sequence[int], eps: float) -> Value:
    centred = x - ops.mean(x, axes, keepdims=True)
    return centred * (1 / ops.sqrt(ops.var(x, axes, keepdims=True) + eps))


def _layer_norm(
    site: Site, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    axes = range(-len(shape), 0)
    site.within_examples(axes)
    return [_affine(_standardized(x, axes, eps), weight, bias)]


def _by_channel(x: Value, normalize: Callable[[Value], Value]) -> list[Value]:
    """Torch keeps channels on axis 1, and `normalize` wants them last."""
    order = [0, *range(2, x.ndim), 1]
    return [ops.transpose(normalize(ops.transpose(x, order)), np.argsort(order).tolist())]


def _group_norm(site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    *_, groups, eps = rest
    site.within_examples(range(1, x.ndim))
    x = _standardized(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return _by_channel(x, lambda rows: _affine(rows, weight, bias))


def _batch_norm(site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    *running, _, momentum, eps = rest
    if batch_axis(site.operand()) in (None, 1):  # instance norm makes examples into channels
        if running:
            raise site.unsupported()
        axes = range(x.ndim - 1)
        return _by_channel(x, lambda rows: _affine(_standardized(rows, axes, eps), weight, bias))
    statistics = (running[0], running[1]) if running else None
    layer = site.weights.batch_norm(x.shape[1], (weight, bias), statistics, momentum, eps)
    return [*_by_channel(x, layer), None, None, *running]  # a second call updates the same states


def _stored_batch_norm(
    site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    mean, variance, _, eps = rest
    scale = 1 / ops.sqrt(variance + eps)
    return _by_channel(x, lambda rows: _affine((rows - mean) * scale, weight, bias))


def _addmm(site: Site, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return (a @ b) * alpha + (bias * beta if beta else 0)


def _attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    """With dropout it does not come here, but is decomposed."""
    for operand in site.node.all_input_nodes:
        fake = operand.meta["val"]
        if batch_axis(fake) in (fake.dim() - 2, fake.dim() - 1):
            raise site.mixes()
    return ops.scaled_dot_product_attention(q, k, v, attn_mask, is_causal, scale)


def _on_matrices(function: Callable[..., Any]) -> Rule:
    def rule(site: Site, a: Value, *args: Any, **options: Any) -> Any:
        site.within_examples([-2, -1])
        return function(a, *args, **options)

    return rule


def _solve(a: Value, b: Value, left: bool = True) -> Value:
    """Unlike NumPy, torch takes a `b` that has one axis fewer than `a` as vectors."""
    if b.shape == a.shape[:-1]:
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b) if left else b @ linalg.inv(a)


def _cholesky(a: Value, upper: bool = False) -> Value:
    """Torch reads one triangle too, but shares the gradient between both."""
    mirrored = ops.transpose(a, [*range(a.ndim - 2), -1, -2])
    half = (mirrored - a) / 2
    return linalg.cholesky(a + (half - ops.stop_gradient(half)), upper=upper)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    "permute": lambda site, x, dims: ops.transpose(x, dims),
    "expand": lambda site, x, *_, **__: ops.broadcast_to(x, site.shape),
    "repeat": _repeat,
    "cat": lambda site, parts, dim=0: ops.concat([x for x in parts if x.shape != (0,)], dim),
    "split_with_sizes": _split,
    "slice": _slice,
    "select": lambda site, x, dim, index: _at(x, dim, index),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "flip": _flip,
    "constant_pad_nd": _pad,
    "diagonal": _diagonal,
    "index": _index,
    "index_put": _assign_where,
    "index_select": _index_select,
    "gather": _gather,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "cumsum": _cumsum,
    "sort": _sort,
    "embedding": _embedding,
    **dict.fromkeys(("full", "full_like", "fill"), lambda site, _, value: _filled(site, value)),
    **dict.fromkeys(
        ("empty", "empty_like", "empty_permuted", "empty_strided"),
        lambda site, *_: _filled(site, 0),
    ),
    "scalar_tensor": _filled,
    "arange": lambda site, *bounds: np.arange(*bounds),
    **dict.fromkeys(("rand", "rand_like"), lambda site, _: noise.uniform(site)),
    **dict.fromkeys(("randn", "randn_like"), lambda site, _: noise.normal(site)),
    "bernoulli": lambda site, x, p=None: noise.bernoulli(site, x if p is None else p),
    "native_dropout": noise.dropout,
    "sum": _reduction(ops.sum),
    "mean": _reduction(ops.mean),
    "amax": _reduction(ops.max),
    "amin": _reduction(ops.min),
    "any": _any,
    "logsumexp": _reduction(ops.logsumexp),
    "max": _extreme(ops.max, ops.argmax),
    "min": _extreme(ops.min, ops.argmin),
    "argmax": lambda site, x, dim=None, keepdim=False: ops.argmax(x, dim, keepdim),
    "argmin": lambda site, x, dim=None, keepdim=False: ops.argmin(x, dim, keepdim),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "_trilinear": _trilinear,
    "prod": _product,
    "linalg_vector_norm": _norm,
    "linalg_solve": _on_matrices(_solve),
    **dict.fromkeys(("linalg_inv", "inverse"), _on_matrices(linalg.inv)),
    **dict.fromkeys(("linalg_slogdet", "slogdet"), _on_matrices(linalg.slogdet)),
    "linalg_cholesky": _on_matrices(_cholesky),
    "_softmax": _softmax(ops.softmax),
    "_log_softmax": _softmax(ops.log_softmax),
    **dict.fromkeys(("mm", "bmm"), lambda site, a, b: a @ b),
    "addmm": _addmm,
    "scaled_dot_product_attention": _attention,
    **WINDOWED,
    "recur": recur,
    "linear": lambda site, x, weight, bias=None: _affine(linear(x, weight), None, bias),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    **dict.fromkeys(
        ("_native_batch_norm_legit", "_native_batch_norm_legit_functional"), _batch_norm
    ),
    "_native_batch_norm_legit_no_training": _stored_batch_norm,
}
