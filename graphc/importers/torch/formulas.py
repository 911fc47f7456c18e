"""Evaluates the formulas by which a trace computes sizes and numbers from its symbols.

The symbols may stand for NumPy's arrays, to try many lengths at once, or for graphc's values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import TraceError
from graphc.value import Value, retyped

Formula: TypeAlias = Any
"""An expression of SymPy's, perhaps with torch's own functions in it."""

_FINEST_FACTOR = 1024
"""A float with a denominator up to this multiplies a length without rounding."""


def _of_many(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(op, operands)


def _float(x: Any) -> Any:
    """Python's float, since `int(0.7 * T)` turns on its last digit."""
    return retyped(x, "float64") if isinstance(x, Value) else x * 1.0


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _of_many(operator.add),
    "Mul": _of_many(operator.mul),
    "Max": _of_many(np.maximum),
    "Min": _of_many(np.minimum),
    "And": _of_many(operator.and_),
    "Or": _of_many(operator.or_),
    "Not": np.invert,
    "Abs": lambda x: np.maximum(x, 0 - x),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - np.floor_divide(a, b) * b),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: np.divide(_float(a), b)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    "Identity": lambda x: x,
    "ToFloat": _float,
    "TruncToFloat": lambda x: np.sign(x) * np.floor(abs(x)),
    "TruncToInt": lambda x: (np.sign(x) * np.floor(abs(x))).astype("int64"),
    "FloorToInt": lambda x: np.floor(x).astype("int64"),
    "CeilToInt": lambda x: np.ceil(x).astype("int64"),
    "RoundToInt": lambda x: np.rint(x).astype("int64"),
    "OpaqueUnaryFn_sqrt": np.sqrt,
}
"""Divisions are NumPy's, which do not raise at 0. A size may not be computed with `%`."""
_QUOTIENTS: dict[str, Callable[[Any, int], Any]] = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda a, b: (a + (b - 1)) // b,
    "TruncToInt": lambda a, b: np.maximum(a, 0) // b - np.maximum(0 - a, 0) // b,
}
"""A rounded ratio in integers alone, since a size cannot be computed in floats."""


def evaluate(formula: Formula, symbols: Mapping[Formula, Any]) -> Any:
    if formula in symbols:
        return symbols[formula]
    if formula.is_Boolean and not formula.args:
        return bool(formula)
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    name, (first, *rest) = type(formula).__name__, formula.args or [None]
    if name in _QUOTIENTS and (ratio := _as_ratio(first)):
        whole, factor = ratio
        return _QUOTIENTS[name](evaluate(whole, symbols) * factor.numerator, factor.denominator)
    if name == "Piecewise":
        found = evaluate(formula.args[-1].expr, symbols)
        for value, condition in reversed(formula.args[:-1]):
            found = found + evaluate(condition, symbols) * (evaluate(value, symbols) - found)
        return found
    if name == "Pow" and rest[0].is_negative:
        return np.divide(1, evaluate(first ** -rest[0], symbols))
    if name not in _FUNCTIONS:
        raise TraceError(
            f"the module computes `{name.removeprefix('OpaqueUnaryFn_')}` of a size, which "
            "graphc cannot follow. Compute it on a tensor, as from `torch.full((), x.shape[1])`."
        )
    return _FUNCTIONS[name](*(evaluate(operand, symbols) for operand in formula.args))


def _as_ratio(formula: Formula) -> tuple[Formula, Fraction] | None:
    """The integer and the factor whose product is this float, if it is exactly such a product."""
    factor, rest = formula.as_coeff_Mul()
    exact, name = Fraction(float(factor)), type(rest).__name__
    if exact.denominator > _FINEST_FACTOR:
        return None
    if name == "IntTrueDiv" and factor == 1 and rest.args[1].is_Integer:
        return rest.args[0], Fraction(1, int(rest.args[1]))
    return (rest.args[0], exact) if name == "ToFloat" else None
