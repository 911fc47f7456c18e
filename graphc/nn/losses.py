"""Losses. Each takes one example's output and target, and gives a scalar as PyTorch's does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphc import ops
from graphc.ir.example import Checked
from graphc.ir.leaves import as_node
from graphc.value import Value, apply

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
    p = ops.stop_gradient(output)
    log_p, log_q = ops.maximum(ops.log(p), -100), ops.maximum(ops.log1p(-p), -100)
    slope = ops.stop_gradient((p - target) / ops.maximum(p * (1 - p), _LEAST_VARIANCE))
    return ops.mean((target - 1) * log_q - target * log_p + slope * (output - p))


def poisson_nll(output: Value, target: Value) -> Value:
    """Of the logs of rates, against counts, averaged over elements."""
    return ops.mean(ops.exp(output) - target * output)


def cross_entropy(output: Value, target: Value) -> Value:
    """`nll` of logits."""
    return nll(ops.log_softmax(output), target)


def nll(output: Value, target: Value) -> Value:
    """Of log-probabilities over the last axis, averaged over the other axes.

    The target is probabilities or, with one axis fewer, class indices.
    """
    if target.ndim == output.ndim:
        return -ops.mean(ops.sum(target * output, axis=-1))
    classes = as_node(output._node.shape[-1])
    label = apply(lambda index: LABEL_CHECK(index, classes), ops.astype(target, "int64"))
    is_label = ops.arange(output.shape[-1]) == label[..., None]
    return -ops.mean(ops.sum(ops.where(is_label, output, 0), axis=-1))


def kl_div(output: Value, target: Value) -> Value:
    """Of log-probabilities from probabilities over the last axis, averaged over the other axes."""
    terms = ops.where(target == 0, 0, target * (ops.log(target) - output))
    return ops.mean(ops.sum(terms, axis=-1))


BY_NAME: dict[str, Callable[[Value, Value], Value]] = {
    loss.__name__: loss
    for loss in (mse, sse, l1, binary_cross_entropy, poisson_nll, cross_entropy, nll, kl_div)
}
