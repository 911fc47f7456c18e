"""Updates that are made during the backward product."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm.runtime import threads
from tests.llvm.models import normal, perceptron, torch_perceptron


def passes_over(net, weight, **options):
    lines = net.explain("schedule", loss="mse", minibatch_size=1, **options).splitlines()
    return sum(weight in line for line in lines)


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        ((2, 3, 2, 5), "float64"),
        ((3, 39, 150, 7), "float32"),  # several panels, and the last weight lies the other way
        ((3, 21, 70, 9, 64), "float64"),
        ((3, 101, 111, 7), "float32"),  # a short last group of columns
    ],
)
def test_learning_from_single_examples(isa, widths, dtype):
    net = perceptron(widths, dtype)
    assert passes_over(net, "2.weight") == passes_over(net, "4.weight") == 2
    x, y, reference = normal(4, widths[0]), normal(4, widths[-1]), torch_perceptron(net, widths)
    gx.testing.assert_equivalent(
        net, x, y, modes=["llvm"], reference=reference, optimizer=gx.SGD(0.1)
    )


def test_threads_share_a_large_weight(many_cores, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)
    widths = 3, 403, 411
    net = perceptron(widths, "float64")
    assert passes_over(net, "2.weight") == 2
    reference = torch_perceptron(net, widths)
    gx.testing.assert_equivalent(
        net, normal(4, 3), normal(4, 411), modes=["llvm"], reference=reference
    )


@pytest.mark.parametrize(
    "optimizer", [gx.SGD(0.1, momentum=0.9), gx.SGD(0.1, weight_decay=0.1), gx.Adam()]
)
def test_other_updates_keep_a_pass_of_their_own(optimizer):
    assert passes_over(perceptron((3, 20, 20)), "2.weight", optimizer=optimizer) == 3


class Tied(torch.nn.Module):
    """The weight is learned from its first use alone, and read backward for both."""

    def __init__(self, net):
        super().__init__()
        for name, array in net.state_dict().items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    def forward(self, x):
        hidden = torch.tanh(torch.tanh(x * self.gain) @ self.w.detach().T)
        return hidden @ self.w.T


def test_a_weight_changes_only_after_its_last_use():
    net = gx.Composition(dtype="float64")
    weight, gain = net.parameter("w", normal(9, 9) / 3), net.parameter("gain", normal(9))
    hidden = gx.tanh(gx.stop_gradient(weight) @ gx.tanh(net.input("x", 9) * gain))
    net.node("y", weight @ hidden)
    x, y = normal(3, 9), normal(3, 9, seed=1)
    report = gx.testing.assert_equivalent(net, x, y, modes=["llvm"], reference=Tied(net))
    assert "llvm" in report


def test_a_step_that_diverges_changes_nothing():
    widths = 3, 20, 20, 2
    net, x, y = perceptron(widths, "float64"), normal(2, 3), normal(2, 2)
    module = torch_perceptron(net, widths)
    first = [torch.tensor(array[0]).double() for array in (x, y)]
    torch.nn.functional.mse_loss(module(first[0]), first[1]).backward()
    y[1] = np.nan
    with pytest.raises(gx.DivergenceError):
        net.learn(x, y, optimizer=gx.SGD(0.1))
    for name, weight in module.named_parameters():
        expected = (weight - 0.1 * weight.grad).detach()
        np.testing.assert_allclose(net.state_dict()[name], expected, 1e-10)
