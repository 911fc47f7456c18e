"""Horizontal fusion: joins narrow layers that read one value, so that they fill the vectors.

This comes before differentiation, which then gives them one backward product as well.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from graphc.ir.arrays import Concat, Contract, fixed_size, slice_axis
from graphc.ir.graph import rewrite, walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Node
from graphc.ir.program import Gradient
from graphc.llvm.plan.cost import CHAINS, covering_cycles
from graphc.llvm.plan.machine import Machine
from graphc.llvm.plan.sizes import Sizes
from graphc.llvm.plan.tiling import register_tile
from graphc.passes import upstream

_CYCLES_TO_COPY, _CYCLES_TO_REREAD = 3, 2
"""For each vector of the joined weights, and of the result, whose parts are finished one by one."""


def join_siblings(roots: Sequence[Node], sizes: Sizes, machine: Machine) -> list[Node]:
    nodes = walk(roots)
    learning = upstream([node.operands[0] for node in nodes if isinstance(node.op, Gradient)])
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in filter(_is_layer, nodes):
        # A layer that takes no gradient would be given zeros, and 0 times infinity is NaN.
        groups[node.op, node.operands[0], node in learning].append(node)

    parts: dict[Node, tuple[Node, int, int]] = {}
    for layers in groups.values():
        first = layers[0]
        if _gains(layers, sizes, machine, learns=first in learning):
            assert isinstance(first.op, Contract)
            join = Concat(first.op.right.index(first.op.out[-1]))
            weights = [layer.operands[1] for layer in layers]
            joined = join(*weights)
            for layer, span in zip(layers, pairwise(join.edges(weights)), strict=True):
                parts[layer] = joined, *span

    def rule(node: Node, operands: list[Node]) -> Node:
        if node not in parts:
            return node.with_operands(operands)
        joined, start, stop = parts[node]
        return slice_axis(node.op(operands[0], joined), node.rank - 1, start, stop)

    return rewrite(roots, rule) if parts else list(roots)


def _is_layer(node: Node) -> bool:
    """Whether it is rows times a weight matrix."""
    if not isinstance(node.op, Contract) or node.rank < 2 or len(node.op.summed) != 1:
        return False
    weight, column = node.operands[1], node.op.out[-1]
    is_variable = isinstance(weight.op, Placeholder) and weight.op.role == "variable"
    return is_variable and weight.rank == 2 and 0 not in weight.shape and column not in node.op.left


def _gains(layers: Sequence[Node], sizes: Sizes, machine: Machine, *, learns: bool) -> bool:
    first, widths = layers[0], [fixed_size(layer.shape[-1:]) for layer in layers]
    rows, depth = sizes.elements(first.shape[:-1]), fixed_size(first.operands[1].shape) // widths[0]

    def cycles(columns: int) -> float:
        vectors = machine.vectors(columns)
        return depth * covering_cycles(
            register_tile(rows, vectors, machine), rows, vectors, machine
        )

    # A single column wastes no lanes, as its vectors run along the sum.
    saved = sum(cycles(width) for width in widths if width > 1) - cycles(sum(widths))
    joining = machine.vectors(sum(widths)) * (_CYCLES_TO_COPY * depth + _CYCLES_TO_REREAD * rows)
    is_tiled = rows >= CHAINS  # fewer wait for their sums, and the layers' waits overlap
    return is_tiled and saved * (2 if learns else 1) > joining  # backward it saves as much again
