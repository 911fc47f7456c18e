"""`EmbeddingBag` in terms of torch's other ops, which keep its examples apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    *,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **options: Any,
) -> Tensor:
    rows = functional.embedding(input, weight, padding_idx, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    is_word = (input != (-1 if padding_idx is None else padding_idx % weight.shape[0]))[..., None]
    reduce: Callable[[Tensor, str], Tensor] = _by_row
    if offsets is not None:
        reduce = partial(_by_offset, offsets, include_last_offset)
    counts = reduce(is_word.to(rows.dtype), "sum")
    if mode == "max":
        return torch.where(counts > 0, reduce(torch.where(is_word, rows, -math.inf), "amax"), 0)
    totals = reduce(torch.where(is_word, rows, 0), "sum")
    return totals / counts.clamp(min=1) if mode == "mean" else totals


def _by_row(rows: Tensor, reduction: str) -> Tensor:
    return rows.sum(1) if reduction == "sum" else rows.max(1).values


def _by_offset(offsets: Tensor, has_end: bool, rows: Tensor, reduction: str) -> Tensor:
    """A row's bag is the last that starts at it or before it."""
    offsets, length = offsets.long(), rows.shape[0]
    starts = offsets.new_zeros(length + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:length, None] - 1).expand_as(rows)
    empty = rows.new_zeros(offsets.shape[0], rows.shape[1])
    reduced = empty.scatter_reduce(0, bags, rows, reduction, include_self=False)
    return reduced[:-1] if has_end else reduced


class CheckedOffsets(TorchFunctionMode):
    """For real calls. On offsets that make no sense, torch's kernel may crash the process."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.embedding_bag and (offsets := kwargs["offsets"]) is not None:
            length, has_end = args[0].numel(), kwargs["include_last_offset"]
            bounds = offsets.tolist() if has_end else [*offsets.tolist(), length]
            if (
                len(bounds) < 2
                or bounds != sorted(bounds)
                or (bounds[0], bounds[-1]) != (0, length)
            ):
                raise ValueError(f"the bags' offsets must rise from 0 to their {length} entries")
        return func(*args, **kwargs or {})
