"""How users' dtypes map to the IR's, and how two dtypes combine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphc.ir.elementwise import cast
from graphc.ir.leaves import Constant, constant
from graphc.ir.node import DType, Node
from graphc.tracing.blame import shape_error

# The composition's precision is float32 or float64, so it ranks between them.
_ORDER: tuple[DType, ...] = ("bool", "int64", "float32", "float", "float64")
KINDS: dict[str, DType] = {"b": "bool", "i": "int64", "u": "int64", "f": "float"}
"""By NumPy's kind of an array: every float takes the composition's precision."""


def widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=_ORDER.index)


def converted(x: Node, dtype: DType) -> Node:
    """A cast. Widening a constant costs no op."""
    if isinstance(x.op, Constant) and x.dtype != dtype == widest([x.dtype, dtype]):
        return constant(x.op.array, dtype)
    return cast(x, dtype)


def parse_dtype(dtype: Any, precision: str | None) -> DType:
    """`precision` is that of the composition, where it is known."""
    if dtype is None or dtype is float or (isinstance(dtype, str) and dtype == "float"):
        return "float"
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        parsed = np.dtype(object)
    if parsed.kind in "biu" or parsed.name == precision:
        return KINDS[parsed.kind]
    if parsed.name in ("float32", "float64"):
        return "float32" if parsed.name == "float32" else "float64"
    raise shape_error(
        f"values cannot have the dtype {dtype!r}", 'Use "float32", "float64", "int64" or "bool"'
    )
