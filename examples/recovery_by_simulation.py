"""Recovers an accumulator model's parameters by simulation, with SciPy's differential evolution.

Each generation of candidates is one population. The noise is pinned, so that every candidate meets
the same draws, and the distance to the data is a plain function of the parameters.
"""

import numpy as np
from scipy.optimize import differential_evolution

import graphc as gx

DT = 0.005
TRUE = {"gain": 1.4, "threshold": 0.9, "delay": 0.3}
BOUNDS = {"gain": (0, 4), "threshold": (0.3, 2), "delay": (0, 0.6)}
COHERENCES = np.array([0.2, 0.5, 1.0])
DEADLINES = np.linspace(0.3, 2.5, 12)


def build():
    net = gx.Composition()
    gain, threshold, delay = (net.parameter(name, value) for name, value in TRUE.items())
    drift = gain * net.input("coherence", ())

    def advance(evidence):
        return evidence + drift * DT + DT**0.5 * gx.random.normal()

    evidence, steps = gx.while_loop(lambda x: abs(x) < threshold, advance, 0.0, max_steps=2000)
    net.node("correct", evidence > 0)
    net.node("time", delay + steps * DT)
    return net


def summary(results):
    """The share of repeats that give each answer by each deadline, for each coherence."""
    in_time, correct = results["time"][..., None] < DEADLINES, results["correct"][..., None]
    return np.concatenate([in_time & correct, in_time & ~correct], axis=-1).mean(axis=-3)


def main(mode="llvm", trials=1000, generations=30):
    net, options = build(), {"repeats": trials, "execution_mode": mode}
    observed = summary(net.run(COHERENCES, seed=1, **options))

    def distances(candidates):
        population = gx.Population.repeat(net, candidates.shape[1])
        population.load_state_dict(dict(zip(BOUNDS, candidates, strict=True)))
        simulated = summary(population.run(COHERENCES, seed=2, **options))
        return np.square(simulated - observed).sum(axis=(1, 2))

    search = {"vectorized": True, "updating": "deferred", "polish": False, "rng": 0}
    best = differential_evolution(distances, list(BOUNDS.values()), maxiter=generations, **search)
    found = dict(zip(BOUNDS, best.x, strict=True))
    for name, value in found.items():
        print(f"{name:10} true {TRUE[name]:.2f}, recovered {value:.2f}")
    return found


if __name__ == "__main__":
    main()
