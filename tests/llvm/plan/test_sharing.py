"""Kernels that threads share."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.llvm.models import normal, perceptron, schedule_of, torch_perceptron


def test_stores_that_may_collide_are_never_shared():
    net = gx.Composition()
    weight, table = net.parameter("w", normal(256, 784)), net.parameter("t", np.zeros(5))
    picked = table[net.input("i", 256, "int64")] * gx.stop_gradient(weight)[:, 0]
    net.node("y", gx.tanh(weight @ net.input("x", 784)) + picked)
    lines = schedule_of(net, loss="mse", minibatch_size=1).splitlines()
    assert {"threads" in line for line in lines if ": scatter" in line} == {False}


def test_a_weight_may_also_meet_no_rows():
    net = gx.Composition(dtype="float64")
    weight = net.parameter("w", normal(784, 256) / 28)
    nothing = gx.sum(gx.tanh(net.input("none", (0, 784)) @ weight), axis=0)
    net.node("y", gx.tanh(net.input("x", 784) @ weight) + nothing)
    inputs = {"x": normal(3, 784), "none": np.zeros((3, 0, 784))}
    assert "llvm" in gx.testing.assert_equivalent(net, inputs, normal(3, 256), modes=["llvm"])


@pytest.mark.parametrize(("width", "size"), [(67, 3), (150, 2), (256, 1)])
def test_a_few_examples_learn_as_pytorch(three_threads, width, size):
    widths = (784, width, 10)
    net, x, y = perceptron(widths, "float64"), normal(7, 784), normal(7, 10)
    module = torch_perceptron(net, widths)
    options = {"optimizer": gx.Adam(0.01), "minibatch_size": size, "modes": ["llvm"]}
    assert "llvm" in gx.testing.assert_equivalent(net, x, y, reference=module, **options)


@pytest.mark.parametrize(("width", "size"), [(37, 24), (53, 70), (75, 20), (150, 140)])
def test_shared_panels_learn_as_pytorch(isa, three_threads, width, size):
    widths, count = (784, width, 10), 2 * size + 3
    net, x, y = perceptron(widths), np.maximum(normal(count, 784), 0), normal(count, 10)
    module = torch_perceptron(net, widths)
    options = {"optimizer": gx.SGD(0.01), "minibatch_size": size, "modes": ["llvm"]}
    assert "llvm" in gx.testing.assert_equivalent(net, x, y, reference=module, **options)


def test_blocks_cover_any_number_of_rows(isa, three_threads):
    net = perceptron((784, 37))
    x, module = normal(300, 784), torch_perceptron(net, (784, 37))
    expected = module(torch.tensor(x).double()).detach().numpy()
    for rest in (1, 5, 61, 107, 149):
        found = net.run(x[: 150 + rest], minibatch_size=150)["y"]
        np.testing.assert_allclose(found, expected[: 150 + rest], atol=1e-5)
