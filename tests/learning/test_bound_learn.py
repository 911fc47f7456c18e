"""Brief calls of `learn` in a row, which in LLVM mode take a shorter path from the third on."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch

import graphc as gx
from graphc import runnable
from graphc.driver import pace
from graphc.driver.bound import BoundCalls
from graphc.learning.bound_learn import BoundLearn
from tests.models import by_hand, close, constant, data, identical, mlp, same_weights


@pytest.fixture
def repeats(monkeypatch):
    """Grows with each call that takes the short path. No call counts as slow."""
    taken, take = [], BoundLearn.take
    monkeypatch.setattr(BoundLearn, "take", lambda *given: taken.append(1) or take(*given))
    monkeypatch.setattr(pace, "BLOCK_SECONDS", 1e6)
    return taken


def unbound(net):
    """`net`, whose calls all take the general path."""
    net._bound.note = lambda *_: None
    return net


def test_online_learning(repeats):
    net, (x, y), optimizer = mlp(), data(40), gx.Adam(0.05)
    steps = by_hand(
        net.state_dict(), x, y, size=2, optimizer=lambda w: torch.optim.Adam(w.values(), 0.05)
    )
    options = {"optimizer": optimizer, "minibatch_size": 2}
    histories = [net.learn(x[i : i + 4], y[i : i + 4], **options) for i in range(0, 40, 4)]
    losses = np.reshape([step.loss for step in steps], (10, 2))
    close([history.losses for history in histories], losses)
    close([history.epoch_losses for history in histories], losses.mean(1, keepdims=True))
    same_weights(net.state_dict(), steps[-1].weights)
    assert len(repeats) == 7  # the first call brings a new optimizer, and two more bind it


@pytest.mark.parametrize(
    ("options", "is_short"),
    [
        ({"epochs": 3, "reduction": "sum"}, True),
        ({"max_grad_norm": 0.1, "loss": {"y": "l1"}, "sync": {"parameters": "epoch"}}, True),
        ({"shuffle": True, "epochs": 2}, True),
        ({"optimizations_per_minibatch": 2}, False),
        ({"retain": {"losses": "trial"}}, False),
        ({"epochs": 9, "patience": 1, "min_delta": 9.0}, False),
    ],
)
def test_it_gives_the_bits_of_the_long_path(repeats, options, is_short):
    short, long = gx.Composition(), unbound(gx.Composition())
    for net in (short, long):
        x = net.add("fc", gx.nn.Linear(3, 2))(net.input("x", 3))
        net.node("y", net.add("norm", gx.nn.BatchNorm(2))(x))
        net.optimizer = gx.SGD(0.1, momentum=0.5, dampening=0.1)
    options = {**options, "minibatch_size": 4}
    for seed in range(5):
        x, y = (np.asfortranarray(part) for part in data(10, seed))
        found, expected = short.learn(x, y, **options), long.learn(x, y, **options)
        assert found.losses.tolist() == expected.losses.tolist()
        assert found.epoch_losses.tolist() == expected.epoch_losses.tolist()
    for net in (short, long):
        net.learn(x, y, minibatch_size=5, shuffle=True)  # its order follows the count of epochs
    identical(short.state_dict(), long.state_dict())
    assert len(repeats) == 3 * is_short


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net.optimizer, "lr", 0.3),
        lambda net: setattr(net.optimizer, "eps", 0.1),
        lambda net: net.optimizer.rates.update(fc1=0.0),
        lambda net: setattr(net, "optimizer", gx.SGD(0.2)),
        lambda net: net.load_state_dict({"fc1.bias": np.ones(4)}, strict=False),
        lambda net: setattr(net, "outputs", ["hidden"]) or setattr(net, "outputs", ["y"]),
        lambda net: net.learn([[1, 2, 3]], {"hidden": [[0, 0, 0, 0]]}, execution_mode="numpy"),
        lambda net: net.learn([[1, 2, 3]], [[0, 0]], execution_mode="numpy"),
    ],
)
def test_it_follows_changes_between_calls(repeats, change):
    (x, y), results = data(4), []
    for net in mlp(), unbound(mlp()):
        net.optimizer = gx.Adam(0.1)
        for call in range(6):
            if call == 3:
                change(net)
            net.learn(x, y)
        results.append(net.state_dict())
    identical(*results)
    assert repeats


def test_it_still_checks(repeats):
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("fc", gx.nn.Linear(3, 2))(net.input("x", 3)))
    x, labels = data(2)[0], np.array([0.0, 1.0])
    options = {"loss": "cross_entropy", "minibatch_size": 2}
    for bad_x, bad_labels, changed, error, message in [
        (x, labels * 2, {}, gx.InputError, "example 1"),
        (x, labels / 2, {}, gx.InputError, "whole numbers"),
        (x, labels, {"minibatch_size": 2.0}, gx.InputError, "minibatch_size"),
        (x * [[1], [np.nan]], labels, {}, gx.DivergenceError, "step 0.*example 1 holds nan"),
    ]:
        for _ in range(2):
            net.learn(x, labels, **options)
        before = net.state_dict()
        with pytest.raises(error, match=message):
            net.learn(bad_x, bad_labels, **options | changed)
        identical(net.state_dict(), before)
    assert len(repeats) > 3


def tagger(is_noisy=True):
    net = gx.Composition(dtype="float64")
    words = net.input("words", ("time", 3))
    words = net.add("drop", gx.nn.Dropout(0.3))(words) if is_noisy else words
    net.node("tags", net.add("fc", gx.nn.Linear(3, 2))(words - gx.sum(words, 0) / 9))
    net.optimizer = gx.Adam(0.1)
    return net


def sentences(*lengths):
    words = [data(length, seed=length)[0] for length in lengths]
    return words, [(x[:, 0] > 0).astype(int) for x in words]


@pytest.mark.parametrize("held_as", [list, gx.Ragged.from_list])
@pytest.mark.parametrize(
    ("is_noisy", "loss", "epochs"),
    [(True, "cross_entropy", 2), (False, "cross_entropy", 1), (False, "mse", 1), (False, "mse", 2)],
)
def test_ragged_calls_give_the_bits_of_the_long_path(repeats, held_as, is_noisy, loss, epochs):
    short, long = tagger(is_noisy), unbound(tagger(is_noisy))
    options = {"loss": loss, "minibatch_size": 2, "epochs": epochs}
    for lengths in (3, 1, 4), (1, 5, 9), (2, 6, 5), (3, 3, 3), (80, 2, 7), (2, 0, 1):
        words, labels = sentences(*lengths)
        pair = words, [np.eye(2, dtype="f4")[x] for x in labels] if loss == "mse" else labels
        found = short.learn(*map(held_as, pair), **options)
        assert found.losses.tolist() == long.learn(*pair, **options).losses.tolist()
    identical(short.state_dict(), long.state_dict())
    assert len(repeats) == 4


@pytest.mark.parametrize("shift", [0, 1], ids=["the input's axis", "a derived axis"])
def test_ragged_floats_are_still_checked(repeats, shift):
    def ragged(width, *lengths):
        return gx.Ragged.from_list([np.ones((length, width)) for length in lengths])

    net = gx.Composition()
    words = net.input("words", ("time", 3))
    net.node("y", net.add("fc", gx.nn.Linear(3, 2))(words[1:] if shift else words))
    x, y = ragged(3, 3 + shift, 4 + shift), ragged(2, 3, 4)
    for bad_x, bad_y, message in [
        (x, ragged(2, 4, 3), "lengths must match"),
        (x, ragged(3, 3, 4), "target 'y' has rows of shape"),
        (ragged(2, *x.lengths), y, "input 'words' has rows of shape"),
    ]:
        for _ in range(2):
            net.learn(x, y)
        before, taken = net.state_dict(), len(repeats)
        with pytest.raises(gx.InputError, match=message):
            net.learn(bad_x, bad_y)
        identical(net.state_dict(), before)
        assert len(repeats) == taken + 1


@pytest.mark.parametrize("is_noisy", [True, False])
def test_ragged_calls_are_still_checked(repeats, is_noisy):
    net, (words, labels) = tagger(is_noisy), sentences(3, 4)
    for bad_words, bad_labels, error, message in [
        (words, labels[::-1], gx.InputError, "lengths must match"),
        (words, [labels[0], labels[1] + 2], gx.InputError, "example 1"),
        ([words[0], words[1][:, :2]], labels, gx.InputError, "example 1"),
        ([words[0] * np.nan, words[1]], labels, gx.DivergenceError, "example 0 holds nan"),
    ]:
        for _ in range(2):
            net.learn(words, labels, loss="cross_entropy")
        before, taken = net.state_dict(), len(repeats)
        with pytest.raises(error, match=message):
            net.learn(bad_words, bad_labels, loss="cross_entropy")
        identical(net.state_dict(), before)
        assert len(repeats) == taken + 1


def test_probabilities_are_not_taken_for_labels(repeats):
    short, long, (words, labels) = tagger(), unbound(tagger()), sentences(3, 4)
    for targets in [labels] * 3 + [[np.eye(2)[x] * 0.8 + 0.1 for x in labels]] * 3:
        short.learn(words, targets, loss="cross_entropy")
        long.learn(words, targets, loss="cross_entropy")
    identical(short.state_dict(), long.state_dict())
    assert len(repeats) == 4  # of which the one for labels declines two


def test_rows_of_another_shape_are_refused(repeats):
    net, (x, y) = mlp(), data(4)
    for _ in range(3):
        net.learn(x, y)
    with pytest.raises(gx.InputError, match="'x' has shape"):
        net.learn(np.ones((4, 2)), y)
    assert len(repeats) == 2


def test_sequences_that_outgrow_a_bound_block_go_the_long_way(repeats, monkeypatch):
    monkeypatch.setattr(pace, "BLOCK_BYTES", 2000)
    short, long, long_calls = tagger(False), unbound(tagger(False)), []
    run = runnable.Training.run
    monkeypatch.setattr(runnable.Training, "run", lambda *x: long_calls.append(1) or run(*x))
    for length in 3, 4, 5, 900:
        pair = sentences(length, 2)
        short.learn(*pair, loss="cross_entropy", epochs=2)
        long.learn(*pair, loss="cross_entropy", epochs=2)
    identical(short.state_dict(), long.state_dict())
    assert (len(repeats), len(long_calls)) == (2, 7)


def test_it_keeps_no_data_and_no_history(repeats):
    net = constant()
    for _ in range(4):
        x, y = np.zeros(3), np.ones(3)
        watched = [weakref.ref(kept) for kept in (x, y, net.learn(x, y))]
        del x, y
        gc.collect()
        assert not any(ref() is not None for ref in watched)
    assert repeats


def test_a_weight_that_overflows_is_reported(repeats):
    net = constant(0.0, "float32")
    net.optimizer = gx.SGD(0.0)
    for _ in range(3):
        net.learn(np.zeros(1), np.full(1, 1e10))
    net.optimizer.lr = 1e30
    with pytest.raises(gx.DivergenceError, match="'w' is not finite"):
        net.learn(np.zeros(1), np.full(1, 1e10))
    assert len(repeats) == 2


def test_every_option_is_part_of_the_key(monkeypatch):
    keys = []
    monkeypatch.setattr(BoundCalls, "take", lambda self, key, given: keys.append(key) or "taken")
    names = inspect.signature(gx.Composition.learn).parameters.keys()
    net, names = mlp(), names - {"self", "inputs", "targets", "optimizer"}
    for options in {}, *({name: "other"} for name in names):
        net.learn(*data(), **options)
    assert len(set(keys)) == 1 + len(names)
