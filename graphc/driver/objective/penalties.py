"""The nodes that `minimize` names. Their weights are scalars of the step, as learning rates are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from graphc import ops, schedules
from graphc.arguments import as_names, unknown
from graphc.errors import InputError
from graphc.ir.leaves import placeholder
from graphc.ir.node import Array, Node
from graphc.marks import marks_in
from graphc.model import Model
from graphc.value import Value

Weight: TypeAlias = schedules.Rate
"""A number, or a schedule: a function of the optimizer's count of steps."""
Minimize: TypeAlias = str | Iterable[str] | Mapping[str, Weight] | None


def checked_weights(model: Model, minimize: Minimize) -> dict[str, Weight]:
    """By node, in order of name."""
    if minimize is None:
        return {}
    names = as_names(minimize)
    for name in names:
        if not isinstance(name, str) or name not in model.nodes:
            raise unknown("node in `minimize`", name, model.nodes)
    weights = minimize if isinstance(minimize, Mapping) else dict.fromkeys(names, 1.0)
    return {name: _checked(f"`minimize[{name!r}]`", x) for name, x in sorted(weights.items())}


def _checked(label: str, weight: Any) -> Weight:
    if marks_in(weight):
        raise InputError(
            f"{label} is the same for all members. For a weight that differs, multiply the node by "
            "`net.parameter(name, value, trainable=False)`, and give each member its own."
        )
    return weight if callable(weight) else schedules.finite(label, weight)


def penalty(model: Model, name: str) -> Node:
    """The sum of a node's elements in one example, times its weight."""
    total = ops.sum(ops.astype(Value(model.nodes[name], model), float))
    return placeholder("step", _scalar(name), "float") * total._node


def scalars(
    weights: Mapping[str, Weight], taken: int | Array, steps: int
) -> dict[str, float | Array]:
    """What the `steps` steps that follow `taken` others read as these weights, on the last axis."""
    counts = schedules.counts_after(taken, steps)
    return {
        _scalar(name): schedules.values(weight, counts, f"the schedule in `minimize[{name!r}]`")
        for name, weight in weights.items()
    }


def _scalar(name: str) -> str:
    return f"<weight of {name}>"
