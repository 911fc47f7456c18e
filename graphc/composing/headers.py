"""Which of a model's inputs a nested composition reads column for column."""

from __future__ import annotations

from graphc.composing.builder import is_role, name_of
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.example import Capture, Named
from graphc.ir.leaves import Constant
from graphc.ir.node import Node
from graphc.ir.rows import Gather

_IN_PLACE = Named, Capture, Cast, Elementwise


def input_behind(node: Node) -> str | None:
    """The input whose last axis `node` keeps, as `x`, `x[i]` and `(x - mean) / scale` do."""
    while not is_role(node, "data"):
        if isinstance(node.op, Gather) and node.operands[0].rank > 1:
            sources = [node.operands[0]]
        elif isinstance(node.op, _IN_PLACE):
            sources = [x for x in node.operands if x.shape and not _is_fixed(x)]
        else:
            return None
        if len(sources) != 1 or sources[0].shape[-1:] != node.shape[-1:]:
            return None
        (node,) = sources
    return name_of(node).removeprefix("input:")


def _is_fixed(node: Node) -> bool:
    """Whether it is a constant or a variable, or a function of one alone."""
    while len(node.operands) == 1 or isinstance(node.op, Capture):
        node = node.operands[-1]
    return isinstance(node.op, Constant) or is_role(node, "variable")
