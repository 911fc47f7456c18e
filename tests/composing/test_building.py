"""Names, outputs, weights and state, as a composition is built."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.composing import builder
from tests.composing.models import X, accumulator, two_heads
from tests.helpers import close


def test_outputs_are_the_nodes_that_no_node_reads():
    net = two_heads()
    assert (net.inputs, net.outputs) == (["x", "context"], ["plain", "gated"])
    net.outputs = ["hidden"]
    assert list(net.run({"x": X}, execution_mode="numpy")) == ["hidden"]
    net.outputs.append("plain")
    assert list(net.run_one({"x": X[0]}, execution_mode="numpy")) == ["hidden", "plain"]
    with pytest.raises(gx.InputError, match="no node called 'typo'"):
        net.outputs.append("typo")
    assert net.outputs == ["hidden", "plain"]
    net.outputs = None
    assert net.outputs == ["plain", "gated"]


@pytest.mark.parametrize("order", list(itertools.permutations(["a", "b", "c"])))
def test_values_may_be_named_after_they_are_used(order):
    net = gx.Composition(dtype="float64")
    total = net.state("total", np.zeros(2))
    a = gx.tanh(net.input("x", 2))
    b, _ = gx.scan(lambda carry, step: (carry + a * step, None), a, np.arange(3))
    net.update(total, lambda total, b: total + b, b)
    values = {"a": a, "b": b, "c": b * 2 + total}
    for name in order:
        net.node(name, values[name])
    net.node("d", values["c"] - 1)
    assert net.outputs == ["d"]
    for model in (net, pickle.loads(pickle.dumps(net))):
        for name, scale in ("a", 4), ("b", 1):
            model.reset_state()
            part = model.select(inputs=name)
            assert part.inputs == [name]
            found = part.run(X, execution_mode="numpy")["d"]
            close(found, scale * (X + np.cumsum(X, axis=0)) - 1)


def test_a_value_reads_as_its_node_once_it_is_named():
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("time",))
    total, noise, rest, zero = gx.sum(x), gx.random.normal(), gx.length(x) - 1, gx.zeros(())
    numbered = gx.sum(gx.arange(rest))
    for name, value in {"total": total, "noise": noise, "rest": rest, "zero": zero, "z": x}.items():
        net.node(name, value)
    net.node("y", total + noise + rest + zero + numbered + x[0])
    assert net.outputs == ["zero", "z", "y"]
    found = net.run_one([1, 2, 3], outputs=["noise", "y"], execution_mode="numpy")
    close(found["y"] - found["noise"], 6 + 2 + 1 + 1)
    gx.Composition().node("zero", zero)


def test_computing_the_same_again_reads_no_node():
    net = gx.Composition()
    x = net.input("x", 2)
    mean = gx.mean(x)
    net.node("sum", gx.sum(x))
    net.node("mean", mean)
    net.node("twice", 2 * gx.sum(x))
    assert net.outputs == ["sum", "mean", "twice"]


@pytest.mark.parametrize("name", ["x", "hidden", "fc", "fc.weight", "gain", "", None])
def test_a_name_is_used_once(name):
    net = two_heads()
    for add in (
        lambda: net.input(name, 1),
        lambda: net.node(name, 1.0),
        lambda: net.parameter(name, 1.0),
        lambda: net.state(name, 1.0),
        lambda: net.add(name, gx.nn.Dropout()),
    ):
        with pytest.raises(gx.InputError, match="name"):
            add()


@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"dtype": None}, {"seed": -1}, {"seed": 0.5}]
)
def test_bad_options(options):
    with pytest.raises(gx.InputError, match=next(iter(options))):
        gx.Composition(**options)


def test_weights_are_copied_in_and_out():
    net, array = gx.Composition(), np.ones(2, np.float32)
    net.parameter("w", array)
    array[0] = net.state_dict()["w"][1] = 5
    close(net.state_dict()["w"], [1, 1])
    net.load_state_dict({"w": array})
    array[1] = 7
    close(net.state_dict()["w"], [5, 1])
    net.load_state_dict({"w": torch.ones(2, dtype=torch.bfloat16, requires_grad=True)})
    close(net.state_dict()["w"], [1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": None}, r"lack \['gain'\]"),
        ({"extra": 1.0}, r"unknown \['extra'\]"),
        ({"head.weight": np.ones((2, 1))}, "Transpose it"),
        ({"gain": "two"}, "real numbers"),
    ],
)
def test_loading_checks_everything_first(change, message):
    net = two_heads()
    before = net.state_dict()
    weights = {name: w + 1 for name, w in before.items()} | change
    with pytest.raises(gx.InputError, match=message):
        net.load_state_dict({name: w for name, w in weights.items() if w is not None})
    np.testing.assert_equal(net.state_dict(), before)


def test_loading_refuses_what_would_overflow():
    net = gx.Composition()
    net.parameter("w", [0.0, 0.0])
    with pytest.raises(gx.InputError, match="too large for float32"):
        net.load_state_dict({"w": [1e300, 1]})


def test_printing():
    lines = [line.split() for line in str(two_heads()).splitlines()]
    assert ["x", "input", "f64[2]"] in lines
    assert ["plain", "output", "f64[1]", "hidden", "head.weight,", "head.bias"] in lines
    assert ["fc.weight", "trainable", "[2,", "2]", "4"] in lines
    assert lines[-1] == ["10", "trainable", "weights"]
    assert "0 trainable" in str(gx.Composition())


def test_the_graph_has_a_limit(monkeypatch):
    monkeypatch.setattr(builder, "MAX_OPERATIONS", 50)
    net = gx.Composition()
    y = x = net.input("x", 1)
    for _ in range(50):
        y = gx.tanh(y)
    with pytest.raises(gx.InputError, match="limit of 50"):
        net.node("y", y)
    net.node("y", x)
    assert net.outputs == ["y"]


def test_a_minibatch_reads_the_state_from_before_it(mode):
    net = accumulator()
    after_two = 0.5 * X[0] + X[1]
    close(net.run(X, minibatch_size=2, execution_mode=mode)["y"], [[0, 0], [0, 0], after_two])
    close(net.state_dict()["h"], 0.5 * after_two + X[2])


def test_an_update_of_several_states_with_control_flow_and_ragged_data(mode):
    net = gx.Composition()
    states = net.state("count", 0), net.state("total", 0.0)

    def step(states, xs):
        total, _ = gx.scan(lambda total, x: (0.5 * total + x, None), states[1], xs)
        return gx.cond(gx.length(xs) > 0, lambda: states[0] + 1, lambda: states[0]), total

    xs = net.input("xs", ("t",))
    net.update(states, step, xs)
    net.node("y", gx.sum(xs))
    net.run([[8, 4], [], [1]], minibatch_size=3, execution_mode=mode)
    assert net.state_dict() == {"count": 2, "total": 5}


def test_state_takes_no_gradient(mode):
    net = gx.Composition()
    w, h = net.parameter("w", 3.0), net.state("h", 2.0)
    net.update(h, lambda h: h * w)
    net.node("y", net.input("x", ()) * w * h)
    assert net.gradients([1.0], [0.0], execution_mode=mode) == (36, {"w": 24})


def test_bad_updates():
    net = gx.Composition()
    h, count = net.state("h", np.zeros(2)), net.state("count", 0)
    with pytest.raises(gx.InputError, match="what `state` returned"):
        net.update(net.parameter("w", 1.0), lambda w: w)
    with pytest.raises(gx.InputError, match="each state once"):
        net.update((h, h), lambda pair: pair)
    with pytest.raises(gx.ShapeError, match="keeps its shape"):
        net.update(h, gx.sum)
    with pytest.raises(gx.ShapeError, match="Start the state from floats"):
        net.update(count, lambda count: count + 0.5)
