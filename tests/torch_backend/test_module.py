"""`net.to_torch()` as PyTorch users handle any module."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap

import graphc as gx
from tests.torch_backend import models
from tests.torch_backend.models import FAMILIES, assert_close

WITHOUT_NOISE = [family for family in FAMILIES if family != "noisy"]


def tensors(data, rows=slice(None)):
    return {
        name: list(map(torch.tensor, x[rows])) if isinstance(x, list) else torch.tensor(x[rows])
        for name, x in data.items()
    }


@pytest.mark.parametrize("family", WITHOUT_NOISE)
def test_torch_optim_learns_what_learn_does(family):
    net, inputs, targets = FAMILIES[family]()
    module = net.to_torch()
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for start in (0, 3, 6):
        rows = slice(start, start + 3)
        optimizer.zero_grad()
        found = module(*tensors(inputs, rows).values())["y"]
        torch.nn.functional.mse_loss(found, torch.tensor(targets["y"][rows])).backward()
        optimizer.step()
    net.learn(inputs, targets, optimizer=gx.Adam(0.05), minibatch_size=3, execution_mode="numpy")
    assert_close(module.state_dict(), net.state_dict())
    ran = net.run(inputs, minibatch_size=7, execution_mode="numpy")
    assert_close(module.eval()(**tensors(inputs)), ran)
    assert_close(module.state_dict(), net.state_dict())


@pytest.mark.parametrize("family", ["dense", "branching", "settling", "recurrent", "voxels"])
def test_vmap_over_parameters(family):
    net, inputs, _ = FAMILIES[family]()
    members = [copy.deepcopy(net.to_torch().eval()) for _ in range(2)]
    for weight in members[1].parameters():
        weight.data *= -1.5

    def loss(weights, buffers):
        found = functional_call(members[0], (weights, buffers), kwargs=tensors(inputs))
        return found["y"].square().sum()

    weights, buffers = stack_module_state(members)
    slopes = vmap(grad(loss))(weights, buffers)
    losses = vmap(loss)(weights, buffers)
    losses.sum().backward()
    for i, member in enumerate(members):
        expected = member(**tensors(inputs))["y"].square().sum()
        expected.backward()
        torch.testing.assert_close(losses[i], expected)
        for name, weight in member.named_parameters():
            torch.testing.assert_close(slopes[name][i], weight.grad)
            torch.testing.assert_close(weights[name].grad[i], weight.grad)


@pytest.mark.parametrize(
    ("family", "backend", "whole"),
    [("dense", "inductor", True), ("voxels", "aot_eager", True), ("trees", "aot_eager", False)],
)
def test_torch_compile(family, backend, whole):
    net, inputs, targets = FAMILIES[family]()
    module = net.to_torch()
    torch.compiler.reset()
    found = torch.compile(module, fullgraph=whole, backend=backend)(**tensors(inputs))["y"]
    torch.nn.functional.mse_loss(found, torch.tensor(targets["y"])).backward()
    expected = net.gradients(inputs, targets, execution_mode="numpy")[1]
    assert_close({name: x.grad for name, x in module.named_parameters()}, expected)


def test_indices_are_checked():
    net = gx.Composition()
    net.node("y", net.add("embed", gx.nn.Embedding(3, 2))(net.input("word", (), "int64")))
    module = net.to_torch()
    with pytest.raises(gx.InputError, match=r"example 1.*embed"):
        module([2, 3])
    with pytest.raises(RuntimeError, match="out of range"):
        torch.compile(module, fullgraph=True, backend="eager")(torch.tensor([2, 3]))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["noisy", "voxels"])
def test_to_another_device_and_precision(family, device):
    net, inputs, _ = FAMILIES[family]()
    found = net.to_torch().to(device, torch.float32)(inputs["x"])["y"]
    assert (found.device.type, found.dtype, found.shape) == (device, torch.float32, (7, 2))


def test_gradients_reach_the_inputs_of_a_while_loop():
    net = gx.Composition(dtype="float64")
    drift = net.input("drift", ())
    total, steps = gx.while_loop(lambda x: x < 1, lambda x: x + drift, 0.0, max_steps=10)
    net.node("total", total)
    net.node("steps", steps)
    drifts = torch.tensor([0.25, 0.5, 0.375, 0], requires_grad=True)
    found = net.to_torch()(drifts)
    found["total"].sum().backward()
    assert found["steps"].tolist() == drifts.grad.tolist() == [4, 2, 3, 10]


@pytest.mark.parametrize(
    "pack",
    [list, lambda xs: torch.nested.nested_tensor(xs, layout=torch.jagged), gx.Ragged.from_list],
)
def test_ragged_results_are_lists(pack):
    net = gx.Composition()
    x = net.input("x", ("time",))
    net.node("twice", 2 * x)
    net.node("rises", x[1:] - x[:-1])
    found = net.to_torch()(pack([torch.tensor([1.0, 3, 7]), torch.tensor([]), torch.tensor([5.0])]))
    assert [rows.tolist() for rows in found["twice"]] == [[2, 6, 14], [], [10]]
    assert [rows.tolist() for rows in found["rises"]] == [[2, 4], [], []]


def test_dropout_draws_from_torch_and_only_in_training():
    net = gx.Composition()
    net.node("y", net.add("drop", gx.nn.Dropout(0.5))(net.input("x", 100)))
    module, ones = net.to_torch(), torch.ones(20, 100)
    torch.manual_seed(0)
    first, second = module(ones)["y"], module(ones)["y"]
    torch.manual_seed(0)
    assert torch.equal(module(ones)["y"], first) and not torch.equal(first, second)
    assert first.unique().tolist() == [0, 2] and 0.9 < first.mean() < 1.1
    assert torch.equal(module.eval()(ones)["y"], ones)


def test_weights_are_copies_with_their_names_and_roles():
    net = gx.Composition()
    count = net.state("type", [0.0])
    net.update(count, lambda old: old + 1)
    net.node("y", net.input("x", 1) * net.parameter("a.0.b", [2.0], trainable=False) + count)
    module = net.to_torch()
    assert [(name, x.requires_grad) for name, x in module.named_parameters()] == [("a.0.b", False)]
    assert module([1.0, 1.0])["y"].tolist() == [[2], [2]]
    assert (module.state_dict()["type"], net.state_dict()["type"]) == (2, 0)
    module.reset_state()
    module.update_state = False
    assert module([1.0])["y"].tolist() == module([1.0])["y"].tolist() == [[2]]


def test_torch_save():
    net, inputs, _ = models.recurrent()
    file = io.BytesIO()
    torch.save(net.to_torch(), file)
    file.seek(0)
    found = torch.load(file, weights_only=False)(**inputs)
    assert_close(found, net.run(inputs, execution_mode="numpy"))


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({}, "'words' is missing"),
        ({"words": [[1]], "off": [[[-1, -1]]]}, "off"),
        ({"words": [[1]], "of": [[[-1]]]}, r"shape \(2,\)"),
        ({"words": [[1], [1]], "of": [[[-1, -1]]]}, "1 examples"),
        ({"words": [[1, 1]], "of": [[[-1, -1]]]}, "example 0 has 1 rows"),
        ({"words": [np.array([1.5])], "of": [[[-1, -1]]]}, "whole numbers"),
        ({"words": [[1]], "of": [[[0, -1]]]}, "example 0.*child"),
    ],
)
def test_bad_input(given, complaint):
    with pytest.raises(gx.InputError, match=complaint):
        models.trees().net.to_torch()(**given)
