"""Exports a module to torch's core ops, with the number of examples left open."""

from __future__ import annotations

import copy
import inspect
import operator
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import BackwardCFunction
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from graphc.errors import InputError, TraceError
from graphc.ir.graph import walk

aten = torch.ops.aten
_KEPT_WHOLE = (
    aten.linear.default,
    aten.softplus.default,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
)
"""Their decompositions are slower, or have gradients that are NaN where the op's are not."""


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


def export_both_modes(
    module: nn.Module, inputs: Mapping[str, Tensor]
) -> tuple[ExportedProgram, ExportedProgram]:
    """The module as it learns and as it runs: one object twice if they are the same.

    In a module that is in training mode, parts that were put in evaluation mode stay so.
    """
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]), torch.enable_grad():
            warnings.simplefilter("ignore")
            twin = copy.deepcopy(module)
            for part in twin.modules():
                if getattr(part, "momentum", 0) is None:
                    part.momentum = 0.1  # type: ignore[assignment]  # `Weights` reads the original's
            twin = twin if twin.training else twin.train()
            _refuse_custom_gradients(twin, inputs)
            learning = _export(twin, inputs)
            running = _export(twin.eval(), inputs)
            if _is_same(learning, running):
                learning = _decomposed(learning)
                return learning, learning
            return _decomposed(learning), _decomposed(running)
    except TraceError:
        raise
    except Exception as error:  # the module's own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise TraceError(
            f"torch.export cannot capture {type(module).__name__} ({type(error).__name__}: "
            f"{cause}). It must run on `example_batch`, and never branch on a tensor's values; "
            "write such parts with `gx.cond` or `gx.while_loop`."
        ) from error


def _arguments(
    module: nn.Module, inputs: Mapping[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """By keyword if `forward` knows the names, and else in order. Copies, which it may change."""
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    parameters = inspect.signature(module.forward).parameters.values()
    names = {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    takes_only_keywords = {x.kind for x in parameters} == {inspect.Parameter.VAR_KEYWORD}
    if names.issuperset(copies) or takes_only_keywords:
        return (), copies
    return tuple(copies.values()), {}


def _refuse_custom_gradients(module: nn.Module, inputs: Mapping[str, Tensor]) -> None:
    """Export keeps only the forward half of an `autograd.Function`."""
    args, kwargs = _arguments(module, inputs)
    results = pytree.tree_leaves(module(*args, **kwargs))
    roots: list[Any] = [x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn]

    def earlier(step: Any) -> list[Any]:
        return [function for function, _ in step.next_functions if function]

    for step in walk(roots, earlier):
        if isinstance(step, BackwardCFunction):
            raise TraceError(
                f"the autograd.Function {type(step).__name__.removesuffix('Backward')} has a "
                "gradient of its own, which cannot be imported. Write it with ordinary ops and "
                "`detach`, as in `x + (y - x).detach()`."
            )


def _export(module: nn.Module, inputs: Mapping[str, Tensor]) -> ExportedProgram:
    args, kwargs = _arguments(module, inputs)
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor in (*args, *kwargs.values()):
        shapes[tensor] = {0: Dim.AUTO}
    export = partial(torch.export.export, module, args, kwargs, dynamic_shapes=shapes)  # type: ignore[arg-type]
    program = export(strict=False)
    if not program.range_constraints:
        # Python's `len(x)` fixes the number of examples, unless Dynamo does the tracing.
        with suppress(Exception):
            return export(strict=True)
    return program


def _is_same(a: ExportedProgram, b: ExportedProgram) -> bool:
    def text(program: ExportedProgram) -> list[object]:
        parts = [x.code for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)]
        return [*parts, *(x.tolist() for x in program.constants.values() if isinstance(x, Tensor))]

    return text(a) == text(b)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _mark_stopped_gradients(module)
    table = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)  # type: ignore[no-untyped-call]
    decomposed: ExportedProgram = program.run_decompositions(table)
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
