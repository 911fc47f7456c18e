"""A composition as a layer of another."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.composing.models import X, accumulator, two_heads
from tests.helpers import close


def test_a_nested_composition_shares_its_weights(mode):
    inner, net = two_heads().select(outputs="hidden"), gx.Composition(dtype="float64")
    first, second = net.add("a", inner), net.add("b", inner)
    net.node("y", second(x=first(x=net.input("x", 2))["hidden"])["hidden"])
    assert list(net.state_dict()) == ["a.fc.weight", "a.fc.bias"]

    w, b = (torch.tensor(x, requires_grad=True) for x in inner.state_dict().values())
    x = torch.tensor(X)
    ((((x @ w.T + b).tanh() @ w.T + b).tanh() - x) ** 2).mean().backward()
    net.learn(X, X, optimizer=gx.SGD(0.1), minibatch_size=3, execution_mode=mode)
    close(inner.state_dict()["fc.weight"], w - 0.1 * w.grad)


def test_a_nested_ragged_axis_takes_any_length(mode):
    inner = gx.Composition(dtype="float64")
    xs = inner.input("xs", ("rows",))
    total, _ = gx.scan(lambda c, x: (2 * c + x, None), gx.mean(xs), xs[1:] - xs[:-1])
    inner.node("y", total + xs[-1])

    def reference(xs):
        steps = np.diff(xs)
        return np.mean(xs) * 2 ** len(steps) + np.polyval(steps, 2) + xs[-1]

    net = gx.Composition(dtype="float64")
    part, words = net.add("part", inner), net.input("words", ("t",))
    net.node("fixed", part(xs=net.input("three", 3))["y"])
    net.node("guarded", gx.cond(gx.length(words) > 1, lambda: part(words[1:])["y"], lambda: 0))
    results = net.run({"three": X.T, "words": [[1, 4, 9, 7], [3]]}, execution_mode=mode)
    close(results["fixed"], [reference(row) for row in X.T])
    close(results["guarded"], [reference([4, 9, 7]), 0])


def test_slices_match_across_nesting():
    inner, net = gx.Composition(), gx.Composition()
    inner.node("rest", inner.input("xs", ("rows",))[1:])
    words = net.input("words", ("t",))
    assert net.add("part", inner)(words[1:])["rest"].shape == words[2:].shape


def test_a_nested_composition_updates_its_state(mode):
    inner, net = accumulator(), gx.Composition(dtype="float64")
    part, x = net.add("part", inner), net.input("x", 2)
    net.node("y", part(x=2 * x)["y"])
    close(net.run(X[:2], execution_mode=mode)["y"], [[0, 0], 2 * X[0]])
    close(inner.state_dict()["h"], X[0] + 2 * X[1])
    net.reset_state()
    close(inner.state_dict()["h"], [0, 0])
    with pytest.raises(gx.TraceError, match="cannot stand inside"):
        gx.cond(x[0] > 0, lambda: part(x=x)["y"], lambda: x)


def test_bad_nesting():
    net = gx.Composition(dtype="float64")
    part, x = net.add("part", two_heads()), net.input("x", 2)
    with pytest.raises(gx.InputError, match=r"also needs the inputs \['context'\]"):
        part(x=x)
    with pytest.raises(gx.InputError, match="typo"):
        part(x=x, typo=x)
    with pytest.raises(gx.ShapeError, match=r"`context` of `part` is f64\[2\], not f64\[1\]"):
        part(x=x, context=x[:1])
    with pytest.raises(gx.InputError, match="same `dtype`"):
        net.add("narrow", gx.Composition())
    with pytest.raises(gx.InputError, match="itself"):
        net.add("self", net)
