"""Fused attention by torch's own kernels. Segments of like lengths are padded to one batch.

The host's copy of the segments decides each batch's shape, and the device's gives its rows, so
that neither waits for the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class TensorMask(NamedTuple):
    """A `Mask` as a function of features that broadcast to `[segments, heads, queries, keys]`."""

    by_query: int
    """How many of the features are the queries'."""
    has_bias: bool
    has_factor: bool
    evaluate: Callable[[torch.device, Sequence[Tensor]], dict[str, Tensor]]


MASKS: dict[str, TensorMask] = {}
"""By their text, since the arguments of a compiled op are plain data."""

_CALL_SCORES = 1 << 15
"""On a CPU, so many take as long to compute as one more batch takes to set up."""
_MOST_SCORES = 1 << 20
"""Where each pair has a value in memory, queries are taken in blocks of no more pairs than this."""
_GPU_FACTOR = 32
"""By which both are larger on other devices."""

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _has_flash(x: Tensor) -> bool:
    return x.is_cpu


def _widened(*arrays: Tensor) -> list[Tensor]:
    """Torch's fused kernels want one width, which on a GPU is a multiple of 4, and plain rows."""
    width = -(-max(x.shape[-1] for x in arrays) // 4) * 4
    padded = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in arrays)
    return [x if x.stride(-1) == 1 else x.contiguous() for x in padded]


def _by_segment(rows: Tensor, length: int) -> Tensor:
    """`[segments, heads, length, ...]`"""
    return torch.unflatten(rows, 0, (-1, length)).transpose(1, 2)


def _as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def dense(q: Tensor, k: Tensor, v: Tensor, queries: int, keys: int, is_causal: bool) -> Tensor:
    """Where all segments have the same lengths, and there is no mask."""
    if q.shape[0] == 0:
        return v.new_zeros(v.shape)
    q, k, wide = map(_by_segment, _widened(q, k, v), (queries, keys, keys))
    mixed = F.scaled_dot_product_attention(q, k, wide, is_causal=is_causal, scale=1.0)
    return _as_rows(mixed)[..., : v.shape[2]]


class _Rows:
    """Some positions of each of a batch's segments. Padding repeats a segment's last row."""

    def __init__(self, spans: Tensor, start: int, stop: int) -> None:
        first, count = spans[:, :1], spans[:, 1:]
        self.positions = torch.arange(start, stop, device=spans.device)
        self.is_real = self.positions < count
        self._rows = (first + torch.minimum(self.positions, count - 1)).flatten()

    def take(self, x: Tensor) -> Tensor:
        return _by_segment(x.index_select(0, self._rows), len(self.positions))

    def add(self, total: Tensor, x: Tensor) -> None:
        """`total` has a spare last row, which takes the padding."""
        rows = torch.where(self.is_real.flatten(), self._rows, len(total) - 1)
        total.index_add_(0, rows, _as_rows(x)[..., : total.shape[2]])


class _Block(NamedTuple):
    queries: _Rows
    keys: _Rows
    is_causal: bool = False
    bias: Tensor | None = None
    factor: Tensor | None = None

    def take(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries.take(q), self.keys.take(k), self.keys.take(v)

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        assert self.bias is not None
        scores = (q @ k.mT).add_(self.bias).masked_fill_(self.bias == -torch.inf, -torch.inf)
        peak = scores.amax(3, keepdim=True).clamp_(min=torch.finfo(q.dtype).min)
        total = scores.sub_(peak).exp_().sum(3, keepdim=True)
        return scores.div_(total + (total == 0))

    def dropped(self, x: Tensor) -> Tensor:
        return x if self.factor is None else x * self.factor


def _batches(
    segments: Tensor, on_host: Tensor, spare: float
) -> Iterator[tuple[Tensor, list[list[int]]]]:
    """The segments that have pairs, with their lengths. Padding adds a quarter and `spare`."""

    def longest_first(table: Tensor) -> Tensor:
        queries, keys = table[:, 1], table[:, 3]
        return table[
            ((queries + keys) * (queries * keys > 0)).argsort(descending=True, stable=True)
        ]

    sizes = [x for x in longest_first(on_host)[:, 1::2].tolist() if all(x)]
    segments, start = longest_first(segments), 0
    height = width = real = 0
    for stop, (queries, keys) in enumerate(sizes):
        height, width, real = max(height, queries), max(width, keys), real + queries * keys
        if (stop + 1 - start) * height * width > real * 1.25 + spare:
            yield segments[start:stop], sizes[start:stop]
            start, height, width, real = stop, queries, keys, queries * keys
    if sizes:
        yield segments[start : len(sizes)], sizes[start:]


def _blocks(
    operands: Sequence[Tensor],
    segments: Tensor,
    on_host: Tensor,
    is_causal: bool,
    name: str,
    *,
    is_fused: bool,
) -> Iterator[_Block]:
    (q, _, _, *features), mask = operands, MASKS[name]
    scale = (1 if q.is_cpu else _GPU_FACTOR) / q.shape[1]
    for batch, sizes in _batches(segments, on_host, _CALL_SCORES * scale):
        height, width = map(max, zip(*sizes, strict=True))
        # Causality hides the padding from all queries but those past the last key.
        shows_padding = any(w < width and (h > w or not is_causal) for h, w in sizes)
        if is_fused and not (mask.has_bias or shows_padding):
            yield _Block(_Rows(batch[:, :2], 0, height), _Rows(batch[:, 2:], 0, width), is_causal)
            continue
        is_by_pair = is_causal or mask.by_query or not is_fused
        step = max(1, int(_MOST_SCORES * scale) // (len(batch) * width)) if is_by_pair else height
        for start in range(0, height, step):
            stop = min(start + step, height)
            queries = _Rows(batch[:, :2], start, stop)
            keys = _Rows(batch[:, 2:], 0, min(width, stop) if is_causal else width)
            is_seen = keys.is_real[:, None, None]
            if is_causal:
                is_seen = is_seen & (queries.positions[:, None] >= keys.positions)
            given = [queries.take(x).unsqueeze(3) for x in features[: mask.by_query]]
            given += [keys.take(x).unsqueeze(2) for x in features[mask.by_query :]]
            found = mask.evaluate(q.device, given)
            bias = torch.where(is_seen, found.get("bias", q.new_zeros(())), -torch.inf)
            yield _Block(queries, keys, False, bias, found.get("factor"))


def _with_spare_row(x: Tensor, width: int) -> Tensor:
    return x.new_zeros((x.shape[0] + 1, x.shape[1], width))


@torch.library.custom_op("graphc::attention", mutates_args=())
def _attention(
    operands: list[Tensor], segments: Tensor, on_host: Tensor, is_causal: bool, mask: str
) -> list[Tensor]:
    """The result, and the logarithm of each query's total where the CPU's kernel will need it."""
    q, _, v, *_ = operands
    mixed, logs = _with_spare_row(q, v.shape[2]), _with_spare_row(q, 1)
    wide, is_fused = _widened(*operands[:3]), not MASKS[mask].has_factor
    for block in _blocks(operands, segments, on_host, is_causal, mask, is_fused=is_fused):
        q, k, v = block.take(*wide)
        if not is_fused:
            part = block.dropped(block.weights(q, k)) @ v
        elif _has_flash(q):
            part, log = _flash(q, k, v, 0.0, block.is_causal, attn_mask=block.bias, scale=1.0)
            block.queries.add(logs, log.unsqueeze(3))
        else:
            part = F.scaled_dot_product_attention(
                q, k, v, block.bias, 0.0, block.is_causal, scale=1.0
            )
        block.queries.add(mixed, part)
    return [mixed[:-1], logs[:-1]]


@torch.library.custom_op("graphc::attention_gradients", mutates_args=())
def _gradients(
    cotangent: Tensor,
    results: list[Tensor],
    operands: list[Tensor],
    segments: Tensor,
    on_host: Tensor,
    is_causal: bool,
    mask: str,
) -> list[Tensor]:
    """Of `q`, `k` and `v`. A GPU's kernel would take autograd, which fails inside an op."""
    totals = [_with_spare_row(x, x.shape[2]) for x in operands[:3]]
    cotangent, mixed, *wide = _widened(cotangent, results[0], *operands[:3])
    is_fused = _has_flash(cotangent) and not MASKS[mask].has_factor
    for block in _blocks(operands, segments, on_host, is_causal, mask, is_fused=is_fused):
        (q, k, v), queries = block.take(*wide), block.queries
        seed = queries.take(cotangent).masked_fill_(~queries.is_real[:, None, :, None], 0)
        if is_fused:
            saved = queries.take(mixed), queries.take(results[1]).squeeze(3)
            parts = _flash_backward(
                seed, q, k, v, *saved, 0.0, block.is_causal, attn_mask=block.bias, scale=1.0
            )
        else:
            weights, mean = block.weights(q, k), (seed * queries.take(mixed)).sum(3, keepdim=True)
            slopes = block.dropped(seed @ v.mT).sub_(mean).mul_(weights)
            parts = slopes @ k, slopes.mT @ q, block.dropped(weights).mT @ seed
        for rows, total, part in zip((queries, block.keys, block.keys), totals, parts, strict=True):
            rows.add(total, part)
    return [total[:-1] for total in totals]


_attention.register_fake(
    lambda xs, *_: [xs[0].new_empty((*xs[0].shape[:2], n)) for n in (xs[2].shape[2], 1)]
)
_gradients.register_fake(lambda cotangent, results, xs, *_: [x.new_empty(x.shape) for x in xs[:3]])


def gradients(cotangent: Tensor, operands: Sequence[Tensor], *rest: Any) -> Any:
    """Takes a cotangent, and then the arguments of `segmented`."""
    plain = [x.detach() for x in operands]
    return _gradients(cotangent.detach(), _attention(plain, *rest), plain, *rest)


class _Attention(torch.autograd.Function):
    """`torch.func` cannot use a gradient that is registered with the op itself."""

    @staticmethod
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        features: list[Tensor],
        segments: Tensor,
        on_host: Tensor,
        is_causal: bool,
        mask: str,
    ) -> Any:
        return tuple(_attention([q, k, v, *features], segments, on_host, is_causal, mask))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*output, *inputs[:3], *inputs[3], *inputs[4:6])
        ctx.options = inputs[6:]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, _: Tensor) -> Any:
        mixed, logs, *operands, segments, on_host = (x.detach() for x in ctx.saved_tensors)
        found = _gradients(
            cotangent.detach(), [mixed, logs], operands, segments, on_host, *ctx.options
        )
        return *found, None, None, None, None, None


def segmented(operands: list[Tensor], *rest: Any) -> Any:
    """`rest` is the segments on the device and on the host, `is_causal`, and the mask's name."""
    features = [x.detach() for x in operands[3:]]
    distinct = [x.view_as(x) for x in operands[:3]]  # Dynamo refuses one tensor twice
    return _Attention.apply(*distinct, features, *rest)[0]  # type: ignore[no-untyped-call]
