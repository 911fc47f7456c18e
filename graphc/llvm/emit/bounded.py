"""Shorter code for the ops whose operand is known to lie in a range, as the bits of noise do.

Noise keeps every bit that the general code gives it.
"""

from __future__ import annotations

import math

from graphc.ir.elementwise import Cast, is_a
from graphc.ir.leaves import Constant
from graphc.ir.node import Node, is_float
from graphc.llvm.emit import vector_math
from graphc.llvm.emit.builder import KINDS, Value

_DEPTH = 6
"""Ops through which a range is followed."""


def _range(formula: Node, depth: int = _DEPTH) -> tuple[float, float] | None:
    """Bounds that hold up to rounding, for a number that cannot be negative."""
    if not depth or not formula.operands:
        return None
    x, y = formula.operands[0], formula.operands[-1]
    if isinstance(formula.op, Cast):
        return _range(x, depth - 1) if is_float(formula.dtype) else None
    if not isinstance(y.op, Constant) or not 0 < (number := y.op.array.item()) < math.inf:
        return None
    if formula.dtype == "int64":
        if is_a(formula, "shift_right"):
            return 0, (2**64 - 1) >> min(number, 64)
        return (0, number) if is_a(formula, "and") else None
    if (is_a(formula, "add") or is_a(formula, "mul")) and (ends := _range(x, depth - 1)):
        low, high = (end + number if is_a(formula, "add") else end * number for end in ends)
        return (low if low > 1e-30 else 0, high) if high < 1e30 else None  # or it may overflow
    return None


def shortened(formula: Node, x: Value) -> Value | None:
    """The value of an op of one operand, `x`, if that is known to be in a range which helps."""
    if (ends := _range(formula.operands[0])) is None:
        return None
    low, high = ends
    if is_a(formula, "log") and low > 0:
        return vector_math.normal_log(x)
    if is_a(formula, "cos") and high < 1.01 * math.pi:
        return vector_math.near_cos(x)
    is_to_float = isinstance(formula.op, Cast) and is_float(formula.dtype) and not x.is_float
    if is_to_float and 2**31 <= high < 2**53 and x.width > 1:
        return _as_double(x, high).to(KINDS[formula.dtype])
    return None


def _as_double(x: Value, high: float) -> Value:
    """Before AVX-512, x86 converts integers of 64 bits lane by lane. So put them in a mantissa."""
    if high >= 2**52:
        return _as_double(x.shift_in_zeros(32), 2**32).fma(
            2.0**32, _as_double(x & 2**32 - 1, 2**32)
        )
    return (x | x.fn.constant(2.0**52, "double").bitcast("i64")).bitcast("double") - 2.0**52
