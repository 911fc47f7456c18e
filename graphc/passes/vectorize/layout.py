"""Where the lanes lie in a value, and how its rows are reached by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from graphc.ir.arrays import broadcast, reshape, transpose
from graphc.ir.elementwise import minimum
from graphc.ir.leaves import as_node, iota
from graphc.ir.node import Dim, Node, Shape

_T = TypeVar("_T")


class Value(NamedTuple):
    """A member's value in all lanes. Only one that varies has an axis for them."""

    node: Node
    varies: bool


class Lanes(NamedTuple):
    """The axis of members: a value's last, for SIMD, or its first, for batched products."""

    width: int
    first: bool = False
    has_float64: bool = True
    """Whether the device can add long sums in it."""

    def axis(self, own: int) -> int:
        """Where a member's axis lies in a value that varies."""
        return own + self.first

    def beside(self, own: Sequence[_T], lanes: _T) -> tuple[_T, ...]:
        """An item for each of a member's axes, with one for the lanes in its place."""
        return (lanes, *own) if self.first else (*own, lanes)

    def shape(self, own: Shape) -> Shape:
        return self.beside(own, self.width)

    def aligned(self, value: Value, rank: int) -> Node:
        """`value`, ready to broadcast against one that varies and has `rank` axes of its own."""
        x = value.node
        if self.first and value.varies:
            return reshape(x, (self.width, *[1] * (rank + 1 - x.rank), *x.shape[1:]))
        return x if self.first or value.varies or not x.rank else reshape(x, (*x.shape, 1))

    def spread(self, value: Value) -> Node:
        """`value` with an axis for the lanes, even if it does not vary."""
        x = value.node
        return x if value.varies else broadcast(self.aligned(value, x.rank), self.shape(x.shape))

    def numbers(self, rank: int) -> Node:
        """Each lane's number, aligned for `rank` axes."""
        return self.aligned(Value(iota(self.width), True), rank)


class Rows(NamedTuple):
    """A form of a varying value of `length` rows in which its first axis can be indexed.

    For an index that all lanes share, a row holds every lane. For one that varies the form is
    `flat`: each lane's rows are rows of their own.
    """

    lanes: Lanes
    length: Dim
    flat: bool

    @property
    def size(self) -> Dim:
        return self.length * self.lanes.width if self.flat else self.length

    def places(self, index: Value) -> Node:
        if not self.flat:
            return index.node
        lanes, rank = self.lanes, index.node.rank - index.varies
        rows, count = lanes.aligned(index, rank), as_node(self.length)
        if lanes.first:
            return rows + lanes.numbers(rank) * count
        # Where there are no rows, only row 0 may be read.
        return rows * lanes.width + lanes.numbers(rank) * minimum(count, 1)

    def end_to_end(self, count: Dim) -> Node:
        """Where each lane's first `count` rows lie if one lane's rows follow another's."""
        rows = self.lanes.aligned(Value(iota(count), False), 1)
        return rows + self.lanes.numbers(1) * as_node(self.length)

    def laid(self, x: Node, rank: int) -> Node:
        """A varying value as a scatter takes it, for an index with `rank` axes of its own."""
        return transpose(x, self._order(x, rank))

    def unlaid(self, x: Node, rank: int) -> Node:
        """The varying value that a gather has given."""
        order = self._order(x, rank)
        return transpose(x, [order.index(axis) for axis in range(x.rank)])

    def stored(self, x: Node) -> Node:
        x = self.laid(x, 1)
        return reshape(x, (self.size, *x.shape[2:])) if self.flat else x

    def loaded(self, x: Node) -> Node:
        if self.flat:
            x = reshape(x, self.lanes.shape((self.length,)) + x.shape[1:])
        return self.unlaid(x, 1)

    def _order(self, x: Node, rank: int) -> list[int]:
        """The lanes belong to a flat index, and must stay out of the way of any other."""
        order = list(range(x.rank))
        if self.flat != self.lanes.first:
            order.insert(rank, order.pop(0 if self.lanes.first else -1))
        return order
