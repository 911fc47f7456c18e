"""Reading the parameters of PsyNeuLink's components."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import psyneulink as pnl

from graphc.ir.node import Array

Component: TypeAlias = Any
"""A composition, mechanism, port, projection or function. PsyNeuLink ships no types."""


class Unsupported(Exception):
    """Gives the reason for a `Blocker`. Whoever catches it knows the component."""


class Blocker(NamedTuple):
    """Something that keeps a composition from being imported."""

    component: Component
    reason: str

    def __str__(self) -> str:
        return f"the {type(self.component).__name__} {self.component.name!r}: {self.reason}"


def holder(part: Component) -> Component:
    """The mechanism or projection that a function or a port belongs to."""
    while isinstance(part, pnl.Function | pnl.Port) and part.owner is not None:
        part = part.owner
    return part


def source(part: Component, name: str) -> tuple[Component, str]:
    """Where a parameter really lives, past its aliases: often in a function of `part`."""
    parameter = getattr(part.parameters, name)
    while (inner := getattr(parameter, "source", None)) is not None and inner is not parameter:
        parameter = inner
    return parameter._owner._owner, parameter.name


class Settings:
    """Parameters as one composition sees them.

    PsyNeuLink keeps a value for each context. Whenever a composition runs, its own is copied from
    the default one if it is missing or None.
    """

    def __init__(self, comp: Component) -> None:
        self.comp = comp
        self.own = pnl.Context(execution_id=comp.default_execution_id)
        self._default = pnl.Context(execution_id=None)

    def context(self, component: Component, name: str) -> Any:
        parameter = getattr(component.parameters, name)
        has_own = parameter._has_value(self.own) and parameter.get(self.own) is not None
        return self.own if has_own else self._default

    def get(self, component: Component, name: str) -> Any:
        return getattr(component.parameters, name).get(self.context(component, name))

    def set(self, component: Component, name: str, value: Array) -> None:
        """The default is set too, as by PsyNeuLink's own `load`: `matrix.base` may show either."""
        for context in (self._default, self.own):
            getattr(component.parameters, name).set(value.copy(), context, override=True)

    def matrix(self, projection: Component) -> Array:
        """With its last update, which learning in Python mode leaves in the port."""
        port = projection.parameter_ports["matrix"]
        is_pending = port.mod_afferents and np.any(self.get(port.function, "increment"))
        # A recurrent projection runs on its port's copy, whatever its mechanism's `matrix` shows.
        if is_pending or isinstance(projection, pnl.AutoAssociativeProjection):
            return np.asarray(self.get(port.function, "previous_value"), np.float64)
        return np.asarray(self.get(projection, "matrix"), np.float64)
