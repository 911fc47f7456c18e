"""A step that leaves anything not finite is undone, and the error says where that began."""

import copy
import inspect
import re

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.learning import journal
from tests.conftest import MODES


def masked(y, t):
    return gx.sum(gx.where(t == t, (y - t) ** 2, 0))


def line_of(function):
    return f"test_divergence.py:{inspect.getsourcelines(function)[1] + 1}"


def scaled():
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", [1.0]) * net.input("x", 1))
    return net


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Large variables are checked seldom, and so are replayed over many blocks."""
    if request.param == "large":
        monkeypatch.setattr(journal, "_SMALL_BYTES", 0)
        monkeypatch.setattr(journal, "_SHARE_OF_TIME", 1e-12)


@pytest.mark.parametrize("mode", [*MODES, "torch"])
def test_a_masked_nan_target_costs_no_weight(mode):
    net = scaled()
    with pytest.raises(gx.DivergenceError) as error:
        net.learn([1, 1], [2, np.nan], loss=masked, optimizer=gx.SGD(0.1), execution_mode=mode)
    assert net.state_dict()["w"] == pytest.approx(1.2)
    for part in "step 1 ", "target 'y' of example 1 holds nan", "the loss", line_of(masked):
        assert part in str(error.value)


@pytest.mark.parametrize("bad", [0, 1, 37, 99])
@pytest.mark.parametrize("callbacks", [None, {"minibatch": lambda event: None}])
def test_learning_goes_on_as_if_it_had_stopped_in_time(mode, bad, callbacks, any_size):
    rng = np.random.default_rng(0)
    x, t = rng.standard_normal((2, 100))
    net, spoiled = scaled(), np.where(np.arange(100) == bad, np.nan, t)
    options = {"loss": masked, "execution_mode": mode, "callbacks": callbacks}
    with pytest.raises(gx.DivergenceError, match=f"step {bad} .*example {bad} "):
        net.learn(x, spoiled, optimizer=gx.Adam(0.1), **options)
    net.learn(x[bad:], t[bad:], **options)

    w = torch.ones(1, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([w], 0.1)
    for a, b in zip(x, t, strict=True):
        adam.zero_grad()
        ((w * a - b) ** 2).backward()
        adam.step()
    np.testing.assert_allclose(net.state_dict()["w"], w.detach(), 1e-10)


def test_an_infinite_input_behind_tanh(mode):
    net = gx.Composition(dtype="float64")
    hidden = net.node("hidden", gx.tanh(net.add("fc", gx.nn.Linear(2, 3))(net.input("x", 2))))
    net.node("y", gx.sum(hidden))
    x = np.random.default_rng(0).standard_normal((12, 2))
    x[9, 0] = np.inf
    twin, options = copy.deepcopy(net), {"minibatch_size": 4, "execution_mode": mode}
    with pytest.raises(gx.DivergenceError, match=r"step 2 .*'x' of example 9 holds inf.*'hidden'"):
        net.learn(x, np.ones(12), **options)
    twin.learn(x[:8], np.ones(8), **options)
    np.testing.assert_equal(net.state_dict(), twin.state_dict())


def test_an_infinite_slope_is_traced_to_its_line(mode):
    def length(v):
        return gx.sqrt(gx.sum(v * v))

    net = gx.Composition()
    gap = net.node("gap", net.input("x", 2) - net.parameter("w", [1.0, 2.0]))
    net.node("y", net.node("distance", length(gap)) + 1)
    with pytest.raises(gx.DivergenceError) as error:
        net.learn([[0, 0], [5, 5], [1, 2]], [0, 0, 0], minibatch_size=3, execution_mode=mode)
    place = f"derivative of `sqrt` in node 'distance' ({line_of(length)})"
    assert re.search(f"example 2 .*{re.escape(place)}", str(error.value))
    assert net.state_dict()["w"].tolist() == [1, 2]


def test_a_nan_inside_a_loop_names_its_example(mode):
    def step(h, x):
        return h + gx.log(x * w), h

    net = gx.Composition()
    w = net.parameter("w", 1.0)
    net.node("y", gx.scan(step, 0.0, net.input("x", ("time",)))[0])
    with pytest.raises(gx.DivergenceError) as error:
        net.learn([[1, 2], [3], [1, 1, -1], [2]], np.ones(4), minibatch_size=4, execution_mode=mode)
    assert f"nan for example 2 arose in `log` in node 'y' ({line_of(step)})" in str(error.value)


def test_a_moment_that_overflows_is_undone(mode):
    net = gx.Composition()
    net.node("y", net.parameter("w", 0.0) * net.input("x", ()))
    with pytest.raises(gx.DivergenceError, match=r"optimizer's \w+ for 'w' .*step 1 "):
        net.learn([1, 1e25], [1, 1], loss="l1", optimizer=gx.Adam(0.1), execution_mode=mode)
    net.learn([1], [1], loss="l1", execution_mode=mode)
    assert net.state_dict()["w"] == pytest.approx(0.2)  # Adam moves by its rate on a steady slope


def test_a_row_that_is_spoiled_is_found_though_no_loss_shows_it(mode, any_size):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", np.zeros((40, 1)))[net.input("row", (), "int64")])
    targets = np.where(np.arange(40) == 7, np.nan, 1)

    def stream():
        rows, wanted = np.empty(2, np.int64), np.empty(2)
        for first in range(0, 40, 2):  # it refills the same arrays, as some loaders do
            rows[:], wanted[:] = (first, first + 1), targets[first : first + 2]
            yield rows, wanted

    message = r"step 3 \(epoch 0, minibatch 3\).*example 7 holds nan"
    with pytest.raises(gx.DivergenceError, match=message):
        net.learn(stream(), loss=masked, optimizer=gx.SGD(0.1), execution_mode=mode)
    np.testing.assert_allclose(net.state_dict()["w"][:, 0], [0.1] * 6 + [0] * 34)


def test_a_replay_repeats_what_callbacks_did(mode, any_size):
    net = gx.Composition(dtype="float64")
    count = net.state("count", 0.0)
    net.update(count, lambda count: count + 1)
    net.node("y", net.parameter("w", np.zeros((30, 1)))[net.input("row", (), "int64")] + count)

    def callback(event):
        net.optimizer.lr = 0.01 * (event.minibatch + 2)
        if event.minibatch % 3 == 2:
            net.reset_state()

    targets = np.where(np.arange(30) == 11, np.nan, 0)
    options = {"optimizer": gx.SGD(0.01), "callbacks": {"minibatch": callback}}
    with pytest.raises(gx.DivergenceError, match="step 11 "):
        net.learn(np.arange(30), targets, loss=masked, execution_mode=mode, **options)
    steps = np.arange(30)
    expected = np.where(steps < 11, -0.02 * (steps + 1) * (steps % 3), 0)
    np.testing.assert_allclose(net.state_dict()["w"][:, 0], expected)
    assert net.state_dict()["count"] == 11 % 3


def test_a_callback_never_reads_a_spoiled_weight(mode, any_size):
    net, seen = scaled(), []
    callbacks = {"minibatch": lambda event: seen.append(net.state_dict()["w"].item())}
    options = {"optimizer": gx.SGD(0.1), "callbacks": callbacks, "execution_mode": mode}
    with pytest.raises(gx.DivergenceError):
        net.learn([1, 1, 1], [2, np.nan, 2], loss=masked, **options)
    assert seen and seen == pytest.approx([1.2] * len(seen))


def test_a_weight_may_be_the_log_of_zero(mode):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("prior", [-np.inf, 0, 0]) + net.input("x", 3))
    net.learn([[0, 0, 0]], [1], loss="cross_entropy", optimizer=gx.SGD(1), execution_mode=mode)
    assert net.state_dict()["prior"].tolist() == [-np.inf, 0.5, -0.5]


def test_a_brief_call_that_is_made_again_is_undone_too():
    net, x, t = gx.Composition(dtype="float64"), np.zeros(2), np.ones(2)
    net.node("y", gx.tanh(net.parameter("w", 1.0) * net.input("x", ())) + net.parameter("b", 0.0))
    net.optimizer = gx.SGD(0.1)
    for _ in range(4):
        net.learn(x, t)
    with pytest.raises(gx.DivergenceError, match="step 1 "):
        net.learn(np.array([0, np.inf]), t)
    assert net.state_dict() == pytest.approx({"w": 1, "b": 1 - 0.8**9})


@pytest.mark.parametrize(
    ("compute", "op"),
    [
        (
            lambda w, x: gx.scan(lambda total, row: (total + w[0] * row[0], None), 0.0, x)[0],
            "`mul`",
        ),
        (lambda w, x: gx.sum(x @ w), "a matrix product"),
        (lambda w, x: w[0] * gx.sum(x.T), "`sum`"),
    ],
)
def test_a_ragged_input_is_named_with_its_row(mode, compute, op):
    net = gx.Composition()
    net.node("y", compute(net.parameter("w", [1.0, 1.0]), net.input("x", ("t", 2))))
    x = [[[1, 1]], [[1, 1], [1, 1], [np.nan, 1]]]
    message = rf"'x' of example 1 holds nan \(first in row 2\), which reached {op} in node 'y'"
    with pytest.raises(gx.DivergenceError, match=message):
        net.learn(x, [0, 0], execution_mode=mode)


def test_a_spoiled_state_is_traced_to_the_example_that_updated_it(mode):
    net = gx.Composition()
    trace = net.state("trace", 0.0)
    net.node("y", net.parameter("w", 1.0) * trace)
    net.update(trace, lambda old, x: old + x, net.input("x", ()))
    message = r"step 2 .*state 'trace' holds nan.*`mul`.*'x' of example 1 holds nan.*reset_state"
    with pytest.raises(gx.DivergenceError, match=message):
        net.learn([1, np.nan, 1], [0, 0, 0], execution_mode=mode)
