"""`gx.from_torch` against the modules that it imports."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphc as gx
from tests.helpers import Module
from tests.torch_backend.models import assert_close


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def by_name(found):
    return found if isinstance(found, dict) else {"output": found}


def assert_imports(module, x):
    """Exported on two examples, then compared on all: results, gradients and a step's buffers."""
    module = module.double()
    net = gx.from_torch(module, {"x": x[:2]})
    assert_close(net.run(x, execution_mode="numpy"), by_name(module.eval()(x)))
    found = by_name(module.train()(x))
    targets = {name: draw(*y.shape) for name, y in found.items() if y.is_floating_point()}
    sum(F.mse_loss(found[name], target) for name, target in targets.items()).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    net.learn(x, targets, optimizer=gx.SGD(1.0), minibatch_size=len(x), execution_mode="numpy")
    assert_close(net.state_dict(), module.state_dict())
    return net


def assigned(x):
    y = x.clone()
    y[:, 0] = 1
    y[..., 1::2] *= x[..., :2]
    y[y > 2] = 0.5
    return y.relu_()


def without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


# fmt: off
ELEMENTWISE = {
    **{name: getattr(F, name) for name in (
        "relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "elu", "selu", "celu", "softplus",
        "softsign", "hardtanh", "hardsigmoid", "hardswish", "logsigmoid", "tanhshrink",
        "softshrink", "glu")},
    **{name: getattr(torch, name) for name in (
        "sigmoid", "tanh", "erf", "sin", "cos", "tan", "sinh", "cosh", "expm1", "exp2", "abs",
        "sign", "floor", "ceil", "round", "trunc", "square", "neg", "nan_to_num")},
    "roots": lambda x: (x * x + 1).sqrt() + (x * x + 1).rsqrt() + (x * x + 1).reciprocal(),
    "logs": lambda x: x.abs().log() + x.abs().log1p() + x.abs().log2() + x.abs().log10(),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "arithmetic": lambda x: torch.add(1 - x, x, alpha=3) / 2 + 2**x + x**4 + (x / 9).atanh(),
    "remainders": lambda x: x % 0.3 + x.fmod(-0.3) + x.div(0.3, rounding_mode="trunc"),
    "quotient": lambda x: x * (x.detach() // 0.3),
    "clamp": lambda x: x.clamp(-0.5, 0.5) + torch.maximum(x, -x) + x.clamp(min=x.sin()),
    "masks": lambda x: x.masked_fill((x > 0) & ~(x > 1) | x.isnan(), 2) * (x < 1).double(),
    "bytes": lambda x: x * ~(x > 0).byte() / 255 + x * ((x > 0).char() * 100 + 100) / 100,
    "lerp": lambda x: torch.lerp(x, x.sin(), 0.3),
    "detach": lambda x: x + (x.sign() - x).detach(),
    "no_grad": without_gradient,
    "in place": assigned,
}
ARRAYS = {
    "flatten": lambda x: x.transpose(1, 2).reshape(x.shape[0], -1),
    "merged with examples": lambda x: x.reshape(-1, 4).softmax(1).view(-1, 12),
    "examples inside": lambda x: x.transpose(0, 1).reshape(-1, 4).view(3, -1, 4).sum(0),
    "chunks": lambda x: torch.stack([a * 2 for a in x.chunk(2, -1)][::-1], 1),
    "unbind": lambda x: torch.cat(x.unbind(1), 1)[:, None, 1::3].squeeze(1),
    "token": lambda x: torch.cat([x.new_ones(4).expand(x.shape[0], 1, 4), x], 1),
    "repeat": lambda x: x.repeat(1, 2, 1) + torch.arange(4).repeat(x.shape[0], 6, 1),
    "flip and roll": lambda x: x.flip(1).roll(1, 2),
    "pad": lambda x: F.pad(x, (1, -1, 0, 2), value=3),
    "triangle": lambda x: x.tril() + x.diagonal(1, 1, 2)[..., None],
    "products": lambda x: torch.einsum("bij,bkj->bik", x, x) @ x + x @ torch.eye(4).double(),
    "sums": lambda x: x.sum((1, 2))[:, None] + x.mean(1) + x.amin(1) + x.logsumexp(1) + x.prod(1),
    "no axis or no entry": lambda x: x * (x > 0).any(dim=()) * x[:, :0].prod(1, keepdim=True),
    "spread": lambda x: x.var(1) + x.std(1, correction=0),
    "max": lambda x: x.relu().max(1).values + (x * 0).add(x.min(1, True)[0]).max(1)[0],
    "argmax": lambda x: x.argmax(-1),
    "any": lambda x: (x > 1).any(1) ^ (x > -1).all(1),
    "norms": lambda x: F.normalize(x.relu() * 0, dim=1) * 1e-12 + x.norm(1, 1, True),
    "cosine": lambda x: F.cosine_similarity(x, x.sin(), dim=2),
    "spread and mean": lambda x: sum(torch.std_mean(x, 1)),
    "stacked before examples": lambda x: torch.stack([x, x.sin()]).sum(0),
    "bilinear": lambda x: F.bilinear(x, x.sin(), torch.arange(32.0).double().view(2, 4, 4) / 32),
    "log_softmax": lambda x: x.log_softmax(1),
    "gather": lambda x: x.gather(2, x.argmin(2, keepdim=True)) + x[:, [2, 0, 0]],
    "own row": lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
    "one_hot": lambda x: F.one_hot(x.argmax(2), 4) * x,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}
# fmt: on


@pytest.mark.parametrize("table", [ELEMENTWISE, ARRAYS], ids=["elementwise", "arrays"])
def test_ops(table):
    def forward(module, x):
        return {name: fn(module.fc(x)) for name, fn in table.items()}

    torch.manual_seed(0)
    assert_imports(Module(forward, fc=nn.Linear(2, 4)), 2 * draw(5, 3, 2))


def test_the_extremes_of_a_whole_weight():
    def forward(module, x):
        return x * module.weight.max() + module.weight.min()

    assert_imports(Module(forward, weight=nn.Parameter(torch.tensor([2.0, 2, -1]))), draw(5, 3))


def test_len_is_the_number_of_examples():
    module = Module(lambda module, x: module.fc(x.view(len(x), -1)), fc=nn.Linear(6, 2))
    assert_imports(module, draw(5, 3, 2))


def test_norms():
    def forward(module, x):
        x = module.fc(x)
        found = {name: norm(x) for name, norm in module.norms.items()}
        return found | {"called again": module.norms.batch(x.sin())}

    norms = {
        "batch": nn.BatchNorm1d(4),
        "averaged": nn.BatchNorm1d(4, momentum=None, affine=False),
        "untracked": nn.BatchNorm1d(4, track_running_stats=False),
        "layer": nn.LayerNorm((4, 3)),
        "rms": nn.RMSNorm(3, 1e-6),
        "group": nn.GroupNorm(2, 4),
        "instance": nn.InstanceNorm1d(4, affine=True),
        "prelu": nn.PReLU(4),
    }
    assert_imports(Module(forward, fc=nn.Linear(2, 3), norms=nn.ModuleDict(norms)), draw(5, 4, 2))


def test_a_language_model_with_tied_weights(tmp_path):
    def forward(module, words):
        x = module.block(module.embed(words) + module.places, src_key_padding_mask=words == 0)
        return module.out(module.lstm(x)[0]) * module.fixed

    module = Module(
        forward,
        embed=nn.Embedding(7, 4, padding_idx=0),
        block=nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True),
        lstm=nn.LSTM(4, 2, bidirectional=True, batch_first=True),
        out=nn.Linear(4, 7),
        unused=nn.Linear(1, 1),
        fixed=nn.Parameter(torch.full((7,), 2.0), requires_grad=False),
    )
    module.register_buffer("places", torch.randn(3, 4), persistent=False)
    module.out.weight = module.embed.weight
    net = assert_imports(module, torch.tensor([[1, 2, 0], [3, 3, 6], [5, 0, 0]]))
    with pytest.raises(gx.InputError, match=r"example 1.*embed"):
        net.run([[1, 1, 1], [1, 7, 1]], execution_mode="numpy")

    net.save(tmp_path / "net")
    loaded = gx.load(tmp_path / "net")
    loaded.learn([[1, 2, 3]], draw(1, 3, 7), execution_mode="numpy")
    weights = {name: torch.tensor(x) for name, x in loaded.state_dict().items()}
    assert torch.equal(weights["out.weight"], weights["embed.weight"])
    module.load_state_dict(weights)


@pytest.fixture
def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    module[2].weight = module[0].weight
    x = draw(6, 4)
    F.mse_loss(module(x), x).backward()
    return module, gx.from_torch(module, {"x": x}), x


def test_a_tied_weight_has_its_gradient_under_each_name_and_counts_once(tied):
    module, net, x = tied
    expected = {name: p.grad for name, p in module.named_parameters(remove_duplicate=False)}
    gradients = net.gradients(x, x, execution_mode="numpy")[1]
    assert_close(gradients, expected)
    assert not np.shares_memory(gradients["0.weight"], gradients["2.weight"])
    assert "0.weight = 2.weight" in str(net) and str(net).endswith("24 trainable weights")


@pytest.mark.parametrize(
    ("rates", "rate"),
    [({"2.weight": 0}, 0), ({"2": 3}, 3), ({"0": 2, "2.weight": 3}, 3), ({"2": 3, "0": 2}, 2)],
)
def test_a_tied_weight_takes_its_rate_by_any_name(tied, rates, rate):
    module, net, x = tied
    net.learn(x, x, optimizer=gx.SGD(1, rates=rates), minibatch_size=6, execution_mode="numpy")
    expected = module[0].weight - rate * module[0].weight.grad
    np.testing.assert_allclose(net.state_dict()["2.weight"], expected.detach(), 1e-9)


def test_a_nested_part_adds_to_the_gradient_of_a_tied_weight(tied):
    module, net, x = tied
    part = net.add("part", net.select(outputs=["output"]))
    net.node("twin", part(net.input("z", 4))["output"])
    inputs, targets = {"x": x, "z": -x}, {"output": x, "twin": x}
    net.learn(inputs, targets, optimizer=gx.SGD(1), minibatch_size=6, execution_mode="numpy")
    F.mse_loss(module(-x), x).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    assert_close(net.state_dict(), module.state_dict())


def test_a_reference_may_have_tied_weights(tied):
    module, net, x = tied
    optimizer = gx.Adam(0.01, rates={"2.weight": 0.1})
    options = {"modes": ["numpy"], "optimizer": optimizer, "max_grad_norm": 0.1}
    net.learn(x, x, optimizer=optimizer, execution_mode="numpy")
    for reference in (module, net.to_torch()):
        gx.testing.assert_equivalent(net, x, x, reference=reference, **options)
    module[2].weight = nn.Parameter(module[0].weight.detach().clone())
    with pytest.raises(AssertionError, match=r"gradient of '[02]\.weight' differs"):
        gx.testing.assert_equivalent(net, x, x, reference=module, **options)


def test_training_mode_follows_the_call_and_the_module_is_left_alone():
    def forward(module, x):
        return module.drop(x * module.weight) * (3 if module.training else 1)

    module = Module(
        forward, drop=nn.Dropout(0.5, inplace=True), weight=nn.Parameter(torch.ones(200))
    ).eval()
    before, ones = copy.deepcopy(module.state_dict()), torch.ones(1, 200)
    net = gx.from_torch(module, {"pixels": ones})
    assert (net.inputs, net.outputs, net.dtype) == (["pixels"], ["output"], "float32")
    assert (net.run(ones, execution_mode="numpy")["output"] == 1).all()
    history = net.learn(ones, ones, retain={"outputs": "trial"}, execution_mode="numpy")
    assert set(history.outputs["output"].ravel()) == {0, 6}
    assert not module.training
    assert_close(module.state_dict(), before, 0)


def test_several_inputs_and_results():
    class Pair(nn.Module):
        def forward(self, a, b):
            return a - b, a * b

    net = gx.from_torch(Pair(), {"b": torch.ones(2), "a": torch.ones(2)})
    found = net.run({"a": [5.0], "b": [2.0]}, execution_mode="numpy")
    assert found == {"output_0": [3], "output_1": [10]}


def test_a_result_that_another_reads_is_an_output_too():
    class Both(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return {"hidden": hidden, "y": hidden * 2}

    assert assert_imports(Both(2, 2), draw(3, 2)).outputs == ["hidden", "y"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(0),
        lambda x: x.softmax(0),
        lambda x: x @ x.T @ x,
        lambda x: x.flip(0),
        lambda x: x.roll(1, 0),
        lambda x: x + x[0],
        lambda x: x / x.shape[0],
        lambda x: x.T.reshape(-1, 3),
        lambda x: x + torch.arange(x.shape[0])[:, None],
        lambda x: x[x.argmax(1)],
        lambda x: x.view(4, -1),
        lambda x: x / len(x),
        lambda x: x + torch.full((x.shape[0], 1), x.shape[0]),
        lambda x: x + torch.arange(x.shape[0], x.shape[0] + 3),
        lambda x: x[torch.arange(0, -x.shape[0], -1)],
        lambda x: torch.cat([x, -x]).view(-1, 2, 3),
    ],
)
def test_mixing_examples_is_refused(fn):
    with pytest.raises(gx.TraceError, match="mixes examples"):
        gx.from_torch(Module(lambda module, x: fn(x)), {"x": draw(4, 3)})


def test_a_selection_by_a_mask_is_refused():
    module = Module(lambda module, x: x[:, torch.tensor([True, False, True])])
    with pytest.raises(gx.TraceError, match=r"depends on values.*integers"):
        gx.from_torch(module, {"x": draw(4, 3)})


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


@pytest.mark.parametrize(
    ("inner", "complaint"),
    [
        (nn.FractionalMaxPool2d(1, 1), r"max_pool.*'body.1' \(Fractional.*\) is not supported"),
        (Module(lambda module, x: x.cumprod(1)), r"cumprod.*'body.1' \(Module\) is not supported"),
        (Module(lambda module, x: x if x.sum() > 0 else -x), "gx.cond"),
        (Module(lambda module, x: Reversed.apply(x)), "Reversed has a gradient of its own"),
        (
            Module(lambda module, x: x * module.calls.add_(1), calls=nn.Buffer(torch.ones(1))),
            "calls",
        ),
        (Module(lambda module, x: x.transpose(0, 1)), "axis 0"),
    ],
)
def test_what_cannot_be_imported_is_named(inner, complaint):
    module = Module(lambda module, x: module.body(x), body=nn.Sequential(nn.Linear(2, 2), inner))
    with pytest.raises(gx.TraceError, match=complaint):
        gx.from_torch(module, {"x": torch.ones(4, 3, 2)})
