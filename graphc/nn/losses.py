"""Losses. Each takes one example's output and target, and gives a scalar as PyTorch's does."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from graphc import ops
from graphc.ir.elementwise import is_a
from graphc.ir.example import Checked, unmarked
from graphc.ir.leaves import as_node
from graphc.ir.node import is_float
from graphc.nn import domains
from graphc.tracing.blame import input_error
from graphc.value import Value, apply, asarray, describe

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "kl_div",
    "l1",
    "mse",
    "nll",
    "poisson_nll",
    "sse",
]

LABEL_CHECK = Checked("a class label", wrap=False)
_LEAST_VARIANCE = float(np.float32(1e-12))  # PyTorch rounds it so in every precision


def mse(output: Value, target: Value) -> Value:
    """The mean squared difference."""
    return ops.mean((output - target) ** 2)


def sse(output: Value, target: Value) -> Value:
    """The sum of squared differences."""
    return ops.sum((output - target) ** 2)


def l1(output: Value, target: Value) -> Value:
    """The mean absolute difference."""
    return ops.mean(ops.abs(output - target))


def binary_cross_entropy(output: Value, target: Value) -> Value:
    """Of probabilities, averaged over elements. It and its slope stay finite at 0 and 1."""
    output = asarray(output)
    if not is_a(unmarked(output._node), "sigmoid"):
        output = domains.BINARY_OUTPUTS.checked(output)
    target = domains.BINARY_TARGETS.checked(asarray(target))
    given = ops.stop_gradient(output)
    p = ops.minimum(ops.maximum(given, 0), 1)
    # Next to 0 and 1 a straight line gives the slope. Elsewhere the logs do, to every order.
    is_inside = p * (1 - p) > _LEAST_VARIANCE
    slope = ops.where(is_inside, 0, (p - target) / _LEAST_VARIANCE)
    p = ops.where(is_inside, output, p)
    log_p, log_q = ops.maximum(ops.log(p), -100), ops.maximum(ops.log1p(-p), -100)
    return ops.mean((target - 1) * log_q - target * log_p + slope * (output - given))


def poisson_nll(output: Value, target: Value) -> Value:
    """Of the logs of rates, against counts, averaged over elements."""
    target = domains.COUNTS.checked(asarray(target))
    return ops.mean(ops.exp(output) - target * _counted(target, output))


def cross_entropy(output: Value, target: Value) -> Value:
    """`nll` of logits."""
    target, logs = asarray(target), ops.log_softmax(output)
    if target.ndim == logs.ndim:  # a row that counts for nothing may have no possible class
        logs = ops.where(output == -math.inf, -math.inf, logs)
    return nll(logs, target)


def nll(output: Value, target: Value) -> Value:
    """Of log-probabilities over the last axis, averaged over the other axes.

    The target is probabilities or, with one axis fewer, class indices.
    """
    target = asarray(target)
    if output.shape[-1:] == (1,):
        raise input_error(
            f"the output {describe(output)} has a single class on its last axis, so there is "
            "nothing to tell apart",
            "Give it an element for each class, or pass the one logit through `gx.sigmoid` and "
            "use `binary_cross_entropy`",
        )
    if target.ndim == output.ndim:
        target = _probabilities(output, target)
        return -ops.mean(ops.sum(target * _counted(target, output), axis=-1))
    if is_float(target._node.dtype):
        target = domains.CLASS_INDICES.checked(target)
    classes = as_node(output._node.shape[-1])
    label = apply(lambda index: LABEL_CHECK(index, classes), ops.astype(target, "int64"))
    is_label = ops.arange(output.shape[-1]) == label[..., None]
    return -ops.mean(ops.sum(ops.where(is_label, output, 0), axis=-1))


def kl_div(output: Value, target: Value) -> Value:
    """Of log-probabilities from probabilities over the last axis, averaged over the other axes."""
    target = _probabilities(output, asarray(target))
    weight, log_target = ops.relu(target), ops.log(ops.where(target <= 0, 1, target))
    return ops.mean(ops.sum(weight * (log_target - _counted(weight, output)), axis=-1))


def _probabilities(output: Value, target: Value) -> Value:
    """`target`, as those of the output's classes."""
    if target.shape[-1:] != output.shape[-1:]:
        raise input_error(
            f"the target {describe(target)} has no probability for each class of the output "
            f"{describe(output)}",
            "Class indices have no axis for the classes, and `kl_div` takes them as `gx.one_hot`",
        )
    return domains.PROBABILITIES.checked(target)


def _counted(weight: Value, log: Value) -> Value:
    """`log`, or 0 for the log of 0 where its `weight` is 0. A NaN stays NaN."""
    return ops.where((weight == 0) & (log == -math.inf), 0, log)


BY_NAME: dict[str, Callable[[Value, Value], Value]] = {
    loss.__name__: loss
    for loss in (mse, sse, l1, binary_cross_entropy, poisson_nll, cross_entropy, nll, kl_div)
}
