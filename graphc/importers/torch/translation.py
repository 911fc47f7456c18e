"""Builds a composition from a module's trace.

The exported graph is replayed with graphc's ops on a batch of one. That is the graph of one
example, provided that no op mixes examples, which `examples` checks from the symbolic shapes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from graphc import ops
from graphc.composition import Composition
from graphc.errors import TraceError
from graphc.importers.torch.batch import Batch
from graphc.importers.torch.blame import blaming, line_of
from graphc.importers.torch.capture import Trace, own_name
from graphc.importers.torch.examples import Site, Traced, open_axes, per_example, value_dtype
from graphc.importers.torch.guards import Guard
from graphc.importers.torch.lengths import LONGEST_SQUARED, Lengths
from graphc.importers.torch.original import Original, named_results
from graphc.importers.torch.replay import replay
from graphc.importers.torch.weights import Weights
from graphc.ir.leaves import Constant
from graphc.value import Value, describe


class Layout(NamedTuple):
    """Where one of the module's results has its examples."""

    axis: int
    inner: int
    """How many entries of one example lie together along that axis."""

    def by_example(self, result: Tensor, count: int) -> Tensor:
        """With the examples on a new axis 0."""
        shape = (-1, count, self.inner)
        return torch.unflatten(result, self.axis, shape).movedim(self.axis + 1, 0)


class Translation(NamedTuple):
    net: Composition
    layouts: Mapping[str, Layout]
    """Of each result that holds several examples."""


def translate(
    trace: Trace, original: Original, *, fixes_noise: bool, limits: Sequence[Guard] = ()
) -> Translation:
    """With `fixes_noise`, every draw is a fixed number. Each example must pass the `limits`."""
    original.reset(training=False)  # a comparison moves the weights
    batch, guards = original.batch, trace.guards
    firsts = {name: x.examples[0] for name, x in batch.inputs.items()}
    is_double = any(
        x.dtype == torch.float64 for x in [*firsts.values(), *original.module.parameters()]
    )
    net = Composition(dtype="float64" if is_double else "float32")
    given = {}
    for name, first in firsts.items():
        axis = batch.inputs[name].axis
        shape = first.shape if axis is None else (f"len({axis})", *first.shape[1:])
        given[name] = net.input(name, shape, value_dtype(first.dtype))
    sizes = {axis: ops.length(given[axis]) for axis in batch.lengths}
    samples = {axis: x[guards.allowed] for axis, x in guards.samples.items()}
    lengths = Lengths(*map(guards.by_symbol, (sizes, samples))) if batch.is_single else None
    weights = Weights(net, original, _changed(trace.learning) | _changed(trace.running))
    site = partial(Site, weights=weights, lengths=lengths, fixes_noise=fixes_noise)

    learned, layouts = _outputs(trace.learning, given, batch, site)
    ran = learned
    if trace.running is not trace.learning:
        ran, _ = _outputs(trace.running, given, batch, site)
    weights.require_updated()
    if {k: x.shape for k, x in learned.items()} != {k: x.shape for k, x in ran.items()}:
        raise TraceError(
            f"the module returns {learned} in training mode, but {ran} in evaluation mode. "
            "Wrap it in a module that returns the same names and shapes in both."
        )
    if lengths and lengths.is_squared:
        limits = [*limits, *(Guard.on(axis, operator.le, LONGEST_SQUARED) for axis in sizes)]
    for name, x in learned.items():
        result = x if x._node is ran[name]._node else ops.where(ops.training(), x, ran[name])
        for guard in limits:
            result = guard.enforced(result, sizes)
        net.node(name, result)
    if net.outputs != list(learned):  # one result is computed from another
        net.outputs = list(learned)
    return Translation(net, layouts)


def _changed(program: ExportedProgram) -> dict[str, str]:
    """The buffers that the module assigns to, each with the line that does."""
    nodes, specs = program.graph.output_node().args[0], program.graph_signature.output_specs
    unnamed = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    pairs = zip(nodes, specs, strict=True)
    return {
        own_name(x.target): line_of(node) for node, x in pairs if x.kind not in unnamed and x.target
    }


def _outputs(
    program: ExportedProgram,
    given: Mapping[str, Value],
    batch: Batch,
    site: Callable[[fx.Node], Site],
) -> tuple[dict[str, Value], dict[str, Layout]]:
    results = _results(program)
    axes = batch.result_axes(results)
    traced = replay(list(results.values()), _arguments(program, given, site), site)
    found, layouts = {}, {}
    for (name, node), x in zip(results.items(), traced, strict=True):
        with blaming(line_of(node)):
            if batch.is_single:
                found[name] = _result_of_one(name, x.value, axes[name])
            elif not x.value.ndim:
                found[name] = x.value
            else:
                place, _ = layouts[name] = _layout(name, x, node.meta["val"], axes[name])
                found[name] = ops.squeeze(x.value, place) if x.value.shape[place] == 1 else x.value
    return found, layouts


def _layout(name: str, x: Traced, fake: Tensor, axis: int | None) -> Layout:
    """Examples may share an axis with their rows, as after `logits.view(-1, classes)`."""
    if x.pooled_by:
        raise x.pooled_by.mixes()
    for place in open_axes(fake):
        rows = per_example(fake)[place]
        if axis in (place, place - fake.dim()) or (rows > 1 and not place):
            return Layout(place, x.inner or rows)
    remedies = (f"Give `batch_axis={{{name!r}: {place}, ...}}`" for place in open_axes(fake))
    raise TraceError(
        f"the result {name!r} does not have one entry for each example on axis {axis}. "
        f"{next(remedies, 'Reshape it')}."
    )


def _result_of_one(name: str, x: Value, axis: int | None) -> Value:
    """A result that has no axis of size 1 anywhere has lost its batch axis, as by `x[0]`."""
    if axis is not None and -x.ndim <= axis < x.ndim and x.shape[axis] == 1:
        x = ops.squeeze(x, axis)
    elif axis is not None and 1 in x.shape:
        raise TraceError(
            f"the result {name!r} is {describe(x)}, which has no batch of one on axis {axis}. Give "
            f"`batch_axis={{{name!r}: {x.shape.index(1)}, ...}}`, or None if it has no such axis."
        )
    if not all(isinstance(size, int) for size in x.shape[1:]):
        raise TraceError(
            f"the result {name!r} is {describe(x)} for one example, but a result has one ragged "
            "axis, first. Wrap the module in one that transposes it, reduces it or leaves it out."
        )
    return x


def _arguments(
    program: ExportedProgram, given: Mapping[str, Value], site: Callable[[fx.Node], Site]
) -> dict[fx.Node, Traced]:
    nodes, inputs = program.graph.find_nodes(op="placeholder"), iter(given.items())
    known = {}
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        weights, lengths = site(node).weights, site(node).lengths
        if spec.kind == InputKind.USER_INPUT:
            name, value = next(inputs)
            x, what = value[None], f"the length of `{name}`"
            known[node] = Traced(lengths.fitted(x, node.meta["val"], what) if lengths else x, 1)
        elif spec.target is not None and own_name(spec.target) in weights.values:
            known[node] = Traced(weights.values[own_name(spec.target)])
        elif spec.target is not None and node.users:
            tensor = program.constants[spec.target]
            known[node] = Traced(value := weights.constant(tensor))
            if isinstance(value, Value) and isinstance(value._node.op, Constant):
                node.meta["constant"] = tensor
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
