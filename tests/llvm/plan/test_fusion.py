"""Reductions over the same rows, which share a pass where their inputs allow."""

import numpy as np
import pytest

import graphc as gx
from tests.llvm.models import normal


def passes(net, **options):
    lines = net.explain("schedule", **options).splitlines()
    return sum("over" in line and "input:x" in line for line in lines)


def two_sums(second):
    """The first is read, and so closed, before the second is met."""
    net = gx.Composition(dtype="float64")
    x = net.input("x", (3000, 5))
    peak = gx.max(gx.tanh(gx.sum(x, axis=0)))
    net.node("y", peak + gx.sum(second(x, peak), axis=0))
    return net


@pytest.mark.parametrize(
    ("second", "count"), [(lambda x, peak: x * x, 1), (lambda x, peak: (x - peak) ** 2, 2)]
)
def test_a_sum_joins_an_earlier_one_unless_it_needs_it(isa, second, count):
    net, x = two_sums(second), normal(3000, 5).astype(np.float64) / 100
    assert passes(net, minibatch_size=1) == count
    peak = np.tanh(x.sum(0)).max()
    np.testing.assert_allclose(net.run_one(x)["y"], peak + second(x, peak).sum(0), 1e-12)


def test_batch_norm_sums_its_rows_twice_forward_and_once_backward():
    net = gx.Composition()
    net.node("y", net.add("norm", gx.nn.BatchNorm(8))(net.input("x", ("time", 8))))
    lines = net.explain("schedule", loss="mse", minibatch_size=64).splitlines()
    assert sum(", 8] over" in line and "input:x" in line for line in lines) == 3
