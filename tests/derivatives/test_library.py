"""Ops, layers and losses that shape their own gradients must still have the right higher ones."""

import pytest
import torch
import torch.nn.functional as F

import graphc as gx
from graphc.nn import losses
from tests.derivatives.test_against_torch import Torch
from tests.helpers import check

CASES = {
    "softmax": (gx.softmax, lambda x: x.softmax(0)),
    "log_softmax": (gx.log_softmax, lambda x: x.log_softmax(0)),
    "logsumexp": (gx.logsumexp, lambda x: x.logsumexp(0)),
    "var": (gx.var, lambda x: x.var(correction=0)),
    "softplus": (gx.softplus, F.softplus),
    "gelu": (gx.gelu, F.gelu),
    "elu": (gx.elu, F.elu),
    "log_sigmoid": (gx.log_sigmoid, F.logsigmoid),
    "log_ndtr": (gx.log_ndtr, torch.special.log_ndtr),
    "logaddexp": (lambda x: gx.logaddexp(x, x[::-1]), lambda x: x.logaddexp(x.flip(0))),
    "power": (lambda x: (x * x + 1) ** x[::-1], lambda x: (x * x + 1) ** x.flip(0)),
    "slogdet": (
        lambda x: gx.linalg.slogdet(gx.sin(gx.outer(x, x[::-1] + 2)[:2, :2])).logabsdet,
        lambda x: torch.sin(x.outer(x.flip(0) + 2)[:2, :2]).det().abs().log(),
    ),
    "binary_cross_entropy": (
        lambda x: losses.binary_cross_entropy(gx.sigmoid(x[0]), gx.sigmoid(x[1])),
        lambda x: -x[1].sigmoid() * F.logsigmoid(x[0]) - (-x[1]).sigmoid() * F.logsigmoid(-x[0]),
    ),
    "cross_entropy": (
        lambda x: losses.cross_entropy(x, gx.softmax(x[::-1])),
        lambda x: F.cross_entropy(x, x.flip(0).softmax(0)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_second_and_third_derivatives(name):
    ours, theirs = CASES[name]
    check(
        "numpy",
        lambda x: gx.hessian(gx.sum(gx.sin(ours(x))), x),
        lambda x: Torch.hessian(theirs(x).sin().sum(), x),
        (3,),
    )


def test_binary_cross_entropy_has_no_nan_at_0_and_1():
    net = gx.Composition(dtype="float64")
    p, target = net.input("p", ()), net.input("target", ())
    net.node("bend", gx.hessian(losses.binary_cross_entropy(p, target), p))
    data = {"p": [0, 1, 0, 1, 0.5], "target": [0, 0, 1, 1, 1]}
    assert net.run(data, execution_mode="numpy")["bend"].tolist() == [0, 0, 0, 0, 4]
