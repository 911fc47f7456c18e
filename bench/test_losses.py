"""What it costs when the numbers in a loss change. All in LLVM mode."""

import numpy as np
import pytest
from contenders import timed

import graphc as gx

X, Y = np.ones((2000, 4), np.float32), np.zeros((2000, 1), np.float32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))


def model():
    net = gx.Composition(seed=0)
    hidden = gx.tanh(net.add("hidden", gx.nn.Linear(4, 16))(net.input("x", 4)))
    net.node("y", net.add("out", gx.nn.Linear(16, 1))(hidden))
    return net


def penalized(penalty):
    return lambda output, target: gx.mean((output - target) ** 2 + penalty * abs(output))


def test_a_new_number_in_each_call(claim):
    net = model()

    def calls(penalties):
        return timed(lambda: [net.learn(X[:64], Y[:64], loss=penalized(x)) for x in penalties])[0]

    calls([0.5])
    same = min(calls([0.5] * 30) for _ in range(5))
    calls([0.25])
    changing = min(calls(np.random.default_rng(i).random(30).tolist()) for i in range(5))
    text = "30 calls, each with a new number in the loss, after the first change, over one number"
    claim(text, changing / same, at_most=1.5)


def test_callbacks_beside_a_loss_function(claim):
    net, idle = model(), {"minibatch": lambda event: None}

    def seconds(loss):
        return timed(lambda: net.learn(X, Y, loss=loss, callbacks=idle))[0]

    named, own = np.min([[seconds("mse"), seconds(penalized(0.5))] for _ in range(5)], axis=0)
    claim(
        "an empty minibatch callback, a loss function over a named loss", own / named, at_most=1.1
    )
