"""Calls a module for real, to refuse what it does that a trace would leave out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as every_module

from graphc.errors import TraceError
from graphc.importers.torch.blame import failure, line_that_causes, line_that_raised
from graphc.importers.torch.original import Original
from graphc.importers.torch.snapshot import Snapshot, global_generators
from graphc.importers.torch.stand_in import StandIn, changing_state, stand_in
from graphc.importers.torch.watcher import Watcher, storage, tensors_in
from graphc.ir.graph import walk

_STRAIGHT_THROUGH = "Write it with ordinary ops and `detach`, as in `x + (y - x).detach()`"
_ONE_EXAMPLE = (
    "It is called on one example at a time, which has an axis of size 1 at `batch_axis`, or no "
    "such axis with `batch_axis=None`"
)


def screen(original: Original, inputs: Mapping[str, Tensor]) -> None:
    _refuse_scripts(original)
    _refuse_backward_hooks(original)
    for training in (True, False):
        original.reset(training=training)
        _watched_call(original, inputs)
        # What only the first call changes is a cache, which the later comparison will test.
        before, generators = Snapshot(original.module), global_generators()
        _watched_call(original, {name: x.flip(0) for name, x in inputs.items()})
        for name, generator in generators.items():
            if generator.has_changed():
                generator.restore()
                line = line_that_causes(
                    generator.has_changed, partial(_watched_call, original, inputs)
                )
                raise TraceError(
                    f"{line}the module draws from `{name}`, and a trace would keep one draw for "
                    "ever. Draw with `torch.rand_like` or `torch.randn_like`."
                )
        _refuse_changing_state(original, before, inputs)


def _watched_call(original: Original, inputs: Mapping[str, Tensor]) -> None:
    # Inputs have gradients too, once the composition is nested in another.
    given = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    try:
        with original.watched() as watcher:
            results = tensors_in(original(given))
    except TraceError:
        raise
    except Exception as error:
        mode = "training" if original.module.training else "evaluation"
        problem = f"{type(original.module).__name__} fails on `example_batch` in {mode} mode"
        remedy = _ONE_EXAMPLE if original.batch.is_single else "Give inputs that it can run on"
        raise failure(error, problem, remedy) from error
    for result in results:
        watcher.read(result)
    _refuse_other_gradients(original, watcher, results, set(given.values()))


def _refuse_changing_state(
    original: Original, before: Snapshot, inputs: Mapping[str, Tensor]
) -> None:
    """A module may keep a log or its last activations, so long as it never reads them."""
    changes = [x for x in before.changes() if "_flat_weight" not in x.name]  # an RNN's own cache
    if not changes:
        return
    try:
        for slot in changes:
            slot.assign(stand_in(slot.name, slot.value))
        results = original(inputs)
    except TraceError:
        raise
    except Exception as error:
        names = "`, `".join(slot.name for slot in changes)
        raise changing_state(names, line_that_raised(error)) from error
    for result in results.values():
        if isinstance(result, StandIn):
            result.refuse()


def _refuse_scripts(original: Original) -> None:
    for name, part in original.module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise TraceError(
                f"{f'the part {name!r}' if name else 'the module'} is TorchScript, which "
                "torch.export cannot trace. Load its `state_dict` into the Python module that it "
                "was made from, and import that."
            )


def _refuse_backward_hooks(original: Original) -> None:
    hooks = {
        f"the module {name or type(x).__name__!r}": x._backward_hooks or x._backward_pre_hooks
        for name, x in original.snapshot.modules.items()
    }
    hooks["every module"] = (
        every_module._global_backward_hooks or every_module._global_backward_pre_hooks
    )
    for owner in filter(hooks.get, hooks):
        raise _hooked(f"{owner} has a backward hook")


def _hooked(problem: str) -> TraceError:
    return TraceError(
        f"{problem}, which graphc would never call. Remove it. If it changes the gradient, say "
        "that with `detach`: `w * mask + (w * (1 - mask)).detach()` masks the gradient of `w`."
    )


def _refuse_other_gradients(
    original: Original, watcher: Watcher, results: list[Tensor], inputs: set[Tensor]
) -> None:
    """Every gradient must be that of the ops in the trace, and end at a weight or an input."""

    def earlier(step: Any) -> list[Any]:
        return [function for function, _ in step.next_functions if function]

    roots: list[Any] = [x.grad_fn for x in results if x.grad_fn]
    steps: list[Any] = walk(roots, earlier)
    lines: dict[Any, str] = {x.grad_fn: line for x, line in watcher.lines.items()}
    for step in steps:
        if isinstance(step, BackwardCFunction):
            name = type(step).__name__.removesuffix("Backward")
            raise TraceError(
                f"{lines.get(step, '')}the autograd.Function {name} has a gradient of its own, "
                f"which cannot be imported. {_STRAIGHT_THROUGH}."
            )

    weights = {x: name for name, x in reversed(original.weights.items())}
    stores, names = set(map(storage, weights)), original.snapshot.tensors | weights
    used, leaves = set(steps), {step.variable for step in steps if hasattr(step, "variable")}
    for tensor in watcher.origins:
        if tensor.grad_fn not in used and tensor not in leaves:
            continue
        line = watcher.lines.get(tensor) or watcher.first_uses.get(tensor, "")
        what = line + (repr(names[tensor]) if tensor in names else "a tensor")
        if tensor._post_accumulate_grad_hooks or not _hooks_only_watch(tensor):
            raise _hooked(f"{what} has a hook on its gradient")
        is_new = tensor in watcher.lines or tensor._base in watcher.lines
        if is_new or tensor in weights or tensor in inputs:
            continue
        if tensor.is_leaf:
            raise TraceError(
                f"{what} takes a gradient, but is not in the module's `state_dict`, so it would "
                "never learn. Register it, as `nn.ModuleList` and `nn.ParameterList` do, or "
                "freeze it with `requires_grad_(False)`."
            )
        if storage(tensor) not in stores:
            raise TraceError(
                f"{what} was computed from weights beforehand, or in an earlier call, and would "
                "not follow them as they learn. Compute it anew in each `forward`."
            )


def _hooks_only_watch(tensor: Tensor) -> bool:
    """Whether they leave a gradient as it is, even one that is tiny or huge, as a log does."""
    hooks = list((tensor._backward_hooks or {}).values())
    for hook, scale in itertools.product(hooks, (1, 1e-15, 1e15)):
        gradient = torch.randn_like(tensor) * scale
        given = gradient.clone()
        try:
            returned = hook(given)
        except Exception:
            return False
        if not gradient.equal(given if returned is None else returned):
            return False
    return True
