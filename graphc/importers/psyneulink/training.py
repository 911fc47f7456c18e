"""The options with which `learn` teaches an import as PsyNeuLink would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psyneulink as pnl

from graphc.importers.psyneulink.circuit import Circuit
from graphc.importers.psyneulink.components import Component
from graphc.importers.psyneulink.losses import criterion, loss_spec
from graphc.learning.optimizers import SGD, Adam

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
    found["optimizer"] = optimizer(lr, weight_decay=float(comp.weight_decay), rates=rates)
    for name in ("minibatch_size", "optimizations_per_minibatch"):
        if (count := int(circuit.settings.get(comp, name))) != 1:
            found[name] = count
    return found


def samples(circuit: Circuit) -> list[Component]:
    """The output ports that may have targets."""
    named = [spec[0] for spec in circuit.comp.targets or () if isinstance(spec, tuple)]
    return [
        *circuit.outputs,
        *(x if isinstance(x, pnl.OutputPort) else x.output_port for x in named),
    ]


def learning_rate(circuit: Circuit, projection: Component | None) -> float | None:
    """PsyNeuLink's own ruling among the many places that may give one. None if frozen."""
    comp, settings = circuit.comp, circuit.settings
    has_own = projection is not None and settings.get(projection, "learning_rate") is not None
    context = settings.context(projection if has_own else comp, "learning_rate")
    rate = comp._get_optimizer_param_value("learning_rate", context, projection)
    return None if rate is None or rate is False else float(rate)
