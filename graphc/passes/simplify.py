"""Local rewrites, for the per-example and the batched IR alike.

Assumes that floats have their precision. Guarantees the same values, up to the sign of a zero:
nothing is reassociated, and `0 * x` stays, because `x` may be NaN.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    concat,
    contract,
    filled_with,
    fixed_size,
    full,
    reduce,
    reshape,
    slice_axis,
    transpose,
)
from graphc.ir.elementwise import Cast, Elementwise, is_a
from graphc.ir.example import Capture
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, constant
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Gather, Inverse, Offsets, Ranks, Scatter, gather, inverse

_LARGEST_FOLDED = 4096


def simplify(roots: Sequence[Node]) -> list[Node]:
    simplest: dict[Node, Node] = {}

    def unsettled_operands(node: Node) -> Sequence[Node]:
        return () if node in simplest else _untransposed(node).operands

    def settle(root: Node) -> Node:
        for node in walk([root], unsettled_operands):
            if node not in simplest:
                # First, or `h @ h.T` would make the product behind `h` again, transposed.
                direct = _untransposed(node)
                rebuilt = direct.with_operands([simplest[operand] for operand in direct.operands])
                better = _improved(rebuilt)
                simplest[node] = simplest[rebuilt] = settle(better) if better else rebuilt
        return simplest[root]

    return [settle(root) for root in roots]


def _improved(node: Node) -> Node | None:
    rule = _RULES.get(type(node.op))
    better = rule and (_folded(node) or rule(node, node.op))
    return None if better is node else better


def _folded(node: Node) -> Node | None:
    if isinstance(node.op, Reshape | Transpose | Slice | Gather | Broadcast):
        value = filled_with(node.operands[0])
        if value is not None:
            return full(node.shape, value, node.dtype)
    arrays = [operand.op.array for operand in node.operands if isinstance(operand.op, Constant)]
    if len(arrays) < len(node.operands) or isinstance(node.op, Broadcast):
        return None
    if fixed_size(node.shape) > _LARGEST_FOLDED:
        return None
    with np.errstate(all="ignore"):
        return constant(node.op.evaluate(*arrays), node.dtype)


def _elementwise(node: Node, op: Elementwise | Cast) -> Node | None:
    compact = [x.operands[0] if isinstance(x.op, Broadcast) else x for x in node.operands]
    if compact != list(node.operands):
        return broadcast(op(*compact), node.shape)
    if isinstance(op, Cast):
        return compact[0] if compact[0].dtype == op.dtype else None
    simpler = _without_neutral(op.name, compact) or _joined_sum(node)
    return simpler and broadcast(simpler, node.shape)


def _without_neutral(name: str, operands: Sequence[Node]) -> Node | None:
    x, y = operands[0], operands[-1]
    match name, *map(filled_with, operands):
        case ("add" | "or" | "xor", 0, _) | ("mul", 1, _):
            return y
        case ("add" | "sub" | "or" | "xor", _, 0) | ("mul" | "div" | "pow", _, 1):
            return x
        case "and", left, right if x.dtype == "bool" and (left, right) != (None, None):
            return (y if left else x) if left is not None else (x if right else y)
        case "where", condition, _, _ if condition is not None:
            return operands[1] if condition else y
        case "pow", _, 2:
            return x * x
        case "pow", _, 3:
            return x * x * x
        case ("neg" | "not", _) if is_a(x, name):
            return x.operands[0]
        case "stop_gradient", _ if is_a(x, name):
            return x
    return None


def _joined_sum(node: Node) -> Node | None:
    """Gradients of slices are padded with zeros. Add them part by part."""
    if not is_a(node, "add"):
        return None
    a, b = node.operands
    if not isinstance(a.op, Concat) or a.op != b.op or a.shape != b.shape:
        return None
    if all(filled_with(part) != 0 for part in a.operands + b.operands):
        return None
    edges = {x: a.op.edges(x.operands) for x in (a, b)}
    spans = pairwise(sorted({*edges[a], *edges[b]}))
    sums = [_in_part(a, edges[a], *span) + _in_part(b, edges[b], *span) for span in spans]
    return concat(sums, a.op.axis)


def _in_part(joined: Node, edges: Sequence[int], start: int, stop: int) -> Node:
    """A slice of a `Concat` with these `edges`, taken from one part alone if that holds it all."""
    assert isinstance(joined.op, Concat)
    axis, number = joined.op.axis, bisect_right(edges, start, hi=len(edges) - 1) - 1
    if stop > edges[number + 1]:
        return slice_axis(joined, axis, start, stop)
    return slice_axis(joined.operands[number], axis, start - edges[number], stop - edges[number])


def _broadcast(node: Node, op: Broadcast) -> Node | None:
    x = node.operands[0]
    if fixed_size(x.shape) == fixed_size(node.shape) and _long(x) == _long(node):
        return reshape(x, node.shape)
    return broadcast(x.operands[0] if isinstance(x.op, Broadcast) else x, node.shape)


def _long(node: Node) -> list[int | Node]:
    return [dim for dim in node.shape if dim != 1]


def _reshape(node: Node, op: Reshape) -> Node | None:
    x = node.operands[0]
    if isinstance(x.op, Broadcast) and _long(x) == _long(node):
        # Keep a broadcast outermost, where the elementwise rule can drop it.
        source = x.operands[0]
        padded = (1,) * (x.rank - source.rank) + source.shape
        own = iter([mine for mine, dim in zip(padded, x.shape, strict=True) if dim != 1])
        return broadcast(
            reshape(source, [1 if d == 1 else next(own) for d in node.shape]), node.shape
        )
    return reshape(x.operands[0] if isinstance(x.op, Reshape) else x, node.shape)


def _transpose(node: Node, op: Transpose) -> Node | None:
    (x,) = node.operands
    if isinstance(x.op, Transpose):
        return transpose(x.operands[0], [x.op.axes[axis] for axis in op.axes])
    if isinstance(x.op, Contract):
        a, b = x.operands
        return contract(a, x.op.left, b, x.op.right, [x.op.out[axis] for axis in op.axes])
    moved = [axis for axis in op.axes if x.shape[axis] != 1]
    return reshape(x, node.shape) if moved == sorted(moved) else None


def _slice(node: Node, op: Slice) -> Node | None:
    (x,) = node.operands
    if isinstance(x.op, Concat) and x.op.axis == op.axis:
        return _in_part(x, x.op.edges(x.operands), op.start, op.stop)
    return None


def _reduce(node: Node, op: Reduce) -> Node | None:
    (x,) = node.operands
    return reshape(reduce(x, op.kind, [axis for axis in op.axes if x.shape[axis] != 1]), node.shape)


def _untransposed(node: Node) -> Node:
    """A product takes in the transposes of its factors. Any other node stays as it is."""

    def side(x: Node, labels: Sequence[int]) -> tuple[Node, Sequence[int]]:
        if not isinstance(x.op, Transpose):
            return x, labels
        return x.operands[0], [labels[x.op.axes.index(axis)] for axis in range(x.rank)]

    if not isinstance(node.op, Contract):
        return node
    a, b = node.operands
    return contract(*side(a, node.op.left), *side(b, node.op.right), node.op.out)


def _contract(node: Node, op: Contract) -> Node | None:
    def aligned(x: Node, labels: Sequence[int]) -> Node:
        x = transpose(x, [labels.index(label) for label in op.out + op.summed if label in labels])
        return reshape(x, [sizes[label] if label in labels else 1 for label in op.out])

    a, b = node.operands
    sizes = op.sizes(a, b)
    if all(sizes[label] == 1 for label in op.summed):
        return aligned(a, op.left) * aligned(b, op.right)
    # A factor that is the same in each of a batch of products makes them one product.
    if op.left[0] in op.right and op.left[0] in op.out and (row := _only_row(a)):
        return contract(row, op.left[1:], b, op.right, op.out)
    if op.right[0] in op.left and op.right[0] in op.out and (row := _only_row(b)):
        return contract(a, op.left, row, op.right[1:], op.out)
    return _untransposed(node)


def _only_row(x: Node) -> Node | None:
    """What a broadcast repeats along its first axis, as batching does to a perturbed weight."""
    while isinstance(x.op, Gather) and x.operands[1].rank == 1:
        x = x.operands[0]
    if not isinstance(x.op, Broadcast):
        return None
    source = x.operands[0]
    if source.rank == x.rank and source.shape[0] != 1:
        return None
    return broadcast(reshape(source, source.shape[source.rank == x.rank :]), x.shape[1:])


def _is_every_row(index: Node, size: int | Node) -> bool:
    return isinstance(index.op, Iota) and index.shape == (size,)


def _gather(node: Node, op: Gather) -> Node | None:
    x, index = node.operands
    if isinstance(x.op, Iota):
        return index
    if filled_with(index) == 0 and isinstance(x.op, Offsets):
        return index
    # Not for floats: work on a broadcast is done even for no rows, and its slope may be NaN.
    if filled_with(index) == 0 and x.shape[0] == 1 and not is_float(x.dtype):
        return broadcast(reshape(x, x.shape[1:]), node.shape)
    return x if _is_every_row(index, x.shape[0]) else None


def _scatter(node: Node, op: Scatter) -> Node | None:
    values, index, _ = node.operands
    if isinstance(index.op, Ranks | Inverse) and index.shape == node.shape[:1]:
        return gather(values, inverse(index))
    if filled_with(index) == 0 and node.shape[0] == 1 and node.dtype != "bool":
        return reshape(reduce(values, op.kind, range(index.rank)), node.shape)
    return values if _is_every_row(index, node.shape[0]) else None


def _capture(node: Node, op: Capture) -> Node | None:
    return node.operands[1] if isinstance(node.operands[1].op, Constant) else None


_RULES: dict[type, Callable[[Node, Any], Node | None]] = {
    Elementwise: _elementwise,
    Cast: _elementwise,
    Broadcast: _broadcast,
    Reshape: _reshape,
    Transpose: _transpose,
    Slice: _slice,
    Concat: lambda node, op: concat(node.operands, op.axis),
    Reduce: _reduce,
    Contract: _contract,
    Gather: _gather,
    Scatter: _scatter,
    Capture: _capture,
}
