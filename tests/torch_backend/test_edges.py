"""Small inputs that similar tools get wrong, under `torch.compile`, in few compilations.

The other modes meet each of them beside the feature's own tests.
"""

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

COMPILED = {"execution_mode": "torch"}


def test_ragged_edges_and_stored_statistics():
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("time",))
    for name in ("sum", "max", "argmax"):
        net.node(name, getattr(gx, name)(x))
    net.node("running", gx.scan(lambda total, row: (total + row, None), 10.0, x)[0])
    net.node("normal", net.add("norm", gx.nn.BatchNorm(1, eps=0))(x[:, None])[:, 0])
    net.load_state_dict({"norm.running_mean": [2], "norm.running_var": [4]}, strict=False)
    found = net.run([[-5, -2], [-7], [], [4, 0]], **COMPILED)
    close(found["sum"], [-7, -7, 0, 4])
    close(found["max"], [-2, -7, 0, 4])
    close(found["argmax"], [1, 0, -1, 0])
    close(found["running"], [3, 3, 10, 14])
    close(found["normal"][3], [1, -1])
    close(net.run([[], []], **COMPILED)["running"], [10, 10])


def test_slopes_of_ties_branches_and_stopping_rules():
    """Example `i` reads element `i` of each weight, so a gradient lists the examples' slopes."""
    net = gx.Composition(dtype="float64")
    i, rows = net.input("i", (), "int64"), net.input("rows", ("time",), "int64")
    x, drift = net.parameter("x", [0, 2, -1, 1])[i], net.parameter("drift", [2, 4, 3, 0])[i] / 8
    branch = gx.cond(x > 0, lambda: gx.log(x), lambda: 3 * x)
    total, _ = gx.while_loop(lambda t: t < 1, lambda t: t + drift, 0.0, max_steps=10)
    ties = gx.max(net.parameter("dense", [2, 2, 1])) - gx.max(
        net.parameter("ragged", [2, 2, 0])[rows]
    )
    net.node("y", branch + total + ties + gx.tanh(net.parameter("one", 1)))
    inputs = {"i": range(4), "rows": [[0, 1, 2], [2], [], []]}
    loss, slopes = net.gradients(inputs, np.zeros(4), loss=lambda y, _: 4 * y, **COMPILED)
    close(loss, (np.log(2) - 3) + 3.125 + (8 - 2) + 4 * np.tanh(1))
    close(slopes["x"], [3, 0.5, 3, 1])
    close(slopes["drift"] * 8, [4, 2, 3, 10])
    close(slopes["dense"], [2, 2, 0])
    close(slopes["ragged"], [-0.5, -0.5, -1])
    close(slopes["one"], 4 / np.cosh(1) ** 2)


def test_minibatch_accounting_and_state():
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", 0.0))
    net.update(net.state("h", 0.0), lambda h: 0.5 * (0.5 * h + 1) + 1)
    history = net.learn({}, range(1, 6), optimizer=gx.SGD(0.25), minibatch_size=2, **COMPILED)
    close(history.losses, [2.5, 7.8125, 8.265625])
    assert net.state_dict() == {"w": 3.5625, "h": 2 - 2 / 4**5}


def test_statistics_weighting_and_lengths():
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("time",))
    net.node("y", x * net.parameter("w", 1.0) + 0 * net.input("other", ("time",)))
    net.node("normal", net.add("norm", gx.nn.BatchNorm(1, eps=0))(x[:, None])[:, 0])
    rows, zeros = [[2], [1, 1, 1]], [[0], [0, 0, 0]]
    assert net.gradients({"x": rows, "other": rows}, {"y": zeros}, **COMPILED)[0] == 2.5
    with pytest.raises(gx.InputError, match="example 0"):
        net.run({"x": rows, "other": rows[::-1]}, **COMPILED)
    normal = {"normal": [[-1.019049, -0.339683], [1.358732]]}
    assert net.gradients({"x": [[1, 3], [8]]}, normal, **COMPILED)[0] < 1e-12


def test_targets_are_never_broadcast():
    net, numbers = gx.Composition(dtype="float64"), np.array([1.0, 2, 3])
    net.node("y", net.input("x", 1) * net.parameter("w", 1.0))
    assert net.gradients(numbers[:, None], numbers, **COMPILED)[0] == 0
    with pytest.raises(gx.InputError, match=r"\(3, 2\).*\(3, 1\)"):
        net.gradients(numbers, np.ones((3, 2)), **COMPILED)


def test_noise_indices_and_resetting():
    def noisy():
        net = gx.Composition(dtype="float64")
        h = net.state("h", 0.0)
        net.update(h, lambda h: 0.5 * (0.5 * h + 1) + 1)
        net.node("noise", gx.random.normal())
        net.node("y", h + net.parameter("rows", [0, 0, 0])[net.input("i", (), "int64") + 1])
        return net

    net, twin = noisy(), noisy()
    runs = [net.run([0, 1], **COMPILED) for _ in range(2)]
    assert not np.any(runs[0]["noise"] == runs[1]["noise"])
    for run in runs:
        close(twin.run([0, 1], execution_mode="numpy")["noise"], run["noise"])
    net.reset_state()
    close(net.run([0, 0, 0], **COMPILED)["y"], [0, 1.5, 1.875])
    assert net.run(np.zeros(0), **COMPILED)["y"].shape == (0,)
    with pytest.raises(gx.InputError, match="example 1"):
        net.run([0, 2], **COMPILED)


def test_comparing_booleans_that_follow_from_positions():
    """Inductor's analysis of ranges fails on their `==` and `!=`."""
    formulas = {
        "mod": lambda i: (i - 1) % 7,
        "floordiv": lambda i: (i - 1.0) // 7.0,
        "ne": lambda i: (i < 1) != (i < 2),
        "eq": lambda i: (i < 1) == (i < 2),
    }
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("time", 3))
    for name, formula in formulas.items():
        net.node(name, gx.sum(x, 0) * formula(gx.arange(gx.length(x, 1))))
    found = net.run(np.ones((2, 4, 3)), **COMPILED)
    for name, formula in formulas.items():
        close(found[name], [4 * formula(np.arange(3))] * 2)
