"""Convolution, pooling and BatchNorm2d against PyTorch's."""

import itertools

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import both, check, close

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
IMAGE = (4, 7, 6)


def pair(make):
    return lambda net: (net.add("layer", make(gx.nn)), make(torch.nn))


def called(layer, x):
    return layer(x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda nn: nn.Conv1d(2, 3, 17, padding="valid"), (2, 20)),
        (lambda nn: nn.Conv1d(2, 4, 3, 2, 2, 2, 2, False, "circular"), (3, 2, 9)),
        (lambda nn: nn.Conv2d(4, 3, (2, 4), padding="same", dilation=(3, 1)), IMAGE),
        (lambda nn: nn.Conv2d(4, 6, 3, (2, 3), (1, 2), groups=2, padding_mode="reflect"), IMAGE),
        (lambda nn: nn.Conv2d(4, 4, (1, 2), 1, "same", 1, 4, True, "replicate"), IMAGE),
        (lambda nn: nn.Conv2d(4, 2, 2, 2), ("t", *IMAGE)),
        (lambda nn: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2), IMAGE),
        (lambda nn: nn.ConvTranspose2d(4, 1, 2, 1, 2, 1, bias=False, dilation=2), ("t", *IMAGE)),
        (lambda nn: nn.MaxPool2d((3, 2), (2, 1), 1, (1, 2), ceil_mode=True), IMAGE),
        (lambda nn: nn.AvgPool2d(2), IMAGE),
        (lambda nn: nn.AvgPool2d(3, 2, (1, 0), ceil_mode=True), IMAGE),
        (lambda nn: nn.AvgPool2d(3, 1, 1, divisor_override=2), IMAGE),
        (lambda nn: nn.AdaptiveAvgPool2d(3), IMAGE),
        (lambda nn: nn.AdaptiveAvgPool2d((None, 1)), IMAGE),
        (lambda nn: nn.AdaptiveAvgPool2d((9, 4)), IMAGE),
    ],
)
@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager"])
def test_layers_are_torchs(make, shape, mode):
    check(mode, *both(called), shape, build=pair(make))


def test_pools_over_their_arguments_on_fixed_and_ragged_lengths():
    pools = []
    for size, stride, padding, ceil in itertools.product((2, 3), (1, 2, 4), (0, 1), (False, True)):
        pools.append(("MaxPool1d", size, stride, padding, 4 - size, False, ceil))
        pools += [("AvgPool1d", size, stride, padding, ceil, counts) for counts in (False, True)]
    net, rng = gx.Composition(dtype="float64"), np.random.default_rng(0)
    inputs = {"fixed": net.input("fixed", (5, 2)), "ragged": net.input("ragged", ("t", 2))}
    for (i, (name, *arguments)), (kind, x) in itertools.product(enumerate(pools), inputs.items()):
        net.node(f"{kind}{i}", getattr(gx.nn, name)(*arguments)(x.T).T)
    data = {
        "fixed": rng.normal(size=(4, 5, 2)),
        "ragged": [rng.normal(size=(n, 2)) for n in (3, 4, 5, 6)],
    }
    results = net.run(data, execution_mode="numpy")
    for (i, (name, *arguments)), kind in itertools.product(enumerate(pools), data):
        for example, x in enumerate(data[kind]):
            expected = getattr(torch.nn, name)(*arguments)(torch.tensor(x).T).T
            close(results[f"{kind}{i}"][example], expected)


def images(nn):
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 3, 2),
        nn.Conv2d(2, 4, 3, 2, groups=2),
        nn.AdaptiveAvgPool2d(2),
    )


def sequences(nn):
    return nn.Sequential(
        nn.Conv1d(3, 4, 4, padding="same"),
        nn.MaxPool1d(2, ceil_mode=True),
        nn.Conv1d(4, 2, 2, 2, 2, padding_mode="replicate"),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
    )


@pytest.mark.parametrize("mode", ["llvm", "torch-eager"])
def test_chains_in_other_modes(mode):
    check(mode, *both(called), IMAGE, build=pair(images))
    check(mode, *both(lambda layer, x: layer(x.T).T), ("full", 3), build=pair(sequences))


def test_the_first_of_equal_maxima_gets_the_gradient():
    def tied(layer, x):
        return layer(x - (x.detach() if torch.is_tensor(x) else gx.stop_gradient(x)) + (x > 0))

    check("numpy", *both(tied), IMAGE, build=pair(lambda nn: nn.MaxPool2d(3, 2, 1)))


def test_output_size_chooses_the_output_padding():
    build = pair(lambda nn: nn.ConvTranspose2d(4, 2, 3, 2, 1))
    check("numpy", *both(lambda layer, x: layer(x, (14, 11))), IMAGE, build=build)


def test_same_padding_keeps_the_axis_and_short_examples_have_no_rows():
    net = gx.Composition()
    x = net.input("x", ("t", 2))
    net.node("same", x + net.add("a", gx.nn.Conv1d(2, 2, 4, padding="same"))(x.T).T)
    net.node("valid", x[2:] + net.add("b", gx.nn.Conv1d(2, 2, 3))(x.T).T)
    net.node("pooled", gx.nn.MaxPool1d(2, padding=1)(x.T).T)
    results = net.run([np.ones((n, 2)) for n in (0, 2, 4)], execution_mode="numpy")
    assert [len(rows) for rows in results["same"].to_list()] == [0, 2, 4]
    assert [len(rows) for rows in results["valid"].to_list()] == [0, 0, 2]
    close(results["pooled"][0], [[0, 0]])


def test_windows_and_attention_inside_a_loop():
    def step(layer, h, x, attend):
        return attend(h, h, layer(h + x), is_causal=True)

    def fn(layer, xs):
        attend = gx.scaled_dot_product_attention
        return gx.scan(lambda h, x: (step(layer, h, x, attend), x), gx.ones((2, 3)), xs)[0]

    def reference(layer, xs):
        h = torch.ones(2, 3).double()
        for x in xs:
            h = step(layer, h, x, torch.nn.functional.scaled_dot_product_attention)
        return h

    check("numpy", fn, reference, ("t", 2, 3), build=pair(lambda nn: nn.Conv1d(2, 2, 3, 2, 2)))


def test_batch_norm_2d_learns_and_keeps_torchs_statistics():
    net, module = gx.Composition(dtype="float64"), torch.nn.BatchNorm2d(4).double()
    net.node("y", net.add("layer", gx.nn.BatchNorm2d(4))(net.input("x", IMAGE)))
    x, y = np.random.default_rng(0).standard_normal((2, 3, *IMAGE))
    net.learn(x, y, optimizer=gx.SGD(1.0), minibatch_size=3, execution_mode="numpy")
    torch.nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(y)).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    for name, expected in module.state_dict().items():
        close(net.state_dict()[f"layer.{name}"], expected)
    close(net.run(x, execution_mode="numpy")["y"], module.eval()(torch.tensor(x)))


def test_saved_and_in_a_population(tmp_path):
    def build(seed):
        net = gx.Composition(dtype="float64", seed=seed)
        h = net.add("a", sequences(gx.nn))(net.input("x", ("t", 3)).T).T
        net.node("y", net.add("b", gx.nn.TransformerEncoderLayer(2, 1, 3, norm_first=True))(h))
        return net

    gx.Population([build(0), build(1)]).save(tmp_path / "nets")
    population = gx.load(tmp_path / "nets")
    xs = [np.random.default_rng(n).standard_normal((n, 3)) for n in (1, 12)]
    results = population.run(xs)["y"]
    theirs = torch.nn.ModuleDict(
        {"a": sequences(torch.nn), "b": torch.nn.TransformerEncoderLayer(2, 1, 3, norm_first=True)}
    )
    theirs.double().eval()
    theirs.load_state_dict({k: torch.tensor(v) for k, v in build(1).state_dict().items()})
    for ours, x in zip(results[1].to_list(), xs, strict=True):
        close(ours, theirs.b(theirs.a(torch.tensor(x).T).T))


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_initial_weights_have_torchs_range(name):
    net = gx.Composition()
    net.add("layer", getattr(gx.nn, name)(8, 400, 3, groups=2))
    torch.manual_seed(0)
    for key, x in getattr(torch.nn, name)(8, 400, 3, groups=2).state_dict().items():
        assert abs(net.state_dict()[f"layer.{key}"]).max() == pytest.approx(
            abs(x.numpy()).max(), rel=0.1
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda nn: nn.Conv2d(6, 2, 3), "Channels come first"),
        (lambda nn: nn.Conv2d(4, 2, 7), "spans 7"),
        (lambda nn: nn.Conv2d(4, 3, 1, groups=2), "must divide"),
        (lambda nn: nn.Conv2d(4, 2, 3, 2, "same"), "`stride` of 1"),
        (lambda nn: nn.Conv2d(4, 2, (1, 2, 3)), "tuple of 2"),
        (lambda nn: nn.Conv2d(4, 2, 1, padding_mode="edge"), "replicate"),
        (lambda nn: nn.ConvTranspose2d(4, 2, 1, output_padding=1), "below `stride`"),
        (lambda nn: nn.ConvTranspose2d(4, 2, 1, padding=3), "whole result"),
        (lambda nn: nn.MaxPool2d(2, return_indices=True), "gx.argmax"),
        (lambda nn: nn.AvgPool2d(3, padding=2), "at most half"),
    ],
)
def test_refusals(make, message):
    net = gx.Composition()
    with pytest.raises(gx.GraphcError, match=message):
        net.add("layer", make(gx.nn))(net.input("x", IMAGE))


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager"])
@pytest.mark.parametrize("shape", [IMAGE, ("full", 3)])
def test_a_gradient_penalty_goes_through_windows(mode, shape):
    def penalty(layer, x):
        return gx.grad(gx.sum(gx.tanh(layer(x.T if "full" in shape else x))), x)

    def reference(layer, x):
        total = layer(x.T if "full" in shape else x).tanh().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0]

    check(mode, penalty, reference, shape, build=pair(sequences if "full" in shape else images))


@pytest.mark.parametrize("mode", ["llvm", "torch-eager"])
def test_each_example_has_its_own_gradient_of_a_kernel(mode):
    net, x = gx.Composition(dtype="float64"), np.random.default_rng(0).normal(size=(3, *IMAGE))
    layer = net.add("layer", gx.nn.Conv2d(4, 2, 3, 2, 1, bias=False))
    net.node("y", gx.sum(gx.tanh(layer(net.input("x", IMAGE)))))
    found = net.jacobian(x, "y", "layer.weight", execution_mode=mode)
    kernel = torch.tensor(net.state_dict()["layer.weight"], requires_grad=True)
    for ours, image in zip(found, torch.tensor(x), strict=True):
        total = torch.nn.functional.conv2d(image, kernel, None, 2, 1).tanh().sum()
        close(ours, torch.autograd.grad(total, kernel)[0])


def test_a_nan_stays_in_its_example_along_a_ragged_axis():
    net = gx.Composition()
    net.node("y", net.add("layer", gx.nn.Conv1d(1, 1, 5, padding=2))(net.input("x", ("t", 1)).T).T)
    rows = net.run([np.ones((2, 1)), np.full((1, 1), np.nan), np.ones((2, 1))])["y"].to_list()
    assert [np.isnan(x).all() for x in rows] == [False, True, False]
    np.testing.assert_array_equal(rows[0], rows[2])
