"""One example's loss: that of its targets, traced on placeholders, plus the minimised nodes."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from graphc.arguments import unknown
from graphc.data.dataset import Examples
from graphc.driver.cache import ModelCache
from graphc.driver.objective.broadcasts import pairings
from graphc.driver.objective.constants import with_variables
from graphc.driver.objective.masked_logs import with_safe_logs
from graphc.driver.objective.metrics import Metrics, measures
from graphc.driver.objective.nodes import Bundle
from graphc.driver.objective.penalties import Minimize, Weight, checked_weights, penalty, scalars
from graphc.driver.objective.ratios import (
    Ratio,
    are_pooled,
    ratio_of,
    rows_of,
    total_of,
    unless_empty,
)
from graphc.errors import InputError, ShapeError
from graphc.ir.arrays import reshape
from graphc.ir.elementwise import cast
from graphc.ir.leaves import placeholder
from graphc.ir.node import Array, Dim, Node, Type
from graphc.model import Model, Variable
from graphc.nn import losses
from graphc.nn.loss_calls import recording
from graphc.nn.means import Mean
from graphc.ragged import Ragged
from graphc.tracing.dtypes import KINDS
from graphc.tracing.sizes import format_shape
from graphc.value import Value

LossFunction: TypeAlias = Callable[[Value, Value], Value]
Loss: TypeAlias = str | LossFunction | Mapping[str, str | LossFunction]


@dataclass(frozen=True)
class Objective:
    """Equal ones share their compiled programs, whatever their `variables` and `weights` hold."""

    loss: Node
    targets: tuple[tuple[str, Node], ...]
    variables: Mapping[str, Variable] = field(default_factory=dict, compare=False)
    """What the loss reads beside the model's own: the numbers in it that have ever changed."""
    weights: Mapping[str, Weight] = field(default_factory=dict, compare=False)
    """Of the nodes that `minimize` names."""
    terms: tuple[Ratio, ...] = ()
    """The parts of `loss`. A minibatch's mean loss is the sum of their means."""
    metrics: tuple[Ratio, ...] = ()

    @property
    def ratios(self) -> tuple[Ratio, ...]:
        """Those that steps must add up: the metrics, and the terms unless examples count alike."""
        return (*self.terms, *self.metrics) if are_pooled(self.terms) else self.metrics

    @property
    def names(self) -> list[str]:
        """The nodes that it is made of."""
        return list(dict.fromkeys([*dict(self.targets), *self.weights]))

    def scalars(self, taken: int | Array, steps: int = 1) -> dict[str, float | Array]:
        """What the loss reads in `steps` steps, after the optimizer has taken `taken`."""
        return scalars(self.weights, taken, steps)


class _Term(NamedTuple):
    """The loss of one target."""

    name: str
    function: LossFunction
    type: Type
    what: str = "loss"


def trace_objective(
    cache: ModelCache,
    loss: Loss,
    targets: Mapping[str, Examples | None],
    minimize: Minimize = None,
    reduction: str = "mean",
    metrics: Metrics = None,
) -> Objective:
    """The targets' data, where there is any, tells class indices from probabilities."""
    model, weights = cache.model, checked_weights(cache.model, minimize)
    if not (targets or weights):
        raise InputError(
            "there are no targets. Pass them as a dict by node, or name a node in `minimize`."
        )
    if not targets and loss != "mse":
        raise InputError("`loss` has no effect without targets. Leave it out, or pass them.")
    if not targets and metrics:
        raise InputError("`metrics` compare outputs with targets. Leave it out, or pass them.")
    by_rows = reduction == "rows"
    if not weights:
        return _of_targets(cache, loss, targets, by_rows, metrics)
    total, terms = cache.get(
        (penalty, by_rows, *weights), lambda: _penalties(model, weights, by_rows)
    )
    if not targets:
        return Objective(total, (), {}, weights, terms)
    fit = _of_targets(cache, loss, targets, by_rows, metrics)
    return replace(fit, loss=fit.loss + total, weights=weights, terms=fit.terms + terms)


def _penalties(model: Model, names: Iterable[str], by_rows: bool) -> tuple[Node, tuple[Ratio, ...]]:
    terms = tuple(
        total_of(penalty(model, name), rows_of(model.nodes[name]) if by_rows else None)
        for name in names
    )
    return functools.reduce(operator.add, (term.total for term in terms)), terms


def _of_targets(
    cache: ModelCache,
    loss: Loss,
    targets: Mapping[str, Examples | None],
    by_rows: bool,
    metrics: Metrics,
) -> Objective:
    model, functions = cache.model, _functions(loss, targets)
    terms = tuple(
        _Term(name, fn, _target_type(name, model.nodes[name], fn, targets[name]))
        for name, fn in functions.items()
    )
    trace = functools.partial(_trace, model, terms, targets, by_rows, metrics)
    if all(fn in losses.BY_NAME.values() for fn in functions.values()) and (
        metrics is None or isinstance(metrics, str)
    ):
        return cache.get((terms, by_rows, metrics), trace)
    # Users' functions are traced every time: a new one may do the same, an old one something new.
    draws = model.draws
    try:
        traced = trace()
    finally:
        model.draws = draws  # noise in a loss takes the same numbers in every call
    bundle, variables = with_variables(cache, _bundled(traced))
    return replace(_unbundled(traced, bundle), variables=variables)


def _bundled(objective: Objective) -> Node:
    ratios = *objective.terms, *objective.metrics
    return Bundle()(objective.loss, *(node for x in ratios for node in (x.total, x.weight)))


def _unbundled(objective: Objective, bundle: Node) -> Objective:
    """The objective with the nodes of a bundle that has been rewritten."""
    nodes = iter(bundle.operands)
    loss = next(nodes)
    terms, metrics = (
        tuple(Ratio(x.metric, next(nodes), next(nodes)) for x in ratios)
        for ratios in (objective.terms, objective.metrics)
    )
    return replace(objective, loss=loss, terms=terms, metrics=metrics)


def is_named(loss: Loss) -> bool:
    """Whether it is given by names alone, and so cannot change from one call to the next."""
    return all(type(x) is str for x in (loss.values() if type(loss) is dict else [loss]))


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
            "there is 'binary_cross_entropy_with_logits'."
        )
    if not callable(loss):
        raise unknown("loss", loss, losses.BY_NAME)
    if str(getattr(losses.unwrapped(loss), "__module__", "")).startswith("torch."):
        raise InputError(
            f"{loss!r} is PyTorch's. Pass a name such as 'mse', or a function that is written with "
            "graphc's ops."
        )
    function: LossFunction = loss
    return function


def _target_type(name: str, output: Node, fn: LossFunction, data: Examples | None) -> Type:
    plain: Any = losses.unwrapped(fn)
    if plain in (losses.cross_entropy, losses.nll):
        if not output.shape:
            raise ShapeError(
                f"{plain.__name__} needs an axis of classes, but {name!r} is a scalar."
            )
        if data is None or _rank(data) < output.rank:
            may_be_nan = getattr(fn, "keywords", {}).get("ignore_nan")
            return Type("float" if may_be_nan else "int64", output.shape[:-1])
    if data is None or plain in losses.BY_NAME.values():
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


def _trace(
    model: Model,
    terms: Sequence[_Term],
    data: Mapping[str, Examples | None],
    by_rows: bool,
    metrics: Metrics,
) -> Objective:
    targets = {x.name: placeholder("data", f"target:{x.name}", *x.type) for x in terms}
    rows = {name: rows_of(model.nodes[name]) or rows_of(x) for name, x in targets.items()}
    parts, calls, measured = {}, {}, []
    for term in terms:
        with recording() as calls[term.name]:
            parts[term.name] = _aligned_loss(model, term, targets[term.name], data[term.name])
    for metric, name, fn, needs_rows in measures(metrics, calls):
        term = _Term(name, _function(fn), targets[name].type, f"metric {metric!r}")
        value = _aligned_loss(model, term, targets[name], data[name])
        ratio = ratio_of(metric, value, rows[name], by_rows=False)
        measured.append(unless_empty(ratio, rows[name]) if needs_rows else ratio)
    objective = Objective(
        functools.reduce(operator.add, (x._node for x in parts.values())),
        tuple(targets.items()),
        terms=tuple(ratio_of(None, x, rows[name], by_rows=by_rows) for name, x in parts.items()),
        metrics=tuple(measured),
    )
    return _unbundled(objective, with_safe_logs(_bundled(objective)))


def _aligned_loss(model: Model, term: _Term, target: Node, data: Examples | None) -> Value:
    """One term, unless it pairs all of the output's rows with all of the target's by accident."""
    output = model.nodes[term.name]
    alike = _lookalikes(output, target, data)
    loss = _called(model, term, target)
    found = list(pairings(loss._node, [output, target], alike))
    if found and data is not None and _rank(data) < target.rank:
        # The target got the output's last axis of size 1, which this function may not expect.
        with contextlib.suppress(ShapeError, InputError):
            as_given = _called(model, term, reshape(target, target.shape[:-1]))
            if all(x.is_deliberate for x in pairings(as_given._node, [output, target], alike)):
                return as_given
    for *shapes, _ in (x for x in found if not x.is_deliberate):
        left, right, result = map(format_shape, shapes)
        raise InputError(
            f"the {term.what} of {term.name!r} broadcasts {left} with {right} to {result}, which "
            f"pairs every row with every other. The output is {format_shape(output.shape)} and "
            f"the target {format_shape(target.shape)}. Drop the axis of size 1, as with "
            "`[..., 0]`; if all pairs are meant, say so with `None`, as in `a[None, :] - b`."
        )
    return loss


def _lookalikes(output: Node, target: Node, data: Examples | None) -> dict[Dim, Dim]:
    """The target's rows as the output's, where one is ragged, the other not, and they may match."""
    if not (output.shape and target.shape):
        return {}
    rows, own = output.shape[0], target.shape[0]
    if isinstance(data, Ragged):
        may_match = isinstance(rows, int) and len(data) > 1 and (data.lengths == rows).all()
    else:
        may_match = isinstance(rows, Node) and target.rank == output.rank + 1
    return {own: rows} if may_match else {}


def _called(model: Model, term: _Term, target: Node) -> Value:
    name = term.name
    part = term.function(Value(model.nodes[name], model), Value(target, model))
    if not isinstance(part, Value) or part._model is not model:
        raise InputError(
            f"the {term.what} of {name!r} must be computed from its two arguments with graphc's "
            f"ops, but it returned {part!r}."
        )
    if any(dim != 1 for dim in part._node.shape):
        raise ShapeError(
            f"the {term.what} of {name!r} must be a scalar for one example, but has shape "
            f"{part.shape}. Reduce it with gx.sum or gx.mean."
        )
    scalar = Value(cast(reshape(part._node, ()), "float"), model)
    return part.with_value(scalar) if isinstance(part, Mean) else scalar
