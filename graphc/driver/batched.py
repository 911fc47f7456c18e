"""A query for a whole minibatch, and the programs that are made of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from graphc.data.checks import Faults
from graphc.driver.backends import Backend
from graphc.driver.cache import Cache
from graphc.driver.compiled import FAULT, Signature
from graphc.driver.objective.ratios import Ratio
from graphc.driver.query import Query
from graphc.driver.team import ALONE, Team
from graphc.ir.arrays import concat, filled_with, reduce, reshape
from graphc.ir.elementwise import cast, stop_gradient, where
from graphc.ir.leaves import EXAMPLES, Placeholder, as_node
from graphc.ir.node import Node
from graphc.ir.program import Output, Program
from graphc.passes import Batcher, reached

Kind = TypeVar("Kind", bound=Signature)
LOSS, TRIAL_LOSSES = "loss", "trial losses"
"""The outputs that have a step's loss, and each of its examples'."""
SUMS = "sums"
"""The output that has the total and the weight of each of a query's ratios, if there are any."""
_LARGE_MINIBATCH = 1 << 14
"""Code that is tuned for this many examples is as good for any more."""


class BatchedQuery:
    """A batched query. `examples` is a hint for tuning, except that 1 means exactly one."""

    def __init__(self, query: Query, examples: int, team: Team, differentiable: bool) -> None:
        self.team, self._size = team, team.minibatch_size(examples)
        self._examples = min(examples, _LARGE_MINIBATCH)
        batcher = team.batcher(examples, differentiable=differentiable)
        self.losses = None if query.loss is None else batcher.rows(query.loss)
        self._outputs = {
            field.column: Output(batcher.rows(node), field.axis)
            for field, node in query.results.items()
        }
        self._terms: list[Node] = []
        if query.ratios:
            self._add_ratios(query.ratios, batcher)
        self.states = {state: batcher.shared(new) for state, new in query.states.items()}
        self._faults = Faults(batcher.checks, query.checks)
        self._faulted = None
        if (fault := batcher.fault()) is not None and filled_with(fault) != 0:
            self._outputs[FAULT] = Output(fault, EXAMPLES)
            self._faulted = team.totals([reduce(fault, "sum")])[0] > 0
        self.parameters: dict[str, Node] = {}
        """The trainable variables that the loss depends on, in the model's order."""
        if differentiable:
            nodes = reached(self.loss("sum"))
            found = {node.op.name: node for node in nodes if isinstance(node.op, Placeholder)}
            self.parameters = {name: found[name] for name in query.graph.trainable if name in found}
        self.bounds = dict(query.graph.bounds)
        self._compiled = Cache(16)

    def _add_ratios(self, ratios: Sequence[Ratio], batcher: Batcher) -> None:
        own = [reduce(batcher.rows(x), "sum") for _, *pair in ratios for x in pair]
        sums = self.team.totals(list(map(stop_gradient, own)))
        self._outputs[SUMS] = Output(concat([reshape(x, [1]) for x in sums], 0))
        for ratio, total, count in zip(ratios, own[::2], sums[1::2], strict=True):
            if ratio.metric is None:
                self._terms.append(total / where(count > 0, count, 1))

    def loss(self, reduction: str) -> Node:
        """Of the minibatch, or this process's share of that."""
        assert self.losses is not None
        if self._terms and reduction != "sum":
            return functools.reduce(operator.add, self._terms)
        total = reduce(self.losses, "sum")
        if reduction == "sum" or self._size == 1:
            return total
        return total / cast(as_node(self._size), total.dtype)

    def program(
        self, outputs: Mapping[str, Output], updates: Mapping[Node, Node], halt: Node | None = None
    ) -> Program:
        """A step that also gives the query's results, and that also halts on a failed check."""
        if self._faulted is not None:
            halt = self._faulted if halt is None else halt | self._faulted
        return Program({**self._outputs, **outputs}, updates, halt, self._examples)

    def compiled(
        self, kind: type[Kind], key: Hashable, make: Callable[[], Program], backend: Backend
    ) -> Kind:
        """The program that `make` gives, which `key` tells from this query's others."""
        known_as: tuple[object, ...] = kind, key, backend.key()
        return self._compiled.get(known_as, lambda: kind(make(), backend, self._faults))


def batched(
    query: Query, examples: int, team: Team = ALONE, *, differentiable: bool
) -> BatchedQuery:
    arguments = examples, team, differentiable
    return query.programs.get(arguments, lambda: BatchedQuery(query, *arguments))
