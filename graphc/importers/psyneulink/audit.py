"""Finds everything in a circuit that the importer would not carry over.

Each rule takes a circuit and one of its components, and yields what blocks it. `blockers` says
which components each applies to. Translation may assume that none found anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import psyneulink as pnl

from graphc.errors import InputError
from graphc.importers.psyneulink.circuit import (
    Circuit,
    is_memory,
    originals,
    repeated_item,
    teachers,
)
from graphc.importers.psyneulink.components import Blocker, Component
from graphc.importers.psyneulink.functions import CHOICES, ELEMENTWISE
from graphc.importers.psyneulink.losses import criterion, loss_spec
from graphc.importers.psyneulink.memory import softmax_of
from graphc.importers.psyneulink.parameters import is_same, read_from, unhandled
from graphc.importers.psyneulink.schedule import memory_schedule, schedule
from graphc.importers.psyneulink.training import OPTIMIZERS, samples

_MECHANISMS = (pnl.ProcessingMechanism, pnl.TransferMechanism)
_PORT_FUNCTIONS = (pnl.Identity, pnl.Linear, pnl.LinearCombination)
"""With their default parameters they repeat or sum what they are given."""


def refuse(circuit: Circuit, blockers: Iterable[Blocker]) -> None:
    lines = list(dict.fromkeys(map(str, blockers)))
    if len(lines) == 1:
        raise InputError(f"Cannot import {lines[0]}.")
    if lines:
        listed = "".join(f"\n- {line}." for line in lines)
        raise InputError(f"Cannot import {circuit.comp.name!r}, for {len(lines)} reasons:{listed}")


def foreign_parts(circuit: Circuit) -> Iterator[Blocker]:
    """The compositions and mechanisms of kinds that the importer does not know."""
    for comp in circuit.compositions:
        if type(comp) is not pnl.AutodiffComposition:
            yield Blocker(comp, "only AutodiffComposition and EMComposition are supported")
    for unit in circuit.units:
        if type(unit) not in _MECHANISMS and not is_memory(unit):
            yield Blocker(unit, "only ProcessingMechanism and TransferMechanism are supported")
        if circuit.units.count(unit) > 1:
            yield Blocker(unit, "it belongs to more than one of the nested compositions")


def blockers(circuit: Circuit) -> Iterator[Blocker]:
    yield from foreign_parts(circuit)
    mechanisms = [unit for unit in circuit.units if type(unit) in _MECHANISMS]
    memories = [unit for unit in circuit.units if is_memory(unit)]
    links = [link for links in circuit.links.values() for link in links]
    rules = {
        _composition: [*circuit.compositions, *memories],
        _teachers: circuit.compositions,
        _training: [circuit.comp] if isinstance(circuit.comp, pnl.AutodiffComposition) else [],
        _mechanism: mechanisms,
        _function: mechanisms,
        _memory: memories,
        _parts_of_memory: memories,
        _receiver: [port for port in circuit.links if port.owner in mechanisms],
        _sender: [*(link.sender for link in links), *circuit.outputs],
        _projection: [*(link.projection for link in links), *circuit.joints],
        _joint: circuit.joints,
    }
    for rule, components in rules.items():
        for component in components:
            for found in rule(circuit, component):
                yield found if isinstance(found, Blocker) else Blocker(component, found)


Findings = Iterator[Blocker | str]
"""A reason alone is about the component that the rule was given."""


def _unhandled(circuit: Circuit, part: Component, whose: str = "its") -> Iterator[str]:
    for text in unhandled(part, circuit.settings, part.class_defaults, read_from(part)):
        yield f"{whose} {text}"


def _port(circuit: Circuit, port: Component) -> Iterator[Blocker]:
    """A port must pass on what it gets. That of a matrix sums the changes that learning makes."""
    function, whose = port.function, f"its port {port.name!r}"
    holds_matrix = isinstance(port.owner, pnl.Projection) and port.name == "matrix"
    reasons = list(_unhandled(circuit, port, f"in {whose},"))
    if type(function) not in ((pnl.AccumulatorIntegrator,) if holds_matrix else _PORT_FUNCTIONS):
        reasons.append(f"{whose} has a function of its own, {type(function).__name__}")
    else:
        read = ["initializer", "previous_value"] if holds_matrix else []
        read += ["increment"] if holds_matrix and port.mod_afferents else []  # the last update
        changes = unhandled(function, circuit.settings, function.class_defaults, read)
        reasons += (f"{whose} has a function whose {text}" for text in changes)
    yield from (Blocker(port.owner, reason) for reason in reasons)


def _composition(circuit: Circuit, comp: Component) -> Findings:
    if comp.controller is not None:
        yield Blocker(comp.controller, "controllers are not supported")
    yield from memory_schedule(comp) if is_memory(comp) else schedule(comp)
    for port in (*comp.input_CIM.ports, *comp.output_CIM.ports):
        yield from _port(circuit, port)
    if isinstance(comp, pnl.AutodiffComposition):
        yield from _unhandled(circuit, comp)
        if comp.full_sequence_mode:
            yield "`full_sequence_mode` is not supported; write it with `gx.scan`"
        for node in comp.execute_in_additional_optimizations:
            yield Blocker(node, "`execute_in_additional_optimizations` is not supported")


def _teachers(circuit: Circuit, comp: Component) -> Findings:
    """They are left out, so they must do nothing but backpropagate from given targets."""
    for node in teachers(comp):
        if isinstance(node, pnl.LearningMechanism):
            if type(node.function) is not pnl.BackPropagation:
                yield Blocker(node, "only learning by backpropagation is supported")
        elif any(
            x.receiver.owner in circuit.units for x in node.efferents if x in comp.projections
        ):
            yield Blocker(node, "it has a role in learning, but also feeds the model")
        if isinstance(node, pnl.LossMechanism):
            for sender in (x.sender.owner for x in node.input_ports[pnl.TARGET].path_afferents):
                if sender in circuit.units:
                    yield Blocker(sender, "targets must come from data, not from inside the model")


def _training(circuit: Circuit, comp: Component) -> Findings:
    for spec in comp.targets or ():
        if not isinstance(spec, tuple):
            yield Blocker(spec, "a loss of its own is not supported; pass `loss=` to `learn`")
        elif not isinstance(spec[1], str):
            yield Blocker(spec[1], "targets must come from data, not from inside the model")
    if comp.optimizer_type not in OPTIMIZERS:
        yield f"its optimizer {comp.optimizer_type!r} is not supported"
    spec, ports = loss_spec(comp), samples(circuit)
    if criterion(spec, ports) is None:
        yield f"its loss {spec} is not supported. Import it with another, then pass `loss=`"

    # Once it has learned, PsyNeuLink keeps its optimizer and its losses, whatever is set later.
    module = circuit.settings.get(comp, "pytorch_representation")
    kept = [("loss_spec", spec, x.loss) for x in comp.loss_mechs_map if criterion(x.loss, ports)]
    if (optimizer := getattr(module, "optimizer", None)) is not None:
        kept.append(("optimizer_type", comp.optimizer_type, type(optimizer).__name__.lower()))
        kept.append(("weight_decay", comp.weight_decay, optimizer.defaults["weight_decay"]))
    for name, now, first in kept:
        if now != first and (
            name != "loss_spec" or criterion(now, ports) != criterion(first, ports)
        ):
            yield (
                f"its `{name}` is {now}, but PsyNeuLink goes on with {first}, with which it began "
                "to learn. Set it back, and give the new one to `learn` in graphc"
            )


def _mechanism(circuit: Circuit, mechanism: Component) -> Findings:
    yield from _unhandled(circuit, mechanism)
    if getattr(mechanism, "exclude_from_gradient_calc", False):
        yield "`exclude_from_gradient_calc` is not supported"
    for port in (*mechanism.input_ports, *mechanism.parameter_ports):
        yield from _port(circuit, port)


def _function(circuit: Circuit, mechanism: Component) -> Findings:
    function, get = mechanism.function, circuit.settings.get
    kind = type(function)
    if kind not in (*ELEMENTWISE, pnl.SoftMax):
        names = ", ".join(x.__name__ for x in ELEMENTWISE)
        yield f"its function is {kind.__name__}, and only {names} and SoftMax are supported"
        return
    yield from _unhandled(circuit, function, f"its {kind.__name__}'s")
    if kind is pnl.SoftMax:
        yield from _softmax(get(function, "gain"), get(function, "output"))
        if get(function, "output") != function.defaults.output:
            yield "its softmax `output` was set after construction, which PsyNeuLink half ignores"
        if len(mechanism.input_ports) > 1 and not get(function, "per_item"):
            yield "its softmax spans several ports, and only `per_item=True` is supported"


def _softmax(gain: object, output: str) -> Iterator[str]:
    if isinstance(gain, str) or np.size(gain) != 1:  # type: ignore[arg-type]
        yield f"the softmax gain {gain!r} is not supported; give a number"
    if output not in CHOICES:
        yield f"the softmax output {output!r} is not supported"


def _memory(circuit: Circuit, em: Component) -> Findings:
    get = circuit.settings.get
    if em.concatenate_queries:
        yield "`concatenate_queries` is not supported"
    gain, _, output = softmax_of(em, circuit.settings)
    yield from _softmax(gain, output)
    stores = [field.memory_node.function for field in em.fields]
    scorers = {x.name: x.memory_node.function.scores_function for x in em.key_fields}
    for name, scorer in scorers.items():
        if get(scorer, "operation") != pnl.DOT_PRODUCT:
            yield (
                f"its key {name!r} is matched by the L0 distance, as any of length 1 is, and only "
                "dot products and cosines are supported"
            )
    if (probability := float(get(stores[0], "storage_prob"))) not in (0, 1):
        yield f"its `storage_prob` is {probability}; only 0 and 1 are supported"
    shared = {"storage_prob": stores, "decay_rate": stores, "normalize": [*scorers.values()]}
    for name, parts in shared.items():
        if not all(is_same(get(part, name), get(parts[0], name)) for part in parts):
            yield f"its fields differ in `{name}`"
    repeats = circuit.settings.get(circuit.comp, "optimizations_per_minibatch") > 1
    if repeats and get(em, "store_on_optimization") != pnl.LAST:
        yield f"with several optimizations, its `store_on_optimization` must be {pnl.LAST!r}"


def _parts_of_memory(circuit: Circuit, em: Component) -> Findings:
    """A memory is imported as a whole, so what is not read of its parts must be as it was made."""
    settings, weights = circuit.settings, [field.weight_projection for field in em.key_fields]
    for node in em.nodes:
        functions = [node.function, *(port.function for port in node.ports)]
        for function in functions:
            is_read = type(function) in (pnl.MatrixMemory, pnl.UserDefinedFunction)
            read = read_from(function) if is_read else []
            for text in unhandled(function, settings, function.defaults, read):
                yield f"in its node {node.name!r}, {text}"
        for port in node.parameter_ports:
            yield from _port(circuit, port)
    inner = [x for x in em.projections if {x.sender.owner, x.receiver.owner} <= set(em.nodes)]
    for projection in inner:
        if isinstance(projection, pnl.MappingProjection):
            yield from _projection(circuit, projection)
            made = projection.function.defaults.matrix
            if projection not in weights and not is_same(settings.matrix(projection), made):
                yield f"the matrix of its projection {projection.name!r} was changed"


def _receiver(circuit: Circuit, port: Component) -> Findings:
    if np.ndim(port.defaults.value) != 1:
        yield Blocker(port.owner, f"its port {port.name!r} does not hold a vector")
    is_fed = circuit.links[port] or port in circuit.inputs
    if is_fed and circuit.settings.get(port, "default_input") is not None:
        yield Blocker(
            port.owner, f"its port {port.name!r} has both projections and `default_input`"
        )


def _sender(circuit: Circuit, port: Component) -> Findings:
    unit = circuit.unit_of(port.owner)
    if is_memory(unit):
        if port.owner not in (*unit.input_nodes, *unit.retrieved_nodes):
            yield Blocker(port.owner, "only the retrieved fields of a memory can be read")
    elif type(unit) not in _MECHANISMS:
        return
    yield from _port(circuit, port)
    if repeated_item(port) is None:
        yield Blocker(port.owner, f"its port {port.name!r} is not one item of its value")


def _projection(circuit: Circuit, projection: Component) -> Findings:
    named, function = originals(projection)[-1], projection.function
    if type(named) is not pnl.MappingProjection or type(function) is not pnl.MatrixTransform:
        yield Blocker(named, "only a MappingProjection with a plain matrix is supported")
        return
    reasons = [*_unhandled(circuit, named), *_unhandled(circuit, function, "its function's")]
    if projection in circuit.feedback:
        reasons.append("feedback is not supported; write it with `net.state`")
    yield from (Blocker(named, reason) for reason in reasons)
    for port in projection.parameter_ports:
        yield from _port(circuit, port)


def _joint(circuit: Circuit, projection: Component) -> Findings:
    matrix = circuit.settings.matrix(projection)
    if not np.array_equal(matrix, np.eye(len(matrix))):
        yield "it joins an interface, but its matrix is not the identity"
