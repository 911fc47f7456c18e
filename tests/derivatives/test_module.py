"""Higher derivatives of a `to_torch` module whose graph has loops and branches."""

import numpy as np
import pytest
import torch
from torch.func import functional_call

import graphc as gx
from tests.derivatives.test_against_torch import SCALARS, Torch
from tests.helpers import close, sample


def module_and_reference(name):
    """Each is a function of the weight, summed over some examples."""
    fn, weight_shape, shape = SCALARS[name]
    rng, net = np.random.default_rng(1), gx.Composition(dtype="float64")
    weight, xs = rng.standard_normal(weight_shape), list(map(torch.tensor, sample(shape, rng)))
    net.node("y", fn(gx, net.parameter("w", weight), net.input("x", shape)))
    net.node("count", gx.sum(net.input("flags", 2, "int64")))
    module, flags = net.to_torch(), torch.ones(len(xs), 2, dtype=torch.int64)
    batch = xs if isinstance(shape[0], str) else torch.stack(xs)

    def ours(w):
        return functional_call(module, {"w": w}, (batch, flags))["y"].sin().sum()

    return ours, lambda w: sum(fn(Torch, w, x).sin() for x in xs), torch.tensor(weight)


@pytest.mark.parametrize("name", ["scan", "while", "cond", "fold", "ragged pairs"])
def test_autograd_takes_second_derivatives(name):
    ours, theirs, weight = module_and_reference(name)
    close(*(torch.autograd.functional.hessian(f, weight).numpy() for f in (ours, theirs)))


def test_torch_func_takes_them_forward_over_reverse():
    ours, theirs, weight = module_and_reference("scan")
    close(
        torch.func.hessian(ours)(weight).numpy(), torch.autograd.functional.hessian(theirs, weight)
    )


def test_third_derivatives():
    ours, theirs, weight = module_and_reference("while")
    found = []
    for f in ours, theirs:
        value = f(w := weight.clone().requires_grad_())
        for _ in range(3):
            value = Torch.grad(value, w).square().sum()
        found.append(value.item())
    close(*found)


def test_a_gradient_penalty_on_the_inputs():
    fn = SCALARS["scan"][0]
    net, weight = gx.Composition(dtype="float64"), np.array([[0.5, -0.3], [0.2, 0.8]])
    x = net.input("x", ("t", 2))
    net.node("slope", gx.grad(net.node("y", fn(gx, net.parameter("w", weight), x)), x))
    net.outputs = ["y", "slope"]
    module = net.to_torch()
    xs = [torch.linspace(-1, 1, 2 * n).double().reshape(n, 2).requires_grad_() for n in (3, 1)]
    w = torch.tensor(weight, requires_grad=True)
    expected = Torch.grad(sum(Torch.grad(fn(Torch, w, x), x).square().sum() for x in xs), w)
    results = module(xs)
    by_autograd = torch.autograd.grad(results["y"].sum(), xs, create_graph=True)
    for slopes in by_autograd, results["slope"]:
        close(Torch.grad(torch.cat(slopes).square().sum(), module.w).detach().numpy(), expected)


def test_a_derivative_through_a_batch_norm_is_refused_only_in_training():
    net = gx.Composition(dtype="float64")
    x = net.input("x", 2)
    net.node("slope", gx.grad(gx.sum(net.add("norm", gx.nn.BatchNorm(2, eps=0))(x) ** 2), x))
    module, data = net.to_torch(), torch.tensor([[1.0, 2], [3, 5]]).double()
    with pytest.raises(gx.TraceError, match="batch norm"):
        module(data)
    close(module.eval()(data)["slope"].detach().numpy(), 2 * data)
