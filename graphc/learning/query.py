"""The part of a model that one call needs, for one example, and the data that it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import InputError
from graphc.ir.graph import substitute
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import EXAMPLES, Placeholder, axis_size
from graphc.ir.node import Node
from graphc.ir.program import placeholders
from graphc.learning.cache import Cache
from graphc.learning.checks import find_checks
from graphc.learning.data import Dataset, Examples, Field, as_examples, by_name
from graphc.learning.footprint import Footprint
from graphc.learning.labels import Labels
from graphc.learning.objective import Objective
from graphc.learning.screening import screened
from graphc.learning.statistics import find_statistics
from graphc.learning.updates import next_states
from graphc.model import Model
from graphc.passes import specialize
from graphc.ragged import offsets_of
from graphc.tables import Columns


class Query:
    """Specialized nodes: some `results`, perhaps a `loss`, and the `states` after a step."""

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        objective: Objective | None,
        training: bool,
        update_state: bool,
        repeated: bool,
    ) -> None:
        self.model = model
        model.reveal()
        targets = dict(objective.targets if objective else ())
        results = {name: model.nodes.get(name) or model.inputs[name] for name in names}
        asked = [objective.loss] if objective else list(results.values())
        states: dict[Node, Node] = {}
        if update_state:
            validates = objective is not None and not training
            states = next_states(
                model, asked, training=training, repeated=repeated, dropped=validates
            )
        roots = [*asked, *results.values(), *targets.values(), *states, *states.values()]

        # A length such as that of `x[1:]` becomes an axis of its own, measured on the host.
        derived = {
            node.shape[0]: f"<{name}>"
            for name, node in [*results.items(), *targets.items()]
            if node.shape and isinstance(node.shape[0], Node)
            if not isinstance(node.shape[0].op, Placeholder)
        }
        lengths = specialize(list(derived), model.dtype, training)
        self._derived = dict(zip(derived.values(), lengths, strict=True))
        self._axes = {dim: axis_size(axis) for dim, axis in derived.items()}
        self._training = training
        nodes = self.specialized(roots)

        nodes, self.screens = screened(nodes)
        self.checks = find_checks(nodes)
        """Those that are left to the steps."""

        new = dict(zip(roots, nodes, strict=True))
        self.loss = new[objective.loss] if objective else None
        self.results = {_field("node", n, new[x], model): new[x] for n, x in results.items()}
        self.targets = [_field("target", n, new[x], model) for n, x in targets.items()]
        self.states = {new[state]: new[value] for state, value in states.items()}
        self.inputs = {name: _field("input", name, x, model) for name, x in model.inputs.items()}
        self._required = required_inputs(model, [*nodes, *lengths])
        self.footprint = Footprint(nodes)
        self.statistics = find_statistics(model, nodes, training)
        """Without any, no example's results depend on the rest of its minibatch."""

    def specialized(self, roots: Sequence[Node]) -> list[Node]:
        """Nodes of the model, in this query's precision, phase and axes."""
        return specialize(substitute(roots, self._axes), self.model.dtype, self._training)

    def dataset(
        self, inputs: Mapping[str, Examples], targets: Mapping[str, Examples], count: int = 0
    ) -> Dataset:
        """Check all that can be checked before a step. `count` serves if there is no column."""
        for choices in self._required:
            if inputs.keys().isdisjoint(choices):
                given = ", ".join(map(repr, inputs)) or "none"
                raise InputError(f"the input {choices[0]!r} is missing. Those given are: {given}.")
        if not (inputs or targets or count):
            raise InputError("pass at least one input, to say how many examples there are.")
        data = Dataset(((self.inputs[name], x) for name, x in inputs.items()), count)
        self.measure_axes(data)
        for field in self.targets:
            data.add(field, targets[field.name])
        for screen in self.screens:
            screen.apply(data)
        return data

    @property
    def derives_axes(self) -> bool:
        return bool(self._derived)

    def measure_axes(self, data: Dataset) -> None:
        """Add the lengths that follow from those of the inputs."""
        for axis, length in self._derived.items():
            given = {x: data.lengths(name) for name, x in placeholders([length], "size").items()}
            data.add_axis(axis, offsets_of(Interpreter([length])(given)[0]))


def query_for(
    cache: Cache,
    names: Iterable[str],
    objective: Objective | None = None,
    *,
    training: bool = False,
    update_state: bool = False,
    repeated: bool = False,
) -> Query:
    """With an objective, `names` are only watched: they do not decide which states are updated."""
    update_state = bool(update_state and cache.model.updates)
    arguments = tuple(names), objective, training, update_state, repeated and update_state
    return cache.get((Query, arguments), lambda: Query(cache.model, *arguments))


def read_inputs(model: Model, inputs: Any) -> dict[str, Examples]:
    return _read(Labels(model), inputs, "input", model.inputs, model.inputs)


def read_pair(
    model: Model,
    inputs: Any,
    targets: Any,
    outputs: Collection[str],
    new_columns: dict[str, Columns] | None = None,
) -> tuple[dict[str, Examples], dict[str, Examples]]:
    """Inputs and targets by name. A call that learns gathers column names in `new_columns`."""
    labels = Labels(model, new_columns)
    given = _read(labels, inputs, "input", model.inputs, model.inputs)
    return given, _read(labels, targets, "target", model.nodes, outputs)


def _read(
    labels: Labels, data: Any, kind: str, known: Collection[str], bare: Collection[str]
) -> dict[str, Examples]:
    named = by_name(data, kind, known, bare).items()
    return {name: as_examples(labels.removed(name, x), f"{kind} {name!r}") for name, x in named}


def required_inputs(model: Model, roots: Sequence[Node]) -> list[list[str]]:
    """Lists of names, of each of which one is needed: any input on an axis gives its lengths."""
    columns = placeholders(roots, "data")
    required = [[name] for name in model.inputs if f"input:{name}" in columns]
    for size in placeholders(roots, "size").values():
        if on_axis := [name for name, node in model.inputs.items() if size in node.shape]:
            required.append(on_axis)
    return required


def _field(kind: str, name: str, node: Node, model: Model) -> Field:
    dtype = np.dtype(model.dtype if node.dtype == "float" else node.dtype)
    axis = EXAMPLES
    if node.shape and isinstance(node.shape[0], Node):
        assert isinstance(node.shape[0].op, Placeholder)
        axis = node.shape[0].op.name
    return Field(kind, name, dtype, tuple(d for d in node.shape if isinstance(d, int)), axis)
