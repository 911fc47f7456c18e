"""`minimize`: nodes whose elements join the loss."""

import copy

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.driver.backends import Backend
from graphc.testing import assert_equivalent
from tests.helpers import Module, close

X = np.array([[1.0, 2.0], [3.0, -1.0], [0.5, 0.0]])
W = np.array([0.3, -0.2])
Y = np.array([1.0, 0.0, 2.0])


def model():
    net = gx.Composition(dtype="float64")
    w, x = net.parameter("w", W), net.input("x", 2)
    net.node("error", (x - w) ** 2)
    net.node("size", w * w)
    net.node("y", x @ w)
    return net


def descended(batches, weight_of_size=lambda step: 0, lr=0.1):
    w = W.copy()
    for step, x in enumerate(batches):
        w -= lr * (2 * (w - np.mean(x, axis=0)) + 2 * weight_of_size(step) * w)
    return w


def test_gradients_with_and_without_targets(mode):
    loss, slopes = model().gradients(X, minimize="error", execution_mode=mode)
    close(loss, ((X - W) ** 2).sum(1).mean())
    close(slopes["w"], 2 * (W - X.mean(0)))
    options = {"minimize": {"size": -0.5}, "reduction": "sum", "execution_mode": mode}
    loss, slopes = model().gradients(X, {"y": Y}, **options)
    close(loss, ((X @ W - Y) ** 2).sum() - 1.5 * W @ W)
    close(slopes["w"], 2 * (X @ W - Y) @ X - 3 * W)


def test_a_ragged_node_is_summed(mode):
    net = gx.Composition(dtype="float64")
    net.node("error", (net.input("x", ("t", 2)) - net.parameter("w", W)) ** 2)
    loss, slopes = net.gradients([X, X[:0], X[:1]], minimize="error", execution_mode=mode)
    rows = np.concatenate([X, X[:1]])
    close(loss, ((rows - W) ** 2).sum() / 3)
    close(slopes["w"], 2 * (W - rows).sum(0) / 3)


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
def test_a_schedule_counts_across_calls(mode):
    def schedule(step):
        return step / 10

    net, options = model(), {"minimize": {"error": 1, "size": schedule}, "execution_mode": mode}
    net.optimizer = gx.SGD(0.1)
    for _ in range(4):  # in LLVM mode the later calls are bound
        net.learn(X, **options)
    w = descended([x[None] for x in X] * 4, schedule)
    close(net.state_dict()["w"], w)
    if mode != "torch":
        close(net.gradients(X, **options)[0], ((X - w) ** 2).sum(1).mean() + 1.2 * w @ w)


def test_new_weights_compile_nothing(monkeypatch):
    net, weights = model(), {"error": 1, "size": 0}
    net.learn(X, minimize=weights, optimizer=gx.SGD(0.1), minibatch_size=3)
    monkeypatch.setattr(Backend, "compile", None)
    for weights["size"] in (1, 1, 1, 0.5):
        net.learn(X, minimize=weights, minibatch_size=3)
    callbacks = {"epoch": lambda event: weights.update(size=2)}
    net.learn(X, minimize=weights, minibatch_size=3, epochs=2, callbacks=callbacks)
    close(net.state_dict()["w"], descended([X] * 7, [0, 1, 1, 1, 0.5, 0.5, 2].__getitem__))


def test_validation_without_targets(mode):
    net = model()
    history = net.learn(
        X,
        minimize={"error": 1, "size": lambda step: step},
        validation=(X[:2], None),
        minibatch_size=3,
        epochs=2,
        execution_mode=mode,
    )
    w = net.state_dict()["w"]
    close(history.validation_losses[-1], ((X[:2] - w) ** 2).sum(1).mean() + 2 * w @ w)


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        ([(X[:2], None), (X[2:], None)], [X[:2], X[2:]]),
        ([[{"x": X}, None]], [X]),
        (((x, None) for x in [X, X[:1]]), [X, X[:1]]),
        ([(X.tolist(), None)], [X]),
        (X.tolist(), X[:, None]),
        ([tuple(x) for x in X], X[:, None]),
        (torch.tensor(X), X[:, None]),
    ],
)
def test_minibatches_are_told_from_examples(given, batches):
    net = model()
    net.learn(given, minimize="error", optimizer=gx.SGD(0.1), execution_mode="numpy")
    close(net.state_dict()["w"], descended(batches))


def test_a_model_without_inputs(mode):
    net = gx.Composition(dtype="float64")
    net.node("bowl", (net.parameter("w", W) - 1) ** 2)
    net.learn({}, minimize="bowl", optimizer=gx.SGD(0.25), epochs=3, execution_mode=mode)
    close(net.state_dict()["w"], 1 + (W - 1) / 8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_harness_takes_it_and_bounds(dtype):
    net = gx.Composition(dtype=dtype)
    w, x = net.parameter("w", W, bounds=(None, [0.5, 0])), net.input("x", 2)
    net.node("error", (x - w) ** 2)
    net.node("y", x @ w)
    reference = Module(
        lambda self, x: {"error": (x - self.w) ** 2, "y": x @ self.w},
        w=torch.nn.Parameter(torch.zeros(2)),
    )
    options = {"minimize": {"error": lambda step: 1 + step}, "epochs": 2, "modes": "llvm"}
    net.learn(X, minimize="error", optimizer=gx.Adam(0.1))
    for targets in None, {"y": Y}:
        assert "6 steps" in assert_equivalent(net, X, targets, reference=reference, **options)


def test_explain_shows_the_step():
    text = model().explain(minimize="error")
    assert "<weight of error>" in text and "target" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": "eror"}, "unknown node in `minimize` 'eror'. Did you mean 'error'"),
        ({"minimize": {"error": np.nan}}, r"`minimize\['error'\]` must be a finite number"),
        ({"minimize": {"error": lambda step: None}}, "schedule .* not None"),
        ({"minimize": {}}, "no targets"),
        ({"minimize": "error", "loss": "l1"}, "`loss` has no effect"),
        ({"minimize": "count"}, "nothing to learn.* 'count'"),
        ({}, "a node to `minimize`"),
    ],
)
def test_refusals(options, message):
    net = model()
    net.node("count", net.parameter("v", 1.0) > 0)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(gx.InputError, match=message):
        net.learn(X, **options)
    close(net.state_dict()["w"], before["w"])
