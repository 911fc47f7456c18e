"""PsyNeuLink's functions without a memory, by the formulas of its Python mode.

A rule takes the function's variable, and then the parameters that it follows, by their names in
PsyNeuLink. A parameter that is itself a function arrives as one that can be called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import psyneulink as pnl
from psyneulink.core.globals.keywords import MAX, MIN

from graphc import ops, random
from graphc.importers.psyneulink.components import Unsupported
from graphc.importers.psyneulink.traced import Signal as S
from graphc.importers.psyneulink.traced import Traced, array, is_ragged, sigmoid, value_of
from graphc.nn.memory import softmax_beyond

Rule: TypeAlias = Callable[..., Any]

_EPSILON = np.finfo(float).eps


def chosen(table: dict[Any, Any], key: Any, what: str) -> Any:
    if key not in table:
        raise Unsupported(f"the {what} {key!r} is not supported")
    return table[key]


def _by_item(x: S, rule: Callable[[S], S], per_item: bool = True) -> S:
    return (
        array([rule(item) for item in x]) if per_item and (x.ndim > 1 or is_ragged(x)) else rule(x)
    )


def _linear(x: S, slope: S, intercept: S, scale: S, offset: S) -> S:
    return scale * (x * slope + intercept) + offset


def _exponential(x: S, rate: S, bias: S, scale: S, offset: S) -> S:
    return scale * np.exp(rate * x + bias) + offset


def _logistic(x: S, gain: S, bias: S, x_0: S, scale: S, offset: S) -> S:
    return scale * sigmoid(gain * (x + (bias - x_0))) + offset


def _tanh(x: S, gain: S, bias: S, x_0: S, scale: S, offset: S) -> S:
    return scale * np.tanh(gain * (x + (bias - x_0)) + offset)


def _relu(x: S, gain: S, bias: S, leak: S, scale: S, offset: S) -> S:
    z = gain * (x - bias)
    leaks = isinstance(leak, Traced) or np.any(leak)
    return scale * np.maximum(z, leak * z if leaks else 0.0) + offset


def _gaussian(x: S, standard_deviation: S, bias: S, scale: S, offset: S) -> S:
    bell = np.exp(-((x - bias) ** 2) / (2 * standard_deviation**2))
    return scale * bell / np.sqrt(2 * np.pi * standard_deviation) + offset


def _gaussian_distort(x: S, variance: S, bias: S, scale: S, offset: S) -> S:
    return scale * (x + bias + variance * Traced(random.normal(x.shape))) + offset


def _binomial_distort(x: S, p: S) -> S:
    return x * np.where(Traced(random.uniform(len(x))) < p, 0.0, 1.0)


def _dropout(x: S, p: S) -> S:
    def drop(item: S) -> S:
        kept = np.where(
            Traced(random.uniform(item.shape)) < p, 0.0, 1 / np.maximum(1 - p, _EPSILON)
        )
        return np.where(array(ops.training()), item * kept, item)

    return _by_item(x, drop)


def _normalize(x: S, eps: S, per_item: bool) -> S:
    # The floor comes before the root, whose slope at 0 is infinite.
    return _by_item(x, lambda v: v / np.sqrt(np.maximum(np.sum(v * v), eps**2)), per_item)


def _places(x: S) -> S:
    return np.arange(x.size).reshape(x.shape)


_TIES: dict[str, Rule] = {
    pnl.ALL: lambda tied: tied,
    pnl.FIRST: lambda tied: _places(tied) == np.argmax(np.where(tied, 1, 0)),
    pnl.LAST: lambda tied: _places(tied) == np.max(np.where(tied, _places(tied), 0)),
    pnl.RANDOM: lambda tied: (
        _places(tied) == np.argmax(np.where(tied, array(random.uniform(tied.shape)), -1))
    ),
}


def _one_hot(x: S, mode: str, direction: str, abs_val: bool, indicator: bool, tie: str) -> S:
    if mode in (pnl.PROB, pnl.PROB_INDICATOR):
        values, shares = x
        passed = np.sum(np.where(np.cumsum(shares) <= Traced(random.uniform()), 1, 0))
        is_drawn = _places(values) == np.minimum(passed, values.size - 1)
        drawn = np.where(is_drawn, values if mode == pnl.PROB else 1.0, 0.0)
        return np.where(np.any(shares != 0), drawn, values)
    if mode != pnl.DETERMINISTIC:  # the name says it all, as in ARG_MIN_ABS_INDICATOR
        words = mode.upper().split("_")
        direction, tie = (
            MIN if "MIN" in words else MAX,
            pnl.FIRST if "ARG" in words else pnl.ALL,
        )
        abs_val, indicator = "ABS" in words, "INDICATOR" in words
    x = abs(x) if abs_val else x
    extreme = np.max(x) if direction == MAX else np.min(x)
    return np.where(chosen(_TIES, tie, "tie")(x == extreme), 1.0 if indicator else x, 0.0)


def softmax(x: S, gain: S, mask_threshold: S, output: str) -> S:
    scores: Any = value_of((gain * x).ravel())
    if mask_threshold is None:
        shares = Traced(ops.softmax(scores)).reshape(x.shape)
    else:
        threshold: Any = value_of(array(mask_threshold).item())
        shares = Traced(softmax_beyond(scores, threshold)).reshape(x.shape)
    if output == pnl.ALL:
        return shares
    is_drawn = output in (pnl.PROB, pnl.PROB_INDICATOR)
    return _one_hot((x, shares) if is_drawn else shares, output, MAX, False, False, pnl.ALL)


def _softmax(
    x: S,
    gain: S,
    mask_threshold: S,
    output: str,
    per_item: bool,
    adapt_scale: S,
    adapt_base: S,
    adapt_entropy_weighting: S,
) -> S:
    if isinstance(gain, str):
        entropy = -np.sum(sigmoid(x) * np.log(sigmoid(x)))
        gain = adapt_scale * (
            adapt_base + np.log(len(x)) * adapt_entropy_weighting * np.log(entropy)
        )
    return _by_item(x, lambda item: softmax(item, gain, mask_threshold, output), per_item)


def _concatenate(x: S, scale: S, offset: S) -> S:
    return np.hstack(list(x)) * scale + offset


def _rearrange(x: S, arrangement: Any, scale: S, offset: S) -> S:
    x = np.atleast_2d(x)
    groups = [range(len(x))] if arrangement is None else arrangement
    items = [np.hstack([x[int(i)] for i in np.ravel(group)]) for group in groups]
    return array(items) * scale + offset


def _cross_entropy_terms(x: S, axis: int) -> S:
    return x[0] * np.log(np.where((x[0] == 0) & (x[1] == 0), 1.0, x[1]))


_OPERATIONS: dict[str, Rule] = {
    pnl.SUM: np.sum,
    pnl.PRODUCT: np.prod,
    pnl.CROSS_ENTROPY: _cross_entropy_terms,
}


def _combined(x: S, axis: int, weights: S, exponents: S, operation: str) -> S:
    x = x if exponents is None else x**exponents
    x = x if weights is None else x * weights
    return chosen(_OPERATIONS, operation, "operation")(np.atleast_2d(x) if axis else x, axis=axis)


def _linear_combination(x: S, weights: S, exponents: S, operation: str, scale: S, offset: S) -> S:
    y = x if x.ndim < 2 else _combined(x, 0, weights, exponents, operation)
    scale, offset = (
        array(z) for z in (1 if scale is None else scale, 0 if offset is None else offset)
    )
    return y * (scale.item() if scale.size == 1 else scale) + (
        offset.item() if offset.size == 1 else offset
    )


def _reduce(x: S, weights: S, exponents: S, operation: str, scale: S, offset: S) -> S:
    return _combined(x, 1, weights, exponents, operation) * scale + offset


def _combine_means(x: S, weights: S, exponents: S, operation: str, scale: S, offset: S) -> S:
    means = array([np.mean(item) for item in x])
    return _combined(means, 0, weights, exponents, operation) * scale + offset


def product(x: S, matrix: S) -> S:
    """A matrix with more than two axes takes up all of `x`'s."""
    if matrix.ndim <= 2:
        return _by_item(x, lambda item: product(item, matrix)) if x.ndim > 1 else x @ matrix
    return (x.ravel() @ matrix.reshape(x.size, -1)).reshape(matrix.shape[x.ndim :])


def _matrix_transform(x: S, matrix: S, operation: str, normalize: bool) -> S:
    if operation == pnl.L0:
        gaps = abs(x - matrix)
        return np.sum(1 - gaps / _or(np.sum(gaps), 1.0) if normalize else gaps, axis=0)
    if normalize:
        norms = np.sqrt(np.sum(matrix * matrix, axis=0))
        x, matrix = x / _or(np.linalg.norm(x), 1.0), matrix / np.where(np.any(norms != 0), norms, 1)
    return product(x, matrix)


def _prediction_error(x: S, gamma: S) -> S:
    sample, reward = x
    return np.concatenate([np.zeros(1), reward[1:] + gamma.item() * sample[1:] - sample[:-1]])


def _or(x: S, otherwise: float) -> S:
    return np.where(x == 0, otherwise, x)


def _unlikeness(a: S, b: S) -> S:
    return 1 - abs(np.sum(a * b) / _or(np.sqrt(np.sum(a * a) * np.sum(b * b)), _EPSILON))


_METRICS: dict[str, tuple[Rule, int]] = {
    pnl.MAX_ABS_DIFF: (lambda a, b: np.max(abs(a - b)), 0),
    pnl.DIFFERENCE: (lambda a, b: np.sum(abs(a - b)), 1),
    pnl.NORMED_L0_SIMILARITY: (lambda a, b: 1 - np.sum(abs(a - b)) / 4, 1),
    pnl.DOT_PRODUCT: (np.dot, 1),
    pnl.EUCLIDEAN: (lambda a, b: np.linalg.norm(a - b), 1),
    pnl.COSINE: (_unlikeness, 0),
    pnl.COSINE_SIMILARITY: (_unlikeness, 0),
    pnl.CORRELATION: (lambda a, b: _unlikeness(a - np.mean(a), b - np.mean(b)), 0),
    pnl.CROSS_ENTROPY: (lambda a, b: -np.sum(_or(a, _EPSILON) * np.log(_or(b, _EPSILON))), 1),
    pnl.ENERGY: (lambda a, b: -np.sum(a * b) / 2, 2),
}
"""Each distance, and the power of the length by which `normalize` divides it."""


def _distance(x: S, metric: str, normalize: bool) -> S:
    a, b = (np.hstack(list(v)) if is_ragged(v) else np.ravel(v) for v in (x[0], x[1]))
    rule, power = chosen(_METRICS, metric, "metric")
    return rule(a, b) / (len(a) ** power if normalize else 1)


def _stability(x: S, matrix: S, metric_fct: Rule, transfer_fct: Rule | None) -> S:
    x = np.atleast_1d(np.squeeze(x))
    received = (array(matrix) * (1 - np.eye(len(x)))) @ x
    return metric_fct(array([x, transfer_fct(received) if transfer_fct else received]))


FUNCTIONS: dict[type, Rule] = {
    pnl.Identity: lambda x: x,
    pnl.Linear: _linear,
    pnl.Exponential: _exponential,
    pnl.Logistic: _logistic,
    pnl.Tanh: _tanh,
    pnl.ReLU: _relu,
    pnl.Gaussian: _gaussian,
    pnl.GaussianDistort: _gaussian_distort,
    pnl.BinomialDistort: _binomial_distort,
    pnl.Dropout: _dropout,
    pnl.Normalize: _normalize,
    pnl.SoftMax: _softmax,
    pnl.TransferWithCosts: lambda x, transfer_fct: transfer_fct(x),
    pnl.OneHot: _one_hot,
    pnl.Concatenate: _concatenate,
    pnl.Rearrange: _rearrange,
    pnl.LinearCombination: _linear_combination,
    pnl.Reduce: _reduce,
    pnl.CombineMeans: _combine_means,
    pnl.MatrixTransform: _matrix_transform,
    pnl.PredictionErrorDeltaFunction: _prediction_error,
    pnl.Distance: _distance,
    **dict.fromkeys((pnl.Stability, pnl.Energy, pnl.Entropy), _stability),
}
