"""Loops that keep their carries in registers, against Python's own loops and PyTorch."""

import math
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm.emit import evaluate, small_loops
from graphc.llvm.plan.small_loops import SmallLoops
from tests.llvm.models import CPUS, normal, schedule_of


@pytest.fixture
def short_bursts(monkeypatch):
    """Rows are put back and taken up again every few rounds."""
    monkeypatch.setattr(small_loops, "_BURST_CYCLES", 3000)
    monkeypatch.setattr(small_loops, "_CYCLES_PER_ROW", 0)


def accumulator(units, dtype="float32"):
    net = gx.Composition(dtype=dtype)
    x, w = net.input("x", units), net.parameter("w", -0.2 * np.ones((units, units)))
    levels, steps = gx.while_loop(
        lambda a: gx.max(a) < 1,
        lambda a: gx.relu(a + 0.05 * (x + a @ w) + 0.1 * gx.random.normal(units)),
        gx.zeros(units),
        max_steps=90,
    )
    net.node("levels", levels)
    net.node("steps", steps)
    return net


def q_learning(arms, dtype="float64", reverse=False):
    net = gx.Composition(dtype=dtype)
    alpha, beta = net.parameter("alpha", 0.3), net.parameter("beta", 2.0)

    def trial(q, seen):
        choice, reward = seen
        surprise = -gx.log_softmax(beta * q)[choice]
        return q + alpha * gx.one_hot(choice, arms) * (reward - q), surprise

    trials = net.input("choice", ("trial",), "int64"), net.input("reward", ("trial",))
    last, surprises = gx.scan(trial, net.parameter("q", normal(arms)), trials, reverse=reverse)
    net.node("y", gx.sum(surprises) + gx.sum(last * last))
    return net


@pytest.mark.parametrize("minibatch", [1, 200])
@pytest.mark.usefixtures("short_bursts", "three_threads")
def test_each_lane_follows_its_own_example(isa, minibatch):
    """A branch, a lookup by a carry, an element of a carry, and carries of each dtype."""
    net, gains = gx.Composition(dtype="float64"), normal(5).astype(float)
    table, limit = net.parameter("gains", gains), net.input("limit", (), "int64")

    def step(carry):
        n, totals, _ = carry
        totals = totals + gx.one_hot(n % 3, 3) * (table[n % 5] + 0.5 * totals[(n + 1) % 3])
        return gx.cond(n % 2 == 1, lambda: 3 * n + 1, lambda: n // 2), totals, n % 2 == 1

    start = net.input("n", (), "int64"), gx.zeros(3), False
    (_, totals, was_odd), steps = gx.while_loop(lambda c: c[0] > 1, step, start, max_steps=limit)
    for name, value in {"totals": totals, "was_odd": was_odd, "steps": steps}.items():
        net.node(name, value)

    def plain(n, limit):
        totals, was_odd, steps = np.zeros(3), False, 0
        while n > 1 and steps < limit:
            totals[n % 3] += gains[n % 5] + 0.5 * totals[(n + 1) % 3]
            n, was_odd, steps = 3 * n + 1 if n % 2 else n // 2, n % 2 == 1, steps + 1
        return totals, was_odd, steps

    assert "many rounds" in schedule_of(net, minibatch_size=minibatch)
    for count in (1, 2, 9, 17, 33, 200):
        data = {"n": np.arange(count) + 1, "limit": 60 - np.arange(count) % 61}
        results = net.run(data, minibatch_size=minibatch)
        expected = zip(*map(plain, data["n"], data["limit"]), strict=True)
        for name, values in zip(results, expected, strict=True):
            np.testing.assert_allclose(results[name], values, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("short_bursts", "many_cores")
def test_bits_depend_on_neither_lanes_nor_threads(dtype, monkeypatch):
    net, x = accumulator(2, dtype), normal(300, 2) + 1

    def run(threads, **options):
        monkeypatch.setattr("graphc.llvm.runtime.threads._chosen", threads)
        return net.run(x, seed=3, **options)

    alone = run(1)
    np.testing.assert_equal(run(3), alone)
    np.testing.assert_equal(run(1, minibatch_size=1), alone)
    expected = run(1, execution_mode="numpy")
    assert len(set(expected["steps"])) > 20
    np.testing.assert_array_equal(alone["steps"], expected["steps"])
    np.testing.assert_allclose(alone["levels"], expected["levels"], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_has_the_bits_that_the_general_code_gives(dtype):
    def step(x):
        return x + gx.random.normal() * gx.random.uniform()

    def walks():
        net = gx.Composition(dtype=dtype)
        end, _ = gx.while_loop(lambda x: abs(x) < 3, step, net.input("x", ()), max_steps=99)
        net.node("y", end)
        return net.run(np.zeros(500), seed=1)["y"]

    with (
        mock.patch.object(evaluate, "shortened", lambda *_: None),
        mock.patch.object(SmallLoops, "burst", lambda *_: None),
    ):
        expected = walks()
    np.testing.assert_array_equal(walks(), expected)


def test_every_angle_of_a_normal_draw_has_the_cosine_that_the_general_code_gives():
    net, turn = gx.Composition(), math.pi * 2.0**-24
    bits = net.input("high", (), "int64") * 4096 + gx.arange(4096)
    known, unknown = (gx.astype(x, float) for x in (bits & (2**24 - 1), bits))
    net.node("misses", gx.sum(gx.cos((known + 0.5) * turn) != gx.cos((unknown + 0.5) * turn)))
    assert not net.run(np.arange(4096), minibatch_size=16)["misses"].any()


@pytest.mark.usefixtures("three_threads")
def test_a_signal_ends_an_endless_loop_on_threads(ctrl_c):
    net = gx.Composition()
    drift = net.input("drift", ())
    net.node("steps", gx.while_loop(lambda x: x < 1, lambda x: x + drift, 0.0, max_steps=10**15)[1])
    assert set(net.run(np.full(500, 0.25))["steps"]) == {4}
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        net.run(np.zeros(500))
    assert set(net.run(np.full(500, 0.5))["steps"]) == {2}


@pytest.mark.parametrize(
    ("arms", "reverse", "lengths"),
    [(2, False, [37]), (3, True, [9]), (8, False, [20]), (2, False, [0]), (3, False, [5, 0, 11])],
)
def test_a_small_scan_has_the_gradients_of_pytorch(isa, arms, reverse, lengths):
    net, rng = q_learning(arms, reverse=reverse), np.random.default_rng(0)
    choices, rewards = [rng.integers(0, arms, n) for n in lengths], list(map(rng.random, lengths))
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in net.state_dict().items()}
    total = 0 * sum(x.sum() for x in weights.values())
    for trials in map(zip, choices, rewards):
        q = weights["q"]
        for choice, reward in list(trials)[:: -1 if reverse else 1]:
            total = total - torch.log_softmax(weights["beta"] * q, 0)[choice]
            q = q + weights["alpha"] * torch.eye(arms).double()[choice] * (reward - q)
        total = total + (q * q).sum()
    (total / len(lengths)).backward()

    data, targets = {"choice": choices, "reward": rewards}, np.zeros(len(lengths))
    loss, gradients = net.gradients(data, targets, loss=lambda y, _: y)
    assert loss == pytest.approx(total.item() / len(lengths), rel=1e-12)
    for name, weight in weights.items():
        np.testing.assert_allclose(gradients[name], weight.grad, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("arms", [2, 5, 8])
def test_one_examples_scan_sorts_nothing_and_keeps_only_its_carries(cpu, arms):
    schedule = schedule_of(q_learning(arms, "float32"), target=CPUS[cpu], loss="mse")
    loops = [line for line in schedule.splitlines() if line.startswith("repeat")]
    assert len(loops) == 2
    assert all("row by row" in line and " 0 carries" not in line for line in loops)
    assert not any(word in schedule for word in ("ranks", "inverse", "owners"))


@pytest.mark.parametrize("cpu", CPUS)
def test_only_a_small_body_is_written_out(cpu):
    assert "many rounds" in schedule_of(accumulator(8), target=CPUS[cpu])
    assert "many rounds" not in schedule_of(accumulator(64), target=CPUS[cpu])


@pytest.mark.parametrize("length", ["time", 21])
def test_values_that_lie_by_columns_can_be_read_in_any_shape(length):
    net, x = gx.Composition(), normal(21, 2, 3)
    _, sums = gx.scan(lambda h, v: (h + v, h + v), gx.zeros((2, 3)), net.input("x", (length, 2, 3)))
    grown = gx.exp(sums / 9)
    net.node("picked", grown[:, net.input("at", (), "int64")])
    net.node("flat", gx.reshape(grown, (grown.shape[0], 6)))
    results, expected = net.run_one({"x": x, "at": 1}), np.exp(np.cumsum(x, 0) / 9)
    np.testing.assert_allclose(results["picked"], expected[:, 1], rtol=1e-5)
    np.testing.assert_allclose(results["flat"], expected.reshape(21, 6), rtol=1e-5)
