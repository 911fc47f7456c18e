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
