"""Brief calls that come one after the other: on a made-up machine, and then with real threads."""

import multiprocessing
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm import jit, pool, streak, threads
from graphc.llvm.contest import Contest
from graphc.llvm.memory import Word
from graphc.llvm.runtime import PoolWord
from tests.interrupting import is_interrupted
from tests.llvm.models import normal, perceptron, torch_perceptron, trained_bits

CALL_CYCLES, CALL_SECONDS = 100_000, 4e-5


class Machine:
    """Stands in for the clocks and the pool. With two threads a call takes `slowdown` as long."""

    address = dispatch = 0

    def __init__(self, monkeypatch, slowdown=0.6):
        self.slowdown, self.threads, self.cpu_share = slowdown, 2, 1
        self.now = self.cpu_seconds = 0.0
        self.words, self.block, self.wakings = defaultdict(int), {Word.THREADS: 1}, []
        monkeypatch.setattr(streak, "time", self)
        monkeypatch.setattr(streak, "shared_pool", lambda: self)
        self.streak = streak.Streak(self.block)
        self.streak.expect(CALL_CYCLES)

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu_seconds

    def wake(self, most):
        self.wakings.append(most)
        self.words[PoolWord.AWAKE] = self.threads - 1
        return self.threads

    def call(self, times, gap=0.0):
        """The share of the calls that had threads."""
        shared = 0
        for _ in range(times):
            self.streak.count(CALL_CYCLES)
            count = self.block[Word.THREADS]
            seconds = CALL_SECONDS * (self.slowdown if count > 1 else 1)
            self.now += seconds + gap
            self.cpu_seconds += (seconds + gap) * count * self.cpu_share
            shared += count > 1
            if gap > 5e-4:
                self.words[PoolWord.AWAKE] = 0
        return shared / times


@pytest.mark.parametrize("slowdown", [0.55, 0.9, 1.1, 3])
def test_the_quicker_way_takes_nearly_all_calls(monkeypatch, slowdown):
    machine = Machine(monkeypatch, slowdown)
    machine.call(50_000)
    assert machine.now < 1.05 * 50_000 * CALL_SECONDS * min(slowdown, 1)


@pytest.mark.parametrize(("times", "gap"), [(30, 0), (5000, 2e-4), (5000, 1e-2)])
def test_few_or_slow_calls_wake_nothing(monkeypatch, times, gap):
    machine = Machine(monkeypatch)
    assert machine.call(times, gap) == 0 and not machine.wakings


@pytest.mark.parametrize("gap", [2e-4, 1e-2])
def test_threads_are_let_go_when_calls_slow_down(monkeypatch, gap):
    machine = Machine(monkeypatch)
    assert machine.call(5000) > 0.9
    machine.call(1000, gap)
    assert machine.call(5000, gap) == 0
    assert machine.call(5000) > 0.9


def test_threads_return_after_each_pause(monkeypatch):
    machine = Machine(monkeypatch)
    shares = [(machine.call(1000), machine.call(1, gap=0.1))[0] for _ in range(50)]
    assert np.mean(shares) > 0.85


def test_threads_rest_while_other_processes_hold_the_cores(monkeypatch):
    machine = Machine(monkeypatch)
    machine.cpu_share = 0.7
    assert machine.call(100_000) < 0.1
    machine.cpu_share = 1
    machine.call(60_000)  # the longest rest
    assert machine.call(10_000) > 0.9


def test_a_new_number_of_threads_holds_from_the_next_lap(monkeypatch):
    machine = Machine(monkeypatch)
    machine.call(5000)
    machine.threads = 1
    machine.call(500)
    assert machine.call(5000) == 0
    assert len(machine.wakings) < 30


@pytest.fixture
def wakings(idle_cores, monkeypatch):
    """A streak begins at once, and its laps are short and alternate. Lists the threads woken."""
    counts, wake = [], pool.Pool.wake

    def listed(self, most):
        counts.append(wake(self, most))
        return counts[-1]

    def record(self, *_):
        self.with_threads = not self.with_threads

    monkeypatch.setattr(threads, "_chosen", 3)
    monkeypatch.setattr(streak, "_STREAK_CYCLES", 1)
    monkeypatch.setattr(streak, "_SLOWEST_STREAK", 0)
    monkeypatch.setattr(Contest, "steps_in_lap", lambda self: 5)
    monkeypatch.setattr(Contest, "record", record)
    monkeypatch.setattr(pool.Pool, "wake", listed)
    return counts


WIDTHS = 784, 150, 10
X = np.maximum(normal(400, 784), 0)
CALLS = {
    "borrowed": lambda net: [net.run_one(x)["y"] for x in X],
    "copied": lambda net: [net.run_one(x)["y"] for x in X.astype(np.float64)],
    "minibatch": lambda net: np.concatenate([net.run(x)["y"] for x in np.split(X, 100)]),
    "uneven": lambda net: np.concatenate(
        [net.run(x)["y"] for x in np.split(X, np.cumsum([4, 1, 3] * 49))]
    ),
}


def bits(net, form="borrowed"):
    return np.array(CALLS[form](net)).tobytes()


def on_one_thread(compute):
    gx.set_num_threads(1)
    result = compute()
    gx.set_num_threads(3)
    return result


@pytest.mark.parametrize("form", CALLS)
def test_a_streak_changes_no_bit(wakings, form):
    net = perceptron(WIDTHS)
    found = np.array(CALLS[form](net))
    assert len(wakings) > 3 and max(wakings) > 1
    expected = torch_perceptron(net, WIDTHS)(torch.tensor(X).double()).detach()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found.tobytes() == on_one_thread(lambda: bits(perceptron(WIDTHS), form))


def test_brief_calls_of_learn_change_no_bit(wakings):
    def trained():
        net = perceptron((256, 150, 10))
        for seed in range(40):
            net.learn(normal(8, 256, seed=seed), normal(8, 10, seed=seed), minibatch_size=8)
        return [weight.tobytes() for weight in net.state_dict().values()]

    found = trained()
    assert max(wakings) > 1
    assert found == on_one_thread(trained)


@pytest.mark.parametrize("widths", [(2, 10, 1), (64,) * 13])
def test_small_kernels_wake_nothing(wakings, widths):
    net = perceptron(widths)
    for x in normal(200, 4, widths[0]):
        net.run(x)
    assert not wakings


def test_the_longest_call_sets_the_threads(wakings):
    net = perceptron((784, 48))
    for rows in [40, 1] * 100:
        net.run(X[:rows])
    assert set(wakings) == {3}


def test_ctrl_c_at_any_call_leaves_the_threads_usable(wakings):
    net = perceptron(WIDTHS)
    expected = bits(net)
    for countdown in range(1, 100):
        wakings.clear()  # each try starts just after a waking, so that they cover every call
        assert any(net.run_one(x) and wakings for x in X)
        assert is_interrupted(countdown, bits, net)
    wakings.clear()
    assert bits(net) == expected
    assert max(wakings) > 1 and not pool.shared_pool().words[PoolWord.ACTIVE]


def test_borrowed_calls_keep_the_gil_from_lap_to_lap(wakings, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 1)
    monkeypatch.setattr(streak, "_CALLS_WITHOUT_THREADS", 5)
    net, done, turns = perceptron(WIDTHS), threading.Event(), []
    bits(net)

    def take_turns():
        while not done.wait(1e-5):
            turns.append(None)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(600)  # the other thread runs only if the GIL is let go
    try:
        threading.Thread(target=take_turns).start()
        wakings.clear()
        turns.clear()
        CALLS["borrowed"](net)
        assert len(wakings) > 3 and not turns
    finally:
        done.set()
        sys.setswitchinterval(interval)


def test_a_system_may_have_no_thread_to_give(wakings, monkeypatch):
    expected = bits(perceptron(WIDTHS)), trained_bits()
    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    assert (bits(perceptron(WIDTHS)), trained_bits()) == expected
    assert wakings[-1] == 1


def test_workers_go_to_sleep_after_a_streak(wakings):
    bits(perceptron(WIDTHS))
    words, deadline = pool.shared_pool().words, time.perf_counter() + 60
    while words[PoolWord.AWAKE] and time.perf_counter() < deadline:
        time.sleep(0.001)
    assert max(wakings) > 1 and not words[PoolWord.AWAKE]


def test_nothing_is_compiled_in_the_middle_of_a_streak(wakings, monkeypatch):
    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(threads, "_chosen", 1)
    monkeypatch.setattr(streak, "_STREAK_CYCLES", 1_000_000)
    net = perceptron(WIDTHS)
    for x in X[:3]:
        net.run_one(x)
    assert not wakings
    monkeypatch.delattr(jit, "load")
    bits(net)
    assert wakings


def test_streaks_and_long_calls_may_share_the_pool(wakings):
    nets = {form: perceptron(WIDTHS) for form in CALLS}
    jobs = [trained_bits, *(lambda form=form: bits(nets[form], form) for form in CALLS)]
    expected = on_one_thread(lambda: [job() for job in jobs])
    with ThreadPoolExecutor(len(jobs)) as callers:
        found = list(callers.map(lambda job: {job() for _ in range(4)}, jobs))
    assert max(wakings) > 1
    assert found == [{result} for result in expected]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_goes_on_with_its_parents_streak(wakings, monkeypatch):
    monkeypatch.setattr(Contest, "record", lambda *_: None)
    net, context = perceptron(WIDTHS), multiprocessing.get_context("fork")
    expected = on_one_thread(lambda: bits(perceptron(WIDTHS)))
    child = context.Process(target=lambda: sys.exit(bits(net) != expected), daemon=True)
    bits(net)
    child.start()
    child.join(120)
    assert max(wakings) > 1 and child.exitcode == 0


def test_python_exits_in_the_middle_of_a_streak():
    script = """
import threading, time, numpy as np, graphc as gx
net, x = gx.Composition(), np.ones(784, np.float32)
net.node("y", net.add("fc", gx.nn.Linear(784, 256))(net.input("x", 784)))
for _ in range(3):
    net.run_one(x)
threading.Thread(target=lambda: all(iter(lambda: net.run_one(x), None)), daemon=True).start()
time.sleep(0.2)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
