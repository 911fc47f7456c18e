"""Running sums and sorts, along an axis or within the segments that `positions` marks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _by_row(column: Tensor, like: Tensor) -> Tensor:
    return column.reshape(column.shape[0], *[1] * (like.dim() - 1))


def cumsum(x: Tensor, axis: int, reverse: bool, positions: Tensor | None = None) -> Tensor:
    if positions is not None:
        sums: Tensor = _SegmentCumsum.apply(x, positions, reverse)  # type: ignore[no-untyped-call]
        return sums
    return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


@torch.library.custom_op("graphc::segment_cumsum", mutates_args=())
def _segment_cumsum(x: Tensor, positions: Tensor, reverse: bool) -> Tensor:
    """Each pass doubles the rows that a sum covers.

    One running sum less each segment's start would let one example's NaN or rounding reach another.
    """
    sums, count = x.clone(memory_format=torch.contiguous_format), x.shape[0]
    longest = int(positions.max()) + 1 if x.is_cpu and count else count  # never wait for a GPU
    for bit in range(max(longest - 1, 0).bit_length()):
        step = 1 << bit
        source, target = (sums[step:], sums[:-step]) if reverse else (sums[:-step], sums[step:])
        target += torch.where(_by_row(positions[step:] >= step, x), source, 0)
    return sums


_segment_cumsum.register_fake(lambda x, positions, reverse: x.new_empty(x.shape))


class _SegmentCumsum(torch.autograd.Function):
    """`torch.func` cannot use a gradient that is registered with the op itself."""

    @staticmethod
    def forward(x: Tensor, positions: Tensor, reverse: bool) -> Any:
        return _segment_cumsum(x, positions, reverse)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.reverse = inputs[2]

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return cumsum(slope, 0, not ctx.reverse, *ctx.saved_tensors), None, None


def argsort(x: Tensor, axis: int, reverse: bool, positions: Tensor | None = None) -> Tensor:
    order = torch.argsort(x.detach(), dim=axis, descending=reverse, stable=True)
    if positions is None:
        return order
    starts = torch.arange(x.shape[0], device=x.device) - positions
    return positions[order].gather(0, torch.argsort(starts[order], dim=0, stable=True))
