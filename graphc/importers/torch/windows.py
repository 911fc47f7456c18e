"""The rules for torch's convolutions and pooling, in the form of those in `rules`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from graphc import nn, ops
from graphc.importers.torch.examples import Site
from graphc.importers.torch.shapes import at
from graphc.ir.sliding import Stencil
from graphc.nn.convolution import convolve, convolve_transposed
from graphc.nn.windows import per_axis
from graphc.value import Value


def _convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    site.within_examples(range(1, x.ndim))
    if any(site.batch_axis(w.meta["val"]) is not None for w in site.node.all_input_nodes[1:]):
        raise site.mixes()
    settings = stride, dilation, padding, output_padding if transposed else 0
    columns = (per_axis(str(site), setting, x.ndim - 2, 0) for setting in settings)
    along = [
        Stencil(size, step, gap, margin, margin - extra)
        for size, step, gap, margin, extra in zip(weight.shape[2:], *columns, strict=True)
    ]
    if transposed and not all(isinstance(size, int) for size in x.shape[2:]):
        return _convolved_with_gaps(x, weight, bias, along, groups)
    return (convolve_transposed if transposed else convolve)(x, weight, bias, along, groups)


def _convolved_with_gaps(
    x: Value, weight: Value, bias: Value | None, stencils: Sequence[Stencil], groups: int
) -> Value:
    """A transposed convolution as a plain one, of flipped weights and of rows spread by zeros."""
    plain = []
    for axis, it in enumerate(stencils, 2):
        size, spread = x.shape[axis], [*x.shape]
        spread[axis] = size * it.stride
        x = ops.zeros(spread).at[*[slice(None)] * axis, ops.arange(size) * it.stride].add(x)
        weight = at(weight, axis, slice(None, None, -1))
        margins = it.span - 1 - it.before, it.span - it.stride - it.after
        plain.append(Stencil(it.size, 1, it.dilation, *margins))
    inputs, outputs, *taps = weight.shape
    weight = weight.reshape(groups, inputs // groups, outputs, -1).transpose(0, 2, 1, 3)
    return convolve(x, weight.reshape(groups * outputs, -1, *taps), bias, plain, groups)


def _max_pool(
    site: Site,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    """Without the second result, the positions."""
    site.within_examples([-2, -1])
    return [nn.MaxPool2d(kernel_size, stride or None, padding, dilation, False, ceil_mode)(x)]


def _avg_pool(
    site: Site, x: Value, kernel_size: Sequence[int], stride: Sequence[int] = (), *rest: Any
) -> Any:
    site.within_examples([-2, -1])
    return nn.AvgPool2d(kernel_size, stride or None, *rest)(x)


def _adaptive_avg_pool(site: Site, x: Value, output_size: Sequence[int]) -> Any:
    site.within_examples([-2, -1])
    return nn.AdaptiveAvgPool2d(output_size)(x)


def _adaptive_max_pool(site: Site, x: Value, output_size: Sequence[int]) -> list[Value]:
    """Without the positions. A row that a border cuts belongs to both parts."""
    site.within_examples([-2, -1])
    for bins in reversed(output_size):  # each turn pools the last axis and swaps the last two
        length, part = ops.length(x, -1), ops.arange(bins)[:, None]
        rows = ops.arange(length)
        inside = ((rows + 1) * bins > part * length) & (rows * bins < (part + 1) * length)
        parts = ops.where(inside, x[..., None, :], -math.inf)
        x = ops.sum(ops.where(rows == ops.argmax(parts, -1, keepdims=True), parts, 0), -1)
        x = ops.transpose(x, [*range(x.ndim - 2), -1, -2])
    return [x]


WINDOWED: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _avg_pool,
    "_adaptive_avg_pool2d": _adaptive_avg_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
}
