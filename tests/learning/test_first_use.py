"""Schedules, optimizers and iterables, in the ways that people combine them."""

import dataclasses

import numpy as np
import pytest

import graphc as gx
from graphc.schedules import cosine, exponential, linear, warmup
from tests.models import close, data, mlp, same_weights

X, Y = data(4)
QUICK = {"execution_mode": "numpy"}
STEPS = np.arange(9)


@pytest.mark.parametrize(
    "schedule",
    [
        linear(1, 3, 5),
        cosine(2, 5, 1),
        exponential(2, 0.5, 3),
        warmup(2, 4),
        warmup(2, cosine(1, 4)),
    ],
)
def test_a_schedule_scales_as_a_number(schedule):
    rates = schedule(STEPS)
    close((2 * schedule)(STEPS), 2 * rates)
    close((np.float64(0.5) * schedule / 4)(STEPS), rates / 8)
    close((gx.each([1, 3]) * schedule)(STEPS), [rates, 3 * rates])
    close((schedule * gx.each([1, 3]) / gx.each([2, 1]))(STEPS), [rates / 2, 3 * rates])


def test_a_callback_may_halve_a_schedule():
    net, twin = mlp(), mlp()

    def halve(event):
        net.optimizer.lr /= 2

    optimizer = gx.SGD(linear(0.1, 0, 10))
    net.learn(X, Y, optimizer=optimizer, epochs=2, callbacks={"epoch": halve}, **QUICK)
    by_hand = gx.SGD(lambda step: (0.1 - 0.01 * step) / 2 ** (step // 4))
    twin.learn(X, Y, optimizer=by_hand, epochs=2, **QUICK)
    same_weights(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: warmup(2, lambda step: 1) * 2, "Write the factor into it"),
        (lambda: linear(1, 0, 2) * linear(1, 0, 2), "`factor` must be a finite number"),
        (lambda: gx.SGD(-1 * linear(1, 0, 2)), "cannot be negative"),
        (lambda: gx.SGD(lambda step: gx.exp(-step)), "at step 0, the result of the schedule"),
    ],
)
def test_bad_schedules(make, message):
    with pytest.raises(gx.InputError, match=message):
        mlp().learn(X, Y, optimizer=make(), **QUICK)


@pytest.mark.parametrize("is_hashable", [False, True])
def test_optimizers_that_are_equal_keep_their_own_moments(is_hashable):
    @dataclasses.dataclass(unsafe_hash=is_hashable)
    class Heavy(gx.Optimizer):
        lr: float = 0.1

        def __post_init__(self):
            super().__init__(self.lr)

        def init(self, weight):
            return gx.zeros_like(weight)

        def update(self, weight, gradient, mean, lr):
            return weight - lr * (mean / 2 + gradient), mean / 2 + gradient

    net, population = mlp(), gx.Population([mlp()])
    for optimizer in [Heavy(), Heavy()]:
        net.learn(X, Y, optimizer=gx.SGD(0.1, momentum=0.5), **QUICK)
        population.learn(X, Y, optimizer=optimizer, **QUICK)
    same_weights(population[0].state_dict(), net.state_dict())


def test_members_minimize_over_their_own_minibatches():
    net, population = mlp(), gx.Population([mlp(), mlp()])
    population.learn([(gx.each([X[:1], X]), None)], minimize="y", **QUICK)
    net.learn([(X, None)], minimize="y", **QUICK)
    same_weights(population[1].state_dict(), net.state_dict())


@pytest.mark.parametrize("targets", [None, Y[:, 0]])
def test_profile_takes_a_state_that_lasts_for_one_pass(mode, targets):
    net = gx.Composition(dtype="float64")
    trial = net.state("trial", 0)
    net.update(trial, lambda count: count + 1)
    net.node("y", net.input("x", ()) * net.parameter("gains", np.ones(len(X)))[trial])
    assert "y" in net.profile(X[:, 0], targets, execution_mode=mode).seconds
    assert net.state_dict()["trial"] == 0
