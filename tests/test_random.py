"""Noise: its distribution, what keys it, and that every mode draws the same."""

import copy
import math

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

SEQUENCES = [np.zeros((n, 2)) for n in (3, 0, 5, 1, 4)]


def noisy(seed=0, dtype="float64"):
    """Draws at the top level, along ragged axes and in nested loops."""
    net = gx.Composition(seed=seed, dtype=dtype)
    x = net.input("x", ("t", 2))
    net.node("top", gx.stack([gx.random.uniform(2), gx.random.uniform(2), gx.random.normal(2)]))
    net.node("rows", x + gx.random.normal(x.shape))
    net.node("pairs", gx.sum(gx.random.uniform(("t", 2, "t")), -1))

    def inner(carry, _):
        return carry, gx.cond(True, gx.random.uniform, lambda: 0)

    net.node("loops", gx.scan(lambda c, row: gx.scan(inner, c, row), 0, x)[1])
    net.node(
        "while",
        gx.while_loop(lambda v: v < 2, lambda v: v + gx.random.uniform(), 0, max_steps=9)[0],
    )
    return net


def draws(net, mode="numpy", **options):
    results = net.run(SEQUENCES, execution_mode=mode, **options).values()
    return np.concatenate([getattr(result, "values", result).ravel() for result in results])


def test_no_two_draws_are_equal(mode):
    net = noisy()
    every = np.concatenate([draws(net, mode), draws(net, mode), draws(noisy(seed=1), mode)])
    assert len(np.unique(every)) == len(every)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_draws_are_the_same_in_every_mode_and_minibatch(mode, size):
    close(draws(noisy(), mode, minibatch_size=size), draws(noisy()))


def test_precision_only_rounds_the_draws(mode):
    close(draws(noisy(dtype="float32"), mode), draws(noisy()), 1e-4)


def test_runs_differ_and_repeat_on_a_new_model(mode):
    first, second = noisy(), noisy()
    runs = [draws(first, mode), draws(first, mode)]
    assert not np.any(runs[0] == runs[1])
    close([draws(second, mode), draws(second, mode)], runs, 0)


def test_draws_do_not_depend_on_what_else_is_being_built():
    def build(distraction):
        net = gx.Composition()
        distraction()
        noise = gx.random.normal(2)
        distraction()
        net.node("y", gx.sum(net.input("x", ("t", 2)) * noise, 0) + noise + gx.random.uniform())
        return net

    close(draws(build(noisy)), draws(build(lambda: None)), 0)


def test_one_draw_used_twice_is_one_draw():
    net = gx.Composition()
    net.input("x", ("t", 2))
    noise = gx.random.normal(3)
    net.node("zero", net.node("a", noise) - net.node("b", 2 * noise) / 2)
    assert not draws(net).any()


def test_nested_calls_and_later_draws_are_fresh(tmp_path):
    inner = gx.Composition(dtype="float64")
    inner.node("y", inner.input("x", ()) + gx.random.uniform())
    net = gx.Composition(dtype="float64")
    x, part = net.input("x", ("t", 2)), net.add("part", inner)
    net.node("calls", gx.stack([part(x=0)["y"], part(x=0)["y"], gx.random.uniform()]))
    net.node("steps", gx.scan(lambda c, row: (c, part(x=row[0])["y"]), 0, x)[1])
    net.save(tmp_path / "net")
    for twin in (gx.load(tmp_path / "net"), copy.deepcopy(net), net.select()):
        twin.outputs = None
        twin.node("later", gx.random.uniform())
        every = draws(twin)
        assert len(np.unique(every)) == len(every) == 33


def test_distributions(mode):
    count = 20_000
    net = gx.Composition(dtype="float64")
    net.input("x", ())
    net.node("uniform", gx.random.uniform(3))
    net.node("normal", gx.random.normal(3))
    net.node("coins", gx.stack([gx.random.bernoulli(0.3), gx.random.bernoulli(gx.asarray(0.8))]))
    results = net.run(np.zeros(count), execution_mode=mode)
    uniform, normal = results["uniform"], results["normal"]
    assert 0 <= uniform.min() < uniform.max() < 1
    close(results["coins"].mean(0), [0.3, 0.8], 4 * 0.5 / math.sqrt(count))

    # Kolmogorov-Smirnov, at a significance of 0.001.
    quantiles = np.vectorize(lambda z: (1 + math.erf(z / math.sqrt(2))) / 2)(normal)
    for sample in (uniform.ravel(), quantiles.ravel()):
        gaps = np.sort(sample) - np.linspace(0, 1, sample.size)
        assert np.abs(gaps).max() < 1.95 / math.sqrt(sample.size)

    neighbours = np.hstack([uniform[1:], uniform[:-1], normal[1:], normal[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(12)).max() < 4.5 / math.sqrt(count)
