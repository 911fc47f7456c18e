"""Keeps what a model masks, such as the NaN of a missed trial or a `log(0)`, out of derivatives.

In `where(isnan(x), 0, w * x)` the value is right, but the slope by `w` is 0 * NaN. Under these
rules for `pull_back`, a cotangent of 0 stays 0 whatever the slope, also through loops. Each reads
its cotangent only twice, since Inductor writes out every read along a chain.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from graphc.ir.arrays import Contract, full
from graphc.ir.elementwise import Elementwise, absolute, eq, where
from graphc.ir.node import Array, Node

_SELECTING = frozenset({"add", "sub", "neg", "where", "relu", "maximum", "minimum"})
"""These multiply a cotangent by nothing that is computed."""
_TRACE = 1e-200
"""Stands for a slope of 0, so that what it multiplies does not pass for masked."""


def _rule(
    guarded: Callable[[Node, Node], Node], node: Node, cotangent: Node, position: int
) -> Node | None:
    """`guarded` gives an elementwise op's slope, from the plain one and where it is masked."""
    if isinstance(node.op, Contract):  # such a factor has made its results NaN, so they are masked
        node = node.with_operands([where(_is_finite(x), x, 0) for x in node.operands])
    if not isinstance(node.op, Elementwise) or node.op.name in _SELECTING:
        return node.op.pull_back(node, cotangent, position)
    slope = node.op.pull_back(node, full(cotangent.shape, 1, cotangent.dtype), position)
    return slope and cotangent * guarded(slope, eq(cotangent, 0))


def _is_finite(x: Node) -> Node:
    return absolute(x) < np.inf


for_gradients = partial(_rule, lambda x, is_masked: where(is_masked, 0, where(eq(x, 0), _TRACE, x)))
"""A slope of 0 is no mask, so the gradient of `exp(log(w))` at 0 is infinite, not a wrong 0."""

for_hessians = partial(_rule, lambda x, is_masked: where(is_masked & ~_is_finite(x), 0, x))
"""A finite slope stays, since a cotangent that happens to be 0 has a derivative of its own."""


def without_traces(gradients: Array) -> Array:
    return np.where(abs(gradients) < np.sqrt(_TRACE), 0, gradients)
