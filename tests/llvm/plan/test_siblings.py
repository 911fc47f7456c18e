"""Narrow layers that read one value, and so become one product."""

from unittest import mock

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm.plan import small_loops
from tests.llvm.eager import eager_to_combine
from tests.llvm.models import HEADS, heads, normal


@pytest.fixture(autouse=True)
def _eager():
    with eager_to_combine():
        yield


class TorchHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(5, 37)
        for name, width in HEADS.items():
            self.add_module(f"to_{name}", torch.nn.Linear(37, width))

    def forward(self, examples):
        hidden = [self.fc(torch.atleast_2d(x)).tanh() for x in examples]
        return {
            name: torch.stack([self.get_submodule(f"to_{name}")(h).tanh().sum(0) for h in hidden])
            for name in HEADS
        }


def targets(count, names=HEADS):
    return {name: normal(count, HEADS[name], seed=1) for name in names}


@pytest.mark.parametrize(("shape", "dtype"), [((5,), "float32"), (("time", 5), "float64")])
def test_they_learn_as_pytorch(isa, shape, dtype):
    x = normal(70, 5) if len(shape) == 1 else [normal(i % 4, 5, seed=i) for i in range(70)]
    net, options = heads(shape, dtype), {"minibatch_size": 60, "optimizer": gx.Adam(0.01)}
    assert "over [19]" in net.explain("schedule", loss="mse", **options)
    gx.testing.assert_equivalent(
        net, x, targets(70), modes=["llvm"], reference=TorchHeads(), **options
    )


def test_one_without_a_target_sends_nothing_back():
    net, x, wanted = heads((5,)), normal(60, 5), targets(60, "abcd")
    net.load_state_dict(net.state_dict() | {"to_e.weight": np.full((3, 37), np.inf)})
    module = TorchHeads().double()
    module.load_state_dict({name: torch.tensor(w) for name, w in net.state_dict().items()})
    outputs = module(torch.tensor(x).double())
    sum(((outputs[name] - torch.tensor(y)) ** 2).mean() for name, y in wanted.items()).backward()
    net.learn(x, wanted, minibatch_size=60, optimizer=gx.SGD(1.0), retain={"outputs": "epoch"})
    weight = module.fc.weight
    np.testing.assert_allclose(net.state_dict()["fc.weight"], (weight - weight.grad).detach(), 1e-9)


@mock.patch.object(small_loops, "_ROUND_OF_KERNELS", 0)  # or the loop would go row by row
def test_gates_are_joined_inside_a_loop():
    net = gx.Composition()
    keep, gate, offer = (net.parameter(x, normal(5, 5, seed=i) / 2) for i, x in enumerate("kgo"))

    def advance(h, x):
        return gx.sigmoid(h @ keep) * h + gx.sigmoid(h @ gate) * gx.tanh(h @ offer + x), None

    net.node("y", gx.scan(advance, gx.zeros(5), net.input("x", ("time", 5)))[0])
    assert "  for [~200, 15] over [5]" in net.explain("schedule", loss="mse", minibatch_size=200)
    x = [normal(length, 5, seed=length) for length in (3, 0, 5, 1)]
    modes = ["torch-eager", "llvm"]
    gx.testing.assert_equivalent(net, x, normal(4, 5), modes=modes, minibatch_size=200, epochs=2)
