"""What schedules, a user's optimizer, metrics and `restore_best` cost. All in LLVM mode."""

import numpy as np
import pytest
from contenders import timed

import graphc as gx
from graphc.schedules import cosine, exponential, linear, warmup

MODELS = {"xor": ((2, 10, 1), 4, 1, 100_000), "mlp": ((784, 256, 10), 2048, 64, 4)}
"""The layers' widths, and the examples, minibatch size and epochs of a call."""
LONG = 10**8


class Adam(gx.Optimizer):
    """As the paper writes it."""

    def init(self, weight):
        return gx.zeros_like(weight), gx.zeros_like(weight), 0

    def update(self, weight, gradient, state, lr):
        mean, square, step = state[0] * 0.9 + 0.1 * gradient, state[1], state[2] + 1
        square = 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / (gx.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return weight - lr * direction, (mean, square, step)


def job(name, **options):
    (inputs, hidden, outputs), examples, size, epochs = MODELS[name]
    net, rng = gx.Composition(seed=0), np.random.default_rng(0)
    x = gx.sigmoid(net.add("fc1", gx.nn.Linear(inputs, hidden))(net.input("x", inputs)))
    net.node("y", gx.sigmoid(net.add("fc2", gx.nn.Linear(hidden, outputs))(x)))
    data = [rng.random((examples, width), np.float32) for width in (inputs, outputs)]
    return lambda: net.learn(*data, minibatch_size=size, epochs=epochs, progress=False, **options)


def ratios(name, plain, *others):
    """The least time with each of the `others` options, over that with the `plain` ones."""
    jobs = [job(name, **options) for options in (plain, *others)]
    least = np.min([[timed(each)[0] for each in jobs] for _ in range(9)], axis=0)
    return (least[1:] / least[0]).tolist()


def test_schedules(claim):
    schedules = {
        "linear": linear(0.1, 0, LONG),
        "cosine": cosine(0.1, LONG, 0.01),
        "exponential": exponential(0.1, 1 - 1 / LONG),
        "warmup": warmup(1000, exponential(0.1, 0.999, every=1000)),
    }
    found = ratios("xor", *({"optimizer": gx.SGD(lr)} for lr in (0.1, *schedules.values())))
    for kind, ratio in zip(schedules, found, strict=True):
        claim(f"xor: time with a {kind} schedule, over a constant rate", ratio, at_most=1.1)


@pytest.mark.parametrize("name", MODELS)
def test_a_users_adam(claim, name):
    (ratio,) = ratios(name, {"optimizer": gx.Adam(1e-3)}, {"optimizer": Adam(1e-3)})
    claim(f"{name}: time with a user's copy of Adam, over `gx.Adam`", ratio, at_most=1.1)


@pytest.mark.parametrize(("name", "most"), [("xor", 1.5), ("mlp", 1.1)])
def test_watching(claim, name, most):
    options = {"metrics": "accuracy"}, {"restore_best": True}
    for (option,), ratio in zip(options, ratios(name, {}, *options), strict=True):
        claim(f"{name}: time with `{option}`, over without", ratio, at_most=most)
