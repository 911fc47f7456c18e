"""Windows at their edges: uneven strides, ragged ends, huge margins and NaN."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.ir.node import IRError
from graphc.ir.sliding import LONGEST_SPAN
from graphc.saving.graphs import decode_graph
from tests.helpers import close


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (5, 4), "stride": (3, 6), "dilation": (2, 4), "padding": (4, 0)},
    ],
)
def test_a_transposed_convolution_spreads_nan_and_inf_only_as_far_as_its_taps(options):
    net = gx.Composition()
    net.node("y", net.add("up", gx.nn.ConvTranspose2d(2, 9, **options))(net.input("x", (2, 6, 5))))
    module = torch.nn.ConvTranspose2d(2, 9, **options)
    module.load_state_dict({name[3:]: torch.tensor(x) for name, x in net.state_dict().items()})
    x = np.random.default_rng(0).normal(size=(2, 2, 6, 5))
    x[0, 0, 2, 1], x[1, 1, 3, 3] = np.nan, np.inf
    expected = module.double()(torch.tensor(x)).detach()
    np.testing.assert_allclose(net.run(x)["y"], expected, atol=1e-5)


def test_a_layer_refuses_padding_that_no_memory_holds():
    net = gx.Composition()
    layer = net.add("wide", gx.nn.Conv2d(1, 1, 1, stride=2**20, padding=2**20))
    with pytest.raises(gx.ShapeError, match=r"Conv2d `wide` pads f32\[1, 4, 4\] to 4,398"):
        layer(net.input("x", (1, 4, 4)))


@pytest.mark.parametrize(
    ("op", "shape"), [("unfold", (2, 2, 2)), ("overlap_add", (2, 2, 2, 1, 1, 1))]
)
def test_a_file_cannot_have_margins_whose_offsets_overflow(op, shape):
    x = {"role": "data", "name": "x", "dtype": "float32", "shape": list(shape)}
    windows = {"axes": [0, 1, 2], "stencils": [[1, LONGEST_SPAN, 1, LONGEST_SPAN, 0]] * 3}
    with pytest.raises(IRError, match="margins are too large"):
        decode_graph([["placeholder", [], x], [op, [0], windows]], {})


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (gx.nn.Conv1d(8, 2, 3), "a convolution"),
        (gx.nn.AvgPool1d(2), "a pooling"),
        (lambda x: gx.scaled_dot_product_attention(gx.ones((8, 4)), x, x), "attention"),
    ],
)
def test_a_nan_is_blamed_on_what_the_user_wrote(part, name):
    net = gx.Composition()
    x = net.add("part", gx.nn.Sequential(part))(net.input("x", (8, 4)))
    net.node("y", x * net.parameter("gain", 1.0))
    with pytest.raises(gx.DivergenceError, match=f"holds nan, which reached {name} in node 'y'"):
        net.learn(np.full((1, 8, 4), np.nan), minimize="y", execution_mode="numpy")


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager"])
def test_pools_of_stride_one_slide_along_a_ragged_axis(mode):
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("t", 2)) * net.parameter("gain", np.ones(2))

    def pooled(nn, x):
        same = x + nn.AvgPool1d(5, 1, 2)(x) * nn.MaxPool1d(3, 1, 1)(x - 9)
        return nn.MaxPool1d(2, 1, 1, 2)(nn.AvgPool1d(4, 1, 2, count_include_pad=False)(same))

    net.node("y", pooled(gx.nn, x.T).T)
    rng, gain = np.random.default_rng(0), torch.ones(2, dtype=torch.float64, requires_grad=True)
    data = [rng.normal(size=(n, 2)) for n in (7, 1, 2, 12)]
    expected = [pooled(torch.nn, (torch.tensor(x) * gain).T).T for x in data]
    close(net.run(data, execution_mode=mode)["y"].values, torch.cat(expected).detach())
    torch.cat(expected).sum().backward()
    _, found = net.gradients(data, minimize="y", reduction="sum", execution_mode=mode)
    close(found["gain"], gain.grad)


def test_windows_do_not_count_against_the_limit_of_elements(tmp_path):
    inner, net = gx.Composition(), gx.Composition()
    blur = inner.add("blur", gx.nn.Conv2d(3, 3, 31, groups=3))
    inner.node("y", blur(inner.input("x", (3, 1080, 1920))))  # 5.7 billion taps
    net.node("y", net.add("inner", inner)(net.input("x", (3, 1080, 1920)))["y"])
    net.save(tmp_path / "net.gx")
    assert "f32[3, 1050, 1890]" in str(gx.load(tmp_path / "net.gx"))
