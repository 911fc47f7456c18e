"""Torch's recurrent layers as scans.

Export would unroll them, which fixes the length and takes a time that grows with it. So each
layer and direction is traced as one op of our own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphc.control import scan
from graphc.importers.torch.examples import Site
from graphc.nn.recurrent import StepWeights
from graphc.value import Value

_STEPS: dict[str, Callable[..., Sequence[Value]]] = {
    "rnn_tanh": lambda weights, x, h: [weights.rnn(x, h, "tanh")],
    "rnn_relu": lambda weights, x, h: [weights.rnn(x, h, "relu")],
    "gru": lambda weights, x, h: [weights.gru(x, h)],
    "lstm": StepWeights.lstm,
}

torch.library.define(
    "graphc::recur",
    "(Tensor x, Tensor[] state, Tensor?[] weights, str kind, bool reverse) -> Tensor[]",
)


def _results(x: Tensor, state: Sequence[Tensor], *_: object) -> list[Tensor]:
    """The outputs, with time first as in `x`, and then each part of the last state."""
    outputs = x.new_empty(x.shape[0], *state[0].shape)
    return [outputs, *(part.new_empty(part.shape) for part in state)]


torch.library.register_fake("graphc::recur", _results)


def _layers(
    kind: str,
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Stands for `torch.lstm` and its like."""
    firsts = [hx] if isinstance(hx, Tensor) else hx
    directions = [False, True] if bidirectional else [False]
    share = len(weights) // (layers * len(directions))
    x = x.transpose(0, 1) if batch_first else x
    lasts: list[list[Tensor]] = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        both = []
        for reverse in directions:
            row = len(lasts)
            own: list[Tensor | None] = [*weights[row * share : (row + 1) * share]]
            own[2:2] = [] if has_biases else [None, None]
            state = [part[row] for part in firsts]
            outputs, *last = torch.ops.graphc.recur(x, state, own, kind, reverse)
            both.append(outputs)
            lasts.append([part[None] for part in last])
        x = torch.cat(both, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


SUBSTITUTES = {getattr(torch, kind): partial(_layers, kind) for kind in _STEPS}


def recur(
    site: Site, x: Value, state: Sequence[Value], weights: Any, kind: str, reverse: bool
) -> list[Value]:
    site.within_examples([0, 2])

    def step(state: Sequence[Value], row: Value) -> tuple[list[Value], Value]:
        new = [*_STEPS[kind](StepWeights(*weights), row, *state)]
        return new, new[0]

    last, outputs = scan(step, [*state], x, reverse=reverse)
    return [outputs, *last]
