"""One step of a recurrent network, as in PyTorch. `gx.scan` runs a cell along a sequence."""

from __future__ import annotations

from typing import ClassVar

from graphc import ops
from graphc.arguments import whole
from graphc.errors import InputError
from graphc.nn.layer import Layer
from graphc.ops.products import linear
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike


class _Cell(Layer):
    _gates: ClassVar[int]

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size = whole("input_size", input_size)
        self.hidden_size = whole("hidden_size", hidden_size)
        self.bias = bias

    def build(self) -> None:
        def weights(name: str, *columns: int) -> Value:
            rows = self._gates * self.hidden_size
            return self.parameter(name, self._uniform(self.hidden_size, rows, *columns))

        self.weight_ih = weights("weight_ih", self.input_size)
        self.weight_hh = weights("weight_hh", self.hidden_size)
        self.bias_ih = weights("bias_ih") if self.bias else None
        self.bias_hh = weights("bias_hh") if self.bias else None

    def _hidden(self, h: ValueLike | None) -> Value:
        return ops.zeros(self.hidden_size) if h is None else self._features(h, self.hidden_size)

    def _from_input(self, x: ValueLike) -> Value:
        return linear(self._features(x, self.input_size), self.weight_ih)

    def _summed(self, x: ValueLike, h: ValueLike | None) -> Value:
        """All that does not depend on `h` is added first, so that it can leave the loop."""
        total = self._from_input(x)
        if self.bias_ih is not None and self.bias_hh is not None:
            total = total + (self.bias_ih + self.bias_hh)
        return total + linear(self._hidden(h), self.weight_hh)

    def _split(self, gates: Value) -> list[Value]:
        size = self.hidden_size
        return [gates[..., i * size : (i + 1) * size] for i in range(self._gates)]


class RNNCell(_Cell):
    """`cell(x, h) -> h`. `h` defaults to zeros."""

    _gates = 1

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if nonlinearity not in ("tanh", "relu"):
            raise InputError(f'`nonlinearity` is "tanh" or "relu", not {nonlinearity!r}.')
        self.nonlinearity = nonlinearity

    def forward(self, x: ValueLike, hx: ValueLike | None = None) -> Value:
        return (ops.tanh if self.nonlinearity == "tanh" else ops.relu)(self._summed(x, hx))


class GRUCell(_Cell):
    """`cell(x, h) -> h`. `h` defaults to zeros."""

    _gates = 3

    def forward(self, x: ValueLike, hx: ValueLike | None = None) -> Value:
        h = self._hidden(hx)
        inputs, memory = self._from_input(x), linear(h, self.weight_hh)
        if self.bias_ih is not None and self.bias_hh is not None:
            inputs, memory = inputs + self.bias_ih, memory + self.bias_hh
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = map(self._split, (inputs, memory))
        new = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        return new + ops.sigmoid(x_keep + h_keep) * (h - new)


class LSTMCell(_Cell):
    """`cell(x, (h, c)) -> (h, c)`. Both default to zeros."""

    _gates = 4

    def forward(
        self, x: ValueLike, hx: tuple[ValueLike, ValueLike] | None = None
    ) -> tuple[Value, Value]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise shape_error("the state of an LSTMCell is a pair", "Call it as `cell(x, (h, c))`")
        h, c = hx or (None, None)
        enter, keep, new, show = self._split(self._summed(x, h))
        c = ops.sigmoid(keep) * self._hidden(c) + ops.sigmoid(enter) * ops.tanh(new)
        return ops.sigmoid(show) * ops.tanh(c), c
