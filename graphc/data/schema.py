"""What data a graph needs. Every call's inputs and targets are checked here, before any step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphc.data.dataset import Dataset, Examples, Field
from graphc.data.screening import Screen
from graphc.errors import InputError
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import EXAMPLES, Placeholder
from graphc.ir.node import Node
from graphc.ir.program import placeholders
from graphc.ragged import offsets_of


class Schema:
    """The `inputs` that a call may give, the `targets` that it must, and the rules for both.

    `roots` are what it computes. `derived` has the lengths that follow from the inputs' own, such
    as that of `x[1:]`, by the name of their axis.
    """

    def __init__(
        self,
        dtype: str,
        inputs: Mapping[str, Node],
        targets: Mapping[str, Node],
        roots: Sequence[Node],
        derived: Mapping[str, Node],
        screens: Sequence[Screen],
    ) -> None:
        self.inputs = {name: field_of("input", name, x, dtype) for name, x in inputs.items()}
        self.targets = {name: field_of("target", name, x, dtype) for name, x in targets.items()}
        self.screens = screens
        self._required = required_inputs(inputs, [*roots, *derived.values()])
        self._derived = {
            axis: (placeholders([length], "size"), Interpreter([length]))
            for axis, length in derived.items()
        }

    def check(
        self, inputs: Mapping[str, Examples], targets: Mapping[str, Examples], count: int = 0
    ) -> Dataset:
        """The data, or an `InputError`. `count` serves if there is no column to count."""
        for choices in self._required:
            if inputs.keys().isdisjoint(choices):
                given = ", ".join(map(repr, inputs)) or "none"
                raise InputError(f"the input {choices[0]!r} is missing. Those given are: {given}.")
        if targets.keys() != self.targets.keys():
            raise InputError(f"its targets are {sorted(targets)}, not {sorted(self.targets)}.")
        if not (inputs or targets or count):
            if self.inputs:
                raise InputError("pass at least one input, to say how many examples there are.")
            count = 1  # a function of the weights alone
        data = Dataset(count)
        for name, examples in inputs.items():
            data.add(self.inputs[name], examples)
        self.measure_axes(data)
        for name, field in self.targets.items():
            data.add(field, targets[name])
        for screen in self.screens:
            screen.apply(data)
        return data

    def measure_axes(self, data: Dataset) -> None:
        """Add the lengths that follow from those of the inputs."""
        for axis, (sizes, measure) in self._derived.items():
            (lengths,) = measure({size: data.lengths(name) for name, size in sizes.items()})
            data.add_axis(axis, offsets_of(lengths))


def field_of(kind: str, name: str, node: Node, dtype: str) -> Field:
    """How the host holds a per-example node of a model whose floats are `dtype`."""
    axis = EXAMPLES
    if node.shape and isinstance(node.shape[0], Node):
        assert isinstance(node.shape[0].op, Placeholder)
        axis = node.shape[0].op.name
    row = tuple(dim for dim in node.shape if isinstance(dim, int))
    return Field(kind, name, np.dtype(dtype if node.dtype == "float" else node.dtype), row, axis)


def required_inputs(inputs: Mapping[str, Node], roots: Sequence[Node]) -> list[list[str]]:
    """Lists of names, of each of which one is needed: any input on an axis gives its lengths."""
    columns = placeholders(roots, "data")
    required = [[name] for name in inputs if f"input:{name}" in columns]
    for size in placeholders(roots, "size").values():
        if on_axis := [name for name, node in inputs.items() if size in node.shape]:
            required.append(on_axis)
    return required
