"""The oracle of populations: each member alone. And the models that they are tried on."""

import copy

import numpy as np

import graphc as gx
from graphc.marks import map_each
from tests.models import close, mlp, same_weights

SIZE = 3


def own(tree, member):
    """Data or options, with one member's value for each `gx.each`."""
    return map_each(tree, lambda marked: marked.values[member])


def same(found, expected):
    """Arrays, `Ragged`s, or lists or dicts of them."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[name] for name in expected], list(expected.values())
    if isinstance(expected, list | gx.Ragged):
        assert type(found) is type(expected)
        for one, other in zip(found, expected, strict=True):
            same(one, other)
    else:
        close(found, expected)


def same_history(found, expected):
    curves = "losses", "epoch_losses", "validation_losses", "metrics", "validation_metrics"
    for name in *curves, "outputs", "targets":
        same(getattr(found, name), getattr(expected, name))


def learn_both(nets, inputs, targets, mode, make=gx.SGD, numbers=None, **options):
    """Train a population, and copies of its members alone. Return the population and the copies."""
    numbers, population, nets = numbers or {"lr": 0.1}, gx.Population(nets), copy.deepcopy(nets)
    histories = population.learn(
        inputs, targets, optimizer=make(**numbers), execution_mode=mode, **options
    )
    assert len(histories) == len(nets) and not histories.diverged.any()
    for i, net in enumerate(nets):
        given = own(inputs, i), own(targets, i)
        optimizer = make(**own(numbers, i))
        history = net.learn(*given, optimizer=optimizer, execution_mode="numpy", **own(options, i))
        same_history(histories[i], history)
        same_weights(population[i].state_dict(), net.state_dict())
    return population, nets


def mlps(size=SIZE):
    return [mlp(seed=seed) for seed in range(size)]


def restless(seed):
    """Ragged data, a loop, a branch, noise, a batch norm and a state."""
    net = gx.Composition(dtype="float64", seed=seed)
    words, cell = net.input("words", ("time", 2)), net.add("cell", gx.nn.GRUCell(2, 3))
    last, steps = gx.scan(lambda h, x: (cell(x, h),) * 2, gx.zeros(3), words)
    trace = net.state("trace", np.full(3, 0.1 * seed))
    net.update(trace, lambda old, new: 0.5 * old + new, last)
    net.node("steps", steps)
    noisy = net.add("norm", gx.nn.BatchNorm(3))(last + 0.1 * gx.random.normal((3,))) + trace
    chosen = gx.cond(gx.sum(noisy) > 0, lambda: gx.tanh(noisy), lambda: 0.5 * noisy)
    net.node("y", net.add("out", gx.nn.Linear(3, 2))(chosen))
    return net


def sequences(count, seed=0):
    rng = np.random.default_rng(seed)
    words = [rng.standard_normal((length, 2)) for length in rng.integers(0, 5, count)]
    return words, {"y": rng.standard_normal((count, 2))}


def by_member(make, counts):
    """`gx.each` of inputs and of targets, with these numbers of examples."""
    pairs = [make(count, seed) for seed, count in enumerate(counts)]
    return gx.each([x for x, _ in pairs]), gx.each([y for _, y in pairs])
