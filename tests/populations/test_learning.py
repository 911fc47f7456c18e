"""Each member of a population learns what it would alone."""

import copy

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.populations import runner
from tests.models import by_hand, close, data, identical, mlp, same_weights
from tests.populations.alone import (
    SIZE,
    by_member,
    learn_both,
    mlps,
    own,
    restless,
    same,
    same_history,
    sequences,
)

RATES = gx.each([0.01, 0.05, 0.2])
EVERYTHING = {"outputs": "epoch", "targets": "minibatch"}


@pytest.fixture(params=["long blocks", "brief blocks"])
def blocks(request, monkeypatch):
    """Results must not depend on how members and steps fall into blocks."""
    steps = 1000 if request.param == "long blocks" else 2
    monkeypatch.setattr(runner.MemberRunner, "fitting_steps", lambda *_: steps)
    if steps == 2:
        pairs = lambda _, members: np.array_split(members, -(-len(members) // 2))  # noqa: E731
        monkeypatch.setattr(runner.MemberRunner, "cohorts", pairs)


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
def test_members_learn_as_pytorch_does_with_their_own_rates(mode):
    nets, (x, y) = mlps(), data()
    population = gx.Population(nets)
    options = {"epochs": 2, "minibatch_size": 4, "execution_mode": mode}
    histories = population.learn(x, y, optimizer=gx.Adam(RATES), **options)
    for net, rate, history, member in zip(nets, RATES.values, histories, population, strict=True):
        adam = lambda weights, rate=rate: torch.optim.Adam(weights.values(), rate)  # noqa: E731
        steps = by_hand(net.state_dict(), x, y, epochs=2, size=4, optimizer=adam)
        close(history.losses, [step.loss for step in steps])
        same_weights(member.state_dict(), steps[-1].weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"minibatch_size": 3, "shuffle": True, "retain": EVERYTHING},
        {"minibatch_size": 2, "optimizations_per_minibatch": 3, "reduction": "sum"},
        {"shuffle": True, "optimizations_per_minibatch": 2, "retain": {"losses": "trial"}},
        {"minibatch_size": 100, "max_grad_norm": 0.1, "retain": {"losses": "epoch"}},
        {"minibatch_size": 2, "retain": {"losses": "run", "outputs": "run"}, "shuffle": True},
        {"minibatch_size": 2, "retain": {"outputs": "optimization_step"}, "batched_results": True},
        {"minimize": {"hidden": lambda step: 0.01 * step}, "minibatch_size": 3},
    ],
)
@pytest.mark.parametrize("marked", ["nothing", "targets", "all"])
def test_options(options, marked, blocks):
    x, y = by_member(data, [7, 4, 9]) if marked == "all" else data()
    if marked == "targets":
        y = {"y": gx.each(np.array([y, -y, 2 * y]))}
    learn_both(mlps(), x, y, "llvm", gx.Adam, {"lr": RATES}, epochs=3, **options)


@pytest.mark.parametrize(
    ("make", "numbers"),
    [
        (gx.SGD, {"momentum": gx.each([0, 0.5, 0.9]), "dampening": gx.each([0.3, 0, 0.1])}),
        (gx.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": gx.each([0, 0.1, 1])}),
        (gx.Adam, {"betas": gx.each([(0, 0.9), (0.9, 0.999), (0.5, 0)]), "eps": RATES}),
        (gx.AdamW, {"betas": (RATES, 0.99), "weight_decay": RATES, "rates": {"fc1": RATES}}),
    ],
)
def test_any_number_of_an_optimizer_may_differ(make, numbers):
    x, y = by_member(data, [3, 4, 5])
    learn_both(mlps(), x, y, "llvm", make, {"lr": 0.05, **numbers}, epochs=2)


@pytest.mark.parametrize("counts", [None, [6, 4, 9]])
def test_ragged_data_control_flow_noise_state_and_batch_norm(mode, counts, blocks):
    x, y = by_member(sequences, counts) if counts else sequences(6)
    nets = [restless(seed) for seed in range(SIZE)]
    options = {"minibatch_size": 4, "shuffle": True, "retain": {"outputs": "trial"}}
    learn_both(nets, x, y, mode, epochs=2, validation=(x, y), **options)


def test_each_member_stops_early_by_its_own_validation(blocks):
    folds = gx.each([data(count, seed=10 + count) for count in (3, 5, 4)])
    options = {"validation": folds, "patience": 2, "min_delta": 0.01, "epochs": 30}
    _, nets = learn_both(mlps(), *data(), "llvm", numbers={"lr": RATES}, **options)
    assert len({net._model.epochs for net in nets}) > 1


def test_iterables_of_minibatches_shared_and_by_member():
    nets = [restless(seed) for seed in range(SIZE)]
    minibatches = [sequences(count, seed=count) for count in (3, 2, 4)]
    learn_both(nets, minibatches, None, "numpy", epochs=2, retain=EVERYTHING)
    streams = gx.each([minibatches, minibatches[1:], minibatches[::-2]])
    learn_both(nets, streams, None, "numpy", epochs=2, retain=EVERYTHING)
    population = gx.Population(nets)
    once = population.learn(gx.each(map(iter, streams.values)), execution_mode="numpy")
    assert [len(history.losses) for history in once] == [3, 2, 2]


def test_members_go_on_where_they_stand_in_and_out_of_a_population():
    (x, y), options = data(), {"shuffle": True, "minibatch_size": 2}
    nets = mlps()
    for epochs, (net, rate) in enumerate(zip(nets, RATES.values, strict=True)):
        net.learn(x, y, optimizer=gx.Adam(rate), epochs=epochs, **options)
    population = gx.Population(nets)
    histories = population.learn(x, y, **options)
    part, last = population[[2, 0]], population[-1]
    later = part.learn(x, y, **options)
    for i, net in enumerate(nets):
        same_history(histories[i], net.learn(x, y, **options))
    same_history(later[1], nets[0].learn(x, y, **options))
    same_history(later[0], last.learn(x, y, **options))
    same_history(later[0], nets[2].learn(x, y, **options))


def test_each_optimizer_keeps_its_own_moments():
    (x, y), net = data(), mlp()
    population, optimizers = gx.Population([net]), [gx.Adam(0.1), gx.SGD(0.1, 0.9)]
    for optimizer in optimizers * 2:
        (history,) = population.learn(x, y, optimizer=optimizer)
        same_history(history, net.learn(x, y, optimizer=optimizer))


def test_copies_shuffle_with_consecutive_seeds():
    (x, y), net = data(), mlp(seed=5)
    histories = gx.Population.repeat(net, 3).learn(x, y, shuffle=True, epochs=2)
    for i, history in enumerate(histories):
        twin = mlp(seed=5 + i)
        twin.load_state_dict(net.state_dict())
        same_history(history, twin.learn(x, y, shuffle=True, epochs=2))


MOMENTS = "before_minibatch", "optimization_step", "trial", "minibatch", "epoch", "run"


def test_callbacks_hear_what_each_members_own_would():
    x, y = by_member(data, [5, 2, 4])
    options = {"epochs": 2, "minibatch_size": 2, "optimizations_per_minibatch": 2}

    def hear(model, inputs, targets):
        heard = {moment: [] for moment in MOMENTS}
        callbacks = {x: lambda event, x=x: heard[x].append(event.loss) for x in MOMENTS}
        model.learn(inputs, targets, callbacks=callbacks, **options)
        return heard

    together = hear(gx.Population(mlps()), x, y)
    assert len(together["before_minibatch"]) == 6
    for i, net in enumerate(mlps()):
        alone = hear(net, own(x, i), own(y, i))
        for moment in MOMENTS[1:]:
            losses = np.array(together[moment])[:, i]
            close(losses[~np.isnan(losses)], alone[moment])


def test_callbacks_may_change_the_rate_the_loss_and_the_data_and_stop_a_member():
    def train(model, stop):
        (x, y), scale = data(), [1.0]

        def after_epoch(event):
            model.optimizer.lr = 0.1 / (2 + event.epoch)
            scale[0] += 1
            y[0] += 1

        def after_minibatch(event):
            if (event.epoch, event.minibatch) == (1, 2):
                stop(event)

        loss = lambda output, target: scale[0] * gx.mean((output - target) ** 2)  # noqa: E731
        callbacks = {"epoch": after_epoch, "minibatch": after_minibatch}
        return model.learn(x, y, loss=loss, epochs=3, callbacks=callbacks)

    population = gx.Population(mlps())
    histories = train(population, lambda event: event.stop([1]))
    for i, net in enumerate(mlps()):
        same_history(histories[i], train(net, lambda event, i=i: i == 1 and event.stop()))
        same_weights(population[i].state_dict(), net.state_dict())


def test_values_are_those_of_each_members_last_minibatch():
    options = {"sync": {"values": "epoch"}, "minibatch_size": 2, "epochs": 3}
    population, nets = learn_both(mlps(), *by_member(data, [5, 2, 4]), "llvm", **options)
    for i, net in enumerate(nets):
        same({name: x[i] for name, x in population.values.items()}, net.values)


def test_a_member_that_diverges_stops_at_its_last_good_step_and_spares_the_others(mode, blocks):
    x, y = data()
    spoiled = x.copy()
    spoiled[4, 1] = np.nan
    inputs, rates = gx.each([x, x, spoiled, x]), gx.each([0.1, 1e30, 0.1, 1e308])
    population = gx.Population(mlps(4))
    with pytest.warns(RuntimeWarning, match="members 1, 2, 3 diverged") as caught:
        options = {"epochs": 3, "execution_mode": mode}
        histories = population.learn(inputs, 9 * y, optimizer=gx.SGD(rates), **options)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert histories.diverged.tolist() == [False, True, True, True]
    assert [len(histories[i].losses) for i in (0, 2, 3)] == [21, 4, 0]
    for i, net in enumerate(mlps(4)):
        try:
            net.learn(own(inputs, i), 9 * y, optimizer=gx.SGD(own(rates, i)), epochs=3)
        except gx.DivergenceError:
            assert i
        same_weights(population[i].state_dict(), net.state_dict())


def test_a_weight_that_is_spoiled_without_halting_a_step_is_found(blocks):
    net = gx.Composition(dtype="float64")
    w = net.parameter("w", 1.0)
    net.node("y", gx.tanh(w * net.input("x", ())))
    x = gx.each([np.ones(9), np.where(np.arange(9) == 3, 1e-300, 0) + np.arange(9) // 4])
    y = gx.each([np.ones(9), np.where(np.arange(9) == 4, -1e10, 0)])
    population = gx.Population.repeat(net, 2)
    with pytest.warns(RuntimeWarning, match="member 1 diverged.*minibatch 4"):
        histories = population.learn(x, y, optimizer=gx.SGD(gx.each([0.1, 1e300])))
    assert len(histories[1].losses) == 4 and population.state_dict()["w"][1] == 1


def test_it_is_an_error_if_all_diverge():
    x, y = data()
    y[2] = np.inf
    with pytest.raises(gx.DivergenceError, match=r"all 3 members.*target 'y' of example 2"):
        gx.Population(mlps()).learn(x, y)


def test_ctrl_c_leaves_each_member_at_a_finished_step(monkeypatch, blocks):
    (x, y), population, run, calls = data(), gx.Population(mlps()), runner.MemberRunner.run, []

    def interrupted(*arguments):
        calls.append(run(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(runner.MemberRunner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        population.learn(x, y, optimizer=gx.SGD(0.1), epochs=1000)
    start = mlps()[0].state_dict()
    steps = by_hand(start, x, y, epochs=-(-calls[0].completed[0] // len(x)))
    same_weights(population[0].state_dict(), steps[calls[0].completed[0] - 1].weights)


def test_members_are_copies():
    nets, (x, y) = mlps(), data()
    before = [net.state_dict() for net in nets]
    population = gx.Population(nets)
    twin, member, start = copy.deepcopy(population), population[0], population.state_dict()
    population.learn(x, y)
    identical(twin.state_dict(), start)
    for net, weights in zip([*nets, member], [*before, before[0]], strict=True):
        identical(net.state_dict(), weights)


def test_histories_as_a_table_a_plot_and_a_bar(tmp_path, capsys):
    options = {"validation": data(3, 1), "patience": 1, "epochs": 6, "progress": True}
    histories = gx.Population(mlps()).learn(*data(), optimizer=gx.SGD(RATES), **options)
    assert "median loss" in capsys.readouterr().err
    frame = histories.to_frame()
    for i, rows in frame.groupby("member"):
        close(rows.loss, histories[i].epoch_losses)
        close(rows.validation_loss, histories[i].validation_losses)
    ax = histories.plot(tmp_path / "curves.png")
    assert len(ax.lines) == 2 * (SIZE + 1) and len(ax.collections) == 2
    close(ax.lines[SIZE].get_ydata(), frame.groupby("epoch").loss.median())
