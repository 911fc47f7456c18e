"""`net.jacobian`, against autograd on one example at a time."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.derivatives.test_against_torch import Torch
from tests.helpers import close, rows

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((4, 3)), RNG.standard_normal((2, 3))


def dense():
    net = gx.Composition(dtype="float64")
    h = net.node("h", gx.tanh(net.parameter("w", W) @ net.input("x", 3)))
    net.node("y", gx.outer(h, h * net.parameter("gain", 2.0, trainable=False)))
    return net


def test_by_an_input_a_node_and_parameters(mode):
    found = dense().jacobian(X, "y", ["x", "h", "w", "gain"], execution_mode=mode)
    for i, example in enumerate(X):
        x, w, gain = (torch.tensor(np.array(v), requires_grad=True) for v in (example, W, 2.0))
        h = torch.tanh(w @ x)
        for name, variable in {"x": x, "h": h, "w": w, "gain": gain}.items():
            close(found[name][i], Torch.jacobian(torch.outer(h, h * gain), variable))


def test_one_name_gives_an_array_even_of_zeros_or_of_no_examples():
    net = dense()
    close(net.jacobian(X, "h", "gain", execution_mode="numpy"), np.zeros((4, 2)))
    close(net.jacobian(X, "h", "h", execution_mode="numpy"), np.eye(2) * np.ones((4, 1, 1)))
    assert net.jacobian(X, "y", []) == {}
    assert net.jacobian(X[:0], "y", "x", execution_mode="numpy").shape == (0, 2, 2, 3)


def test_ragged_axes(mode):
    def outputs(m, w, xs):
        last, hs = m.scan(lambda h, x: (m.tanh(h + w @ x),) * 2, w[:, 0], xs)
        return {"last": last, "hs": hs[1:]}

    net, data = gx.Composition(dtype="float64"), [X[:3], X[:0], X[3:], X]
    for name, value in outputs(gx, net.parameter("w", W), net.input("xs", ("t", 3))).items():
        net.node(name, value)
    for node, wrt in [("hs", "xs"), ("last", "xs"), ("hs", "w")][: 1 if mode == "llvm" else 3]:
        found = net.jacobian(data, node, wrt, execution_mode=mode)
        assert isinstance(found, gx.Ragged if wrt == "w" else list)
        for ours, example in zip(rows(found), data, strict=True):
            w, xs = (torch.tensor(v, requires_grad=True) for v in (W, example))
            close(ours, Torch.jacobian(outputs(Torch, w, xs)[node], w if wrt == "w" else xs))


def test_it_sees_the_noise_and_states_of_the_next_run_and_changes_neither():
    net = gx.Composition(dtype="float64")
    x, total = net.input("x", 3), net.state("total", np.ones(3))
    net.update(total, lambda old, x: old + x, x)
    dropped = net.add("dropout", gx.nn.Dropout(0.5))(x)
    net.node("y", gx.sum(dropped * net.node("factor", total * gx.random.normal(3))))
    found = net.jacobian(X, "y", ["x", "total"], execution_mode="numpy")
    pinned = net.jacobian(X, "y", "x", seed=5, execution_mode="numpy")
    close(net.state_dict()["total"], np.ones(3))
    factors = net.run(X, outputs="factor", execution_mode="numpy")["factor"]
    close(found["x"], factors)
    close(found["total"] * (1 + X.cumsum(0) - X), factors * X)
    net.reset_state()
    close(pinned, net.run(X, outputs="factor", seed=5, execution_mode="numpy")["factor"])


def test_a_frozen_weight_has_a_derivative():
    class Holder(gx.nn.Layer):
        def build(self):
            self.part = self.add("part", dense().select("x", "h"))

        def forward(self, x):
            return self.part(x)["h"]

    net = gx.Composition(dtype="float64")
    net.node("y", gx.sum(net.add("frozen", Holder().freeze())(net.input("x", 3))))
    expected = (1 - np.tanh(X @ W.T) ** 2)[:, :, None] * X[:, None]
    close(net.jacobian(X, "y", "frozen.part.w", execution_mode="numpy"), expected)


def test_bad_names_are_refused():
    net = dense()
    net.node("best", gx.argmax(net.input("other", 3)))
    with pytest.raises(gx.InputError, match=r"unknown input, node or parameter 'gian'.*'gain'"):
        net.jacobian(X, "y", "gian")
    with pytest.raises(gx.InputError, match="unknown node 'w'"):
        net.jacobian(X, "w", "x")
    with pytest.raises(gx.InputError, match="'best' is int64"):
        net.jacobian(X, "best", "x")
