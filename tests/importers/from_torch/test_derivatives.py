"""Importing modules that take derivatives inside `forward`."""

import pytest
import torch
from torch import func, nn
from torch.autograd import grad
from torch.autograd.functional import jacobian

import graphc as gx
from tests.helpers import Module
from tests.importers.from_torch.test_import import assert_imports, draw


def around_a_net(forward):
    torch.manual_seed(0)
    return Module(forward, net=nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)))


def test_autograd():
    def slope(u, x):
        return grad(u, x, torch.ones_like(u), create_graph=True)[0]

    def forward(module, x):
        x.requires_grad = True
        space, time = x[:, :1], x[:, 1:]
        u = module.net(torch.cat([space, time], 1))[:, :1]
        with torch.enable_grad():
            state = x.detach().requires_grad_()
            energy = module.net(state).sum() - state.square().sum() / 2 + 1
            (force,) = grad(energy, state, create_graph=True)
        twin = x.clone()
        y = module.net(twin) * x
        return {
            "heat": slope(u, time) - slope(slope(u, space), space),
            "force": force,
            "partial": slope(y, twin),
            "by a moving vector": slope(grad(y, x, y.sin(), create_graph=True)[0], x),
            "unlearned": y * grad(y.sum(), x, retain_graph=True)[0],
        }

    assert_imports(around_a_net(forward), draw(5, 2))


def test_transforms():
    def forward(module, x):
        def energy(point):
            return module.net(point).square().sum()

        return {
            "grad": func.grad(energy)(x),
            "jacrev": func.vmap(func.jacrev(module.net))(x),
            "hessian": func.vmap(func.hessian(energy))(x),
            "jacobian": jacobian(lambda x: module.net(x).sum(0), x, True, vectorize=True).movedim(
                0, 1
            ),
            "jvp": func.jvp(module.net, (x,), (x.sin(),))[1],
        }

    assert_imports(around_a_net(forward), draw(5, 2))


@pytest.mark.parametrize(
    "slope",
    [
        lambda net, x: grad(net(x).mean(), x)[0],
        lambda net, x: grad(net(x).sum() ** 2, x)[0],
        lambda net, x: x * grad(net(x).sum(), net[2].bias)[0],
    ],
)
def test_a_derivative_may_not_mix_examples(slope):
    module = around_a_net(lambda module, x: slope(module.net, x.requires_grad_()))
    with pytest.raises(gx.TraceError, match="mixes examples"):
        gx.from_torch(module, torch.ones(4, 2))
