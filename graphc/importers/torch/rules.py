"""Torch's core ops in graphc's, pointwise ones aside: `(site, *ATen's arguments) -> results`.

Most ways of mixing examples show in the result's shape. A rule whose op would not show it asks its
site to check. In a trace with ragged axes, a number that is computed from lengths comes as a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc import linalg, ops
from graphc.control import scan
from graphc.importers.torch.attention import attention
from graphc.importers.torch.examples import Site, value_dtype
from graphc.importers.torch.indexing import INDEXING
from graphc.importers.torch.noise import RANDOM
from graphc.importers.torch.norms import NORMS, affine
from graphc.importers.torch.packing import unpadded
from graphc.importers.torch.recurrent import recur
from graphc.importers.torch.resampling import RESAMPLED
from graphc.importers.torch.shapes import SHAPING, Dims, at, axes_of, positions
from graphc.importers.torch.windows import WINDOWED
from graphc.ops.products import linear
from graphc.value import Value

Rule = Callable[..., Any]


def _cumsum(site: Site, x: Value, dim: int) -> Value:
    site.within_examples([dim])
    return ops.cumsum(ops.astype(x, value_dtype(site.result.dtype)), dim)


def _reduction(op: Callable[..., Value]) -> Rule:
    return lambda site, x, dim=None, keepdim=False: op(x, axes_of(x, dim), keepdim)


def _any(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Unlike the other reductions, it takes an empty list to mean no axis."""
    return ops.any(x, () if dim == [] else axes_of(x, dim), keepdim)


def _extreme(reduce: Callable[..., Value], find: Callable[..., Value]) -> Rule:
    """`max(dim)` gives the whole gradient to the first of tied entries, and `max()` shares it."""

    def rule(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x)
        first = find(x, dim, keepdims=True)
        picked = ops.sum(ops.where(positions(x, dim) == first, x, 0), dim)
        return [picked.reshape(site.shape), first.reshape(site.shape)]

    return rule


def _variance(
    site: Site, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Value:
    return ops.var(x, axes_of(x, dim), keepdim, ddof=1 if correction is None else correction)


def _root(x: Value, order: float = 2) -> Value:
    """Its gradient at 0 is 0, as that of torch's norms is."""
    nonzero = ops.where(x == 0, 1, x)
    return ops.where(x == 0, 0, ops.sqrt(nonzero) if order == 2 else nonzero ** (1 / order))


def _deviation(site: Site, x: Value, dim: Dims = None, **options: Any) -> Value:
    return _root(_variance(site, x, dim, **options))


def _with_mean(spread: Rule) -> Rule:
    def rule(site: Site, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
        return [spread(site, x, dim, **options), ops.mean(x, axes_of(x, dim)).reshape(site.shape)]

    return rule


def _trilinear(site: Site, *arguments: Any) -> Value:
    a, b, c = (
        ops.expand_dims(x, new) for x, new in zip(arguments[:3], arguments[3:6], strict=True)
    )
    return ops.sum(a * b * c, arguments[6])


def _product(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
    ones = ops.ones_like(ops.sum(x, dim))
    if isinstance(x.shape[dim], int):
        found = math.prod((at(x, dim, i) for i in range(x.shape[dim])), start=ones)
    else:
        factors = ops.transpose(x, [dim, *(axis for axis in range(x.ndim) if axis != dim)])
        found, _ = scan(lambda product, factor: (product * factor, None), ones, factors)
    return found.reshape(site.shape)


def _norm(site: Site, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Value:
    axes, sizes = axes_of(x, dim), ops.abs(x)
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


def _addmm(site: Site, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return (a @ b) * alpha + (bias * beta if beta else 0)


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
    **SHAPING,
    **INDEXING,
    **NORMS,
    **RANDOM,
    **RESAMPLED,
    "cumsum": _cumsum,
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
    **dict.fromkeys(("mm", "bmm", "matmul"), lambda site, a, b: a @ b),
    "einsum": lambda site, equation, operands, path=None: ops.einsum(equation, *operands),
    "addmm": _addmm,
    "scaled_dot_product_attention": attention,
    **WINDOWED,
    "recur": recur,
    "unpadded": unpadded,
    "linear": lambda site, x, weight, bias=None: affine(linear(x, weight), None, bias),
}
