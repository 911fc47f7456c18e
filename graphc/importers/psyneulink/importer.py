"""Composes a circuit in graphc, once the audit has found nothing to block it."""

from __future__ import annotations

from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from graphc.composition import Composition
from graphc.importers.psyneulink.audit import blockers, refuse
from graphc.importers.psyneulink.circuit import (
    Circuit,
    is_memory,
    originals,
    repeated_item,
    weight_name,
)
from graphc.importers.psyneulink.components import Component
from graphc.importers.psyneulink.functions import transfer_function
from graphc.importers.psyneulink.losses import is_always_zero, loss_spec
from graphc.importers.psyneulink.memory import ImportedMemory
from graphc.importers.psyneulink.training import learning_rate, options
from graphc.value import Value, ValueLike, asarray


def translate(comp: Component) -> tuple[Composition, dict[str, Any], list[str]]:
    """The composition, the options for `learn`, and warnings."""
    circuit = Circuit(comp)
    refuse(circuit, blockers(circuit))
    translation = _Translation(circuit)
    if is_always_zero(loss_spec(comp)):
        translation.disagreements.append(
            f"PsyNeuLink's cross entropy is always 0 in PyTorch mode, so {comp.name!r} learns "
            "nothing there. graphc uses the cross entropy of the outputs as logits."
        )
    return translation.net, options(circuit, translation.rates), translation.disagreements


def _name(mechanism: Component, index: int) -> str:
    return f"{mechanism.name}:{index}" if len(mechanism.input_ports) > 1 else str(mechanism.name)


def _source(port: Component) -> str:
    """The name of the value that an output port repeats."""
    return _name(port.owner, repeated_item(port) or 0)


def _width(port: Component) -> int:
    return len(port.defaults.value)


class _Translation:
    def __init__(self, circuit: Circuit) -> None:
        self.net = Composition(dtype="float64")
        self.disagreements: list[str] = []
        self._circuit, self._comp, self._settings = circuit, circuit.comp, circuit.settings
        self.rates: dict[str, float] = {}
        self._values: dict[str, Value] = {}
        self._data = {
            port: self.net.input(_name(port.owner, port.position_in_mechanism), _width(port))
            for port in circuit.inputs
        }
        graph = {unit: circuit.senders(unit) for unit in circuit.units}
        for unit in TopologicalSorter(graph).static_order():
            if is_memory(unit):
                self._add_memory(unit)
            else:
                self._add_mechanism(unit)
        self.net.outputs = [self._output(_source(port)) for port in circuit.outputs]

    def _add_mechanism(self, mechanism: Component) -> None:
        for index, port in enumerate(mechanism.input_ports):
            received = self._received(port)
            function = transfer_function(mechanism, index, self._settings)
            self._define(_name(mechanism, index), function(received))
            if difference := function.disagreement():
                self._warn(mechanism, difference)

    def _add_memory(self, em: Component) -> None:
        memory = self.net.add(em.name, ImportedMemory(em, self._settings))
        given = {
            field.name: self._define(field.input_node.name, self._received(port))
            for field, port in zip(em.fields, Circuit.input_ports(em), strict=True)
        }
        weights = {field.name: self._slot_weights(field) for field in em.key_fields}
        retrieved = memory.retrieve(given, weights)
        for field in em.fields:
            self._define(field.retrieved_node.name, retrieved[field.name])
        if memory.normalize:
            self._warn(em, "divides by the norm of the whole memory instead of taking cosines")
        if memory.normalize and memory.has_empty_keys():
            self.disagreements.append(
                f"{em.name!r} holds keys of all zeros. PsyNeuLink's `run` divides by their norm, "
                "and retrieves nothing until they are overwritten. graphc gives them a cosine of 0."
            )

    def _slot_weights(self, field: Component) -> ValueLike:
        if field.weight_node is None:
            return 1.0
        weight = np.asarray(field.weight_node.input_port.defaults.variable).item()
        return float(weight) * self._matrix(field.weight_projection)[0]

    def _define(self, name: str, value: Value) -> Value:
        """An input has its mechanism's name already, so what that computes from it has none."""
        self._values[name] = value if name in self.net.inputs else self.net.node(name, value)
        return self._values[name]

    def _output(self, name: str) -> str:
        if name in self.net.nodes:
            return name
        self.net.node(f"{name} [OUTPUT]", self._values[name])
        return f"{name} [OUTPUT]"

    def _received(self, port: Component) -> Value:
        terms = [self._data[port]] if port in self._data else []
        for projection, sender in self._circuit.links[port]:
            terms.append(self._values[_source(sender)] @ self._matrix(projection))
        if not terms:  # a bias
            return asarray(np.ravel(port.defaults.variable)[: _width(port)].astype(np.float64))
        return sum(terms[1:], terms[0])

    def _matrix(self, projection: Component) -> Value:
        named = originals(projection)[-1]
        # A memory takes no optimization steps unless it is nested.
        learns = (
            projection.learnable and not named.exclude_in_autodiff and not is_memory(self._comp)
        )
        rate = learning_rate(self._circuit, projection) if learns else None
        name = weight_name(projection)
        if rate is not None:
            self.rates[name] = rate
        matrix = self._settings.matrix(projection)
        return self.net.parameter(name, matrix, trainable=rate is not None)

    def _warn(self, component: Component, difference: str) -> None:
        warning = (
            f"PsyNeuLink trains {component.name!r} by another formula than it runs: in PyTorch "
            f"mode it {difference}. graphc follows `run` for both, so their losses will differ."
        )
        if warning not in self.disagreements:
            self.disagreements.append(warning)
