"""Recurrent networks, as in PyTorch: cells that take one step, and layers that scan a sequence."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from graphc import ops
from graphc.arguments import whole, within
from graphc.control import scan
from graphc.errors import InputError
from graphc.nn.basic import Dropout
from graphc.nn.layer import Layer
from graphc.ops.products import linear
from graphc.tracing.blame import shape_error
from graphc.value import Value, ValueLike, asarray, describe


class StepWeights(NamedTuple):
    """The weights of one step, and the step of each kind of network."""

    weight_ih: Value
    weight_hh: Value
    bias_ih: Value | None = None
    bias_hh: Value | None = None
    weight_hr: Value | None = None

    def _summed(self, x: Value, h: Value) -> Value:
        """All that does not depend on `h` is added first, so that it can leave the loop."""
        total = linear(x, self.weight_ih)
        if self.bias_ih is not None and self.bias_hh is not None:
            total = total + (self.bias_ih + self.bias_hh)
        return total + linear(h, self.weight_hh)

    def rnn(self, x: Value, h: Value, nonlinearity: str) -> Value:
        return (ops.tanh if nonlinearity == "tanh" else ops.relu)(self._summed(x, h))

    def gru(self, x: Value, h: Value) -> Value:
        inputs, memory = linear(x, self.weight_ih), linear(h, self.weight_hh)
        if self.bias_ih is not None and self.bias_hh is not None:
            inputs, memory = inputs + self.bias_ih, memory + self.bias_hh
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _split(inputs, 3), _split(memory, 3)
        new = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        return new + ops.sigmoid(x_keep + h_keep) * (h - new)

    def lstm(self, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        enter, keep, new, show = _split(self._summed(x, h), 4)
        c = ops.sigmoid(keep) * c + ops.sigmoid(enter) * ops.tanh(new)
        h = ops.sigmoid(show) * ops.tanh(c)
        return h if self.weight_hr is None else linear(h, self.weight_hr), c


def _split(gates: Value, count: int) -> list[Value]:
    size = gates.shape[-1] // count
    return [gates[..., i * size : (i + 1) * size] for i in range(count)]


def _nonlinearity(name: str) -> str:
    if name not in ("tanh", "relu"):
        raise InputError(f'`nonlinearity` is "tanh" or "relu", not {name!r}.')
    return name


def _pair(layer: Layer, hx: Any) -> tuple[ValueLike | None, ValueLike | None]:
    if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
        raise shape_error(
            f"the state of an {type(layer).__name__} is a pair", "Call it as `layer(x, (h, c))`"
        )
    h, c = hx or (None, None)
    return h, c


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

    def _input(self, x: ValueLike) -> Value:
        return self._features(x, self.input_size)

    @property
    def _step(self) -> StepWeights:
        return StepWeights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class RNNCell(_Cell):
    """`cell(x, h) -> h`. `h` defaults to zeros."""

    _gates = 1

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = _nonlinearity(nonlinearity)

    def forward(self, x: ValueLike, hx: ValueLike | None = None) -> Value:
        return self._step.rnn(self._input(x), self._hidden(hx), self.nonlinearity)


class GRUCell(_Cell):
    """`cell(x, h) -> h`. `h` defaults to zeros."""

    _gates = 3

    def forward(self, x: ValueLike, hx: ValueLike | None = None) -> Value:
        return self._step.gru(self._input(x), self._hidden(hx))


class LSTMCell(_Cell):
    """`cell(x, (h, c)) -> (h, c)`. Both default to zeros."""

    _gates = 4

    def forward(
        self, x: ValueLike, hx: tuple[ValueLike, ValueLike] | None = None
    ) -> tuple[Value, Value]:
        return self._step.lstm(self._input(x), *map(self._hidden, _pair(self, hx)))


class _Recurrent(Layer):
    """A scan for each layer and direction. An example has no axis for `batch_first` to move."""

    _gates: ClassVar[int]
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.input_size = whole("input_size", input_size)
        self.hidden_size = whole("hidden_size", hidden_size, 1)
        self.num_layers = whole("num_layers", num_layers, 1)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = within("dropout", dropout, 0, 1)

    def _step(self, weights: StepWeights, x: Value, *state: Value) -> tuple[Value, ...]:
        """The next state, which starts with the output."""
        raise NotImplementedError

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        rows, width = self._gates * self.hidden_size, self.proj_size or self.hidden_size
        inputs = width * len(self._directions) if layer else self.input_size
        return {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, width),
            **({"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}),
            **({"weight_hr": (width, self.hidden_size)} if self.proj_size else {}),
        }

    def build(self) -> None:
        for layer in range(self.num_layers):
            for direction in self._directions:
                for kind, shape in self._shapes(layer).items():
                    name = f"{kind}_l{layer}{direction}"
                    setattr(
                        self, name, self.parameter(name, self._uniform(self.hidden_size, *shape))
                    )

    def _initial(self, given: ValueLike | None, width: int) -> list[Value]:
        """A part of the state, for each layer and direction."""
        count = self.num_layers * len(self._directions)
        if given is None:
            return [ops.zeros(width)] * count
        if (state := asarray(given)).shape != (count, width):
            raise shape_error(
                f"{type(self).__name__} `{self._added_as}` starts from a state of "
                f"[{count}, {width}], not {describe(state)}",
                "It needs a row for each layer and direction; `h[None]` makes one",
            )
        return list(state)

    def _run(self, x: ValueLike, *initial: list[Value]) -> list[Value]:
        """The outputs of the last layer, then each part of the last states."""
        x = self._features(x, self.input_size)
        if x.ndim != 2:
            raise shape_error(
                f"{type(self).__name__} `{self._added_as}` takes [length, {self.input_size}], "
                f"not {describe(x)}",
                "Shapes describe one example, which is one sequence",
            )
        starts, lasts = zip(*initial, strict=True), []
        for layer in range(self.num_layers):
            x = Dropout(self.dropout)(x) if layer else x
            both = [self._scan(layer, direction, next(starts), x) for direction in self._directions]
            lasts += [last for last, _ in both]
            x = ops.concat([outputs for _, outputs in both], axis=1)
        return [x, *map(ops.stack, zip(*lasts, strict=True))]

    def _scan(self, layer: int, direction: str, start: Any, xs: Value) -> tuple[Any, Value]:
        named = {kind: getattr(self, f"{kind}_l{layer}{direction}") for kind in self._shapes(layer)}

        def step(state: tuple[Value, ...], x: Value) -> tuple[tuple[Value, ...], Value]:
            state = self._step(StepWeights(**named), x, *state)
            return state, state[0]

        return scan(step, start, xs, reverse=bool(direction))

    def forward(self, x: ValueLike, hx: Any = None) -> tuple[Value, Any]:
        outputs, h = self._run(x, self._initial(hx, self.hidden_size))
        return outputs, h


class RNN(_Recurrent):
    """`layer(x, h) -> (outputs, h)` along the first axis of `x`, which may be ragged.

    `h` has a row for each layer and direction, and defaults to zeros.
    """

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )
        self.nonlinearity = _nonlinearity(nonlinearity)

    def _step(self, weights: StepWeights, x: Value, *state: Value) -> tuple[Value, ...]:
        return (weights.rnn(x, state[0], self.nonlinearity),)


class GRU(_Recurrent):
    """`layer(x, h) -> (outputs, h)`, with shapes as in `RNN`."""

    _gates = 3

    def _step(self, weights: StepWeights, x: Value, *state: Value) -> tuple[Value, ...]:
        return (weights.gru(x, *state),)


class LSTM(_Recurrent):
    """`layer(x, (h, c)) -> (outputs, (h, c))`, with shapes as in `RNN`. `proj_size` narrows `h`."""

    _gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )
        self.proj_size = whole("proj_size", proj_size)
        if proj_size >= hidden_size:
            raise InputError(f"`proj_size` must be below `hidden_size`, not {proj_size}.")

    def _step(self, weights: StepWeights, x: Value, *state: Value) -> tuple[Value, ...]:
        return weights.lstm(x, *state)

    def forward(self, x: ValueLike, hx: Any = None) -> tuple[Value, tuple[Value, Value]]:
        widths = self.proj_size or self.hidden_size, self.hidden_size
        outputs, h, c = self._run(x, *map(self._initial, _pair(self, hx), widths))
        return outputs, (h, c)
