"""Finds where a loss pairs every row with every other, as `[n] - [n, 1]` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from graphc.driver.objective.nodes import own_nodes
from graphc.ir.arrays import Reshape, Transpose
from graphc.ir.elementwise import Elementwise, broadcast_shapes
from graphc.ir.example import Named, unmarked
from graphc.ir.leaves import Constant, Iota
from graphc.ir.node import Dim, Node, Shape


class Pairing(NamedTuple):
    """Two operands that differ only in their axes of size 1, and broadcast to more than either."""

    left: Shape
    right: Shape
    result: Shape
    is_deliberate: bool
    """Whether the loss itself put such an axis there, as with `x[:, None]` or `x.T`."""


def pairings(loss: Node, arguments: Sequence[Node], alike: Mapping[Dim, Dim]) -> Iterator[Pairing]:
    """In what a loss computes from its arguments. `alike` maps sizes to those that they may be."""
    nodes = own_nodes(loss)
    if all(node.rank < 2 for node in nodes):
        return
    computed, placed = set(arguments), dict[Node, int]()
    for node in nodes:
        placed[node] = 0 if isinstance(node.op, Named) else _placed(node, placed)
        if not computed.isdisjoint(node.operands):
            computed.add(node)
        if node not in computed or not isinstance(node.op, Elementwise):
            continue
        for a, b in combinations(node.operands, 2):
            left, right = ([alike.get(dim, dim) for dim in _long(x.shape)] for x in (a, b))
            if left == right and len(_long(shape := broadcast_shapes([a.shape, b.shape]))) > len(
                left
            ):
                counts = any(isinstance(unmarked(x).op, Iota) for x in (a, b))
                yield Pairing(a.shape, b.shape, shape, bool(counts or placed[a] or placed[b]))


def _long(shape: Shape) -> list[Dim]:
    return [dim for dim in shape if dim != 1]


def _placed(node: Node, placed: Mapping[Node, int]) -> int:
    """How many of a node's axes of size 1 the loss has added or moved."""
    ones = node.shape.count(1)
    if not ones:
        return 0
    if isinstance(node.op, Constant) and _long(node.shape):  # NumPy has hidden any `[:, None]`
        return ones
    if isinstance(node.op, Reshape | Transpose):
        source = node.operands[0]
        if isinstance(node.op, Reshape) and _is_within(source.shape, node.shape):
            return placed[source] + node.rank - source.rank
        if isinstance(node.op, Transpose) or not _is_within(node.shape, source.shape):
            return ones

    def kept(x: Node) -> int:
        aligned = zip(x.shape[::-1], node.shape[::-1], strict=False)
        stretched = sum(old == 1 != new for old, new in aligned)
        return placed[x] - stretched * isinstance(node.op, Elementwise)

    return min(ones, max([0, *map(kept, node.operands)]))


def _is_within(part: Shape, whole: Shape) -> bool:
    """Whether dropping some axes of `whole` gives `part`."""
    remaining = iter(whole)
    return all(dim in remaining for dim in part)
