"""Refuses the zeros of `grad(f(z), z[0])`, where `y` never read `x`, but reads its numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir.arrays import Concat, Reshape, Slice, Transpose, filled_with, fixed_size
from graphc.ir.example import Capture, Named, Scope
from graphc.ir.graph import rewrite, walk
from graphc.ir.leaves import Constant
from graphc.ir.node import Array, Node
from graphc.ir.rows import Gather
from graphc.tracing.blame import trace_error
from graphc.tracing.sizes import ragged_axes


def require_no_lookalike(y: Node, x: Node, description: str) -> None:
    """`y` was not computed from `x`. Raise if it reads the same numbers from another value."""
    y, x = rewrite([y, x], _without_marks)
    if _reads(y, x):
        problem = "but from a value that holds the same numbers"
        remedy = (
            "Differentiate by the value that was used, and index the derivative: "
            "`gx.grad(y, x)[0]`, not `gx.grad(y, x[0])`"
        )
    elif any(_reads(y, part) for part in _joined_parts(x)):
        problem = "but from the values that were joined to make it"
        remedy = "Differentiate by those: `gx.grad(y, (a, b))`, not `gx.grad(y, gx.stack([a, b]))`"
    else:
        return
    raise trace_error(f"the result was not computed from this {description}, {problem}", remedy)


def _without_marks(node: Node, operands: list[Node]) -> Node:
    return operands[-1] if isinstance(node.op, Named | Capture) else node.with_operands(operands)


def _reads(y: Node, part: Node) -> bool:
    """Whether `y` reads `part`, the whole that it was picked from, or a part that overlaps it."""
    base, places = _viewed(part), _places(part)

    def sources(node: Node) -> Sequence[Node]:
        is_part = isinstance(node.op, Slice | Gather) and _viewed(node) is base
        return () if is_part and not np.isin(_places(node), places).any() else node.operands

    return filled_with(base) is None and not {part, base}.isdisjoint(walk([y], sources))


def _joined_parts(node: Node) -> list[Node]:
    """The values that `node` only lays side by side."""
    layout = Concat, Reshape, Transpose
    reached = walk([node], lambda x: x.operands if isinstance(x.op, layout) else ())
    return [part for x in reached if isinstance(x.op, Concat) for part in x.operands]


def _is_view(node: Node) -> bool:
    """Whether it only rearranges or picks from its first operand. A loop's row is no view."""
    kinds = Slice, Reshape, Transpose, Gather
    return isinstance(node.op, kinds) and not isinstance(node.operands[-1].op, Scope)


def _viewed(node: Node) -> Node:
    while _is_view(node):
        node = node.operands[0]
    return node


def _places(view: Node) -> Array:
    """The flat positions of its elements in what it views, or none if they vary by example."""
    *steps, base = walk([view], lambda x: x.operands[:1] if _is_view(x) else ())[::-1]
    others = [x for step in steps for x in step.operands[1:]]
    if ragged_axes(base.shape) or not all(isinstance(x.op, Constant) for x in others):
        return np.arange(0)
    places = np.arange(fixed_size(base.shape)).reshape([fixed_size([dim]) for dim in base.shape])
    for step in reversed(steps):
        places = step.op.evaluate(places, *(x.op.evaluate() for x in step.operands[1:]))
    return places
