"""Runs each contender in a process of its own, in turns, so that a noisy spell hits them all."""

from __future__ import annotations

import importlib
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CONTENDERS = {
    "llvm": ("with_graphc", {"mode": "llvm"}),
    "torch mode": ("with_graphc", {"mode": "torch"}),
    "torch-eager mode": ("with_graphc", {"mode": "torch-eager"}),
    "numpy mode": ("with_graphc", {"mode": "numpy"}),
    "JAX": ("with_jax", {}),
    "PyTorch": ("with_torch", {"compiled": False, "threads": CORES}),
    "PyTorch, 1 thread": ("with_torch", {"compiled": False, "threads": 1}),
    "torch.compile": ("with_torch", {"compiled": True, "threads": CORES}),
    "torch mode, GPU": ("with_graphc", {"mode": "torch", "device": "cuda"}),
    "PyTorch, GPU": ("with_torch", {"compiled": False, "threads": CORES, "device": "cuda"}),
    "torch.compile, GPU": ("with_torch", {"compiled": True, "threads": CORES, "device": "cuda"}),
    "CUDA graph": ("with_cuda_graph", {}),
}
ROUNDS = 7
SECONDS_EACH = 2.5
"""A slow contender sits out the later rounds once its warm calls have taken this long."""
SETTLE_SECONDS = 0.1  # lets the last contender's threads stop spinning

_job = None


def new_process(**environment):
    """An executor whose one process is fresh, with these environment variables."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_environment, (environment,))


def _set_environment(environment):
    os.environ.update(environment)


def isolated(function, *arguments, **environment):
    """The result of a call in a fresh process."""
    with new_process(**environment) as process:
        return process.submit(function, *arguments).result()


def build(contender, make):
    module, options = CONTENDERS[contender]
    return importlib.import_module(module).build(make(), **options)


def timed(job):
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def least_time(job, rounds=5):
    """The quickest of several warm calls."""
    job()
    return min(timed(job)[0] for _ in range(rounds))


def speed_over(ours, *peers):
    """Of one job over the quickest of some others. All take turns in this process."""
    calls = {job: [] for job in (ours, *peers)}
    for _ in range(1 + ROUNDS):
        for job, done in calls.items():
            time.sleep(SETTLE_SECONDS)
            done.append(timed(job))
    for done in calls.values():
        for (_, own), (_, theirs) in zip(calls[ours][:2], done, strict=False):
            assert math.isclose(own, theirs, rel_tol=0.02)
    own, *theirs = (statistics.median(taken for taken, _ in done[1:]) for done in calls.values())
    return min(theirs) / own


def speed_over_jax(work):
    """Of one of the `jobs` in LLVM mode."""
    return speed_over(work.graphc("llvm"), work.jax())


def speed_over_torch(work, mode, peers, **options):
    """Of one of the `jobs`, over the quickest of `peers`, which are arguments of `work.torch`."""
    return speed_over(work.graphc(mode, **options), *(work.torch(*peer) for peer in peers))


def _prepare(contender, make):
    global _job
    _job = build(contender, make)
    return _job is not None


def _call():
    return timed(_job)


class Times(NamedTuple):
    first: float
    warm: float
    """The median of the later calls."""


def race(benchmark, make, contenders):
    """Times for each contender that can do the work. pytest-benchmark records the first one's.

    LLVM mode and Inductor start from empty caches.
    """
    with ExitStack() as stack:
        processes = {}
        for name in contenders:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            caches = {"GRAPHC_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
            process = stack.enter_context(new_process(**caches))
            if process.submit(_prepare, name, make).result():
                processes[name] = process
        calls = {name: [] for name in processes}
        ours, *others = processes

        def take_turn(name):
            calls[name].append(processes[name].submit(_call).result())

        def others_go():
            for name in others:
                if sum(seconds for seconds, _ in calls[name][1:]) < SECONDS_EACH:
                    time.sleep(SETTLE_SECONDS)
                    take_turn(name)
            time.sleep(SETTLE_SECONDS)

        benchmark.pedantic(lambda: take_turn(ours), setup=others_go, rounds=ROUNDS, warmup_rounds=1)

    for call in (0, 1):  # the second call shows that the first one's learning was kept
        results = {name: done[call][1] for name, done in calls.items()}
        agree = all(math.isclose(x, results[ours], rel_tol=0.02) for x in results.values())
        assert agree, f"the contenders disagree on call {call + 1}: {results}"
    return {
        name: Times(done[0][0], statistics.median(seconds for seconds, _ in done[1:]))
        for name, done in calls.items()
    }
