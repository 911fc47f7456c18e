"""What plans guarantee of convolutions and pooling, and their results on every kind of CPU."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.llvm.plan.statements import Kernel, flatten
from tests.helpers import close
from tests.llvm.models import CPUS, plan_of

SIDE, CHANNELS, TAPS = 32, 8, 7


def after_a_layer(layer, shape):
    """So that the layer's input has a gradient too."""
    net = gx.Composition()
    x = net.input("x", shape) * net.parameter("gain", 1.0)
    layer = net.add("layer", layer)
    net.node("y", layer(x.T).T if "t" in shape else layer(x))
    return net


def kernels(net, target=CPUS["haswell"]):
    plan = plan_of(net, target, loss="mse", optimizer=gx.SGD(0.1), minibatch_size=4)
    return plan, [x for x in flatten(plan.schedule.statements) if isinstance(x, Kernel)]


@pytest.mark.parametrize(
    "layer",
    [
        gx.nn.Conv2d(CHANNELS, CHANNELS, TAPS, padding=3),
        gx.nn.Conv2d(CHANNELS, CHANNELS, TAPS, stride=2, dilation=3),
        gx.nn.Conv2d(CHANNELS, CHANNELS, TAPS, groups=CHANNELS),
        gx.nn.ConvTranspose2d(CHANNELS, 2, TAPS, stride=2, padding=3),
        gx.nn.MaxPool2d(TAPS, 1, 3),
        gx.nn.AvgPool2d(TAPS, 1),
        gx.nn.Conv1d(CHANNELS, CHANNELS, TAPS),
        gx.nn.AvgPool1d(TAPS, 1),
        gx.nn.MaxPool1d(TAPS, 1, 3),
    ],
)
def test_learning_stores_no_windows(layer):
    is_ragged = len(layer.kernel_size) == 1
    shape = ("t", CHANNELS) if is_ragged else (CHANNELS, SIDE, SIDE)
    _, found = kernels(after_a_layer(layer, shape))
    image_bytes = 4 * CHANNELS * (1 if is_ragged else SIDE * SIDE)
    rows = [x for kernel in found for x in kernel.writes if x.rows and "partial" not in x.name]
    assert max(buffer.row_bytes for buffer in rows) <= 4 * image_bytes


@pytest.mark.parametrize("cpu", CPUS)
def test_all_three_products_of_a_convolution_are_tiled(cpu):
    net = after_a_layer(gx.nn.Conv2d(32, 32, 3, padding=1), (32, 8, 8))
    plan, found = kernels(net, CPUS[cpu])
    nests = [
        plan.nests[kernel][0] for kernel in found if len(kernel.reduced) == 3 and kernel.is_product
    ]
    assert len(nests) == 3
    assert all(nest.tile.rows > 1 and nest.simd.lanes > 1 for nest in nests)


@pytest.mark.parametrize("width", [5, 50])
def test_kernels_in_panels_learn_as_torchs_do(width):
    def layers(nn):
        first = nn.Conv2d(2, width, 3, padding=1), nn.MaxPool2d(2)
        return nn.Sequential(
            *first, nn.Conv2d(width, width, 3, 2, 1), nn.ConvTranspose2d(width, 1, 2)
        )

    net, module = gx.Composition(dtype="float64"), layers(torch.nn).double()
    net.node("y", net.add("m", layers(gx.nn))(net.input("x", (2, 18, 20))))
    module.load_state_dict({k[2:]: torch.tensor(x) for k, x in net.state_dict().items()})
    rng, optimizer = np.random.default_rng(0), torch.optim.Adam(module.parameters(), 0.01)
    x, y = rng.normal(size=(25, 2, 18, 20)), rng.normal(size=(25, 1, 6, 6))
    net.learn(x, y, optimizer=gx.Adam(0.01), minibatch_size=13)
    for images, targets in zip(torch.tensor(x).split(13), torch.tensor(y).split(13), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(images), targets).backward()
        optimizer.step()
    for name, weight in module.state_dict().items():
        close(net.state_dict()[f"m.{name}"], weight)
