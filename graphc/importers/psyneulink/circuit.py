"""A nest of compositions as one flat graph, without the interface mechanisms that join them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import psyneulink as pnl

from graphc.errors import InputError
from graphc.importers.psyneulink.components import Component, Settings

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


def teachers(comp: Component) -> set[Component]:
    """The nodes that learning added."""
    return {node for role in _TEACHING_ROLES for node in comp.get_nodes_by_role(role)}


def repeated_item(port: Component) -> int | None:
    """Which item of its mechanism's value an output port holds, if that is all that it holds."""
    spec = port._variable_spec
    match spec[0] if isinstance(spec, list) and len(spec) == 1 else spec:
        case (pnl.OWNER_VALUE, int(index)):
            return index % len(port.owner.input_ports)
    return None


class Circuit:
    """What `comp.run` executes. The loss and target nodes that learning adds are left out."""

    def __init__(self, comp: Component) -> None:
        if not isinstance(comp, pnl.Composition):
            raise InputError(f"Expected a PsyNeuLink AutodiffComposition, not {comp!r}.")
        self.comp, self.settings = comp, Settings(comp)
        self.units: list[Component] = []
        """The mechanisms, and each episodic memory as a whole."""
        self.compositions: list[Component] = []
        """`comp` and those nested in it, memories aside."""
        comp._analyze_graph()  # wires the interfaces, which `run` would do first too
        self._admit(comp)
        nests = [*self.compositions, *filter(is_memory, self.units)]
        self._owners = {
            mechanism: unit
            for unit in self.units
            for mechanism in (unit.nodes if is_memory(unit) else [unit])
        }
        self._entrances = {x.input_CIM for x in nests}
        self._exits = {x.output_CIM for x in nests}
        self._projections = {p for x in nests for p in x.projections}
        self.feedback = {p for x in self.compositions for p in x.feedback_projections}

        self.joints: list[Component] = []
        """The projections that only carry a value through an interface."""
        self.inputs: list[Component] = []
        """The input ports that data feeds."""
        self.links = {
            port: list(self._links(port)) for unit in self.units for port in self.input_ports(unit)
        }
        """What each input port sums."""
        exits = [p for port in comp.output_CIM.input_ports for p in self._afferents(port)]
        self.joints += exits
        self.outputs = list(dict.fromkeys(self._origin(p.sender) for p in exits))

    @staticmethod
    def input_ports(unit: Component) -> list[Component]:
        if is_memory(unit):
            return [field.input_node.input_port for field in unit.fields]
        return list(unit.input_ports)

    def senders(self, unit: Component) -> list[Component]:
        links = (link for port in self.input_ports(unit) for link in self.links[port])
        return [self._owners[link.sender.owner] for link in links]

    def unit_of(self, mechanism: Component) -> Component:
        return self._owners[mechanism]

    def _admit(self, node: Component) -> None:
        if is_memory(node) or not isinstance(node, pnl.Composition):
            self.units.append(node)
            return
        self.compositions.append(node)
        for inner in node.nodes:
            if inner not in teachers(node):
                self._admit(inner)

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
            if source not in self._entrances:
                yield Link(projection, self._origin(projection.sender))
                continue
            self.joints.append(projection)
            if source is self.comp.input_CIM:
                self.inputs.append(port)
            else:
                pending += self._afferents(_other_side(projection.sender))

    def _origin(self, port: Component) -> Component:
        while port.owner in self._exits:
            (projection,) = self._afferents(_other_side(port))
            self.joints.append(projection)
            port = projection.sender
        return port


def _other_side(port: Component) -> Component:
    """The input port of an interface mechanism that an output port repeats."""
    return port.owner._get_input_port_for_output_port(port)
