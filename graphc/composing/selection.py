"""Cutting a model down to the part between some inputs and some outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphc.composing.builder import Builder, is_role, name_of
from graphc.derivatives.copies import require_no_copy
from graphc.errors import InputError
from graphc.ir.elementwise import cast
from graphc.ir.example import NOISE_KEY
from graphc.ir.graph import walk
from graphc.ir.leaves import axis_size, placeholder
from graphc.ir.node import IRError, Node, is_float
from graphc.model import Model
from graphc.tracing.sizes import Axis, ragged_axes


def select(source: Builder, inputs: Any, outputs: Any) -> Builder:
    model = source.model
    chosen = None if inputs is None else source.known_names(inputs, inputs=True)
    wanted = None if outputs is None else source.known_names(outputs, inputs=False)
    if chosen == [] or wanted == []:
        empty = "inputs" if chosen == [] else "outputs"
        raise InputError(f"The selection is empty: `{empty}` names nothing. Leave it out for all.")

    for name in model.nodes.keys() & (chosen or []):
        roots = [model.nodes[x] for x in wanted or model.nodes]
        require_no_copy(name, model.nodes[name], roots, "The composition cannot be cut there")
    cut = _cut_at(model, chosen or [])
    wanted = _reachable(cut, chosen, wanted) if chosen else wanted or list(source.outputs)
    if not wanted:
        raise InputError("The selection is empty: the composition has no nodes.")

    updates, used = cut.upstream(cut.nodes[name] for name in wanted)
    variables = {name_of(node) for node in used if is_role(node, "variable")}
    # An update may need more than the outputs do. Calls that update state will ask for it.
    names = [*(chosen or []), *_needed(cut.inputs, used, chosen or [])]
    cut.inputs = {name: cut.inputs[name] for name in names}
    cut.nodes = {name: node for name, node in cut.nodes.items() if node in used}
    cut.variables = {name: v for name, v in model.variables.items() if name in variables}
    cut.updates = updates
    kept = set(cut.variables.values())
    cut.frozen = {v: None for v in model.frozen if v in kept}
    cut.origins = {v: origin for v, origin in model.origins.items() if v in kept}
    cut.headers = {name: model.headers_of(name) for name in (*cut.inputs, *cut.nodes)}
    owners = {name[:end] for name in variables for end, c in enumerate(name) if c == "."}
    part = Builder(cut, [name for name in source.layers if name in owners])
    if part.outputs != wanted:
        part.choose_outputs(wanted)
    return part


def _cut_at(model: Model, names: Sequence[str]) -> Model:
    """The whole model, with the named nodes turned into inputs."""
    inputs = dict(model.inputs)
    replacements: dict[Node, Node] = {}
    for name in names:
        if name in model.nodes:
            node = model.nodes[name]
            axes = {axis: axis_size(str(Axis(axis))) for axis in ragged_axes(node.shape)}
            shape = tuple(dim if isinstance(dim, int) else axes[dim] for dim in node.shape)
            dtype = "float" if is_float(node.dtype) else node.dtype
            inputs[name] = placeholder("data", f"input:{name}", dtype, shape)
            replacements |= {**axes, node: cast(inputs[name], node.dtype)}
    nodes = {name: node for name, node in model.nodes.items() if name not in names}
    cut = replace(model, inputs=inputs, nodes=nodes)
    try:
        cut.replace(replacements)
    except IRError as error:
        raise InputError(f"The composition cannot be cut at {list(names)}: {error}.") from None
    return cut


def _needed(inputs: Mapping[str, Node], used: set[Node], given: Iterable[str]) -> list[str]:
    """The other inputs that `used` reads, be it only for their lengths."""
    given = list(given)
    names = [*given, *(name for name, node in inputs.items() if node in used)]
    for name, node in inputs.items():
        for axis in ragged_axes(node.shape):
            if axis in used and not any(axis in inputs[other].shape for other in names):
                names.append(name)
    return [name for name in inputs if name in names and name not in given]


def _reachable(cut: Model, chosen: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
    """`wanted` if the chosen inputs suffice for it; by default the last nodes that they reach."""
    supplied = {cut.inputs[name] for name in chosen}
    supplied |= {axis for node in supplied for axis in ragged_axes(node.shape)}
    fed, starved = set(supplied), set[Node]()
    for node in walk(cut.nodes.values()):
        if node in supplied or node is NOISE_KEY:
            continue
        if is_role(node, "data") or is_role(node, "size") or starved.intersection(node.operands):
            starved.add(node)
        if fed.intersection(node.operands) and not is_role(node, "data"):
            fed.add(node)

    def missing(names: Iterable[str]) -> list[str]:
        return _needed(cut.inputs, set(walk(cut.nodes[name] for name in names)), chosen)

    for name in wanted or []:
        if name in chosen:
            raise InputError(f"{name!r} cannot be both an input and an output of a selection.")
        if cut.nodes[name] in starved:
            raise InputError(
                f"The output {name!r} cannot be computed from {list(chosen)}: it needs "
                f"{missing([name])}. Add those to `inputs`."
            )
    if wanted:
        return list(wanted)

    reached = {name: node for name, node in cut.nodes.items() if node in fed}
    ready = {name: node for name, node in reached.items() if node not in starved}
    if not ready:
        reason = (
            f"{list(reached)} also need {missing(reached)}" if reached else "no node reads them"
        )
        raise InputError(f"The selection from {list(chosen)} is empty: {reason}.")
    read = set(walk(node.operands[0] for node in ready.values()))
    return [name for name, node in ready.items() if node not in read]
