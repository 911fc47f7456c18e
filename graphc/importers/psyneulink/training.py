"""The options with which `learn` teaches an import as PsyNeuLink would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psyneulink as pnl

from graphc.driver.objective import LossFunction
from graphc.importers.psyneulink.circuit import Circuit
from graphc.importers.psyneulink.components import Component
from graphc.importers.psyneulink.losses import criterion, loss_spec
from graphc.learning.optimizers import SGD, Adam
from graphc.nn import losses

OPTIMIZERS: dict[str, type[SGD | Adam]] = {"sgd": SGD, "adam": Adam}


def options(circuit: Circuit, rates: Mapping[str, float]) -> dict[str, Any]:
    """`rates` has the learning rate of each weight that learns."""
    comp = circuit.comp
    loss = criterion(loss_spec(comp), samples(circuit))
    assert loss is not None
    lr = learning_rate(circuit, None)
    lr = float(comp.class_defaults.learning_rate) if lr is None else lr
    # A rate also covers the names that extend its own with a dot, so those get theirs.
    rates = {name: rate for name, rate in rates.items() if rate != lr or "." in name}
    optimizer = OPTIMIZERS[comp.optimizer_type]
    found = loss._asdict()
    if 0 < len(inner_targets(circuit)) == len(comp.targets or ()):
        del found["loss"]  # it is in the nodes to minimize, and data gives no target
    found["optimizer"] = optimizer(lr, weight_decay=float(comp.weight_decay), rates=rates)
    for name in ("minibatch_size", "optimizations_per_minibatch"):
        if (count := int(circuit.settings.get(comp, name))) != 1:
            found[name] = count
    return found


def samples(circuit: Circuit) -> list[Component]:
    """The output ports that may have targets."""
    named = [spec[0] for spec in circuit.comp.targets or () if isinstance(spec, tuple)]
    return [*circuit.outputs.values(), *map(_output_port, named)]


def inner_targets(circuit: Circuit) -> list[tuple[Component, Component]]:
    """Pairs of output ports: a sample, and the one in the model that gives its target."""
    specs = (getattr(circuit.comp, "targets", None) or ()) if circuit.learns else ()
    pairs = (x for x in specs if isinstance(x, tuple) and not isinstance(x[1], str))
    return [(_output_port(sample), _output_port(target)) for sample, target in pairs]


def _output_port(x: Component) -> Component:
    return x if isinstance(x, pnl.OutputPort) else x.output_port


def loss_function(circuit: Circuit) -> LossFunction:
    found = criterion(loss_spec(circuit.comp), samples(circuit))
    assert found is not None
    return losses.BY_NAME[found.loss] if isinstance(found.loss, str) else found.loss


def learning_rate(circuit: Circuit, projection: Component | None) -> float | None:
    """PsyNeuLink's own ruling among the many places that may give one. None if frozen."""
    comp, settings = circuit.comp, circuit.settings
    has_own = projection is not None and settings.get(projection, "learning_rate") is not None
    context = settings.context(projection if has_own else comp, "learning_rate")
    rate = comp._get_optimizer_param_value("learning_rate", context, projection)
    return None if rate is None or rate is False else float(rate)
