"""Families of fixed-shape models, each beside the same model in plain PyTorch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import graphc as gx
from tests.helpers import Module

COUNT = 37


class Case(NamedTuple):
    net: gx.Composition
    reference: nn.Module
    inputs: dict
    targets: dict
    options: dict


def classifier(dtype):
    net, rng = gx.Composition(dtype=dtype), np.random.default_rng(0)
    fc1, fc2 = net.add("fc1", gx.nn.Linear(13, 19)), net.add("fc2", gx.nn.Linear(19, 5))
    net.node("logits", fc2(net.node("hidden", gx.relu(fc1(net.input("x", 13))))))

    def forward(self, x):
        hidden = self.fc1(x).relu()
        return {"hidden": hidden, "logits": self.fc2(hidden)}

    return Case(
        net,
        Module(forward, fc1=nn.Linear(13, 19), fc2=nn.Linear(19, 5)),
        {"x": rng.standard_normal((COUNT, 13))},
        {"logits": rng.integers(0, 5, COUNT)},
        {"loss": "cross_entropy", "optimizer": gx.SGD(0.02, momentum=0.9), "shuffle": True},
    )


def branching(dtype):
    """Two inputs, three targets, a skip, a layer used twice and a frozen weight."""
    net, rng = gx.Composition(dtype=dtype), np.random.default_rng(1)
    sizes = {"mix": (7, 6), "twice": (6, 6), "flags": (6, 3), "level": (6, 1)}
    layers = {name: net.add(name, gx.nn.Linear(*size)) for name, size in sizes.items()}
    frozen = net.parameter("frozen", rng.standard_normal((4, 6)), trainable=False)
    a, b = net.input("a", 4), net.input("b", 3)
    first = gx.tanh(layers["mix"](gx.concat([a, b])) + a @ frozen)
    code = net.node("code", first + layers["twice"](gx.gelu(layers["twice"](first))))
    net.node("on", gx.sigmoid(layers["flags"](code)))
    net.node("count", layers["level"](code))

    def forward(self, a, b):
        first = torch.tanh(self.mix(torch.cat([a, b], 1)) + a @ self.frozen)
        code = first + self.twice(F.gelu(self.twice(first)))
        return {"code": code, "on": self.flags(code).sigmoid(), "count": self.level(code)}

    parts = {name: nn.Linear(*size) for name, size in sizes.items()}
    return Case(
        net,
        Module(forward, frozen=nn.Parameter(torch.zeros(4, 6)), **parts),
        {"a": rng.standard_normal((COUNT, 4)), "b": rng.standard_normal((COUNT, 3))},
        {
            "code": rng.standard_normal((COUNT, 6)),
            "on": rng.random((COUNT, 3)) < 0.5,
            "count": rng.poisson(2, COUNT),
        },
        {
            "loss": {"code": "mse", "on": "binary_cross_entropy", "count": "poisson_nll"},
            "optimizer": gx.Adam(0.01, weight_decay=0.01, rates={"twice": 0.003}),
            "max_grad_norm": 1.5,
        },
    )


def attending(dtype):
    """Embeddings, self-attention over a fixed length and layer norm."""
    net, rng = gx.Composition(dtype=dtype), np.random.default_rng(2)
    x = net.add("table", gx.nn.Embedding(11, 8))(net.input("words", 5, dtype="int64"))
    query = net.add("query", gx.nn.Linear(8, 8))(x)
    mixed = net.add("norm", gx.nn.LayerNorm(8))(x + gx.softmax(query @ x.T / 3) @ x)
    net.node("tags", gx.log_softmax(net.add("out", gx.nn.Linear(8, 3))(mixed)))

    def forward(self, words):
        x = self.table(words)
        mixed = self.norm(x + (self.query(x) @ x.mT / 3).softmax(-1) @ x)
        return self.out(mixed).log_softmax(-1)

    parts = {"table": nn.Embedding(11, 8), "query": nn.Linear(8, 8), "norm": nn.LayerNorm(8)}
    return Case(
        net,
        Module(forward, out=nn.Linear(8, 3), **parts),
        {"words": rng.integers(0, 11, (COUNT, 5))},
        {"tags": rng.integers(0, 3, (COUNT, 5))},
        {"loss": "nll", "optimizer": gx.AdamW(0.01), "reduction": "sum"},
    )


FAMILIES = [classifier, branching, attending]


def check(case, **options):
    options = {"reference": case.reference, **case.options, **options}
    return gx.testing.assert_equivalent(case.net, case.inputs, case.targets, **options)
