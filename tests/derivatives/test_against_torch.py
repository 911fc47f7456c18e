"""Derivatives inside a model, and the gradients that learning takes of them, against autograd."""

import pytest
import torch

import graphc as gx
from tests.helpers import check, eager_fold, eager_while


class Torch:
    """What the cases use of graphc, for one example in plain PyTorch."""

    sin, tanh, exp, sum, stack, max = (
        torch.sin, torch.tanh, torch.exp, torch.sum, torch.stack, torch.amax
    )  # fmt: skip
    stop_gradient, zeros_like = torch.detach, torch.zeros_like
    while_loop, fold = eager_while, eager_fold

    def softmax(x):
        return torch.softmax(x, -1)

    def grad(y, x):
        if not y.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

    def jacobian(y, x):
        rows = [Torch.grad(element, x) for element in y.flatten()]
        return (
            torch.stack(rows).reshape(y.shape + x.shape) if rows else x.new_zeros(y.shape + x.shape)
        )

    def hessian(y, x):
        return Torch.jacobian(Torch.grad(y, x), x)

    def scan(fn, carry, xs, reverse=False):
        ys = []
        for x in xs.flip(0) if reverse else xs:
            carry, y = fn(carry, x)
            ys.append(y)
        if not ys:
            y = fn(carry, xs.sum(0))[1]
            return carry, None if y is None else y.new_zeros(0, *y.shape)
        return carry, None if y is None else torch.stack(ys[::-1] if reverse else ys)

    def cond(pred, if_true, if_false):
        return if_true() if pred else if_false()


def recurrent(m, w, xs, reverse=False):
    def step(h, x):
        h = m.tanh(w @ h + x)
        return h, m.sum(m.sin(h))

    last, ys = m.scan(step, m.sin(w[0]), xs, reverse=reverse)
    return m.sum(last**2) + m.sum(ys**2)


def settled(m, w, x):
    last, _ = m.while_loop(
        lambda h: m.sum(h * h) > 0.2, lambda h: 0.6 * m.sin(h * w), x, max_steps=6
    )
    return m.sum(last**3)


def branched(m, w, x):
    return m.cond(
        x[0] > 0, lambda: m.sum(x[0] ** 1.5 * m.sin(w * x)), lambda: m.sum(m.exp(w) * x**3)
    )


def folded(m, w, xs):
    children = [[-1, -1], [-1, -1], [0, 1], [2, 0]]
    return m.sum(
        m.fold(lambda x, s: m.tanh(x + s[0] * w + s[1] * s[0]), xs, children, w * 0.5) ** 2
    )


def nested_loops(m, w, xs):
    def step(h, x):
        inner, _ = m.scan(lambda c, other: (m.sin(c + other * x * w), None), h, xs)
        return m.cond(x[0] > 0, lambda: inner * w, lambda: h * inner), None

    return m.sum(m.scan(step, w * 0.3, xs)[0] ** 2)


def attended(m, w, xs):
    return m.sum(m.sin(m.softmax(xs @ w @ xs.T) @ xs))


def looked_up(m, w, xs):
    return m.max(xs[[0, 2, 2]] * w) * m.sum(xs[1:] * m.stop_gradient(xs[:-1] * w) * xs[1:])


SCALARS = {
    "plain": (lambda m, w, x: m.sum(m.tanh(w @ x) ** 2), (2, 3), (3,)),
    "ragged pairs": (attended, (2, 2), ("t", 2)),
    "lookups": (looked_up, (2,), (3, 2)),
    "scan": (recurrent, (2, 2), ("t", 2)),
    "reverse scan": (lambda m, w, xs: recurrent(m, w, xs, True), (2, 2), (3, 2)),
    "while": (settled, (2,), (2,)),
    "cond": (branched, (2,), (2,)),
    "fold": (folded, (2,), (4, 2)),
    "nested loops": (nested_loops, (2,), ("s", 2)),
}


def compare(mode, fn, *shapes):
    check(mode, lambda *xs: fn(gx, *xs), lambda *xs: fn(Torch, *xs), *shapes)


@pytest.mark.parametrize("mode", ["numpy", "torch-eager"])
@pytest.mark.parametrize("name", SCALARS)
def test_gradient(mode, name):
    fn, *shapes = SCALARS[name]
    compare(mode, lambda m, w, x: m.grad(fn(m, w, x), x), *shapes)


@pytest.mark.parametrize("mode", ["numpy", "torch-eager"])
@pytest.mark.parametrize("name", SCALARS)
def test_hessian(mode, name):
    fn, *shapes = SCALARS[name]
    compare(mode, lambda m, w, x: m.hessian(fn(m, w, x), w), *shapes)


@pytest.mark.parametrize(("mode", "name"), [("llvm", "scan"), ("llvm", "cond"), ("torch", "plain")])
def test_compiled_modes(mode, name):
    fn, *shapes = SCALARS[name]
    compare(mode, lambda m, w, x: m.grad(m.sum(m.grad(fn(m, w, x), x) ** 2), w), *shapes)
