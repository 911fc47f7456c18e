"""Composes a circuit in graphc: inputs and weights, one traced trial, and nodes and states."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc import ops
from graphc.composition import Composition
from graphc.errors import InputError
from graphc.importers.psyneulink import ports, training
from graphc.importers.psyneulink.audit import blockers, refuse
from graphc.importers.psyneulink.circuit import (
    Circuit,
    input_name,
    is_memory,
    node_name,
    originals,
    weight_name,
)
from graphc.importers.psyneulink.components import Blocker, Component, holder
from graphc.importers.psyneulink.disagreements import disagreements
from graphc.importers.psyneulink.machine import Plan, Slot
from graphc.importers.psyneulink.memory import ImportedMemory, recall
from graphc.importers.psyneulink.scheduler import run_trial
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import RUN, Held, Passes, starts_with_each_run
from graphc.importers.psyneulink.traced import (
    Signal,
    Traced,
    is_identical,
    is_ragged,
    node_of,
    value_of,
)
from graphc.importers.psyneulink.weights import Knob, knobs_named, learnable, recurrent_matrix
from graphc.ir.graph import walk
from graphc.value import Value

_MOST_TRACES = 200


def translate(
    comp: Component, endings: Mapping[Any, Any] | None, parameters: str | Iterable[str]
) -> tuple[Composition, dict[str, Any], list[str]]:
    """The composition, the options for `learn`, and warnings."""
    circuit = Circuit(comp)
    endings, knobs = _parsed(comp, endings), knobs_named(circuit, parameters)
    found = list(blockers(circuit))
    if type(endings[RUN]) is not pnl.Never:
        found.append(Blocker(comp, "its condition for ending a run is not supported"))
    if not circuit.inputs:
        found.append(Blocker(comp, "it has no input, and graphc counts trials by their inputs"))
    trial = _traced(circuit, knobs, endings, {blocker.component for blocker in found})
    refuse(circuit, [*found, *trial.blockers()])
    return trial.net, trial.finish(), list(disagreements(circuit))


def _parsed(comp: Component, endings: Any) -> dict[Any, Any]:
    try:
        given = comp.scheduler._parse_termination_conditions(dict(endings or {}))
    except Exception:
        raise InputError(
            "`termination_processing` is a dict such as `{pnl.TimeScale.TRIAL: condition}`, "
            f"not {endings!r}."
        ) from None
    return {**comp.termination_processing, **given}


def _traced(
    circuit: Circuit, knobs: list[Knob], endings: dict[Any, Any], blocked: set[Component]
) -> _Trace:
    plan, first = Plan(), functools.cache(lambda slot: slot.first(circuit.settings))
    for _ in range(_MOST_TRACES):
        trace = _Trace(Simulation(circuit, plan, first), knobs, endings, blocked)
        if plan.is_settled:
            return trace
    raise InputError(f"Cannot import {circuit.comp.name!r}: its values keep changing their shapes.")


class _Trace:
    """One trial, traced into a new composition. Only the last trace is finished."""

    def __init__(
        self, sim: Simulation, knobs: list[Knob], endings: dict[Any, Any], blocked: set[Component]
    ) -> None:
        self.net = Composition(dtype="float64")
        self._sim, self._circuit = sim, sim.circuit
        self._rates: dict[str, float] = {}
        self._lasting: list[Slot] = []
        circuit = sim.circuit
        self._data = {
            entrance: Traced(self.net.input(input_name(port), np.shape(entrance.defaults.value)))
            for entrance, port in circuit.inputs.items()
        }
        self._knobs = {x: self._weight(x.name, x.first(sim.settings)) for x in knobs}
        sim.matrices = {x: self._matrix(x) for x in learnable(circuit)}
        for em in circuit.memories:
            sim.memories[em] = lambda: None
            if em not in blocked:
                memory = self.net.add(em.name, ImportedMemory(em, sim.settings))
                sim.memories[em] = functools.partial(recall, sim, em, memory)
        sim.begin(self._state)
        for knob, weight in self._knobs.items():
            if knob.projection is None:
                self._turn(Held(*knob.place), weight)
        run_trial(sim, circuit.comp, self._data, endings)
        self._values = self._results()
        self._passes = sim.result(Passes(circuit.comp))
        self._updates = sim.end()

    def _weight(self, name: str, first: Any, *, trainable: bool = True) -> Traced:
        return Traced(self.net.parameter(name, first, trainable=trainable))

    def _matrix(self, projection: Component) -> Signal:
        circuit, matrix = self._circuit, self._circuit.settings.matrix(projection)
        if parts := {x: y for x, y in self._knobs.items() if x.projection is projection}:
            return recurrent_matrix(matrix, parts)
        # A memory takes no optimization steps unless it is nested.
        learns = circuit.learns and projection.learnable and not is_memory(circuit.comp)
        learns = learns and not originals(projection)[-1].exclude_in_autodiff
        name = self._unused(weight_name(projection))
        if learns and (rate := training.learning_rate(circuit, projection)) is not None:
            self._rates[name] = rate
        return self._weight(name, matrix, trainable=name in self._rates)

    def _turn(self, slot: Held, weight: Traced) -> None:
        """A weight counts from the start of a trial, as if the mechanism had been made with it."""
        self._sim.set(slot, weight.reshape(np.shape(slot.first(self._sim.settings))))
        port = getattr(slot.part.parameters, slot.name).port
        if port is not None and not port.mod_afferents:
            ports.update_parameter(self._sim, port)

    def _state(self, slot: Slot, vectors: list[Signal]) -> list[Value]:
        self._lasting.append(slot)
        ends = [f":{i}" for i in range(len(vectors))] if len(vectors) > 1 else [""]
        state, restarts = self.net._builder.state, starts_with_each_run(slot, self._circuit.comp)
        return [
            state(self._unused(f"{slot}{end}"), x, resets=True, is_transient=restarts)
            for end, x in zip(ends, vectors, strict=True)
        ]

    def _unused(self, name: str) -> str:
        taken = {*self.net.inputs, *self.net._model.variables}
        names = (f"{name}-{i}" if i else name for i in itertools.count())
        return next(name for name in names if name not in taken)

    def _results(self) -> dict[Component, Signal]:
        """The value of each output port when the trial ends."""
        circuit = self._circuit
        inner = (x for em in circuit.memories for x in (*em.input_nodes, *em.retrieved_nodes))
        shown = {port: port for x in (*circuit.mechanisms, *inner) for port in x.output_ports}
        shown |= {port: way_out for way_out, port in circuit.outputs.items()}
        return {port: self._sim.result(Held(x, "value")) for port, x in shown.items()}

    def blockers(self) -> Iterator[Blocker]:
        yield from self._sim.blockers
        for em in self._sim.memories:
            yield Blocker(em, "the scheduling conditions must run it exactly once in every trial")
        for port in self._circuit.outputs.values():
            if is_ragged(self._values[port]):
                yield Blocker(port.owner, f"its port {port.name!r} holds items of several lengths")
        if self._circuit.learns:
            yield from self._repetitions()

    def _repetitions(self) -> Iterator[Blocker]:
        """graphc moves state only after a minibatch's last optimization step."""
        circuit, is_last = self._circuit, set()
        for comp in circuit.compositions:
            for node, steps in getattr(comp, "execute_in_additional_optimizations", {}).items():
                if steps == pnl.LAST and node in circuit.mechanisms:
                    is_last.add(node)
                elif steps not in (pnl.ALL, True):
                    yield Blocker(
                        node, "in `execute_in_additional_optimizations`, only LAST is supported"
                    )
        values = {
            x: y for x, y in self._values.items() if isinstance(y, Traced) and not is_ragged(y)
        }
        taught = {port for pair in training.inner_targets(circuit) for port in pair}
        read = set(
            walk(node_of(y) for x, y in values.items() if x.owner not in is_last or x in taught)
        )
        for port, value in values.items():
            if port.owner in is_last and node_of(value) in read:
                yield Blocker(
                    port.owner,
                    "it runs in the LAST optimization only, so it must run after its receivers",
                )
        if circuit.settings.get(circuit.comp, "optimizations_per_minibatch") > 1:
            for slot in self._lasting:
                if isinstance(slot, Held) and (owner := holder(slot.part)) not in is_last:
                    reason = (
                        "it has a state, so `execute_in_additional_optimizations` must give it LAST"
                    )
                    yield Blocker(owner, reason)

    def finish(self) -> dict[str, Any]:
        """Names the nodes and adds the update of the state. Returns the options for `learn`."""
        circuit, net = self._circuit, self.net
        values = {x: value_of(y) for x, y in self._values.items() if not is_ragged(y)}
        self._check_knobs([*values.values(), *(new for _, new in self._updates)])
        places = {node: place for place, node in enumerate(walk(x._node for x in values.values()))}
        names = {}
        for port in sorted(values, key=lambda port: places[values[port]._node]):
            name = node_name(port)
            if name in net.inputs:
                is_input = any(is_identical(self._values[port], x) for x in self._data.values())
                if is_input and port not in circuit.outputs.values():
                    continue
                name += " [OUTPUT]"
            names[port], values[port] = name, net.node(name, values[port])
        if not is_identical(self._passes, 1):
            net.node(f"{circuit.comp.name} [PASSES]", value_of(self._passes))
        if self._updates:
            states, news = zip(*self._updates, strict=True)
            net.update(states, lambda _, *latest: latest, *news)
        net.outputs = [names[port] for port in circuit.outputs.values()]
        if not circuit.learns:
            return {}
        options = training.options(circuit, self._rates)
        for sample, target in training.inner_targets(circuit):
            loss = training.loss_function(circuit)(
                values[sample], ops.stop_gradient(values[target])
            )
            net.node(name := f"{node_name(sample)} [LOSS]", loss)
            options.setdefault("minimize", {})[name] = 1.0
        return options

    def _check_knobs(self, roots: list[Value]) -> None:
        reached = set(walk(x._node for x in roots))
        if idle := [x.name for x, weight in self._knobs.items() if node_of(weight) not in reached]:
            raise InputError(
                f"`parameters` has {idle}, on which no trial depends. A starting value counts only "
                "in a mechanism that resets; otherwise set the state with `load_state_dict`."
            )
