"""Steps one of a reference's parameters: by `torch.optim`, or by a user's `update` as it stands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphc.composition import Composition
from graphc.ir.graph import substitute
from graphc.ir.leaves import placeholder
from graphc.ir.node import Node
from graphc.learning.optimizers import Optimizer, Slot, rules
from graphc.model import Model
from graphc.value import Value


def stepper(ours: Optimizer, model: Model, name: str, parameter: Tensor) -> Callable[[int], None]:
    """It goes on from what `ours` remembers, and takes the count that schedules are given."""
    variable = model.variables[name]
    names = model.variable_names()[variable]
    rate_key, decay_key = ours._keys(names)
    slot, rate = ours._find(names[0], variable) or Slot(name), ours._rate(rate_key)
    make = _as_written if ours._is_users else _by_torch
    step = make(ours._narrowed(decay_key), slot, parameter)

    def take(count: int) -> None:
        if parameter.grad is not None:
            step(float(rate(count) if callable(rate) else rate))

    return take


def _by_torch(ours: Optimizer, slot: Slot, parameter: Tensor) -> Callable[[float], None]:
    name = next(x.__name__ for x in type(ours).__mro__ if x.__module__.startswith("graphc."))
    theirs = getattr(torch.optim, name)([parameter], **ours._attributes())
    if slot.steps and slot.moments:
        state = {kind: torch.tensor(x.array) for kind, x in slot.moments.items()}
        theirs.state[parameter].update(state, step=torch.tensor(float(slot.steps)))

    def step(lr: float) -> None:
        theirs.param_groups[0]["lr"] = lr
        theirs.step()

    return step


def _as_written(ours: Optimizer, slot: Slot, parameter: Tensor) -> Callable[[float], None]:
    """The rule is run as a model of its own, so that nothing is moved out of it."""
    net = Composition(dtype=parameter.detach().numpy().dtype)
    rule = rules.trace_rule(ours, net._model.dtype, tuple(parameter.shape))
    weight = rule.new[0].type
    types = {rules.WEIGHT: weight, rules.GRADIENT: weight}
    types |= {kind: x.type for kind, x in zip(rule.kinds, rule.first, strict=True)}
    leaves = [placeholder("variable", name, *x) for name, x in types.items()]
    leaves.append(placeholder("step", rules.RATE, "float"))
    inputs = {x: net.input(f"x{i}", x.shape, x.dtype)._node for i, x in enumerate(leaves)}

    def named(prefix: str, nodes: tuple[Node, ...]) -> list[str]:
        for i, node in enumerate(substitute(nodes, inputs)):
            net.node(f"{prefix}{i}", Value(node, net._model))
        return [f"{prefix}{i}" for i in range(len(nodes))]

    first, new = named("first", rule.first), named("new", rule.new)
    state: dict[str, Any] = {kind: x.array for kind, x in slot.moments.items() if slot.steps}

    def step(lr: float) -> None:
        given = {"x0": parameter.detach().numpy(), f"x{len(types)}": lr}
        for i, kind in enumerate(rule.kinds):
            if kind not in state:
                state[kind] = net.run_one(given, outputs=first[i], execution_mode="numpy")[first[i]]
        assert parameter.grad is not None
        given |= {f"x{i}": state[kind] for i, kind in enumerate(rule.kinds, 2)}
        given["x1"] = parameter.grad.numpy()
        found = net.run_one(given, outputs=new, execution_mode="numpy")
        parameter.data = torch.tensor(found[new[0]])
        state.update(zip(rule.kinds, (found[name] for name in new[1:]), strict=True))

    return step
