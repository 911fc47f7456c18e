"""Log-densities against SciPy, and the diffusion's against closed forms and its long series."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import graphc as gx
from tests.helpers import check, close

psi, log, inf, nan = special.digamma, np.log, np.inf, np.nan
REALS = [-1e6, -37.5, -1.25, 0.0078125, 0.75, 9, 4e4]
POSITIVES = [1e-12, 0.015625, 0.75, 3.5, 900, 1e7]
UNITS = [1e-12, 0.015625, 0.375, 0.875, 1 - 2**-20]
SHAPES = [0.015625, 1, 2.5, 300, 2e4]
COUNTS = [0, 1, 7, 300, 20_000]

# By name: the points of each argument, and the slopes with respect to the last few.
DENSITIES = {
    "norm": (
        [REALS, [-3, 0.5], [0.001, 1.5, 2e3]],
        lambda x, m, s: [(m - x) / s**2, (x - m) / s**2, (x - m) ** 2 / s**3 - 1 / s],
    ),
    "lognorm": (
        [POSITIVES, [0.0625, 2.5]],
        lambda x, s: [-(1 + log(x) / s**2) / x, log(x) ** 2 / s**3 - 1 / s],
    ),
    "expon": (
        [POSITIVES, [-1, 0], [0.001, 40]],
        lambda x, m, s: [-1 / s, 1 / s, (x - m) / s**2 - 1 / s],
    ),
    "gamma": ([[*POSITIVES, 2e4], SHAPES], lambda x, a: [(a - 1) / x - 1, log(x) - psi(a)]),
    "beta": (
        [UNITS, SHAPES, SHAPES],
        lambda x, a, b: [
            (a - 1) / x - (b - 1) / (1 - x),
            log(x) - psi(a) + psi(a + b),
            np.log1p(-x) - psi(b) + psi(a + b),
        ],
    ),
    "t": (
        [REALS, [*SHAPES, 199, 1e12]],
        lambda x, n: [
            -(n + 1) * x / (n + x * x),
            (psi(n / 2 + 0.5) - psi(n / 2) - np.log1p(x * x / n) + (x * x - 1) / (n + x * x)) / 2,
        ],
    ),
    "bernoulli": ([[0, 1], UNITS], lambda k, p: [k / p - (1 - k) / (1 - p)]),
    "binom": ([COUNTS[:4], [300, 20_000], UNITS], lambda k, n, p: [k / p - (n - k) / (1 - p)]),
    "poisson": ([COUNTS, [*POSITIVES, 2e4]], lambda k, mu: [k / mu - 1]),
}


def log_density(module, name):
    distribution = getattr(module, name)
    return getattr(distribution, "logpdf", None) or distribution.logpmf


def grid(*points, dtype="float64"):
    return np.array(list(itertools.product(*points)), dtype).astype(float).T


def evaluated(mode, name, arguments, dtype="float64", masked=False):
    """The log-density at each point, and its slope with respect to each argument."""
    net = gx.Composition(dtype=dtype)
    y = log_density(gx.stats, name)(*(net.parameter(str(i), x) for i, x in enumerate(arguments)))
    net.node("masked", gx.where(gx.isfinite(y), y, 0) if masked else y + 0)
    net.node("y", y)
    _, slopes = net.gradients({}, minimize="masked", execution_mode=mode)
    return net.run({}, outputs="y", execution_mode=mode)["y"][0], list(slopes.values())


@pytest.mark.parametrize(
    ("mode", "dtype"), [("numpy", "float64"), ("llvm", "float32"), ("torch-eager", "float64")]
)
@pytest.mark.parametrize("name", DENSITIES)
def test_values_and_slopes_far_into_the_tails(mode, dtype, name):
    points, slopes = DENSITIES[name]
    arguments = grid(*points, dtype=dtype)
    values, found = evaluated(mode, name, arguments, dtype)
    assert values.dtype == dtype
    tolerance = 2e-6 if dtype == "float32" else 1e-10
    close(values, log_density(stats, name)(*arguments), tolerance)
    for ours, exact in zip(found[::-1], slopes(*arguments)[::-1], strict=False):
        close(ours, exact, tolerance)


EDGES = {
    "norm": [[nan, -inf, 0, inf], [nan, 0, inf], [nan, -1, 0, 2]],
    "lognorm": [[nan, -1, 0, 2, inf], [nan, 0, 1], [0, 1], [-1, 2]],
    "expon": [[nan, -1, 0, 1, 2, inf], [0, 1], [0, 2]],
    "gamma": [[nan, -1, 0, 1, 2], [nan, -1, 0, 0.5, 1, 2], [0, 1], [0, 2]],
    "beta": [[nan, -1, 0, 0.5, 1, 2, inf], [0, 0.5, 1, 2], [nan, 0.5, 1, 2], [0, -1], [1, 2]],
    "t": [[nan, -inf, 0, 3], [nan, 0, 1, inf], [0, 1], [0, 2]],
    "bernoulli": [[nan, -1, 0, 0.5, 1, 2], [nan, -0.5, 0, 0.25, 1, 1.5], [0, 1]],
    "binom": [[nan, -1, 0, 0.5, 2, 3, inf], [nan, -1, 0, 2, 2.5], [-1, 0, 0.25, 1], [0, 1]],
    "poisson": [[nan, -1, 0, 0.5, 2], [nan, -1, 0, 3], [0, 1]],
}


@pytest.mark.parametrize("mode", ["numpy", "torch-eager"])
@pytest.mark.parametrize("name", EDGES)
def test_edges_are_scipys_and_have_finite_slopes(mode, name):
    arguments = grid(*EDGES[name])
    values, slopes = evaluated(mode, name, arguments, masked=True)
    with np.errstate(all="ignore"):
        close(values, log_density(stats, name)(*arguments))
    assert np.isfinite(slopes).all() and not np.array(slopes)[:, ~np.isfinite(values)].any()


@pytest.mark.parametrize(
    ("name", "arguments", "slopes"),
    [
        ("bernoulli", [[0, 1, 1, 0], [0, 1, 0, 1]], [-1, 1, 0, 0]),
        ("binom", [[0, 5, 0], [5, 5, 0], [0, 1, 1]], [-5, 5, 0]),
        ("poisson", [[0, 0, 2], [0, 3, 0]], [-1, -1, 0]),
    ],
)
def test_slopes_at_the_ends_of_a_parameters_range(mode, name, arguments, slopes):
    close(evaluated(mode, name, arguments)[1][-1], np.array(slopes))


def test_keywords_frozen_distributions_and_plain_densities():
    net, x = gx.Composition(dtype="float64"), np.array([0.0, 2.0])
    calls = [
        lambda m, x: m.gamma(2.0, scale=3).logpdf(x),
        lambda m, x: m.t.pdf(x, df=3, loc=1),
        lambda m, x: m.binom(n=4, p=0.3).pmf(x),
    ]
    given = net.input("x", ())
    net.node("y", gx.stack([call(gx.stats, given) for call in calls]))
    close(net.run(x, execution_mode="numpy")["y"].T, np.array([call(stats, x) for call in calls]))


COVARIANCE = np.array([[2, 0.5, -0.25], [0.5, 1, 0.125], [-0.25, 0.125, 0.5]])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 3), {"mean": [1, 0, -1], "cov": COVARIANCE}),
        ((3,), {"mean": [0, 0, 1], "cov": [1, 2, 3]}),
        ((2, 3), {"mean": [1, 2, 3], "cov": 2}),
        ((4,), {"mean": 1, "cov": 2}),
        ((), {}),
    ],
)
def test_forms_of_the_multivariate_normal(shape, options):
    x, net = 30 * np.random.default_rng(0).normal(size=shape), gx.Composition(dtype="float64")
    net.node("y", gx.stats.multivariate_normal.logpdf(net.input("x", shape), **options))
    found = net.run_one(x, execution_mode="numpy")["y"]
    close(found, stats.multivariate_normal.logpdf(x, **options))


def test_gradients_of_the_multivariate_normal(mode):
    def ours(x, mean, a):
        return gx.stats.multivariate_normal.logpdf(x, mean, a @ a.T + np.eye(3))

    def theirs(x, mean, a):
        normal = torch.distributions.MultivariateNormal(mean, a @ a.T + torch.eye(3))
        return normal.log_prob(x) if len(x) else x[:, 0]

    check(mode, ours, theirs, ("t", 3), (3,), (3, 3))


def test_missing_and_misshapen_vectors():
    x = [[nan, 0, 0], [inf, 0, 0], [1, 2, 3]]
    values, slopes = evaluated("numpy", "multivariate_normal", [x, np.zeros(3), COVARIANCE])
    close(values, np.array([nan, -inf, stats.multivariate_normal.logpdf(x[2], cov=COVARIANCE)]))
    close(slopes[1], np.linalg.solve(COVARIANCE, x[2]))
    with pytest.raises(gx.ShapeError, match="must have one size"):
        gx.stats.multivariate_normal.logpdf(np.ones(2), cov=COVARIANCE)


def long_series(rt, upper, drift, separation, start, delay):
    """Many terms of either series, whichever cancels less, in torch for the sake of its slopes."""
    v, w = torch.where(upper == 1, -drift, drift), torch.where(upper == 1, 1 - start, start)
    u, k = (rt - delay) / separation**2, torch.arange(-30.0, 31, dtype=torch.float64)[:, None]
    images = ((w + 2 * k) * torch.exp(-2 * k * (k + w) / u)).sum(0)
    k = k[31:]
    waves = (k * torch.sin(k * np.pi * w) * torch.exp((1 - k * k) * np.pi**2 * u / 2)).sum(0)
    first = torch.where(
        u < 1, -w * w / (2 * u) - torch.log(2 * np.pi * u**3) / 2, log(np.pi) - np.pi**2 * u / 2
    )
    shared = -v * separation * w - v * v * (rt - delay) / 2 - 2 * torch.log(separation)
    return first + torch.log(torch.where(u < 1, images, waves)) + shared


@pytest.mark.parametrize(
    ("mode", "dtype"), [("llvm", "float64"), ("llvm", "float32"), ("torch", "float64")]
)
def test_wiener_far_into_the_tails(mode, dtype):
    times = 0.25 + np.array([2**-14, 0.01, 0.1, 0.2499, 0.2501, 0.6, 3, 500])
    starts = [0.001, 0.3, 0.5, 0.8, 0.999]
    arguments = grid(times, [0, 1], [-6, 0, 1.5], [0.3, 1, 4], starts, [0.25], dtype=dtype)
    values, slopes = evaluated(mode, "wiener", arguments, dtype)
    tensors = torch.tensor(arguments, requires_grad=True)
    exact = long_series(*tensors)
    exact.sum().backward()
    close(values, exact, 5e-6 if dtype == "float32" else 1e-11)
    close(np.array(slopes), tensors.grad, 1e-4 if dtype == "float32" else 1e-9)


@pytest.mark.parametrize(("v", "a", "w"), [(1.2, 1.5, 0.5), (-0.7, 2.2, 0.3), (3, 0.8, 0.85)])
def test_wiener_gives_the_choice_probability_and_the_mean_time(v, a, w):
    net, logs = gx.Composition(dtype="float64"), np.linspace(-12, 5, 400)
    net.node("y", gx.stats.wiener.pdf(net.input("rt", ()), [False, True], v, a, w, 0.3))
    times = np.exp(logs)
    density = net.run(0.3 + times, execution_mode="numpy")["y"].T
    upper = np.expm1(-2 * v * a * w) / np.expm1(-2 * v * a)
    close(integrate.trapezoid(density * times, logs), np.array([1 - upper, upper]))
    close(integrate.trapezoid(density.sum(0) * times**2, logs), a * (upper - w) / v)


def test_wiener_at_its_edges(mode):
    good = [0.9, 1, 1.0, 1.5, 0.5, 0.3]
    changes = {-inf: [(0, 0.3), (0, 0.1), (0, inf), (4, 0), (4, 1)]}
    changes[nan] = [(0, nan), (1, nan), (1, -1), (2, nan), (3, 0), (4, 1.5), (5, nan)]
    rows = [[*good[:i], x, *good[i + 1 :]] for edges in changes.values() for i, x in edges]
    values, slopes = evaluated(mode, "wiener", np.transpose(rows))
    close(values, np.array([value for value, edges in changes.items() for _ in edges]))
    assert not np.any(slopes)


def test_missed_trials_are_masked_or_named(mode):
    net = gx.Composition(dtype="float64")
    rt, upper = net.input("rt", ("trial",)), net.input("upper", ("trial",))
    drift, delay = net.parameter("drift", 1.0), net.parameter("delay", 0.2)
    surprise = net.node("all", -gx.stats.wiener.logpdf(rt, upper, drift, 1.5, delay=delay))
    net.node("answered", gx.where(gx.isnan(rt), 0, surprise))
    data = {"rt": [[0.5, nan, 0.9]], "upper": [[1, nan, 0]]}
    loss, slopes = net.gradients(data, minimize="answered", execution_mode=mode)
    given = torch.tensor(
        [[0.5, 0.9], [1, 0], [1, 1], [1.5, 1.5], [0.5, 0.5], [0.2, 0.2]], dtype=float
    )
    exact = -long_series(*given.requires_grad_()).sum()
    exact.backward()
    close(loss, exact)
    close(np.array([slopes["drift"], slopes["delay"]]), given.grad.sum(1)[[2, 5]])
    if mode == "numpy":
        with pytest.raises(gx.DivergenceError, match="input 'rt' of example 0 holds nan"):
            net.learn(data, minimize="all", execution_mode=mode)
        with pytest.raises(gx.DivergenceError, match=r"-inf .* `log` in node 'all' \(test_stats"):
            net.learn({"rt": [[0.1]], "upper": [[1]]}, minimize="all", execution_mode=mode)


def test_the_hessian_of_a_likelihood_with_edges():
    net, theta = gx.Composition(dtype="float64"), np.array([1.0, 1.5, 0.5, 0.2])
    rt, upper, w = net.input("rt", (4,)), np.array([1, 0, 1, 0]), net.parameter("w", theta)
    terms = gx.stats.wiener.logpdf(rt, upper, w[0], w[1], w[2], w[3])
    total = gx.sum(gx.where(gx.isfinite(terms), terms, 0))
    net.node("y", gx.hessian(total + gx.stats.binom.logpmf(0, 3, w[0] - 1), w))
    given = torch.tensor([[0.4, 1.9], [1, 0]], dtype=float)
    exact = torch.autograd.functional.hessian(
        lambda w: long_series(*given, *w).sum() + 3 * torch.log(2 - w[0]), torch.tensor(theta)
    )
    close(net.run_one([0.4, 1.9, nan, 0.1], execution_mode="numpy")["y"], exact)
