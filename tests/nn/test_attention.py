"""Attention and its layers against PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphc as gx
from tests.helpers import check, close

attend = gx.scaled_dot_product_attention
ALLOWED = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)
ADDED = np.where(ALLOWED, np.arange(4.0), -np.inf)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 5), (2, 4, 5), (2, 4, 1)], {"attn_mask": ALLOWED}),
        ([(2, 3, 5), (1, 4, 5), (1, 4, 2)], {"attn_mask": ADDED, "scale": 0.3}),
        ([(3, 5), (4, 5), (4, 2)], {"is_causal": True}),
        ([("t", 3), ("s", 3), ("s", 2)], {"is_causal": True}),
        ([(2, 3), ("s", 3), ("s", 2)], {}),
        ([("t", 5), (4, 5), (4, 2)], {"attn_mask": ALLOWED[:1]}),
    ],
)
def test_attention_is_torchs(shapes, options):
    theirs = {k: torch.tensor(x) if k == "attn_mask" else x for k, x in options.items()}
    check(
        "numpy",
        lambda *qkv: attend(*qkv, **options),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, **theirs),
        *shapes,
    )


@pytest.mark.parametrize("mode", ["llvm", "torch-eager"])
def test_heads_attend_to_another_axis_through_a_mask_that_learns(mode):
    def fn(attend, x, y):
        q, k = x.reshape(-1, 2, 2), y.reshape(-1, 2, 2)
        q, k = (z.swapaxes(0, 1) if torch.is_tensor(z) else z.transpose(1, 0, 2) for z in (q, k))
        return attend(q, k, k * k, x[:, :1] * y[:, 0]).sum(0)

    check(
        mode,
        lambda x, y: fn(attend, x, y),
        lambda x, y: fn(F.scaled_dot_product_attention, x, y),
        ("t", 4),
        ("s", 4),
    )


def layers(name, *arguments, **options):
    def build(net):
        ours, theirs = (getattr(nn, name)(*arguments, **options) for nn in (gx.nn, torch.nn))
        net.add("layer", ours)
        assert [key[6:] for key in net.state_dict() if "." in key] == list(theirs.state_dict())
        rng = np.random.default_rng(0)  # biases start at 0, where they would not show
        weights = {k: rng.normal(size=x.shape) for k, x in net.state_dict().items() if "." in k}
        net.load_state_dict(weights, strict=False)
        return ours, theirs

    return build


def later(queries, keys):
    return torch.ones(len(queries), len(keys), dtype=bool).triu(1)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {"key_padding_mask": ~ALLOWED[0], "attn_mask": np.eye(3, 4, dtype=bool)}),
        ({"bias": False}, {"attn_mask": np.arange(24.0).reshape(2, 3, 4) % 5}),
        ({"add_bias_kv": True}, {"attn_mask": ADDED, "average_attn_weights": False}),
    ],
)
def test_multihead_attention_is_torchs(options, call):
    def fn(layer, q, k, convert=lambda x: x):
        output, weights = layer(q, k, k * k, **{name: convert(x) for name, x in call.items()})
        return output[:, :1] * weights + output.sum()

    def reference(*arguments):
        return fn(*arguments, lambda x: x if isinstance(x, bool) else torch.tensor(x))

    build = layers("MultiheadAttention", 6, 2, **options)
    check("numpy", fn, reference, (3, 6), (4, 6), build=build)


def test_every_query_sees_the_extra_keys():
    check(
        "numpy",
        lambda layer, q, k: layer(q, k, k[:, :2], is_causal=True)[0],
        lambda layer, q, k: layer(q, k, k[:, :2], attn_mask=later(q, k))[0],
        ("full", 4),
        ("full", 3),
        build=layers("MultiheadAttention", 4, 2, 0, True, True, True, kdim=3, vdim=2),
    )


@pytest.mark.parametrize(
    ("mode", "options"),
    [("llvm", {}), ("torch-eager", {"norm_first": True, "activation": "gelu", "bias": False})],
)
def test_encoder_layer_is_torchs(mode, options):
    check(
        mode,
        lambda layer, x: layer(x, is_causal=True),
        lambda layer, x: layer(x, later(x, x)),
        ("full", 4),
        build=layers("TransformerEncoderLayer", 4, 2, 5, 0.0, **options),
    )


def test_dropout_falls_on_the_weights_while_learning():
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("t", 4))
    net.node("y", net.add("layer", gx.nn.MultiheadAttention(4, 2, dropout=1.0))(x, x, x)[0])
    module = torch.nn.MultiheadAttention(4, 2, dropout=1.0).double().eval()
    module.load_state_dict({k[6:]: torch.tensor(v) for k, v in net.state_dict().items()})
    x = np.random.default_rng(0).standard_normal((3, 4))
    assert net.gradients([x], [0 * x], execution_mode="numpy")[0] == 0
    close(net.run([x], execution_mode="numpy")["y"].values, module(*[torch.tensor(x)] * 3)[0])


def test_initial_weights_have_torchs_spread():
    net = gx.Composition()
    net.add("layer", gx.nn.MultiheadAttention(256, 2, add_bias_kv=True))
    torch.manual_seed(0)
    for name, x in torch.nn.MultiheadAttention(256, 2, add_bias_kv=True).state_dict().items():
        assert net.state_dict()[f"layer.{name}"].std() == pytest.approx(x.numpy().std(), rel=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: attend(x[0], x, x), "makes one query"),
        (lambda layer, x: attend(x, x, x[1:]), "vary independently"),
        (lambda layer, x: attend(x, x, x, None, 0.1), "dropout_p"),
        (lambda layer, x: attend(x, x, x, 1), "Give booleans"),
        (lambda layer, x: attend(x, x, x, np.ones((2, 1, 1))), "larger than the scores"),
        (lambda layer, x: layer(x[None], x, x), "one sequence"),
        (lambda layer, x: layer(x, x, x, attn_mask=ALLOWED), r"Give \[t, t\] or \[2, t, t\]"),
        (lambda layer, x: gx.nn.MultiheadAttention(4, 3), "must divide"),
        (lambda layer, x: gx.nn.TransformerEncoderLayer(4, 2, activation=F.relu), "PyTorch's"),
    ],
)
def test_refusals(call, message):
    net = gx.Composition()
    with pytest.raises(gx.GraphcError, match=message):
        call(net.add("layer", gx.nn.MultiheadAttention(4, 2)), net.input("x", ("t", 4)))
