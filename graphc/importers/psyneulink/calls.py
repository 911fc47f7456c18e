"""Calls a function of PsyNeuLink's: finds its rule, and hands it the parameters that it names."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink.components import Component, Unsupported, holder
from graphc.importers.psyneulink.distributions import DISTRIBUTIONS, analytic_diffusion
from graphc.importers.psyneulink.functions import FUNCTIONS, Rule
from graphc.importers.psyneulink.integrators import INTEGRATORS
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import Held
from graphc.importers.psyneulink.traced import Signal, Traced, array, copied, is_ragged
from graphc.importers.psyneulink.user_code import given, trace

RULES = FUNCTIONS | INTEGRATORS | DISTRIBUTIONS | {pnl.DriftDiffusionAnalytical: analytic_diffusion}


@functools.cache
def _names(rule: Rule) -> list[str]:
    return list(inspect.signature(rule).parameters)[1:]


def followed(function: Component) -> list[str]:
    """The parameters that calling or resetting a function reads."""
    if type(function) is pnl.UserDefinedFunction:
        return ["custom_function", *function.cust_fct_params]
    names = _names(RULES[type(function)]) if type(function) in RULES else []
    starts = (getattr(function.parameters, name).initializer for name in names)
    return [*names, *filter(None, starts)]


def unbound(function: Any) -> Any:
    """A `Function` for its method `function`, which PsyNeuLink takes in its place."""
    owner = getattr(function, "__self__", None)
    return (
        owner if isinstance(owner, pnl.Function) and function.__name__ == "function" else function
    )


def call(sim: Simulation, function: Any, x: Signal) -> Signal:
    """If the function is a blocker, this notes that and goes on with a value of the right shape."""
    if not isinstance(function := unbound(function), pnl.Function):
        return trace(sim, function, lambda traceable: traceable(copied(x)))
    port = function.owner if isinstance(function.owner, pnl.Port) else None
    with sim.blaming(holder(function), f"in its port {port.name!r}, " if port else ""):
        return _converted(function, _evaluate(sim, function, x).astype(float))
    return array(function.defaults.value).astype(float)


def _evaluate(sim: Simulation, function: Component, x: Signal) -> Signal:
    kind = type(function)
    if kind is pnl.UserDefinedFunction:
        return _user_defined(sim, function, x)
    if kind in DISTRIBUTIONS:
        return draw(sim, function, np.shape(function.defaults.value))
    if kind not in RULES:
        raise Unsupported(f"the function {kind.__name__} is not supported")
    result = RULES[kind](x, **_arguments(sim, function, x))
    if kind not in INTEGRATORS:
        return array(result)
    value = result.pop("value", None)
    for name, remembered in result.items():
        sim.set(Held(function, name), remembered)
    return _as_value(result) if value is None else value


def _as_value(memory: dict[str, Signal]) -> Signal:
    first, *others = memory.values()
    return array([first, *others] if others else first)


def _arguments(sim: Simulation, function: Component, x: Signal) -> dict[str, Any]:
    def argument(name: str) -> Any:
        value = sim.modulated(function, name)
        if name == "noise":
            return noise(sim, value, x)
        return functools.partial(call, sim, value) if callable(value) else value

    return {name: argument(name) for name in _names(RULES[type(function)])}


def _converted(function: Component, value: Signal) -> Signal:
    """Mechanisms have their functions give two axes."""
    wanted = function.output_type if function.enable_output_type_conversion else None
    if wanted is pnl.FunctionOutputType.NP_2D_ARRAY:
        return np.atleast_2d(value)
    return np.ravel(value) if wanted is pnl.FunctionOutputType.NP_1D_ARRAY else value


def _user_defined(sim: Simulation, function: Component, x: Signal) -> Signal:
    custom = unbound(function.custom_function)
    if isinstance(custom, pnl.Function):
        return call(sim, custom, x)
    if isinstance(custom, str):
        raise Unsupported("a function given as a string is not supported")
    arguments = {name: _as_given(sim, function, name) for name in function.cust_fct_params}
    extras = {"self": function, "owner": function.owner, "context": sim.settings.own}
    arguments |= {name: y for name, y in extras.items() if getattr(function, f"{name}_arg")}
    if inspect.isfunction(plain := getattr(custom, "__func__", custom)) and (
        "params" in inspect.signature(plain).parameters
    ):
        arguments.setdefault("params", None)
    value = trace(
        sim, custom, lambda f: f(copied(x), **{k: given(v) for k, v in arguments.items()})
    )
    if function.stateful_parameter is not None:
        sim.set(Held(function, function.stateful_parameter), value)
    return value


def _as_given(sim: Simulation, function: Component, name: str) -> Any:
    """A parameter of a user's function. Whole numbers stay so, since they may index or count."""
    value, base = sim.modulated(function, name), sim.settings.get(function, name)
    is_unchanged = isinstance(value, np.ndarray) and np.array_equal(value, base)
    return np.asarray(base) if is_unchanged else value


def draw(sim: Simulation, distribution: Component, shape: tuple[int, ...]) -> Signal:
    return RULES[type(distribution)](shape, **_arguments(sim, distribution, None))


def noise(sim: Simulation, spec: Any, x: Signal) -> Signal:
    """What to add to `x`. `spec` is numbers, a distribution, or a list of either by element."""
    spec = unbound(spec)
    if isinstance(spec, Traced) or np.asarray(spec, object).ndim == 0:
        is_list = False
    else:
        is_list = not isinstance(spec, np.ndarray) or spec.dtype == object
    if is_list:
        if len(spec) == 1:
            return noise(sim, spec[0], x)
        if len(spec) != len(x):
            return array([noise(sim, spec, item) for item in x])
        return array([noise(sim, each, item) for each, item in zip(spec, x, strict=True)])
    if not callable(spec):
        spec = array(0.0 if spec is None else spec)
        is_column = x.ndim > 1 and x.shape[-1] == 1 and spec.shape == np.squeeze(x).shape != ()
        return spec.reshape(x.shape) if is_column and spec.size > 1 else spec
    if x.ndim > 1 or is_ragged(x):
        return array([noise(sim, spec, item) for item in x])
    if type(spec) in DISTRIBUTIONS:
        return draw(sim, spec, x.shape)
    if isinstance(spec, pnl.Function):
        raise Unsupported(f"noise from {type(spec).__name__} is not supported")
    return trace(sim, spec, lambda traceable: traceable())


def reset(sim: Simulation, function: Component) -> Signal:
    """Sets what an integrator remembers to its initializers, and returns that."""
    if type(function) not in INTEGRATORS or type(function) is pnl.DualAdaptiveIntegrator:
        raise Unsupported(f"resetting its {type(function).__name__} is not supported")
    memory = {}
    for name in _names(RULES[type(function)]):
        if start := getattr(function.parameters, name).initializer:
            port = getattr(function.parameters, start).port
            if port is not None and port.mod_afferents:
                memory[name] = sim.base(_first_signal(port.mod_afferents[0].sender), "value")
            else:
                memory[name] = sim.modulated(function, start)
            sim.set(Held(function, name), memory[name])
    return _as_value(memory)


def _first_signal(sender: Component) -> Component:
    """The control signal that PsyNeuLink takes for a modulated initializer, past its port."""
    if isinstance(sender.owner, pnl.CompositionInterfaceMechanism):
        return sender.owner._get_source_of_modulation_for_parameter_CIM(sender)[0]
    return sender.owner.control_signals[0]
