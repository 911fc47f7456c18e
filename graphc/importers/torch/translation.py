"""Builds a composition from a module's trace.

The exported graph is replayed with graphc's ops on a batch of one. That is the graph of one
example, provided that no op mixes examples, which `examples` checks from the symbolic shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from graphc import ops
from graphc.composition import Composition
from graphc.errors import TraceError
from graphc.importers.torch.blame import line_of
from graphc.importers.torch.capture import Trace
from graphc.importers.torch.examples import Site, Traced, open_axes, per_example, value_dtype
from graphc.importers.torch.original import Original, named_results
from graphc.importers.torch.replay import replay
from graphc.importers.torch.weights import Weights
from graphc.value import Value


def translate(
    trace: Trace, original: Original, inputs: Mapping[str, Tensor], *, fixes_noise: bool
) -> Composition:
    """With `fixes_noise`, every draw is a fixed number."""
    is_double = any(
        x.dtype == torch.float64 for x in [*inputs.values(), *original.module.parameters()]
    )
    net = Composition(dtype="float64" if is_double else "float32")
    given = {
        name: net.input(name, tuple(tensor.shape[1:]), value_dtype(tensor.dtype))
        for name, tensor in inputs.items()
    }
    weights = Weights(net, original, _changed(trace.learning) | _changed(trace.running))
    site = partial(Site, weights=weights, lengths=None, fixes_noise=fixes_noise)

    learned = ran = _outputs(trace.learning, given, weights, site)
    if trace.running is not trace.learning:
        ran = _outputs(trace.running, given, weights, site)
    weights.require_updated()
    if {k: x.shape for k, x in learned.items()} != {k: x.shape for k, x in ran.items()}:
        raise TraceError(
            f"the module returns {learned} in training mode, but {ran} in evaluation mode. "
            "Wrap it in a module that returns the same names and shapes in both."
        )
    for name, x in learned.items():
        net.node(name, x if x._node is ran[name]._node else ops.where(ops.training(), x, ran[name]))
    if net.outputs != list(learned):  # one result is computed from another
        net.outputs = list(learned)
    return net


def _changed(program: ExportedProgram) -> dict[str, str]:
    """The buffers that the module assigns to, each with the line that does."""
    nodes, specs = program.graph.output_node().args[0], program.graph_signature.output_specs
    unnamed = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    pairs = zip(nodes, specs, strict=True)
    return {x.target: line_of(node) for node, x in pairs if x.kind not in unnamed and x.target}


def _outputs(
    program: ExportedProgram,
    given: Mapping[str, Value],
    weights: Weights,
    site: Callable[[fx.Node], Site],
) -> dict[str, Value]:
    results = _results(program)
    traced = replay(list(results.values()), _arguments(program, given, weights), site)
    for (name, node), x in zip(results.items(), traced, strict=True):
        fake = node.meta["val"]
        if fake.dim() and x.pooled_by:
            raise x.pooled_by.mixes()
        if fake.dim() and (open_axes(fake) != [0] or per_example(fake)[0] != 1):
            raise TraceError(
                f"{line_of(node)}the result {name!r} does not have one entry for each example on "
                "axis 0. Reshape or transpose it so that it does."
            )
    return {
        name: x.value[0] if x.value.ndim else x.value
        for name, x in zip(results, traced, strict=True)
    }


def _arguments(
    program: ExportedProgram, given: Mapping[str, Value], weights: Weights
) -> dict[fx.Node, Traced]:
    nodes, inputs = program.graph.find_nodes(op="placeholder"), iter(given.items())
    known = {}
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, value = next(inputs)
            if open_axes(node.meta["val"]) != [0]:
                raise TraceError(
                    f"the module works only on {len(node.meta['val'])} examples of {name!r}: it "
                    "mixes examples, or has their number written into it. Examples must lie on "
                    "axis 0, and shapes must follow it, as in `x.view(x.shape[0], -1)`."
                )
            known[node] = Traced(value[None], inner=1)
        elif spec.target in weights.values:
            known[node] = Traced(weights.values[spec.target])
        elif spec.target is not None and node.users:
            known[node] = Traced(weights.constant(program.constants[spec.target]))
    return known


def _results(program: ExportedProgram) -> dict[str, fx.Node]:
    specs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    nodes = [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    results = named_results(pytree.tree_unflatten(nodes, program.call_spec.out_spec))
    for name, node in results.items():
        if not isinstance(node, fx.Node) or not isinstance(node.meta["val"], Tensor):
            raise TraceError(f"the result {name!r} is no tensor. Return tensors alone.")
    return results
