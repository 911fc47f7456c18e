"""Names that are given to values after other values were computed from them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.model import Model
from graphc.value import Value, node_in, with_recipes


class LateNames:
    """Traces again what was computed from such a value, so that it reads the node instead.

    It follows recipes. A rewrite of the graph would also catch every other value that was computed
    in the same way, since those are one IR node.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._names: dict[Value, tuple[str, Value]] = {}
        """For the value of each node: its name, and the value without that."""
        self._late: set[Value] = set()
        self._updates: dict[int, Sequence[Value]] = {}
        """The results of each update, by its place in the model."""
        self._current: dict[Value, Value] = {}
        """Each value that the model reads, as it would be had all names come first."""

    def resolve(self, root: Value) -> Node:
        current = self._current
        for value in walk([root], lambda x: () if x in current else self._sources(x)):
            if value not in current:
                current[value] = self._renewed(value)
        return node_in(current[root], self._model)

    def is_read(self, value: Value) -> bool:
        return value in self._current

    def add(self, name: str, named: Value, given: Value, *, is_late: bool) -> None:
        """`named` is to be the node `name` of the value `given`, and may be that very object."""
        self._names[named] = name, copy.copy(given) if named is given else given
        self._current.pop(named, None)
        if is_late:
            self._late.add(named)

    def add_update(self, results: Sequence[Value]) -> None:
        """They are those of the model's last update."""
        self._updates[len(self._model.updates) - 1] = results

    def rewrite(self) -> None:
        """Resolve the model's nodes and updates afresh."""
        model, self._current = self._model, {}
        model.nodes = model.nodes | {name: self.resolve(x) for x, (name, _) in self._names.items()}
        model.updates = [
            replace(update, results=tuple(map(self.resolve, self._updates[place])))
            if place in self._updates
            else update
            for place, update in enumerate(model.updates)
        ]

    def _sources(self, value: Value) -> Sequence[Value]:
        if value in self._names:
            return self._names[value][1:]
        return value._recipe.sources if value._recipe else ()

    def _renewed(self, value: Value) -> Value:
        old = self._sources(value)
        new = [self._current[source] for source in old]
        if value not in self._late and all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if value in self._names:
            named = Named(self._names[value][0])(node_in(new[0], self._model))
            return named_value(named, new[0], self._model)
        assert value._recipe
        renewed = value._recipe.follow(new)
        renewed._node.site = value._node.site
        return renewed


def named_value(named: Node, given: Value, model: Model) -> Value:
    """A new value for the node. Whatever traces it again gets `given`, without the name."""
    return with_recipes([Value(named, model)], lambda x: [x], given)[0]
