"""Runs independent loops with the same rounds as one, for backends where a round is costly.

Assumes the batched IR. Guarantees the same values; loops inside other loops are left as they are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from graphc.ir.graph import substitute, walk
from graphc.ir.loops import Loop, Round, changes, loop
from graphc.ir.node import Node


def merge_loops(roots: Sequence[Node]) -> Sequence[Node]:
    while pair := _mergeable(roots):
        first, second = pair
        round_, moved = first.operands[0], changes(second)
        new = substitute([*moved, *moved.values()], {second.operands[0]: round_})
        added = dict(zip(new[: len(moved)], new[len(moved) :], strict=True))
        roots = substitute(roots, dict.fromkeys(pair, loop(round_, changes(first) | added)))
    return roots


def _mergeable(roots: Sequence[Node]) -> tuple[Node, Node] | None:
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in walk(roots):
        if not isinstance(node.op, Loop) or node.free:
            continue
        round_ = node.operands[0]
        assert isinstance(round_.op, Round)
        earlier = alike[round_.op.reverse, *round_.operands]
        needed = set(walk([node])) if earlier else set()
        for other in earlier:
            if other not in needed and _keys(other).isdisjoint(_keys(node)):
                return other, node
        earlier.append(node)
    return None


def _keys(region: Node) -> set[Hashable]:
    return {table.op for table in changes(region)}
