"""The two loops of the batched IR. Both run a body in rounds, and keep their state in tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from graphc.ir.elementwise import is_a
from graphc.ir.graph import fresh_tag
from graphc.ir.leaves import Iota, as_node
from graphc.ir.node import Dim, Node, Op, Type, require
from graphc.ir.rows import Indices, Scatter, window

NOTHING = Type("bool", (0,))
"""The type of a region itself. Its values are read through other nodes."""


@dataclass(frozen=True)
class Round(Op):
    """`(count, bounds, total)`: the number of the current round of a `Loop`.

    The loop works through `total` rows, and `bounds` cuts them into `count` rounds.
    """

    binder: ClassVar[bool] = True
    tag: int
    reverse: bool = False

    def infer(self, *operands: Node) -> Type:
        return Type("int64", ())


def new_round(count: Dim, bounds: Node, total: Dim) -> Node:
    return Round(fresh_tag())(as_node(count), bounds, as_node(total))


def round_rows(round_: Node) -> Node:
    return window(round_.operands[1], round_)


def takes_one_row(round_: Node) -> bool:
    """Whether round `i` has just row `i`, as in a scan of one example.

    The window's size is still a node, so that passes can tell its axis from any other of size 1.
    """
    return isinstance(round_.operands[1].op, Iota)


@dataclass(frozen=True)
class Table(Op):
    """`(binder, initial)`: a loop's table as this round finds it. `key` names it in its loop."""

    key: int

    def infer(self, *operands: Node) -> Type:
        binder, initial = operands
        require(binder.op.binder and binder not in initial.free, "a table starts outside its loop")
        return initial.type


def table(binder: Node, initial: Node) -> Node:
    return Table(fresh_tag())(binder, initial)


@dataclass(frozen=True)
class Loop(Op):
    """`(round, *tables, *increments)`: every round adds an increment to each table.

    The body reads tables only through `Gather`, and a row only when nothing more will be added to
    it. So the final tables show all that any round saw, and the gradient is one more `Loop`, run
    backward. An increment is a sum of `terms`; backends add each `Scatter` among them in place.
    """

    region: ClassVar[bool] = True

    def infer(self, *operands: Node) -> Type:
        require(isinstance(operands[0].op, Round), "a loop binds a round")
        pairs = _pairs(operands[1:]).items()
        require(all(old.type == new.type for old, new in pairs), "an increment fits its table")
        return NOTHING


def loop(round_: Node, increments: Mapping[Node, Node]) -> Node:
    return Loop()(round_, *increments, *increments.values())


def terms(increment: Node) -> list[Node]:
    """The addends of an increment, each of its full shape."""
    found, pending = [], [increment]
    while pending:
        node = pending.pop()
        if is_a(node, "add") and all(x.shape == node.shape for x in node.operands):
            pending.extend(reversed(node.operands))
        else:
            found.append(node)
    return found


@dataclass(frozen=True)
class Remaining(Op):
    """`(first)`: how many rows of an `Iterate` are live. `first` lists those live at the start."""

    binder: ClassVar[bool] = True
    tag: int

    def infer(self, *operands: Node) -> Type:
        return Type("int64", ())


@dataclass(frozen=True)
class Live(Indices):
    """`(remaining)`: the rows of an `Iterate` that are live in this round."""


@dataclass(frozen=True)
class Iterate(Op):
    """`(remaining, keep, *tables, *writes)`: runs until no row is live. It has no gradient.

    Each write is a `Scatter` to distinct rows. When a round ends, they replace those rows of their
    tables, and the live rows for which `keep` is false drop out.
    """

    region: ClassVar[bool] = True

    def infer(self, *operands: Node) -> Type:
        remaining, keep, *rest = operands
        require(isinstance(remaining.op, Remaining), "an iteration binds its count of live rows")
        require(keep.type == ("bool", (remaining,)), "one flag is needed for each live row")
        for old, new in _pairs(tuple(rest)).items():
            require(isinstance(new.op, Scatter) and old.type == new.type, "a write fits its table")
        return NOTHING


def iterate(remaining: Node, keep: Node, writes: Mapping[Node, Node]) -> Node:
    return Iterate()(remaining, keep, *writes, *writes.values())


def changes(region: Node) -> dict[Node, Node]:
    """Each table of a `Loop` or an `Iterate`, with its increment or write."""
    return _pairs(region.operands[1 if isinstance(region.op, Loop) else 2 :])


def with_changes(region: Node, new: Mapping[Node, Node]) -> Node:
    head = region.operands[: 1 if isinstance(region.op, Loop) else 2]
    return region.op(*head, *new, *new.values())


def _pairs(operands: tuple[Node, ...]) -> dict[Node, Node]:
    half = len(operands) // 2
    return dict(zip(operands[:half], operands[half:], strict=True))


@dataclass(frozen=True)
class Final(Op):
    """`(loop)`: the table `key` when its loop has ended."""

    key: int

    def table_of(self, region: Node) -> Node:
        return next(table for table in changes(region) if table.op == Table(self.key))

    def infer(self, *operands: Node) -> Type:
        return self.table_of(operands[0]).type


def final(region: Node, table: Node) -> Node:
    assert isinstance(table.op, Table)
    return Final(table.op.key)(region)
