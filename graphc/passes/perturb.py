"""Turns each `Derivative` into a region, whose body adds a perturbation to each of its variables.

Assumes per-example nodes as they were traced: any other rewrite may merge a variable with another
value. Guarantees a graph without `Derivative` and `Alias`, whose meaning every rewrite keeps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from graphc.errors import TraceError
from graphc.ir.arrays import fixed_size, full, reshape
from graphc.ir.derivatives import Alias, Derivative, Perturbed
from graphc.ir.elementwise import is_a
from graphc.ir.example import Carry, Children, Pool, Result, Scan, new_scope, results
from graphc.ir.graph import walk
from graphc.ir.leaves import as_node
from graphc.ir.node import Node, Op, Type, is_float
from graphc.ir.rows import gather
from graphc.passes.frames import ragged


def perturb(roots: Sequence[Node]) -> list[Node]:
    """Outermost first, since an outer variable may lie on an inner derivative's path."""
    jacobians = cache(_jacobians)

    def meaning(node: Node) -> Node | None:
        if isinstance(node.op, Derivative):
            return jacobians(node.site, *node.operands)[node.op.position]
        if isinstance(node.op, Result) and isinstance(node.operands[0].op, Alias):
            return node.operands[0].operands[1]
        return None

    new: dict[Node, Node] = {}
    for node in walk(roots, lambda node: [x] if (x := meaning(node)) else node.operands):
        x = meaning(node)
        new[node] = new[x] if x else node.with_operands([new[x] for x in node.operands])
    return [new[root] for root in roots]


def _jacobians(site: str | None, y: Node, *xs: Node) -> list[Node]:
    scope = new_scope()
    perturbations = [Carry(i)(scope, full(x.shape, 0, x.dtype)) for i, x in enumerate(xs)]

    def by_element(y: Node) -> list[Node]:
        if not y.shape:
            return results(Perturbed()(scope, y, *perturbations))
        if fixed_size(y.shape) == 1 and not ragged(y.shape):
            parts = by_element(reshape(y, ()))
        else:
            rows, row = y if ragged(y.shape) else reshape(y, [fixed_size(y.shape)]), new_scope()
            each = by_element(gather(rows, row))
            parts = results(Scan(0, False)(row, as_node(rows.shape[0]), *each))
        return [reshape(part, y.shape + x.shape) for part, x in zip(parts, xs, strict=True)]

    return by_element(_with_added(y, list(zip(xs, perturbations, strict=True)), site))


def _with_added(y: Node, added: Sequence[tuple[Node, Node]], site: str | None) -> Node:
    """`y`, computed again from the perturbed values wherever a gradient can flow."""

    def is_held(node: Node) -> bool:
        is_flat = is_a(node, "stop_gradient") or not (is_float(node.dtype) or node.op.region)
        # Inside a loop on the way, all must read the carries of the loop's copy.
        return (is_flat or isinstance(node.op, Carry | Children)) and node.free <= y.free

    new: dict[Node, Node] = {}
    for node in walk([y], lambda node: () if is_held(node) else node.operands):
        operands = node.operands if is_held(node) else tuple(new[x] for x in node.operands)
        if isinstance(node.op, Pool) and operands != node.operands:
            new[node] = _Coupled(site)(node)
        else:
            new[node] = node.with_operands(operands)
        for x, perturbation in added:
            if x is node:
                new[node] += perturbation
    return new[y]


@dataclass(frozen=True)
class _Coupled(Op):
    """`(pool)`: a sum over the minibatch on the path of the derivative that was taken at `site`."""

    site: str | None

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


def require_uncoupled(roots: Sequence[Node]) -> None:
    """Raise if a derivative still passes through a `Pool`, now that the phase is known."""
    for node in walk(roots):
        if isinstance(node.op, _Coupled):
            raise TraceError(
                f"{node.op.site + ': ' if node.op.site else ''}a derivative passes through a batch "
                "norm that is taking its statistics from the minibatch, so it is not one "
                "example's.\nUse `LayerNorm`, or freeze a batch norm that has running statistics."
            )
