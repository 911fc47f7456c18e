"""Keeps the log of 0 out of a gradient where a loss masks it, as `nll` does for other classes."""

from __future__ import annotations

from graphc.driver.objective.nodes import own_nodes
from graphc.ir.elementwise import is_a, log, where
from graphc.ir.example import Named, unmarked
from graphc.ir.node import Node


def with_safe_logs(loss: Node) -> Node:
    """The same loss, with `where(c, log(p), x)` as `where(c, log(where(c, p, 1)), x)`.

    A masked element gets a cotangent of 0, which the slope of `log` would divide by `p`.
    """
    new: dict[Node, Node] = {}
    for node in own_nodes(loss):
        if isinstance(node.op, Named):
            continue
        operands = [new.get(x, x) for x in node.operands]
        if is_a(node, "where") and not node.free:
            condition, chosen, other = operands
            if is_a(x := unmarked(chosen), "log"):
                operands[1] = _log_like(x, where(condition, x.operands[0], 1))
            if is_a(x := unmarked(other), "log"):
                operands[2] = _log_like(x, where(condition, 1, x.operands[0]))
        new[node] = node.with_operands(operands)
    return new.get(loss, loss)


def _log_like(original: Node, argument: Node) -> Node:
    """A log that errors trace to the user's line for `original`."""
    result = log(argument)
    result.site = original.site
    return result
