"""Q-learning, fitted to 100 subjects from 5 starts, beside SciPy's L-BFGS-B on Numba."""

import math
import statistics
import time

import numba
import numpy as np
from contenders import ROUNDS, SETTLE_SECONDS, isolated, timed
from scipy.optimize import minimize

import graphc as gx
from examples import q_learning

SUBJECTS, TRIALS, RESTARTS = 100, 200, 5
BOUNDS = np.array([(0, 1), (0, 20)])


@numba.njit
def nll(weights, choices, rewards):
    (alpha, beta), values, total = weights, np.zeros(2), 0.0
    for choice, reward in zip(choices, rewards):  # noqa: B905
        total += math.log1p(math.exp(beta * (values[1 - choice] - values[choice])))
        values[choice] += alpha * (reward - values[choice])
    return total


def with_scipy(trials):
    """Each subject's least objective. It takes no standard errors."""
    starts = [(0.5, 3), *np.random.default_rng(0).uniform(*BOUNDS.T, (RESTARTS - 1, 2))]
    found = []
    for _, rows in trials.groupby("subject"):
        data = rows.choice.to_numpy(), rows.reward.to_numpy()
        found.append(min(minimize(nll, x, data, "L-BFGS-B", bounds=BOUNDS).fun for x in starts))
    return np.array(found)


def seconds():
    """graphc's and SciPy's, which take turns."""
    net, (trials, _) = q_learning.build(), q_learning.simulate(SUBJECTS, TRIALS)
    options = {"minimize": "nll", "by": "subject", "restarts": RESTARTS, "progress": False}
    calls = {lambda: gx.fit(net, trials, **options).objective: [], lambda: with_scipy(trials): []}
    for _ in range(1 + ROUNDS):
        for job, done in calls.items():
            time.sleep(SETTLE_SECONDS)
            done.append(timed(job))
    ours, theirs = (done[0][1] for done in calls.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    return [statistics.median(taken for taken, _ in done[1:]) for done in calls.values()]


def test_q_learning(claim):
    ours, theirs = isolated(seconds)
    claim("`fit` of Q-learning: speed over SciPy's L-BFGS-B on Numba", theirs / ours, at_least=5)
