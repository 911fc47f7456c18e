"""Batching of derivatives. Rows are independent, so one backward pass gives each row its own."""

from __future__ import annotations

from graphc.ir.arrays import full
from graphc.ir.derivatives import Perturbed
from graphc.ir.graph import fresh_tag, substitute
from graphc.ir.leaves import placeholder
from graphc.ir.node import Node
from graphc.passes.autodiff import pull_back
from graphc.passes.frames import Batched, Frame


def perturbed(frame: Frame, node: Node, op: Perturbed) -> list[Batched]:
    """A perturbation has rows even where its value is a weight, so no gradient sums over them.

    The result is plain ops and loops, which an outer derivative goes through like any others.
    """
    _, y, *perturbations = node.operands
    zeros = [frame.rows(x.operands[1]) for x in perturbations]
    leaves = [placeholder("variable", f"<perturbation {fresh_tag()}>", *x.type) for x in zeros]

    def by_perturbation(nodes: list[Node]) -> dict[Node, Batched]:
        pairs = zip(perturbations, nodes, strict=True)
        return {x: Batched(rows, x.shape, frame.space) for x, rows in pairs}

    body = frame.inner(frame.space, frame.entered, by_perturbation(leaves))
    body.differentiable = body.is_perturbed = True
    total = body.rows(y)
    gradients = pull_back([(total, full(total.shape, 1, total.dtype))], leaves)
    at_zero = dict(zip(leaves, zeros, strict=True))
    if body.fault is not None:
        frame.report(*substitute([body.fault], at_zero))
    return list(by_perturbation(substitute(gradients, at_zero)).values())
