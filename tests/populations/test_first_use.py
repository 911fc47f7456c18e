"""What a newcomer tries with a population, with each member alone as the oracle."""

import numpy as np
import pytest

import graphc as gx
from graphc.saving import files
from graphc.schedules import cosine, warmup
from tests.models import close, data, mlp, same_weights
from tests.populations.alone import learn_both, mlps, same_history
from tests.populations.test_population import X, Y

NUMPY = {"execution_mode": "numpy"}


@pytest.mark.parametrize("option", ["shuffle", "restore_best", "update_state", "epochs"])
def test_an_option_that_all_share_cannot_be_marked(option):
    with pytest.raises(gx.InputError, match=f"`{option}` is the same for all members"):
        gx.Population(mlps(2)).learn(X, Y, **{option: gx.each([0, 0])})


def test_an_option_of_run_cannot_be_marked():
    with pytest.raises(gx.InputError, match="`update_state` is the same for all members"):
        gx.Population(mlps(2)).run_one(X[0], update_state=gx.each([False, False]))


def test_a_callback_scales_marked_rates():
    def decay(learner):
        def callback(event):
            learner.optimizer.lr *= 0.5
            learner.optimizer.lr = np.float64(3) * learner.optimizer.lr / 4

        return {"callbacks": {"epoch": callback}, "epochs": 3, **NUMPY}

    nets, rates = mlps(2), [0.1, 0.2]
    population = gx.Population(nets)
    histories = population.learn(X, Y, optimizer=gx.SGD(gx.each(rates)), **decay(population))
    for net, rate, found in zip(nets, rates, histories, strict=True):
        same_history(found, net.learn(X, Y, optimizer=gx.SGD(rate), **decay(net)))


def test_members_go_on_with_the_optimizer_that_trained_their_composition():
    net, optimizer = mlp(), gx.Adam(cosine(0.1, 20))
    net.learn(X, Y, optimizer=optimizer, **NUMPY)
    populations = gx.Population([net]), gx.Population.repeat(net, 2)
    found = [x.learn(X, Y, optimizer=optimizer, **NUMPY)[0] for x in populations]
    expected = net.learn(X, Y, optimizer=optimizer, **NUMPY)
    for history in found:
        same_history(history, expected)


def test_bad_input_that_a_step_finds_leaves_the_optimizer_and_its_moments():
    nets = mlps(2)
    for net in nets:
        net.learn(X, Y, optimizer=gx.Adam(0.1), **NUMPY)
    population, lookup = gx.Population(nets), lambda output, index: output[index]
    indices = gx.each([np.zeros(len(X), int), np.full(len(X), 99)])
    with pytest.raises(gx.InputError, match="in member 1"):
        population.learn(X, indices, loss=lookup, optimizer=gx.SGD(0.1), **NUMPY)
    for net, found in zip(nets, population.learn(X, Y, **NUMPY), strict=True):
        same_history(found, net.learn(X, Y, **NUMPY))


def test_a_member_whose_momentum_begins_late_is_not_dampened_at_first():
    nets = mlps(2)
    for net, momentum in zip(nets, (0.9, 0), strict=True):
        net.learn(X, Y, optimizer=gx.SGD(0.1, momentum, dampening=0.5), **NUMPY)
        net.optimizer.momentum = 0.9
    for net, found in zip(nets, gx.Population(nets).learn(X, Y, **NUMPY), strict=True):
        same_history(found, net.learn(X, Y, **NUMPY))


def test_a_file_whose_moments_lack_their_counts_is_refused(tmp_path):
    population = gx.Population(mlps(2))
    population.learn(X, Y, optimizer=gx.Adam(0.1), **NUMPY)
    population.save(path := tmp_path / "population")
    description, tensors = files.unpack(path.read_bytes())
    kept = {name: x for name, x in tensors.items() if not name.startswith("members:steps:")}
    path.write_bytes(files.pack(description, kept))
    with pytest.raises(gx.InputError, match="no count of steps"):
        gx.load(path)


def test_a_users_loss_takes_targets_of_mixed_types():
    def loss(output, rating):
        return (gx.sum(output) - rating) ** 2

    ratings = np.linspace(0, 3, len(X))
    targets = gx.each([ratings > 1, ratings.astype(int), ratings])
    learn_both(mlps(), X, targets, "numpy", numbers={"lr": 0.01}, loss=loss)


def test_nesterov_is_checked_for_each_member():
    assert gx.SGD(momentum=0.9, dampening=gx.each([0, 0]), nesterov=True).nesterov
    with pytest.raises(gx.InputError, match="in member 1: `nesterov` needs a momentum"):
        gx.SGD(momentum=gx.each([0.9, 0]), nesterov=True)


def test_a_marked_schedule_has_a_value_for_each_member():
    schedule = warmup(gx.each([np.array(2)] * 2), cosine(gx.each([1, 2]), 4))
    close(schedule(4), [0.5, 1])
    close(schedule([1, 2, 9]), [[0.5, 1, 0], [1, 2, 0]])


def test_weights_may_be_marked():
    population = gx.Population(mlps(2))
    weights = population.state_dict()
    population.load_state_dict({name: gx.each(list(x[::-1])) for name, x in weights.items()})
    for name, array in population.state_dict().items():
        close(array, weights[name][::-1])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: cosine(gx.each([1, np.nan]), 3), "in member 1: `start`"),
        (lambda: gx.SGD(gx.each([cosine(1, 3), -1])), "in member 1: `lr`"),
        (lambda: gx.SGD(np.ones(3)), "pass `gx.each"),
        (lambda: gx.Population.repeat(mlp, 3), r"build\(seed\) for seed"),
        (
            lambda: gx.Population(mlps()).learn(X, Y, optimizer=gx.SGD(cosine(gx.each([]), 3))),
            "member 0 has none",
        ),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(gx.InputError, match=message):
        attempt()


@pytest.mark.parametrize("index", [True, 1.5, [[0]]])
def test_a_bad_index_says_what_chooses_members(index):
    with pytest.raises(TypeError, match="an integer, a slice, or a list"):
        gx.Population(mlps())[index]


def test_a_member_without_momentum_gathers_none():
    nets, (x, y) = mlps(2), data()
    population = gx.Population(nets)
    for model, momentum in (population, gx.each([0, 0.5])), (nets[0], 0):
        model.learn(x, y, optimizer=gx.SGD(0.1, momentum), execution_mode="numpy")
        model.optimizer.momentum = 0.9
        model.learn(x, y, execution_mode="numpy")
    same_weights(population[0].state_dict(), nets[0].state_dict())


def test_a_late_dampened_momentum_does_not_restart_a_schedule():
    for model in mlps(1)[0], gx.Population(mlps(2)):
        optimizer = gx.SGD(gx.schedules.linear(0.1, 0, 20), dampening=0.5)
        model.learn(*data(), optimizer=optimizer, execution_mode="numpy")
        optimizer.momentum = 0.9
        with pytest.raises(gx.InputError, match="restart the rate's schedule"):
            model.learn(*data(), execution_mode="numpy")
