"""The nodes that `minimize` names. Their weights are scalars of the step, as learning rates are."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphc import ops
from graphc.arguments import as_names, unknown
from graphc.errors import InputError
from graphc.ir.leaves import placeholder
from graphc.ir.node import Array, Node
from graphc.model import Model
from graphc.value import Value

Weight: TypeAlias = float | Callable[[int], float]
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
    return {
        name: weight if callable(weight) else _number(f"`minimize[{name!r}]`", weight)
        for name, weight in sorted(weights.items())
    }


def penalty(model: Model, name: str) -> Node:
    """The sum of a node's elements in one example, times its weight."""
    total = ops.sum(ops.astype(Value(model.nodes[name], model), float))
    return placeholder("step", _scalar(name), "float") * total._node


def scalars(
    weights: Mapping[str, Weight], taken: int | Array, steps: int
) -> dict[str, float | Array]:
    """What the `steps` steps that follow `taken` others read as these weights, on the last axis."""
    found: dict[str, float | Array] = {}
    for name, weight in weights.items():
        if callable(weight):
            label = f"the result of the schedule in `minimize[{name!r}]`"
            counts, places = np.unique(taken + np.arange(steps), return_inverse=True)
            values = [_number(label, weight(count)) for count in counts.tolist()]
            found[_scalar(name)] = np.array(values)[places]
        else:
            found[_scalar(name)] = weight
    return found


def _scalar(name: str) -> str:
    return f"<weight of {name}>"


def _number(label: str, weight: Any) -> float:
    if isinstance(weight, np.ndarray) and not weight.ndim:  # as `np.where` gives
        weight = weight.item()
    if not isinstance(weight, (float, int, np.bool_, numbers.Real)) or not math.isfinite(weight):
        raise InputError(f"{label} must be a finite number, not {weight!r}.")
    return float(weight)
