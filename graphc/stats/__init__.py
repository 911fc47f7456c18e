"""Differentiable log-densities, with the names and arguments of `scipy.stats`."""

from graphc.stats.continuous import beta, expon, gamma, lognorm, multivariate_normal, norm, t
from graphc.stats.diffusion import wiener
from graphc.stats.discrete import bernoulli, binom, poisson

__all__ = [
    "bernoulli",
    "beta",
    "binom",
    "expon",
    "gamma",
    "lognorm",
    "multivariate_normal",
    "norm",
    "poisson",
    "t",
    "wiener",
]
