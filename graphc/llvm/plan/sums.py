"""Regroups long sums before they are scheduled, for their rounding and for the caches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce as fold
from operator import mul

from graphc.ir.arrays import (
    Contract,
    Reduce,
    contract,
    fixed_size,
    reduce,
    reshape,
    transpose,
)
from graphc.ir.elementwise import cast
from graphc.ir.graph import rewrite
from graphc.ir.node import Dim, Node
from graphc.ir.rows import is_pooling
from graphc.ir.sliding import Unfold
from graphc.llvm.plan.sizes import Sizes
from graphc.passes.convolutions import convolution

CHUNK = 256
"""The rows of a long sum that are added up together. It fixes the order, whatever the threads."""
_LONG_INNER_SUM = 64
"""Terms. A shorter sum of its own would spend its time combining lanes."""
_USES_TO_FLATTEN = 8
"""A factor may have to be stored for it, which fewer uses of each element would not repay."""


def summed_dims(node: Node) -> list[Dim]:
    if isinstance(node.op, Contract):
        dims = node.op.sizes(*node.operands)
        return [dims[label] for label in node.op.summed]
    assert isinstance(node.op, Reduce)
    return [node.operands[0].shape[axis] for axis in node.op.axes]


def chunk_rows(node: Node, sizes: Sizes) -> int:
    """If a long reduction to a small result is shared out by rows, those of a share. Else 0."""
    dims = [dim for dim in summed_dims(node) if dim != 1]
    if not dims or not all(isinstance(dim, int) for dim in node.shape):
        return 0
    if isinstance(node.op, Contract) and any(isinstance(x.op, Unfold) for x in node.operands):
        # A kernel's gradient reads each position again for each tap, so a share should stay cached.
        # But all shares together must be well below the size of the windows.
        positions = max(CHUNK, 2 * fixed_size(node.shape[-1:]))
        rows = max(positions // max(sizes.elements(dims[1:]), 1), 1)
        return rows if sizes(dims[0]) > rows and not convolution(node) else 0
    may_be_long = sizes(dims[0]) > 4 * CHUNK or not (sizes.is_bounded(dims[0]) or node.free)
    return CHUNK if may_be_long and fixed_size(node.shape) <= CHUNK * CHUNK else 0


def regroup_sums(roots: Sequence[Node], sizes: Sizes, by_columns: set[Node]) -> list[Node]:
    def rule(old: Node, operands: list[Node]) -> Node:
        node = old.with_operands(operands)
        if isinstance(node.op, Reduce) and node.op.kind == "sum":
            first, *others = axes = list(node.op.axes)
            if first == 0 and old.operands[0] in by_columns:
                return reduce(reduce(operands[0], "sum", [0]), "sum", [a - 1 for a in others])
            return _nested(operands[0], axes)
        if is_pooling(node) and isinstance(node.shape[0], Node):  # else see `widen_scatters`
            return cast(node.op(cast(operands[0], "float64"), *operands[1:]), "float32")
        return _flattened(node, node.op, sizes) if isinstance(node.op, Contract) else node

    return rewrite(roots, rule)


def _nested(x: Node, axes: list[int]) -> Node:
    """Sum long inner axes on their own: one running total of them all would lose its low digits."""
    inner: list[int] = []
    while len(axes) > 1:
        inner.append(axes.pop())
        if fixed_size(x.shape[axis] for axis in inner) >= _LONG_INNER_SUM:
            x, inner = reduce(x, "sum", inner), []
    return reduce(x, "sum", axes + inner)


def _flattened(product: Node, op: Contract, sizes: Sizes) -> Node:
    """A sum over examples and their positions becomes one over rows, which can be cut or packed."""
    dims = summed_dims(product)
    is_matrix = product.rank == 2 and len(op.left) == len(op.right) == len(dims) + 1
    if not is_matrix or len(dims) < 2 or sizes.elements(dims) <= CHUNK:
        return product
    if not all(isinstance(dim, int) and dim >= _USES_TO_FLATTEN for dim in product.shape):
        return product
    rows, row = fold(mul, dims), op.summed[0]

    def matrix(x: Node, labels: Sequence[int]) -> tuple[Node, list[int]]:
        (column,) = set(labels) - set(op.summed)
        x = transpose(x, [labels.index(label) for label in (*op.summed, column)])
        return reshape(x, [rows, x.shape[-1]]), [row, column]

    a, b = product.operands
    return contract(*matrix(a, op.left), *matrix(b, op.right), op.out)
