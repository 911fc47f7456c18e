"""The rules for layer, group, instance and batch norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc import ops
from graphc.importers.torch.examples import Site
from graphc.ops.reductions import centred
from graphc.value import Value


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardized(x: Value, axes: Sequence[int], eps: float) -> Value:
    return centred(x, axes) * (1 / ops.sqrt(ops.var(x, axes, keepdims=True) + eps))


def _layer_norm(
    site: Site, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    axes = range(-len(shape), 0)
    site.within_examples(axes)
    return [affine(_standardized(x, axes, eps), weight, bias)]


def _by_channel(x: Value, normalize: Callable[[Value], Value]) -> list[Value]:
    """Torch keeps channels on axis 1, and `normalize` wants them last."""
    order = [0, *range(2, x.ndim), 1]
    return [ops.transpose(normalize(ops.transpose(x, order)), np.argsort(order).tolist())]


def _group_norm(site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    *_, groups, eps = rest
    site.within_examples(range(1, x.ndim))
    grouped = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
    x = _standardized(grouped, range(2, grouped.ndim), eps).reshape(x.shape)
    return _by_channel(x, lambda rows: affine(rows, weight, bias))


def _batch_norm(site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    *running, _, momentum, eps = rest
    statistics = (running[0], running[1]) if running else None
    if site.batch_axis(site.operand()) not in (None, 1):
        layer = site.weights.batch_norm(x.shape[1], (weight, bias), statistics, momentum, eps)
        return [*_by_channel(x, layer), None, None, *running]  # a second call updates the same

    # Each example has statistics of its own. Instance norm gets here by making examples channels.
    def normalize(rows: Value) -> Value:
        if statistics:
            site.weights.track(statistics, rows, momentum)
        return affine(_standardized(rows, range(x.ndim - 1), eps), weight, bias)

    if statistics and site.lengths is None:
        raise site.unsupported()
    return [*_by_channel(x, normalize), None, None, *running]


def _stored_batch_norm(
    site: Site, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    mean, variance, _, eps = rest
    scale = 1 / ops.sqrt(variance + eps)
    return _by_channel(x, lambda rows: affine((rows - mean) * scale, weight, bias))


NORMS: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    **dict.fromkeys(
        ("_native_batch_norm_legit", "_native_batch_norm_legit_functional"), _batch_norm
    ),
    "_native_batch_norm_legit_no_training": _stored_batch_norm,
}
