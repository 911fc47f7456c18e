"""Takes masks apart, down to the values that vary along the queries or the keys alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.ir.arrays import Broadcast, Reshape, broadcast, filled_with, reshape
from graphc.ir.attention import matrix_shape
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.example import Capture
from graphc.ir.fused_attention import Mask
from graphc.ir.graph import walk
from graphc.ir.leaves import constant, placeholder
from graphc.ir.node import Node


def as_mask(bias: Node, factor: Node) -> tuple[Mask, list[Node]] | None:
    """With the value of each feature. None unless both are elementwise formulas of features."""
    found = _Features()
    try:
        added = None if filled_with(bias) == 0 else found.formula(bias)
        multiplied = None if filled_with(factor) == 1 else found.formula(factor)
    except _NoFormulaError:
        return None
    mask = Mask(added, multiplied, tuple(found.by_query.values()), tuple(found.by_key.values()))
    return mask, [*found.by_query, *found.by_key]


class _NoFormulaError(Exception):
    pass


def _parts(node: Node) -> Sequence[Node]:
    if 1 in matrix_shape(node) or isinstance(node.op, Reshape):
        return ()
    if isinstance(node.op, Capture | Broadcast):
        return [node.operands[isinstance(node.op, Capture)]]
    if isinstance(node.op, Elementwise | Cast):
        return node.operands
    raise _NoFormulaError


class _Features:
    """The values that formulas read, each with the placeholder that stands for it."""

    def __init__(self) -> None:
        self.by_query: dict[Node, Node] = {}
        self.by_key: dict[Node, Node] = {}

    def formula(self, root: Node, placed: Callable[[Node], Node] = lambda x: x) -> Node:
        """`placed` takes a value that broadcasts against `root` to the axes of the scores."""
        found: dict[Node, Node] = {}
        for node in walk([root], _parts):
            operands = [found[x] for x in _parts(node)]
            if (value := filled_with(node)) is not None:
                found[node] = constant(value, node.dtype)
            elif 1 in matrix_shape(node):
                found[node] = self._feature(placed(node))
            elif isinstance(node.op, Reshape):
                found[node] = self._through_reshape(node, placed)
            else:
                is_view = isinstance(node.op, Capture | Broadcast)
                found[node] = operands[0] if is_view else node.op(*operands)
        return found[root]

    def _through_reshape(self, node: Node, placed: Callable[[Node], Node]) -> Node:
        source = node.operands[0]
        if source.shape[-2:] != node.shape[-2:]:
            raise _NoFormulaError

        def reshaped(x: Node) -> Node:
            if x.rank > 2:
                x = broadcast(x, source.shape[:-2] + x.shape[-2:])
                x = reshape(x, node.shape[:-2] + x.shape[-2:])
            return placed(x)

        return self.formula(source, reshaped)

    def _feature(self, x: Node) -> Node:
        side, name = (self.by_query, "query") if matrix_shape(x)[1] == 1 else (self.by_key, "key")
        return side.setdefault(x, placeholder("data", f"{name} {len(side)}", x.dtype))
