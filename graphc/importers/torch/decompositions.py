"""How a trace is lowered to torch's core ops, where torch's own way changes what it computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_KEPT_WHOLE = (
    aten.linear.default,
    aten.index_add.default,
    aten.tril.default,
    aten.triu.default,
    aten.unfold.default,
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


def decompositions() -> Any:
    table: Any = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    attention = aten.scaled_dot_product_attention.default
    table[attention] = partial(_unless_plain, table[attention])
    return table


def _unless_plain(decompose: Callable[..., Tensor], *args: Any, **options: Any) -> Any:
    """Attention stays whole unless it has what graphc's has not: dropout or grouped queries."""
    has_dropout = any(args[4:5]) or options.get("dropout_p")
    return (
        decompose(*args, **options) if has_dropout or options.get("enable_gqa") else NotImplemented
    )
