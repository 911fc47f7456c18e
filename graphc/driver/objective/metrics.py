"""The option `metrics`: functions of an output and its target that are only watched."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from graphc import ops
from graphc.arguments import as_names, unknown
from graphc.errors import InputError
from graphc.ir.elementwise import is_a
from graphc.ir.example import unmarked
from graphc.nn import domains, losses
from graphc.nn.loss_calls import LossCall
from graphc.nn.means import mean
from graphc.value import Value, describe

Metric: TypeAlias = str | Callable[[Value, Value], Value]
Metrics: TypeAlias = str | Sequence[str] | Mapping[str, Metric | Mapping[str, Metric]] | None
Calls: TypeAlias = Sequence[LossCall]

_NAMES = "accuracy", *losses.BY_NAME
_TAKEN = "member", "epoch", "loss", "diverged"
"""What the progress bar and a population's frame show beside the metrics."""
_OF_CLASSES = {"cross_entropy", "nll", "kl_div"}
_OF_VALUES = {"mse", "sse", "l1", "huber"}
_BINARY = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}


class Measure(NamedTuple):
    """One metric of one target."""

    name: str
    target: str
    function: Callable[[Value, Value], Value]
    needs_rows: bool = False
    """Whether it says nothing of an empty sequence, which is then left out of the mean."""


def measures(metrics: Metrics, calls: Mapping[str, Calls]) -> Iterator[Measure]:
    """`calls` has, for each target, those of the named losses that its loss function makes."""
    for name, target, metric in _spelled_out(metrics, calls):
        if callable(metric):
            yield Measure(name, target, metric)
        elif not isinstance(metric, str) or metric not in _NAMES:
            raise unknown("metric", metric, _NAMES)
        elif metric == "accuracy":
            yield Measure(name, target, partial(_accuracy, calls[target]), needs_rows=True)
        else:
            yield Measure(name, target, partial(_named_loss, metric, calls[target]))


def narrowed(metrics: Metrics, targets: Collection[str], some: Collection[str]) -> Metrics:
    """Those of `some` of the targets, under the names that they have among all."""
    found = _spelled_out(metrics, targets)
    return {name: {target: metric} for name, target, metric in found if target in some}


def _spelled_out(metrics: Metrics, targets: Collection[str]) -> Iterator[tuple[str, str, Metric]]:
    """Each metric's name in the history, its target, and what was given for it."""
    for name, given in _by_name(metrics).items():
        chosen = given if isinstance(given, Mapping) else dict.fromkeys(targets, given)
        for target, metric in chosen.items():
            if target not in targets:
                raise unknown(f"target in `metrics[{name!r}]`", target, targets)
            yield name if len(chosen) == 1 else f"{name}/{target}", target, metric


def _by_name(metrics: Any) -> Mapping[str, Any]:
    if not metrics:
        return {}
    for name in (names := as_names(metrics)):
        if not isinstance(name, str):
            raise InputError(
                f"`metrics` is 'accuracy' or a dict of functions by name, such as {{'error': fn}}, "
                f"not {metrics!r}."
            )
        if name in _TAKEN or name.removeprefix("validation_") in {"loss", *names} - {name}:
            raise InputError(
                f"the history has a {name!r} of its own. Give the metric another name."
            )
    return metrics if isinstance(metrics, Mapping) else {name: name for name in names}


def _named_loss(name: str, calls: Calls, output: Value, target: Value) -> Value:
    """A loss as a metric. It ignores the targets that the loss of these `calls` does."""
    takes_labels = name in ("cross_entropy", "nll")
    if target.ndim < output.ndim and output.shape[-1] != 1 and not takes_labels:
        raise InputError(
            f"the metric {name!r} needs a target in the shape of the output, {describe(output)}, "
            f"not {describe(target)}. For class indices there are 'accuracy' and 'cross_entropy'."
        )
    options = {"ignore_nan": _option(calls, "ignore_nan")}
    options |= {"ignore_index": _option(calls, "ignore_index")} if takes_labels else {}
    return partial(losses.BY_NAME[name], **options)(output, target)


def _option(calls: Calls, name: str) -> Any:
    return next((x.options[name] for x in calls if x.options.get(name) is not None), None)


def _accuracy(calls: Calls, output: Value, target: Value) -> Value:
    """The share of right choices, among the targets that the loss of these `calls` counts."""
    names, width = {x.name for x in calls}, output.shape[-1] if output.ndim else 1
    kept = ~ops.isnan(target) if not calls or _option(calls, "ignore_nan") else None
    if target.ndim < output.ndim and width != 1:
        hits = ops.argmax(output, axis=-1) == target
        if (ignored := _option(calls, "ignore_index")) is not None:
            kept = target != ignored if kept is None else kept & (target != ignored)
    elif names & _OF_CLASSES or (isinstance(width, int) and width > 1 and not names & _BINARY):
        is_chosen = ops.arange(output.shape[-1]) == ops.argmax(output, axis=-1, keepdims=True)
        hits = ops.any(is_chosen & (target == ops.max(target, axis=-1, keepdims=True)), axis=-1)
        kept = ops.any(target != 0, axis=-1) & ~ops.any(ops.isnan(target), axis=-1)
    else:
        target = target if names & _BINARY else domains.TWO_CLASSES.checked(target)
        hits = (output > _threshold(calls, output)) == (target > 0.5)
    return mean(ops.astype(hits, float), kept)


def _threshold(calls: Calls, output: Value) -> float:
    names = {
        x.name for x in calls if isinstance(x.output, Value) and x.output._node is output._node
    }
    if "binary_cross_entropy_with_logits" in names:
        return 0
    if names & (_BINARY | _OF_VALUES) or is_a(unmarked(output._node), "sigmoid"):
        return 0.5
    raise InputError(
        "'accuracy' cannot tell from this loss whether the output is a logit or a probability. "
        "Write it out, as in `metrics={'accuracy': lambda y, t: gx.mean((y > 0) == (t > 0.5))}`."
    )
