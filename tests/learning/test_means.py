"""The loss of an epoch or a run is the mean over its examples."""

import numpy as np
import pytest

import graphc as gx
from tests.models import constant

X, Y = np.zeros(5), np.array([0.0, 0, 0, 0, 10])
FEEDS = {
    "arrays": ((X, Y), {"minibatch_size": 4}),
    "shuffled": ((X, Y), {"minibatch_size": 3, "shuffle": True}),
    "repeated": ((X, Y), {"minibatch_size": 2, "optimizations_per_minibatch": 3}),
    "one minibatch": ((X, Y), {"minibatch_size": 9}),
    "one by one": ((X, Y), {}),
    "iterable": (([(X[:1], Y[:1]), (X[1:4], Y[1:4]), (X[4:], Y[4:])],), {}),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("feed", FEEDS)
def test_examples_weigh_equally(mode, feed, reduction):
    given, options = FEEDS[feed]
    net, seen = constant(), []
    options = options | {"reduction": reduction, "epochs": 2, "execution_mode": mode}
    net.optimizer.lr = 0
    for scale in ("epoch", "run"):
        watch = {"retain": {"losses": scale}, "callbacks": {scale: lambda e: seen.append(e.loss)}}
        history = net.learn(*given, validation=(X, Y), **watch, **options)
        seen.extend([*history.losses, *history.epoch_losses, *history.validation_losses])
    for _ in range(4):  # a call that is repeated goes a shorter way
        seen.extend(net.learn(*given, **options).epoch_losses)
    np.testing.assert_allclose(seen, [20] * 22, rtol=1e-14)


@pytest.mark.parametrize(("reduction", "losses"), [("mean", [50, 100]), ("sum", [200, 100])])
def test_a_minibatch_keeps_the_loss_that_it_minimized(mode, reduction, losses):
    options = {"minibatch_size": 4, "reduction": reduction, "execution_mode": mode}
    history = constant().learn(X, [0, 0, 10, 10, 10], optimizer=gx.SGD(0), **options)
    assert (history.losses.tolist(), history.epoch_losses.tolist()) == (losses, [60])


def test_patience_is_not_misled_by_where_an_example_falls(mode):
    options = {"minibatch_size": 4, "shuffle": True, "epochs": 50, "execution_mode": mode}
    history = constant().learn(X, Y, optimizer=gx.SGD(0), patience=20, **options)
    assert history.epoch_losses.tolist() == [20] * 21


def test_the_bar_shows_the_mean_over_examples(capsys):
    options = {"minibatch_size": 5, "reduction": "sum", "execution_mode": "numpy"}
    constant().learn(X, Y, progress=True, **options)
    assert "loss=20]" in capsys.readouterr().err
