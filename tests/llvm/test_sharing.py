"""When threads share a kernel: as it is planned, and as a contest on a made-up clock decides."""

import itertools
import os
import threading

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm import backend, jit, pool, threads
from graphc.llvm.contest import Contest
from graphc.llvm.target import INSTRUCTION_SETS
from tests.llvm.models import normal, perceptron, torch_perceptron, trained_bits


@pytest.mark.parametrize(
    ("widths", "size", "weight", "shared"),
    [
        ((2, 150, 150, 1), 1, "2.weight", [False] * 2),  # its backward pass crosses the panels
        ((784, 37, 10), 2, "0.weight", [False] * 2),  # one panel holds nearly all of it
        ((784, 150, 10), 1, "0.weight", [True] * 2),
        ((784, 150, 10), 2, "0.weight", [True] * 2),
        ((2, 150, 150, 1), 24, "2.weight", [True] * 3),
    ],
)
def test_a_lightly_used_weight_does_not_move(monkeypatch, widths, size, weight, shared):
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS["avx2"])
    lines = perceptron(widths).explain("schedule", loss="mse", minibatch_size=size).splitlines()
    assert ["threads" in line for line in lines if weight in line] == shared


@pytest.mark.parametrize(
    ("widths", "size", "follows"),
    [((784, 256, 10), 128, True), ((784, 256, 10), 1024, False), ((784, 1024, 10), 128, True)],
)
def test_a_forward_product_reads_the_panels_that_its_thread_wrote(
    monkeypatch, widths, size, follows
):
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS["avx2"])
    monkeypatch.setattr(backend, "describe", lambda codegen: codegen)
    codegen = perceptron(widths).explain("schedule", loss="mse", minibatch_size=size)
    weight = codegen.schedule.variables["0.weight"]
    forward, _ = (kernel for kernel in codegen.plans if weight in kernel.reads)
    assert codegen.plans[forward].panels_first == follows
    assert codegen.sparse_plans[forward].panels_first == follows


def test_stores_that_may_collide_are_never_shared():
    net = gx.Composition()
    weight, table = net.parameter("w", normal(256, 784)), net.parameter("t", np.zeros(5))
    picked = table[net.input("i", 256, "int64")] * gx.stop_gradient(weight)[:, 0]
    net.node("y", gx.tanh(weight @ net.input("x", 784)) + picked)
    lines = net.explain("schedule", loss="mse", minibatch_size=1).splitlines()
    assert {"threads" in line for line in lines if ": scatter" in line} == {False}


def test_a_weight_may_also_meet_no_rows():
    net = gx.Composition(dtype="float64")
    weight = net.parameter("w", normal(784, 256) / 28)
    nothing = gx.sum(gx.tanh(net.input("none", (0, 784)) @ weight), axis=0)
    net.node("y", gx.tanh(net.input("x", 784) @ weight) + nothing)
    inputs = {"x": normal(3, 784), "none": np.zeros((3, 0, 784))}
    assert "llvm" in gx.testing.assert_equivalent(net, inputs, normal(3, 256), modes=["llvm"])


@pytest.fixture
def three_threads(many_cores, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("width", [67, 150, 256])
def test_panels_that_threads_own_learn_as_pytorch(three_threads, width, size):
    widths = (784, width, 10)
    net, x, y = perceptron(widths, "float64"), normal(7, 784), normal(7, 10)
    module = torch_perceptron(net, widths)
    options = {"optimizer": gx.Adam(0.01), "minibatch_size": size, "modes": ["llvm"]}
    assert "llvm" in gx.testing.assert_equivalent(net, x, y, reference=module, **options)


@pytest.mark.parametrize(("width", "size"), [(37, 24), (53, 70), (75, 20), (150, 140)])
def test_balanced_panels_learn_as_pytorch(isa, three_threads, width, size):
    widths, count = (784, width, 10), 2 * size + 3
    net, x, y = perceptron(widths), np.maximum(normal(count, 784), 0), normal(count, 10)
    module = torch_perceptron(net, widths)
    options = {"optimizer": gx.SGD(0.01), "minibatch_size": size, "modes": ["llvm"]}
    assert "llvm" in gx.testing.assert_equivalent(net, x, y, reference=module, **options)


def test_evened_blocks_cover_any_number_of_rows(isa, three_threads):
    net = perceptron((784, 37))
    x, module = normal(300, 784), torch_perceptron(net, (784, 37))
    expected = module(torch.tensor(x).double()).detach().numpy()
    for rest in (1, 5, 61, 107, 149):
        found = net.run(x[: 150 + rest], minibatch_size=150)["y"]
        np.testing.assert_allclose(found, expected[: 150 + rest], atol=1e-5)


@pytest.fixture
def laps_alternate(three_threads, monkeypatch):
    """Each lap takes two steps, and the other way than the last. Lists the ways."""
    ways = []

    def record(self, *_):
        ways.append(self.with_threads)
        self.with_threads = not self.with_threads

    monkeypatch.setattr(Contest, "steps_in_lap", lambda self: 2)
    monkeypatch.setattr(Contest, "record", record)
    return ways


def test_laps_change_no_bit(laps_alternate):
    found = trained_bits()
    assert set(laps_alternate) == {True, False}
    gx.set_num_threads(1)
    assert found == trained_bits()


@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_bad_loss_ends_the_laps(laps_alternate, step):
    x, y = normal(640, 130), normal(640, 9)
    y[64 * step] = np.nan
    net, expected = perceptron((130, 150, 9)), perceptron((130, 150, 9))
    with pytest.raises(gx.DivergenceError, match=f"step {step}"):
        net.learn(x, y, minibatch_size=64)
    expected.learn(x[: 64 * step], y[: 64 * step], minibatch_size=64)
    assert all((w == expected.state_dict()[name]).all() for name, w in net.state_dict().items())


def time_taken(step_seconds, steps=100_000):
    """`step_seconds(with_threads, now)` is the made-up machine."""
    race, now = Contest(), 0.0
    while steps:
        count = min(race.steps_in_lap(), steps)
        began, now = now, now + count * step_seconds(race.with_threads, now)
        race.record(began, now, count, count)
        steps -= count
    return now


@pytest.mark.parametrize("slowdown", [0.1, 0.55, 0.95, 1.05, 2, 6])
def test_the_quicker_way_takes_nearly_all_steps(slowdown):
    seconds = time_taken(lambda with_threads, _: 1e-4 * (slowdown if with_threads else 1))
    assert seconds < 1.05 * 10 * min(slowdown, 1)


def test_it_follows_a_machine_that_changes():
    """Threads take three times as long for two seconds, and then half as long."""
    seconds = time_taken(lambda shared, now: 1e-4 * ((3 if now < 2 else 0.5) if shared else 1))
    assert seconds < 1.1 * (2 + 8 / 2)


def test_an_interruption_is_no_defeat():
    delays = itertools.cycle([1] * 9 + [3])
    seconds = time_taken(lambda with_threads, _: 5e-5 * next(delays) if with_threads else 1e-4)
    assert seconds < 1.05 * 5 * 1.2


def test_long_steps_are_never_tried_on_one_thread():
    """Not even after the short last minibatch of an epoch."""
    race, now = Contest(), 0.0
    for rows in [64, 64, 64, 64, 1] * 20:
        began, now = now, now + rows / 256
        race.record(began, now, 1, rows)
        assert race.with_threads


def test_threads_get_a_new_trial_after_a_pause():
    race, now = Contest(), 0.0
    while now < 0.5 or race.with_threads:
        count = race.steps_in_lap()
        began, now = now, now + count * (3e-4 if race.with_threads else 1e-4)
        race.record(began, now, count, count)
    race.begin_call(now)
    assert not race.with_threads
    race.begin_call(now + 1)
    assert race.with_threads


@pytest.mark.skipif(not threads.other_cores(), reason="needs Linux and two cores")
def test_workers_keep_off_the_callers_core(three_threads, monkeypatch):
    cores = os.sched_getaffinity(0)
    for own in sorted(cores)[:2]:
        monkeypatch.setattr(threads, "_current_core", lambda own=own: own)
        trained_bits()
        workers = [thread for thread in threading.enumerate() if thread.name == "graphc"]
        assert {frozenset(os.sched_getaffinity(x.native_id)) for x in workers} == {
            frozenset(cores - {own})
        }
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize(
    ("has_pairs", "length", "wakes"), [(False, 20, False), (False, 20_000, True), (True, 20, True)]
)
def test_real_lengths_decide_whether_threads_wake(monkeypatch, has_pairs, length, wakes):
    woken = []
    monkeypatch.setattr(pool.Pool, "acquire", lambda *_: woken.append(1) or 1)
    net = gx.Composition()
    h = net.add("fc", gx.nn.Linear(8, 64))(net.input("x", ("time", 8)))
    net.node("y", gx.sum(h @ h.T @ h if has_pairs else gx.tanh(h), 0))
    net.run(np.ones((4, length, 8), np.float32))
    assert bool(woken) == wakes
