"""The part of a traced loss that the loss function made, as opposed to the model."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.loops import NOTHING
from graphc.ir.node import Node, Op, Type


@dataclass(frozen=True)
class Bundle(Op):
    """Its operands as one root, so that a loss and its parts are rewritten together."""

    def infer(self, *operands: Node) -> Type:
        return NOTHING


def own_nodes(loss: Node) -> list[Node]:
    """Those of a loss, down to and including the composition's named nodes."""
    return walk([loss], lambda node: () if isinstance(node.op, Named) else node.operands)
