"""How a trace is lowered to torch's core ops, where torch's own way does not serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from graphc.importers.torch.resampling import RESAMPLING

aten = torch.ops.aten
_KEPT_WHOLE = (
    aten.linear.default,
    aten.index_add.default,
    aten.tril.default,
    aten.triu.default,
    aten.unfold.default,
    aten.softplus.default,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
    aten.logaddexp.default,
    aten.log_sigmoid.default,
    aten.special_log_ndtr.default,
    aten.linalg_solve.default,
    aten.linalg_inv.default,
    aten.inverse.default,
    aten.slogdet.default,
    aten.linalg_slogdet.default,
    aten.linalg_cholesky.default,
    aten.std.correction,
    aten.std_mean.correction,
)
"""Their decompositions are slower, or have gradients that are NaN where the op's are not."""
_PRODUCTS = (aten.matmul.default, aten.einsum.default)
"""Their decompositions would merge a ragged axis with its neighbours."""


def decompositions(is_single: bool) -> Any:
    """`is_single` says that the trace is of one example, so that no op can mix several."""
    table: Any = torch.export.default_decompositions()
    for op in (*_KEPT_WHOLE, *_PRODUCTS * is_single):
        table.pop(op, None)
    table.update(_REWRITES)
    for op in RESAMPLING:
        if op in table:
            table[op] = partial(_if_ragged, table[op])
    attention = aten.scaled_dot_product_attention.default
    table[attention] = partial(_unless_plain, table[attention])
    return table


def _unless_plain(decompose: Callable[..., Tensor], *args: Any, **options: Any) -> Any:
    """Attention stays whole unless it has what graphc's has not: dropout or grouped queries."""
    has_dropout = any(args[4:5]) or options.get("dropout_p")
    return (
        decompose(*args, **options) if has_dropout or options.get("enable_gqa") else NotImplemented
    )


def _if_ragged(decompose: Callable[..., Tensor], x: Tensor, *args: Any) -> Any:
    """The rule for resampling is quicker, but needs the sizes."""
    is_fixed = all(isinstance(size, int) for size in x.shape[2:])
    return NotImplemented if is_fixed else decompose(x, *args)


def _by_planes(pool: Callable[..., Tensor], x: Tensor, *settings: tuple[Any, Any]) -> Tensor:
    """Pools each plane of a volume, then across them.

    Each setting is a pair: its sizes, and the size that leaves an axis alone.
    """
    sizes = [([*given] * 3)[:3] for given, _ in settings]
    planes = pool(x.flatten(-4, -3), *(own[1:] for own in sizes))
    across = [[own[0], neutral] for own, (_, neutral) in zip(sizes, settings, strict=True)]
    pooled = pool(torch.unflatten(planes, -3, x.shape[-4:-2]).flatten(-2), *across)
    return torch.unflatten(pooled, -1, planes.shape[-2:])


def _max_pool3d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    pool = partial(functional.max_pool2d, ceil_mode=ceil_mode)
    return _by_planes(pool, x, (size, 1), (stride or size, 1), (padding, 0), (dilation, 1))


def _avg_pool3d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    def pool(x: Tensor, *window: Any) -> Any:
        return aten.avg_pool2d(x, *window, ceil_mode, count_include_pad, divisor and 1)

    return _by_planes(pool, x, (size, 1), (stride or size, 1), (padding, 0)) / (divisor or 1)


def _diagonal_scatter(
    x: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    rows, columns = (torch.arange(x.shape[dim], device=x.device) for dim in (dim1, dim2))
    is_on = columns - rows[:, None] == offset
    spread = part[..., torch.minimum(rows[:, None], columns) * is_on]
    return torch.where(is_on, spread, x.movedim((dim1, dim2), (-2, -1))).movedim(
        (-2, -1), (dim1, dim2)
    )


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = [part.select(dim, k - 1) for part in x.sort(dim=dim, stable=True)]
    return tuple(part.unsqueeze(dim) if keepdim else part for part in found)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, positions = _kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    return values.masked_fill(x.isnan().any(dim, keepdim), math.nan), positions


def _search_sorted(
    edges: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A count of the edges below each entry, which their order does not change."""
    edges, x = edges[..., None, :] if edges.dim() > 1 else edges, x[..., None]
    is_above = edges > x if right or side == "right" else edges >= x
    return (~is_above).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    a = a + torch.eye(a.shape[-1], dtype=a.dtype, device=a.device) if unitriangular else a
    inverse: Tensor = torch.linalg.inv(a)
    return inverse @ b if left else b @ inverse


def _determinant(a: Tensor) -> Tensor:
    sign, logarithm = torch.slogdet(a)
    return sign * logarithm.exp()


_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.max_pool3d.default: _max_pool3d,
    aten.avg_pool3d.default: _avg_pool3d,
    aten._adaptive_avg_pool3d.default: lambda x, size: _by_planes(
        functional.adaptive_avg_pool2d, x, (size, None)
    ),
    aten.cdist.default: lambda a, b, p=2, mode=None: torch.linalg.vector_norm(
        a[..., None, :] - b[..., None, :, :], p, -1
    ),
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.grid_sampler_2d.default: decomposition_table[aten.grid_sampler_2d.default],
    aten.kthvalue.default: _kth_value,
    aten.median.dim: _median,
    aten.searchsorted.Tensor: _search_sorted,
    aten.bucketize.Tensor: lambda x, edges, **options: _search_sorted(edges, x, **options),
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.linalg_det.default: _determinant,
}
"""Ops that torch keeps whole and that have no rule, in terms of those that have one."""
