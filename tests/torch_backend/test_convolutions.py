"""Convolutions and pooling in the torch modes."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import graphc as gx
from graphc.torch.devices import plain_settings


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (gx.nn.Conv2d(4, 6, 3, 2, 1, groups=2), (4, 6, 6), "convolution"),
        (gx.nn.ConvTranspose2d(4, 2, 4, 2, 1), (4, 3, 3), "convolution"),
        (gx.nn.Conv1d(2, 3, 3, padding=1), ("t", 2), "convolution"),
        (gx.nn.MaxPool2d(3, 2, 1), (2, 6, 6), "max_pool2d_with_indices"),
        (gx.nn.AvgPool1d(2), (2, 6), "avg_pool2d"),
    ],
)
def test_layers_are_torchs_own_kernels(layer, shape, kernel):
    net = gx.Composition()
    x, layer = net.input("x", shape), net.add("layer", layer)
    net.node("y", layer(x.T).T if "t" in shape else layer(x))
    data = [np.ones((n, 2)) for n in (3, 5)] if "t" in shape else np.ones((2, *shape))
    with Calls() as calls:
        net.run(data, execution_mode="torch-eager")
    assert calls.names.count(kernel) == 1
    assert "unfold" not in calls.names


def test_convolutions_on_cuda_keep_all_bits_of_float32():
    before = torch.backends.cudnn.conv.fp32_precision
    with plain_settings(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_compiled_and_exported_models_agree_with_llvm_mode():
    net, rng = gx.Composition(dtype="float64"), np.random.default_rng(0)
    layers = gx.nn.Conv2d(2, 3, 3, padding=1), gx.nn.MaxPool2d(2), gx.nn.ConvTranspose2d(3, 2, 3, 2)
    picture = net.add("a", gx.nn.Sequential(*layers, gx.nn.AvgPool2d(2)))(net.input("x", (2, 6, 6)))
    sound = net.add("b", gx.nn.Conv1d(2, 2, 3))(net.input("s", ("t", 2)).T)
    net.node("y", gx.sum(picture, (1, 2)) + gx.sum(gx.nn.MaxPool1d(2)(sound), 1))
    x, sounds = rng.normal(size=(5, 2, 6, 6)), [rng.normal(size=(n, 2)) for n in (7, 0, 4, 9, 1)]
    data, modes = {"x": x, "s": sounds}, ["llvm", "torch"]
    gx.testing.assert_equivalent(net, data, rng.normal(size=(5, 2)), modes=modes, minibatch_size=3)
    exported = net.to_torch()(torch.tensor(x), list(map(torch.tensor, sounds)))["y"]
    np.testing.assert_allclose(exported.detach(), net.run(data)["y"], rtol=1e-9)
