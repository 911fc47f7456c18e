"""RNN, GRU, LSTM and Sequential against PyTorch's."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import check, close

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bias": False}, 4),
        ("GRU", {"bidirectional": True, "batch_first": True}, "full"),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}, "full"),
    ],
)
def test_recurrent_layers_are_torchs(mode, name, options, length):
    count = options.get("num_layers", 1) * (1 + options.get("bidirectional", 0))

    def build(net):
        ours, theirs = (getattr(nn, name)(3, 4, **options) for nn in (gx.nn, torch.nn))
        net.add("layer", ours)
        assert [key[6:] for key in net.state_dict() if "." in key] == list(theirs.state_dict())
        return ours, theirs

    def fn(layer, x, state):
        outputs, last = layer(x, (state[:, :2], state) if name == "LSTM" else state)
        h, c = last if name == "LSTM" else (last, last)
        return outputs * (h * state[:, : h.shape[1]]).sum() + (c * state).sum()

    check(mode, fn, fn, (length, 3), (count, 4), build=build)


def test_dropout_lies_between_layers_and_only_while_learning():
    net = gx.Composition(dtype="float64")
    layer = net.add("rnn", gx.nn.GRU(3, 4, 2, dropout=1.0))
    net.node("y", layer(net.input("x", ("t", 3)))[0])
    module = torch.nn.GRU(3, 4, 2, dropout=1.0).double()
    module.load_state_dict({k[4:]: torch.tensor(v) for k, v in net.state_dict().items()})
    x = np.random.default_rng(0).standard_normal((5, 3))
    loss, _ = net.gradients([x], [np.zeros((5, 4))], loss="sse", execution_mode="numpy")
    close(loss, module(torch.tensor(x))[0].square().sum())
    close(net.run([x], execution_mode="numpy")["y"].values, module.eval()(torch.tensor(x))[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: layer(x[None]), "one sequence"),
        (lambda layer, x: layer(x, gx.zeros((1, 4))), "is a pair"),
        (lambda layer, x: layer(x, (gx.zeros(4), gx.zeros(4))), r"state of \[1, 4\]"),
        (lambda layer, x: gx.nn.LSTM(3, 4, proj_size=4), "below `hidden_size`"),
        (lambda layer, x: gx.nn.Sequential(torch.nn.ReLU()), "part 0"),
        (lambda layer, x: gx.nn.Sequential([layer]), "an argument of its own"),
    ],
)
def test_refusals(call, message):
    net = gx.Composition()
    with pytest.raises(gx.GraphcError, match=message):
        call(net.add("lstm", gx.nn.LSTM(3, 4)), net.input("x", ("t", 3)))


def test_sequential_has_torchs_names():
    def chain(nn, tanh):
        return nn.Sequential(nn.Linear(3, 4), tanh, nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)))

    def build(net):
        return net.add("layer", chain(gx.nn, gx.tanh)), chain(torch.nn, torch.nn.Tanh())

    check("numpy", lambda layer, x: layer(x), lambda layer, x: layer(x), ("t", 3), build=build)


def test_sequential_takes_names_and_shares_a_repeated_layer():
    net, linear = gx.Composition(), gx.nn.Linear(2, 2, bias=False)
    layer = net.add("twice", gx.nn.Sequential({"first": linear, "again": linear}))
    net.node("y", layer(net.input("x", (2,))))
    assert len(layer) == 2 and layer[-1] is layer["first"] is linear
    net.load_state_dict({"twice.first.weight": 3 * np.eye(2)})
    close(net.run([[1, 2]], execution_mode="numpy")["y"], [[9, 18]])
