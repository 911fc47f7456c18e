"""Lays out the products of windows, and the images round them, for vectors along channels.

Users' images have their channels first. A product's register tile needs them last, and so all that
is computed element by element from an image, or for one, is stored that way too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    contract,
    fixed_size,
    transpose,
)
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.graph import rewrite, walk
from graphc.ir.node import Node
from graphc.ir.program import Fma
from graphc.ir.rows import Gather
from graphc.ir.sliding import Sliding, Unfold
from graphc.llvm.plan.convolutions import Flip, Margined
from graphc.llvm.plan.inlining import keeps_long_axes
from graphc.llvm.plan.machine import Machine
from graphc.passes.convolutions import Factor, convolution, sides

Axis: TypeAlias = tuple[Node, int]
"""One axis of a node."""
_ELEMENTWISE = Elementwise | Cast | Fma | Broadcast
_IN_PLACE = Slice | Concat | Sliding | Margined | Flip
"""Their results have their axes where their operands have."""


class Product(NamedTuple):
    """Of windows and another factor, with the label along which its vectors should run."""

    windows: Factor
    other: Factor
    channel: int


def product_of_windows(node: Node, machine: Machine) -> Product | None:
    if not isinstance(node.op, Contract):
        return None
    found = next((pair for pair in sides(node) if isinstance(pair[0].node.op, Unfold)), None)
    if found is None:
        return None
    (windows, other), sizes, out = found, node.op.sizes(*node.operands), node.op.out
    op = windows.node.op
    assert isinstance(op, Unfold)

    def filled(label: int) -> tuple[float, int]:
        """The share of lanes that vectors along it would use, and then its size."""
        size = fixed_size([sizes[label]])
        return size / max(machine.vectors(size), 1) / machine.lanes, size

    columns = [label for label in reversed(out) if label in other.labels]
    best = max(columns, key=lambda label: filled(label)[0], default=None)
    if best is None or filled(best)[0] <= 1 / 4:  # so the image's own channels fill them
        image = windows.labels[: -len(op.axes)]
        own = [x for axis, x in enumerate(image) if axis and axis not in op.axes]
        best = max([*columns, *own], key=filled, default=None)
    return None if best is None else Product(windows, other, best)


def arrange_products(roots: Sequence[Node], machine: Machine) -> list[Node]:
    """Order the axes of kernels as their sums read them, and of their gradients as tiles lie."""

    def rule(node: Node, operands: list[Node]) -> Node:
        node = node.with_operands(operands)
        if (x := product_of_windows(node, machine)) is None:
            return node
        op = node.op
        assert isinstance(op, Contract)
        sizes = op.sizes(*operands)

        def by_size(label: int) -> tuple[bool, int]:
            return label == x.channel, fixed_size([sizes[label]])

        if convolution(node):  # the longest loop of the sum is the innermost
            kept = sorted((a for a in x.other.labels if a in op.out), key=by_size)
            order = kept + sorted(op.summed, key=by_size)
            kernel = transpose(x.other.node, [x.other.labels.index(a) for a in order])
            return contract(kernel, order, *x.windows, op.out)
        if not all(isinstance(size, int) for size in node.shape):
            return node
        order = sorted(op.out, key=by_size)
        return transpose(contract(*x.windows, *x.other, order), [order.index(a) for a in op.out])

    return rewrite(roots, rule)


def channel_axes(nodes: Sequence[Node], machine: Machine) -> dict[Node, int]:
    """For each node that has to do with a product of windows, the axis to store innermost."""
    products = {node: x for node in nodes if (x := product_of_windows(node, machine))}
    links: dict[Axis, list[Axis]] = defaultdict(list)
    for node in nodes if products else []:
        for own, theirs in _same_axes(node):
            links[own].append(theirs)
            links[theirs].append(own)

    seeds: list[Axis] = []
    for node, x in products.items():
        assert isinstance(node.op, Contract)
        is_forward = convolution(node) is not None
        for image, labels in (x.windows, Factor(node, node.op.out) if is_forward else x.other):
            seeds += [(image, labels.index(x.channel))] if x.channel in labels else []
    chosen: dict[Node, int] = {}
    for seed in seeds:
        for node, axis in walk([seed], lambda at: () if at[0] in chosen else links[at]):
            chosen.setdefault(node, axis)
    return chosen


def _same_axes(node: Node) -> Iterator[tuple[Axis, Axis]]:
    """The axes of a node that are those of an operand, element for element."""
    op = node.op
    for x in node.operands if isinstance(op, _ELEMENTWISE | Concat) else node.operands[:1]:
        if isinstance(op, _ELEMENTWISE | Gather):
            shared = x.rank - isinstance(op, Gather)
            pairs = [(node.rank - i, x.rank - i) for i in range(1, shared + 1)]
        elif isinstance(op, _IN_PLACE):
            pairs = [(axis, axis) for axis in range(min(node.rank, x.rank))]
        elif isinstance(op, Transpose):
            pairs = list(enumerate(op.axes))
        elif isinstance(op, Reduce):
            pairs = list(enumerate(axis for axis in range(x.rank) if axis not in op.axes))
        elif isinstance(op, Reshape) and keeps_long_axes(node):
            pairs = list(zip(_long_axes(node), _long_axes(x), strict=True))
        else:
            pairs = []
        yield from (((node, a), (x, b)) for a, b in pairs if 1 not in (node.shape[a], x.shape[b]))


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]
