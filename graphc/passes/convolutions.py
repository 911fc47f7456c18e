"""Recognizes convolutions, which the IR spells as products of windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.ir.arrays import Contract, Labels, contract
from graphc.ir.elementwise import is_a
from graphc.ir.graph import rewrite
from graphc.ir.node import Node
from graphc.ir.rows import Gather, gather
from graphc.ir.sliding import OverlapAdd, Sliding, Unfold


class Factor(NamedTuple):
    node: Node
    labels: Labels


class Convolution(NamedTuple):
    """An `Unfold` of `image` times `kernel`, or an `OverlapAdd` of `image` times `kernel`.

    The labels in `space` stand for positions on one side, and for elements on the other.
    """

    sliding: Sliding
    image: Factor
    kernel: Factor
    out: Labels
    space: Labels
    taps: Labels


def sides(product: Node) -> list[tuple[Factor, Factor]]:
    """The factors of a `Contract`, in both orders."""
    assert isinstance(product.op, Contract)
    a, b = map(Factor, product.operands, (product.op.left, product.op.right))
    return [(a, b), (b, a)]


def convolution(node: Node) -> Convolution | None:
    """The node as a convolution or a transposed one, if that is what it is."""
    found = []
    if isinstance(node.op, Contract):
        for (windows, labels), kernel in sides(node):
            if isinstance(op := windows.op, Unfold):
                own, taps = labels[: -len(op.axes)], labels[-len(op.axes) :]
                image, space = Factor(windows.operands[0], own), tuple(own[a] for a in op.axes)
                found.append(Convolution(op, image, kernel, node.op.out, space, taps))
    elif isinstance(op := node.op, OverlapAdd) and isinstance(node.operands[0].op, Contract):
        labels = node.operands[0].op.out
        out, taps = labels[: node.rank], labels[node.rank :]
        space = tuple(out[axis] for axis in op.axes)
        found += [Convolution(op, *sides, out, space, taps) for sides in sides(node.operands[0])]
    return next(filter(_has_one_kernel, found), None)


def _has_one_kernel(x: Convolution) -> bool:
    """Whether the taps are the kernel's alone, and it is the same at all positions."""
    kernel = set(x.kernel.labels)
    owns_taps = kernel.issuperset(x.taps) and set(x.taps).isdisjoint(x.out + x.image.labels)
    return owns_taps and kernel.isdisjoint(x.space)


def expose_convolutions(roots: Sequence[Node]) -> list[Node]:
    """Put each product next to the `Unfold` or `OverlapAdd` that makes it a convolution."""

    def rule(node: Node, operands: list[Node]) -> Node:
        node = node.with_operands(operands)
        if isinstance(node.op, OverlapAdd):
            return _term_by_term(node.op, operands[0])
        return (isinstance(node.op, Contract) and _before_gather(node, node.op)) or node

    return rewrite(roots, rule)


def _term_by_term(op: OverlapAdd, x: Node) -> Node:
    """Convolutions of one input share their windows, whose gradient is then a sum."""
    if is_a(x, "add") and all(term.shape == x.shape for term in x.operands):
        return _term_by_term(op, x.operands[0]) + _term_by_term(op, x.operands[1])
    return op(x)


def _before_gather(product: Node, op: Contract) -> Node | None:
    """Along a ragged axis, convolve the whole signal and then drop what lies between examples."""
    for (rows, labels), kernel in sides(product):
        if isinstance(rows.op, Gather) and op.out[:1] == labels[:1]:
            windows, places = rows.operands
            is_signal = isinstance(windows.op, Unfold) and 0 in windows.op.axes
            is_shared = places.rank == 1 and labels[0] not in kernel.labels
            if is_signal and is_shared and windows.free == product.free:
                return gather(contract(windows, labels, *kernel, op.out), places)
    return None
