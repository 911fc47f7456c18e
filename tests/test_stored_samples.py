"""Files and pickles that an earlier graphc wrote open whole, and go on as they should."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import gammaln

import graphc as gx
from tests.helpers import close
from tests.samples.samples import INPUTS, LESSON, OPTIMIZERS, SEQUENCES, TARGETS, WEIGHT, X, Y

RELEASE = Path(__file__).parent / "samples" / "0.1.0"
OUTPUTS = X @ WEIGHT.T
LOSSES = ((OUTPUTS - Y) ** 2).mean(axis=1)
RUNNING_SUMS = [np.cumsum(rows @ WEIGHT.T, axis=0) for rows in SEQUENCES]


def stored(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def repickled(value):
    return pickle.loads(pickle.dumps(value))


def weight_after(kind, steps):
    weight = torch.tensor(WEIGHT, requires_grad=True)
    optimizer = getattr(torch.optim, kind)([weight], **OPTIMIZERS[kind])
    for _ in range(steps):
        optimizer.zero_grad()
        ((torch.tensor(X) @ weight.T - torch.tensor(Y)) ** 2).mean().backward()
        optimizer.step()
    return weight


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_compositions_and_optimizers_go_on_with_their_moments(mode, kind):
    for net, optimizer in [
        (stored("compositions")[kind], None),
        (stored("compositions")[kind], stored("optimizers")[kind]),
        stored("compositions-with-optimizers")[kind],
        repickled(stored("compositions-with-optimizers")[kind]),
        copy.deepcopy(stored("compositions-with-optimizers")[kind]),
    ]:
        close(net.state_dict()["w"], weight_after(kind, 3))
        net.learn(X, Y, optimizer=optimizer, minibatch_size=4, epochs=2, execution_mode=mode)
        close(net.state_dict()["w"], weight_after(kind, 5))


def test_an_optimizer_can_still_be_set(mode):
    net, optimizer = stored("compositions-with-optimizers")["Adam"]
    assert repr(optimizer) == repr(gx.Adam(**OPTIMIZERS["Adam"]))
    optimizer.lr = 0
    net.learn(X, Y, optimizer=optimizer, execution_mode=mode)
    close(net.state_dict()["w"], weight_after("Adam", 3))


@pytest.mark.parametrize("reopen", [lambda x: x, repickled], ids=["stored", "stored again"])
def test_histories(reopen):
    """Each is of two epochs in minibatches of 2, at a rate of 0."""
    histories = reopen(stored("histories"))
    by_minibatch = np.tile(LOSSES.reshape(2, 2).mean(axis=1), 2)
    for scale, losses, epochs in [
        ("optimization_step", by_minibatch, 2),
        ("trial", np.tile(LOSSES, 2), 2),
        ("minibatch", by_minibatch, 2),
        ("epoch", [LOSSES.mean()] * 2, 2),
        ("run", [LOSSES.mean()], 1),
    ]:
        close(histories[scale].losses, losses)
        close(histories[scale].epoch_losses, [LOSSES.mean()] * 2)
        close(histories[scale].outputs["y"], np.tile(OUTPUTS, (epochs, 1)))
        close(histories[scale].targets["y"], np.tile(Y, (epochs, 1)))
    for history in histories["read"], histories["unread"]:
        close(history.outputs["y"], np.tile(OUTPUTS, (2, 1)))
        close(history.validation_losses, [LOSSES[0]] * 2)
    close(histories["batched"].outputs["y"], [OUTPUTS[:2], OUTPUTS[2:]] * 2)
    for ours, expected in zip(histories["ragged"].outputs["y"], RUNNING_SUMS * 2, strict=True):
        close(ours, expected)
    assert histories["plain"].outputs == histories["plain"].targets == {}
    assert repr(histories["plain"]) == f"History(epochs=2, loss={LOSSES.mean():.4g})"


def test_ragged_data_and_options():
    values, net = stored("values"), stored("compositions")["SGD"]
    close(values["ragged"].values, np.concatenate(SEQUENCES))
    assert values["ragged"].lengths.tolist() == [len(rows) for rows in SEQUENCES]
    assert values["outputs"] == ["y"]
    assert (values["mode"], values["scale"]) == (gx.ExecutionMode.NUMPY, gx.LearningScale.EPOCH)

    net.load_state_dict({"w": WEIGHT})
    net.learn(X, Y, optimizer=values["unused optimizer"], minibatch_size=4, execution_mode="numpy")
    close(net.state_dict()["w"], WEIGHT - 0.1 * (OUTPUTS - Y).T @ X / 4)


def through_tied_layers(weights):
    weight, first, second = (weights[x] for x in ("first.weight", "first.bias", "second.bias"))
    return np.tanh(X @ weight.T + first) @ weight.T + second


def test_torch_modules():
    modules, x = torch.load(RELEASE / "modules.pt", weights_only=False), torch.tensor(X)
    (modules["linear"](x)["y"] - torch.tensor(Y)).square().mean().backward()
    close(modules["linear"].w.grad, (OUTPUTS - Y).T @ X / 4)

    sums = modules["running_sum"](list(map(torch.tensor, SEQUENCES)))["y"]
    close(torch.cat(sums).detach(), np.concatenate(RUNNING_SUMS))

    tied = modules["tied"]
    assert tied.first.weight is tied.second.weight
    weights = {name: tensor.numpy() for name, tensor in tied.state_dict().items()}
    (output,) = tied(x).values()
    close(output.detach(), through_tied_layers(weights))

    stateful, norm = modules["stateful"], torch.nn.BatchNorm1d(3).double()
    norm(x)  # as the module had been, once
    close(stateful(x)["y"].detach(), norm(x) + 1 + x.sum(0))
    stateful.reset_state()
    close(stateful.eval()(x)["y"].detach(), norm.eval()(x) + 1)


def test_a_file_with_tied_weights(mode):
    net = gx.load(RELEASE / "tied.safetensors")
    before = net.state_dict()
    close(*net.run(X, execution_mode=mode).values(), through_tied_layers(before))
    net.learn(X, X, optimizer=gx.SGD(0.1), execution_mode=mode)
    after = net.state_dict()
    close(after["first.weight"], after["second.weight"])
    assert not np.allclose(after["first.weight"], before["first.weight"])


@pytest.mark.parametrize("reopen", [lambda x: x, repickled], ids=["stored", "stored again"])
def test_a_file_goes_on_as_the_composition_that_wrote_it_did(mode, reopen):
    net = reopen(gx.load(RELEASE / "everything.safetensors"))
    assert (net.seed, net.outputs) == (2**63 + 5, ["y", "logits", "attended ✓"])
    losses = net.learn(INPUTS, TARGETS, **LESSON, execution_mode=mode).losses
    found = {"losses": losses, "y": net.run(INPUTS, execution_mode=mode)["y"], **net.state_dict()}
    with np.load(RELEASE / "everything-goes-on.npz") as expected:
        assert list(found) == list(expected)
        for name, array in found.items():
            close(array, expected[name])
    assert net.values["y"].shape == (3, 2)
    net.reset_state()
    assert net.state_dict()["seen"] == 0


def test_a_population_in_a_file_of_version_3(mode):
    """y = wx, as a derivative. From w = 1 and 2, each has taken one step towards y = 3 at x = 1."""
    population = gx.load(RELEASE.parent / "version-3.safetensors")
    rates, velocities, weights = np.array([0.1, 0.05]), np.array([-4, -2]), np.array([1.4, 2.1])
    close(population.run([2.0], execution_mode=mode)["y"], 2 * weights[:, None])
    population.learn([1.0], [3.0], execution_mode=mode)
    close(
        population.state_dict()["w"], weights - rates / 2 * (0.9 * velocities + 2 * (weights - 3))
    )
    population.learn([1.0], [1000.0], execution_mode=mode)
    close(population.state_dict()["w"], [2.5, 2.5])


def test_the_ops_and_an_optimizer_of_version_3(mode):
    """From w = 1, Adagrad has taken one step towards w * sum(x) = 3 at x = [1]."""
    net, x = gx.load(RELEASE.parent / "version-3-ops.safetensors"), np.array([2.25, 0.75, 1.125])
    found = net.run_one({"x": x, "index": [1, 0, 1]}, execution_mode=mode)
    close(found["ranked"], np.cumsum(np.sort(x)))
    close(found["totals"], [0.75, 3.375])
    close(found["special"], np.floor(x) + np.ceil(x) + np.round(x) + np.expm1(x) + gammaln(x))
    close(found["slope"], 2)

    weight = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adagrad([weight], 0.5, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (weight - 3).square().backward()
        optimizer.step()
    net.learn({"x": [[1.0]]}, {"y": [3.0]}, execution_mode=mode)
    close(net.state_dict()["w"], weight.item())


@pytest.mark.parametrize(("member", "momentum"), [(0, 0), (1, 0.9)])
def test_windows_attention_and_momenta_of_version_4(mode, member, momentum):
    """From cosines, each member has taken one step of SGD. The first had no momentum yet."""
    nn, image = torch.nn, np.sin(np.arange(16.0)).reshape(1, 1, 4, 4)
    layers = nn.ModuleDict({"conv": nn.Conv2d(1, 2, 3, 1, 1), "up": nn.ConvTranspose2d(2, 1, 2, 2)})
    for weight in layers.double().parameters():
        weight.data = torch.arange(weight.numel()).double().cos().view_as(weight) / 2
    optimizer = torch.optim.SGD(layers.parameters(), 0.1, momentum, dampening=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        h = nn.AvgPool2d(2, 1)(layers.up(nn.MaxPool2d(2)(layers.conv(torch.tensor(image)))))
        nn.functional.scaled_dot_product_attention(
            h, h, h, is_causal=True
        ).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["momentum"] = 0.9

    net = gx.load(RELEASE.parent / "version-4.safetensors")[member]
    net.optimizer.momentum = 0.9
    net.learn(image, {"y": np.zeros((1, 1, 3, 3))}, execution_mode=mode)
    for name, weight in layers.state_dict().items():
        close(net.state_dict()[name], weight)
    for _ in range(2):  # its count of examples is transient
        close(net.run(image.repeat(2, 0), minibatch_size=1, execution_mode=mode)["before"], [0, 1])
