"""Attention over fixed or ragged lengths. Its scores are stored."""

from __future__ import annotations

import math

import numpy as np

from graphc.errors import InputError
from graphc.ops.arguments import common_shape, listed
from graphc.ops.creation import arange, length
from graphc.ops.einsum import einsum
from graphc.ops.elementwise import exp, stop_gradient, where
from graphc.ops.reductions import max, sum
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import mismatch_remedy
from graphc.value import Value, ValueLike, asarray, describe, promoted


def scaled_dot_product_attention(
    q: ValueLike,
    k: ValueLike,
    v: ValueLike,
    attn_mask: ValueLike | None = None,
    is_causal: bool = False,
    scale: ValueLike | None = None,
) -> Value:
    """`softmax(q @ k.T * scale + attn_mask) @ v` on `(..., length, width)`, as PyTorch's.

    A query sees the keys where a boolean mask is true, and with `is_causal` none after its own
    position. One that sees no key gives zeros. `scale` defaults to `1 / sqrt(width)`.
    """
    q, k, v = given = promoted(q, k, v, at_least="float")
    problem = f"cannot attend with {listed(given)}"
    if q.ndim < 2 or k.ndim < 2 or v.ndim < 2:
        raise shape_error(problem, "Each is `(..., length, width)`; `q[None]` makes one query")
    for a, b in (q._node.shape[-1], k._node.shape[-1]), (k._node.shape[-2], v._node.shape[-2]):
        if a != b:
            raise shape_error(problem, mismatch_remedy(a, b))
    common_shape("attend with", given, [x._node.shape[:-2] for x in given])
    shares, total = attention_shares(q, k, attn_mask, is_causal, scale)
    return (shares @ v) / total  # there are fewer results to divide than shares


def attention_shares(
    q: Value, k: Value, mask: ValueLike | None, is_causal: bool, scale: ValueLike | None = None
) -> tuple[Value, Value]:
    """The attention weights as a fraction: `(..., queries, keys)` over `(..., queries, 1)`."""
    if not isinstance(is_causal, bool | np.bool_):
        raise InputError(
            f"`is_causal` is True or False, not {is_causal!r}. Unlike in PyTorch, no `dropout_p` "
            "comes before it; `gx.nn.MultiheadAttention` has dropout."
        )
    scale = (q.shape[-1] or 1) ** -0.5 if scale is None else scale
    scores = einsum("...qw,...kw->...qk", q * scale, k)
    if mask is not None:
        scores = _masked(scores, asarray(mask))
    if is_causal:
        scores = _masked(scores, causal_mask(q, k))
    peak = max(stop_gradient(scores), -1, keepdims=True)
    shares = exp(scores - where(peak == -math.inf, 0, peak))
    total = sum(shares, -1, keepdims=True)
    return shares, where(total == 0, 1, total)


def causal_mask(q: Value, k: Value) -> Value:
    """`(queries, keys)`: whether the key stands no later than the query."""
    return arange(length(q, -2))[:, None] >= arange(length(k, -2))


def _masked(scores: Value, mask: Value) -> Value:
    if mask.dtype.kind == "i":
        raise shape_error(
            f"the mask of attention is {describe(mask)}",
            "Give booleans, such as `mask != 0`, or floats to add to the scores",
        )
    if common_shape("mask attention's scores, with", [scores, mask]) != scores._node.shape:
        raise shape_error(
            f"the mask {describe(mask)} is larger than the scores {describe(scores)}",
            "It must broadcast to `(..., queries, keys)`",
        )
    return where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
