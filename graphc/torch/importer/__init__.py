"""`gx.from_torch`: a composition from a module, through `torch.export`.

The exported graph is replayed with graphc's ops on a batch of one. That is the graph of one
example, provided that no op mixes examples, which `examples` checks from the symbolic shapes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from graphc import ops
from graphc.composition import Composition
from graphc.errors import InputError, TraceError
from graphc.torch.importer.capture import example_inputs, export_both_modes
from graphc.torch.importer.examples import Site, Traced, batch_axis, per_example, value_dtype
from graphc.torch.importer.replay import replay
from graphc.torch.importer.weights import Weights
from graphc.value import Value, asarray

__all__ = ["from_torch"]


def from_torch(module: nn.Module, example_batch: Mapping[str, Any] | Tensor) -> Composition:
    """A composition that computes what `module` does, with a copy of its weights."""
    if not isinstance(module, nn.Module):
        raise InputError(f"`from_torch` takes a torch.nn.Module, not a {type(module).__name__}.")
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` wrapped
    inputs = example_inputs(module, example_batch)
    learning, running = export_both_modes(module, inputs)

    tensors = [*inputs.values(), *module.parameters()]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    net = Composition(dtype="float64" if is_double else "float32")
    given = {
        name: net.input(name, tuple(tensor.shape[1:]), value_dtype(tensor.dtype))
        for name, tensor in inputs.items()
    }
    changed = [name for program in (learning, running) for name in _changed(program)]
    weights = Weights(net, module, changed)

    learned = _outputs(learning, given, weights)
    ran = learned if running is learning else _outputs(running, given, weights)
    weights.require_updated()
    if {k: x.shape for k, x in learned.items()} != {k: x.shape for k, x in ran.items()}:
        raise TraceError(
            f"the module returns {learned} in training mode, but {ran} in evaluation mode. "
            "Wrap it in a module that returns the same names and shapes in both."
        )
    results = {
        name: x if x._node is ran[name]._node else ops.where(ops.training(), x, ran[name])
        for name, x in learned.items()
    }
    for name, value in results.items():
        net.node(name, value)
    if net.outputs != list(learned):  # one result is computed from another
        net.outputs = list(learned)
    return net


def _changed(program: ExportedProgram) -> list[str]:
    results = program.graph_signature.output_specs
    unnamed = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    return [result.target for result in results if result.kind not in unnamed and result.target]


def _outputs(
    program: ExportedProgram, given: Mapping[str, Value], weights: Weights
) -> dict[str, Value]:
    graph, signature, inputs = program.graph, program.graph_signature, iter(given.items())
    known = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, value = next(inputs)
            if batch_axis(node.meta["val"]) != 0:
                raise TraceError(
                    f"the module works only on {len(node.meta['val'])} examples of {name!r}: it "
                    "mixes examples, or has their number written into it. Examples must lie on "
                    "axis 0, and shapes must follow it, as in `x.view(x.shape[0], -1)`."
                )
            known[node] = Traced(value[None], inner=1)
        elif spec.target in weights.values:
            known[node] = Traced(weights.values[spec.target])
        elif spec.target is not None:
            known[node] = Traced(asarray(program.constants[spec.target]))

    results = [
        node
        for node, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True)
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    returned = pytree.tree_unflatten(results, program.call_spec.out_spec)
    named = {
        _output_name(path): node
        for path, node in pytree.tree_flatten_with_path(returned)[0]
        if node is not None
    }
    for name, node in named.items():
        if not isinstance(node, torch.fx.Node) or not isinstance(node.meta["val"], Tensor):
            raise TraceError(f"the result {name!r} is no tensor. Return tensors alone.")
    traced = replay(list(named.values()), known, lambda node: Site(node, weights))
    for name, node in named.items():
        if batch_axis(node.meta["val"]) != 0 or per_example(node.meta["val"])[0] != 1:
            raise TraceError(
                f"the result {name!r} does not have one entry for each example on axis 0. "
                "Reshape or transpose it so that it does."
            )
    return {name: x.value[0] for name, x in zip(named, traced, strict=True)}


def _output_name(path: tuple[Any, ...]) -> str:
    """`output` for one tensor, `output_0` and so on for a tuple, and else its keys or fields."""
    names = [getattr(step, "key", getattr(step, "name", getattr(step, "idx", ""))) for step in path]
    is_named = bool(path) and not isinstance(path[0], pytree.SequenceKey)
    return "_".join(map(str, names if is_named else ["output", *names]))
