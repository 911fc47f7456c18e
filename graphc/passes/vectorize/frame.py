"""The values that have been vectorized so far, and which of their rows and lanes count.

Masks are written as one member's nodes, such as `iota(size) < size`, and vectorized like any other.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce as fold

from graphc.ir.arrays import filled_with, reduce, reshape
from graphc.ir.elementwise import is_a, where
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder, as_node, iota
from graphc.ir.loops import Round, Table
from graphc.ir.node import Dim, Node, Shape
from graphc.passes.vectorize.layout import Lanes, Rows, Value

Mask = Node | None
"""None stands for true throughout."""


def both(*masks: Mask) -> Mask:
    given = [mask for mask in masks if mask is not None]
    return fold(operator.and_, given) if given else None


def masked(x: Node, mask: Mask, otherwise: float = 0) -> Node:
    """Never a product with 0, since what is masked may be NaN."""
    return x if mask is None else where(mask, x, otherwise)


def sources(node: Node) -> Sequence[Node]:
    """What a rule finds vectorized. It leaves out a table's binder, which may read that table."""
    return node.operands[1:] if isinstance(node.op, Table) else node.operands


@dataclass
class Frame:
    lanes: Lanes
    lower: Callable[[Frame, Node], Value]
    varying: frozenset[Node]
    """The placeholders that differ by lane."""
    going: Node
    """Whether a member takes this step."""
    flat_tables: Collection[Node]
    values: dict[Node, Value]
    indexed_by_lane: set[Node] = field(default_factory=set)
    """The tables that were found to need the flat form."""

    def __getitem__(self, root: Node) -> Value:
        if root not in self.values:
            for node in walk([root], lambda node: () if node in self.values else sources(node)):
                if node not in self.values:
                    self.values[node] = self.lower(self, node)
        return self.values[root]

    def spread(self, node: Node) -> Node:
        return self.lanes.spread(self[node])

    def varies(self, dim: Dim) -> bool:
        return isinstance(dim, Node) and self[dim].varies

    def padded(self, dim: Dim) -> Dim:
        """The largest size in any lane. Rows past a lane's own size hold anything."""
        if isinstance(dim, int):
            return dim
        if not self.varies(dim):
            return self[dim].node
        if isinstance(dim.op, Placeholder) and dim.op.role == "size":
            return dim
        if not dim.free and (is_a(dim, "add") or is_a(dim, "mul")):
            size, other = dim.operands  # backends make more of a size in this form
            if (filled_with(other) or 0) > 0:
                return dim.op(as_node(self.padded(size)), other)
        return reduce(self[masked(dim, self.live(dim))].node, "max")

    def shape(self, own: Shape) -> Shape:
        return tuple(map(self.padded, own))

    def live(self, *nodes: Node) -> Mask:
        """Whether a lane has the current round of each loop that the nodes stand in."""
        masks, binders = [], {binder for node in nodes for binder in node.free}
        for binder in sorted(binders, key=lambda binder: vars(binder.op)["tag"]):
            if not isinstance(binder.op, Round):
                masks.append(binder > 0)
            elif self.varies(count := binder.operands[0]):
                masks.append(binder < count)
        return both(*masks)

    def within(self, x: Node, axes: Iterable[int]) -> Mask:
        """Which of the elements of `x` a lane has, judging by these axes."""
        masks = []
        for axis in axes:
            if self.varies(dim := x.shape[axis]):
                masks.append(reshape(iota(dim) < dim, (dim, *[1] * (x.rank - 1 - axis))))
        return both(*masks)

    def valid(self, x: Node, user: Node) -> Mask:
        """Which of the rows of `x` hold values that `user` may rely on."""
        return both(self.within(x, [0]), self.live(user))

    def rows(self, x: Node, index: Node | None = None) -> Rows:
        """The form of `x` that serves `index`. A table has one form for all its indices."""
        flat = index is not None and self[index].varies
        if isinstance(x.op, Table):
            if flat:
                self.indexed_by_lane.add(x)
            flat = x in self.flat_tables or not isinstance(x.operands[0].op, Round)
        return Rows(self.lanes, self.padded(x.shape[0]) if x.rank else 1, flat)
