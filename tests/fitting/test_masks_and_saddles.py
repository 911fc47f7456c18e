"""Skipped trials fit as if they were not there, and no search ends on a saddle."""

import numpy as np
import pytest
from scipy import optimize, stats

import graphc as gx
from tests.fitting.test_optima import close, fitted, of_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RNG = np.random.default_rng(0)


def assert_least_squares(fit, design, targets, group=0):
    """For a node of half the squared errors."""
    assert fit.converged[group]
    close(fit.estimates["w"][group], np.linalg.lstsq(design, targets)[0], 1e-7)
    close(fit.standard_errors["w"][group] ** 2, np.linalg.inv(design.T @ design).diagonal(), 1e-7)


def test_a_masked_log_of_0(mode):
    """A missed trial has a time of 0."""
    net, times = gx.Composition(dtype="float64"), np.array([0.5, 0, 1.5, 0.8, 0, 2.0])
    rt, rate = net.input("rt", ()), net.parameter("rate", 1.0, bounds=(0, None))
    net.node("nll", gx.where(rt > 0, gx.log(rate * rt) ** 2 / 2, 0))
    fit = fitted(net, gx.each([times, times[times > 0]]), execution_mode=mode)
    expected = 1 / stats.gmean(times[times > 0])
    close(fit.estimates["rate"], expected, 1e-8)
    close(fit.standard_errors["rate"], expected / 2, 1e-7)


def test_a_nan_that_passes_through_a_carry(mode):
    """Each time is predicted from the one before, unless either was missed."""
    net, times = gx.Composition(dtype="float64"), RNG.random((2, 12))
    times[0, [3, 4, 8]] = np.nan
    w = net.parameter("w", [0.5, 0.5])

    def trial(guess, rt):
        error = rt - guess
        return w[0] * rt + w[1], gx.where(gx.isnan(error), 0, error**2 / 2)

    net.node("nll", gx.scan(trial, np.nan, net.input("rt", "trial"))[1])
    fit = fitted(net, gx.each([[x] for x in times]), execution_mode=mode)
    for group, x in enumerate(times):
        kept = ~np.isnan(x[1:] + x[:-1])
        assert_least_squares(fit, np.c_[x[:-1], np.ones(11)][kept], x[1:][kept], group)


def test_a_nan_in_a_product_or_in_a_state():
    net, x = gx.Composition(dtype="float64"), RNG.random((12, 2))
    x[[2, 7], [0, 1]] = np.nan
    given, last = net.input("x", 2), net.state("last", np.full(2, np.nan))
    net.update(last, lambda _, x: x, given)
    error = given[0] - net.parameter("w", [0.5, 0.5]) @ last
    net.node("nll", gx.where(gx.isnan(error), 0, error**2 / 2))
    kept = ~np.isnan(x[1:, 0] + x[:-1].sum(1))
    assert_least_squares(fitted(net, x), x[:-1][kept], x[1:, 0][kept])


def test_a_mask_that_only_later_weights_need():
    def nll(w):
        return gx.where(w > 1, gx.sqrt(w - 1) ** 3, 0) + (w + 2) ** 2

    close(fitted(of_weights(nll, 5.0)).estimates["w"], -2)


def test_a_mask_that_only_the_hessian_needs():
    def nll(w):
        return gx.where(np.arange(2) > 0, (w * np.arange(2)) ** 1.5 - 3 * w, 0)

    fit = fitted(of_weights(nll, 1.0))
    close([fit.estimates["w"], fit.standard_errors["w"] ** -2], [[4], [0.75 / 2]])


def test_a_slope_that_is_0_on_a_bound_is_no_mask():
    """At a share of 0, the share's log has an infinite slope and no weight in the sum."""
    net, x = gx.Composition(dtype="float64"), np.array([0.1, -0.4, np.nan, 0.3, 4.0, 0.6, -0.2])
    given, share = net.input("x", ()), net.parameter("share", 0.0, bounds=(0, 1))
    parts = gx.log(share) - 2, gx.log1p(-share) - (given - net.parameter("mean", 0.0)) ** 2
    net.node("nll", gx.where(gx.isnan(given), 0, -gx.logaddexp(*parts)))
    peer = optimize.minimize(
        lambda p: -np.nansum(np.log(p[0] * np.exp(-2) + (1 - p[0]) * np.exp(-((x - p[1]) ** 2)))),
        [0.2, 0],
        method="Nelder-Mead",
        tol=1e-12,
    )
    fit = fitted(net, x)
    close([fit.estimates["share"][0], fit.estimates["mean"][0]], peer.x, 1e-6)


@pytest.mark.parametrize(("factors", "size"), [(2, 20), (3, 1), (2, 60), (3, 40), (2, 2100)])
@pytest.mark.parametrize("start", [0.0, [1.0, -1.0, 0.0]])
def test_a_start_that_leads_to_a_saddle(factors, size, start):
    def nll(w):
        return (w[0] * w[1] * (w[2] if factors == 3 else 1) - 1) ** 2 + 1

    first = np.broadcast_to(start, (size, 3)).T[:factors]
    fit = fitted(of_weights(nll, first))
    close(fit.objective, size)
    assert fit.converged


def test_a_weight_without_effect_keeps_its_value_beside_a_saddle():
    fit = fitted(of_weights(lambda w: (w[0] * w[1] * w[2] - 1) ** 2, [0, 0, 0, 7.0]))
    assert fit.objective < 1e-12 and fit.estimates["w"][0, 3] == 7
