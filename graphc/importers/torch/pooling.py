"""Stands in for torch's pooling functions where they would fix a ragged length."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _per_axis(setting: Any, rank: int) -> list[Any]:
    listed = [*setting] if isinstance(setting, tuple | list) else [setting]
    return (listed * rank)[:rank]


def _largest(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    """As in a pool, the first of a tie gets the gradient."""
    return x.max(dim, keepdim).values


def _pool(
    plain: Callable[..., Tensor],
    reduce: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    *args: Any,
    **options: Any,
) -> Tensor:
    """A window whose size is the length, as in `max_pool1d(x, x.shape[-1])`, is a reduction."""
    sizes = _per_axis(kernel_size, rank)
    strides = _per_axis(kernel_size if stride in (None, (), []) else stride, rank)
    for axis in reversed(range(-rank, 0)):
        if isinstance(sizes[axis], torch.SymInt) and sizes[axis] == input.shape[axis]:
            input, sizes[axis], strides[axis] = reduce(input, axis, True), 1, 1
    return plain(input, sizes, strides, *args, **options)


def _max_pool1d(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    settings = zip((1, 1, 0, 1), (kernel_size, stride, padding, dilation), strict=True)
    planar: list[Any] = [[neutral, *_per_axis(setting, 1)] for neutral, setting in settings]
    return torch.max_pool2d(x.unsqueeze(-2), *planar, ceil_mode=ceil_mode).squeeze(-2)  # type: ignore[misc]


def _adaptive_avg_pool(
    plain: Callable[..., Tensor], rank: int, input: Tensor, output_size: Any
) -> Tensor:
    """To one entry, torch takes a mean and then lays it out by a symbolic stride."""
    if _per_axis(output_size, rank) == [1] * rank:
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    return plain(input, output_size)


SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(
        (functional.max_pool1d, torch.max_pool1d), partial(_pool, _max_pool1d, _largest, 1)
    ),
    functional.max_pool2d: partial(_pool, functional.max_pool2d, _largest, 2),
    functional.avg_pool1d: partial(_pool, functional.avg_pool1d, torch.mean, 1),
    functional.avg_pool2d: partial(_pool, functional.avg_pool2d, torch.mean, 2),
    **{
        plain: partial(_adaptive_avg_pool, plain, rank)
        for rank, plain in enumerate(
            (functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d), 1
        )
    },
}
