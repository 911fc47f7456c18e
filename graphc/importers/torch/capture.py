"""Exports a module to torch's core ops, with the number of examples or the lengths left open."""

from __future__ import annotations

import math
import operator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphc.errors import TraceError
from graphc.importers.torch.blame import failure
from graphc.importers.torch.decompositions import decompositions
from graphc.importers.torch.derivatives import InputsAsLeaves
from graphc.importers.torch.examples import open_axes, per_example
from graphc.importers.torch.guards import FixedSize, Guards
from graphc.importers.torch.original import Original
from graphc.importers.torch.sampling import Sizes
from graphc.importers.torch.substitution import exact_lengths, substitution
from graphc.importers.torch.symbolic import Numbers
from graphc.importers.torch.watcher import tensors_in
from graphc.importers.torch.weights import PLAIN_AVERAGE
from graphc.ir.leaves import EXAMPLES

aten = torch.ops.aten
LARGEST_TRIAL = 1 << 22
"""The most elements that a tensor may have when an unusual size is tried."""


@torch.library.custom_op("graphc::stop_gradient", mutates_args=())
def _stop_gradient(x: Tensor) -> Tensor:
    """Stands for `detach` and `no_grad`, which decomposing would drop."""
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)


class Trace(NamedTuple):
    """A module as it learns and as it runs: one program twice if they are the same."""

    learning: ExportedProgram
    running: ExportedProgram
    guards: Guards
    unusual_sizes: set[int]
    """Numbers of examples at which the module takes a path other than the traced one."""

    def fakes(self) -> list[Tensor]:
        nodes = [*self.learning.graph.nodes, *self.running.graph.nodes]
        return tensors_in([node.meta.get("val") for node in nodes])


def capture(original: Original, sizes: Sizes) -> Trace:
    numbers, refusal = Numbers(), TraceError()
    while True:
        try:
            with exact_lengths() if original.batch.is_single else nullcontext():
                return _traced(original, Guards(sizes, numbers))
        except FixedSize as error:
            refusal = TraceError(*error.args)
        except TraceError:
            raise
        except Exception as error:  # NumPy fails on a symbol, where Python fixes it
            if not numbers.converts:
                refusal = failure(
                    error,
                    f"{type(original.module).__name__} runs, but torch.export cannot capture it",
                    "Sizes are symbols in a trace, so keep them from NumPy and from the keys of "
                    "caches. Or import it part by part, and compose the one that fails in graphc",
                )
        if not numbers.widen():
            raise refusal


def _traced(original: Original, guards: Guards) -> Trace:
    learning, running = (_export(original, guards, training) for training in (True, False))
    is_single = original.batch.is_single
    sizes = set() if is_single else _unusual_sizes(learning) | _unusual_sizes(running)
    if _is_same(learning, running):
        learning = running = _decomposed(learning, is_single)
    else:
        learning, running = _decomposed(learning, is_single), _decomposed(running, is_single)
    guards.collect()
    return Trace(learning, running, guards, sizes)


class _Shell(nn.Module):
    """Takes each input with its examples on axis 0, and calls the module as that expects."""

    def __init__(
        self, original: Original, guards: Guards, axes: dict[int, tuple[str, int]]
    ) -> None:
        """`axes` has, by the position of an input, the name and the place of its open axis."""
        super().__init__()
        self.module = original.module

        def call(*tensors: Tensor) -> Any:
            # As in the screening, since a module may ask whether its input takes a gradient.
            learning = [x.requires_grad_() if x.is_floating_point() else x for x in tensors]
            inputs = dict(zip(original.batch.inputs, learning, strict=True))
            sizes: Any = [(axis, tensors[i].shape[place]) for i, (axis, place) in axes.items()]
            args, kwargs = original.arguments(inputs)
            with InputsAsLeaves(), guards.watching(sizes):
                return original.module(*args, **kwargs)

        self._call = call

    def forward(self, *tensors: Tensor) -> Any:
        return self._call(*tensors)


def own_name(path: str) -> str:
    """What a part or a weight is called in the module, from its name in the trace."""
    return path.removeprefix("module").removeprefix(".")


def _export(original: Original, guards: Guards, training: bool) -> ExportedProgram:
    batch, tensors = original.batch, tuple(original.sampler.plain(guards.traced).values())
    axes = {
        i: (EXAMPLES, 0) if x.axis is None else (x.axis, 1)
        for i, x in enumerate(batch.inputs.values())
        if x.axis is not None or not batch.is_single
    }
    shapes = tuple({axes[i][1]: Dim.AUTO} if i in axes else None for i in range(len(tensors)))
    original.reset(training=training)
    for part in original.module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.momentum is None:
            part.momentum = PLAIN_AVERAGE  # or it would read its count in Python
    shell = _Shell(original, guards, axes)
    with substitution():
        program = torch.export.export(shell, tensors, dynamic_shapes=(shapes,), strict=False)
    program.example_inputs = None  # or decomposing checks them in Python, which adds guards
    return program


def _unusual_sizes(program: ExportedProgram) -> set[int]:
    """For each thing that the trace assumed of the number of examples, a number that breaks it."""
    fakes = tensors_in([node.meta.get("val") for node in program.graph.nodes])
    sizes: list[Any] = [x for fake in fakes for x in fake.shape if isinstance(x, torch.SymInt)]
    if not sizes or free_unbacked_symbols(fakes):
        return set()
    most = LARGEST_TRIAL // max([1, *(math.prod(per_example(x)) for x in fakes if open_axes(x))])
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


def _decomposed(program: ExportedProgram, is_single: bool) -> ExportedProgram:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _mark_stopped_gradients(module)
    decomposed: ExportedProgram = program.run_decompositions(decompositions(is_single))
    for node in decomposed.graph.nodes:
        parts = [*node.meta.get("nn_module_stack", {}).items()][1:]  # without the shell
        node.meta["nn_module_stack"] = {key: (own_name(path), kind) for key, (path, kind) in parts}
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
