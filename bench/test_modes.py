"""What batching gains in each mode, and imported models beside PsyNeuLink."""

import importlib
from functools import partial

import numpy as np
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


def psyneulink_seconds(name):
    pair = getattr(importlib.import_module("psyneulink_peer"), name)()
    np.testing.assert_allclose(pair.graphc(), pair.psyneulink(), rtol=1e-6, atol=1e-9)
    return [least_time(job, rounds=3) for job in pair]


@pytest.mark.parametrize(("name", "its_mode", "aim"), [("xor", "LLVM", 20), ("mlp", "PyTorch", 15)])
def test_psyneulink(report, name, its_mode, aim):
    theirs, ours = isolated(psyneulink_seconds, name)
    row = {"model": name, "its mode": its_mode, "PsyNeuLink, ms": 1e3 * theirs}
    row |= {"LLVM mode, ms": 1e3 * ours, "ratio": theirs / ours, "aim": aim}
    report("Imported from PsyNeuLink, float64", row)
