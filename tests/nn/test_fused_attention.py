"""Attention that stores no scores, against PyTorch's plain formula, at lengths that span tiles."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphc as gx
from tests import helpers
from tests.helpers import check

attend = gx.scaled_dot_product_attention
MODES = ["llvm", "numpy", "torch-eager"]


@pytest.fixture(autouse=True)
def _long_axes(monkeypatch):
    monkeypatch.setitem(helpers.LENGTHS, "long", [17, 0, 133, 1, 62])
    monkeypatch.setitem(helpers.LENGTHS, "other", [70, 5, 20, 0, 1])


class Ours:
    attend, where, tanh = map(staticmethod, (attend, gx.where, gx.tanh))

    @staticmethod
    def heads(x, count):
        return x.reshape(x.shape[0], count, x.shape[1] // count).transpose(1, 0, 2)

    @staticmethod
    def positions(x):
        return gx.arange(gx.length(x))


class Theirs:
    where, tanh = map(staticmethod, (torch.where, torch.tanh))

    @staticmethod
    def attend(q, k, v, mask=None, is_causal=False, scale=None):
        if is_causal and mask is not None:
            later = torch.ones(q.shape[-2], k.shape[-2], dtype=bool).triu(1)
            mask, is_causal = mask & ~later, False
        q, scale = (q, None) if scale is None else (q * scale, 1.0)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, scale=scale)

    @staticmethod
    def heads(x, count):
        return x.unflatten(1, (count, x.shape[1] // count)).transpose(0, 1)

    @staticmethod
    def positions(x):
        return torch.arange(len(x))


def causal(m, x, y):
    q = m.heads(x, 2)
    return m.attend(q, m.tanh(q), q * q, is_causal=True).sum(0)


def crossed(m, x, y):
    """One head of keys for both of queries, and values of another width."""
    return m.attend(m.heads(x, 2), y[:, :11], y[:, 2:], None, True, x.sum() / 50).sum(0)[:, :11]


def padded(m, x, y):
    return m.attend(x, y, y[:, :11], y[:, 0] > 0) + m.attend(x, y, y[:, :11], y[:, 1] > 0, True)


def windowed(m, x, y):
    """A bias by head and distance, in a band that leaves whole tiles and some queries unseen."""
    q, distance = m.heads(x, 2), m.positions(x)[:, None] - m.positions(x)
    slopes = m.positions(q)[:, None, None] + 1
    bias = m.where((distance > 2) & (distance < 9), -0.25 * (slopes * distance), -np.inf)
    return m.attend(q, q, q, bias.double() if m is Theirs else bias).sum(0)


def is_fused(fn, *shapes):
    net = gx.Composition()
    net.node("y", fn(*(net.input(f"x{i}", shape) for i, shape in enumerate(shapes))))
    return "fusedattention" in net.explain("batched")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [causal, crossed, padded, windowed])
def test_ragged_lengths(mode, case):
    shapes = ("long", 22), ("other", 22)
    assert is_fused(lambda *xs: case(Ours, *xs), *shapes)
    check(mode, lambda *xs: case(Ours, *xs), lambda *xs: case(Theirs, *xs), *shapes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shapes", [[(2, 1, 19, 3), (3, 70, 3)], [(9, 16), ("long", 16)], [("full", 1), (2, 9, 1)]]
)
def test_fixed_lengths_and_leading_axes(mode, shapes):
    def case(m, x, y):
        mixed = m.attend(x, y, m.tanh(y), is_causal=x.ndim == 4)
        return mixed.sum(0) if y.shape[0] == 2 else mixed

    assert is_fused(lambda *xs: case(Ours, *xs), *shapes)
    check(mode, lambda *xs: case(Ours, *xs), lambda *xs: case(Theirs, *xs), *shapes)


@pytest.mark.parametrize("mode", MODES)
def test_a_ragged_leading_axis_and_shared_keys(mode):
    memory = np.random.default_rng(1).standard_normal((12, 2))

    def case(m, x, memory):
        return m.attend(x.reshape(x.shape[0], 9, 2), memory, memory * x.sum())

    ours, theirs = (
        (lambda x: case(Ours, x, memory)),
        lambda x: case(Theirs, x, torch.tensor(memory)),
    )
    assert is_fused(ours, ("t", 18))
    check(mode, ours, theirs, ("t", 18))


@pytest.mark.parametrize("mode", MODES)
def test_inside_control_flow(mode):
    def mixed(m, x, scale):
        return m.attend(x * scale, x, x, m.positions(x) % 3 > 0, True).sum(0)

    def ours(x, y):
        def step(h, row):
            h = gx.cond(row[0] > 0, lambda: gx.tanh(mixed(Ours, x, h + row)), lambda: h)
            return h, h

        h = gx.scan(step, gx.ones(2), y)[0]
        (_, h), _ = gx.while_loop(
            lambda c: c[0] < gx.length(y) % 3,
            lambda c: (c[0] + 1, mixed(Ours, x, c[1]) / 9),
            (0, h),
            max_steps=3,
        )
        return h

    def theirs(x, y):
        h = torch.ones(2).double()
        for row in y:
            h = mixed(Theirs, x, h + row).tanh() if row[0] > 0 else h
        for _ in range(len(y) % 3):
            h = mixed(Theirs, x, h) / 9
        return h

    check(mode, ours, theirs, ("t", 2), ("full", 2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives(mode, order):
    def case(m, grad, x):
        y = m.attend(x, x, x, is_causal=True)
        for _ in range(order):
            y = grad((y * y).sum(), x)
        return y

    def grad(y, x):
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

    assert is_fused(lambda x: case(Ours, gx.grad, x), ("full", 2)) == (order == 1)
    check(mode, lambda x: case(Ours, gx.grad, x), lambda x: case(Theirs, grad, x), ("full", 2))
