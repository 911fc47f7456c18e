"""Updates ports: gathers what projections bring, modulates their functions, and calls them."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import psyneulink as pnl
from psyneulink.core.components.ports.outputport import _canonicalize_port_variable_specification

from graphc.importers.psyneulink.calls import call
from graphc.importers.psyneulink.components import Component, Unsupported, source
from graphc.importers.psyneulink.functions import product
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import Held
from graphc.importers.psyneulink.traced import Signal, Traced, array


def update_input(sim: Simulation, port: Component, given: Signal = None) -> Signal:
    """`given` takes the place of the port's projections."""
    received = [_carried(sim, x) for x in _active(sim, port, port.path_afferents)]
    if given is not None:
        received = [given]
    elif not received or port.default_input == pnl.DEFAULT_VARIABLE:
        default = array(port.defaults.variable).astype(float)
        if port.default_input == pnl.DEFAULT_VARIABLE:
            is_combined = isinstance(port.function, pnl.TransformFunction)
            value = default.reshape(port.defaults.value.shape) if is_combined else default
            sim.set(Held(port, "value"), value)
            return value
        received = [array(port.owner.defaults.variable[port.position_in_mechanism]).astype(float)]
    variable = array(received)
    sim.set(Held(port, "variable"), variable)
    # A function that does not combine sees only the first projection.
    return _update(sim, port, variable[0] if port._use_1d_variable else variable)


def update_parameter(sim: Simulation, port: Component) -> None:
    base = sim.base(port.source._owner._owner, port.source.name)
    if isinstance(base, np.ndarray | Traced):
        _update(sim, port, base)
    elif port.mod_afferents or isinstance(sim.get(Held(port, "value")), np.ndarray):
        raise Unsupported(f"its `{port.name}` has a port, but is not a number")


def update_output(sim: Simulation, port: Component) -> None:
    specs = _canonicalize_port_variable_specification(port._variable_spec)
    items = [_specified(sim, port, *spec) for spec in specs]
    value = _update(sim, port, array(items if len(items) > 1 else items[0]))
    sim.set(Held(port, "value"), np.atleast_1d(value))


def _specified(sim: Simulation, port: Component, name: Any, indices: list[Any]) -> Signal:
    """One item of an output port's variable: numbers, or part of a parameter of its mechanism."""
    if not isinstance(name, str):
        return port.defaults.variable if name is None else name
    mechanism = port.owner
    for part in (mechanism, mechanism.function, getattr(mechanism, "integrator_function", None)):
        if part is not None and name in part.parameters:
            return functools.reduce(lambda x, i: x[int(i)], indices, sim.lookup(part, name))
    raise Unsupported(f"the variable {name!r} of its port {port.name!r} is not supported")


def _active(sim: Simulation, port: Component, projections: list[Component]) -> list[Component]:
    """Mechanisms may also belong to other compositions, whose projections do not count."""
    return [x for x in projections if port.afferents_info[x].is_active_in_composition(sim.comp)]


def _carried(sim: Simulation, projection: Component) -> Signal:
    sent = sim.get(Held(projection.sender, "value"))
    if not isinstance(projection, pnl.MappingProjection):
        return call(sim, projection.function, sent)
    if projection in sim.matrices:
        return product(sent, sim.matrices[projection])
    matrix = sim.settings.matrix(projection)
    return sent if np.array_equal(matrix, np.eye(len(matrix))) else product(sent, matrix)


def _update(sim: Simulation, port: Component, variable: Signal) -> Signal:
    signals: dict[str, list[Signal]] = defaultdict(list)
    for projection in _active(sim, port, port.mod_afferents):
        modulation = sim.base(projection.sender, "modulation")
        if modulation not in (pnl.DISABLE, pnl.OVERRIDE):
            parameter = getattr(port.function.parameters, modulation)
            modulation = getattr(parameter, "source", parameter).name
        signals[modulation].append(_carried(sim, projection))
    signals.pop(pnl.DISABLE, None)
    if overrides := signals.get(pnl.OVERRIDE):
        if len(overrides) > 1:
            raise Unsupported(f"several signals override its port {port.name!r}")
        value = _matched(overrides[0], port.defaults.value)
    else:
        for name, values in signals.items():
            _modulate(sim, port.function, name, values)
        value = call(sim, port.function, variable)
    sim.set(Held(port, "value"), value)
    return value


def _matched(signal: Signal, reference: Any) -> Signal:
    return signal.item() if np.ndim(reference) == 0 and signal.size == 1 else signal


def _modulate(sim: Simulation, function: Component, name: str, signals: list[Signal]) -> None:
    parameter, slot = getattr(function.parameters, name), Held(*source(function, name))
    how = parameter.modulation_combination_function or pnl.MULTIPLICATIVE
    aliases = set(parameter.aliases or ())
    if how == pnl.MULTIPLICATIVE or pnl.MULTIPLICATIVE_PARAM in aliases:
        combine = np.multiply
    elif how == pnl.ADDITIVE or pnl.ADDITIVE_PARAM in aliases or len(signals) == 1:
        combine = np.add  # type: ignore[assignment]
    else:
        raise Unsupported(f"its signals for `{name}` are combined by a function of its own")
    reference = sim.settings.get(slot.part, slot.name)
    sim.set(slot, functools.reduce(combine, [_matched(x, reference) for x in signals]))
