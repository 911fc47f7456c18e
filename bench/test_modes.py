"""What batching gains in each mode, and imported models beside PsyNeuLink."""

from functools import partial

import pytest
from contenders import build, isolated, least_time
from workloads import mlp

EXAMPLES = 640


def seconds_per_example(contender, minibatch):
    job = build(contender, partial(mlp, "learn", EXAMPLES, minibatch=minibatch))
    return least_time(job, rounds=3) / EXAMPLES


@pytest.mark.parametrize("contender", ["llvm", "torch mode", "torch-eager mode", "numpy mode"])
def test_minibatch_32_beside_1(report, contender):
    single, batched = (isolated(seconds_per_example, contender, size) for size in (1, 32))
    row = {"minibatch 1, µs": 1e6 * single, "minibatch 32, µs": 1e6 * batched}
    report("Per example, on 784-256-10", {"mode": contender, **row, "ratio": single / batched})
