"""A composition's graph and weights as plain data: what the front end gives the driver."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from graphc.ir.example import Pool
from graphc.ir.graph import substitute, walk
from graphc.ir.node import Array, Node


class Variable:
    """A weight or a state. Compositions that share it hold the same object."""

    _versions: ClassVar = itertools.count(1)
    latest: ClassVar[int] = 0
    """Changes whenever any variable does, so that a hot path can skip checking each one."""

    def __init__(self, array: Array, *, trainable: bool = False, resets: bool = False) -> None:
        self.trainable = trainable
        self.initial = array if resets else None
        """What `reset_state` restores, if it touches this variable."""
        self.assign(array)

    def assign(self, array: Array) -> None:
        """Take over `array`. Arrays are replaced, never changed in place."""
        self.array = array
        self.version = Variable.latest = next(Variable._versions)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A version from another process could pass for one of ours."""
        vars(self).update(state)
        self.assign(self.array)


@dataclass(frozen=True)
class Update:
    """New values for some states.

    With a `scope`, the update runs for each example in order after a minibatch's last optimization
    step: `results` read `Carry(i)(scope, states[i])` as the state so far. Without one, it runs once
    after every optimization step, as batch norm's statistics do, and `results` depend on examples
    only through `Pool`.
    """

    states: tuple[Node, ...]
    results: tuple[Node, ...]
    scope: Node | None

    def with_results(self, rewritten: Callable[[Node], Node]) -> Update:
        return Update(self.states, tuple(map(rewritten, self.results)), self.scope)

    def pools(self) -> list[Node]:
        """The sums over the minibatch that the results read directly."""
        reached = walk(self.results, lambda x: () if isinstance(x.op, Pool) else x.operands)
        return [node for node in reached if isinstance(node.op, Pool)]


@dataclass(eq=False)
class Model:
    """Everything is in the per-example IR. Dicts keep the order of composing."""

    dtype: Literal["float32", "float64"]
    seed: int
    inputs: dict[str, Node] = field(default_factory=dict)
    """`data` placeholders, each called `input:<name>`."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """`Named` nodes."""
    variables: dict[str, Variable] = field(default_factory=dict)
    """By the name of their `variable` placeholder, which is their key in `state_dict`."""
    updates: list[Update] = field(default_factory=list)
    revision: int = 0
    """Grows with every change to the graph or to the list of outputs."""
    draws: int = 0
    """Random ops composed so far. Each one's number keys its noise."""
    epochs: int = 0
    """Epochs learned so far: the counter that keys shuffling and noise in `learn`."""
    runs: int = 0
    """Calls of `run` and `run_one` so far: the counter that keys their noise."""

    def variable_names(self) -> dict[Variable, list[str]]:
        """A tied weight has several. The graph reads it by the first."""
        names: dict[Variable, list[str]] = {}
        for name, variable in self.variables.items():
            names.setdefault(variable, []).append(name)
        return names

    def count_run(self) -> int:
        """The counter of a call, which takes it first so that threads draw different noise."""
        counter = self.runs
        self.runs = counter + 1
        return counter

    def uncount_run(self, counter: int) -> None:
        """A call that fails gives its counter back, unless another has come since."""
        if self.runs == counter + 1:
            self.runs = counter

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        """Substitute in every node and update."""
        roots = [*self.nodes.values(), *(x for update in self.updates for x in update.results)]
        new = dict(zip(roots, substitute(roots, replacements), strict=True))
        self.nodes = {name: new[node] for name, node in self.nodes.items()}
        self.updates = [update.with_results(new.__getitem__) for update in self.updates]

    def upstream(self, roots: Iterable[Node]) -> tuple[list[Update], set[Node]]:
        """The updates that bear on `roots`, even through other updates, and every node in use."""
        used = set(walk(roots))
        kept: set[Update] = set()

        def applies(update: Update) -> bool:
            # Of a batch norm that is called twice, only a call in use counts.
            is_in_use = update.scope is not None or used.issuperset(update.pools())
            return is_in_use and not used.isdisjoint(update.states)

        while new := [update for update in self.updates if update not in kept and applies(update)]:
            kept.update(new)
            used.update(walk(x for update in new for x in (*update.states, *update.results)))
        return [update for update in self.updates if update in kept], used
