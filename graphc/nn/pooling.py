"""Max and average pooling, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphc import ops
from graphc.arguments import whole
from graphc.errors import InputError
from graphc.ir.sliding import Stencil
from graphc.nn.layer import Layer
from graphc.nn.windows import Sizes, image, per_axis, pool
from graphc.ops.arguments import as_tuple
from graphc.value import Value, ValueLike, asarray


class _Pool(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", kernel_size if stride is None else stride, self._rank)
        self.padding = per_axis("padding", padding, self._rank, 0)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.ceil_mode = ceil_mode
        if any(2 * n > size for n, size in zip(self.padding, self.kernel_size, strict=True)):
            raise InputError(f"`padding` must be at most half of `kernel_size`, not {padding!r}.")

    def _stencils(self) -> list[Stencil]:
        settings = self.kernel_size, self.stride, self.dilation, self.padding, self.padding
        along = list(map(Stencil._make, zip(*settings, strict=True)))
        if not self.ceil_mode:
            return along
        # The last window may overhang by less than a stride, but may not start in the margin.
        return [w._replace(after=min(w.after + w.stride, w.span) - 1) for w in along]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise InputError(
                "`return_indices` is not supported. Find the positions with `gx.argmax`, or "
                "unpool with `gx.grad(gx.sum(pool(x) * gx.stop_gradient(values)), x)`."
            )
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: ValueLike) -> Value:
        along = self._stencils()
        x = image(self, x, self._rank, stencils=along)
        y = pool(x, along, "max")
        for size, window in zip(x.shape[-self._rank :], along, strict=True):
            if window.before and not isinstance(size, int):
                y = ops.where(size > 0, y, 0)  # an empty example's window holds margins alone
        return y


class MaxPool1d(_MaxPool):
    """Each window's maximum, on `[..., channels, length]`. The first of a tie gets the gradient."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """As `MaxPool1d`, on `[..., channels, height, width]`."""

    _rank = 2


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad
        self.divisor_override = (
            None if divisor_override is None else whole("divisor_override", divisor_override, 1)
        )

    def forward(self, x: ValueLike) -> Value:
        along = self._stencils()
        x = image(self, x, self._rank, stencils=along)
        return pool(x, along, "sum") / (self.divisor_override or self._counts(x, along))

    def _counts(self, x: Value, along: list[Stencil]) -> Value | int:
        """How many elements each window averages. What overhangs in `ceil_mode` never counts."""
        if not self.ceil_mode and (self.count_include_pad or not any(w.before for w in along)):
            return math.prod(w.size for w in along)
        counted = ops.ones(x.shape[-self._rank :])
        if self.count_include_pad:
            margins = [(w.before, w.before) for w in along]
            counted = ops.pad(counted, margins, constant_values=1)
            along = [w._replace(before=0, after=w.after - w.before) for w in along]
        return ops.maximum(pool(counted, along, "sum"), 1)


class AvgPool1d(_AvgPool):
    """Each window's mean, on `[..., channels, length]`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """Each window's mean, on `[..., channels, height, width]`."""

    _rank = 2


class AdaptiveAvgPool2d(Layer):
    """Averages `[..., channels, height, width]` down to `output_size`. None keeps an axis."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        given = as_tuple(output_size)
        if len(given) not in (1, 2):
            raise InputError(f"`output_size` is an int or a tuple of 2, not {output_size!r}.")
        sizes = tuple(None if n is None else whole("output_size", n, 1) for n in given)
        self.output_size = sizes * (2 // len(sizes))

    def forward(self, x: ValueLike) -> Value:
        x = image(self, x, 2)
        for axis, bins in enumerate(self.output_size, x.ndim - 2):
            x = x if bins is None else _binned(x, axis, bins)
        return x


def _binned(x: Value, axis: int, bins: int) -> Value:
    """The means of `bins` parts of an axis. A row that a border cuts belongs to both parts."""
    size, rest = x.shape[axis], x.shape[axis + 1 :]
    if bins == 1:
        return ops.mean(x, axis, keepdims=True)
    if isinstance(size, int) and size >= bins and size % bins == 0:
        part = size // bins
        return pool(x, [Stencil(part, part), *[Stencil(1)] * len(rest)], "sum") / part
    length, number = ops.length(x, axis), ops.arange(bins)[:, None]
    if isinstance(size, int) and size:  # only the rows near each part
        rows = asarray(np.arange(bins)[:, None] * size // bins + np.arange(size // bins + 2))
        x = x[*[slice(None)] * axis, ops.minimum(rows, size - 1)]
    else:
        rows, x = ops.arange(length), ops.expand_dims(x, axis)
    inside = ((rows + 1) * bins > number * length) & (rows * bins < (number + 1) * length)
    inside = inside.reshape(*inside.shape, *[1] * len(rest))
    sums = ops.sum(ops.where(inside, x, 0), axis + 1)
    return sums / ops.maximum(ops.sum(inside, 1), 1)
