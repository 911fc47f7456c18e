"""Fused attention by torch's own kernels. Segments of like lengths are padded to one batch.

The host's copy of the segments decides each batch's shape, and the device's gives its rows, so
that neither waits for the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class TensorMask(NamedTuple):
    """A `Mask` as a function of features that broadcast to `[segments, heads, queries, keys]`."""

    by_query: int
    """How many of the features are the queries'."""
    has_factor: bool
    evaluate: Callable[[torch.device, Sequence[Tensor]], dict[str, Tensor]]


MASKS: dict[str, TensorMask] = {}
"""By their text, since the arguments of a compiled op are plain data."""

_CALL_SCORES = 1 << 15
"""So many take as long to compute as one more batch takes to set up."""
_MOST_SCORES = 1 << 20
"""Where a mask has a value for each pair, queries are taken in blocks of no more than this."""


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Torch would store the scores unless the widths are equal, and on a GPU a multiple of 4."""
    width = v.shape[-1]
    common = -(-max(q.shape[-1], width) // 4) * 4
    q, k, v = (
        x if x.shape[-1] == common else F.pad(x, (0, common - x.shape[-1])) for x in (q, k, v)
    )
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=1.0)[..., :width]


def dense(q: Tensor, k: Tensor, v: Tensor, queries: int, keys: int, is_causal: bool) -> Tensor:
    """Where all segments have the same lengths."""
    if q.shape[0] == 0:
        return v.new_zeros(v.shape)
    given = (q, queries), (k, keys), (v, keys)
    q, k, v = (torch.unflatten(x, 0, (-1, length)).transpose(1, 2) for x, length in given)
    return _fused(q, k, v, None, is_causal).transpose(1, 2).flatten(0, 1)


class _Rows:
    """Some positions of each of a batch's segments. Padding repeats a segment's last row."""

    def __init__(self, spans: Tensor, start: int, stop: int) -> None:
        first, count = spans[:, :1], spans[:, 1:]
        self.positions = torch.arange(start, stop, device=spans.device)
        self.is_real = self.positions < count
        self._rows = (first + torch.minimum(self.positions, count - 1)).flatten()

    def take(self, x: Tensor) -> Tensor:
        """`[segments, heads, positions, ...]`"""
        return torch.unflatten(x.index_select(0, self._rows), 0, self.is_real.shape).transpose(1, 2)

    def places(self, spare: int) -> Tensor:
        """The rows, with padding sent to a spare one."""
        return torch.where(self.is_real.flatten(), self._rows, spare)


def _batches(
    segments: Tensor, on_host: Tensor, heads: int
) -> Iterator[tuple[Tensor, list[int], list[int]]]:
    """The segments that have pairs, longest first, in batches that padding adds little to."""

    def order(table: Tensor) -> Tensor:
        queries, keys = table[:, 1], table[:, 3]
        return torch.argsort((queries + keys) * (queries * keys > 0), descending=True, stable=True)

    sizes = [x for x in on_host[order(on_host)][:, 1::2].tolist() if all(x)]
    segments, start = segments[order(segments)], 0
    while start < len(sizes):
        stop, height, width, real = start, 0, 0, 0
        while stop < len(sizes):
            queries, keys = sizes[stop]
            height, width, real = max(height, queries), max(width, keys), real + queries * keys
            if (stop + 1 - start) * height * width > real * 1.25 + _CALL_SCORES / heads:
                break
            stop += 1
        yield (
            segments[start:stop],
            [x for x, _ in sizes[start:stop]],
            [x for _, x in sizes[start:stop]],
        )
        start = stop


def _blocks(
    features: Sequence[Tensor],
    segments: Tensor,
    on_host: Tensor,
    heads: int,
    is_causal: bool,
    name: str,
) -> Iterator[tuple[_Rows, _Rows, Callable[[Tensor, Tensor, Tensor], Tensor]]]:
    """Queries and keys, with the function that attends with their padded rows."""
    mask = MASKS[name]
    for batch, heights, widths in _batches(segments, on_host, heads):
        height, width = max(heights), max(widths)
        # Causality hides the padding from all queries but those past the last key.
        is_padded = any(
            w < width and (h > w or not is_causal) for h, w in zip(heights, widths, strict=True)
        )
        is_by_pair = mask.by_query or mask.has_factor or (is_causal and (is_padded or features))
        step = max(1, _MOST_SCORES // (len(batch) * heads * width)) if is_by_pair else height
        for start in range(0, height, step):
            stop = min(start + step, height)
            queries = _Rows(batch[:, :2], start, stop)
            keys = _Rows(batch[:, 2:], 0, min(width, stop) if is_causal else width)
            if not (is_by_pair or is_padded or features):
                yield queries, keys, partial(_fused, mask=None, is_causal=is_causal)
                continue
            is_seen = keys.is_real[:, None, None]
            if is_causal:
                is_seen = is_seen & (queries.positions[:, None] >= keys.positions)
            given = [queries.take(x).unsqueeze(3) for x in features[: mask.by_query]]
            given += [keys.take(x).unsqueeze(2) for x in features[mask.by_query :]]
            yield queries, keys, partial(_masked, is_seen, mask.evaluate(segments.device, given))


def _masked(is_seen: Tensor, mask: dict[str, Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    bias = torch.where(is_seen, mask.get("bias", q.new_zeros(())), -torch.inf)
    if "factor" not in mask and "bias" in mask:
        return _fused(q, k, v, bias, False)
    scores = torch.where(is_seen, q @ k.mT + bias, -torch.inf)
    peak = scores.detach().amax(3, keepdim=True).clamp(min=torch.finfo(q.dtype).min)
    shares = (scores - peak).exp()
    total = shares.sum(3, keepdim=True)
    return (shares * mask.get("factor", 1)) @ v / (total + (total == 0))


def _as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _with_spare_row(x: Tensor, width: int) -> Tensor:
    return x.new_zeros((x.shape[0] + 1, x.shape[1], width))


@torch.library.custom_op("graphc::attention", mutates_args=())
def _attention(
    operands: list[Tensor], segments: Tensor, on_host: Tensor, is_causal: bool, mask: str
) -> Tensor:
    q, k, v, *features = operands
    mixed = _with_spare_row(q, v.shape[2])
    for queries, keys, attend in _blocks(features, segments, on_host, q.shape[1], is_causal, mask):
        block = attend(queries.take(q), keys.take(k), keys.take(v))
        mixed.index_copy_(0, queries.places(len(q)), _as_rows(block))
    return mixed[:-1]


@torch.library.custom_op("graphc::attention_gradients", mutates_args=())
def _gradients(
    cotangent: Tensor,
    operands: list[Tensor],
    segments: Tensor,
    on_host: Tensor,
    is_causal: bool,
    mask: str,
) -> list[Tensor]:
    """Of `q`, `k` and `v`. Each block is computed again, and differentiated by torch."""
    q, k, v, *features = operands
    totals = [_with_spare_row(x, x.shape[2]) for x in (q, k, v)]
    for queries, keys, attend in _blocks(features, segments, on_host, q.shape[1], is_causal, mask):
        seed = torch.where(queries.is_real[:, None, :, None], queries.take(cotangent), 0)
        parts = torch.func.vjp(attend, queries.take(q), keys.take(k), keys.take(v))[1](seed)
        for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
            total.index_add_(0, rows.places(len(total) - 1), _as_rows(part))
    return [total[:-1] for total in totals]


_attention.register_fake(lambda xs, *_: xs[0].new_empty((*xs[0].shape[:2], xs[2].shape[2])))
_gradients.register_fake(lambda cotangent, xs, *_: [x.new_empty(x.shape) for x in xs[:3]])


def gradients(cotangent: Tensor, operands: Sequence[Tensor], *rest: Any) -> Any:
    return _gradients(cotangent.detach(), [x.detach() for x in operands], *rest)


class _Attention(torch.autograd.Function):
    """`torch.func` cannot use a gradient that is registered with the op itself."""

    @staticmethod
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Tensor,
        on_host: Tensor,
        is_causal: bool,
        mask: str,
        *features: Tensor,
    ) -> Any:
        return _attention([q, k, v, *features], segments, on_host, is_causal, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:3], *inputs[7:], *inputs[3:5])
        ctx.options = inputs[5:7]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        *operands, segments, on_host = ctx.saved_tensors
        found = gradients(cotangent, operands, segments, on_host, *ctx.options)
        return *found, *[None] * (len(operands) + 1)


def segmented(
    operands: list[Tensor], segments: Tensor, on_host: Tensor, is_causal: bool, mask: str
) -> Tensor:
    mixed: Tensor = _Attention.apply(
        *operands[:3], segments, on_host, is_causal, mask, *operands[3:]
    )  # type: ignore[no-untyped-call]
    return mixed
