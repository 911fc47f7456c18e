"""Derivatives inside the loss, beside JAX."""

import math
import statistics
import time

import pytest
from contenders import ROUNDS, SETTLE_SECONDS, isolated, timed
from jobs.pinn import Work

AIMS = {(20, 20, 20): 3, (8, 8): 1.8, (32, 32, 32): 1.8, (50, 50, 50, 50): 1.8, (128, 128): 1.8}
"""Speed over JAX's, by the widths of the hidden layers."""


def seconds(hidden):
    """graphc's and JAX's, which take turns."""
    work = Work(hidden=hidden)
    calls = {work.graphc("llvm"): [], work.jax(): []}
    for _ in range(1 + ROUNDS):
        for job, done in calls.items():
            time.sleep(SETTLE_SECONDS)
            done.append(timed(job))
    for (_, ours), (_, theirs) in zip(*(done[:2] for done in calls.values()), strict=True):
        assert math.isclose(ours, theirs, rel_tol=0.02)
    return [statistics.median(taken for taken, _ in done[1:]) for done in calls.values()]


@pytest.mark.parametrize("hidden", AIMS, ids=str)
def test_physics_informed_net(claim, hidden):
    ours, theirs = isolated(seconds, hidden)
    widths = ", ".join(map(str, hidden))
    claim(f"`pinn` at widths {widths}: speed over JAX's", theirs / ours, at_least=AIMS[hidden])
