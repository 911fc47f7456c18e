"""What `Sequential` takes beside a plain list of layers."""

import numpy as np
import pytest

import graphc as gx
from graphc import nn
from tests.helpers import close

X = np.array([1.0, -2.0])


def started(layer):
    net = gx.Composition(dtype="float64")
    return net, net.add("chain", layer), net.input("x", 2)


def computed(net, value):
    net.node("y", value)
    return net.run_one(X, execution_mode="numpy")["y"]


def part(*factors):
    net = gx.Composition(dtype="float64")
    x = net.input("x", 2)
    for factor in factors:
        net.node(f"times {factor}", x * factor)
    return net


def test_a_composition_passes_on_its_one_output_or_a_dict():
    net, chain, x = started(nn.Sequential(part(2), gx.relu, part(3, 4), lambda y: y["times 4"]))
    close(computed(net, chain(x)), [8, 0])


def test_appended_parts_and_slices_share_the_chains_weights():
    net, chain, x = started(nn.Sequential(nn.Linear(2, 2, bias=False)).append(gx.tanh))
    chain.append(nn.Linear(2, 2, bias=False))
    weights = net.state_dict()
    expected = weights["chain.2.weight"] @ np.tanh(weights["chain.0.weight"] @ X)
    close(computed(net, gx.stack([chain(x), chain[1:](chain[:1](x))])), [expected] * 2)
    with pytest.raises(gx.InputError, match="already called"):
        chain.append(gx.tanh)


def test_only_a_chain_with_weights_needs_adding():
    net, chain, x = started(nn.Sequential({"fc": nn.Linear(2, 2)}))
    close(computed(net, nn.Sequential(gx.relu, nn.Dropout())(x)), [1, 0])
    with pytest.raises(gx.TraceError, match="Sequential belongs to no composition"):
        nn.Sequential(nn.Linear(2, 2))(x)
    with pytest.raises(gx.InputError, match="Did you mean 'fc'"):
        chain["fc1"]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layers_pair_is_no_input(kind):
    net, chain, _ = started(nn.Sequential(kind(2, 3), nn.Linear(3, 1)))
    with pytest.raises(gx.ShapeError, match=r"Linear `chain.1` takes one value(?s:.*)take `\[0\]`"):
        chain(net.input("words", ("time", 2)))
