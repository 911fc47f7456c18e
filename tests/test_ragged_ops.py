"""Ops on ragged axes give each example what they would give it alone."""

import itertools

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import both, check, check_values, close


def or_zeros(fn):
    """A reduction over axis 0 that is 0 where there are no rows."""
    return lambda x: fn(x) if len(x) else x.sum(0)


def heads(q, k, softmax, permute):
    q, k = (permute(x.reshape(x.shape[0], 2, 3), (1, 0, 2)) for x in (q, k))
    mixed = softmax(q @ permute(k, (0, 2, 1)), -1) @ k
    return permute(mixed, (1, 0, 2)).reshape(q.shape[1], 6)


def causal(x):
    place = gx.arange(gx.length(x))
    return gx.softmax(gx.where(place[:, None] >= place, x @ x.T, -np.inf)) @ x


def causal_reference(x):
    return (x @ x.T).masked_fill(torch.ones(len(x), len(x)).tril() == 0, -np.inf).softmax(-1) @ x


# One case a line: ours, the reference, and the shapes of the inputs.
# ruff: noqa: E501
# fmt: off
CASES = {
    "broadcast": (*both(lambda x, y, z: x * y[:, None] + z), ("t", 3), ("t",), (3,)),
    "sum": (*both(lambda x: x.sum(0) + x.sum()), ("t", 3)),
    "mean": (lambda x: gx.mean(x, 0), or_zeros(lambda x: x.mean(0)), ("t", 3)),
    "var": (lambda x: gx.var(x, 0), or_zeros(lambda x: x.var(0, correction=0)), ("t", 3)),
    "max": (lambda x: gx.max(x, 0) + gx.min(x), or_zeros(lambda x: x.amax(0) + x.amin()), ("t", 3)),
    "centre": (*both(lambda x: x - x.mean(0) * x.sum(1)[:, None]), ("full", 3)),
    "softmax": (lambda x: gx.softmax(x, 0) + gx.log_softmax(x, 0), lambda x: x.softmax(0) + x.log_softmax(0), ("t", 2)),
    "logsumexp": (lambda x: gx.logsumexp(x, 0), lambda x: x.logsumexp(0), ("full", 2)),
    "rows times a matrix": (*both(lambda x, w: x @ w), ("t", 3), (3, 2)),
    "product over rows": (*both(lambda x, y: x.T @ y), ("t", 3), ("t", 2)),
    "attention pooling": (lambda x, q: gx.softmax(x @ q) @ x, lambda x, q: (x @ q).softmax(0) @ x, ("t", 3), (3,)),
    "self-attention": (lambda x: gx.softmax(x @ x.T) @ x, lambda x: (x @ x.T).softmax(-1) @ x, ("t", 3)),
    "cross-attention": (lambda q, k: gx.softmax(q @ k.T) @ k, lambda q, k: (q @ k.T).softmax(-1) @ k, ("t", 3), ("s", 3)),
    "causal attention": (causal, causal_reference, ("t", 3)),
    "heads": (lambda q, k: heads(q, k, gx.softmax, gx.transpose), lambda q, k: heads(q, k, torch.softmax, torch.permute), ("t", 6), ("s", 6)),
    "nearest neighbours": (lambda x, y: gx.min(gx.sum((x[:, None] - y) ** 2, -1), 1), lambda x, y: ((x[:, None] - y) ** 2).sum(-1).amin(1), ("t", 2), ("full", 2)),
    "three ragged axes": (*both(lambda x, y: ((x[:, None] * y) @ (y[:, None] * x) * x).sum(0)), ("t",), ("s",)),
    "outer": (lambda x, y: gx.outer(x, y).T.sum(1), lambda x, y: torch.outer(x, y).T.sum(1), ("t",), ("s",)),
    "ends": (*both(lambda x: x[0] * x[-1] + x[-1, 0]), ("full", 3)),
    "best row": (*both(lambda x: x[x[:, 0].argmax()]), ("full", 3)),
    "best of each row": (lambda x: x[gx.arange(gx.length(x)), x.argmax(1)], lambda x: x.amax(1), ("t", 3)),
    "rows by rows": (*both(lambda x, y: y[(x @ y.T).argmax(1)]), ("t", 3), ("full", 3)),
    "diagonal": (lambda x: (x @ x.T)[gx.arange(x.shape[0]), gx.arange(x.shape[0])], lambda x: (x * x).sum(1), ("t", 3)),
    "column of pairs": (*both(lambda x, y: (x @ y.T)[:, -1]), ("t", 3), ("full", 3)),
    "differences": (*both(lambda x: x[1:] - x[:-1]), ("t", 2)),
    "second differences": (*both(lambda x: (x[2:] - 2 * x[1:][:-1] + x[:-2]).sum(0)), ("t", 2)),
    "reversed": (lambda x: x[::-1] * x, lambda x: x.flip(0) * x, ("t", 2)),
    "features": (lambda x, c: gx.concat([x[:, 1:], gx.zeros((x.shape[0], 1)) + c], -1), lambda x, c: torch.cat([x[:, 1:], c.expand(len(x), 1)], -1), ("t", 3), ()),
    "stack": (lambda x: gx.stack([x, 2 * x]).sum(0).reshape(-1, 2, 2), lambda x: 3 * x.reshape(len(x), 2, 2), ("t", 4)),
    "length": (lambda x: x * gx.length(x) + gx.arange(gx.length(x)), lambda x: x * len(x) + torch.arange(len(x)), ("t",)),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, mode):
    check(mode, *CASES[case])


def slices_match(mode, parts):
    cases = [lambda m, x, part=part: x[part] for part in parts]
    check_values(mode, cases, x=(("t",), [np.arange(n) + 10 * n for n in range(7)]))


def test_every_slice():
    bounds = [None, -4, -1, 0, 2, 5, 2**70]
    slices_match("numpy", [slice(*p) for p in itertools.product(bounds, bounds, [None, 2, -1, -3])])


def test_slices(mode):
    slices_match(
        mode, [slice(2), slice(-2, None), slice(1, None, 2), slice(-2, 0, -2), slice(-3, 4)]
    )


def test_ranges_over_a_length(mode):
    cases = [
        (lambda x: gx.arange(1, gx.length(x)) * x[1:], lambda x: np.arange(1, len(x)) * x[1:]),
        (lambda x: gx.arange(gx.length(x), 0, -2), lambda x: np.arange(len(x), 0, -2)),
        (lambda x: gx.ones(2 * gx.length(x)), lambda x: np.ones(2 * len(x))),
    ]
    check_values(mode, cases, x=(("t",), [np.arange(n) for n in range(5)]))


def test_flat_argmax(mode):
    cases = [lambda m, x: m.argmax(x), lambda m, x: m.argmin(x.T), lambda m, x: m.argmax(x @ x.T)]
    rng = np.random.default_rng(0)
    check_values(mode, cases, x=(("t", 3), [rng.normal(size=(n, 3)) for n in (4, 1, 3)]))


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        ([[1, 2], [], [4]], {"sum": [3, 0, 4], "mean": [1.5, 0, 4], "var": [0.25, 0, 0]}),
        ([[-5, -2], [-7]], {"max": [-2, -7], "min": [-5, -7], "argmax": [1, 0]}),
        ([[], []], {"max": [0, 0], "argmin": [-1, -1], "logsumexp": [-np.inf] * 2, "sum": [0, 0]}),
        ([], {"sum": [], "argmax": []}),
    ],
)
def test_reductions_at_the_edges(mode, examples, expected):
    net = gx.Composition()
    x = net.input("x", ("t",))
    for name in expected:
        net.node(name, getattr(gx, name)(x))
    results = net.run({"x": examples}, execution_mode=mode)
    assert {name: result.tolist() for name, result in results.items()} == expected


@pytest.mark.parametrize("upstream", [1, -1])
def test_ties_share_the_gradient(mode, upstream):
    net = gx.Composition()
    table = net.parameter("table", [2, 2, 1, 0])
    net.node("y", gx.max(table[net.input("rows", ("t",), "int64")]))
    _, gradients = net.gradients(
        [[0, 1, 2], [3]], [0.0, 0.0], loss=lambda y, t: 2 * upstream * y, execution_mode=mode
    )
    close(gradients["table"], upstream * np.array([0.5, 0.5, 0, 1]))


@pytest.mark.parametrize(("index", "example"), [(-1, 2), (3, 1)])
def test_a_missing_row_names_the_example(mode, index, example):
    net = gx.Composition()
    net.node("y", net.input("x", ("t",))[index])
    with pytest.raises(gx.InputError, match=f"example {example}"):
        net.run([[1, 2, 3, 4], [1, 2, 3], []], execution_mode=mode)


def test_shapes_name_their_ragged_axes():
    x = gx.Composition().input("x", ("time", 3))
    assert x.shape == ("time", 3)
    assert (x @ x.T).shape == ("time", "time")
    assert x[1:].shape == x[:-1].shape == ("max((time - 1), 0)", 3)
    assert gx.sum(x, "time").shape == (3,)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda net, x, y: x + y, r"add f32\[words, 8\] and f32\[tags, 8\].\n`words` and `tags`"),
        (lambda net, x, y: x + np.ones((2, 8)), "`words` varies by example"),
        (lambda net, x, y: x[1:] + x, "vary independently"),
        (lambda net, x, y: x.reshape(-1), "stays whole"),
        (lambda net, x, y: x.reshape(-1, 4), "stays whole"),
        (lambda net, x, y: x.reshape(8, "words"), "stays whole"),
        (lambda net, x, y: net.node("z", x @ y.T), "one ragged axis, first"),
        (lambda net, x, y: net.node("z", gx.zeros("word")), "no input has a ragged axis"),
        (lambda net, x, y: net.input("z", (3, "words")), "Only its first axis"),
    ],
)
def test_shape_errors(fn, message):
    net = gx.Composition()
    with pytest.raises(gx.ShapeError, match=message):
        fn(net, net.input("x", ("words", 8)), net.input("y", ("tags", 8)))


@pytest.mark.parametrize(
    ("fn", "call"),
    [(len, "gx.length"), (list, "gx.scan"), (lambda x: range(x.shape[0]), "gx.scan")],
)
def test_python_cannot_count_a_ragged_axis(fn, call):
    with pytest.raises(gx.TraceError, match=call):
        fn(gx.Composition().input("x", ("time", 3)))


def test_a_ragged_size_is_its_length_in_arithmetic():
    cases = [
        lambda m, x: x[x.shape[0] - 1] + x[x.shape[0] // 2],
        lambda m, x: x * (2 * x.shape[0] + x.shape[0] * x.shape[0]),
        lambda m, x: x / x.shape[0] ** 0.5 + 1 / x.shape[0],
        lambda m, x: x / np.sqrt(x.shape[0]) + np.float64(2) * x.shape[0],
        lambda m, x: x * (x.shape[0] > 1),
        lambda m, x: m.sum(m.ones(x.shape[0] + 1)),
    ]
    check_values("numpy", cases, x=(("t",), [[1.0, 2.0, 4.0], [3.0]]))
    axis = gx.Composition().input("x", ("t",)).shape[0]
    assert "<" + axis + ">" == "<t>"
    assert np.int64(3) not in (axis, 4)
    with pytest.raises(gx.TraceError, match="cond"):
        bool(axis > 2)


def test_an_error_from_inside_numpy_names_the_users_line():
    x = gx.Composition().input("x", ("t",))
    with pytest.raises(gx.TraceError, match=r"^test_ragged_ops\.py:\d+: the length of `t`"):
        np.ones((x.shape[0], x.shape[0]))
