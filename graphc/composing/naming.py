"""Names that are given to values after other values were computed from them."""

from __future__ import annotations

from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.model import Model


class LateNames:
    """Rewrites what was computed from such a value, so that it reads the node instead.

    Equal computations are one IR node, so doing this for every name would let `gx.mean(x)` read a
    node that happens to be `gx.sum(x)`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._names: dict[Node, str] = {}
        self._resolved: dict[Node, Node] = {}

    def resolve(self, root: Node) -> Node:
        if not self._names:
            return root
        nodes, resolved = self._model.nodes, self._resolved

        def is_settled(node: Node) -> bool:
            return node in resolved or isinstance(node.op, Named)

        for node in walk([root], lambda node: () if is_settled(node) else node.operands):
            if isinstance(node.op, Named):
                resolved[node] = nodes[node.op.name]
                continue
            if not is_settled(node):
                resolved[node] = node.with_operands([resolved[x] for x in node.operands])
            if resolved[node] in self._names:
                resolved[node] = nodes[self._names[resolved[node]]]
        return resolved[root]

    def add(self, name: str, *, rewritten: bool) -> None:
        """`rewritten` says that the model's other nodes have changed."""
        nodes = self._model.nodes
        if rewritten:
            self._names = {nodes[other].operands[0]: other for other in self._names.values()}
            self._resolved = {}
        self._names[nodes[name].operands[0]] = name
