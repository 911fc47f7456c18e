"""The option `metrics`: functions of an output and its target that are only watched."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from graphc import ops
from graphc.arguments import as_names, unknown
from graphc.errors import InputError
from graphc.ir.elementwise import is_a
from graphc.ir.example import unmarked
from graphc.nn import losses
from graphc.nn.means import Mean, mean
from graphc.value import Value

Metric: TypeAlias = str | Callable[[Value, Value], Value]
Metrics: TypeAlias = str | Sequence[str] | Mapping[str, Metric | Mapping[str, Metric]] | None

_NAMES = "accuracy", *losses.BY_NAME
_TAKEN = "member", "epoch", "loss", "diverged"
"""What the progress bar and a population's frame show beside the metrics."""
_OF_CLASSES = losses.cross_entropy, losses.nll, losses.kl_div
_OF_VALUES = losses.mse, losses.sse, losses.l1, losses.huber


def by_target(
    metrics: Metrics, terms: Mapping[str, tuple[object, Value]]
) -> Iterator[tuple[str, str, Metric]]:
    """Each metric's name, target and function. `terms` has each target's loss and its value."""
    for name, given in _by_name(metrics).items():
        chosen = given if isinstance(given, Mapping) else dict.fromkeys(terms, given)
        for target, metric in chosen.items():
            if target not in terms:
                raise unknown(f"target in `metrics[{name!r}]`", target, terms)
            if not (callable(metric) or (isinstance(metric, str) and metric in _NAMES)):
                raise unknown("metric", metric, _NAMES)
            function = partial(_accuracy, *terms[target]) if metric == "accuracy" else metric
            yield name if len(chosen) == 1 else f"{name}/{target}", target, function


def _by_name(metrics: Any) -> Mapping[str, Any]:
    if not metrics:
        return {}
    for name in (names := as_names(metrics)):
        if not isinstance(name, str):
            raise InputError(
                f"`metrics` is 'accuracy' or a dict of functions by name, such as {{'error': fn}}, "
                f"not {metrics!r}."
            )
        if name in _TAKEN:
            raise InputError(
                f"the history has a {name!r} of its own. Give the metric another name."
            )
    return metrics if isinstance(metrics, Mapping) else {name: name for name in names}


def _accuracy(loss: object, value: Value, output: Value, target: Value) -> Value:
    """The share of right choices, among the targets that the `loss` and its `value` count."""
    loss, kept = losses.unwrapped(loss), value.kept if isinstance(value, Mean) else None
    width = output.shape[-1] if output.ndim else 1
    is_binary = loss in (losses.binary_cross_entropy, losses.binary_cross_entropy_with_logits)
    if target.ndim < output.ndim and width != 1:
        hits = ops.argmax(output, axis=-1) == target
    elif loss in _OF_CLASSES or (isinstance(width, int) and width > 1 and not is_binary):
        hits = ops.argmax(output, axis=-1) == ops.argmax(target, axis=-1)
        kept = ops.all(kept, axis=-1) if kept is not None and kept.ndim > hits.ndim else kept
    else:
        hits = (output > _threshold(loss, output)) == (target > 0.5)
    return mean(ops.astype(hits, float), kept)


def _threshold(loss: object, output: Value) -> float:
    if loss is losses.binary_cross_entropy_with_logits:
        return 0
    if loss in (losses.binary_cross_entropy, *_OF_VALUES) or is_a(
        unmarked(output._node), "sigmoid"
    ):
        return 0.5
    raise InputError(
        "'accuracy' cannot tell from this loss whether the output is a logit or a probability. "
        "Write it out, as in `metrics={'accuracy': lambda y, t: gx.mean((y > 0) == (t > 0.5))}`."
    )
