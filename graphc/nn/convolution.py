"""Convolutions, with PyTorch's arguments, weights and initial distributions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphc.arguments import unknown, whole
from graphc.errors import InputError
from graphc.ir.arrays import contract
from graphc.ir.sliding import OverlapAdd, Stencil
from graphc.nn.layer import Layer
from graphc.nn.windows import Along, Sizes, image, last_axes, padded, per_axis, unfold
from graphc.ops.arguments import as_tuple
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike, apply, describe

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_SPACE, _TAPS = "xyz", "uvw"
"""The letters of up to three axes of space, and of their taps."""


def convolve(
    x: Value,
    weight: Value,
    bias: Value | None,
    stencils: Sequence[Stencil],
    groups: int = 1,
    mode: str = "constant",
) -> Value:
    """`[..., channels, *space]` by `[out_channels, channels / groups, *taps]`."""
    space, taps = _SPACE[: len(stencils)], _TAPS[: len(stencils)]
    x, weight, g = _grouped(x, weight, groups)
    along: Along = last_axes(x, stencils)
    x, along = (x, along) if mode == "constant" else padded(x, along, mode)
    windows, order, kept = unfold(x, along)
    own = "".join(taps[axis - x.ndim] for axis in order)
    y = _product(f"{g}i{space}{own},{g}oi{taps}->{g}o{space}", windows, weight)
    return _finished(y[kept], bias, len(stencils), groups)


def convolve_transposed(
    x: Value, weight: Value, bias: Value | None, stencils: Sequence[Stencil], groups: int = 1
) -> Value:
    """`[..., channels, *space]` by `[channels, out_channels / groups, *taps]`.

    Each position adds a window to the result, whose margins are cut off. A negative one is added.
    """
    space, taps = _SPACE[: len(stencils)], _TAPS[: len(stencils)]
    if not all(isinstance(size, int) and size for size in x.shape[-len(stencils) :]):
        raise shape_error(
            f"a transposed convolution cannot enlarge {describe(x)}",
            "Its axes of space must be fixed, and at least 1 long",
        )
    x, weight, g = _grouped(x, weight, groups)
    windows = _product(f"{g}i{space},{g}io{taps}->{g}o{space}{taps}", x, weight)
    y = apply(OverlapAdd(tuple(last_axes(x, stencils)), tuple(stencils)), windows)
    return _finished(y, bias, len(stencils), groups)


def _grouped(x: Value, weight: Value, groups: int) -> tuple[Value, Value, str]:
    """Both with an axis of groups, and its letter, if there are several."""
    if groups == 1:
        return x, weight, ""
    axis, (first, *rest) = x.ndim + 1 - weight.ndim, weight.shape
    x = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return x, weight.reshape(groups, first // groups, *rest), "g"


def _product(subscripts: str, x: Value, weight: Value) -> Value:
    """An einsum that keeps the leading axes of `x`, and even axes of size 1 in one `Contract`."""
    left, right, out = (list(map(ord, term)) for term in re.split(",|->", subscripts))
    lead = range(x.ndim - len(left))
    return apply(lambda a, b: contract(a, [*lead, *left], b, right, [*lead, *out]), x, weight)


def _finished(y: Value, bias: Value | None, rank: int, groups: int) -> Value:
    if groups > 1:
        y = y.reshape(*y.shape[: -2 - rank], groups * y.shape[-1 - rank], *y.shape[-rank:])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


class _Convolution(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        self.in_channels = whole("in_channels", in_channels, 1)
        self.out_channels = whole("out_channels", out_channels, 1)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.groups = whole("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise InputError(
                f"`groups` must divide both {in_channels} and {out_channels} channels, "
                f"which {groups} does not."
            )
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise unknown("`padding`", padding, ["same", "valid"])
        self.padding = (
            padding if isinstance(padding, str) else per_axis("padding", padding, self._rank, 0)
        )
        if self.padding == "same" and max(self.stride) > 1:
            raise InputError('`padding="same"` needs a `stride` of 1. Give the padding as ints.')
        if padding_mode not in _PAD_MODES:
            raise unknown("`padding_mode`", padding_mode, _PAD_MODES)
        self.padding_mode = padding_mode
        self._has_bias = bias

    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def build(self) -> None:
        shape = self._weight_shape()
        fan, width = math.prod(shape[1:]), self.out_channels
        self.weight = self.parameter("weight", self._uniform(fan, *shape))
        self.bias = self.parameter("bias", self._uniform(fan, width)) if self._has_bias else None

    def _stencils(self) -> list[Stencil]:
        bare = list(map(Stencil, self.kernel_size, self.stride, self.dilation))
        if self.padding == "same":
            return [w._replace(before=(w.span - 1) // 2, after=w.span // 2) for w in bare]
        if isinstance(self.padding, str):
            return bare
        return [w._replace(before=n, after=n) for w, n in zip(bare, self.padding, strict=True)]

    def forward(self, x: ValueLike) -> Value:
        along, mode = self._stencils(), _PAD_MODES[self.padding_mode]
        x = image(self, x, self._rank, self.in_channels, along)
        return convolve(x, self.weight, self.bias, along, self.groups, mode)


class Conv1d(_Convolution):
    """`[..., in_channels, length]` to `[..., out_channels, length]`. The length may be ragged."""

    _rank = 1


class Conv2d(_Convolution):
    """`[..., in_channels, height, width]` to `[..., out_channels, height, width]`."""

    _rank = 2


class ConvTranspose2d(_Convolution):
    """The transpose of a `Conv2d`, which enlarges `[..., in_channels, height, width]`."""

    _rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode != "zeros":
            raise unknown("`padding_mode` of a transposed convolution", padding_mode, ["zeros"])
        padding = per_axis("padding", padding, self._rank, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.output_padding = per_axis("output_padding", output_padding, self._rank, 0)
        if np.any(self.output_padding >= np.maximum(self.stride, self.dilation)):
            raise InputError(
                f"`output_padding` must be below `stride` or `dilation`, not {output_padding!r}."
            )

    def _weight_shape(self) -> tuple[int, ...]:
        return self.in_channels, self.out_channels // self.groups, *self.kernel_size

    def forward(self, x: ValueLike, output_size: Sequence[int] | None = None) -> Value:
        """`output_size`, a height and a width, takes the place of `output_padding`."""
        x, along = image(self, x, self._rank, self.in_channels), self._stencils()
        problem = f"ConvTranspose2d `{self._added_as}` cannot enlarge {describe(x)}"
        if not all(isinstance(size, int) and size for size in x.shape[-2:]):
            raise shape_error(problem, "Its height and width must be fixed, and at least 1")
        least = np.array(list(map(Stencil.length, along, x.shape[-2:])))
        extra = np.array(self.output_padding)
        if output_size is not None:
            extra = per_axis("output_size", as_tuple(output_size)[-2:], self._rank) - least
            if np.any((extra < 0) | (extra >= self.stride)):
                sizes = f"from {least.tolist()} to {(least + self.stride - 1).tolist()}"
                raise shape_error(f"{problem} to {output_size}", f"Give sizes {sizes}")
        if np.any(least + extra < 1):
            raise shape_error(problem, "Its `padding` cuts off the whole result; give less")
        along = [w._replace(after=w.after - int(n)) for w, n in zip(along, extra, strict=True)]
        return convolve_transposed(x, self.weight, self.bias, along, self.groups)
