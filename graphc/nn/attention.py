"""Attention layers for one sequence, with PyTorch's arguments, weights and first distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc import ops, random
from graphc.arguments import unknown, whole, within
from graphc.errors import InputError
from graphc.nn.basic import Dropout, Linear
from graphc.nn.layer import Layer
from graphc.nn.normalization import LayerNorm
from graphc.ops.attention import attend, attention_weights
from graphc.ops.products import linear
from graphc.tracing.blame import shape_error
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, asarray, describe

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {"relu": ops.relu, "gelu": ops.gelu}


class _Projection(Linear):
    """A `Linear` whose bias starts at 0."""

    def build(self) -> None:
        fan, width = self.in_features, self.out_features
        self.weight = self.parameter("weight", self._uniform(fan, width, fan))
        self.bias = self.parameter("bias", np.zeros(width)) if self._has_bias else None


class MultiheadAttention(Layer):
    """Attention of `[queries, embed_dim]` to `[keys, kdim]` and `[keys, vdim]`, fixed or ragged.

    An example has no axis for `batch_first` to move.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim = whole("embed_dim", embed_dim, 1)
        self.num_heads = whole("num_heads", num_heads, 1)
        if embed_dim % num_heads:
            raise InputError(f"`num_heads` must divide the width {embed_dim}, not be {num_heads}.")
        self.head_dim = self.embed_dim // self.num_heads
        self.kdim = whole("kdim", embed_dim if kdim is None else kdim, 1)
        self.vdim = whole("vdim", embed_dim if vdim is None else vdim, 1)
        self.dropout = within("dropout", dropout, 0, 1)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        self._has_bias, self._has_bias_kv = bias, add_bias_kv

    def build(self) -> None:
        width = self.embed_dim
        self._is_packed = self.kdim == self.vdim == width
        if self._is_packed:
            self.in_proj_weight = self._xavier("in_proj_weight", 3 * width, width)
        else:
            self.q_proj_weight = self._xavier("q_proj_weight", width, width)
            self.k_proj_weight = self._xavier("k_proj_weight", width, self.kdim)
            self.v_proj_weight = self._xavier("v_proj_weight", width, self.vdim)
        zeros = np.zeros(3 * width)
        self.in_proj_bias = self.parameter("in_proj_bias", zeros) if self._has_bias else None
        if self._has_bias_kv:
            self.bias_k, self.bias_v = (
                self.parameter(name, lambda rng: rng.normal(0, width**-0.5, (1, 1, width)))
                for name in ("bias_k", "bias_v")
            )
        self.out_proj = self.add("out_proj", _Projection(width, width, self._has_bias))

    def _xavier(self, name: str, *shape: int) -> Value:
        check_size(shape)
        bound = math.sqrt(6 / sum(shape))
        return self.parameter(name, lambda rng: rng.uniform(-bound, bound, shape))

    def forward(
        self,
        query: ValueLike,
        key: ValueLike,
        value: ValueLike,
        key_padding_mask: ValueLike | None = None,
        need_weights: bool = True,
        attn_mask: ValueLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value | None]:
        """The output and the attention weights. A boolean mask is true where a key is hidden.

        `is_causal` needs no `attn_mask`. A query that sees no key has weights of 0.
        """
        q, k, v = self._projected(query, key, value)
        queries, keys = q.shape[0], k.shape[0]
        shapes = (queries, keys), (self.num_heads, queries, keys)
        masks = [
            *_additive("attn_mask", attn_mask, *shapes),
            *_additive("key_padding_mask", key_padding_mask, (keys,)),
        ]
        extras = [(self.bias_k[0], self.bias_v[0])] if self._has_bias_kv else []
        extras += [(ops.zeros((1, self.embed_dim)),) * 2] if self.add_zero_attn else []
        if extras and is_causal:  # every query sees the extra keys, although they come last
            masks, is_causal = [*masks, ops.where(_is_later(q, k), -math.inf, 0)], False
        mask = sum(masks[1:], masks[0]) if masks else None
        for extra_key, extra_value in extras:
            k, v = ops.concat([k, extra_key]), ops.concat([v, extra_value])
            mask = None if mask is None else ops.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, 1)])

        q, k, v = (
            x.reshape(x.shape[0], self.num_heads, self.head_dim).transpose(1, 0, 2)
            for x in (q, k, v)
        )
        factor = _dropout(self.dropout, self.num_heads, queries, k.shape[1])
        mixed = attend(q, k, v, mask, is_causal, factor=factor)
        output = self.out_proj(mixed.transpose(1, 0, 2).reshape(queries, self.embed_dim))
        if not need_weights:
            return output, None
        weights = attention_weights(q, k, mask, is_causal) * factor
        return output, ops.mean(weights, 0) if average_attn_weights else weights

    def _projected(self, *given: ValueLike) -> list[Value]:
        width, bias = self.embed_dim, self.in_proj_bias
        thirds = [slice(i * width, (i + 1) * width) for i in range(3)]
        if self._is_packed:
            weights = [self.in_proj_weight[third] for third in thirds]
        else:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        projected = []
        for x, weight, third in zip(given, weights, thirds, strict=True):
            y = linear(_sequence(self, x, weight.shape[1]), weight)
            projected.append(y if bias is None else y + bias[third])
        return projected


def _is_later(q: Value, k: Value) -> Value:
    return ops.arange(ops.length(q))[:, None] < ops.arange(ops.length(k))


def _dropout(p: float, heads: int, queries: Any, keys: Any) -> ValueLike:
    """What each weight is multiplied by.

    A pair's draw is the product of its query's and its key's, modulo 2^32. That is multiply-shift
    hashing, and takes a tenth of the time of a draw of its own.
    """
    if p == 0:
        return 1
    low = 2**32 - 1
    by_query, by_key = (
        Value(random._bits(x), None) & low for x in ((heads, queries, 1), (heads, 1, keys))
    )
    is_kept = (by_query * (by_key | 1)) & low < round((1 - p) * 2**32)
    return ops.where(ops.training(), ops.where(is_kept, 1 / (1 - p) if p < 1 else 0.0, 0.0), 1.0)


def _sequence(layer: Layer, x: ValueLike, width: int) -> Value:
    x = layer._features(x, width)
    if x.ndim != 2:
        raise shape_error(
            f"{type(layer).__name__} `{layer._added_as}` takes one sequence, [length, {width}], "
            f"not {describe(x)}",
            "Shapes describe one example, so leave out the batch axis",
        )
    return x


def _additive(name: str, given: ValueLike | None, *shapes: tuple[object, ...]) -> list[Value]:
    """A mask, if it is given, as floats to add to the scores."""
    if given is None:
        return []
    mask = asarray(given)
    if mask.shape not in shapes or mask.dtype.kind == "i":
        choices = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise shape_error(
            f"`{name}` is {describe(mask)}",
            f"Give {choices}: booleans that are true where a key is hidden, or floats to add",
        )
    return [ops.where(mask, -math.inf, 0) if mask.dtype == bool else mask]


class TransformerEncoderLayer(Layer):
    """Self-attention and a perceptron, each with a residual and a norm, on `[length, d_model]`."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Value], Value] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        width, inner = whole("d_model", d_model, 1), whole("dim_feedforward", dim_feedforward, 1)
        self.self_attn = MultiheadAttention(
            width, whole("nhead", nhead, 1), dropout, bias, batch_first=batch_first
        )
        self.linear1, self.linear2 = Linear(width, inner, bias), Linear(inner, width, bias)
        self.norm1, self.norm2 = (LayerNorm(width, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        self.norm_first = norm_first
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise unknown("`activation`", activation, _ACTIVATIONS)
        if getattr(activation, "__module__", "").partition(".")[0] == "torch":
            raise InputError('`activation` is PyTorch\'s. Give "relu", "gelu" or one of `gx`.')
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def build(self) -> None:
        for name in ("self_attn", "linear1", "linear2", "norm1", "norm2"):
            self.add(name, getattr(self, name))

    def forward(
        self,
        src: ValueLike,
        src_mask: ValueLike | None = None,
        src_key_padding_mask: ValueLike | None = None,
        is_causal: bool = False,
    ) -> Value:
        """The masks are those of `MultiheadAttention`."""

        def attended(x: Value) -> Value:
            y, _ = self.self_attn(
                x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal
            )
            return asarray(self.dropout1(y))

        def fed_forward(x: Value) -> Value:
            hidden = self.dropout(self.activation(self.linear1(x)))
            return asarray(self.dropout2(self.linear2(hidden)))

        x = _sequence(self, src, self.self_attn.embed_dim)
        for block, norm in (attended, self.norm1), (fed_forward, self.norm2):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x
