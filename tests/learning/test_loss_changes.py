"""The numbers that a loss reads may change, between calls and in callbacks."""

import dataclasses
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.learning.guards import Guards
from tests.driver.test_compiling import programs  # noqa: F401
from tests.models import close

ONE = np.ones((1, 1))
SCALE = 1.0


def line():
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", [0.0]) * net.input("x", 1))
    return net


def scaled(output, target, scale):
    return scale * gx.sum((output - target) ** 2)


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    def loss(self, output, target):
        return scaled(output, target, self.scale)


def in_a_closure():
    scale = 1

    def change(value):
        nonlocal scale
        scale = value

    return lambda y, t: scaled(y, t, scale), change


def in_a_global():
    change = functools.partial(setattr, sys.modules[__name__], "SCALE")
    change(1.0)
    return lambda y, t: scaled(y, t, SCALE), change


def in_an_item(holder, key):
    return lambda y, t: scaled(y, t, float(holder[key])), functools.partial(holder.__setitem__, key)


def in_an_attribute(holder):
    return lambda y, t: scaled(y, t, holder.scale), functools.partial(setattr, holder, "scale")


def in_a_method():
    settings = Settings()
    return settings.loss, functools.partial(setattr, settings, "scale")


def in_a_class():
    kind = type("Config", (), {"scale": 1.0})
    return in_an_attribute(type("Derived", (kind,), {})())[0], in_an_attribute(kind)[1]


def in_a_partial():
    loss = functools.partial(scaled, scale=1.0)
    return loss, lambda value: loss.keywords.update(scale=value)


def in_a_dict_of_losses():
    loss = {"y": "sse"}
    return loss, lambda value: loss.update(y=functools.partial(scaled, scale=value))


def in_an_array():
    weights = np.ones(1)
    return lambda y, t: gx.sum(weights * (y - t) ** 2), weights.fill


SEEN = [
    in_a_closure,
    in_a_global,
    in_a_method,
    in_a_class,
    in_a_partial,
    in_a_dict_of_losses,
    in_an_array,
    lambda: in_an_item({"scale": 1.0}, "scale"),
    lambda: in_an_item([1.0], 0),
    lambda: in_an_attribute(SimpleNamespace(scale=1.0)),
]
OPAQUE = [lambda: in_an_item(torch.ones(1), 0), lambda: in_an_item(np.ones(100_000), 5)]


def check_callback(mode, make, moment):
    net, (loss, change) = line(), make()
    ones, epochs = (ONE, 10) if moment == "epoch" else (np.ones((10, 1)), 1)
    options = {"optimizer": gx.SGD(0.1), "epochs": epochs, "execution_mode": mode}
    history = net.learn(ones, ones, loss=loss, callbacks={moment: lambda _: change(0)}, **options)
    close(net.state_dict()["w"], [0.2])
    assert history.losses.tolist() == [1] + [0] * 9


@pytest.mark.parametrize("moment", ["epoch", "minibatch"])
@pytest.mark.parametrize("make", SEEN + OPAQUE)
def test_the_new_loss_counts_from_the_next_step(mode, make, moment):
    check_callback(mode, make, moment)


def test_in_compiled_torch():
    check_callback("torch", in_a_closure, "epoch")


@pytest.mark.parametrize("make", SEEN)
def test_guards_hold_until_something_changes(make):
    loss, change = make()
    guards = Guards(loss)
    assert guards.hold()
    change(0.5)
    assert not guards.hold()


def test_an_idle_callback_traces_nothing():
    traces, ones = [], np.ones((50, 1))

    def loss(output, target):
        traces.append(None)
        return scaled(output, target, 1)

    line().learn(ones, ones, loss=loss, callbacks={"minibatch": lambda _: None})
    assert len(traces) == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_annealing_compiles_twice(mode, programs, is_stream):  # noqa: F811
    net, (loss, change), scales = line(), in_a_closure(), [1, 2, 0.5, 0, 0.25, 1]
    remaining, ones = iter(scales), np.ones((3, 1))
    net.learn(
        *([[(ONE, ONE)] * 3] if is_stream else [ones, ones]),
        loss=loss,
        optimizer=gx.SGD(0.1),
        epochs=2,
        callbacks={"before_minibatch": lambda _: change(next(remaining))},
        execution_mode=mode,
    )
    close(net.state_dict()["w"], [1 - np.prod(1 - 0.2 * np.array(scales))])
    assert len(programs) == 2


def test_a_generator_may_change_the_loss(mode):
    net, (loss, change) = line(), in_a_closure()

    def minibatches():
        for scale in (1, 0, 0):
            change(scale)
            yield ONE, ONE

    net.learn(minibatches(), loss=loss, optimizer=gx.SGD(0.1), execution_mode=mode)
    close(net.state_dict()["w"], [0.2])


def test_validation_follows_the_loss(mode):
    loss, change = in_a_closure()
    history = line().learn(
        ONE,
        ONE,
        loss=loss,
        optimizer=gx.SGD(0),
        epochs=3,
        validation=(ONE, 2 * ONE),
        callbacks={"epoch": lambda event: change(event.epoch + 2)},
        execution_mode=mode,
    )
    assert history.validation_losses.tolist() == [4, 8, 12]


def test_new_numbers_compile_nothing_after_the_first_change(mode, programs):  # noqa: F811
    net, scales = line(), [1, 0.5, 0, 2, 1, -0.25]
    for scale in scales:
        loss = functools.partial(scaled, scale=scale)
        net.learn(ONE, ONE, loss=loss, optimizer=gx.SGD(0.1), execution_mode=mode)
    close(net.state_dict()["w"], [1 - np.prod(1 - 0.2 * np.array(scales))])
    assert len(programs) == 2 and list(net.state_dict()) == ["w"]


def test_numbers_that_were_equal_change_apart_inside_a_loop(mode, programs):  # noqa: F811
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", 1.0) * net.input("x", ("t",)))
    for decay, gain in [(1.0, 1.0), (0.5, 2.0), (0.25, 1.0), (3.0, 3.0)]:

        def loss(output, target, decay=decay, gain=gain):
            return gain * gx.scan(lambda total, x: (decay * total + x, x), 0.0, output - target)[0]

        value, gradients = net.gradients([[1.0, 2]], [[0.0, 0]], loss=loss, execution_mode=mode)
        close([value, gradients["w"]], [gain * (decay + 2)] * 2)
    assert len(programs) == 2


def test_errors_and_the_harness_know_a_changed_number():
    net = line()
    for scale in (1, 2):
        loss = functools.partial(scaled, scale=scale)
        gx.testing.assert_equivalent(net, ONE, ONE, loss=loss, modes=["numpy", "llvm"])
        net.learn(ONE, ONE, loss=loss)
        with pytest.raises(gx.DivergenceError, match="target 'y'"):
            net.learn(ONE, np.nan * ONE, loss=loss)
        with pytest.raises(gx.InputError, match="nothing to learn"):
            net.learn(ONE, ONE, loss=lambda y, t, f=loss: f(gx.stop_gradient(y), t))
