"""How time and memory grow, and what start-up, threads and watching cost. All in LLVM mode."""

import subprocess
import sys
from contextlib import contextmanager

import measures
import numpy as np
import pytest
from contenders import CORES, isolated, timed
from workloads import WORKLOADS


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))


def test_one_long_sequence_among_short_ones(claim):
    groups = [10_000], [10] * 999, [10_000] + [10] * 999
    long, short, mixed = (isolated(measures.recurrent_cost, lengths) for lengths in groups)
    for i, what in enumerate(["time", "memory"]):
        text = f"one sequence of 10,000 among 999 of 10, over the groups apart: {what}"
        claim(text, mixed[i] / (long[i] + short[i]), at_most=3)


def test_compile_time(claim, tmp_path):
    def seconds(make, size):
        cache = str(tmp_path / f"{make.__name__}{size}")
        return isolated(measures.compile_seconds, make, size, GRAPHC_CACHE_DIR=cache)

    short, long = (seconds(measures.recurrent_step, [length]) for length in (10, 10_000))
    claim("compile time, length 10,000 over length 10", long / short, at_most=1.5)
    shallow, deep = (seconds(measures.deep_step, layers) for layers in (30, 300))
    claim("compile time, 300 layers over 30", deep / shallow, at_most=12)
    few, many = (seconds(measures.written_out_sum, terms) for terms in (151, 601))
    claim("compile time, a sum written out in 601 terms over 151", many / few, at_most=5)


def test_retaining(claim):
    nothing, losses, outputs = isolated(measures.retention_seconds)
    claim("XOR time, every loss retained over nothing", losses / nothing, at_most=1.1)
    claim("XOR time, every output retained over nothing", outputs / nothing, at_most=1.3)
    few, many = (isolated(measures.resident_after_learning, epochs) for epochs in (100, 1000))
    claim("XOR memory with nothing retained, 20 million steps over 2", many / few, at_most=1.05)


def test_voxels_memory(claim):
    isolated(measures.step_memory, "llvm")  # fills the cache, as compiling is no part of a step
    ours, theirs = (isolated(measures.step_memory, name) for name in ("llvm", "PyTorch"))
    claim("voxels peak memory, over flat PyTorch's", ours / theirs, at_most=0.5)


def test_ten_times_the_examples(claim):
    few, many = (isolated(measures.run_cost, count) for count in (30_000, 300_000))
    claim("`run` on a memory map, ten times the examples: time", many[0] / few[0], at_most=12)
    claim("the same: memory beyond the outputs", many[1] / few[1], at_most=1.5)
    few, many = (isolated(measures.learn_cost, count) for count in (50_000, 500_000))
    claim("shuffled `learn`, ten times the examples: time", many[0] / few[0], at_most=12)
    claim("the same: memory", many[1] / few[1], at_most=12)


def in_turns(seconds, settings, rounds):
    """The least time for each setting. They alternate, so that a noisy spell hits them all."""
    return np.min([[seconds(setting) for setting in settings] for _ in range(rounds)], axis=0)


def test_import(claim):
    def seconds(code):
        return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))[0]

    bare, numpy, ours = in_turns(seconds, ["pass", "import numpy", "import graphc"], 15)
    claim("`import graphc` over `import numpy`", (ours - bare) / (numpy - bare), at_most=3)


@contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_threads(claim):
    def ratio(make, *counts):
        def seconds(threads):
            return isolated(measures.workload_seconds, make, GRAPHC_NUM_THREADS=str(threads))

        return np.divide(*in_turns(seconds, counts, 3))

    gain = ratio(WORKLOADS["mlp-wide"], 1, 2)
    claim("mlp-wide time, one thread over two", gain, at_least=1.6)
    crowded = ratio(WORKLOADS["mlp"], 4 * CORES, 1)
    claim("mlp time, four threads a core over one thread", crowded, at_most=1.5)
    with busy_process():
        disturbed = ratio(WORKLOADS["mlp"], CORES, 1)
    claim("mlp time beside a busy process, every core over one thread", disturbed, at_most=1.5)


def test_ctrl_c(claim):
    claim(
        "the longest wait for Ctrl-C, in seconds", isolated(measures.interrupt_seconds), at_most=1
    )


def test_subnormals(claim):
    decaying, steady = (isolated(measures.decay_seconds, rate) for rate in (0.99, 1.0))
    claim("20,000 steps of h = 0.99h over h = 1.0h", decaying / steady, at_most=2)


def test_dropped_models(claim):
    early, late = isolated(measures.resident_after_models, (100, 300))
    claim("memory after dropping 300 models, over that after 100", late / early, at_most=1.1)
