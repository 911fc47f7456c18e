"""Convolutions and pooling, by torch's own kernels, and the windows that remain without them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from graphc.ir.arrays import Labels, fixed_size, reshape, transpose
from graphc.ir.graph import rewrite
from graphc.ir.node import Dim, Node, Op, Type
from graphc.ir.sliding import OverlapAdd, Stencil
from graphc.passes.convolutions import Convolution, Factor, convolution

Axes: TypeAlias = tuple[int, ...]
Stencils: TypeAlias = tuple[tuple[int, ...], ...]
"""As plain tuples, which FX can write into code."""
_MOST_AXES = 3
"""Of space, in torch's convolutions."""


@dataclass(frozen=True)
class Convolve(Op):
    """`(image, kernel)`, laid out as torch's `convolution` takes them."""

    stencils: tuple[Stencil, ...]
    groups: int
    transposed: bool

    def infer(self, *operands: Node) -> Type:
        image, kernel = operands
        resize = Stencil.length if self.transposed else Stencil.positions
        pairs = zip(self.stencils, image.shape[2:], strict=True)
        space = (resize(s, size) if isinstance(size, int) else size for s, size in pairs)
        channels = kernel.shape[1] * self.groups if self.transposed else kernel.shape[0]
        return Type(image.dtype, (image.shape[0], channels, *space))


def find_convolutions(roots: Sequence[Node]) -> list[Node]:
    """A pass that makes a `Convolve` of each convolution whose kernel has a fixed size."""

    def rule(node: Node, operands: list[Node]) -> Node:
        node = node.with_operands(operands)
        found = convolution(node)
        if found is None or len(found.space) > _MOST_AXES:
            return node
        is_fixed = all(isinstance(n, int) and n for n in found.kernel.node.shape)
        return _native(node, found) if is_fixed else node

    return rewrite(roots, rule)


def _native(node: Node, x: Convolution) -> Node:
    image, kernel, transposed = x.image.labels, x.kernel.labels, isinstance(x.sliding, OverlapAdd)
    batch = tuple(a for a in image if a not in kernel and a not in x.space)
    groups = tuple(a for a in image if a in kernel and a in x.out)
    inputs = tuple(a for a in image if a not in x.out)
    outputs = tuple(a for a in x.out if a not in image)
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    sizes = dict(zip(x.out, node.shape, strict=True))

    op = Convolve(x.sliding.stencils, fixed_size(sizes[a] for a in groups), transposed)
    result = op(
        _merged(x.image, batch, groups + inputs, x.space),
        _merged(x.kernel, groups + first, second, x.taps),
    )
    order = batch + groups + outputs + x.space
    return transpose(reshape(result, [sizes[a] for a in order]), [order.index(a) for a in x.out])


def _product(sizes: Sequence[Dim]) -> Dim:
    return reduce(mul, [size for size in sizes if size != 1] or [1])


def _merged(x: Factor, first: Labels, second: Labels, rest: Labels) -> Node:
    """With one axis for the labels of `first`, one for those of `second`, and then the rest."""
    moved = transpose(x.node, [x.labels.index(a) for a in first + second + rest])
    cut, end = len(first), len(first + second)
    shape = moved.shape
    return reshape(moved, [_product(shape[:cut]), _product(shape[cut:end]), *shape[end:]])


def _padded(x: Tensor, axes: Sequence[int], margins: Sequence[Sequence[int]]) -> Tensor:
    """With zeros before and after each of these axes. A negative margin cuts."""
    widths = [0, 0] * x.dim()
    for axis, (before, after) in zip(axes, margins, strict=True):
        widths[-2 * axis - 2], widths[-2 * axis - 1] = before, after
    if any(width > 0 for width in widths):
        x = functional.pad(x, [max(width, 0) for width in widths])
    if any(width < 0 for width in widths):
        x = functional.pad(x, [min(width, 0) for width in widths])
    return x


def _split_margins(stencils: Stencils) -> tuple[list[int], list[tuple[int, int]]]:
    """Torch has one margin for both ends of an axis: that, and what is left over at each end."""
    common = [max(min(stencil[-2:]), 0) for stencil in stencils]
    return common, [(s[-2] - n, s[-1] - n) for s, n in zip(stencils, common, strict=True)]


def convolve(x: Tensor, kernel: Tensor, stencils: Stencils, groups: int) -> Tensor:
    _, stride, dilation, *_ = map(list, zip(*stencils, strict=True))
    if 0 in x.shape[2:]:  # which torch refuses, whatever the margins
        windows = unfold(x, tuple(range(2, x.dim())), stencils)
        return x.new_zeros(x.shape[0], kernel.shape[0], *windows.shape[2 : x.dim()])
    common, rest = _split_margins(stencils)
    x, none = _padded(x, range(2, x.dim()), rest), [0] * len(stencils)
    return torch.convolution(x, kernel, None, stride, common, dilation, False, none, groups)


def convolve_transposed(x: Tensor, kernel: Tensor, stencils: Stencils, groups: int) -> Tensor:
    _, stride, dilation, *_ = map(list, zip(*stencils, strict=True))
    if 0 in x.shape[2:]:  # a ragged axis, which one more position does not change
        space, more = range(2, x.dim()), [(0, int(size == 0)) for size in x.shape[2:]]
        y = convolve_transposed(_padded(x, space, more), kernel, stencils, groups)
        return _padded(y, space, [(0, -n) for _, n in more])
    common, rest = _split_margins(stencils)
    y = torch.convolution(x, kernel, None, stride, common, dilation, True, [0] * len(rest), groups)
    return _padded(y, range(2, x.dim()), [(-before, -after) for before, after in rest])


def unfold(x: Tensor, axes: Axes, stencils: Stencils) -> Tensor:
    for axis, (size, stride, dilation, before, after) in zip(axes, stencils, strict=True):
        span, x = (size - 1) * dilation + 1, _padded(x, [axis], [(before, after)])
        if x.shape[axis] < span:
            x = x.narrow(axis, 0, 0).unsqueeze(-1).expand(*[-1] * x.dim(), size)
        else:
            x = x.unfold(axis, span, stride)[..., ::dilation]
    return x


def overlap_add(x: Tensor, axes: Axes, stencils: Stencils) -> Tensor:
    for axis, (size, stride, dilation, before, after) in zip(
        axes[::-1], stencils[::-1], strict=True
    ):
        count, shape = x.shape[axis], list(x.shape[:-1])
        shape[axis] = (count - 1) * stride + (size - 1) * dilation + 1
        starts, taps = (torch.arange(n, device=x.device) for n in (count, size))
        places = (starts[:, None] * stride + taps * dilation).flatten()
        total = x.new_zeros(shape).index_add(
            axis, places, x.movedim(-1, axis + 1).flatten(axis, axis + 1)
        )
        x = _padded(total, [axis], [(-before, -after)])
    return x


def reduce_window(x: Tensor, axes: Axes, stencils: Stencils, kind: str) -> Tensor:
    if len(axes) > 2:  # from the last, so that the first of equal maxima stays the first
        return reduce_window(
            reduce_window(x, axes[-2:], stencils[-2:], kind), axes[:-2], stencils[:-2], kind
        )
    if len(axes) == 1:
        flat = (1, 1, 1, 0, 0)
        return reduce_window(x.unsqueeze(-1), (x.dim(), *axes), (flat, *stencils), kind).squeeze(-1)
    size, stride, dilation, *_ = map(list, zip(*stencils, strict=True))
    if 0 in x.shape or (kind == "sum" and max(dilation) > 1):
        return unfold(x, axes, stencils).sum((-2, -1))
    x = _padded(x, axes, [stencil[-2:] for stencil in stencils]).movedim(axes, (-2, -1))
    images = x if x.dim() == 4 else x.reshape(1, -1, *x.shape[-2:])
    if kind == "max":
        y = functional.max_pool2d(images, size, stride, 0, dilation)
    else:
        y = functional.avg_pool2d(images, size, stride, divisor_override=1)
    return y.reshape(*x.shape[:-2], *y.shape[-2:]).movedim((-2, -1), axes)
