"""Matrix products that are written as sums."""

import pytest
import torch

import graphc as gx
from tests.helpers import both, check


def against_weights(shape, fn, *inputs):
    """For `check`. `fn(module, weight, *values)` serves for both sides."""

    class Weighted(gx.nn.Layer):
        def build(self):
            self.weight = self.parameter("weight", self.rng.standard_normal(shape))

        def forward(self, *values):
            return fn(gx, self.weight, *values)

    module = torch.nn.ParameterDict({"weight": torch.zeros(shape)})
    return (
        lambda layer, *values: layer(*values),
        lambda module, *values: fn(torch, module.weight, *values),
        *inputs,
    ), lambda net: (net.add("layer", Weighted()), module)


PRODUCTS = {
    "rows": ((5, 7), lambda m, w, x: m.sum(w * x, axis=1), (7,)),
    "columns": ((7, 5), lambda m, w, x: m.mean(x[:, None] * w, axis=0), (7,)),
    "neighbouring axes": ((5, 3, 4), lambda m, w, x: m.sum(w * x, axis=(1, 2)), (3, 4)),
    "axes apart": ((3, 5, 4), lambda m, w, x: m.sum(w * x[:, None], axis=(0, 2)), (3, 4)),
    "a shared axis": ((5, 3, 4), lambda m, w, x: m.sum(w * x, axis=2, keepdims=True), (3, 4)),
    "ragged rows": ((5, 7), lambda m, w, x: m.sum(w * x[:, None], axis=2), ("t", 7)),
}
OTHER_SUMS = {
    "one weight for each term": ((7,), lambda m, w, x: m.sum(w * x), (7,)),
    "an axis of one factor": ((5, 7), lambda m, w, x: m.sum(w * x, axis=(0, 1)), (7,)),
    "a maximum": ((5, 7), lambda m, w, x: getattr(m, "amax", m.max)(w * x, axis=1), (7,)),
}


@pytest.mark.parametrize("name", PRODUCTS | OTHER_SUMS)
def test_values_and_gradients(mode, name):
    arguments, build = against_weights(*(PRODUCTS | OTHER_SUMS)[name])
    check(mode, *arguments, build=build)


@pytest.mark.parametrize("shapes", [[(5, 7), (4, 7)], [(5, 7), ("t", 7)], [(5, 0), (4, 0)]])
def test_both_factors_may_be_an_examples_own(mode, shapes):
    check(mode, *both(lambda a, b: (a * b[:, None]).sum(axis=2)), *shapes)


@pytest.mark.parametrize("name", PRODUCTS | OTHER_SUMS)
def test_only_a_sum_that_reuses_both_factors_becomes_a_product(name):
    (ours, _, shape), build = against_weights(*(PRODUCTS | OTHER_SUMS)[name])
    net = gx.Composition()
    net.node("y", ours(build(net)[0], net.input("x", shape)))
    assert ("contract" in net.explain("ir", minibatch_size=8)) == (name in PRODUCTS)
