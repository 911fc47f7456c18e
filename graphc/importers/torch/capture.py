"""Exports a module to torch's core ops, with the number of examples left open."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphc.errors import InputError, TraceError
from graphc.importers.torch.blame import failure
from graphc.importers.torch.decompositions import decompositions
from graphc.importers.torch.examples import open_axes, per_example
from graphc.importers.torch.original import Original
from graphc.importers.torch.substitution import substitution
from graphc.importers.torch.watcher import tensors_in
from graphc.importers.torch.weights import PLAIN_AVERAGE

aten = torch.ops.aten
_LARGEST_TRIAL = 1 << 22
"""The most elements that a tensor may have when an unusual number of examples is tried."""


@torch.library.custom_op("graphc::stop_gradient", mutates_args=())
def _stop_gradient(x: Tensor) -> Tensor:
    """Stands for `detach` and `no_grad`, which decomposing would drop."""
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)


def example_inputs(module: nn.Module, batch: Any) -> dict[str, Tensor]:
    """At least two examples of each input, because export takes a size of 1 for a constant."""
    if isinstance(batch, Tensor):
        batch = {next(iter(inspect.signature(module.forward).parameters), "input"): batch}
    if not isinstance(batch, Mapping) or not batch:
        raise InputError("`example_batch` is a dict of tensors by name, with examples on axis 0.")
    inputs = {}
    for name, given in batch.items():
        try:
            tensor = torch.as_tensor(given).detach()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the example input {name!r} is not a tensor.") from None
        if tensor.is_nested or tensor.is_complex() or not tensor.dim() or not len(tensor):
            raise InputError(
                f"the example input {name!r} must hold real numbers, with at least one example on "
                "axis 0 and the same shape for all."
            )
        inputs[name] = tensor.repeat_interleave(2, 0) if len(tensor) == 1 else tensor.contiguous()
    counts = {name: len(given) for name, given in batch.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the example inputs differ in their numbers of examples: {counts}.")
    return inputs


class Trace(NamedTuple):
    """A module as it learns and as it runs: one program twice if they are the same."""

    learning: ExportedProgram
    running: ExportedProgram
    unusual_sizes: set[int]
    """Numbers of examples at which the module takes a path other than the traced one."""

    def nodes(self) -> list[fx.Node]:
        return [*self.learning.graph.nodes, *self.running.graph.nodes]


def capture(original: Original, inputs: Mapping[str, Tensor]) -> Trace:
    try:
        learning, running = (_export(original, inputs, training) for training in (True, False))
        sizes = _unusual_sizes(learning) | _unusual_sizes(running)
        if _is_same(learning, running):
            learning = _decomposed(learning)
            return Trace(learning, learning, sizes)
        return Trace(_decomposed(learning), _decomposed(running), sizes)
    except TraceError:
        raise
    except Exception as error:
        raise failure(
            error,
            f"{type(original.module).__name__} runs, but torch.export cannot capture it",
            "It must never branch on a tensor's values, or turn them into Python's or NumPy's; "
            "write such parts with `gx.cond` or `gx.while_loop`",
        ) from error


def _export(original: Original, inputs: Mapping[str, Tensor], training: bool) -> ExportedProgram:
    module, (args, kwargs) = original.module, original.arguments(inputs)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor in (*args, *kwargs.values()):
        shapes[tensor] = {0: Dim.AUTO}

    def export(*, strict: bool) -> ExportedProgram:
        original.reset(training=training)
        for part in module.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.momentum is None:
                part.momentum = PLAIN_AVERAGE  # or it would read its count in Python
        with substitution():
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)

    program = export(strict=False)
    if not program.range_constraints:
        # Python's `len(x)` fixes the number of examples, unless Dynamo does the tracing.
        with suppress(Exception):
            return export(strict=True)
    return program


def _unusual_sizes(program: ExportedProgram) -> set[int]:
    """For each thing that the trace assumed of the number of examples, a number that breaks it."""
    fakes = tensors_in([node.meta.get("val") for node in program.graph.nodes])
    sizes: list[Any] = [x for fake in fakes for x in fake.shape if isinstance(x, torch.SymInt)]
    if not sizes or free_unbacked_symbols(fakes):
        return set()
    most = _LARGEST_TRIAL // max([1, *(math.prod(per_example(x)) for x in fakes if open_axes(x))])
    found = set()
    for claim in {guard.expr for guard in sizes[0].node.shape_env.guards}:
        numbers = [abs(int(x)) for x in claim.atoms() if x.is_Integer]
        near = {n + step for n in (3, *numbers) for step in (-1, 0, 1)}
        for n in sorted(near | {2**power for power in range(most.bit_length())}):
            if 1 < n <= most and not claim.subs(dict.fromkeys(claim.free_symbols, n)):
                found.add(n)
                break
    return found


def _is_same(a: ExportedProgram, b: ExportedProgram) -> bool:
    def text(program: ExportedProgram) -> list[object]:
        parts = [x.code for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)]
        return [*parts, *(x.tolist() for x in tensors_in(program.constants))]

    return text(a) == text(b)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _mark_stopped_gradients(module)
    decomposed: ExportedProgram = program.run_decompositions(decompositions())
    return decomposed


def _mark_stopped_gradients(module: fx.GraphModule) -> None:
    def is_stopped(node: fx.Node) -> bool:
        if node.target is operator.getitem and isinstance(block := node.args[0], fx.Node):
            sets_mode = block.target is torch.ops.higher_order.wrap_with_set_grad_enabled
            return sets_mode and not block.args[0] and isinstance(node.meta.get("val"), Tensor)
        return node.target in (aten.detach.default, aten.detach_.default)

    for node in filter(is_stopped, list(module.graph.nodes)):
        users = list(node.users)
        with module.graph.inserting_after(node):
            marker = module.graph.call_function(torch.ops.graphc.stop_gradient.default, (node,))
        marker.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, marker)
    module.recompile()
