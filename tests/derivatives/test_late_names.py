"""A name belongs to one value, even if it comes late and other values are computed alike."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

X = np.random.default_rng(0).standard_normal((4, 3))
NUMPY = {"execution_mode": "numpy"}


def twins():
    net = gx.Composition(dtype="float64")
    x = net.input("x", 3)
    return net, gx.sin(x), gx.sin(x)


def nested(net, a, b):
    inner = gx.Composition(dtype="float64")
    inner.node("y", gx.sum(inner.input("a", 3) * inner.input("b", 3) ** 2))
    return net.add("inner", inner)(a, b)["y"]


USES = {
    "plain": lambda net, a, b: gx.sum(a * b**2),
    "scan": lambda net, a, b: gx.scan(lambda c, x: (c + x[0] * x[1] ** 2, None), 0.0, (a, b))[0],
    "cond": lambda net, a, b: gx.cond(a[0] < 9, lambda: gx.sum(a * b**2), lambda: 0.0),
    "node": lambda net, a, b: gx.sum(net.node("h", a * b) * b),
    "nested": nested,
    "derivative": lambda net, a, b: gx.sum(gx.grad(gx.sum(a**2 * b**2), a)) / 2,
}
"""Each is the sum of `a * b**2`."""


@pytest.mark.parametrize("order", ["aby", "ayb", "yba", "ya", "bya"])
@pytest.mark.parametrize("use", USES)
def test_equal_values_keep_their_own_derivatives(use, order):
    net, a, b = twins()
    values = {"a": a, "b": b, "y": USES[use](net, a, b)}
    for name in order:
        net.node(name, values[name])
    names = sorted(order)[:-1]
    for model in net, pickle.loads(pickle.dumps(net)):
        found = model.jacobian(X, "y", names, **NUMPY)
        for name in names:
            close(found[name], {"a": 1, "b": 2}[name] * np.sin(X) ** 2)


def test_a_cut_leaves_an_equal_value_as_it_was_even_in_an_update(mode):
    net, a, b = twins()
    total = net.state("total", np.zeros(3))
    net.update(total, lambda old, a, b: old + a + 2 * b, a, b)
    net.node("y", a - b + total)
    net.node("a", a)
    given = np.ones_like(X)
    found = net.select(["x", "a"], "y").run({"x": X, "a": given}, execution_mode=mode)["y"]
    added = given + 2 * np.sin(X)
    close(found, given - np.sin(X) + added.cumsum(0) - added)


def test_a_value_that_is_computed_alike_afterwards_reads_no_node():
    net = gx.Composition(dtype="float64")
    x = net.input("x", 3)
    a = gx.sin(x)
    squares = a**2
    net.node("a", a)
    net.node("y", gx.sum(squares + gx.sin(x)))
    close(net.jacobian(X, "y", "a", **NUMPY), 2 * np.sin(X))


def test_a_weighted_mean_and_a_batch_norm_read_a_late_name():
    net, a, b = twins()
    net.node("loss", gx.nn.losses.mse(a, 2 * b, ignore_nan=True))
    net.node("normal", net.add("norm", gx.nn.BatchNorm(3, momentum=1))(a))
    net.node("a", a)
    close(net.jacobian(X, "loss", "a", **NUMPY), -2 * np.sin(X) / 3)
    net.select("a", "normal").learn(X, X, minibatch_size=4, **NUMPY)
    close(net.state_dict()["norm.running_mean"], X.mean(0))


def test_the_kept_values_hold_no_weights_in_a_cycle():
    gc.disable()
    try:
        net, a, _ = twins()
        net.node("y", net.add("fc", gx.nn.Linear(3, 2))(a))
        net.node("a", a)
        weight = weakref.ref(net._model.variables["fc.weight"])
        del net, a, _
        assert weight() is None
    finally:
        gc.enable()
