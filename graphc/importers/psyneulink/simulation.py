"""One traced trial of a composition: what the rules read and write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psyneulink as pnl

from graphc.errors import ShapeError
from graphc.importers.psyneulink.circuit import Circuit
from graphc.importers.psyneulink.components import Blocker, Component, Unsupported, source
from graphc.importers.psyneulink.machine import Machine, Plan, Slot
from graphc.importers.psyneulink.slots import (
    LIFE,
    RUN,
    SCALE_NAMES,
    Elapsed,
    Executions,
    Held,
    RunsBegun,
)
from graphc.importers.psyneulink.traced import Signal, array

_FOLLOWED = {
    pnl.Mechanism: """integrator_function_value num_executions_before_finished
        termination_measure_value value variable""",
    pnl.Port: "value",
    pnl.InputPort: "variable",
}
"""Records of running that a simulation keeps up."""

_RECORDS = """adjustment_cost combined_costs duration_cost execution_count intensity intensity_cost
    long_term_logistic random_state results short_term_logistic"""
"""Records that it does not keep, beside the other parameters that are read-only or computed."""


class Times:
    """Stands in for PsyNeuLink's `Time`: a count for each time scale, read when it is asked for."""

    def __init__(self, count: Callable[[Component], Signal]) -> None:
        self._get_by_time_scale = count

    def __getitem__(self, scale: Any) -> Signal:
        return self._get_by_time_scale(pnl.TimeScale(scale))

    def __getattr__(self, name: str) -> Signal:
        scales = {name: scale for scale, name in SCALE_NAMES.items()}
        if name.rstrip("_") not in scales:
            raise Unsupported(f"it reads the time's `{name}`")
        return self[scales[name.rstrip("_")]]


class Simulation(Machine):
    def __init__(self, circuit: Circuit, plan: Plan, first: Callable[[Slot], Any]) -> None:
        super().__init__(plan, first)
        self.circuit, self.settings = circuit, circuit.settings
        self.comp = circuit.comp
        """The innermost composition that is executing. Only its projections count."""
        self.matrices: dict[Component, Signal] = {}
        """Those of projections that are weights."""
        self.memories: dict[Component, Callable[[], None]] = {}
        """What executes each episodic memory that has not yet run."""
        self.blockers: list[Blocker] = []

    def base(self, part: Component, name: str) -> Any:
        """A parameter without its modulation."""
        return self.get(Held(*source(part, name)))

    def modulated(self, part: Component, name: str) -> Any:
        """A parameter as its port last gave it, if it has one."""
        owner, name = source(part, name)
        port = getattr(owner.parameters, name).port
        return self.get(Held(owner, name) if port is None else Held(port, "value"))

    def elapsed(self, comp: Component, scale: Component, within: Component) -> Signal:
        """What a scheduler's clock says. Only the outermost composition's counts runs."""
        if (scale, within) == (RUN, LIFE) and comp is self.circuit.comp:
            return self.get(RunsBegun(comp)) - 1
        return self.get(Elapsed(comp, scale, within))

    def lookup(self, part: Component, name: str) -> Any:
        """Any parameter that a user may name in a port's variable, a condition or a function."""
        owner, own_name = source(part, name)
        if own_name == "num_executions" and isinstance(owner, pnl.Mechanism):
            return Times(lambda scale: self.get(Executions(owner, scale)))
        if own_name == "input_port_variables":
            return array([self.base(port, "variable") for port in owner.input_ports])
        parameter = getattr(owner.parameters, own_name)
        is_computed = (parameter.read_only and not parameter.structural) or parameter.getter
        followed = " ".join(row for kind, row in _FOLLOWED.items() if isinstance(owner, kind))
        if (is_computed or own_name in _RECORDS.split()) and own_name not in followed.split():
            raise Unsupported(f"it reads `{name}` of {part.name!r}, which graphc does not keep")
        return self.get(Held(owner, own_name))

    @contextmanager
    def blaming(self, component: Component, prefix: str = "") -> Iterator[None]:
        """Notes what fails meanwhile as a blocker, and goes on to find the others."""
        try:
            yield
        except Unsupported as error:
            self.blockers.append(Blocker(component, f"{prefix}{error}"))
        except (ShapeError, ValueError, IndexError) as error:
            reason = f"{prefix}its values do not fit together ({str(error).rstrip('. ')})"
            self.blockers.append(Blocker(component, reason))
