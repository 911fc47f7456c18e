"""Marks the multiply-adds of an optimizer, such as `weight - rate * direction`, as `Fma`s.

An optimizer is whatever lies between a variable's `Gradient` and the program's updates, so one that
a user writes, in any order of operands, gets the same. Only rounding there changes.
"""

from __future__ import annotations

from graphc.ir.elementwise import is_a
from graphc.ir.graph import rewrite
from graphc.ir.leaves import constant
from graphc.ir.node import Node, is_float
from graphc.ir.program import Fma, Gradient, Program


def fuse_updates(program: Program) -> Program:
    learned: set[Node] = set()
    """What is computed from the gradient of a variable that the program updates."""

    def scaled(node: Node) -> tuple[Node | None, Node]:
        """The scalar by which it scales something learned, if any, and that something."""
        if is_a(node, "neg") or is_a(node, "mul"):
            *others, last = sorted(node.operands, key=learned.__contains__)
            scalar = others[0] if others else constant(-1, node.dtype)
            if not scalar.shape and scalar not in learned:
                inner, rest = scaled(last)
                return scalar * inner if inner else scalar, rest
        return None, node

    def fused(node: Node) -> Node:
        a, b = node.operands
        for start, step, is_subtracted in (a, b, is_a(node, "sub")), (b, a, False):
            rate, direction = scaled(step)
            if rate and direction in learned:
                start = -start if is_a(node, "sub") and not is_subtracted else start
                return Fma()(-rate if is_subtracted else rate, direction, start)
        return node

    def rule(node: Node, operands: list[Node]) -> Node:
        new = node.with_operands(operands)
        if isinstance(node.op, Gradient) and node.operands[1] in program.updates:
            learned.add(new)
        elif not learned.isdisjoint(operands):
            if is_float(new.dtype) and (is_a(new, "add") or is_a(new, "sub")):
                new = fused(new)
            learned.add(new)
        return new

    return program.transformed(lambda roots: rewrite(roots, rule))
