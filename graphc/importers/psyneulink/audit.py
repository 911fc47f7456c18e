"""Finds what the importer would not carry over, of all that can be seen without tracing a trial.

Each rule takes a circuit and one of its components, and yields what blocks it. `blockers` says
which components each applies to. Tracing finds the rest, such as functions that have no rule.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import psyneulink as pnl

from graphc.errors import InputError
from graphc.importers.psyneulink.calls import RULES, followed, unbound
from graphc.importers.psyneulink.circuit import Circuit, originals, teachers
from graphc.importers.psyneulink.components import Blocker, Component, holder
from graphc.importers.psyneulink.losses import criterion, loss_spec
from graphc.importers.psyneulink.mechanisms import MECHANISMS
from graphc.importers.psyneulink.memory import softmax_of
from graphc.importers.psyneulink.parameters import is_same, read_from, unhandled
from graphc.importers.psyneulink.training import OPTIMIZERS, inner_targets, samples

_READY = pnl.ContextFlags.INITIALIZED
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
        if type(comp) not in (pnl.Composition, pnl.AutodiffComposition):
            yield Blocker(comp, "this kind of composition is not supported")
    for mechanism in circuit.mechanisms:
        if isinstance(mechanism, pnl.OptimizationControlMechanism):
            yield Blocker(mechanism, "optimizing controllers are not supported; sweep a population")
        elif type(mechanism) not in MECHANISMS:
            yield Blocker(mechanism, "this kind of mechanism is not supported")


def blockers(circuit: Circuit) -> Iterator[Blocker]:
    yield from foreign_parts(circuit)
    mechanisms = [x for x in circuit.mechanisms if type(x) in MECHANISMS]
    nests = [*circuit.compositions, *circuit.memories]
    rules = {
        _composition: nests,
        _teachers: circuit.compositions,
        _training: [circuit.comp] if circuit.learns else [],
        _mechanism: mechanisms,
        _memory: circuit.memories,
        _parts_of_memory: circuit.memories,
        _memory_schedule: circuit.memories,
        _projection: [*circuit.projections, *circuit.joints],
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


def _plain_port(circuit: Circuit, port: Component) -> Iterator[Blocker]:
    """It must pass on what it gets. That of a matrix sums the changes that learning makes."""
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
    yield from _unhandled(circuit, comp)
    if comp.controller and (comp.controller_mode, comp.controller_time_scale) == (
        pnl.AFTER,
        pnl.TimeScale.RUN,
    ):
        yield Blocker(comp.controller, "it runs after the last trial, which graphc cannot tell")
    if (
        comp is not circuit.comp
        and type(comp.termination_processing[pnl.TimeScale.RUN]) is not pnl.Never
    ):
        yield "its condition for ending a run is not supported"
    if getattr(comp, "full_sequence_mode", False):
        yield "`full_sequence_mode` is not supported; write it with `gx.scan`"


def _teachers(circuit: Circuit, comp: Component) -> Findings:
    """They are left out, so they must do nothing but backpropagate."""
    taught = {target for _, target in inner_targets(circuit)}
    if teachers(comp) and not circuit.learns:
        yield "learning pathways are not supported; use an AutodiffComposition"
        return
    for node in teachers(comp):
        if isinstance(node, pnl.LearningMechanism):
            if type(node.function) is not pnl.BackPropagation:
                yield Blocker(node, "only learning by backpropagation is supported")
        elif any(
            x.receiver.owner in circuit.mechanisms for x in node.efferents if x in comp.projections
        ):
            yield Blocker(node, "it has a role in learning, but also feeds the model")
        if isinstance(node, pnl.LossMechanism):
            for sender in (x.sender for x in node.input_ports[pnl.TARGET].path_afferents):
                if sender.owner in circuit.mechanisms and sender not in taught:
                    yield Blocker(sender.owner, "it gives a target, but is not named in `targets`")


def _training(circuit: Circuit, comp: Component) -> Findings:
    for spec in comp.targets or ():
        if not isinstance(spec, tuple):
            yield Blocker(spec, "a loss of its own is not supported; pass `loss=` to `learn`")
    if comp.optimizer_type not in OPTIMIZERS:
        yield f"its optimizer {comp.optimizer_type!r} is not supported"
    spec, ports = loss_spec(comp), samples(circuit)
    if criterion(spec, ports) is None:
        yield f"its loss {spec} is not supported. Import it with another, then pass `loss=`"

    # Once it has learned, PsyNeuLink keeps its optimizer and its losses, whatever is set later.
    module = circuit.settings.get(comp, "pytorch_representation")
    used = (getattr(x.function, "loss", x.loss) for x in comp.loss_mechs_map)
    kept = [("loss_spec", spec, x) for x in used if criterion(x, ports)]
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
    if circuit.learns and getattr(mechanism, "exclude_from_gradient_calc", False):
        yield "`exclude_from_gradient_calc` is not supported"
    functions = [
        mechanism.function,
        circuit.settings.get(mechanism, "noise") if "noise" in mechanism.parameters else None,
    ]
    if "integrator_mode" in mechanism.parameters and circuit.settings.get(
        mechanism, "integrator_mode"
    ):
        functions += [mechanism.integrator_function, mechanism.termination_measure]
    for port in mechanism.ports:
        yield from _unhandled(circuit, port, f"in its port {port.name!r},")
        # A control projection may still be waiting for a controller to send it.
        signals = [x for x in port.mod_afferents if x.initialization_status == _READY]
        functions += [port.function, *(x.function for x in signals)]
        if signals and isinstance(port, pnl.ParameterPort) and port.source.name == "seed":
            yield "modulating a `seed` is not supported; pass `seed=` to `run`"
    for function in functions:
        yield from _function(circuit, function)
    if isinstance(mechanism, pnl.RecurrentTransferMechanism):
        for port in mechanism.parameter_ports:
            if port.name in ("auto", "hetero", "matrix") and port.mod_afferents:
                yield f"modulating its `{port.name}` is not supported"


def _function(circuit: Circuit, function: Component) -> Findings:
    """Also the functions that are its parameters."""
    kind = type(function := unbound(function))
    if kind not in RULES:
        return
    names, get = followed(function), circuit.settings.get
    for text in unhandled(function, circuit.settings, function.class_defaults, names):
        yield Blocker(holder(function), f"its {kind.__name__}'s {text}")
    if kind is pnl.SoftMax and get(function, "output") != function.defaults.output:
        yield "its softmax `output` was set after construction, which PsyNeuLink half ignores"
    if getattr(function, "shenhav_et_al_compat_mode", False):
        yield "`shenhav_et_al_compat_mode` is not supported"
    for name in names:
        yield from _function(circuit, get(function, name))


def _memory(circuit: Circuit, em: Component) -> Findings:
    get = circuit.settings.get
    if em.concatenate_queries:
        yield "`concatenate_queries` is not supported"
    gain, _, output = softmax_of(em, circuit.settings)
    if isinstance(gain, str) or np.size(gain) != 1:
        yield f"the softmax gain {gain!r} is not supported; give a number"
    if output in (pnl.PROB, pnl.PROB_INDICATOR):
        yield f"the softmax output {output!r} is not supported"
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
    repeats = (
        circuit.learns and circuit.settings.get(circuit.comp, "optimizations_per_minibatch") > 1
    )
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
            yield from _plain_port(circuit, port)
        if any(port.mod_afferents for port in node.ports):
            yield f"modulating its node {node.name!r} is not supported"
    inner = [x for x in em.projections if {x.sender.owner, x.receiver.owner} <= set(em.nodes)]
    for projection in inner:
        if isinstance(projection, pnl.MappingProjection):
            yield from _projection(circuit, projection)
            made = projection.function.defaults.matrix
            if projection not in weights and not is_same(settings.matrix(projection), made):
                yield f"the matrix of its projection {projection.name!r} was changed"
    readable = *em.input_nodes, *em.retrieved_nodes
    for port in em.output_CIM_ports:
        if port.owner not in readable:
            yield Blocker(port.owner, "only the retrieved fields of a memory can be read")


def _memory_schedule(circuit: Circuit, em: Component) -> Findings:
    """A memory sets conditions of its own, which must stand."""
    kinds = {"input": pnl.BeforeNCalls, "weight": pnl.BeforeNCalls, "memory": pnl.Any}
    kinds["retrieved"] = pnl.AfterNCalls
    own = {getattr(x, f"{role}_node"): kind for x in em.fields for role, kind in kinds.items()}
    conditions = em.scheduler.conditions
    changed = [
        node
        for node, condition in conditions.conditions_basic.items()
        if not (type(condition) is own[node] if node in own else _only_waits(condition))
    ]
    for node in [*changed, *conditions.conditions_structural]:
        yield f"the scheduling condition that {node.name!r} was given is not supported"
    if type(em.termination_processing[pnl.TimeScale.TRIAL]) is not pnl.AllHaveRun:
        yield "its condition for ending a trial is not supported"


def _only_waits(condition: Component) -> bool:
    if (kind := type(condition)) is pnl.All:
        return all(map(_only_waits, condition.args))
    return kind is pnl.Always or (kind is pnl.EveryNCalls and condition.args[1] == 1)


def _projection(circuit: Circuit, projection: Component) -> Findings:
    named, function = originals(projection)[-1], projection.function
    kinds = pnl.MappingProjection, pnl.AutoAssociativeProjection
    if type(named) not in kinds or type(function) is not pnl.MatrixTransform:
        yield Blocker(named, "only a MappingProjection with a plain matrix is supported")
        return
    reasons = [*_unhandled(circuit, named), *_unhandled(circuit, function, "its function's")]
    for port in projection.parameter_ports:
        yield from _plain_port(circuit, port)
        if not all(isinstance(x, pnl.LearningProjection) for x in port.mod_afferents):
            reasons.append(f"modulating its `{port.name}` is not supported")
    yield from (Blocker(named, reason) for reason in reasons)
