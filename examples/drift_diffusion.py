"""Fits the drift-diffusion model to each subject, with a drift for each level of difficulty.

The choices and reaction times are simulated, and some trials are missed.
"""

import numpy as np
import pandas as pd

import graphc as gx

DRIFTS = {"hard": 0.5, "medium": 1.2, "easy": 2.5}
SEPARATION, DELAY = 1.6, 0.3


def simulate(subjects=8, trials=450, dt=2e-4):
    rng, count = np.random.default_rng(0), subjects * trials
    level = pd.Categorical(rng.choice(list(DRIFTS), count), list(DRIFTS))
    drift = np.array(list(DRIFTS.values()))[level.codes]
    evidence, rt = np.zeros(count), np.full(count, DELAY)
    going = np.arange(count)
    while len(going := going[abs(evidence[going]) < SEPARATION / 2]):
        evidence[going] += drift[going] * dt + np.sqrt(dt) * rng.standard_normal(len(going))
        rt[going] += dt
    rt[rng.random(count) < 0.02] = np.nan
    names = [f"s{number // trials}" for number in range(count)]
    return pd.DataFrame({"subject": names, "difficulty": level, "rt": rt, "correct": evidence > 0})


def build(by_level):
    net = gx.Composition(dtype="float64")
    rt, correct = net.input("rt", ()), net.input("correct", (), "bool")
    drift = net.parameter("drift", np.ones(len(DRIFTS)) if by_level else 1.0)
    drift = drift[net.input("level", (), "int64")] if by_level else drift
    separation = net.parameter("separation", 1.0, bounds=(0.1, 5))
    delay = net.parameter("delay", 0.1, bounds=(0, 1))
    density = gx.stats.wiener.logpdf(rt, correct, drift, separation, delay=delay)
    net.node("nll", gx.where(gx.isnan(rt), 0, -density))
    return net


def main(mode="llvm"):
    trials = simulate()
    trials["level"] = trials["difficulty"].cat.codes
    options = {"minimize": "nll", "by": "subject", "execution_mode": mode}
    by_level, pooled = (gx.fit(build(x), trials, **options) for x in (True, False))
    print(by_level)
    print(f"\ntruly: drifts {DRIFTS}, separation {SEPARATION}, delay {DELAY}")
    print(f"one drift for all levels has a BIC that is {sum(pooled.bic - by_level.bic):.0f} higher")
    return by_level, pooled


if __name__ == "__main__":
    main()
