"""Walking and rewriting graphs, with loops so that depth is no limit.

A region (a loop or a branch) holds no separate subprogram. Its body is whatever depends on its
binder, so what is invariant is outside it by construction and one rewrite reaches every body.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from graphc.ir.node import Node

Vertex = TypeVar("Vertex")

fresh_tag = itertools.count().__next__
"""A number that tells a new binder from every other."""


def walk(
    roots: Iterable[Vertex], edges: Callable[[Vertex], Sequence[Vertex]] = attrgetter("operands")
) -> list[Vertex]:
    """Every node that `roots` reach, each after those that it reaches."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    path: list[Vertex] = []
    unvisited = [iter(roots)]
    while True:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(edges(node)))
                break
        else:
            if not path:
                return order
            unvisited.pop()
            order.append(path.pop())


def rewrite(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Rebuild bottom up. `rule` gets each old node and its new operands."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(node, [new[operand] for operand in node.operands])
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Replace nodes all at once. The replacements themselves are not searched."""
    new = dict(replacements)
    for node in walk(roots, lambda node: () if node in replacements else node.operands):
        if node not in new:
            new[node] = node.with_operands([new[operand] for operand in node.operands])
    return [new[root] for root in roots]


def captures(region: Node) -> list[Node]:
    """The values from outside that a region reads."""

    def is_inside(node: Node) -> bool:
        return region.operands[0] in node.free or not node.free <= region.free

    reached = walk(region.operands, lambda node: node.operands if is_inside(node) else ())
    return [node for node in reached if not is_inside(node)]


def dependencies(node: Node) -> Sequence[Node]:
    """What must be computed before `node`, seeing a region as one step."""
    return captures(node) if node.op.region else node.operands


def schedule(roots: Iterable[Node], binder: Node | None = None) -> list[Node]:
    """The steps that compute `roots`, at the top level or in one pass through `binder`'s body."""
    if binder is None:
        return walk(roots, dependencies)
    reached = walk(roots, lambda node: dependencies(node) if binder in node.free else ())
    return [node for node in reached if binder in node.free]
