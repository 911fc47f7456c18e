"""Random learners, fitted to random tables, stand where the same formula in NumPy has a minimum."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import graphc as gx

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LINKS = [
    lambda xp, z: z,
    lambda xp, z: xp.tanh(z),
    lambda xp, z: xp.log1p(xp.exp(z)),
    lambda xp, z: z + xp.sin(z) / 2,
]
BOUNDS = [(-np.inf, np.inf), (0, np.inf), (-np.inf, 0.2), (-0.3, 0.4)]


def random_trial(rng):
    """From `gx` or `np`, the weights, a carry and a row: the next carry and the row's term."""
    inner, outer = rng.choice(LINKS, 2)

    def trial(xp, w, carry, x, y):
        guess = outer(xp, w[0] * x + w[1] + carry)
        new = carry / 2 + inner(xp, w[2] * xp.tanh(y - guess)) / 2
        return xp.where(xp.isnan(y), carry, new), xp.where(xp.isnan(y), 0, (y - guess) ** 2 / 2)

    return trial


def random_table(rng):
    size = rng.integers(30, 60)
    columns = {"id": rng.choice([*"cab"], size), "block": rng.integers(2, size=size)}
    y = np.where(rng.random(size) < 0.15, np.nan, rng.normal(0.3, 0.5, size))
    return pd.DataFrame(columns | {"x": rng.normal(size=size), "y": y}, rng.integers(9, size=size))


def check(seed, mode):
    rng = np.random.default_rng(seed)
    trial, table, bounds = random_trial(rng), random_table(rng), rng.choice(BOUNDS, 3)
    net = gx.Composition(dtype="float64")
    w = net.parameter("w", np.full(3, 0.1), bounds=bounds.T)
    rows = net.input("x", "trial"), net.input("y", "trial")
    net.node("nll", gx.scan(lambda carry, row: trial(gx, w, carry, *row), 0.0, rows)[1])
    options = {"by": "id", "sequence": "block", "restarts": 2, "execution_mode": mode}
    fit = gx.fit(net, table, minimize="nll", log_prior=lambda p: -(p["w"] ** 2) / 2, **options)

    def objective(w, blocks):
        total = w @ w / 2
        for block in blocks:
            carry = 0.0
            for row in block:
                carry, term = trial(np, w, carry, *row)
                total += term
        return total

    for group, (_, own) in enumerate(table.groupby("id")):
        blocks = [block[["x", "y"]].to_numpy() for _, block in own.groupby("block")]
        ours = fit.estimates["w"][group]
        peer = optimize.minimize(objective, ours, (blocks,), bounds=bounds, tol=1e-12)
        np.testing.assert_allclose(fit.objective[group], [objective(ours, blocks), peer.fun], 1e-9)
        is_on_bound = (ours[:, None] == bounds).any(axis=1)
        assert (np.isnan(fit.standard_errors["w"][group]) == is_on_bound).all()


@pytest.mark.parametrize(("seed", "mode"), [(0, "llvm"), (1, "numpy"), (2, "numpy")])
def test_scipy_finds_nothing_lower_nearby(seed, mode):
    check(seed, mode)
