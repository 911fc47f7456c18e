"""Measures how far rounding alone can move a result, by making the interpreter round differently.

Cancellation, kinks and ties then show as a wide spread in the results that they touch, and every
other result is still held to a few ulps.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from graphc.ir.along import Cumsum
from graphc.ir.arrays import Contract, Reduce
from graphc.ir.elementwise import Elementwise
from graphc.ir.fused_attention import AttentionGradient, FusedAttention
from graphc.ir.rows import Scatter
from graphc.ir.sliding import OverlapAdd

ULPS = 4
_ROUNDED = {"add", "sub", "mul", "div", "pow", "sqrt", "exp", "log", "log1p"}
_ROUNDED |= {"sin", "cos", "tanh", "sigmoid", "erf", "expm1", "lgamma"}


def _noise(x, salt):
    """In [-1, 1], and a function of the value: what was equal stays equal."""
    bits = x.astype(np.float64).view(np.uint64) + np.uint64(salt)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(factor)
    return bits / 2.0**63 - 1


def _disturbed(evaluate, salt):
    def disturbed(op, *operands):
        result = np.asarray(evaluate(op, *operands))
        if result.dtype.kind != "f":
            return result
        if isinstance(op, Elementwise):
            size = np.abs(result) * (op.name in _ROUNDED)
        else:  # a sum's error goes by the size of its terms
            size = evaluate(op, *map(np.abs, operands)) * (getattr(op, "kind", "sum") == "sum")
        error = ULPS * np.finfo(result.dtype).eps * size * _noise(result, salt)
        return np.asarray(result + np.where(np.isfinite(error), error, 0), result.dtype)

    return disturbed


def _disturbed_attention(evaluate, salt):
    """Its operands move, and then its result by the size of the terms that may cancel in it."""

    def disturbed(op, *operands):
        count, ulps = 3 + isinstance(op, AttentionGradient), ULPS * np.finfo(operands[0].dtype).eps
        moved = [x * (1 + ulps * _noise(x, salt)).astype(x.dtype) for x in operands[:count]]
        result = evaluate(op, *moved, *operands[count:])
        sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in moved]
        size = (
            sizes[2]
            if count == 3
            else sizes[0] * [sizes[3] * sizes[2], sizes[3] * sizes[1], 1][op.position]
        )
        return (result + ulps * size * _noise(result, salt)).astype(result.dtype)

    return disturbed


@contextmanager
def other_rounding(salt):
    with ExitStack() as stack:
        for op in (Elementwise, Contract, Reduce, Scatter, Cumsum, OverlapAdd):
            stack.enter_context(mock.patch.object(op, "evaluate", _disturbed(op.evaluate, salt)))
        for op in (FusedAttention, AttentionGradient):
            disturbed = _disturbed_attention(op.evaluate, salt)
            stack.enter_context(mock.patch.object(op, "evaluate", disturbed))
        yield
