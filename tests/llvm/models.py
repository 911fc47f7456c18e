"""Small models, each with the PyTorch computation that it must match."""

import itertools
from unittest import mock

import numpy as np
import torch

import graphc as gx
from graphc.llvm import backend
from graphc.llvm.plan.describe import describe
from graphc.llvm.plan.machine import INSTRUCTION_SETS
from graphc.llvm.runtime import jit

CPUS = {
    "x86-64": INSTRUCTION_SETS["sse2"],
    "haswell": INSTRUCTION_SETS["avx2"]._replace(cpu="haswell"),
    "skylake-avx512": INSTRUCTION_SETS["avx512"]._replace(cpu="skylake-avx512"),
    "znver5": INSTRUCTION_SETS["avx512"]._replace(cpu="znver5"),
    "arm": INSTRUCTION_SETS["neon"],
}


def plan_of(net, target=CPUS["haswell"], **options):
    """The `StepPlan` behind `explain`, whatever the host's CPU."""
    with (
        mock.patch.object(jit, "target", lambda: target),
        mock.patch.object(backend, "describe", lambda plan: plan),
    ):
        return net.explain("schedule", **options)


def schedule_of(net, **options):
    return describe(plan_of(net, **options))


def perceptron(widths, dtype="float32", activation=gx.tanh):
    net = gx.Composition(dtype=dtype)
    x = net.input("x", widths[0])
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        x = activation(net.add(str(2 * i), gx.nn.Linear(before, after))(x))
    net.node("y", x)
    return net


def torch_perceptron(net, widths, activation=torch.nn.Tanh):
    pairs = itertools.pairwise(widths)
    layers = [part for pair in pairs for part in (torch.nn.Linear(*pair), activation())]
    module = torch.nn.Sequential(*layers).double()
    module.load_state_dict({name: torch.tensor(w) for name, w in net.state_dict().items()})
    return module


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def pooled_sequences(features, width, dtype="float32"):
    """A product, batch norm, a recurrence and a ragged maximum."""
    net = gx.Composition(dtype=dtype)
    x = net.add("fc", gx.nn.Linear(features, width))(net.input("x", ("time", features)))
    x = net.add("norm", gx.nn.BatchNorm(width))(x)
    cell = net.add("cell", gx.nn.RNNCell(width, width))
    last, _ = gx.scan(lambda h, row: (cell(row, h), None), gx.zeros(width), x)
    net.node("y", last + gx.max(x, axis=0))
    return net


def trained_bits():
    """The losses and weights of two models that are large enough to use threads."""
    dense, ragged = perceptron((130, 150, 9)), pooled_sequences(8, 40)
    sequences = [normal(length, 8) for length in range(60)]
    losses = [
        dense.learn(normal(300, 130), normal(300, 9), minibatch_size=128).losses,
        ragged.learn(sequences, normal(60, 40), minibatch_size=60, epochs=2).losses,
    ]
    arrays = [*losses, *dense.state_dict().values(), *ragged.state_dict().values()]
    return b"".join(array.tobytes() for array in arrays)


class TorchPooledSequences(torch.nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.fc = torch.nn.Linear(features, width)
        self.norm = torch.nn.BatchNorm1d(width)
        self.cell = torch.nn.RNNCell(width, width)

    def forward(self, sequences):
        results = []
        for x in self.norm(self.fc(torch.cat(sequences))).split(list(map(len, sequences))):
            h = x.new_zeros(x.shape[1])
            for row in x:
                h = self.cell(row, h)
            results.append(h + x.amax(0) if len(x) else h)
        return torch.stack(results)


def learns_as_torch(net, inputs, targets, **options):
    """Against torch's own autograd. Raises if any loss or weight differs."""
    options = {"modes": ["torch-eager", "llvm"], "optimizer": gx.SGD(0.01), **options}
    return "llvm" in gx.testing.assert_equivalent(net, inputs, targets, **options)


HEADS = {"a": 3, "b": 1, "c": 3, "d": 9, "e": 3}


def heads(shape, dtype="float64"):
    net = gx.Composition(dtype=dtype)
    hidden = gx.tanh(net.add("fc", gx.nn.Linear(5, 37))(net.input("x", shape)))
    for name, width in HEADS.items():
        y = gx.tanh(net.add(f"to_{name}", gx.nn.Linear(37, width))(hidden))
        net.node(name, gx.sum(y, axis=0) if len(shape) > 1 else y)
    return net


def attention(width):
    net = gx.Composition()
    x = net.input("x", ("word", 3))
    q, k, v = (net.add(name, gx.nn.Linear(3, width))(x) for name in "qkv")
    net.node("y", gx.sum(gx.softmax(q @ k.T) @ v, axis=0))
    return net
