"""`run` and `gradients` of a population give what each member would alone."""

import numpy as np
import pytest

import graphc as gx
from graphc.data import working_set
from tests.models import close, data, same_weights
from tests.populations.alone import SIZE, by_member, mlps, own, restless, same, sequences
from tests.populations.test_learning import blocks  # noqa: F401


def diffusion(seed):
    net = gx.Composition(dtype="float64", seed=seed)
    drift = net.parameter("gain", 1.0 + seed) * net.input("drift", ())
    advance = lambda x: x + 0.1 * drift + 0.3 * gx.random.normal()  # noqa: E731
    evidence, steps = gx.while_loop(lambda x: abs(x) < 1, advance, 0.0, max_steps=200)
    net.node("evidence", evidence)
    net.node("steps", steps)
    return net


def drifts(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, count), None


def run_both(nets, inputs, mode="llvm", **options):
    population = gx.Population(nets)
    calls = [population.run(inputs, execution_mode=mode, **options) for _ in range(2)]
    for i, net in enumerate(nets):
        for results in calls:
            same({name: x[i] for name, x in results.items()}, net.run(own(inputs, i), **options))
        same_weights(population[i].state_dict(), net.state_dict())
    return calls[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"seed": 4}, {"repeats": 3}, {"repeats": 2, "minibatch_size": 2, "batched_results": True}],
)
@pytest.mark.parametrize("counts", [None, [5, 0, 3]])
@pytest.mark.parametrize(("build", "make"), [(diffusion, drifts), (restless, sequences)])
@pytest.mark.usefixtures("blocks")
def test_run(build, make, counts, options):
    inputs, _ = by_member(make, counts) if counts else make(5)
    run_both([build(seed) for seed in range(SIZE)], inputs, **options)


def test_results_have_members_first_and_then_repeats(mode):
    nets = [diffusion(seed) for seed in range(SIZE)]
    results = run_both(nets, by_member(drifts, [4] * SIZE)[0], mode, repeats=2)
    assert results["steps"].shape == (SIZE, 2, 4)


def test_pinned_noise_is_the_same_in_every_member():
    population = gx.Population.repeat(diffusion(0), 4)
    pinned, free = (population.run(np.zeros(9), seed=seed)["evidence"] for seed in (1, None))
    assert (pinned == pinned[0]).all() and len(np.unique(free)) == free.size


@pytest.mark.parametrize("repeats", [None, 2])
@pytest.mark.parametrize("is_marked", [False, True])
def test_run_one(repeats, is_marked):
    nets, words = [restless(seed) for seed in range(SIZE)], [np.ones((n, 2)) for n in (2, 0, 3)]
    example = {"words": gx.each(words) if is_marked else words[0]}
    results = gx.Population(nets).run_one(example, repeats=repeats)
    for i, net in enumerate(nets):
        expected = net.run_one(own(example, i), repeats=repeats)
        same({name: x[i] for name, x in results.items()}, expected)


def test_a_model_without_inputs_runs_once():
    net = gx.Composition()
    net.node("y", 2 * net.parameter("w", 0.0))
    population = gx.Population.repeat(net, 3)
    population.load_state_dict({"w": [1, 2, 3]})
    close(population.run_one({})["y"], [2, 4, 6])


def test_reset_state_restores_each_members_own():
    population = gx.Population([restless(seed) for seed in range(SIZE)])
    population.run(sequences(4)[0])
    population.reset_state()
    close(population.state_dict()["trace"][:, 0], [0, 0.1, 0.2])


def gradients_both(nets, inputs, targets, **options):
    losses, gradients = gx.Population(nets).gradients(inputs, targets, **options)
    for i, net in enumerate(nets):
        loss, expected = net.gradients(own(inputs, i), own(targets, i), **options)
        close(losses[i], loss)
        same_weights({name: x[i] for name, x in gradients.items()}, expected)


def test_gradients(mode):
    nets = [restless(seed) for seed in range(SIZE)]
    gradients_both(nets, *by_member(sequences, [5, 2, 3]), execution_mode=mode)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradients_of_more_examples_than_fit_in_memory(reduction, monkeypatch):
    monkeypatch.setattr(working_set.WorkingSet, "_room", lambda *_: 8)
    gradients_both(mlps(), *by_member(data, [7, 1, 4]), reduction=reduction, minimize="hidden")
