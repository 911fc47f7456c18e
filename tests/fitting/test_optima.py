"""Fits reach the optima and standard errors of closed forms and of SciPy."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import graphc as gx
from examples import q_learning

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
close = np.testing.assert_allclose
SIGNS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]


def normal(dtype="float64", mean=0.0, spread=1.0):
    net = gx.Composition(dtype=dtype)
    x, mean = net.input("x", ()), net.parameter("mean", mean)
    spread = net.parameter("spread", spread, bounds=(0, None))
    net.node("nll", -gx.stats.norm.logpdf(x, mean, spread))
    return net


def of_weights(function, start, bounds=None):
    net = gx.Composition(dtype="float64")
    net.node("nll", function(net.parameter("w", start, bounds=bounds)))
    return net


def fitted(net, data=None, **options):
    options = {"execution_mode": "numpy", **options}
    return gx.fit(net, {} if data is None else data, minimize="nll", **options)


def regression(columns, start=0.0, bounds=None):
    net = gx.Composition(dtype="float64")
    w = net.parameter("w", np.full(columns, start), bounds=bounds)
    net.node("nll", (net.input("y", ()) - net.input("x", columns) @ w) ** 2 / 2)
    return net


def check_normal(mode, dtype):
    rng = np.random.default_rng(0)
    samples = [rng.normal(*args) for args in [(3, 2, 50), (-1e3, 30, 7), (1e-3, 1e-4, 200)]]
    fit = fitted(normal(dtype), gx.each(samples), execution_mode=mode, restarts=2)
    n, mean, spread = np.array([(len(x), x.mean(), x.std()) for x in samples]).T
    nll = np.array([-stats.norm.logpdf(x, x.mean(), x.std()).sum() for x in samples])
    assert fit.converged.all() and fit.groups.tolist() == [0, 1, 2]
    close(fit.estimates["mean"], mean, 1e-8)
    close(fit.estimates["spread"], spread, 1e-8)
    close(fit.standard_errors["mean"], spread / np.sqrt(n), 1e-7)
    close(fit.standard_errors["spread"], spread / np.sqrt(2 * n), 1e-7)
    close([fit.objective, fit.aic, fit.bic], [nll, 2 * nll + 4, 2 * nll + 2 * np.log(n)], 1e-10)
    assert fit.population.dtype == dtype
    close(fit.population.state_dict()["spread"], spread, 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_normal_samples_of_any_scale(mode, dtype):
    check_normal(mode, dtype)


def test_compiled_torch():
    check_normal("torch", "float64")


def q_learning_nll(weights, choices, rewards):
    (alpha, beta), values, total = weights, [0.0, 0.0], 0.0
    for choice, reward in zip(choices, rewards, strict=True):
        total += np.logaddexp(0, beta * (values[1 - choice] - values[choice]))
        values[choice] += alpha * (reward - values[choice])
    return total


def test_q_learning_agrees_with_scipy(mode):
    trials = q_learning.simulate(subjects=2, trials=60)[0][:-1]
    fit = fitted(q_learning.build(), trials, by="subject", restarts=2, execution_mode=mode)
    for subject, rows in trials.groupby("subject"):
        data, bounds = (rows.choice.tolist(), rows.reward.tolist()), [(0, 1), (0, 20)]
        peer = optimize.minimize(q_learning_nll, [0.5, 3], data, bounds=bounds, tol=1e-13)
        ours = np.array([fit.estimates[x][subject] for x in ("alpha", "beta")])
        close(ours, peer.x, 1e-4)
        close(fit.objective[subject], peer.fun, 1e-9)
        steps = 1e-4 * np.eye(2)
        hessian = [
            [
                sum(i * j * q_learning_nll(ours + i * a + j * b, *data) for i, j in SIGNS) / 4e-8
                for a in steps
            ]
            for b in steps
        ]
        errors = [fit.standard_errors[x][subject] for x in ("alpha", "beta")]
        close(errors, np.sqrt(np.diag(np.linalg.inv(hessian))), 1e-4)


@pytest.mark.parametrize("columns", [4, 150])
def test_regressors_of_very_different_sizes(columns):
    rng = np.random.default_rng(0)
    sizes = np.logspace(-6, 6, 4) if columns == 4 else np.logspace(-2, 2, columns)
    plain = rng.normal(size=(400, columns)) + (columns == 4)
    y = plain @ rng.normal(size=columns) + rng.normal(size=400)
    fit = fitted(regression(columns), {"x": plain * sizes, "y": y})
    assert fit.converged
    close(
        fit.estimates["w"][0] * sizes,
        np.linalg.lstsq(plain, y)[0],
        atol=1e-4 * (columns > 4) + 1e-9,
    )
    close(fit.standard_errors["w"][0] * sizes, np.diag(np.linalg.inv(plain.T @ plain)) ** 0.5)


@pytest.mark.parametrize("columns", [12, 120])
def test_weights_at_bounds_are_exact_and_have_no_errors(columns):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, columns)) + 0.5
    y = x @ rng.normal(0.2, 1, columns)
    fit = fitted(regression(columns, 0.5, (0, 1)), {"x": x, "y": y})
    peer = optimize.lsq_linear(x, y, (0, 1), "bvls", tol=1e-14)
    free, errors = peer.active_mask == 0, np.full(columns, np.nan)
    errors[free] = np.diag(np.linalg.inv(x[:, free].T @ x[:, free])) ** 0.5
    assert fit.converged and 0 < free.sum() < columns
    close(fit.estimates["w"][0], peer.x, atol=1e-6)
    close(fit.standard_errors["w"][0], errors)


def test_a_curved_valley_that_ends_on_a_bound():
    def rosenbrock(w):
        return 100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2

    start = np.array([-1.2, 0.5, -1.2, 0.5, 0.0])
    close(fitted(of_weights(rosenbrock, start)).estimates["w"], 1, 1e-8)
    peer = optimize.minimize(
        optimize.rosen, start, jac=optimize.rosen_der, bounds=[(-2, 0.7)] * 5, tol=1e-15
    )
    close(fitted(of_weights(rosenbrock, start, (-2, 0.7))).estimates["w"][0], peer.x, atol=1e-6)


@pytest.mark.parametrize("start", [0.0, 0.5, 1.0])
def test_an_objective_that_is_not_finite_on_its_bounds(start):
    net = gx.Composition(dtype="float64")
    y, p = net.input("y", ()), net.parameter("p", start, bounds=(0, 1))
    other = net.parameter("other", 0.0)
    net.node("nll", (other - 2) ** 2 / 2 - y * gx.log(p) - (1 - y) * gx.log(1 - p))
    means = np.array([0, 0.001, 0.5, 0.999, 1])
    fit = fitted(net, gx.each([1.0 * (np.arange(1000) < 1000 * x) for x in means]))
    assert fit.converged.all()
    close(fit.estimates["p"], means, atol=1e-10)
    close(fit.estimates["other"], 2)
    variances = np.where(means % 1, means * (1 - means), np.nan) / 1000
    close(fit.standard_errors["p"], np.sqrt(variances), 1e-6)


def test_a_start_with_no_finite_objective_gives_way():
    fit = fitted(of_weights(lambda w: w - 2 * gx.log(w), -1.0))
    close([fit.estimates["w"], fit.standard_errors["w"]], [[2], [np.sqrt(2)]])


def test_restarts_find_the_lowest_of_many_minima():
    net = of_weights(lambda w: w**2 / 20 - gx.cos(2 * w), 6.0, (-8, 8))
    assert fitted(net).estimates["w"] > 5
    close(fitted(net, restarts=20).estimates["w"], 0, atol=1e-9)


def test_a_start_on_a_saddle_is_left():
    fit = fitted(of_weights(lambda w: (w[0] * w[1] - 4) ** 2 + (w[0] - w[1]) ** 2, np.zeros(2)))
    close(abs(fit.estimates["w"]), 2)


def test_a_kink_is_a_minimum():
    net, x = gx.Composition(dtype="float64"), np.random.default_rng(0).normal(size=(3, 21))
    net.node("nll", abs(net.input("x", ()) - net.parameter("w", 3.0)))
    close(fitted(net, gx.each(x)).estimates["w"], np.median(x, axis=1), atol=1e-8)


@pytest.mark.parametrize(
    ("function", "bounds"),
    [
        (lambda w: -w, None),
        (lambda w: -gx.log(w), None),
        (gx.log, (0, 2)),
        (lambda w: gx.where(w < 2, -w, np.nan), None),
        (lambda w: w - 2 * gx.stop_gradient(w), None),
    ],
)
def test_what_has_no_minimum_does_not_converge(function, bounds):
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not fitted(of_weights(function, 1.0, bounds)).converged


def test_flat_directions_spoil_only_their_own_errors():
    net, rng = gx.Composition(dtype="float64"), np.random.default_rng(0)
    a, b, c, d, slope, _ = (net.parameter(x, 0.7) for x in ("a", "b", "c", "d", "slope", "unused"))
    x, idle = net.input("x", 3), net.parameter("idle", 0.3)
    mean = (a + b) * x[0] + c * d * x[1] + slope * x[2] + gx.softmax(x + idle)[0]
    net.node("nll", (net.input("y", ()) - mean) ** 2 / 2)
    xs = rng.normal(size=(50, 3)) + 1
    y = xs @ [1, 2, 3] + rng.normal(size=50)
    fit = fitted(net, {"x": xs, "y": y + special.softmax(xs, axis=1)[:, 0]}, restarts=3)
    errors = {name: x[0] for name, x in fit.standard_errors.items()}
    close(fit.estimates["slope"], np.linalg.lstsq(xs, y)[0][2])
    close(errors.pop("slope"), np.linalg.inv(xs.T @ xs)[2, 2] ** 0.5)
    assert len(errors) == 6 and np.isnan([*errors.values()]).all()
    assert fit.estimates["unused"] == 0.7
    close(fit.aic, 2 * fit.objective + 2 * 6)


def test_classes_that_are_separated_leave_the_slope_open():
    net, x = gx.Composition(dtype="float64"), np.array([1.0, 2.0, 0.5])
    net.node("nll", -gx.log_sigmoid(net.parameter("w", 0.0) * net.input("x", ())))
    assert np.isnan(fitted(net, x).standard_errors["w"])


def test_a_prior_counts_once_for_each_group(mode):
    net, samples = gx.Composition(dtype="float64"), [np.arange(3.0), np.arange(10.0)]
    net.node("nll", -gx.stats.norm.logpdf(net.input("x", ()), net.parameter("mean", 0.0)))
    fit = fitted(
        net,
        gx.each(samples),
        log_prior=lambda p: gx.stats.norm.logpdf(p["mean"], 2, 0.5),
        execution_mode=mode,
    )
    mean = np.array([(x.sum() + 8) / (len(x) + 4) for x in samples])
    nll = np.array([-stats.norm.logpdf(x, m).sum() for x, m in zip(samples, mean, strict=True)])
    close(fit.estimates["mean"], mean)
    close(fit.standard_errors["mean"], np.array([7, 14]) ** -0.5)
    close(fit.objective, nll - stats.norm.logpdf(mean, 2, 0.5))
    close([fit.aic, fit.bic], [2 * nll + 2, 2 * nll + np.log([3, 10])])


def test_a_net_with_many_weights():
    net, x = gx.Composition(), np.random.default_rng(0).uniform(-1, 1, (60, 2))
    hidden = gx.tanh(net.add("fc", gx.nn.Linear(2, 30))(net.input("x", 2)))
    output = net.add("out", gx.nn.Linear(30, 1))(hidden)[0]
    net.node("nll", 50 * (output - net.input("y", ())) ** 2)
    data = {"x": x, "y": np.sin(2 * x[:, 0]) * x[:, 1]}
    fit = fitted(net, data, log_prior=lambda p: -sum(gx.sum(w**2) for w in p.values()) / 2)
    best = fit.population[0]
    _, slopes = best.gradients(data, minimize="nll", reduction="sum", execution_mode="numpy")
    for name, weight in best.state_dict().items():
        close(slopes[name], -weight, atol=0.01)


@pytest.mark.parametrize(
    ("function", "start", "bounds"),
    [
        (lambda w: (w - 3) ** 2 + 1, 1e-30, None),
        (lambda w: (w**2 - 9) ** 2, 0.0, (0, 5)),
        (lambda w: 1e9 + (w - 3) ** 2 + (w - 3) ** 4, 0.0, None),
        (lambda w: 1e-20 * (1 + (w - 3) ** 2), 0.0, None),
    ],
)
def test_starts_and_scales_that_mislead(function, start, bounds):
    close(fitted(of_weights(function, start, bounds)).estimates["w"], 3, 1e-6)


def test_regressors_that_are_nearly_collinear_keep_their_errors():
    x, y = np.vander(np.arange(1990.0, 2021), 3), np.random.default_rng(0).normal(size=31)
    errors = np.linalg.norm(np.linalg.inv(np.linalg.qr(x).R), axis=1)
    close(fitted(regression(3), {"x": x, "y": y}).standard_errors["w"][0], errors, 1e-3)


def test_weights_that_fail_a_check_are_avoided(mode):
    net = of_weights(lambda w: (w - gx.asarray([2.5, 2.5, 2.5])[gx.astype(w, int)]) ** 2, 0.5)
    close(fitted(net, restarts=8, execution_mode=mode).estimates["w"], 2.5)


def test_hessians_pass_through_loops_and_branches(mode):
    net = gx.Composition(dtype="float64")
    rate, steps, y = net.parameter("rate", 0.5), net.input("steps", (), "int64"), net.input("y", ())
    power, _ = gx.while_loop(lambda x: True, lambda x: x * rate, 1.0, max_steps=steps)
    net.node("nll", gx.cond(gx.isnan(y), lambda: 0.0, lambda: (power - y) ** 2 / 2))
    counts = np.arange(1, 5)
    data = {"steps": [*counts, 2], "y": [*0.8**counts, np.nan]}
    fit = fitted(net, data, execution_mode=mode)
    close(fit.estimates["rate"], 0.8)
    close(fit.standard_errors["rate"], 1 / np.linalg.norm(counts * 0.8 ** (counts - 1)))
