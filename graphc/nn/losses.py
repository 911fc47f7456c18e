"""Losses. Each takes one example's output and target, and gives a scalar as PyTorch's does.

Pass options with `functools.partial`. With `ignore_nan`, targets that are NaN count for nothing.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from graphc import ops
from graphc.arguments import amount, within
from graphc.errors import InputError
from graphc.ir.elementwise import is_a
from graphc.ir.example import Checked, unmarked
from graphc.ir.leaves import Constant, as_node
from graphc.ir.node import Node, is_float
from graphc.nn import domains
from graphc.nn.loss_calls import recorded
from graphc.nn.means import Mean, mean, only
from graphc.tables import is_table
from graphc.tracing.blame import input_error
from graphc.value import Value, ValueLike, apply, asarray, describe

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber",
    "kl_div",
    "l1",
    "mse",
    "nll",
    "poisson_nll",
    "sse",
]

LABEL_CHECK = Checked("a class label", wrap=False)
_LEAST_VARIANCE = float(np.float32(1e-12))  # PyTorch rounds it so in every precision


@recorded
def mse(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """The mean squared difference."""
    output, target, kept = _known(output, target, ignore_nan)
    return mean((output - target) ** 2, kept)


@recorded
def sse(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """The sum of squared differences."""
    output, target, kept = _known(output, target, ignore_nan)
    squares = (output - target) ** 2
    total, counted = ops.sum(squares), only(kept, ops.ones(squares.shape))
    has_rows = squares.ndim and isinstance(squares._node.shape[0], Node)
    rows = ops.any(counted, axis=tuple(range(1, squares.ndim)) if has_rows else None)
    return Mean(total, total, ops.sum(rows), kept, is_even=kept is None)


@recorded
def l1(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """The mean absolute difference."""
    output, target, kept = _known(output, target, ignore_nan)
    return mean(ops.abs(output - target), kept)


@recorded
def huber(output: Value, target: Value, *, delta: float = 1.0, ignore_nan: bool = False) -> Value:
    """Half the squared difference up to `delta`, and linear beyond, averaged over elements."""
    if not amount("delta", delta):
        raise InputError("`delta` must be above 0. For no squared part, use `l1`.")
    output, target, kept = _known(output, target, ignore_nan)
    gap = output - target
    slope = ops.where(ops.abs(gap) < delta, gap, delta * ops.sign(gap))
    return mean(slope * (gap - 0.5 * slope), kept)


@recorded
def binary_cross_entropy(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """Of probabilities, averaged over elements. It and its slope stay finite at 0 and 1."""
    is_in_range = is_a(unmarked(asarray(output)._node), "sigmoid")
    output, target, kept = _known(output, target, ignore_nan)
    output = output if is_in_range else domains.BINARY_OUTPUTS.checked(output)
    target = domains.BINARY_TARGETS.checked(target)
    given = ops.stop_gradient(output)
    p = ops.minimum(ops.maximum(given, 0), 1)
    # Next to 0 and 1 a straight line gives the slope. Elsewhere the logs do, to every order.
    is_inside = p * (1 - p) > _LEAST_VARIANCE
    slope = ops.where(is_inside, 0, (p - target) / _LEAST_VARIANCE)
    p = ops.where(is_inside, output, p)
    log_p, log_q = ops.maximum(ops.log(p), -100), ops.maximum(ops.log1p(-p), -100)
    return mean((target - 1) * log_q - target * log_p + slope * (output - given), kept)


@recorded
def binary_cross_entropy_with_logits(
    output: Value, target: Value, *, pos_weight: ValueLike | None = None, ignore_nan: bool = False
) -> Value:
    """Of logits, averaged over elements. `pos_weight` scales the loss of positive targets."""
    output, target, kept = _known(output, target, ignore_nan)
    target = domains.BINARY_TARGETS.checked(target)
    positive = target if pos_weight is None else target * _positive_weights(output, pos_weight)
    terms = (target - 1) * ops.log_sigmoid(-output) - positive * ops.log_sigmoid(output)
    return mean(terms, kept)


@recorded
def poisson_nll(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """Of the logs of rates, against counts, averaged over elements."""
    output, target, kept = _known(output, target, ignore_nan)
    target = domains.COUNTS.checked(target)
    return mean(ops.exp(output) - target * _counted(target, output), kept)


@recorded
def cross_entropy(
    output: Value,
    target: Value,
    *,
    weight: ValueLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    ignore_nan: bool = False,
) -> Value:
    """`nll` of logits."""
    target, logs = asarray(target), ops.log_softmax(output)
    if target.ndim == logs.ndim:  # a row that counts for nothing may have no possible class
        logs = ops.where(output == -math.inf, -math.inf, logs)
    return nll(
        logs,
        target,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        ignore_nan=ignore_nan,
    )


@recorded
def nll(
    output: Value,
    target: Value,
    *,
    weight: ValueLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    ignore_nan: bool = False,
) -> Value:
    """Of log-probabilities over the last axis, averaged over the other axes.

    The target is probabilities or, with one axis fewer, class indices. `weight` has a number for
    each class, and the label `ignore_index` counts for nothing. `label_smoothing` is the share of
    the target that is spread evenly over the classes.
    """
    target, smoothing = asarray(target), within("label_smoothing", label_smoothing, 0, 1)
    if output.shape[-1:] == (1,):
        raise input_error(
            f"the output {describe(output)} has a single class on its last axis, so there is "
            "nothing to tell apart",
            "Give it an element for each class, or use `binary_cross_entropy_with_logits`",
        )
    scale = None if weight is None else _class_weights(output, weight)
    if scale is not None:
        output = scale * _counted(scale, output)
    if target.ndim == output.ndim:
        if ignore_index is not None:
            raise input_error(
                f"`ignore_index` is for class indices, but the target {describe(target)} holds "
                "probabilities",
                "Mark rows with NaN, and pass `ignore_nan=True`",
            )
        target, kept = _probabilities(output, target, ignore_nan)
        logs, weights = ops.sum(target * _counted(target, output), axis=-1), None
    else:
        label, kept = _labels(output, target, ignore_index, ignore_nan)
        is_label = ops.arange(output.shape[-1]) == label[..., None]
        logs = ops.sum(only(is_label, output), axis=-1)
        weights = None if scale is None else ops.sum(only(is_label, scale), axis=-1)
    if smoothing:
        logs = (1 - smoothing) * logs + smoothing * ops.mean(output, axis=-1)
    if kept is None and weights is None:
        return _once(output, -ops.mean(logs))
    return mean(-logs, kept, weights)


@recorded
def kl_div(output: Value, target: Value, *, ignore_nan: bool = False) -> Value:
    """Of log-probabilities from probabilities over the last axis, averaged over the other axes."""
    target, kept = _probabilities(output, asarray(target), ignore_nan)
    weight, log_target = ops.relu(target), ops.log(ops.where(target <= 0, 1, target))
    loss = mean(ops.sum(weight * (log_target - _counted(weight, output)), axis=-1), kept)
    return _once(output, loss) if kept is None else loss


def _once(output: Value, loss: Value) -> Value:
    """Where an example's ragged rows are its classes, its loss is one term of a mean by rows."""
    is_choice_of_row = output.ndim == 1 and isinstance(output._node.shape[0], Node)
    return Mean(loss, loss, ops.ones(()), None, is_even=True) if is_choice_of_row else loss


def _known(output: Value, target: Value, ignore_nan: bool) -> tuple[Value, Value, Value | None]:
    """Both, with 0 where a target is to be ignored, so that no NaN gets into the gradient."""
    output, target = asarray(output), asarray(target)
    kept = ~ops.isnan(target) if ignore_nan else None
    return only(kept, output), only(kept, target), kept


def _labels(
    output: Value, target: Value, ignore_index: int | None, ignore_nan: bool
) -> tuple[Value, Value | None]:
    """`target` as indices of the output's classes, and which of them count."""
    kept = ~ops.isnan(target) if ignore_nan else None
    if ignore_index is not None:
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral):
            raise InputError(f"`ignore_index` must be a whole number, not {ignore_index!r}.")
        kept = target != ignore_index if kept is None else kept & (target != ignore_index)
    target = only(kept, target)
    if is_float(target._node.dtype):
        target = domains.CLASS_INDICES.checked(target)
    classes = as_node(output._node.shape[-1])
    return apply(lambda index: LABEL_CHECK(index, classes), ops.astype(target, "int64")), kept


def _weights(name: str, given: ValueLike) -> Value:
    weights = asarray(given)
    if isinstance(op := weights._node.op, Constant):
        for number in op.array[~((op.array >= 0) & (op.array < math.inf))][:1].tolist():
            raise InputError(f"`{name}` must hold finite numbers of at least 0, not {number}.")
    return ops.astype(weights, float)


def _positive_weights(output: Value, pos_weight: ValueLike) -> Value:
    weights = _weights("pos_weight", pos_weight)
    sizes = zip(weights.shape[::-1], (*output.shape[::-1], *[1] * weights.ndim), strict=False)
    if any(size not in (1, own) for size, own in sizes):
        raise input_error(
            f"`pos_weight` is {describe(weights)}, but the output is {describe(output)}",
            "Give one number, or one for each of the output's last axis",
        )
    return weights


def _class_weights(output: Value, weight: Any) -> Value:
    is_unsorted = is_table(weight) and not weight.index.is_monotonic_increasing  # as `value_counts`
    if is_unsorted or isinstance(weight, Mapping):
        raise InputError(
            "`weight` goes by position, so its labels would not be read. Give its numbers in the "
            "order of the classes, as a list or with `.sort_index().to_numpy()`."
        )
    weights = _weights("weight", weight)
    if weights.shape != output.shape[-1:]:
        raise input_error(
            f"`weight` is {describe(weights)}, but the output is {describe(output)}",
            "Give one weight for each class",
        )
    return weights


def _probabilities(output: Value, target: Value, ignore_nan: bool) -> tuple[Value, Value | None]:
    """`target`, as those of the output's classes, and the rows that count: those with no NaN."""
    if target.shape[-1:] != output.shape[-1:]:
        raise input_error(
            f"the target {describe(target)} has no probability for each class of the output "
            f"{describe(output)}",
            "Class indices have no axis for the classes, and `kl_div` takes them as `gx.one_hot`",
        )
    kept = ~ops.any(ops.isnan(target), axis=-1) if ignore_nan else None
    target = target if kept is None else only(kept[..., None], target)
    return domains.PROBABILITIES.checked(target), kept


def _counted(weight: Value, log: Value) -> Value:
    """`log`, or 0 for the log of 0 where its `weight` is 0. A NaN stays NaN."""
    return ops.where((weight == 0) & (log == -math.inf), 0, log)


def unwrapped(loss: object) -> object:
    """The function to which `functools.partial` has given options."""
    return unwrapped(loss.func) if isinstance(loss, partial) else loss


BY_NAME: dict[str, Callable[[Value, Value], Value]] = {
    loss.__name__: loss
    for loss in (
        *(mse, sse, l1, binary_cross_entropy, poisson_nll, cross_entropy, nll, kl_div),
        *(huber, binary_cross_entropy_with_logits),
    )
}
