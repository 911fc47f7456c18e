"""What `gx.from_torch` imports computes what the module does. The rest is refused, with why."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import graphc as gx
from graphc.importers.torch import pointwise
from tests.conftest import MODES
from tests.helpers import Module
from tests.importers.from_torch.test_import import assert_imports, draw
from tests.torch_backend.models import assert_close

X = draw(5, 3)


def after_fc(fn, **parts):
    """A module that computes `fn(module, module.fc(x))`."""
    torch.manual_seed(0)
    return Module(lambda m, x: fn(m, m.fc(x)), fc=nn.Linear(3, 3), **parts).double()


def refused(module, cause, x=X):
    before = {name: x.clone() for name, x in module.state_dict().items()}
    with pytest.raises(gx.TraceError, match=cause):
        gx.from_torch(module, {"x": x})
    assert_close(module.state_dict(), before, 0)


class Indirect(nn.Module):
    """Reaches each of its weights by a way other than its attribute."""

    def __init__(self):
        super().__init__()
        self.fc = fc = nn.Linear(3, 3).double()
        self.w = w = nn.Parameter(draw(3, 3))
        self.other = nn.Linear(3, 3).double()
        self.closure = lambda x: fc(x).tanh() @ w.T
        self.listed = [self.other.forward, partial(F.linear, weight=self.other.weight)]
        self.row, self.detached = w[1], w.detach()

    def forward(self, x):
        return self.closure(x) + sum(f(x) for f in self.listed) * self.row + x @ self.detached


def pruned():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    prune.l1_unstructured(module[0], "weight", 0.5)
    parametrizations.weight_norm(module[2])
    return module


@pytest.mark.parametrize("make", [Indirect, pruned])
def test_weights_learn_and_load_however_they_are_reached(make):
    module = make()
    net = gx.from_torch(module, {"x": X})
    module.load_state_dict({name: x * 2 for name, x in module.state_dict().items()})
    net.load_state_dict(module.state_dict())
    F.mse_loss(module(X), X).backward()
    expected = {name: x.grad for name, x in module.named_parameters()}
    for mode in (*MODES, "torch") if make is Indirect else MODES:
        assert_close(net.gradients(X, X, execution_mode=mode)[1], expected)


def test_a_weight_outside_the_state_dict_is_refused_unless_frozen():
    module = after_fc(lambda m, h: m.plain[0](h), plain=[nn.Linear(3, 3).double()])
    refused(module, r"plain\[0\].*state_dict.*ModuleList")
    module.plain[0].requires_grad_(False)
    assert_imports(module, X)


def test_a_value_computed_from_weights_beforehand_is_refused():
    module = after_fc(lambda m, h: h * m.scale)
    module.scale = module.fc.bias.exp()
    refused(module, "'scale' was computed from weights")


def halved_behind_autograd(m, h):
    h.detach().mul_(0.5)
    return h


def clamped_without_gradient(m, h):
    with torch.no_grad():
        h.clamp_(-100, 100)
    return h


def hooked(m, h):
    h.register_hook(lambda g: g.clamp(-1e3, 1e3))
    return h


def counted(m, h):
    m.n += 1
    return h * (m.n > 1000)


def remembered(m, h):
    m.seen.append(1)
    return h * len(m.seen)


def autocast(m, h):
    with torch.autocast("cpu", torch.bfloat16):
        return h.float() @ torch.eye(3)


def renormed(m, h):
    m.fc.weight.data.clamp_(-0.1, 0.1)
    return h


def seeded(m, h):
    torch.manual_seed(1)
    return h + torch.randn_like(h)


def only_at_first(m, h):
    scale, m.n = 1 + m.n, 1
    return h * scale


HIDDEN = {
    "detach": (halved_behind_autograd, r"test_fidelity.py:\d+: an in-place op.*detach"),
    "no_grad": (clamped_without_gradient, "an in-place op.*no_grad"),
    "hook": (hooked, "hook on its gradient"),
    "count": (counted, "reads `n`, which it changes"),
    "list": (remembered, "reads `seen`, which it changes"),
    "iterator": (lambda m, h: h * next(m.counter), "reads `counter`"),
    "half": (lambda m, h: h.half().double(), "rounds to torch.float16"),
    "autocast": (autocast, "rounds to torch.bfloat16"),
    "bits": (lambda m, h: h * h.view(torch.int64), "reads the bits"),
    "data": (renormed, "changes 'fc.weight' in place"),
    "seed": (seeded, "seeds torch's generator"),
    "random": (lambda m, h: h * random.random(), "draws from `random`"),
    "numpy": (lambda m, h: h * np.random.rand(), "draws from `numpy.random`"),
    "history": (lambda m, h: m.seen.append(h.detach()) or sum(m.seen), "reads `seen`"),
    "generator": (lambda m, h: h + torch.randn(3, generator=m.generator), "reads `generator`"),
    "first call": (only_at_first, "on call 2"),
    "one example": (lambda m, h: h if h.shape[0] > 1 else -h, "with 1 examples"),
    "many examples": (lambda m, h: h if h.shape[0] < 500 else -h, "with 500 examples"),
    "64 examples": (lambda m, h: -h if len(h) == 64 else h, "with 64 examples"),
    "failure": (lambda m, h: h @ h, r"fidelity.py:\d+: Module fails on `example_batch`"),
}


@pytest.mark.parametrize(("fn", "cause"), HIDDEN.values(), ids=HIDDEN)
def test_what_a_trace_would_not_show_is_refused(fn, cause):
    module = after_fc(fn, n=0, seen=[], counter=itertools.count(), generator=torch.Generator())
    refused(module, cause)
    assert (module.n, module.seen, next(module.counter)) == (0, [], 0)
    assert module.generator.get_state().equal(torch.Generator().get_state())


def test_hooks_that_change_gradients_are_refused():
    module = after_fc(lambda m, h: h)
    with module.fc.weight.register_hook(lambda g: g * torch.eye(3)):
        refused(module, "'fc.weight' has a hook")
    with module.fc.register_full_backward_hook(lambda m, into, out: (into[0] * 2,)):
        refused(module, "'fc' has a backward hook")


def test_an_embedding_that_renormalizes_is_refused():
    refused(nn.Embedding(4, 9, max_norm=1), "'weight' in place.*max_norm", torch.arange(4))


def test_weights_in_half_precision_are_refused():
    refused(nn.Linear(3, 3).half(), r"float16.*module.float\(\)", X.half())


@pytest.mark.parametrize(
    ("rule", "what"),
    [
        (lambda x: gx.tanh(x) * 1.01, "the result 'output'"),
        (lambda x: gx.stop_gradient(gx.tanh(x) - x) + x, "the gradient of"),
    ],
)
def test_a_wrong_rule_is_caught_even_through_dropout_and_zeros(monkeypatch, rule, what):
    monkeypatch.setitem(pointwise.POINTWISE, "tanh", rule)
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh())
    nn.init.zeros_(module[0].weight), nn.init.zeros_(module[0].bias)
    refused(module, f"training mode.*{what}", torch.zeros(2, 3))


def logged(m, h):
    m.n += 1
    m.last = h.detach()
    m.seen.append(h.mean())
    if h.requires_grad:
        h.register_hook(lambda g: m.seen.append(g.norm().item()))
    return h


def cached(m, h):
    if m.table is None:
        m.table = torch.arange(3).double().cos()
    return h * m.table


HARMLESS = {
    "log": logged,
    "cache": cached,
    "stash": lambda m, h: m.seen.append(h) or m.seen[-1] * 2,
    "detached copy": lambda m, h: h + h.detach().clone().mul_(0.5),
    "narrow mask": lambda m, h: h * (h > 0).half().double(),
    "ties": lambda m, h: torch.stack([h, h / 3 * 3], 1).max(1).values + (h - h).abs(),
    "no spread": lambda m, h: h + (h * 0).std(1, keepdim=True),
    "chunks of many examples": lambda m, h: h.tanh() if h.shape[0] < 9 else h.sinh() / h.cosh(),
}


@pytest.mark.parametrize("fn", HARMLESS.values(), ids=HARMLESS)
def test_what_changes_no_result_imports(fn):
    assert_imports(after_fc(fn, n=0, seen=[], table=None), X)


def test_a_hook_that_records_and_a_buffer_that_is_a_view_import():
    module, seen = nn.Linear(3, 3).double(), []
    module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    module.register_buffer("ones", torch.ones(1).double().expand(3))
    net = gx.from_torch(module, X)
    assert not seen
    assert_close(net.run(X, execution_mode="numpy"), {"output": module(X)})


def test_float64_that_a_float32_module_relies_on_is_refused():
    module = Module(lambda m, x: ((x.double() + 1e9) - 1e9).float())
    refused(module, r"partly in float64.*module.double\(\)", X.float())


def test_float32_rounding_is_no_difference():
    torch.manual_seed(0)
    blocks = ([nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout()] for _ in range(8))
    module = nn.Sequential(*itertools.chain(*blocks)).eval()
    x = 1000 + torch.randn(4, 32)
    found = gx.from_torch(module, x).run(x, execution_mode="numpy")["output"]
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-4)


def test_the_module_and_all_generators_are_left_as_they_were():
    module = after_fc(lambda m, h: logged(m, m.norm(F.dropout(h))), n=0, seen=[])
    module.norm = nn.BatchNorm1d(3, momentum=None).double()
    module.fc.eval()
    module.fc.weight.grad = grad = torch.ones(3, 3).double()

    def state():
        tensors = [(x.data_ptr(), x.tolist()) for x in module.state_dict().values()]
        generators = torch.get_rng_state().tolist(), random.getstate(), torch.initial_seed()
        return tensors, generators, [x.training for x in module.modules()], set(vars(module))

    before, loss = state(), module.fc(X.clone().requires_grad_()).sum()
    gx.from_torch(module, {"x": X})
    assert state() == before
    assert (module.n, module.seen, module.norm.momentum) == (0, [], None)
    assert module.fc.weight.grad is grad and module.fc.bias.grad is None
    loss.backward()  # a graph from before the import is still good


def test_a_module_made_in_inference_mode_imports():
    with torch.inference_mode():
        module = nn.Linear(3, 3).double()
        net, expected = gx.from_torch(module, X), module(X)
    assert_close(net.run(X, execution_mode="numpy"), {"output": expected})


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_dropout_between_recurrent_layers(kind):
    rnn = kind(2, 2, num_layers=2, dropout=1, batch_first=True, bidirectional=kind is nn.LSTM)
    assert_imports(Module(lambda m, x: m.rnn(x)[0], rnn=rnn), draw(3, 2, 2))


def test_dropout_that_is_always_on_is_on_in_run(mode):
    net = gx.from_torch(Module(lambda m, x: F.dropout(x, 0.5)), torch.ones(2, 200))
    assert set(net.run(np.ones((1, 200)), execution_mode=mode)["output"].ravel()) == {0, 2}


@pytest.mark.parametrize(("noise", "spread"), [(torch.randn, 1), (torch.rand, 12**-0.5)])
def test_noise_without_an_axis_of_examples_is_shared_by_them(mode, noise, spread):
    net = gx.from_torch(Module(lambda m, x: x + noise(2000)), torch.ones(2, 2000))
    first, *rest = net.run(np.zeros((3, 2000)), execution_mode=mode)["output"]
    assert (first == rest).all() and 0.9 < first.std() / spread < 1.1


def test_noisy_weights_learn_from_single_examples(mode):
    module = Module(lambda m, x: x * (m.w + 1e-6 * torch.randn(1)), w=nn.Parameter(torch.zeros(1)))
    net = gx.from_torch(module, torch.ones(2, 1))
    net.learn([[1.0]], [[1.0]], optimizer=gx.SGD(0.1), execution_mode=mode)
    np.testing.assert_allclose(net.state_dict()["w"], [0.2], atol=1e-5)
