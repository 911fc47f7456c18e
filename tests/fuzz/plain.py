"""Runs a composition's source on NumPy arrays, one example at a time, with nothing of graphc's.

The modes share the front end, batching and the passes. This shares none of them.
"""

import math
from types import SimpleNamespace

import numpy as np
from scipy import special, stats

from tests.fuzz.attention import plain_attention

UNSUPPORTED = {"noise", "layer", "may fail"}


def _or_when_empty(reduction, otherwise):
    def reduce(x, axis=None, keepdims=False):
        if np.size(x):
            return reduction(x, axis=axis, keepdims=keepdims)
        dtype = reduction(np.ones(1, x.dtype)).dtype
        return np.full(np.sum(x, axis, keepdims=keepdims).shape, otherwise, dtype)

    return reduce


def _shifted(x, axis):
    return x - np.max(x, axis, keepdims=True, initial=-np.inf)


def _logsumexp(x, axis, keepdims):
    return np.logaddexp.reduce(x, axis, keepdims=keepdims, initial=-np.inf)


def _softmax(x, axis=-1):
    return np.exp(_shifted(x, axis)) / np.exp(_shifted(x, axis)).sum(axis, keepdims=True)


def _erf(x):
    return np.vectorize(math.erf, otypes=[float])(x)[()]


def _gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + _erf(x / math.sqrt(2))) / 2


def _astype(x, dtype):
    if dtype == "int64":
        x = np.where(np.abs(x) < 2.0**63, x, -(2.0**63)) if x.dtype.kind == "f" else x
    return np.asarray(x).astype(dtype)


def _scan(fn, carry, xs, reverse=False):
    _, model = fn(carry, np.zeros(xs.shape[1:], xs.dtype)) if not len(xs) else (None, None)
    ys = [None] * len(xs)
    for row in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[row] = fn(carry, xs[row])
        model = ys[row]
    return carry, None if model is None else _stacked(ys, model)


def _stacked(rows, model):
    return np.stack(rows) if rows else np.zeros((0, *model.shape), model.dtype)


def _while_loop(cond, body, carry, max_steps):
    steps = 0
    while steps < max_steps and cond(carry):
        carry, steps = body(carry), steps + 1
    return carry, np.int64(steps)


def _fold(fn, xs, children, empty):
    states = []
    for x, row in zip(xs, children, strict=True):
        found = [states[child] if child >= 0 else empty for child in row]
        states.append(fn(x, tuple(map(np.stack, zip(*found, strict=True)))))
    return tuple(_stacked([state[i] for state in states], part) for i, part in enumerate(empty))


def _argsort(x, axis, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.lexsort([-x if x.dtype.kind == "f" else ~x, x == x], axis)


def _by_segment(reduction):
    def reduce(x, index, size):
        return _stacked([reduction(x[index == k], 0) for k in range(size)], x.sum(0))

    return reduce


def _segment_softmax(x, index, size):
    result = np.empty_like(x)
    for k in range(size):
        result[index == k] = _softmax(x[index == k], 0)
    return result


class _At:
    def __init__(self, x):
        self._x = np.array(x)

    def __getitem__(self, key):
        self._key = key
        return self

    def add(self, values):
        np.add.at(self._x, self._key, np.broadcast_to(values, self._x[self._key].shape))
        return self._x

    def set(self, values):
        self._x[self._key] = values
        return self._x


_AS_IN_NUMPY = """abs all any arange asarray broadcast_to clip concat cos exp expand_dims log log1p
maximum minimum ones ones_like outer reshape sign sin sqrt square squeeze stack sum tanh transpose
where zeros ceil expm1 floor isfinite isnan linalg logaddexp round cumsum einsum pad sort
take_along_axis"""

_OPS = SimpleNamespace(
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: _or_when_empty(getattr(np, name), 0) for name in ("mean", "var", "max", "min")},
    **{name: _or_when_empty(getattr(np, name), -1) for name in ("argmax", "argmin")},
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    relu=lambda x: np.maximum(x, 0),
    leaky_relu=lambda x: np.where(x > 0, x, 0.01 * x),
    softplus=lambda x: np.where(x > 20, x, np.logaddexp(x, 0)),
    erf=_erf,
    argsort=_argsort,
    segment_sum=_by_segment(np.sum),
    segment_mean=_by_segment(_or_when_empty(np.mean, 0)),
    segment_max=_by_segment(_or_when_empty(np.max, 0)),
    segment_softmax=_segment_softmax,
    ops=SimpleNamespace(At=_At),
    stats=stats,
    lgamma=special.gammaln,
    log_ndtr=special.log_ndtr,
    log_sigmoid=special.log_expit,
    silu=lambda x: x * special.expit(x),
    elu=lambda x: np.where(x > 0, x, np.expm1(x)),
    gelu=_gelu,
    softmax=_softmax,
    scaled_dot_product_attention=plain_attention,
    log_softmax=lambda x, axis: _shifted(x, axis) - _logsumexp(_shifted(x, axis), axis, True),
    logsumexp=_logsumexp,
    astype=_astype,
    stop_gradient=lambda x: x,
    one_hot=lambda x, classes: np.eye(classes)[x],
    length=lambda x, axis=0: np.int64(x.shape[axis]),
    scan=_scan,
    while_loop=_while_loop,
    fold=_fold,
    cond=lambda pred, if_true, if_false: if_true() if pred else if_false(),
)


class _Example:
    """Stands for the composition. It reads `before`, and its updates change `after`."""

    def __init__(self, inputs, before, after):
        self._inputs, self._before, self._after = inputs, before, after
        self._states, self.nodes = {}, {}

    def input(self, name, shape, dtype=None):
        return self._inputs[name]

    def parameter(self, name, array, trainable=True):
        return self._before[name]

    def state(self, name, array):
        self._states[id(self._before[name])] = name
        return self._before[name]

    def update(self, states, fn, value):
        names = [self._states[id(state)] for state in states]
        new = fn(tuple(self._after[name] for name in names), value)
        self._after.update(zip(names, map(np.array, new), strict=True))

    def node(self, name, value):
        self.nodes[name] = value


def run(case, inputs, variables):
    """Each node's value for each example, and the variables afterwards."""
    examples, after = [], dict(variables)
    for number in range(case.examples):
        if number % case.options["minibatch_size"] == 0:
            before = dict(after)
        example = _Example({name: xs[number] for name, xs in inputs.items()}, before, after)
        with np.errstate(all="ignore"):
            examples.append(case.compose(_OPS, example).nodes)
    return {name: [nodes[name] for nodes in examples] for name in examples[0]}, after
