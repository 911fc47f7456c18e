"""Loops, run in Python around the pipeline of their body.

Torch's own loop operators give wrong gradients, and Dynamo would unroll a Python loop for each new
length. A round works on its live rows alone and changes the tables in place, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch

from graphc.ir.loops import Live, Round, changes, final, round_rows, terms
from graphc.ir.node import Node
from graphc.ir.rows import Gather, Scatter
from graphc.torch.cotangents import Cotangents, add_rows
from graphc.torch.devices import upload
from graphc.torch.kernels import as_rows, gather
from graphc.torch.lowering import Host, Key, node_of
from graphc.torch.stages import Reverse, Stage, Values, reverse_all


class Body(Protocol):
    stages: list[Stage]
    inputs: list[Key]

    def run(self, values: Values, device: torch.device) -> None: ...


class Write(NamedTuple):
    """What a round sends to a table: to the rows at `places`, or else to all of it."""

    table: Node
    values: Node
    places: Node | Span | None

    def rows(self, values: Values) -> Any:
        return ... if self.places is None else values[self.places]

    def addend(self, values: Values) -> Any:
        """Torch refuses to add a view of a tensor to that tensor."""
        is_view = isinstance(self.values.op, Gather) and self.values.operands[0] is self.table
        return values[self.values].clone() if is_view else values[self.values]


class Span(NamedTuple):
    """The rows of a round of a `Loop`, which are consecutive, as a Python slice."""

    round: Node
    rows: Node


def span_of(binder: Node | None) -> Span | None:
    return Span(binder, round_rows(binder)) if binder and isinstance(binder.op, Round) else None


class ReadSpan(Stage):
    """A `Gather` of the round's own rows, which needs no index and no copy."""

    def __init__(self, node: Node, span: Span) -> None:
        self._node, self._source, self._span = node, node.operands[0], span

    def run(self, values: Values, device: torch.device) -> None:
        values[self._node] = values[self._source][values[self._span]]

    def reverse(self, active: set[Node]) -> Reverse | None:
        def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
            total = cotangents.buffer(self._source, values[self._source])
            add_rows(total, values[self._span], cotangents.pop(self._node, values[self._node]))

        return run if self._node in active else None


class Rounds(Stage):
    """What the two kinds of loop share."""

    def __init__(
        self,
        region: Node,
        make_body: Callable[[Sequence[Node], Node], Body],
        before: Sequence[Key],
        each_round: Sequence[Node] = (),
    ) -> None:
        self._region = region
        self._binder = region.operands[0]
        self._finals = {table: final(region, table) for table in changes(region)}
        self._span = span_of(self._binder)
        self._writes = [
            self._write(table, term)
            for table, change in changes(region).items()
            for term in terms(change)
        ]
        written = [x for _, *parts in self._writes for x in parts if isinstance(x, Node)]
        self._body = make_body([*each_round, *written], self._binder)
        self._captures = [key for key in self._body.inputs if self._binder not in node_of(key).free]
        self.inputs = [*before, *(table.operands[1] for table in self._finals), *self._captures]

    def _write(self, table: Node, term: Node) -> Write:
        if term.op != Scatter("sum"):
            return Write(table, term, None)
        values, index, _ = term.operands
        return Write(
            table, values, self._span if self._span and index is self._span.rows else index
        )

    def _begin(self, values: Values) -> Values:
        """The values that every round starts from. The tables among them are the results."""
        shared: Values = {key: values[key] for key in self._captures}
        for table, result in self._finals.items():
            shared[table] = values[result] = values[table.operands[1]].clone()
        return shared


class LoopStage(Rounds):
    def __init__(self, region: Node, make_body: Callable[[Sequence[Node], Node], Body]) -> None:
        round_ = region.operands[0]
        assert isinstance(round_.op, Round)
        self._bounds = Host(round_.operands[1])
        self._direction = -1 if round_.op.reverse else 1
        self._keeps_rounds = False
        super().__init__(region, make_body, [self._bounds])
        self.only_launches = all(stage.only_launches for stage in self._body.stages)

    def run(self, values: Values, device: torch.device) -> None:
        shared, span = self._begin(values), self._span
        assert span is not None
        round_, size = Host(span.round), Host(span.rows.operands[-1])
        rounds = values[self._region] = []
        spans = list(enumerate(pairwise(values[self._bounds].tolist())))
        for number, (start, stop) in spans[:: self._direction]:
            inner = {**shared, round_: number, size: stop - start, span: slice(start, stop)}
            self._body.run(inner, device)
            for write in self._writes:
                add_rows(inner[write.table], write.rows(inner), write.addend(inner))
            if self._keeps_rounds:
                rounds.append(inner)

    def reverse(self, active: set[Node]) -> Reverse | None:
        """A row is read only when it is complete, so each round can be replayed on the results."""
        finals = {table: result for table, result in self._finals.items() if table in active}
        if not finals:
            return None
        self._keeps_rounds = True
        writes = [write for write in self._writes if {write.table, write.values} <= active]
        read = set(self._body.inputs)
        reverse_body = reverse_all(self._body.stages, active)

        def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
            totals = {}
            for table, result in finals.items():
                cotangents.add(table, cotangents.pop(result, values[result]))
                totals[table] = cotangents.buffer(table, values[result])
            for inner in reversed(values[self._region]):
                for write in writes:
                    total, rows = totals[write.table], write.rows(inner)
                    if isinstance(rows, torch.Tensor):
                        seed = gather(total, rows)
                    else:  # a view will do, unless it may come back to be added to its own table
                        seed = total[rows].clone() if write.table in read else total[rows]
                    cotangents.add(write.values, seed)
                reverse_body(inner, cotangents, device)
            for table, total in totals.items():
                cotangents.pop(table, total)
                if table.operands[1] in active:
                    cotangents.add(table.operands[1], total)

        return run


class IterateStage(Rounds):
    """The host waits once a round, to learn how many rows are left."""

    only_launches = False

    def __init__(self, region: Node, make_body: Callable[[Sequence[Node], Node], Body]) -> None:
        remaining, self._keep = region.operands[:2]
        self._first = Host(remaining.operands[0])  # so that no module depends on how many start
        self._live = Live()(remaining)
        super().__init__(region, make_body, [self._first], [self._keep])

    def run(self, values: Values, device: torch.device) -> None:
        self._iterate(self._begin(values), upload(values[self._first], device), device)

    def _iterate(self, shared: Values, live: torch.Tensor, device: torch.device) -> None:
        while len(live):
            inner = {**shared, Host(self._binder): len(live), self._live: live}
            self._body.run(inner, device)
            for write in self._writes:
                rows, places = as_rows(inner[write.values], write.rows(inner))
                inner[write.table].index_copy_(0, places, rows)
            live = live[inner[self._keep]]
