"""The parts of a nest of compositions, and the names that they have in graphc."""

from __future__ import annotations

import psyneulink as pnl

from graphc.errors import InputError
from graphc.importers.psyneulink.components import Component, Settings

_TEACHING_ROLES = (
    pnl.NodeRole.LEARNING,
    pnl.NodeRole.LEARNING_OBJECTIVE,
    pnl.NodeRole.TARGET_INPUT,
)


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


def input_name(port: Component) -> str:
    ports = [x for x in port.owner.input_ports if not (x.internal_only and x.name == pnl.RECURRENT)]
    return _numbered(port, ports)


def node_name(port: Component) -> str:
    return _numbered(port, list(port.owner.output_ports))


def _numbered(port: Component, ports: list[Component]) -> str:
    return f"{port.owner.name}:{ports.index(port)}" if len(ports) > 1 else str(port.owner.name)


class Circuit:
    """What `comp.run` executes. The loss and target nodes that learning adds are left out."""

    def __init__(self, comp: Component) -> None:
        if not isinstance(comp, pnl.Composition):
            raise InputError(f"Expected a PsyNeuLink Composition, not {comp!r}.")
        self.comp, self.settings = comp, Settings(comp)
        self.learns = isinstance(comp, pnl.AutodiffComposition)
        self.mechanisms: list[Component] = []
        """All but those of interfaces and memories."""
        self.memories: list[Component] = []
        self.compositions: list[Component] = []
        """`comp` and those nested in it, memories aside."""
        comp._analyze_graph()  # wires the interfaces, which `run` would do first too
        self._admit(comp)
        nests = [*self.compositions, *self.memories]
        self._known = {*self.mechanisms, *(node for em in self.memories for node in em.nodes)}

        entrances = {a: _receiver(comp, a) for a in comp.input_CIM.input_ports}
        self.inputs = {a: b for a, b in entrances.items() if b and b.owner in self._known}
        """For each port of the interface that data feeds, the input port that it leads to."""
        exits = {a: _origin(a) for a in comp.output_CIM.output_ports}
        self.outputs = {
            a: b
            for a, b in exits.items()
            if b and b.owner in self._known
            if comp.include_probes_in_output or not comp.output_CIM._sender_is_probe(a)
        }
        """For each port of the interface that gives a result, the output port that it repeats."""

        senders = self._known | {x.output_CIM for x in nests}
        receivers = [*self.mechanisms, *(x.input_CIM for x in nests if x is not comp)]
        self.projections = [
            projection
            for mechanism in receivers
            for projection in mechanism.path_afferents
            if projection.sender.owner in senders
            and any(
                map(projection.receiver.afferents_info[projection].is_active_in_composition, nests)
            )
        ]
        """Those that become weights. The others only carry a value through an interface."""
        self.joints = [
            projection
            for nest in nests
            for projection in (*nest.input_CIM.efferents, *nest.output_CIM.path_afferents)
            if projection in nest.projections
        ]

    def _admit(self, node: Component) -> None:
        is_nest = isinstance(node, pnl.Composition) and not is_memory(node)
        kept = (
            self.compositions if is_nest else self.memories if is_memory(node) else self.mechanisms
        )
        if node not in kept:
            kept.append(node)
        if is_nest:
            idle = teachers(node)
            for inner in (*node.nodes, *filter(None, [node.controller])):
                if inner not in idle:
                    self._admit(inner)


def _receiver(comp: Component, entrance: Component) -> Component | None:
    """The input port that an input port of `comp`'s interface leads to, however deep."""
    port = next((x for x, pair in comp.input_CIM_ports.items() if pair[0] is entrance), None)
    is_interface = port is not None and isinstance(port.owner, pnl.CompositionInterfaceMechanism)
    return _receiver(port.owner.composition, port) if port and is_interface else port


def _origin(port: Component | None) -> Component | None:
    """The output port that an output port of an interface repeats, however deep."""
    while port is not None and isinstance(port.owner, pnl.CompositionInterfaceMechanism):
        pairs = port.owner.composition.output_CIM_ports.items()
        port = next((x for x, pair in pairs if pair[1] is port), None)
    return port
