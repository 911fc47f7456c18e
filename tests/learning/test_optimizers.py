import copy
import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from tests.models import (
    by_hand,
    close,
    constant,
    data,
    identical,
    mlp,
    same_weights,
    visiting_orders,
)

X, Y = data(7)
START = mlp().state_dict()
DUPLICATES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.5), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.01, 0.9), "weight_decay": 0.3}),
    ],
)
def test_formulas(mode, kind, arguments):
    net, optimizer = mlp(), getattr(gx, kind)(0.05, **arguments)
    history = net.learn(X, Y, optimizer=optimizer, epochs=4, minibatch_size=2, execution_mode=mode)
    theirs = lambda weights: getattr(torch.optim, kind)(weights.values(), 0.05, **arguments)  # noqa: E731
    steps = by_hand(START, X, Y, epochs=4, size=2, optimizer=theirs)
    close(history.losses, [step.loss for step in steps])
    same_weights(net.state_dict(), steps[-1].weights)


def test_minibatch_accounting(mode):
    net, seen = constant(), []
    history = net.learn(
        np.zeros(5),
        [1, 2, 3, 4, 5],
        minibatch_size=2,
        optimizer=gx.SGD(0.25),
        callbacks={"minibatch": lambda event: seen.append(net.state_dict()["w"].item())},
        execution_mode=mode,
    )
    assert seen == [0.75, 2.125, 3.5625]
    assert history.losses.tolist() == [2.5, 7.8125, 8.265625]


@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"max_grad_norm": 0.8}])
@pytest.mark.parametrize("size", [1, 3])
def test_reduction_and_clipping(mode, options, size):
    net = mlp()
    net.learn(X, Y, optimizer=gx.SGD(0.1), minibatch_size=size, execution_mode=mode, **options)
    same_weights(net.state_dict(), by_hand(START, X, Y, size=size, **options)[-1].weights)


def test_the_longest_match_in_rates_wins(mode):
    rates = {"fc1.weight": 0.2, "fc1.bias": 0.0, "fc2.weight": 0.05, "fc2.bias": 0.05}

    def theirs(weights):
        return torch.optim.AdamW([{"params": [x], "lr": rates[n]} for n, x in weights.items()])

    net, optimizer = mlp(), gx.AdamW(0.05, rates={"fc1.bias": 0, "fc1": 0.2})
    net.learn(X, Y, optimizer=optimizer, execution_mode=mode)
    same_weights(net.state_dict(), by_hand(START, X, Y, optimizer=theirs)[-1].weights)


@pytest.mark.parametrize("name", ["fc", "fc1.w", "hidden"])
def test_an_unknown_name_in_rates_changes_nothing(name):
    net = mlp()
    with pytest.raises(gx.InputError, match=f"rates.*{name}"):
        net.learn(X, Y, optimizer=gx.Adam(rates={name: 1}), execution_mode="numpy")
    assert isinstance(net.optimizer, gx.SGD) and net.optimizer.lr == 0.001


def test_moments_and_shuffling_go_on_across_calls_and_modes(mode):
    net, options = mlp(), {"minibatch_size": 2, "shuffle": True}
    net.learn(X, Y, optimizer=gx.Adam(0.05), execution_mode=mode, **options)
    net.learn(X, Y, execution_mode="numpy", **options)
    net.learn(X, Y, execution_mode=mode, **options)
    theirs = lambda weights: torch.optim.Adam(weights.values(), 0.05)  # noqa: E731
    steps = by_hand(START, X, Y, epochs=3, size=2, orders=visiting_orders(7, 3), optimizer=theirs)
    same_weights(net.state_dict(), steps[-1].weights)


def test_shuffling_is_uniform_and_follows_the_seed():
    orders = visiting_orders(3, 1200)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert len(counts) == 6 and (abs(counts - 200) < 60).all()
    assert (visiting_orders(20, 1) != visiting_orders(20, 1, seed=1)).any()


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_copies_carry_their_own_moments(mode, duplicate):
    net = mlp()
    net.learn(X, Y, optimizer=gx.Adam(0.05), execution_mode=mode)
    twin = duplicate(net)
    net.learn(X, Y, execution_mode=mode)
    twin.learn(X, Y, execution_mode=mode)
    identical(twin.state_dict(), net.state_dict())


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_an_optimizer_that_is_copied_apart_keeps_its_moments(duplicate):
    net, optimizer = mlp(), gx.Adam(0.1)

    def losses(net, optimizer):
        return net.learn(*data(), optimizer=optimizer, execution_mode="numpy").losses

    first = losses(net, optimizer)
    twin, spare = duplicate(net), duplicate(optimizer)
    second = losses(net, optimizer)
    close(losses(mlp(), spare), first)
    close(losses(twin, spare), second)


def test_each_parameter_counts_its_own_steps(mode):
    """A selection trains the first layer alone; the rest neither decays nor ages."""
    net, optimizer = mlp(), gx.AdamW(0.05, weight_decay=0.5)
    net.select(outputs="hidden").learn(X, np.ones((7, 4)), optimizer=optimizer, execution_mode=mode)
    net.learn(X, {"hidden": np.ones((7, 4))}, optimizer=optimizer, execution_mode=mode)
    close(net.state_dict()["fc2.weight"], START["fc2.weight"])
    net.learn(X, Y, execution_mode=mode)

    def after_the_first_layer_has_learned(weights):
        theirs = torch.optim.AdamW(weights.values(), 0.05, weight_decay=0.5)
        for x in torch.tensor(np.tile(X, (2, 1))):
            theirs.zero_grad()
            hidden = torch.tanh(weights["fc1.weight"] @ x + weights["fc1.bias"])
            ((hidden - 1) ** 2).mean().backward()
            theirs.step()
        return theirs

    steps = by_hand(START, X, Y, optimizer=after_the_first_layer_has_learned)
    same_weights(net.state_dict(), steps[-1].weights)


def test_a_callback_may_change_the_optimizer(mode):
    """The gradient is always 1. The rate halves, and momentum begins, after two steps."""
    net, optimizer = constant(), gx.SGD(1.0)

    def change(event):
        if event.epoch == 1:
            optimizer.lr, optimizer.momentum = 0.5, 0.5

    options = {"epochs": 4, "callbacks": {"epoch": change}, "execution_mode": mode}
    net.learn([0], [-100], loss="l1", optimizer=optimizer, **options)
    assert net.state_dict()["w"] == -(1 + 1 + 0.5 * 1 + 0.5 * 1.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.SGD(-1),
        lambda: gx.SGD(float("nan")),
        lambda: gx.SGD("0.1"),
        lambda: gx.SGD(0.1, nesterov=True),
        lambda: gx.Adam(betas=(1.0, 0.9)),
        lambda: gx.Adam(betas=0.9),
        lambda: gx.Adam(rates={"fc1": -1}),
        lambda: mlp().learn(X, Y, optimizer="adam"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(gx.InputError):
        make()
