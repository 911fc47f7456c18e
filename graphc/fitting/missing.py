"""Keeps what a model masks, such as the NaN of a missed trial or a `log(0)`, out of derivatives.

In `where(isnan(x), 0, w * x)` the value is right, but the slope by `w` is 0 * NaN. Under these
rules for `pull_back`, a cotangent of 0 stays 0 whatever the slope, also through loops.
"""

from __future__ import annotations

import numpy as np

from graphc.ir.arrays import Contract
from graphc.ir.elementwise import Elementwise, absolute, eq, where
from graphc.ir.node import Array, Node

_SELECTING = frozenset({"add", "sub", "neg", "where", "relu", "maximum", "minimum"})
"""These multiply a cotangent by nothing that is computed."""
_TRACE = 1e-200
"""Added to each cotangent that is not masked. It is lost in rounding unless that is 0."""


def masking(node: Node, cotangent: Node, position: int) -> Node | None:
    """For second derivatives, which are taken where the first are finite."""
    if isinstance(node.op, Contract):  # such a factor has made its results NaN, so they are masked
        node = node.with_operands([where(absolute(x) < np.inf, x, 0) for x in node.operands])
    found = node.op.pull_back(node, cotangent, position)
    if found is None or not _scales(node):
        return found
    return where(eq(cotangent, 0) & ~eq(found, found), 0, found)


def masking_only(node: Node, cotangent: Node, position: int) -> Node | None:
    """For first derivatives. A slope that happens to be 0 is no mask.

    So `exp(log(w))` has no finite gradient at 0, rather than a wrong one of 0.
    """
    found = masking(node, cotangent, position)
    if found is None or not _scales(node):
        return found
    return where(eq(cotangent, 0), found, found + _TRACE)


def without_traces(gradients: Array) -> Array:
    return np.where(abs(gradients) < np.sqrt(_TRACE), 0, gradients)


def _scales(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.name not in _SELECTING
