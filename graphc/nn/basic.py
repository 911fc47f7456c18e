"""Linear, Embedding and Dropout, with PyTorch's arguments, weights and initial distributions."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc import ops, random
from graphc.arguments import whole, within
from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.ir.rows import gather
from graphc.nn.layer import Layer
from graphc.ops.arguments import is_integer
from graphc.ops.indexing import checked, integers
from graphc.ops.products import linear
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, apply, promoted


class Linear(Layer):
    """`x @ weight.T + bias`: `[..., in_features]` to `[..., out_features]`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        self._has_bias = bias

    def build(self) -> None:
        fan, width = self.in_features, self.out_features
        self.weight = self.parameter("weight", self._uniform(fan, width, fan))
        self.bias = self.parameter("bias", self._uniform(fan, width)) if self._has_bias else None

    def forward(self, x: ValueLike) -> Value:
        product = linear(self._features(x, self.in_features), self.weight)
        return product if self.bias is None else product + self.bias


class Embedding(Layer):
    """Rows of a table: integers `[...]` to `[..., embedding_dim]`.

    The row `padding_idx` starts as zeros and takes no gradient.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        rows = self.num_embeddings = whole("num_embeddings", num_embeddings)
        self.embedding_dim = whole("embedding_dim", embedding_dim)
        if padding_idx is not None and not (
            is_integer(padding_idx) and -rows <= padding_idx < rows
        ):
            raise InputError(f"`padding_idx` must be one of the {rows} rows, not {padding_idx!r}.")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        self._pretrained: Any = None

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Embedding:
        """A layer that starts from this table."""
        table = as_array(embeddings, "`embeddings`")
        if table.ndim != 2:
            raise InputError("`embeddings` must be a matrix of numbers, with a row for each index.")
        layer = cls(table.shape[0], table.shape[1], padding_idx)
        layer._pretrained = table.astype(float)
        return layer.freeze() if freeze else layer

    def build(self) -> None:
        shape, padding = (self.num_embeddings, self.embedding_dim), self.padding_idx

        def draw(rng: np.random.Generator) -> Array:
            check_size(shape)
            table = rng.standard_normal(shape)
            if padding is not None:
                table[padding] = 0
            return table

        table, self._pretrained = self._pretrained, None
        self.weight = self.parameter("weight", draw if table is None else table)

    def forward(self, x: ValueLike) -> Value:
        what = f"the index into `{self._added_as}`"
        indices = integers(x, f"the indices into `{self._added_as}`")
        rows = apply(
            lambda table, i: gather(table, checked(i, self.num_embeddings, what, wrap=False)),
            self.weight,
            indices,
        )
        if self.padding_idx is None:
            return rows
        return ops.where((indices == self.padding_idx)[..., None], ops.stop_gradient(rows), rows)


class Dropout(Layer):
    """While learning, zeroes each element with probability `p` and scales the rest to match."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        """`inplace` is accepted as in PyTorch; a value has no memory that could be overwritten."""
        self.p = within("p", p, 0, 1)

    def forward(self, x: ValueLike) -> Value:
        (x,) = promoted(x, at_least="float")
        if self.p == 0:
            return x
        scale = 1 / (1 - self.p) if self.p < 1 else 0.0
        mask = ops.where(random.bernoulli(1 - self.p, x.shape), scale, 0.0)
        return ops.where(ops.training(), x * mask, x)
