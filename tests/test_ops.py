"""Every op on fixed shapes, against PyTorch for gradients and NumPy for dtypes and indexing."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphc as gx
from tests.helpers import both, check, check_values, close, value_and_slope

A = np.arange(6.0).reshape(2, 3) - 2
INF, NAN = np.inf, np.nan


def each(*names):
    """Several unary ops in one graph, stacked."""
    return (
        lambda x: gx.stack([getattr(gx, name)(x) for name in names]),
        lambda x: torch.stack(
            [(getattr(F, name, None) or getattr(torch, name))(x) for name in names]
        ),
    )


# One case a line: ours, the reference, and the shapes of the inputs.
# ruff: noqa: E501
# fmt: off
CASES = {
    "smooth": (*each("exp", "sin", "cos", "tanh", "sigmoid", "erf", "square"), (17,)),
    "activations": (*each("abs", "sign", "relu", "leaky_relu", "gelu", "softplus"), (17,)),
    "positive": (lambda x: gx.log(x * x) + gx.log1p(x * x) * gx.sqrt(x * x), lambda x: torch.log(x * x) + torch.log1p(x * x) * torch.sqrt(x * x), (7,)),
    "options": (lambda x: gx.gelu(x, "tanh") + gx.softplus(30 * x, 2) + gx.leaky_relu(x, 0.3), lambda x: F.gelu(x, approximate="tanh") + F.softplus(30 * x, 2) + F.leaky_relu(x, 0.3), (9,)),
    "arithmetic": (*both(lambda x, y: -(x + y) * (x - y) / (3 + y * y) + (2 - x) * (1 / (y * y + 1))), (2, 1, 3), (4, 1)),
    "powers": (*both(lambda x, y: x**2 + x**3 + x**4 + abs(x) ** y + 2**y + abs(x) ** -0.5), (3,), (2, 3)),
    "remainder": (*both(lambda x, y: (5 * x) % y), (4,), (4,)),
    "array on the left": (lambda x: (A - x) * (A @ x)[:, None], lambda x: (torch.tensor(A) - x) * (torch.tensor(A) @ x)[:, None], (3,)),
    "extremes": (lambda x, y: gx.maximum(x, y) * gx.minimum(x, 0.2), lambda x, y: torch.maximum(x, y) * x.clamp(max=0.2), (5,), (2, 5)),
    "clip": (lambda x, y: gx.clip(x, -0.5, 0.5) + gx.clip(x, y, None), lambda x, y: x.clamp(-0.5, 0.5) + x.clamp(min=y), (9,), (9,)),
    "where": (lambda x, y: gx.where((x > 0) & ~(y > 1) | (x < -1), x, y), lambda x, y: torch.where((x > 0) & ~(y > 1) | (x < -1), x, y), (6,), (2, 6)),
    "stop_gradient": (lambda x: x * gx.stop_gradient(x), lambda x: x * x.detach(), (3,)),
    "sum": (lambda x: gx.sum(x) + gx.sum(x, (0, -1), keepdims=True), lambda x: x.sum() + x.sum((0, -1), keepdim=True), (2, 3, 4)),
    "mean": (*both(lambda x: x.mean() * x.mean(1)), (2, 3, 4)),
    "var": (lambda x: gx.var(x) + gx.var(x, 0, ddof=1), lambda x: x.var(correction=0) + x.var(0), (4, 3)),
    "max and min": (lambda x: gx.max(x, 1) * gx.min(x), lambda x: x.amax(1) * x.amin(), (3, 9)),
    "logsumexp": (lambda x: gx.logsumexp(1000 * x, 0) / 1000 + gx.logsumexp(x), lambda x: (1000 * x).logsumexp(0) / 1000 + x.logsumexp((0, 1)), (3, 4)),
    "softmax": (lambda x: gx.softmax(x + 900) + gx.log_softmax(x - 900, 0), lambda x: (x + 900).softmax(-1) + (x - 900).log_softmax(0), (3, 5)),
    "concat": (lambda x, y: gx.concat([x, y, A], axis=1), lambda x, y: torch.cat([x, y, torch.tensor(A)], 1), (2, 1), (2, 4)),
    "stack": (lambda x, y: gx.stack([x, y, x], -1), lambda x, y: torch.stack([x, y, x], -1), (2, 3), (2, 3)),
    "reshape": (lambda x: gx.transpose(gx.reshape(x, (3, -1, 2)), (2, 0, 1)).T, lambda x: x.reshape(3, -1, 2).permute(1, 0, 2), (4, 6)),
    "outer": (gx.outer, lambda x, y: torch.outer(x.flatten(), y), (2, 2), (3,)),
    "dot": (*both(lambda x, y: x @ y), (5,), (5,)),
    "vector and matrix": (*both(lambda x, y: y @ (x @ y)), (3,), (3, 17)),
    "matrices": (*both(lambda x, y: x @ y.T), (2, 9), (4, 9)),
    "stacked matrices": (*both(lambda x, y: x @ y), (2, 1, 3, 4), (5, 4, 2)),
    "stack and vector": (*both(lambda x, y: x @ y), (1, 3, 4), (4,)),
    "slices": (*both(lambda x: x[1:, ::2] * x[-1, 1] + x[0, None, 2:5]), (3, 5)),
    "repeated rows": (*both(lambda x: x[[0, 2, 0, -1]]), (3, 2)),
    "pairs of indices": (*both(lambda x: x[[0, 1, 1], :, [2, 0, 0]]), (2, 4, 3)),
    "neighbouring indices": (*both(lambda x: x[1:, [0, 3, 3], [2, -1, 2]]), (2, 4, 3)),
    "computed index": (*both(lambda x, y: x[:, y.argmax()]), (2, 4), (4,)),
    "one_hot": (lambda x: gx.one_hot(x.argmin(), 4) * x, lambda x: F.one_hot(x.argmin(), 4) * x, (4,)),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, mode):
    check(mode, *CASES[case])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dtypes_promote_as_in_numpy(mode, dtype):
    cases = [
        lambda m, i, b, x: i / 2,
        lambda m, i, b, x: i // 2 + i % 3,
        lambda m, i, b, x: x // 0.75,
        lambda m, i, b, x: i * 0.5 + x,
        lambda m, i, b, x: i**2 + i**5 + 3 ** abs(5 * i) + i**0,
        lambda m, i, b, x: (i & 6) | (i ^ 1) | ~i,
        lambda m, i, b, x: b + (i > 0),
        lambda m, i, b, x: b * (i > 0),
        lambda m, i, b, x: (b ^ True) & (b >= (i < 0)),
        lambda m, i, b, x: b + 1,
        lambda m, i, b, x: x / 10**20,
        lambda m, i, b, x: b * x,
        lambda m, i, b, x: m.sum(b),
        lambda m, i, b, x: m.mean(b) + m.var(i),
        lambda m, i, b, x: m.stack([m.max(b), m.min(b), m.any(b), m.all(b), m.any(x)]),
        lambda m, i, b, x: m.argmax(b) + m.max(i) * m.min(i),
        lambda m, i, b, x: m.exp(i),
        lambda m, i, b, x: m.where(i, 1, 0),
        lambda m, i, b, x: m.where(b, i, 0.5),
        lambda m, i, b, x: m.clip(i, -1, 2),
        lambda m, i, b, x: m.clip(i, -1.5, 2),
        lambda m, i, b, x: m.concat([i, x]),
        lambda m, i, b, x: i @ i,
        lambda m, i, b, x: b @ b,
        lambda m, i, b, x: x.astype("int64"),
        lambda m, i, b, x: x.astype(bool),
        lambda m, i, b, x: (i == x) | (i != 2),
        lambda m, i, b, x: m.arange(4) + m.arange(1, 9, 2) * m.ones(4) + m.zeros((2, 4)),
        lambda m, i, b, x: m.zeros_like(i) + m.ones_like(b),
        lambda m, i, b, x: m.squeeze(m.expand_dims(m.broadcast_to(x, (2, 4)), (0, -1)), 0),
        lambda m, i, b, x: m.asarray([x[0], 2 * x[1], 7]),
    ]
    check_values(
        mode,
        cases,
        dtype,
        i=((4,), [[2, -3, 0, 7], [1, 1, -1, 4]]),
        b=((4,), [[True, False, True, False], [False] * 4]),
        x=((4,), [[2.0, -1.25, 0.0, 3.5], [0.5, 1.0, -2.75, 8.0]]),
    )


def test_infinities_and_nan(mode):
    cases = [
        lambda m, x: m.stack([m.argmax(x), m.argmin(x), m.argmax(m.stack([-x, x]))]),
        lambda m, x: m.stack([m.max(x), m.min(x), m.sum(x)]),
        lambda m, x: m.maximum(x, 0) + m.clip(x, -1, 1),
        lambda m, x: m.clip(1.0, x, None),
        (gx.relu, lambda x: np.maximum(x, 0)),
        (gx.logsumexp, np.logaddexp.reduce),
        (gx.softmax, lambda x: torch.tensor(x).softmax(0)),
        (gx.softplus, lambda x: np.logaddexp(x, 0)),
    ]
    examples = [[1.0, NAN, NAN], [-INF] * 3, [-INF, 0.0, 0.0], [INF, 1.0, 800.0], [2.0, 2.0, 1.0]]
    check_values(mode, cases, x=((3,), examples))


def test_indexing_as_in_numpy(mode):
    mask = np.array([True, False, True])
    keys = [
        lambda i, j: (),
        lambda i, j: -1,
        lambda i, j: (..., 1),
        lambda i, j: (None, ..., None, slice(1, None)),
        lambda i, j: (slice(None, None, -1), slice(5, 0, -2), slice(-2, 99)),
        lambda i, j: slice(2, 1),
        lambda i, j: i,
        lambda i, j: (i, i, i),
        lambda i, j: j,
        lambda i, j: (slice(None), j),
        lambda i, j: (j, j),
        lambda i, j: (j[:, None], j, 0),
        lambda i, j: (j, i, j[:, None]),
        lambda i, j: (slice(1, None), i, i),
        lambda i, j: (i, j, slice(1, 3)),
        lambda i, j: (j, slice(None), j),
        lambda i, j: (slice(None), j, j),
        lambda i, j: (0, slice(None), j),
        lambda i, j: (slice(None), i, j),
        lambda i, j: (slice(None), j, ..., j),
        lambda i, j: (slice(None), j, None, 1),
        lambda i, j: (np.array([[0, 1]]), i),
        lambda i, j: (slice(None), mask),
        lambda i, j: np.array([mask, ~mask]),
        lambda i, j: [i, 0],
    ]
    cases = [lambda m, x, i, j, key=key: x[key(i, j)] for key in keys]
    cases.append(lambda m, x, i, j: (x > 9)[j, j])
    cases.append(lambda m, x, i, j: m.stack([row.sum() for row in x]) * len(x))
    x = np.arange(48.0).reshape(2, 2, 3, 4)
    check_values(mode, cases, x=((2, 3, 4), x), i=((), [1, -2]), j=((3,), [[0, 1, -1], [1, 1, 0]]))


@pytest.mark.parametrize(
    ("fn", "x", "value", "slope"),
    [
        (gx.tanh, 1.0, 0.761594, 0.419974),
        (gx.max, [2.0, 2.0, 1.0], 2, [0.5, 0.5, 0]),
        (gx.max, [0.0, -1.0], 0, [1, 0]),
        (lambda x: gx.maximum(x, 1), [1.0, 2.0], [1, 2], [0.5, 1]),
        (gx.relu, [0.0, 1.0], [0, 1], [0, 1]),
        (lambda x: gx.clip(x, -1, 1), [-2.0, -1.0, 1.0, 2.0], [-1, -1, 1, 1], [0, 1, 1, 0]),
        (gx.softplus, [-800.0, 0.0, 800.0], [0, np.log(2), 800], [0, 0.5, 1]),
        (lambda x: gx.softmax(x + [0, 0, -INF])[0], [0.0] * 3, 0.5, [0.25, -0.25, 0]),  # noqa: RUF005
    ],
)
@pytest.mark.parametrize("upstream", [1.0, -1.0])
def test_edges(mode, fn, x, value, slope, upstream):
    actual, gradient = value_and_slope(mode, fn, x, upstream)
    close(actual, value, 1e-6)
    close(upstream * gradient, slope, 1e-6)


def test_fixed_empty_axes(mode):
    names = "sum", "mean", "var", "max", "min", "logsumexp", "argmax"
    net = gx.Composition()
    x = net.input("x", 3)[:0]
    net.node("y", gx.stack([getattr(gx, name)(x) for name in names]))
    close(net.run(np.ones((1, 3)), execution_mode=mode)["y"], [[0, 0, 0, 0, 0, -INF, -1]])


def test_floats_take_the_precision_of_the_composition(mode):
    net = gx.Composition()
    x = net.input("x", 2, "float64")
    net.node("same", x * np.float64(2) + np.ones(2) + gx.arange(2))
    net.node("wider", gx.astype(x, "float64") + 2.0**-40 + x)
    results = net.run(np.ones((1, 2)), execution_mode=mode)
    assert x.dtype == results["same"].dtype == np.float32
    assert results["wider"].tolist() == [[2 + 2.0**-40] * 2]


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_names_the_example(mode, index):
    net = gx.Composition()
    net.node("y", net.input("table", 3)[net.input("i", (), "int64") + 0])
    with pytest.raises(gx.InputError, match="example 1"):
        net.run({"table": np.ones((2, 3)), "i": [0, index]}, execution_mode=mode)


def test_one_hot_refuses_negative_classes(mode):
    net = gx.Composition()
    net.node("y", gx.one_hot(net.input("i", (), "int64"), 3))
    with pytest.raises(gx.InputError, match="example 2"):
        net.run([0, 2, -1], execution_mode=mode)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x + np.ones(2), r"cannot add f32\[2, 3\] and float\[2\]"),
        (lambda x: x @ x, "sizes 3 and 2 must agree"),
        (lambda x: x @ 2, "scalar"),
        (lambda x: x & x, "booleans or integers"),
        (lambda x: -(x > 0), "Use `~`"),
        (lambda x: x + "one", "real numbers"),
        (lambda x: x.astype("complex64"), "cannot have the dtype"),
        (lambda x: x.astype(int) ** -1, "negative integer"),
        (lambda x: x.reshape(4, -1), "must hold 6 elements"),
        (lambda x: x.reshape(-1, -1), "one -1 at most"),
        (lambda x: gx.sum(x, 2), "has no axis 2"),
        (lambda x: gx.sum(x, (0, -2)), "repeat"),
        (lambda x: gx.transpose(x, (0,)), "every axis"),
        (lambda x: gx.concat([x, x.T]), "must agree"),
        (lambda x: gx.concat([]), "nothing to concat"),
        (lambda x: gx.stack([x, x[0]]), "equally many axes"),
        (lambda x: gx.broadcast_to(x, 3), "cannot broadcast"),
        (lambda x: x[2], "out of range for size 2"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[x > 0], "use `gx.where`"),
        (lambda x: x[x[0, 0]], "must be integers"),
        (lambda x: x[np.array([True])], "does not fit"),
        (lambda x: x[x.argmax() :], "Python ints"),
        (lambda x: gx.zeros(x.argmax()), "cannot depend on the data"),
        (lambda x: gx.zeros(-1), "not a size"),
        (lambda x: gx.zeros((10**6, 10**6)), "above the limit"),
        (lambda x: gx.arange(10**12), "above the limit"),
        (lambda x: x[(None,) * 20], "above the limit"),
    ],
)
def test_shape_errors_give_the_line_and_a_remedy(fn, message):
    x = gx.Composition().input("x", (2, 3))
    with pytest.raises(gx.ShapeError, match=message) as error:
        fn(x)
    assert str(error.value).startswith(f"test_ops.py:{fn.__code__.co_firstlineno}: ")


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x * x if x > 0 else -x, "gx.cond"),
        (lambda x: float(x), "no Python number"),
        (lambda x: range(x.astype(int)), "gx.scan"),
        (lambda x: np.asarray(x), "NumPy cannot read"),
        (lambda x: np.mean(x), "gx.sum"),
        (lambda x: np.arctan(x), "NumPy cannot read"),
        (lambda x: np.add(1, x, out=np.zeros(())), "NumPy cannot read"),
        (lambda x: np.ones(3)[x.astype(int)], "gx.asarray"),
        (lambda x: x + gx.Composition().input("x", ()), "two compositions"),
    ],
)
def test_python_cannot_look_inside_a_value(fn, message):
    with pytest.raises(gx.TraceError, match=message):
        fn(gx.Composition().input("x", ()))


def test_numpy_on_the_left_and_its_ufuncs():
    left = np.array([1.0, 2.0, 5.0])
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    names += ["lt", "le", "gt", "ge", "eq", "ne"]
    cases = [lambda m, x, name=name: getattr(operator, name)(left, x) for name in names]
    cases += [lambda m, x: np.float32(2) > x, lambda m, x: np.exp(np.abs(-x)) * np.ndim(x)]
    cases += [lambda m, x: (left > 1) & (x > 1) | np.False_ ^ (x > 2)]
    check_values("numpy", cases, x=((3,), [[3.0, 2.0, 0.5]]))
