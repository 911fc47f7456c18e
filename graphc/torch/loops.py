"""Loops, run in Python around the plan of their body.

Torch's own loop operators give wrong gradients, and Dynamo would unroll a Python loop for each new
length. A round works on its live rows alone and changes the tables in place, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from graphc.ir.loops import Live, Round, changes, final, terms
from graphc.ir.node import Node
from graphc.ir.rows import Scatter
from graphc.torch.cotangents import Cotangents, add_rows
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
    places: Node | None


class Rounds(Stage):
    """What the two kinds of loop share."""

    def __init__(
        self,
        region: Node,
        plan: Callable[[Sequence[Node], Node], Body],
        before: Sequence[Key],
        each_round: Sequence[Node] = (),
    ) -> None:
        self._region = region
        self._binder = region.operands[0]
        self._finals = {table: final(region, table) for table in changes(region)}
        self._writes = [
            Write(table, *term.operands[:2])
            if term.op == Scatter("sum")
            else Write(table, term, None)
            for table, change in changes(region).items()
            for term in terms(change)
        ]
        written = [node for _, *nodes in self._writes for node in nodes if node is not None]
        self._body = plan([*each_round, *written], self._binder)
        self._captures = [key for key in self._body.inputs if self._binder not in node_of(key).free]
        self.inputs = [*before, *(table.operands[1] for table in self._finals), *self._captures]

    def _begin(self, values: Values) -> Values:
        """The values that every round starts from. The tables among them are the results."""
        shared = {key: values[key] for key in self._captures}
        for table, result in self._finals.items():
            shared[table] = values[result] = values[table.operands[1]].clone()
        return shared


class LoopStage(Rounds):
    def __init__(self, region: Node, plan: Callable[[Sequence[Node], Node], Body]) -> None:
        round_ = region.operands[0]
        assert isinstance(round_.op, Round)
        self._count = Host(round_.operands[0])
        self._direction = -1 if round_.op.reverse else 1
        self._keeps_rounds = False
        super().__init__(region, plan, [self._count])

    def run(self, values: Values, device: torch.device) -> None:
        shared, round_ = self._begin(values), Host(self._binder)
        rounds = values[self._region] = []
        for number in np.arange(values[self._count])[:: self._direction]:
            inner = {**shared, round_: number}
            self._body.run(inner, device)
            for table, added, index in self._writes:
                add_rows(inner[table], None if index is None else inner[index], inner[added])
            if self._keeps_rounds:
                rounds.append(inner)

    def reverse(self, active: set[Node]) -> Reverse | None:
        """A row is read only when it is complete, so each round can be replayed on the results."""
        finals = {table: result for table, result in self._finals.items() if table in active}
        if not finals:
            return None
        self._keeps_rounds = True
        writes = [write for write in self._writes if {write.table, write.values} <= active]
        reverse_body = reverse_all(self._body.stages, active)

        def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
            totals = {}
            for table, result in finals.items():
                cotangents.add(table, cotangents.pop(result, values[result]))
                totals[table] = cotangents.buffer(table, values[result])
            for inner in reversed(values[self._region]):
                for table, added, index in writes:
                    total = totals[table]
                    rows = total.clone() if index is None else gather(total, inner[index])
                    cotangents.add(added, rows)
                reverse_body(inner, cotangents, device)
            for table, total in totals.items():
                cotangents.pop(table, total)
                if table.operands[1] in active:
                    cotangents.add(table.operands[1], total)

        return run


class IterateStage(Rounds):
    """The host waits once a round, to learn how many rows are left."""

    def __init__(self, region: Node, plan: Callable[[Sequence[Node], Node], Body]) -> None:
        remaining, self._keep = region.operands[:2]
        self._first = remaining.operands[0]
        self._live = Live()(remaining)
        super().__init__(region, plan, [self._first], [self._keep])

    def run(self, values: Values, device: torch.device) -> None:
        self._iterate(self._begin(values), values[self._first], device)

    def _iterate(self, shared: Values, live: torch.Tensor, device: torch.device) -> None:
        while len(live):
            inner = {**shared, Host(self._binder): np.int64(len(live)), self._live: live}
            self._body.run(inner, device)
            for table, written, index in self._writes:
                assert index is not None
                rows, places = as_rows(inner[written], inner[index])
                inner[table].index_copy_(0, places, rows)
            live = live[inner[self._keep]]
