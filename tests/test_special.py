"""Rounding, tests for NaN, and the special functions, against SciPy."""

import math

import numpy as np
import pytest
from scipy import special

import graphc as gx
from tests.helpers import check_values

WIDE = np.concatenate([[0.0], np.geomspace(1e-12, 1e12, 49), -np.geomspace(1e-12, 1e12, 49)])
BENDS = np.concatenate([np.linspace(-30, 30, 121), [-0.7, -1e-9, 1e-9, 0.3, 1.46]])
NOT_FINITE = np.array([np.inf, -np.inf, np.nan])


def hazard(x):
    return math.sqrt(2 / math.pi) / special.erfcx(-x / math.sqrt(2))


FUNCTIONS = {
    "expm1": (np.expm1, np.exp, BENDS),
    "lgamma": (special.gammaln, special.digamma, np.append(WIDE[1:50], BENDS - 0.25)),
    "log_ndtr": (special.log_ndtr, hazard, np.append(WIDE, BENDS)),
    "log_sigmoid": (special.log_expit, lambda x: special.expit(-x), np.append(WIDE, BENDS)),
    "silu": (
        lambda x: x * special.expit(x),
        lambda x: special.expit(x) * (1 + x * special.expit(-x)),
        BENDS,
    ),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0)), BENDS),
}


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        *((m, d) for m in ("numpy", "llvm", "torch-eager") for d in ("float32", "float64")),
        ("torch", "float64"),
    ],
)
def test_values_and_slopes(mode, dtype):
    net = gx.Composition(dtype=dtype)
    for name, (*_, x) in FUNCTIONS.items():
        net.node(name, getattr(gx, name)(net.parameter(f"x of {name}", x)))
    values = net.run({}, execution_mode=mode)
    _, slopes = net.gradients({}, minimize=list(FUNCTIONS), execution_mode=mode)
    tolerance, tiny = (2e-5, 1e-37) if dtype == "float32" else (1e-12, 1e-300)
    for name, (value, slope, x) in FUNCTIONS.items():
        x = x.astype(dtype).astype(float)
        near_roots = tolerance if name in ("lgamma", "silu") else tiny
        np.testing.assert_allclose(values[name][0], value(x), tolerance, near_roots, err_msg=name)
        found = slopes[f"x of {name}"]
        np.testing.assert_allclose(found, slope(x), tolerance, near_roots, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_are_within_their_documented_bounds(dtype):
    """SciPy's own error is allowed for, in float64."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 10, 20_000), 10 ** rng.uniform(-15, 15, 5_000)]).astype(
        dtype
    )
    net = gx.Composition(dtype=dtype)
    given = net.input("x", ())
    net.node("lgamma", gx.lgamma(given))
    net.node("log_ndtr", gx.log_ndtr(-given))
    found, x = net.run(x), x.astype(float)
    for name, exact in ("lgamma", special.gammaln(x)), ("log_ndtr", special.log_ndtr(-x)):
        size = np.abs(exact).clip(min=0 if dtype is np.float32 else 1).astype(dtype)
        assert (np.abs(found[name] - exact) / np.spacing(size)).max() < 10, name


def test_edges_and_rounding(mode):
    x = np.concatenate([NOT_FINITE, [-2.5, -1, -0.5, -0.0, 0.5, 1, 1.5, 2, 2.675, 1250, 1e300]])
    names = ["floor", "ceil", "round", "isnan", "isinf", "isfinite", "expm1"]
    cases = [lambda m, x, i, name=name: getattr(m, name)(x) for name in names]
    cases += [
        lambda m, x, i: m.round(x, 2),
        lambda m, x, i: m.round(x, -2),
        lambda m, x, i: m.round(i, -1) + m.round(i, 1),
        lambda m, x, i: m.isnan(i) | ~m.isfinite(i),
        lambda m, x, i: m.logaddexp(x[:, None], x),
        (lambda x, i: gx.log_ndtr(x), lambda x, i: special.log_ndtr(x)),
        (lambda x, i: gx.log_sigmoid(x), lambda x, i: special.log_expit(x)),
        (lambda x, i: gx.lgamma(x[2:]), lambda x, i: special.gammaln(x[2:])),
        (lambda x, i: gx.floor(i) + gx.ceil(i), lambda x, i: 2 * i),
    ]
    check_values(mode, cases, x=((len(x),), [x]), i=((3,), [[-15, 25, 7]]))


def test_slopes_of_logaddexp(mode):
    net = gx.Composition(dtype="float64")
    x = net.parameter("x", [1.0, 3, -800, -np.inf, -np.inf])
    net.node("y", gx.logaddexp(x, net.parameter("other", [1.0, 1, 0, 2, -np.inf])))
    _, slopes = net.gradients({}, minimize="y", execution_mode=mode)
    np.testing.assert_allclose(slopes["x"][:4], special.expit([0, 2, -800, -np.inf]))
    np.testing.assert_allclose(slopes["x"] + slopes["other"], 1)


@pytest.mark.parametrize("mode", ["numpy", "torch-eager"])
def test_higher_derivatives(mode):
    def derivatives(y):
        return gx.stack([y := gx.grad(y, given) for _ in range(3)][1:])

    net, x = gx.Composition(dtype="float64"), np.array([-4.5, -0.25, 1e-9, 0.75, 2, 6, 1e5])
    given = net.input("x", ())
    net.node("lgamma", derivatives(gx.lgamma(given)))
    net.node("log_sigmoid", derivatives(gx.log_sigmoid(given - 2)))
    net.node("log_ndtr", derivatives(gx.log_ndtr(2 - given)))
    found = net.run(x, execution_mode=mode)
    np.testing.assert_allclose(found["lgamma"], special.polygamma([1, 2], x[:, None]), 1e-12, 1e-12)
    p, q = special.expit(x - 2), special.expit(2 - x)
    np.testing.assert_allclose(found["log_sigmoid"].T, [-p * q, p * q * (p - q)], 1e-12, 1e-15)
    z = 2 - x
    curvature = np.where(z < -1e4, 1 / x**2 - 1, -hazard(z) * (z + hazard(z)))
    np.testing.assert_allclose(found["log_ndtr"][:, 0], curvature, 1e-12)
