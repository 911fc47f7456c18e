"""Noisy loops that run to a threshold, beside Numba."""

import math
import statistics
import time
from functools import partial

import pytest
from contenders import ROUNDS, SETTLE_SECONDS, isolated, timed
from jobs.ddm import Accumulators, Work

AIMS = {
    "`ddm`": (Work, 2),
    "`ddm` with 10,000 trials and a leak": (partial(Work, 10_000, leak=0.5), 1.2),
    "`ddm` at a threshold of 0.2": (partial(Work, threshold=0.2), 1.2),
    "`ddm` in float64": (partial(Work, dtype="float64"), 1.2),
    "2 competing accumulators": (partial(Accumulators, 2), 1.2),
    "8 competing accumulators": (partial(Accumulators, 8), 1.2),
}
"""Each workload, and the speed over Numba's that it is to have."""


def seconds(name):
    """graphc's and Numba's, which take turns. Each has its own noise, so only means agree."""
    work = AIMS[name][0]()
    calls = {work.graphc("llvm"): [], work.numba(): []}
    for _ in range(1 + ROUNDS):
        for job, done in calls.items():
            time.sleep(SETTLE_SECONDS)
            done.append(timed(job))
    ours, theirs = (statistics.mean(mean for _, mean in done) for done in calls.values())
    assert math.isclose(ours, theirs, rel_tol=0.02)
    return [statistics.median(taken for taken, _ in done[1:]) for done in calls.values()]


@pytest.mark.parametrize("name", AIMS)
def test_simulation(claim, name):
    ours, theirs = isolated(seconds, name)
    bar = ("ddm", "Numba") if name == "`ddm`" else None
    claim(f"{name}: speed over Numba's", theirs / ours, at_least=AIMS[name][1], bar=bar)
