"""Drops the columns of a product that nothing reads.

A layer that reads data joined to a computed value sends a gradient back to the computed part alone.
Guarantees the same values. The zeros that stand in for what is dropped are left for `simplify`.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.arrays import Contract, Slice, fixed_size
from graphc.ir.elementwise import is_a
from graphc.ir.graph import rewrite, walk
from graphc.ir.node import Node

_LARGEST_SHARE = 0.75
"""To drop less would not repay it: a whole product can share its pass with the weight's update."""


def trim(roots: Sequence[Node]) -> list[Node]:
    parts = _parts_read(roots)

    def rule(node: Node, operands: list[Node]) -> Node:
        part, whole = parts[node], node.with_operands(operands)
        if part is None or not (isinstance(node.op, Contract) or _is_plain_sum(node)):
            return whole
        return part.padded(node.op(*_cut(node, operands, part)), whole.shape)

    return rewrite(roots, rule) if any(parts.values()) else list(roots)


def _is_plain_sum(node: Node) -> bool:
    return is_a(node, "add") and all(x.shape == node.shape for x in node.operands)


def _parts_read(roots: Sequence[Node]) -> dict[Node, Slice | None]:
    """For each node, a narrow slice that covers all that is read of it, or None for the whole."""
    parts: dict[Node, Slice | None] = dict.fromkeys(roots)
    for node in reversed(walk(roots)):
        inherited = parts[node] if _is_plain_sum(node) else None
        part = node.op if isinstance(node.op, Slice) else inherited
        for operand in node.operands:
            so_far = parts.setdefault(operand, part)
            parts[operand] = _covering(so_far, part, operand)
    return parts


def _covering(a: Slice | None, b: Slice | None, whole: Node) -> Slice | None:
    if a is None or b is None or a.axis != b.axis:
        return None
    start, stop = min(a.start, b.start), max(a.stop, b.stop)
    is_narrow = 0 < stop - start <= _LARGEST_SHARE * fixed_size([whole.shape[a.axis]])
    return Slice(a.axis, start, stop) if is_narrow else None


def _cut(node: Node, operands: list[Node], part: Slice) -> list[Node]:
    if not isinstance(node.op, Contract):
        return [part(operand) for operand in operands]
    label = node.op.out[part.axis]
    return [
        Slice(labels.index(label), part.start, part.stop)(x) if label in labels else x
        for x, labels in zip(operands, (node.op.left, node.op.right), strict=True)
    ]
