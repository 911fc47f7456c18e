"""Noisy evidence that runs to a threshold in steps of a millisecond. Jobs give the mean time."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from contenders import CORES
from workloads import Job

DT, MOST = 0.001, 10_000


def _on_all_cores(simulate: Callable, inputs: np.ndarray) -> Job:
    """A thread a core, each with NumPy's ziggurat generator."""
    import numba

    compiled = numba.njit(nogil=True, fastmath=True)(simulate)
    pool, parts = ThreadPoolExecutor(CORES), np.array_split(inputs, CORES)
    rngs = [np.random.Generator(np.random.SFC64(i)) for i in range(CORES)]
    return lambda: float(np.concatenate(list(pool.map(compiled, parts, rngs))).mean())


@dataclass
class Work:
    """Drift-diffusion trials."""

    trials: int = 100_000
    threshold: float = 1.0
    leak: float = 0.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self.drifts = np.random.default_rng(6).uniform(-2, 2, self.trials).astype(self.dtype)

    def graphc(self, mode: str) -> Job:
        import graphc as gx

        net = gx.Composition(dtype=self.dtype)
        drift, keep = net.input("drift", ()), 1 - self.leak * DT
        evidence, steps = gx.while_loop(
            lambda x: abs(x) < self.threshold,
            lambda x: keep * x + DT * drift + DT**0.5 * gx.random.normal(),
            0.0,
            max_steps=MOST,
        )
        net.node("choice", evidence > 0)
        net.node("time", DT * steps)
        options = {"progress": False, "execution_mode": mode}
        return lambda: float(net.run(self.drifts, **options)["time"].mean())

    def numba(self) -> Job:
        threshold, keep = self.threshold, 1 - self.leak * DT

        def simulate(drifts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            times = np.empty(len(drifts))
            for i, drift in enumerate(drifts):
                x, steps = 0.0, 0
                while abs(x) < threshold and steps < MOST:
                    x, steps = keep * x + DT * drift + DT**0.5 * rng.standard_normal(), steps + 1
                times[i] = DT * steps
            return times

        return _on_all_cores(simulate, self.drifts)


@dataclass
class Accumulators:
    """Trials of a leaky competing accumulator."""

    units: int
    trials: int = 40_000

    def __post_init__(self) -> None:
        self.inputs = np.random.default_rng(6).random((self.trials, self.units), np.float32)
        self.weights = np.float32(0.1 * np.eye(self.units) - 0.2)

    def graphc(self, mode: str) -> Job:
        import graphc as gx

        net = gx.Composition()
        x, weights = net.input("x", self.units), net.parameter("weights", self.weights)
        levels, steps = gx.while_loop(
            lambda a: gx.max(a) < 1,
            lambda a: gx.relu(a + DT * (x + a @ weights) + DT**0.5 * gx.random.normal(self.units)),
            gx.zeros(self.units),
            max_steps=MOST,
        )
        net.node("choice", gx.argmax(levels))
        net.node("time", DT * steps)
        options = {"progress": False, "execution_mode": mode}
        return lambda: float(net.run(self.inputs, **options)["time"].mean())

    def numba(self) -> Job:
        units, weights = self.units, self.weights

        def simulate(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            times, levels, drives = np.empty(len(inputs)), np.empty(units), np.empty(units)
            for trial, x in enumerate(inputs):
                levels[:], highest, steps = 0, 0.0, 0
                while highest < 1 and steps < MOST:
                    for j in range(units):
                        drive = x[j] + 0.0
                        for i in range(units):
                            drive += levels[i] * weights[i, j]
                        drives[j] = drive
                    highest, steps = 0.0, steps + 1
                    for j in range(units):
                        noise = DT**0.5 * rng.standard_normal()
                        levels[j] = max(levels[j] + DT * drives[j] + noise, 0.0)
                        highest = max(highest, levels[j])
                times[trial] = DT * steps
            return times

        return _on_all_cores(simulate, self.inputs)
