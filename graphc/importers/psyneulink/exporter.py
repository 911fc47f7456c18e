"""Writing weights and memories into a PsyNeuLink composition."""

from __future__ import annotations

import numpy as np
import torch

from graphc.composition import Composition
from graphc.errors import InputError
from graphc.importers.psyneulink.audit import foreign_parts, refuse
from graphc.importers.psyneulink.circuit import Circuit, originals, weight_name
from graphc.importers.psyneulink.components import Component, Settings
from graphc.importers.psyneulink.memory import state_name
from graphc.importers.psyneulink.weights import knobs_among, learnable, recurrent_matrix
from graphc.ir.node import Array


def write_back(net: Composition, comp: Component) -> None:
    """Everything is checked before anything changes."""
    if not isinstance(net, Composition):
        raise InputError(f"`to_psyneulink` takes a graphc composition first, not {net!r}.")
    circuit = Circuit(comp)
    refuse(circuit, foreign_parts(circuit))
    fields = [(em, field) for em in circuit.memories for field in em.fields]
    weights = net.state_dict()
    knobs = knobs_among(circuit, weights)
    remade = {knob.projection for knob in knobs if knob.projection}
    projections = [x for x in learnable(circuit) if x not in remade]

    def replacement(name: str, component: Component, parameter: str) -> Array:
        if name not in weights:
            raise InputError(
                f"The composition has no weight {name!r}, which {comp.name!r} needs. "
                f"It has {list(weights)}."
            )
        shape = np.shape(circuit.settings.get(component, parameter))
        if weights[name].shape != shape:
            raise InputError(f"{name!r} is {shape} in {comp.name!r}, not {weights[name].shape}.")
        return weights[name].astype(np.float64)

    matrices = {p: replacement(weight_name(p), p, "matrix") for p in projections}
    memories = {
        field.memory_node: replacement(state_name(em, field), field.memory_node.function, "memory")
        for em, field in fields
    }
    for projection in remade:
        parts = {knob: weights[knob.name] for knob in knobs if knob.projection is projection}
        matrices[projection] = recurrent_matrix(circuit.settings.matrix(projection), parts)
    for knob in knobs:
        if not knob.projection:
            _set_number(circuit.settings, *knob.place, weights[knob.name])
    for projection, matrix in matrices.items():
        port = projection.parameter_ports["matrix"]
        circuit.settings.set(port.function, "previous_value", matrix)
        for holder in originals(projection):
            circuit.settings.set(holder, "matrix", matrix)
            circuit.settings.set(holder.parameter_ports["matrix"], "value", matrix)
    for mechanism, rows in memories.items():
        circuit.settings.set(mechanism.function, "memory", rows)
        circuit.settings.set(mechanism.function.scores_function, "matrix", rows.T)

    # Once it has learned, PsyNeuLink goes on from a torch module that holds its own copies.
    module = circuit.settings.get(comp, "pytorch_representation") if circuit.learns else None
    if module is not None:
        for projection, matrix in matrices.items():
            module.projections_map[projection].matrix.data.copy_(torch.tensor(matrix))
        for mechanism, rows in memories.items():
            module.nodes_map[mechanism].function.function.set_memory(torch.tensor(rows))


def _set_number(settings: Settings, part: Component, name: str, number: Array) -> None:
    """Its port is set too, since a reset reads that before the mechanism next executes."""
    number = np.reshape(number, np.shape(settings.get(part, name)))
    settings.set(part, name, number)
    port = getattr(part.parameters, name).port
    if port is not None and not port.mod_afferents:
        settings.set(port, "value", np.atleast_1d(number))
