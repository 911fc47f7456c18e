"""BatchNorm against PyTorch's, which is given the minibatch's rows laid end to end."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import close


def normalizer(shape, **options):
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("norm", gx.nn.BatchNorm(shape[-1], **options))(net.input("x", shape)))
    return net


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}]
)
@pytest.mark.parametrize("calls", [1, 2])
def test_learning(mode, options, calls):
    net = gx.Composition(dtype="float64")
    fc, norm = net.add("fc", gx.nn.Linear(2, 2)), net.add("norm", gx.nn.BatchNorm(2, **options))
    y = net.input("x", ("t", 2))
    for _ in range(calls):
        y = gx.tanh(norm(fc(y)))
    net.node("y", y)
    layers = {"fc": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2, **options)}
    module = torch.nn.ModuleDict(layers).double()
    module.load_state_dict({name: torch.tensor(w) for name, w in net.state_dict().items()})

    def forward(examples):
        y = torch.tensor(np.concatenate(examples))
        for _ in range(calls):
            y = module.norm(module.fc(y)).tanh()
        return y

    rng = np.random.default_rng(0)
    xs, targets = ([rng.normal(size=(n, 2)) for n in (3, 0, 1, 4, 2, 2)] for _ in range(2))
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for part in (slice(0, 2), slice(2, 4), slice(4, 6)):
        optimizer.zero_grad()
        loss = ((forward(xs[part]) - torch.tensor(np.concatenate(targets[part]))) ** 2).sum() / 2
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    history = net.learn(
        xs, targets, loss="sse", optimizer=gx.SGD(0.1), minibatch_size=2, execution_mode=mode
    )
    close(history.losses, losses)
    net.reset_state()
    for name, expected in module.state_dict().items():
        close(net.state_dict()[name], expected)
    module.eval()
    close(net.run(xs, execution_mode=mode)["y"].values, forward(xs))


def test_statistics_cover_only_real_rows(mode):
    xs = [[[1.0], [3.0]], [[8.0]]]
    net = normalizer(("t", 1), eps=0, momentum=1)
    history = net.learn(xs, xs, minibatch_size=2, retain={"outputs": "run"}, execution_mode=mode)
    close(history.outputs["y"].values.ravel(), [-1.019049, -0.339683, 1.358732], 1e-6)
    close(net.state_dict()["norm.running_mean"], [4])


def test_run_uses_stored_statistics(mode):
    net = normalizer((1,), eps=0)
    net.load_state_dict({**net.state_dict(), "norm.running_mean": [2], "norm.running_var": [4]})
    close(net.run([4.0, 0.0], execution_mode=mode)["y"], [[1], [-1]])
    close(net.run([4.0], execution_mode=mode)["y"], [[1]])
    net.gradients([4.0, 1.0], [0.0, 0.0], execution_mode=mode)
    assert [net.state_dict()[f"norm.running_{name}"] for name in ("mean", "var")] == [2, 4]


@pytest.mark.parametrize(("rows", "loss"), [(0, 0.0), (1, 9.0)])
def test_fewer_than_two_rows_use_stored_statistics(mode, rows, loss):
    net = normalizer(("t", 1), eps=0)
    xs = [np.full((rows, 1), 3.0)]
    close(net.learn(xs, [np.zeros((rows, 1))], execution_mode=mode).losses, [loss])
    weights = net.state_dict()
    close(weights["norm.weight"], [1 - 0.001 * 2 * loss])
    assert (weights["norm.running_mean"], weights["norm.running_var"]) == (0, 1)


def test_a_large_mean_costs_no_precision(mode):
    x = 1e8 + np.array([[-1.0], [1.0]])
    loss, _ = normalizer((1,), eps=0).gradients(x, [-1.0, 1.0], execution_mode=mode)
    close(loss, 0.0)


def test_the_rounding_of_a_large_mean_sends_no_gradient_back(mode):
    net = gx.Composition()
    shifted = net.input("x", 4) + net.parameter("offset", np.full(4, 1e5))
    net.node("y", net.add("norm", gx.nn.BatchNorm(4))(shifted))
    x = np.random.default_rng(0).normal(size=(7, 4))
    _, gradients = net.gradients(x, np.zeros_like(x), execution_mode=mode)
    np.testing.assert_allclose(gradients["offset"], 0, atol=1e-6)  # no output depends on it


def test_weights_load_with_and_without_the_count():
    net = normalizer((3,))
    weights = {f"norm.{name}": w + 1 for name, w in torch.nn.BatchNorm1d(3).state_dict().items()}
    net.load_state_dict(weights)
    del weights["norm.num_batches_tracked"]
    net.load_state_dict(weights)
    assert net.state_dict()["norm.num_batches_tracked"] == 1
