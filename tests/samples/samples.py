"""The models and the data behind the stored samples."""

import numpy as np
import torch

import graphc as gx

_rng = np.random.default_rng(0)
X, Y, WEIGHT = (_rng.normal(size=shape) for shape in [(4, 3), (4, 2), (2, 3)])
SEQUENCES = [_rng.normal(size=(length, 3)) for length in (2, 0, 3, 1)]
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1},
    "Adam": {"lr": 0.1, "amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"lr": 0.1, "betas": (0.8, 0.9)},
}

INPUTS = {
    "words": [_rng.integers(5, size=length) for length in (3, 1, 2, 4, 2, 2)],
    "children": [np.array([[-1], [0], [1], [2]])[:length] for length in (3, 1, 2, 4, 2, 2)],
    "x": _rng.normal(size=(6, 3)),
    "flag": np.arange(6) % 2 == 0,
}
TARGETS = {"y": _rng.normal(size=(6, 2)), "logits": _rng.integers(5, size=6)}
LESSON = {"loss": {"y": "mse", "logits": "cross_entropy"}, "minibatch_size": 3, "shuffle": True}


def linear():
    """Takes `X` to `Y`."""
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", WEIGHT) @ net.input("x", 3))
    return net


def running_sum():
    """Takes `SEQUENCES` to sequences."""
    net = gx.Composition(dtype="float64")
    rows = net.input("x", ("t", 3)) @ net.parameter("w", WEIGHT).T
    net.node("y", gx.scan(lambda total, row: (total + row,) * 2, gx.zeros(2), rows)[1])
    return net


def stateful():
    net = gx.Composition(dtype="float64")
    x, total = net.input("x", 3), net.state("total", np.ones(3))
    net.update(total, lambda total, x: total + x, x)
    net.node("y", net.add("norm", gx.nn.BatchNorm(3))(x) + total)
    return net


class _Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


def tied():
    torch.manual_seed(0)
    return gx.from_torch(_Tied().double(), torch.tensor(X))


def everything():
    """Takes `INPUTS` to `TARGETS`, by most of what a file can hold."""
    inner = gx.Composition(dtype="float64", seed=1)
    inner.node("h", gx.gelu(inner.add("fc", gx.nn.Linear(3, 2))(inner.input("x", 3))))

    defaults = {"retain": {"losses": "trial"}, "sync": {"values": "epoch"}}
    net = gx.Composition(dtype="float64", seed=2**63 + 5, **defaults)
    words, children = net.input("words", ("t",), "int64"), net.input("children", ("t", 1), "int64")
    x, flag = net.input("x", 3), net.input("flag", (), "bool")
    table = net.add("table", gx.nn.Embedding(5, 2, padding_idx=0))
    rows = net.add("drop", gx.nn.Dropout(0.25))(net.add("norm", gx.nn.BatchNorm(2))(table(words)))
    cell = net.add("cell", gx.nn.LSTMCell(2, 2))
    (h, _), _ = gx.scan(lambda c, row: (cell(row, c), None), (gx.zeros(2),) * 2, rows, reverse=True)
    tree = gx.fold(lambda row, below: gx.tanh(row + gx.sum(below, 0)), rows, children, gx.zeros(2))
    attended = net.node("attended ✓", gx.softmax(rows @ tree.T) @ tree)
    context = net.add("inner", inner)(x=x)["h"] + net.add("fixed", gx.nn.Linear(3, 2).freeze())(x)
    context = gx.cond(flag, lambda: context * [1.0, -2.0], lambda: gx.sin(context))
    small, _ = gx.while_loop(lambda c: gx.max(abs(c)) > 0.2, lambda c: c / 2, context, max_steps=6)
    memory = net.add("em", gx.nn.EpisodicMemory(4, {"key": 2}, {"key": 1}, decay=0.1))
    seen = net.state("seen", 0)
    net.update(seen, lambda seen: seen + 1)
    y = h + attended[-1] + small + memory(key=h)["key"] + gx.random.normal(2) / (seen + 1)
    net.node("logits", net.node("y", y) @ table.weight.T)
    net.outputs = ["y", "logits", "attended ✓"]
    return net
