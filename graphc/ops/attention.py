"""Attention over fixed or ragged lengths."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from graphc.errors import InputError
from graphc.ir import attention
from graphc.ir.node import Shape
from graphc.ops.arguments import common_shape, listed
from graphc.ops.elementwise import where
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import format_shape, mismatch_remedy
from graphc.value import Value, ValueLike, apply, asarray, describe, promoted, retyped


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
    return attend(q, k, v, attn_mask, is_causal, scale)


def attend(
    q: ValueLike,
    k: ValueLike,
    v: ValueLike,
    mask: ValueLike | None,
    is_causal: bool,
    scale: ValueLike | None = None,
    factor: ValueLike = 1,
) -> Value:
    """Attention whose weights are multiplied by `factor`, as dropout does."""
    q, k, v = given = promoted(q, k, v, at_least="float")
    problem = f"cannot attend with {listed(given)}"
    if q.ndim < 2 or k.ndim < 2 or v.ndim < 2:
        raise shape_error(problem, "Each is `(..., length, width)`; `q[None]` makes one query")
    for a, b in (q._node.shape[-1], k._node.shape[-1]), (k._node.shape[-2], v._node.shape[-2]):
        if a != b:
            raise shape_error(problem, mismatch_remedy(a, b))
    if not isinstance(is_causal, bool | np.bool_):
        raise InputError(
            f"`is_causal` is True or False, not {is_causal!r}. Unlike in PyTorch, no `dropout_p` "
            "comes before it; `gx.nn.MultiheadAttention` has dropout."
        )
    q = _scaled(q, scale)
    lead = common_shape("attend with", [q, k, v], [x._node.shape[:-2] for x in (q, k, v)])
    bias = _bias(mask, q, (*lead, q._node.shape[-2], k._node.shape[-2]))
    return apply(attention.Attention(bool(is_causal)), *promoted(q, k, v, bias, factor))


def attention_weights(q: Value, k: Value, bias: ValueLike | None, is_causal: bool) -> Value:
    """`(..., queries, keys)`, for arguments that `attend` has accepted."""
    operands = promoted(_scaled(q, None), k, 0 if bias is None else bias)
    return apply(partial(attention.weights, is_causal), *operands)


def _scaled(q: Value, scale: ValueLike | None) -> Value:
    scaled = q * ((q.shape[-1] or 1) ** -0.5 if scale is None else scale)
    if scaled._node.shape[-1] != q._node.shape[-1]:
        raise shape_error(f"the scale of attention is wider than {describe(q)}", "Give a scalar")
    return scaled


def _bias(given: ValueLike | None, q: Value, scores: Shape) -> ValueLike:
    if given is None:
        return 0
    mask = asarray(given)
    if mask.dtype.kind == "i":
        raise shape_error(
            f"the mask of attention is {describe(mask)}",
            "Give booleans, such as `mask != 0`, or floats to add to the scores",
        )
    own = mask._node.shape
    pairs = zip(reversed(own), reversed(scores), strict=False)
    if len(own) > len(scores) or any(mine not in (1, theirs) for mine, theirs in pairs):
        raise shape_error(
            f"the mask {describe(mask)} does not fit, or is larger than the scores "
            f"{format_shape(scores)}",
            "It must broadcast to `(..., queries, keys)`",
        )
    return retyped(where(mask, 0, -math.inf), q._node.dtype) if mask.dtype == bool else mask
