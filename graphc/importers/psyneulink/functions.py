"""PsyNeuLink's transfer functions, by the formulas of its `run`.

Its PyTorch mode, in which it trains, drops or misplaces some of their parameters. Each function
here has a test for when that changes the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import psyneulink as pnl

from graphc import ops
from graphc.importers.psyneulink.components import Component, Settings
from graphc.ir.node import Array
from graphc.nn.memory import softmax_beyond
from graphc.value import Value

Parameter: TypeAlias = float | Array


def _scaled(x: Value, factor: Parameter) -> Value:
    return x if np.all(factor == 1) else x * factor


def _shifted(x: Value, term: Parameter) -> Value:
    return x + term if np.any(term) else x


class _Linear(NamedTuple):
    slope: Parameter
    intercept: Parameter
    scale: Parameter
    offset: Parameter

    def __call__(self, x: Value) -> Value:
        y = _shifted(_scaled(x, self.slope), self.intercept)
        return _shifted(_scaled(y, self.scale), self.offset)

    def disagreement(self) -> str | None:
        return None


class _Logistic(NamedTuple):
    gain: Parameter
    bias: Parameter
    x_0: Parameter
    scale: Parameter
    offset: Parameter

    def __call__(self, x: Value) -> Value:
        y = ops.sigmoid(_scaled(_shifted(x, self.bias - self.x_0), self.gain))
        return _shifted(_scaled(y, self.scale), self.offset)

    def disagreement(self) -> str | None:
        return "drops Logistic's x_0" if np.any(self.x_0) else None


class _Tanh(NamedTuple):
    gain: Parameter
    bias: Parameter
    x_0: Parameter
    scale: Parameter
    offset: Parameter

    def __call__(self, x: Value) -> Value:
        z = _scaled(_shifted(x, self.bias - self.x_0), self.gain)
        return _scaled(ops.tanh(_shifted(z, self.offset)), self.scale)

    def disagreement(self) -> str | None:
        differs = np.any((self.bias != self.x_0) | (self.offset != 0) | (self.scale != 1))
        return "drops Tanh's bias, x_0, offset and scale" if differs else None


class _ReLU(NamedTuple):
    gain: Parameter
    bias: Parameter
    leak: Parameter
    scale: Parameter
    offset: Parameter

    def __call__(self, x: Value) -> Value:
        z = _scaled(_shifted(x, -self.bias), self.gain)
        y = ops.maximum(z, z * self.leak if np.any(self.leak) else 0.0)
        return _shifted(_scaled(y, self.scale), self.offset)

    def disagreement(self) -> str | None:
        if np.any((self.scale != 1) | (self.offset != 0)):
            return "drops ReLU's scale and offset"
        if np.any((self.leak * self.gain != self.leak) | (self.gain < 0) | (self.leak > 1)):
            return "applies ReLU's gain above the bias only, and its leak below"
        return None


def _is_first_maximum(x: Value) -> Value:
    return ops.equal(ops.arange(x.shape[0]), ops.argmax(x))


CHOICES: dict[str, Callable[[Value], Value]] = {
    pnl.ALL: lambda p: p,
    pnl.ARG_MAX: lambda p: ops.where(_is_first_maximum(p), p, 0.0),
    pnl.ARG_MAX_INDICATOR: lambda p: ops.where(_is_first_maximum(p), 1.0, 0.0),
    pnl.MAX_VAL: lambda p: ops.where(p == ops.max(p), p, 0.0),
    pnl.MAX_INDICATOR: lambda p: ops.where(p == ops.max(p), 1.0, 0.0),
}


class SoftMax(NamedTuple):
    gain: float
    mask_threshold: float | None
    output: str

    @classmethod
    def of(cls, gain: Any, mask_threshold: Any, output: str) -> SoftMax:
        threshold = None if mask_threshold is None else np.asarray(mask_threshold).item()
        return cls(np.asarray(gain).item(), threshold, output)

    def __call__(self, x: Value) -> Value:
        z = _scaled(x, self.gain)
        if self.mask_threshold is None:
            return CHOICES[self.output](ops.softmax(z))
        return CHOICES[self.output](softmax_beyond(z, self.mask_threshold))

    def disagreement(self) -> str | None:
        return None


Transfer: TypeAlias = _Linear | _Logistic | _Tanh | _ReLU | SoftMax

ELEMENTWISE: dict[type, type[_Linear | _Logistic | _Tanh | _ReLU]] = {
    pnl.Linear: _Linear,
    pnl.Logistic: _Logistic,
    pnl.Tanh: _Tanh,
    pnl.ReLU: _ReLU,
}


def transfer_function(mechanism: Component, port: int, settings: Settings) -> Transfer:
    """What a mechanism does to the value of one of its input ports."""
    function = mechanism.function
    if type(function) is pnl.SoftMax:
        return SoftMax.of(*(settings.get(function, name) for name in SoftMax._fields))
    kind = ELEMENTWISE[type(function)]

    def parameter(name: str) -> Parameter:
        # PsyNeuLink broadcasts a parameter against all the ports at once.
        spread = mechanism.defaults.variable * 0.0 + settings.get(function, name)
        row = np.asarray(spread[port], np.float64)
        return float(row[0]) if np.all(row == row[0]) else row

    return kind(*map(parameter, kind._fields))
