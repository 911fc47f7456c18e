"""PsyNeuLink's mechanisms: how each computes its value, knows that it has finished, and resets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import psyneulink as pnl

from graphc import random
from graphc.importers.psyneulink import calls, ports
from graphc.importers.psyneulink.components import Component
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import SCALES, Executions, Held, Previous
from graphc.importers.psyneulink.traced import (
    Signal,
    Traced,
    array,
    either,
    is_ragged,
    negated,
    truth,
)

_HELD_BY_PROJECTION = ("auto", "hetero", "matrix")


def _processing(sim: Simulation, mechanism: Component, x: Signal) -> Signal:
    return calls.call(sim, mechanism.function, x)


def _flag(sim: Simulation, mechanism: Component) -> Signal:
    return sim.base(mechanism, "is_finished_flag")


def _reset_function(sim: Simulation, mechanism: Component) -> Signal:
    value, usual = calls.reset(sim, mechanism.function), array(mechanism.defaults.value)
    fits = value.size == usual.size and not is_ragged(value) and not is_ragged(usual)
    return value.reshape(usual.shape) if fits else np.atleast_2d(value)


def _transfer(sim: Simulation, mechanism: Component, x: Signal) -> Signal:
    if sim.base(mechanism, "integrator_mode"):
        x = calls.call(sim, mechanism.integrator_function, x)
        sim.set(Held(mechanism, "integrator_function_value"), x)
    else:
        x = x + calls.noise(sim, sim.modulated(mechanism, "noise"), x)
    value, bounds = calls.call(sim, mechanism.function, x), sim.base(mechanism, "clip")
    return value if bounds is None else np.clip(value, bounds[0], bounds[1])


def _recurrent(sim: Simulation, mechanism: Component, x: Signal) -> Signal:
    if mechanism.has_recurrent_input_port:
        x = calls.call(sim, mechanism.combination_function, x)
    return _transfer(sim, mechanism, x)


def _has_settled(sim: Simulation, mechanism: Component) -> Signal:
    threshold = sim.modulated(mechanism, "termination_threshold")
    if threshold is None or not sim.base(mechanism, "integrator_mode"):
        return _flag(sim, mechanism)
    measure, value = mechanism.termination_measure, Held(mechanism, "value")
    match mechanism._termination_measure_num_items_expected:
        case 0:
            status = array(sim.get(Executions(mechanism, pnl.TimeScale(measure))))
        case 1:
            status = calls.call(sim, measure, np.squeeze(sim.get(value)))
        case _:
            status = calls.call(sim, measure, array([sim.get(value), sim.get(Previous(mechanism))]))
    sim.set(Held(mechanism, "termination_measure_value"), status)
    compare = pnl.comparison_operators[sim.base(mechanism, "termination_comparison_op")]
    return np.any(compare(status, threshold))


def _reset_integrator(sim: Simulation, mechanism: Component) -> Signal:
    if isinstance(mechanism.function, pnl.StatefulFunction):
        return _reset_function(sim, mechanism)
    return calls.call(sim, mechanism.function, calls.reset(sim, mechanism.integrator_function))


def _integrator(sim: Simulation, mechanism: Component, x: Signal) -> Signal:
    slot = Held(mechanism, "value")
    sim.set(slot, calls.call(sim, mechanism.function, x))
    is_reset = sim.modulated(mechanism, "reset") != 0
    sim.when(is_reset, lambda: sim.set(slot, _reset_function(sim, mechanism)))
    return sim.get(slot)


def _ddm(sim: Simulation, ddm: Component, x: Signal) -> Signal:
    x = np.where(np.isnan(x), array(ddm.defaults.variable), x)
    result = calls.call(sim, ddm.function, x)
    if isinstance(ddm.function, pnl.IntegratorFunction):
        return result
    time, lower, *moments = result.ravel()
    threshold = sim.modulated(ddm.function, "threshold").item()
    decision = np.where(Traced(random.uniform()) < lower, -threshold, threshold)
    return array([np.atleast_1d(y) for y in (decision, time, 1 - lower, lower, *moments)])


def _has_decided(sim: Simulation, ddm: Component) -> Signal:
    if not isinstance(ddm.function, pnl.IntegratorFunction):
        return True
    evidence = sim.base(ddm.function, "previous_value").ravel()[0]
    return abs(evidence) >= sim.modulated(ddm.function, "threshold")


def _locus_coeruleus(sim: Simulation, lc: Component, x: Signal) -> Signal:
    v, w, time = calls.call(sim, lc.function, x)
    gain = sim.base(lc, "scaling_factor_gain") * w + sim.base(lc, "base_level_gain")
    return array([gain, v, w, time])


class Rules(NamedTuple):
    value: Callable[[Simulation, Component, Signal], Signal] = _processing
    is_finished: Callable[[Simulation, Component], Signal] = _flag
    reset: Callable[[Simulation, Component], Signal] = _reset_function


MECHANISMS: dict[type, Rules] = {
    pnl.ProcessingMechanism: Rules(),
    pnl.ObjectiveMechanism: Rules(),
    pnl.ComparatorMechanism: Rules(),
    pnl.ControlMechanism: Rules(),
    pnl.GatingMechanism: Rules(),
    pnl.CompositionInterfaceMechanism: Rules(),
    pnl.LCControlMechanism: Rules(_locus_coeruleus),
    pnl.IntegratorMechanism: Rules(_integrator),
    pnl.DDM: Rules(_ddm, _has_decided),
    pnl.TransferMechanism: Rules(_transfer, _has_settled, _reset_integrator),
    pnl.RecurrentTransferMechanism: Rules(_recurrent, _has_settled, _reset_integrator),
    pnl.LCAMechanism: Rules(_recurrent, _has_settled, _reset_integrator),
}


def is_finished(sim: Simulation, node: Component) -> Signal:
    return type(node) not in MECHANISMS or truth(MECHANISMS[type(node)].is_finished(sim, node))


def execute(
    sim: Simulation, mechanism: Component, data: Mapping[Component, Signal] | None = None
) -> None:
    """Once, or until it has finished. `data` feeds input ports in place of their projections."""
    if type(mechanism) not in MECHANISMS or not mechanism.input_ports:
        return
    flag, count = (
        Held(mechanism, x) for x in ("is_finished_flag", "num_executions_before_finished")
    )
    limit = sim.base(mechanism, "max_executions_before_finished")

    def once() -> None:
        items = [ports.update_input(sim, x, (data or {}).get(x)) for x in mechanism.input_ports]
        sim.set(Held(mechanism, "variable"), variable := array(items))
        for port in mechanism.parameter_ports:
            if port.name not in _HELD_BY_PROJECTION or not hasattr(mechanism, "recurrent_size"):
                ports.update_parameter(sim, port)
        for scale in SCALES:
            sim.increment(Executions(mechanism, scale))
        sim.set(Previous(mechanism), sim.entry(Held(mechanism, "value")))
        value = MECHANISMS[type(mechanism)].value(sim, mechanism, variable)
        sim.set(count, sim.get(count) + 1)
        give(sim, mechanism, array([value]) if value.ndim == variable.ndim - 1 else value)
        sim.set(flag, either(truth(sim.get(count) >= limit), is_finished(sim, mechanism)))

    with sim.blaming(mechanism):
        sim.when(sim.get(flag), lambda: sim.set(count, 0))
        if sim.base(mechanism, "execute_until_finished"):
            sim.loop(
                mechanism, lambda: negated(truth(sim.get(flag))), once, starts=True, limit=limit
            )
            sim.set(flag, True)
        else:
            once()


def reset(sim: Simulation, mechanism: Component) -> None:
    if type(mechanism) in MECHANISMS:
        with sim.blaming(mechanism):
            give(sim, mechanism, MECHANISMS[type(mechanism)].reset(sim, mechanism))


def give(sim: Simulation, mechanism: Component, value: Signal) -> None:
    """Sets a mechanism's value, and its output ports from that."""
    sim.set(Held(mechanism, "value"), np.atleast_2d(value))
    for port in mechanism.output_ports:
        with sim.blaming(mechanism):
            ports.update_output(sim, port)
