"""Each example of automatic batching against a PyTorch model that loops over examples."""

import numpy as np
import pytest
import torch

import graphc as gx
from examples import accumulators, attention, tagger, tree_lstm, voxels
from tests.conftest import MODES
from tests.examples import references
from tests.helpers import close

COUNT, MAX_STEPS = 7, 30
STIMULI = np.random.default_rng(0).uniform(2, 12, (COUNT, 3))


def draws_of_the_accumulators():
    """A composition whose one random op has the same key as theirs, and that records each draw."""
    net = gx.Composition(dtype="float64")

    def record(carry):
        step, draws = carry
        return step + 1, draws + gx.outer(gx.one_hot(step, MAX_STEPS), gx.random.normal(3))

    start = 0, gx.zeros((MAX_STEPS, 3)) * net.input("stimulus", 3) * net.parameter("unused", 1.0)
    (_, draws), _ = gx.while_loop(lambda carry: carry[0] >= 0, record, start, max_steps=MAX_STEPS)
    net.node("draws", draws)
    return net


def competing_accumulators():
    return accumulators.build(inhibition=0.5, contrast=0.1, max_steps=MAX_STEPS, dtype="float64")


def accumulator_case(minibatch_size):
    history = draws_of_the_accumulators().learn(
        STIMULI,
        np.zeros((COUNT, MAX_STEPS, 3)),
        optimizer=gx.SGD(0),
        epochs=2,
        minibatch_size=minibatch_size,
        retain={"outputs": "minibatch"},
        execution_mode="numpy",
    )
    reference = references.Accumulators(history.outputs["draws"], inhibition=0.5, contrast=0.1)
    targets = {"activity": np.eye(3)[STIMULI.argmax(axis=1)]}
    return competing_accumulators(), STIMULI, targets, reference, "mse"


CASES = {
    "tagger": lambda _: (
        tagger.build(5, "float64"),
        *tagger.make_data(COUNT, seed=0),
        references.Tagger(5),
        "cross_entropy",
    ),
    "voxels": lambda _: (
        voxels.build("float64"),
        *voxels.make_data(COUNT),
        references.Voxels(),
        "mse",
    ),
    "attention": lambda _: (
        attention.build(6, "float64"),
        *attention.make_data(COUNT, seed=0),
        references.Attention(6),
        "cross_entropy",
    ),
    "tree_lstm": lambda _: (
        tree_lstm.build(5, "float64"),
        *tree_lstm.make_data(COUNT, depth=3, seed=0),
        references.TreeLSTM(5),
        "cross_entropy",
    ),
    "accumulators": accumulator_case,
}


@pytest.mark.parametrize(
    ("minibatch_size", "modes"),
    [(1, MODES), (3, MODES), (COUNT, ("torch",))],
    ids=["1", "3", "compiled torch"],
)
@pytest.mark.parametrize("example", CASES)
def test_learning(example, minibatch_size, modes):
    net, inputs, targets, reference, loss = CASES[example](minibatch_size)
    gx.testing.assert_equivalent(
        net,
        inputs,
        targets,
        reference=reference,
        modes=modes,
        rtol=1e-9,
        atol=1e-9,
        loss=loss,
        optimizer=gx.SGD(0.1),
        epochs=2,
        minibatch_size=minibatch_size,
    )


def test_choices_and_reaction_times(mode):
    draws = draws_of_the_accumulators().run(STIMULI, execution_mode="numpy")["draws"]
    reference = references.Accumulators(draws, inhibition=0.5, contrast=0.1).double()
    reference.leak.data.fill_(0.5)
    trials = list(map(reference.trial, torch.tensor(STIMULI), reference.draws))
    steps = np.array([count for _, count in trials])
    assert steps.min() < steps.max() == MAX_STEPS
    results = competing_accumulators().run(STIMULI, execution_mode=mode)
    close(results["choice"], [activity.argmax().item() for activity, _ in trials])
    close(results["time"], steps * accumulators.DT)


@pytest.mark.parametrize("drift", [0.3, 1.5])
def test_drift_diffusion_against_its_closed_form(drift):
    """To four standard errors, which at this count could not hide the overshoot of a step."""
    trials = 100_000
    results = accumulators.build_drift_diffusion().run(np.tile([drift, 0], (trials, 1)))
    simulated = results["choice"] == 0, results["time"]
    for sample, expected in zip(simulated, accumulators.closed_form(drift), strict=True):
        assert abs(sample.mean(dtype=float) - expected) < 4 * sample.std() / trials**0.5
