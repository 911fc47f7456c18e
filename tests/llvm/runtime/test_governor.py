"""The choice between threads and one thread: on a made-up clock, and in real calls."""

import itertools

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.runtime import pool
from graphc.llvm.runtime.governor import Governor
from tests.llvm.models import normal, perceptron, trained_bits
from tests.models import identical


def time_taken(row_seconds, minibatches):
    """`row_seconds(with_threads, now)` is the made-up machine. A slice has steps of one size."""
    governor, now = Governor(), 0.0
    for rows, run in itertools.groupby(minibatches):
        left = len(list(run))
        while left:
            steps = min(governor.steps_in_slice(), left)
            seconds = steps * rows * row_seconds(governor.with_threads, now)
            governor.record(seconds, steps, steps * rows)
            now, left = now + seconds, left - steps
    return now


@pytest.mark.parametrize("minibatches", [[1] * 100_000, [100] * 1000, [70, 70, 59, 1] * 500])
@pytest.mark.parametrize("slowdown", [0.3, 0.55, 0.95, 1.05, 2])
def test_the_quicker_way_takes_nearly_all_steps(slowdown, minibatches):
    seconds = time_taken(lambda shared, _: 1e-4 * (slowdown if shared else 1), minibatches)
    assert seconds < 1.05 * 10 * min(slowdown, 1)


@pytest.mark.parametrize(("before", "after", "least"), [(3, 0.5, 2 + 4), (0.5, 3, 2 + 6)])
def test_it_follows_a_machine_that_changes(before, after, least):
    """After two seconds, another process gives up a core, or takes one."""

    def row_seconds(shared, now):
        return 1e-4 * ((before if now < 2 else after) if shared else 1)

    assert time_taken(row_seconds, [1] * 100_000) < 1.1 * least


def test_an_interruption_is_no_defeat():
    delays = itertools.cycle([1] * 9 + [3])
    seconds = time_taken(lambda shared, _: 5e-5 * next(delays) if shared else 1e-4, [1] * 100_000)
    assert seconds < 1.05 * 5 * 1.2


@pytest.fixture
def slices_alternate(three_threads, monkeypatch):
    """Each slice takes two steps, and the other way than the last. Lists the ways."""
    ways = []

    def record(self, *_):
        ways.append(self.with_threads)
        self.with_threads = not self.with_threads

    monkeypatch.setattr(Governor, "steps_in_slice", lambda self: 2)
    monkeypatch.setattr(Governor, "record", record)
    return ways


def test_slices_change_no_bit(slices_alternate):
    found = trained_bits()
    assert set(slices_alternate) == {True, False}
    gx.set_num_threads(1)
    assert found == trained_bits()


@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_bad_loss_ends_the_slices(slices_alternate, step):
    x, y = normal(640, 130), normal(640, 9)
    y[64 * step] = np.nan
    net, expected = perceptron((130, 150, 9)), perceptron((130, 150, 9))
    with pytest.raises(gx.DivergenceError, match=f"step {step}"):
        net.learn(x, y, minibatch_size=64)
    expected.learn(x[: 64 * step], y[: 64 * step], minibatch_size=64)
    identical(net.state_dict(), expected.state_dict())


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
