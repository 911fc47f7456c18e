"""A nest of compositions as one flat graph, without the interface mechanisms that join them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psyneulink as pnl

from graphc.errors import InputError
from graphc.psyneulink.components import Component, Settings, refusal

_MECHANISMS = (pnl.ProcessingMechanism, pnl.TransferMechanism)
_TEACHING_ROLES = (
    pnl.NodeRole.LEARNING,
    pnl.NodeRole.LEARNING_OBJECTIVE,
    pnl.NodeRole.TARGET_INPUT,
)


class Link(NamedTuple):
    """A projection, and the output port of the mechanism that it really starts from."""

    projection: Component
    sender: Component


def originals(projection: Component) -> list[Component]:
    """A projection, then those that it stands in for across a nesting boundary."""
    chain = [projection]
    while (original := getattr(chain[-1], "_proxy_for", None)) is not None:
        chain.append(original)
    return chain


def weight_name(projection: Component) -> str:
    return str(originals(projection)[-1].name)


def is_memory(node: Component) -> bool:
    return type(node) is pnl.EMComposition


class Circuit:
    """What `comp.run` executes. The loss and target nodes that learning adds are left out."""

    def __init__(self, comp: Component) -> None:
        if not isinstance(comp, pnl.Composition):
            raise InputError(f"Expected a PsyNeuLink AutodiffComposition, not {comp!r}.")
        self.comp, self.settings = comp, Settings(comp)
        self.units: list[Component] = []
        """The mechanisms, and each episodic memory as a whole."""
        self._compositions = [comp]
        comp._analyze_graph()  # wires the interfaces, which `run` would do first too
        for composition in self._compositions:
            self._admit(composition)
        self._owners = {
            mechanism: unit
            for unit in self.units
            for mechanism in (unit.nodes if is_memory(unit) else [unit])
        }
        self._entrances = {x.input_CIM for x in self._compositions}
        self._exits = {x.output_CIM for x in self._compositions}
        self._projections = {p for x in self._compositions for p in x.projections}
        self._feedback = {p for x in self._compositions for p in x.feedback_projections}

        self.inputs: list[Component] = []
        """The input ports that data feeds."""
        self.links = {
            port: list(self._links(port)) for unit in self.units for port in self.input_ports(unit)
        }
        """What each input port sums."""
        exits = (p for port in comp.output_CIM.input_ports for p in self._afferents(port))
        self.outputs = list(dict.fromkeys(self._origin(p.sender) for p in exits))

    @staticmethod
    def input_ports(unit: Component) -> list[Component]:
        if is_memory(unit):
            return [field.input_node.input_port for field in unit.fields]
        return list(unit.input_ports)

    def senders(self, unit: Component) -> list[Component]:
        links = (link for port in self.input_ports(unit) for link in self.links[port])
        return [self._owners[link.sender.owner] for link in links]

    def _admit(self, comp: Component) -> None:
        if type(comp) is not pnl.AutodiffComposition and not is_memory(comp):
            raise refusal(comp, "only AutodiffComposition and EMComposition are supported")
        if comp.controller is not None:
            raise refusal(comp.controller, "controllers are not supported")
        if comp.full_sequence_mode:
            raise refusal(comp, "`full_sequence_mode` is not supported; write it with `gx.scan`")
        for node in comp.execute_in_additional_optimizations:
            raise refusal(node, "`execute_in_additional_optimizations` is not supported")
        if is_memory(comp):
            self.units.append(comp)
            return
        teaching = {node for role in _TEACHING_ROLES for node in comp.get_nodes_by_role(role)}
        for node in comp.nodes:
            if isinstance(node, pnl.Composition):
                self._compositions.append(node)
            elif node in teaching:
                _check_teacher(node)
            elif type(node) not in _MECHANISMS:
                raise refusal(node, "only ProcessingMechanism and TransferMechanism are supported")
            elif node in self.units:
                raise refusal(node, "it belongs to more than one of the nested compositions")
            else:
                self.units.append(node)
        _check_schedule(comp, teaching)

    def _afferents(self, port: Component) -> list[Component]:
        """Mechanisms may also belong to other compositions, whose projections do not count."""
        senders = self._owners, self._entrances, self._exits
        return [
            projection
            for projection in port.path_afferents
            if projection in self._projections
            and any(projection.sender.owner in x for x in senders)
        ]

    def _links(self, port: Component) -> Iterator[Link]:
        pending = self._afferents(port)
        for projection in pending:
            source = projection.sender.owner
            if projection in self._feedback:
                raise refusal(projection, "feedback is not supported; write it with `net.state`")
            if source not in self._entrances:
                yield Link(projection, self._origin(projection.sender))
                continue
            self._check_passes_through(projection)
            if source is self.comp.input_CIM:
                self.inputs.append(port)
            else:
                pending += self._afferents(_other_side(projection.sender))

    def _origin(self, port: Component) -> Component:
        while port.owner in self._exits:
            (projection,) = self._afferents(_other_side(port))
            self._check_passes_through(projection)
            port = projection.sender
        return port

    def _check_passes_through(self, projection: Component) -> None:
        matrix = self.settings.get(projection, "matrix")
        if not np.array_equal(matrix, np.eye(len(matrix))):
            raise refusal(projection, "it joins an interface, but its matrix is not the identity")


def _other_side(port: Component) -> Component:
    """The input port of an interface mechanism that an output port repeats."""
    return port.owner._get_input_port_for_output_port(port)


def _check_teacher(node: Component) -> None:
    if isinstance(node, pnl.LearningMechanism) and type(node.function) is not pnl.BackPropagation:
        raise refusal(node, "only learning by backpropagation is supported")


def _check_schedule(comp: Component, teaching: set[Component]) -> None:
    """Each node must run once in a trial, after its senders."""
    for node in comp.get_nodes_by_role(pnl.NodeRole.CYCLE):
        raise refusal(
            node, "it lies on a cycle; write the recurrence with `gx.scan` or `net.state`"
        )
    for node, condition in comp.scheduler.conditions.conditions_basic.items():
        if node not in teaching and not _is_default(condition):
            raise refusal(node, f"its scheduling condition {condition} is not supported")
    if type(comp.termination_processing[pnl.TimeScale.TRIAL]) is not pnl.AllHaveRun:
        raise refusal(comp, "its condition for ending a trial is not supported")


def _is_default(condition: Component) -> bool:
    parts = condition.args if type(condition) is pnl.All else [condition]
    return all(
        type(part) is pnl.Always or (type(part) is pnl.EveryNCalls and part.args[1] == 1)
        for part in parts
    )
