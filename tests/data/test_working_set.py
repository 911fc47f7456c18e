"""The minibatches that graphc chooses follow the examples' real sizes, and the memory there is."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.data import working_set
from graphc.driver import compiled
from tests.models import close

pytestmark = pytest.mark.usefixtures("stored_scores")
ROOM = 1000
LENGTHS = [0, 3, 1, 40, 2, 2, 20, 20, 20, 0, *[1] * 30, 25, 25]
RNG = np.random.default_rng(0)
WORDS = [RNG.standard_normal((n, 2)) for n in LENGTHS]
TARGETS = RNG.standard_normal((len(LENGTHS), 2))
W = np.array([[0.5, -0.25], [0.75, 1.0]])


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(working_set, "_MOST_ELEMENTS", ROOM)
    monkeypatch.setattr(working_set, "_PAIR_ELEMENTS", 1)


@pytest.fixture
def minibatches(monkeypatch):
    """The examples of each step that a backend is given."""
    seen, block = [], compiled.Compiled.block

    def noted(self, steps, scalars):
        seen.extend(steps.indices[a:b] for a, b in pairwise(steps.bounds))
        return block(self, steps, scalars)

    monkeypatch.setattr(compiled.Compiled, "block", noted)
    return seen


def attention(dtype="float64"):
    net = gx.Composition(dtype=dtype)
    x = net.input("x", ("time", 2))
    net.node("y", gx.sum(gx.softmax(x @ net.parameter("w", W) @ x.T) @ x, 0))
    return net


def attended(w):
    return torch.stack([((x @ w @ x.T).softmax(-1) @ x).sum(0) for x in map(torch.tensor, WORDS)])


def assert_fit(minibatches):
    lengths = [np.array(LENGTHS)[examples] for examples in minibatches]
    assert all(len(x) == 1 or (x**2).sum() <= ROOM for x in lengths)
    assert len(lengths) < 12  # the short examples still go together


def check_run(mode, minibatches):
    close(attention().run(WORDS, execution_mode=mode)["y"], attended(torch.tensor(W)))
    assert_fit(minibatches)


def test_run_follows_the_lengths(mode, little_room, minibatches):
    check_run(mode, minibatches)


def test_compiled_torch_follows_the_lengths(little_room, minibatches):
    check_run("torch", minibatches)


def test_validation_follows_the_lengths(mode, little_room, minibatches):
    options = {"optimizer": gx.SGD(0), "validation": (WORDS, TARGETS), "execution_mode": mode}
    history = attention().learn(WORDS[1:2], TARGETS[1:2], **options)
    close(history.validation_losses, [((attended(torch.tensor(W)).numpy() - TARGETS) ** 2).mean()])
    assert_fit(minibatches[1:])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradients_follow_the_lengths(mode, little_room, minibatches, reduction):
    loss, found = attention().gradients(WORDS, TARGETS, reduction=reduction, execution_mode=mode)
    w = torch.tensor(W, requires_grad=True)
    expected = getattr(((attended(w) - torch.tensor(TARGETS)) ** 2).mean(1), reduction)()
    close(loss, expected.item())
    close(found["w"], torch.autograd.grad(expected, w)[0])
    assert_fit(minibatches)


def test_gradients_keep_a_batch_norm_s_minibatch_whole(mode, little_room):
    net, x = gx.Composition(dtype="float64"), RNG.standard_normal((2000, 1))
    net.node("y", net.add("norm", gx.nn.BatchNorm(1))(net.input("x", 1)))
    normalised = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
    close(net.gradients(x, x, execution_mode=mode)[0], ((normalised - x) ** 2).mean())


def test_a_size_that_the_caller_gives_is_kept(mode, little_room, minibatches):
    attention().run(WORDS, minibatch_size=21, execution_mode=mode)
    assert list(map(len, minibatches)) == [21, 21]


def test_batched_results_are_the_minibatches_that_ran(mode, little_room, minibatches):
    parts = attention().run(WORDS, batched_results=True, execution_mode=mode)["y"]
    assert list(map(len, parts)) == list(map(len, minibatches))
    close(np.concatenate(parts), attended(torch.tensor(W)))


def test_noise_does_not_depend_on_the_cuts(mode, little_room):
    def draws(**options):
        net = gx.Composition(dtype="float64")
        x = net.input("x", ("time", 2))
        net.node("y", gx.sum(x @ x.T) + gx.random.normal())
        return net.run(WORDS, execution_mode=mode, **options)["y"]

    close(draws(), draws(minibatch_size=1))


@pytest.mark.parametrize(
    ("shape", "compute", "most"),
    [
        ((20,), lambda x: gx.sum(gx.tanh(x[:, None] * x)), 2),
        ((40,), lambda x: gx.sum(gx.tanh(x[:, None] * x)), 1),
        (("time",), lambda x: gx.sum(gx.tanh(x[1:, None] * x[1:])), 2),
        (("time",), lambda x: gx.scan(lambda h, v: (gx.tanh(h + v), None), gx.zeros(20), x)[0], 2),
        ((20,), lambda x: gx.scan(lambda h, v: (gx.tanh(h + v), None), gx.zeros(20), x)[0], 2),
    ],
    ids=["wide", "wider than the room", "a derived length", "a scan", "a scan of fixed length"],
)
def test_what_else_takes_room(little_room, minibatches, shape, compute, most):
    net = gx.Composition()
    net.node("y", compute(net.input("x", shape)))
    net.run(np.ones((6, 20 if shape == ("time",) else shape[0])), execution_mode="numpy")
    assert max(map(len, minibatches)) == most


def test_little_memory_gives_smaller_minibatches(mode, minibatches, monkeypatch):
    net, words = attention(), np.ones((24, 100, 2))
    net.run(words, execution_mode=mode)
    monkeypatch.setattr(working_set, "memory_limit", lambda: 1 << 22)
    close(net.run(words, execution_mode=mode)["y"], np.full((24, 2), 100))
    assert len(minibatches[0]) == 24 and max(map(len, minibatches[1:])) <= 4


UNDER_A_LIMIT = """
import resource, numpy as np, graphc as gx
gx.set_num_threads(1)
net = gx.Composition()
x = net.input("x", ("time", 2))
net.node("y", gx.mean(gx.softmax(x @ net.parameter("w", np.eye(2)) @ x.T) @ x, 0))
x, y = np.ones((64, 1000, 2), "f4"), np.zeros((64, 2), "f4")
net.learn(x[:2, :3], y[:2], minibatch_size=2, validation=(x[:2, :3], y[:2]))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
history = net.learn(x[:2], y[:2], minibatch_size=2, validation=(x, y))
print(history.validation_losses[0], net.run(x)["y"].mean(), net.gradients(x, y)[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_what_learns_under_a_limit_also_validates_and_runs():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(list(map(float, done.stdout.split())), [1, 1, 1], rtol=1e-4)


@pytest.mark.parametrize(("max_steps", "sizes"), [(100, [10, 10, 5]), (5, [25])])
def test_only_a_gradient_makes_room_for_a_while_loops_rounds(
    mode, little_room, minibatches, max_steps, sizes
):
    net = gx.Composition(dtype="float64")
    w, x = net.parameter("w", 1.0), net.input("x", ())
    net.node("y", gx.while_loop(lambda y: y < 3, lambda y: y + w, x, max_steps=max_steps)[0])
    zeros = np.zeros(25)
    loss, gradients = net.gradients(zeros, zeros, execution_mode=mode)
    close([loss, gradients["w"]], [9, 18])
    net.run(zeros, execution_mode=mode)
    assert list(map(len, minibatches)) == [*sizes, 25]
