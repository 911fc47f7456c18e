"""Turns a trace's symbolic sizes into ragged axes.

Two axes match in graphc if they are one node, but torch may write one length in several ways, such
as `T` and `min(T, 512)`. So a size is known by its values at many lengths that the trace allows.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphc import ops
from graphc.errors import ShapeError, TraceError
from graphc.importers.torch.formulas import Formula, evaluate
from graphc.ir.node import Array, Dim, is_float
from graphc.ops.arguments import parse_dim
from graphc.ops.indexing import checked
from graphc.tracing.sizes import public_shape
from graphc.value import Value, apply, asarray, retyped

LONGEST_SQUARED = 1 << 15
"""Arithmetic on lengths must be certain not to overflow, so a product's factors are capped."""


class Lengths:
    def __init__(self, values: Mapping[Formula, Value], samples: Mapping[Formula, Array]) -> None:
        """For each symbol: one example's length, and many lengths that the trace allows."""
        self._values, self._samples = values, samples
        self.is_squared = False
        """Whether a size is a product of lengths, which holds only up to `LONGEST_SQUARED`."""
        self._items: dict[Formula, Value] = {}
        self._dims: dict[bytes, Dim] = {}
        for symbol, value in self._values.items():
            self._dims.setdefault(self._sampled(symbol).tobytes(), value._node)

    def number(self, formula: Formula) -> Any:
        """One example's value of a formula."""
        x = evaluate(formula, {**self._values, **self._items})
        return retyped(x, "float") if isinstance(x, Value) and is_float(x._node.dtype) else x

    def bind(self, symbol: Formula, x: Value) -> None:
        """Take a symbol to stand for `x.item()`."""
        self._items[symbol] = ops.stop_gradient(x.reshape(()))

    def shape(self, fake: Tensor) -> tuple[Any, ...]:
        """As a value's: an int for a fixed axis, and a name for a ragged one."""
        return public_shape(tuple(map(self._dim, fake.shape)))

    def fitted(self, x: Value, fake: Tensor, what: str) -> Value:
        """`x` on the axes that stand for the fake's, with a check that they are equally long."""
        for axis, (own, size) in enumerate(zip(x._node.shape, fake.shape, strict=True)):
            if (dim := self._dim(size, own)) != own:
                x = _moved_to(x, axis, dim, what)
        return x

    def _sampled(self, formula: Formula) -> Array:
        with np.errstate(all="ignore"):
            return np.maximum(evaluate(formula, self._samples), 0)  # type: ignore[no-any-return]

    def _dim(self, size: int | torch.SymInt, found: Dim | None = None) -> Dim:
        """A new size gets the axis that a rule has `found` for it, which saves a copy."""
        if isinstance(size, int):
            return size
        lengths = self._sampled(size.node.expr)
        if lengths.min() == lengths.max():
            return int(lengths.min())
        if (key := lengths.tobytes()) not in self._dims:
            is_ragged = found is not None and not isinstance(found, int)
            self._dims[key] = found if is_ragged else self._computed(size.node.expr)  # type: ignore[assignment]
        return self._dims[key]

    def _computed(self, formula: Formula) -> Dim:
        with suppress(ShapeError):
            return parse_dim(self.number(formula))
        self.is_squared = True
        capped = {symbol: ops.minimum(x, LONGEST_SQUARED) for symbol, x in self._values.items()}
        try:
            return parse_dim(evaluate(formula, capped))
        except ShapeError:
            raise TraceError(
                "the module computes a size from a length in floats, or as more than its square. "
                "Compute it with integers, as in `x.shape[1] * 4 // 5`."
            ) from None


def _moved_to(x: Value, axis: int, dim: Dim, what: str) -> Value:
    (size,), own = public_shape((dim,)), x._node.shape[axis]
    rows = ops.where(ops.length(x, axis) == asarray(size), ops.arange(size), -1)
    rows = apply(lambda node: checked(node, own, what, wrap=False), rows)
    return x[*[slice(None)] * axis, rows]
