"""Where PsyNeuLink's PyTorch mode, in which it trains, computes something other than its `run`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink.circuit import Circuit
from graphc.importers.psyneulink.components import Component
from graphc.importers.psyneulink.losses import is_always_zero, loss_spec

Getter = Callable[[str], Any]


def _tanh(get: Getter) -> str | None:
    differs = np.any((get("bias") != get("x_0")) | (get("offset") != 0) | (get("scale") != 1))
    return "drops Tanh's bias, x_0, offset and scale" if differs else None


def _relu(get: Getter) -> str | None:
    gain, leak = get("gain"), get("leak")
    if np.any((get("scale") != 1) | (get("offset") != 0)):
        return "drops ReLU's scale and offset"
    if np.any((leak * gain != leak) | (gain < 0) | (leak > 1)):
        return "applies ReLU's gain above the bias only, and its leak below"
    return None


_FUNCTIONS: dict[type, Callable[[Getter], str | None]] = {
    pnl.Logistic: lambda get: "drops Logistic's x_0" if np.any(get("x_0")) else None,
    pnl.Tanh: _tanh,
    pnl.ReLU: _relu,
}


def _is_plain(circuit: Circuit, function: Component) -> bool:
    neutral = {"slope": 1, "intercept": 0, "scale": 1, "offset": 0}
    return type(function) is pnl.Linear and all(
        np.all(circuit.settings.get(function, name) == x) for name, x in neutral.items()
    )


def _of_mechanism(circuit: Circuit, mechanism: Component) -> Iterator[str | None]:
    get, function = circuit.settings.get, mechanism.function
    if type(function) in _FUNCTIONS:
        yield _FUNCTIONS[type(function)](lambda name: get(function, name))
    if isinstance(mechanism, pnl.TransferMechanism):
        if get(mechanism, "clip") is not None or np.any(get(mechanism, "noise") != 0):
            yield "neither clips nor adds noise"
        if (
            get(mechanism, "integrator_mode")
            and get(mechanism, "termination_threshold") is not None
        ):
            yield "integrates for one step only"
    is_direct = all(_is_plain(circuit, port.function) for port in mechanism.parameter_ports)
    if not is_direct or any(port.mod_afferents for port in mechanism.ports):
        yield "leaves out modulation"
    for index, port in enumerate(mechanism.output_ports):
        is_plain = _is_plain(circuit, port.function)
        if not is_plain or port.owner_value_index != index:
            yield "takes the items of the value for the output ports"


def _of_memory(circuit: Circuit, em: Component) -> Iterator[str]:
    keys = [field.memory_node.function for field in em.key_fields]
    if circuit.settings.get(keys[0].scores_function, "normalize"):
        if circuit.learns:
            yield _warning(em, "divides by the norm of the whole memory instead of taking cosines")
        if not all(np.any(circuit.settings.get(x, "memory"), axis=1).all() for x in keys):
            yield (
                f"{em.name!r} holds keys of all zeros. PsyNeuLink's `run` divides by their norm, "
                "and retrieves nothing until they are overwritten. graphc gives them a cosine of 0."
            )


def _warning(component: Component, difference: str) -> str:
    return (
        f"PsyNeuLink trains {component.name!r} by another formula than it runs: in PyTorch "
        f"mode it {difference}. graphc follows `run` for both, so their losses will differ."
    )


def disagreements(circuit: Circuit) -> Iterator[str]:
    for em in circuit.memories:
        yield from _of_memory(circuit, em)
    if not circuit.learns:
        return
    for mechanism in circuit.mechanisms:
        differences = dict.fromkeys(filter(None, _of_mechanism(circuit, mechanism)))
        yield from (_warning(mechanism, difference) for difference in differences)
    if is_always_zero(loss_spec(circuit.comp)):
        yield (
            f"PsyNeuLink's cross entropy is always 0 in PyTorch mode, so {circuit.comp.name!r} "
            "learns nothing there. graphc uses the cross entropy of the outputs as logits."
        )
