"""Distributions of counts."""

from __future__ import annotations

import math

from graphc.ops import lgamma
from graphc.stats.distributions import Discrete
from graphc.stats.support import Support, is_count
from graphc.value import Value, ValueLike


@Discrete
def bernoulli(k: ValueLike, p: ValueLike, loc: ValueLike = 0) -> Value:
    """1 with the probability `p`, and otherwise 0."""
    support = Support(k, p, loc)
    k, p, loc = support.arguments
    k = support.count(k - loc, 1)
    return support.result(_trials(support, k, 1 - k, p))


@Discrete
def binom(k: ValueLike, n: ValueLike, p: ValueLike, loc: ValueLike = 0) -> Value:
    """The successes among `n` trials, each of which succeeds with the probability `p`."""
    support = Support(k, n, p, loc, is_wide=True)
    k, n, p, loc = support.arguments
    n = support.valid(n, is_count(n), 0)
    k = support.count(k - loc, n)
    orders = lgamma(n + 1) - (lgamma(k + 1) + lgamma(n - k + 1))
    return support.result(orders + _trials(support, k, n - k, p))


@Discrete
def poisson(k: ValueLike, mu: ValueLike, loc: ValueLike = 0) -> Value:
    """The number of independent events, of which `mu` are expected."""
    support = Support(k, mu, loc, is_wide=True)
    k, mu, loc = support.arguments
    k, mu = support.count(k - loc), support.valid(mu, (mu >= 0) & (mu < math.inf), 1)
    return support.result(support.log_power(mu, k) - lgamma(k + 1) - mu)


def _trials(support: Support, successes: Value, failures: Value, p: Value) -> Value:
    p = support.valid(p, (p >= 0) & (p <= 1), 0.5)
    return support.log_power(p, successes) + support.log_power_of_rest(p, failures)
