"""How a trace is lowered to torch's core ops, where torch's own way changes what it computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_KEPT_WHOLE = (
    aten.linear.default,
    aten.index_add.default,
    aten.softplus.default,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
    aten.logaddexp.default,
    aten.log_sigmoid.default,
    aten.special_log_ndtr.default,
    aten.linalg_solve.default,
    aten.linalg_inv.default,
    aten.inverse.default,
    aten.slogdet.default,
    aten.linalg_slogdet.default,
    aten.linalg_cholesky.default,
    aten.std.correction,
    aten.std_mean.correction,
)
"""Their decompositions are slower, or have gradients that are NaN where the op's are not."""
_RECURRENT = (aten.rnn_tanh.input, aten.rnn_relu.input, aten.gru.input, aten.lstm.input)


def decompositions() -> Any:
    table: Any = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    for op in _RECURRENT:
        table[op] = partial(_layer_by_layer, table[op])
    attention = aten.scaled_dot_product_attention.default
    table[attention] = partial(_unless_plain, table[attention])
    return table


def _unless_plain(decompose: Callable[..., Tensor], *args: Any, **options: Any) -> Any:
    """Attention stays whole unless it has what graphc's has not: dropout or grouped queries."""
    has_dropout = any(args[4:5]) or options.get("dropout_p")
    return (
        decompose(*args, **options) if has_dropout or options.get("enable_gqa") else NotImplemented
    )


def _layer_by_layer(
    unroll: Callable[..., Sequence[Tensor]],
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    *layout: bool,
) -> tuple[Tensor, ...]:
    """Torch's `unroll` loses the dropout between the layers of a recurrent net."""
    if not (dropout and train):
        return tuple(unroll(x, hidden, weights, has_biases, layers, 0.0, train, *layout))
    lasts, share = [], len(weights) // layers
    for i in range(layers):
        first = pytree.tree_map(lambda state, i=i: state.chunk(layers)[i], hidden)
        own = weights[i * share : (i + 1) * share]
        x = aten.native_dropout(x, dropout, True)[0] if i else x
        x, *last = unroll(x, first, own, has_biases, 1, 0.0, train, *layout)
        lasts.append(last)
    return x, *map(torch.cat, zip(*lasts, strict=True))
