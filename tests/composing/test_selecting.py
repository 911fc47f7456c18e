"""`select`: a part of a composition that shares its weights and state."""

import numpy as np
import pytest

import graphc as gx
from tests.composing.models import X, accumulator, two_heads
from tests.helpers import close


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def test_selecting_by_outputs(mode):
    net = two_heads()
    part = net.select(outputs=["hidden"])
    assert (part.inputs, part.outputs) == (["x"], ["hidden"])
    assert list(part.state_dict()) == ["fc.weight", "fc.bias"]
    close(part.run(X, execution_mode=mode)["hidden"], np.tanh(dense(net.state_dict(), "fc", X)))


def test_selecting_by_inputs(mode):
    net = two_heads()
    assert net.select(inputs=["hidden", "context"]).outputs == ["plain", "gated"]
    part = net.select(inputs="hidden")
    assert (part.inputs, part.outputs) == (["hidden"], ["plain"])
    close(part.run(X, execution_mode=mode)["plain"], dense(net.state_dict(), "head", X))


def test_a_selection_shares_weights_both_ways_after_compiling(mode):
    net = two_heads()
    part = net.select(outputs="hidden")
    for learner, watcher in ((part, net), (net, part), (part, net)):
        before = watcher.run({"x": X}, outputs=["hidden"], execution_mode=mode)["hidden"]
        learner.learn({"x": X}, {"hidden": X}, optimizer=gx.SGD(0.1), execution_mode=mode)
        after = watcher.run({"x": X}, outputs=["hidden"], execution_mode=mode)["hidden"]
        assert not np.allclose(before, after)
        close(after, np.tanh(dense(learner.state_dict(), "fc", X)))


def test_a_selection_keeps_the_updates_of_what_it_reads(mode):
    net = accumulator()
    net.node("other", net.input("z", 1))
    assert net.select(outputs="other").state_dict() == {}
    net.select(outputs="y").run(X[:1], execution_mode=mode)
    close(net.state_dict()["h"], X[0])


def test_a_selection_trains_only_its_own_call_of_a_batch_norm(mode):
    net = gx.Composition(dtype="float64")
    norm = net.add("norm", gx.nn.BatchNorm(2, momentum=1))
    for name in "ab":
        net.node(name.upper(), norm(net.input(name, 2)))
    part = net.select(inputs="b")
    assert part.inputs == ["b"]
    part.learn(X, X, minibatch_size=3, execution_mode=mode)
    close(net.state_dict()["norm.running_mean"], X.mean(0))


def test_injecting_at_a_slice_of_a_ragged_axis(mode):
    net = gx.Composition()
    x = net.input("x", ("t",))
    net.node("mean", gx.mean(net.node("steps", x[1:] - x[:-1])))
    close(net.select(inputs="steps").run([[1, 2], []], execution_mode=mode)["mean"], [1.5, 0])


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"outputs": []}, "empty"),
        ({"inputs": []}, "empty"),
        ({"outputs": ["typo"]}, "no node called 'typo'"),
        ({"inputs": ["plain"]}, "no node reads them"),
        ({"inputs": ["context"]}, r"\['gated'\] also need \['x'\]"),
        ({"inputs": ["hidden"], "outputs": ["gated"]}, r"'gated'.*needs \['context'\]"),
        ({"inputs": ["hidden"], "outputs": ["hidden"]}, "both an input and an output"),
    ],
)
def test_bad_selections(selection, message):
    with pytest.raises(gx.InputError, match=message):
        two_heads().select(**selection)
