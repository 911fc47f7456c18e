"""One example's loss, traced on placeholders for its targets."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from graphc.arguments import unknown
from graphc.errors import InputError, ShapeError
from graphc.ir.arrays import fixed_size, reshape
from graphc.ir.elementwise import cast
from graphc.ir.graph import walk
from graphc.ir.leaves import placeholder
from graphc.ir.node import Node, Type
from graphc.ir.printer import format_graph
from graphc.learning.cache import Cache
from graphc.learning.data import Examples
from graphc.model import Model
from graphc.nn import losses
from graphc.ragged import Ragged
from graphc.tracing.dtypes import KINDS
from graphc.value import Value

LossFunction: TypeAlias = Callable[[Value, Value], Value]
Loss: TypeAlias = str | LossFunction | Mapping[str, str | LossFunction]


class Objective(NamedTuple):
    loss: Node
    targets: tuple[tuple[str, Node], ...]


def trace_objective(cache: Cache, loss: Loss, targets: Mapping[str, Examples | None]) -> Objective:
    """The targets' data, where there is any, tells class indices from probabilities."""
    if not targets:
        raise InputError("there are no targets. Pass them as a dict by node.")
    model, functions = cache.model, _functions(loss, targets)
    terms = tuple(
        (name, fn, _target_type(name, model.nodes[name], fn, targets[name]))
        for name, fn in functions.items()
    )
    if all(fn in losses.BY_NAME.values() for fn in functions.values()):
        return cache.get(terms, lambda: _trace(model, terms))
    # Users' functions are traced every time: a new one may do the same, an old one something new.
    draws = model.draws
    try:
        objective = _trace(model, terms)
    finally:
        model.draws = draws  # noise in a loss takes the same numbers in every call
    return cache.get(_identity(model, objective), lambda: objective)


def _functions(loss: Loss, targets: Mapping[str, object]) -> dict[str, LossFunction]:
    chosen = dict(loss) if isinstance(loss, Mapping) else dict.fromkeys(targets, loss)
    for name in chosen.keys() - targets.keys():
        raise unknown("target in `loss`", name, targets)
    for name in targets.keys() - chosen.keys():
        raise InputError(f"`loss` is a dict, but has no entry for the target {name!r}.")
    return {name: _function(chosen[name]) for name in sorted(targets)}


def _function(loss: Any) -> LossFunction:
    if isinstance(loss, str) and loss.lower() in losses.BY_NAME:
        return losses.BY_NAME[loss.lower()]
    if isinstance(loss, str) and "logits" in loss.lower():  # the nearest name would misread them
        raise InputError(
            f"unknown loss {loss!r}. 'cross_entropy' takes logits of classes. For binary ones, "
            "pass `lambda logits, target: gx.mean(gx.softplus(logits) - target * logits)`."
        )
    if not callable(loss):
        raise unknown("loss", loss, losses.BY_NAME)
    if str(getattr(loss, "__module__", "")).startswith("torch."):
        raise InputError(
            f"{loss!r} is PyTorch's. Pass a name such as 'mse', or a function that is written with "
            "graphc's ops."
        )
    function: LossFunction = loss
    return function


def _target_type(name: str, output: Node, fn: LossFunction, data: Examples | None) -> Type:
    if fn in (losses.cross_entropy, losses.nll):
        if not output.shape:
            raise ShapeError(f"{fn.__name__} needs an axis of classes, but {name!r} is a scalar.")
        if data is None or _rank(data) < output.rank:
            return Type("int64", output.shape[:-1])
    if data is None or fn in losses.BY_NAME.values():
        return Type("float", output.shape)
    # A user's function may take a target of any type, so the data decides.
    dtype, rank = KINDS[data.dtype.kind], _rank(data)
    ragged_output = bool(output.shape) and isinstance(output.shape[0], Node)
    by_row = rank == output.rank or rank == output.rank - 1 > 0
    if isinstance(data, Ragged):
        length = output.shape[0] if ragged_output else placeholder("size", f"<{name}>", "int64")
        shape = (length, *data.values.shape[1:])
    elif ragged_output and by_row and (dtype, data.shape[1:]) != ("float", output.shape[1:]):
        shape = (output.shape[0], *data.shape[2:])
    else:
        shape = data.shape[1:]
    return Type(dtype, output.shape if output.shape == (*shape, 1) else shape)


def _rank(data: Examples) -> int:
    """Of one example."""
    return data.values.ndim if isinstance(data, Ragged) else data.ndim - 1


def _trace(model: Model, terms: tuple[tuple[str, LossFunction, Type], ...]) -> Objective:
    targets, parts = [], []
    for name, fn, type_ in terms:
        target = placeholder("data", f"target:{name}", *type_)
        part = fn(Value(model.nodes[name], model), Value(target, model))
        if not isinstance(part, Value) or part._model is not model:
            raise InputError(
                f"the loss of {name!r} must be computed from its two arguments with graphc's ops, "
                f"but it returned {part!r}."
            )
        if any(isinstance(dim, Node) for dim in part._node.shape) or (
            fixed_size(part._node.shape) != 1
        ):
            raise ShapeError(
                f"the loss of {name!r} must be a scalar for one example, but has shape "
                f"{part.shape}. Reduce it with gx.sum or gx.mean."
            )
        targets.append((name, target))
        parts.append(cast(reshape(part._node, ()), "float"))
    return Objective(functools.reduce(operator.add, parts), tuple(targets))


def _identity(model: Model, objective: Objective) -> Hashable:
    """Equal graphs are one node, unless they hold control flow, whose binders are always new."""
    named = set(model.nodes.values())
    traced = walk([objective.loss], lambda node: () if node in named else node.operands)
    if any(node.op.binder for node in traced):
        return format_graph({"loss": objective.loss}), objective.targets
    return objective
