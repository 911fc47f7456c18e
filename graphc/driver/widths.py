"""How many members one batched graph takes at a time."""

from __future__ import annotations

import math

import numpy as np

from graphc.ir.arrays import fixed_size
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.node import Node
from graphc.ir.program import Program

_LARGEST_BYTES = 1 << 23
"""Each op on a CPU passes over whole arrays. Larger ones than this leave the cache between two
ops, and come from the system as fresh pages, which costs several times what batching saves."""


def cpu_width(program: Program, members: int) -> int:
    """All members of a small model, and equal groups of a large one's."""

    def size(node: Node) -> int:
        rows = program.examples if any(isinstance(dim, Node) for dim in node.shape) else 1
        return rows * fixed_size(node.shape) * np.dtype(node.dtype).itemsize

    computed = (x for x in walk(program.roots) if not isinstance(x.op, Placeholder | Constant))
    most = max(1, _LARGEST_BYTES // max(1, max(map(size, computed), default=1)))
    return math.ceil(members / math.ceil(members / most))
