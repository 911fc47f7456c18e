"""A batch norm that would never see two rows is refused. A short minibatch among others is not."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.models import close, identical

X = 100 + np.arange(5.0)[:, None]
Y = np.zeros((5, 1))


def normed(shape=1, *, frozen=False, **options):
    net, norm = gx.Composition(dtype="float64"), gx.nn.BatchNorm(1, **options)
    y = net.add("norm", norm.freeze() if frozen else norm)(net.input("x", shape))
    net.node("y", net.add("fc", gx.nn.Linear(1, 1))(y))
    return net


def pairs(*sizes):
    return [(X[:size], Y[:size]) for size in sizes]


def running_mean(net):
    return net.state_dict()["norm.running_mean"].item()


LONE = {
    "the default size": lambda: ((X, Y), {}),
    "one example": lambda: ((X[:1], Y[:1]), {"minibatch_size": 4}),
    "no updates": lambda: ((X, Y), {"update_state": False}),
    "a list": lambda: ((pairs(1, 1, 1),), {}),
    "a generator": lambda: ((iter(pairs(1, 1)),), {}),
    "an endless generator": lambda: ((iter(lambda: pairs(1)[0], None),), {}),
}


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
@pytest.mark.parametrize("feed", LONE)
@pytest.mark.parametrize("tracked", [True, False])
def test_minibatches_of_one_row_are_refused(mode, feed, tracked):
    net, (given, options) = normed(track_running_stats=tracked), LONE[feed]()
    before = net.state_dict()
    with pytest.raises(gx.InputError, match=r"BatchNorm 'norm' needs two rows.*2 or more"):
        net.learn(*given, execution_mode=mode, **options)
    identical(net.state_dict(), before)


def test_the_layer_is_named_wherever_it_comes_from(tmp_path):
    outer = gx.Composition(dtype="float64")
    outer.node("y", outer.add("inner", normed())(outer.input("x", 1))["y"])
    outer.save(tmp_path / "net.gx")
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).double()
    imported = gx.from_torch(module, torch.tensor(X))
    for net, name in [
        (outer, "'inner.norm'"),
        (gx.load(tmp_path / "net.gx"), "'inner.norm'"),
        (imported, "'1'"),
        (normed(affine=False), "'norm'"),
        (normed(affine=False, track_running_stats=False), "without weights"),
    ]:
        with pytest.raises(gx.InputError, match=f"BatchNorm {name} needs.*`minibatch_size`"):
            net.learn(X, Y)


def test_only_the_layer_with_one_row_is_named():
    net = gx.Composition()
    rows = net.add("by_row", gx.nn.BatchNorm(1))(net.input("x", ("time", 1)))
    net.node("y", net.add("pooled", gx.nn.BatchNorm(1))(gx.max(rows, 0)))
    with pytest.raises(gx.InputError, match="BatchNorm 'pooled' needs"):
        net.learn([X, X], Y[:2])


@pytest.mark.parametrize("shape", [(1, 1), ("time", 1)])
def test_examples_of_one_row_each_are_refused(mode, shape):
    with pytest.raises(gx.InputError, match="BatchNorm 'norm'"):
        normed(shape).learn(X[:, None], Y[:, None], execution_mode=mode)


def test_a_trained_layer_is_refused_too(mode):
    net = normed()
    for _ in range(3):
        net.learn(X, Y, minibatch_size=5, execution_mode=mode)
    for count in 5, 1:
        with pytest.raises(gx.InputError, match="freeze"):
            net.learn(X[:count], Y[:count], execution_mode=mode)


@pytest.mark.parametrize(
    "learn",
    [
        lambda learn: learn(X, Y, minibatch_size=4),
        lambda learn: learn(pairs(4, 1)),
        lambda learn: learn(iter(pairs(1, 1, 4))),
        lambda learn: [learn(X[i : i + 4], Y[i : i + 4], minibatch_size=4) for i in (0, 4)],
    ],
    ids=["last", "last of a list", "first of a generator", "last of the caller's loop"],
)
def test_a_short_minibatch_is_allowed(mode, learn):
    net = normed()
    learn(lambda *given, **options: net.learn(*given, execution_mode=mode, **options))
    close(running_mean(net), 10.15)


def test_looking_ahead_allows_for_a_generator_that_reuses_its_arrays(mode):
    def reusing():
        targets = np.empty((2, 1))
        for size, value in (1, 1), (1, 2), (2, 3):
            targets[:] = value
            yield X[:size], targets[:size]

    history = normed().learn(reusing(), retain={"targets": "trial"}, execution_mode=mode)
    assert history.targets["y"].ravel().tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize("shape", [(4, 1), ("time", 1)])
def test_one_example_of_several_rows_is_enough(mode, shape):
    net = normed(shape)
    net.learn([X[:4]], [Y[:4]], execution_mode=mode)
    close(running_mean(net), 10.15)


def test_a_frozen_or_unused_layer_needs_no_rows(mode):
    net = normed(frozen=True)
    assert len(net.learn(X / 100, Y, execution_mode=mode).losses) == 5
    net = normed()
    net.node("other", net.parameter("w", [1.0]))
    assert len(net.learn(X, {"other": Y}, execution_mode=mode).losses) == 5


def test_running_without_running_statistics_needs_two_rows(mode):
    net = normed(track_running_stats=False)
    options = {"execution_mode": mode}
    for _ in range(3):  # a call that is repeated goes a shorter way
        net.run(X, **options)
    for call in [
        lambda: net.run(X[:1], **options),
        lambda: net.run(X, minibatch_size=1, **options),
        lambda: net.run_one(X[0], **options),
        lambda: net.learn(X, Y, minibatch_size=5, validation=(X[:1], Y[:1]), **options),
    ]:
        with pytest.raises(gx.InputError, match=r"BatchNorm 'norm'.*track_running_stats"):
            call()


def test_run_leaves_no_example_alone(mode):
    net, x = normed(track_running_stats=False), np.arange(4097.0)[:, None]
    parts = net.run(x, batched_results=True, execution_mode=mode)["y"]
    assert list(map(len, parts)) == [4097]
