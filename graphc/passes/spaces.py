"""Sets of rows, and the indices that lead from one to another.

A batched value is flat rows and never padded. Its rows are those of a *frame* (the examples, or
the ones live in a round or a branch), extended by each of its ragged axes in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.ir.arrays import full, reshape
from graphc.ir.leaves import Placeholder, iota
from graphc.ir.node import Dim, Node
from graphc.ir.rows import PairCount, gather, offsets, owners, row


class Space:
    """`size` rows. Row `i` belongs to row `up[i]` of `parent`."""

    def __init__(self, size: Dim, parent: Space, up: Node) -> None:
        self.size, self.parent, self.up = size, parent, up
        self._children: dict[Dim, Segments] = {}

    def lengths(self, dim: Node) -> Node:
        """For each row, its example's length along a ragged axis."""
        return gather(self.parent.lengths(dim), self.up)

    def total(self, dim: Dim) -> Dim | None:
        """The sum of `lengths(dim)`, where it is known without adding them."""
        return self.size * dim if isinstance(dim, int) else None

    def child(self, dim: Dim) -> Segments:
        """One row for each position along `dim` in each row."""
        if dim not in self._children:
            lengths = (
                self.lengths(dim) if isinstance(dim, Node) else full([self.size], dim, "int64")
            )
            self._children[dim] = Positions(self, lengths, self.total(dim))
        return self._children[dim]

    def extend(self, dims: Sequence[Dim]) -> Space:
        space = self
        for dim in dims:
            space = space.child(dim)
        return space

    def rows_in(self, ancestor: Space) -> Node:
        """For each row, the row of `ancestor` that it belongs to."""
        if self is ancestor:
            return iota(self.size)
        return (
            self.up if self.parent is ancestor else gather(self.parent.rows_in(ancestor), self.up)
        )

    def positions(self, dims: Sequence[Dim]) -> list[Node]:
        """For each row of `extend(dims)`, its position along each of `dims`."""
        full_space = self.extend(dims)
        levels = [self.extend(dims[:depth]).child(dim) for depth, dim in enumerate(dims)]
        return [gather(level.position, full_space.rows_in(level)) for level in levels]

    def locate(self, dims: Sequence[Dim], rows: Node, positions: Sequence[Node]) -> Node:
        """The rows of `extend(dims)` that lie at `positions` within `rows`."""
        space = self
        for dim, position in zip(dims, positions, strict=True):
            space = level = space.child(dim)
            rows = gather(level.starts, rows) + position
        return rows

    def follow(self, index: Node, target: Space, dims: Sequence[Dim]) -> Node:
        """Extend by ragged axes an `index` that sends each row to rows of `target`."""
        if not dims:
            return index
        rows = gather(index, self.extend(dims).rows_in(self))
        return target.locate(dims, rows, [widen(p, index.rank) for p in self.positions(dims)])


class Examples(Space):
    """The examples of the minibatch, from which every other space descends."""

    def __init__(self, size: Dim, lengths: Callable[[Node], Node]) -> None:
        super().__init__(size, self, iota(size))
        self._lengths = lengths

    def lengths(self, dim: Node) -> Node:
        return self._lengths(dim)

    def total(self, dim: Dim) -> Dim | None:
        is_given = isinstance(dim, Node) and isinstance(dim.op, Placeholder)
        return dim if is_given else super().total(dim)


class Segments(Space):
    """`counts[i]` consecutive rows for each row `i` of `parent`."""

    def __init__(self, parent: Space, counts: Node, size: Dim | None = None) -> None:
        self.counts = counts
        self.starts = offsets(counts)
        if parent.size == 1:  # it has all of the rows, so there is nothing to look up
            size = reshape(counts, ()) if size is None else size
            super().__init__(size, parent, full([size], 0, "int64"))
            self.position = iota(size)
            return
        size = row(self.starts, parent.size) if size is None else size
        super().__init__(size, parent, owners(self.starts, size))
        self.position = iota(size) - gather(self.starts, self.up)


class Positions(Segments):
    """The positions along an axis. With a second one that is ragged, they make pairs."""

    def total(self, dim: Dim) -> Dim | None:
        if isinstance(dim, int):
            return super().total(dim)
        examples = owners(self.starts, self.size)
        return PairCount()(offsets(self.lengths(dim)), examples, self.parent.child(dim).starts)


def widen(x: Node, rank: int) -> Node:
    """Add axes at the end, so that one value a row broadcasts against wider rows."""
    return reshape(x, x.shape + (1,) * (rank - x.rank))
