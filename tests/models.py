"""Small models, their data, and a training loop written by hand in PyTorch."""

from types import SimpleNamespace

import numpy as np
import torch

import graphc as gx

EXACT = {"rtol": 1e-9, "atol": 1e-12}


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, **EXACT)


def same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        close(found[name], expected[name])


def identical(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


def mlp(dtype="float64", **options):
    net = gx.Composition(dtype=dtype, **options)
    hidden = net.node("hidden", gx.tanh(net.add("fc1", gx.nn.Linear(3, 4))(net.input("x", 3))))
    net.node("y", net.add("fc2", gx.nn.Linear(4, 2))(hidden))
    return net


def data(count=7, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((count, 3)), rng.standard_normal((count, 2))


def constant(start=0.0, dtype="float64"):
    """Predicts `w`, whatever the input."""
    net = gx.Composition(dtype=dtype)
    net.input("x", 1)
    net.node("y", net.parameter("w", [start]))
    return net


def forward(weights, x):
    hidden = torch.tanh(torch.as_tensor(x) @ weights["fc1.weight"].T + weights["fc1.bias"])
    return hidden, hidden @ weights["fc2.weight"].T + weights["fc2.bias"]


def predicted(net, x):
    """The hidden layer and the output of an `mlp`, by PyTorch."""
    weights = {name: torch.tensor(array) for name, array in net.state_dict().items()}
    return [value.numpy() for value in forward(weights, x)]


def as_numpy(weights):
    return {name: weight.detach().numpy().copy() for name, weight in weights.items()}


def by_hand(
    start,
    x,
    y,
    *,
    epochs=1,
    size=1,
    repeats=1,
    orders=None,
    reduction="mean",
    max_grad_norm=None,
    optimizer=lambda weights: torch.optim.SGD(weights.values(), 0.1),
):
    """A record of every step of training `mlp` on the mean squared error."""
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in start.items()}
    stepper, steps = optimizer(weights), []
    for epoch in range(epochs):
        order = np.arange(len(x)) if orders is None else orders[epoch]
        for minibatch, first in enumerate(range(0, len(x), size)):
            rows = order[first : first + size]
            for repeat in range(repeats):
                hidden, output = forward(weights, x[rows])
                losses = ((output - torch.tensor(y[rows])) ** 2).mean(1)
                loss = getattr(losses, reduction)()
                stepper.zero_grad()
                loss.backward()
                if max_grad_norm is not None:
                    torch.nn.utils.clip_grad_norm_(weights.values(), max_grad_norm)
                stepper.step()
                steps.append(
                    SimpleNamespace(
                        epoch=epoch,
                        minibatch=minibatch,
                        rows=rows,
                        ends_minibatch=repeat == repeats - 1,
                        ends_epoch=repeat == repeats - 1 and first + size >= len(x),
                        loss=loss.item(),
                        losses=losses.detach().numpy(),
                        hidden=hidden.detach().numpy(),
                        output=output.detach().numpy(),
                        weights=as_numpy(weights),
                    )
                )
    return steps


def visiting_orders(count, epochs, seed=0):
    """The order of each shuffled epoch, read from targets that are the examples' numbers."""
    net = gx.Composition(seed=seed)
    net.node("y", net.input("x", ()) + net.parameter("w", 0.0))
    numbers = np.arange(count)
    options = {"retain": {"targets": "trial"}, "execution_mode": "numpy", "minibatch_size": count}
    history = net.learn(numbers, numbers, epochs=epochs, shuffle=True, **options)
    return history.targets["y"].astype(int).reshape(epochs, count)
