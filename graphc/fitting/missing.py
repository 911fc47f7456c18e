"""Keeps the NaN of a missed trial out of the gradient.

In `where(isnan(x), 0, w * x)` the value is right, but the slope by `w` is 0 * NaN. So arithmetic
reads a stand-in for each NaN, while comparisons and tests still see the data as it is.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from graphc.ir.elementwise import where
from graphc.ir.example import Carry, Children, Result
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder, placeholder
from graphc.ir.node import Array, Node, is_float
from graphc.populations.data import MemberData

_STAND_IN = "<stand-in for>"


def stand_ins(data: MemberData) -> dict[str, Array]:
    """A variable for each column that has NaN. It holds a number that occurs there."""
    found = {}
    for name, column in (data.columns | data.shared.columns).items():
        if column.dtype.kind == "f" and np.isnan(column).any():
            found[_STAND_IN + name] = np.append(column[np.isfinite(column)][:1], 1.0)[:1]
    return found


def with_stand_ins(root: Node, variables: Collection[str]) -> Node:
    """It equals `root` if every NaN is masked before it reaches a carry or the result."""
    filled: dict[Node, Node] = {}
    as_given: dict[Node, Node] = {}
    for node in walk([root]):
        filled[node] = node.with_operands([filled[x] for x in node.operands])
        if node.op.region or isinstance(node.op, Carry | Children | Result):
            as_given[node] = filled[node]
            continue
        as_given[node] = node.with_operands([as_given[x] for x in node.operands])
        if not is_float(node.dtype):
            filled[node] = as_given[node]
        elif isinstance(node.op, Placeholder) and (name := _STAND_IN + node.op.name) in variables:
            filled[node] = where(node <= np.inf, node, placeholder("variable", name, node.dtype))
    return filled[root]
