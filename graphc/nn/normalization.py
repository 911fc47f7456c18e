"""LayerNorm and BatchNorm, with PyTorch's arguments and weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphc import ops
from graphc.arguments import whole, within
from graphc.ir.example import Pool
from graphc.nn.layer import Layer
from graphc.nn.windows import image
from graphc.ops.arguments import as_tuple
from graphc.ops.reductions import centred, count
from graphc.tracing.scopes import require_top_level
from graphc.tracing.sizes import check_size
from graphc.value import Value, ValueLike, apply, asarray, promoted, retyped


class LayerNorm(Layer):
    """Scales the last axes, of `normalized_shape`, to mean 0 and variance 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        sizes = as_tuple(normalized_shape)
        self.normalized_shape = tuple(whole("normalized_shape", size) for size in sizes)
        check_size(self.normalized_shape)
        self.eps = within("eps", eps, 0, math.inf)
        self.elementwise_affine = elementwise_affine
        self._has_bias = bias and elementwise_affine

    def build(self) -> None:
        shape = self.normalized_shape
        self.weight = self.parameter("weight", np.ones(shape)) if self.elementwise_affine else None
        self.bias = self.parameter("bias", np.zeros(shape)) if self._has_bias else None

    def forward(self, x: ValueLike) -> Value:
        x = self._features(x, *self.normalized_shape)
        axes = range(-len(self.normalized_shape), 0)
        y = centred(x, axes) * (1 / ops.sqrt(ops.var(x, axes, keepdims=True) + self.eps))
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


class BatchNorm(Layer):
    """`BatchNorm1d` over the last axis. Its statistics cover the real rows of the minibatch.

    Under `run`, when frozen, and with fewer than two rows, it uses its running statistics. With
    `momentum=None` those are plain averages.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = whole("num_features", num_features)
        check_size((self.num_features,))
        self.eps = within("eps", eps, 0, math.inf)
        self.momentum = None if momentum is None else within("momentum", momentum, 0, 1)
        self.affine = affine
        self.track_running_stats = track_running_stats

    def build(self) -> None:
        zeros, ones = np.zeros(self.num_features), np.ones(self.num_features)
        self.weight = self.parameter("weight", ones) if self.affine else None
        self.bias = self.parameter("bias", zeros) if self.affine else None
        if self.track_running_stats:
            firsts = {"running_mean": zeros, "running_var": ones, "num_batches_tracked": 0}
            self.running_mean, self.running_var, self.num_batches_tracked = (
                self._home().state(self._qualified(name), first, resets=False)
                for name, first in firsts.items()
            )

    def forward(self, x: ValueLike) -> Value:
        (x,) = promoted(self._features(x, self.num_features), at_least="float")
        if self._is_frozen and self.track_running_stats:
            y = (x - self.running_mean) * self._scale(self.running_var)
            return y if self.bias is None else y + self.bias
        require_top_level("BatchNorm")
        axes = range(x.ndim - 1)
        rows = apply(Pool(), asarray(count(x, axes)))

        def pooled_mean(values: Value) -> Value:
            return apply(Pool(), ops.sum(values, axes)) / ops.maximum(rows, 1)

        def if_learning(fresh: Value, stored: ValueLike) -> Value:
            # Two choices, so that the outer one folds away and takes the pooling with it.
            return ops.where(ops.training(), ops.where(rows > 1, fresh, stored), stored)

        rough = ops.stop_gradient(pooled_mean(x))
        tracked = self.track_running_stats
        # x - mean is `offsets - rest`, where `rest` is what `rough` lost to rounding, and carries
        # the mean's gradient. With the two multiplied out, neither needs a pass over the rows.
        offsets = x - (if_learning(rough, self.running_mean) if tracked else rough)
        rest = pooled_mean(offsets)
        mean, variance = rough + rest, ops.relu(pooled_mean(offsets * offsets) - rest * rest)
        scale = self._scale(if_learning(variance, self.running_var) if tracked else variance)
        shift = if_learning(rest * scale, 0) if tracked else rest * scale
        y = offsets * scale + (-shift if self.bias is None else self.bias - shift)

        if tracked:
            steps = self.num_batches_tracked + 1
            rate = 1 / steps if self.momentum is None else self.momentum
            unbiased = variance * (rows / ops.maximum(rows - 1, 1))
            fresh = {
                self.running_mean: (1 - rate) * self.running_mean + rate * mean,
                self.running_var: (1 - rate) * self.running_var + rate * unbiased,
                self.num_batches_tracked: steps,
            }
            self._store({state: if_learning(new, state) for state, new in fresh.items()})
        return y

    def _scale(self, variance: Value) -> Value:
        return (1 if self.weight is None else self.weight) / ops.sqrt(variance + self.eps)

    def _store(self, changes: dict[Value, Value]) -> None:
        states = [state._node.operands[0] for state in changes]
        results = [retyped(new, state._node.dtype) for state, new in changes.items()]
        self._home().record(states, results, None)


class BatchNorm2d(BatchNorm):
    """`BatchNorm` of each channel of `[..., num_features, height, width]`."""

    def forward(self, x: ValueLike) -> Value:
        x = image(self, x, 2, self.num_features)
        *lead, channels, rows, columns = range(x.ndim)
        y = super().forward(ops.transpose(x, [*lead, rows, columns, channels]))
        return ops.transpose(y, [*lead, columns, channels, rows])
