"""Noisy competing accumulators that run to a threshold: 100,000 trials in one call.

Each trial stops by itself, and gives a choice and a reaction time.
"""

import numpy as np

import graphc as gx

DT, THRESHOLD, NOISE = 0.005, 1.0, 0.7


def build(choices=3, leak=0.5, inhibition=0.5, contrast=0.0, max_steps=10_000, dtype="float32"):
    """`inhibition` acts between the accumulators, and `contrast` between their evidence."""
    net = gx.Composition(dtype=dtype)
    stimulus = net.input("stimulus", choices)
    drift = net.parameter("gain", np.ones(choices)) * stimulus
    leak = net.parameter("leak", leak)

    def others(x):
        return gx.sum(x) - x

    def accumulate(activity):
        evidence = drift * DT + NOISE * DT**0.5 * gx.random.normal(choices)
        decay = (leak * activity + inhibition * others(activity)) * DT
        return activity + evidence - contrast * others(evidence) - decay

    def undecided(activity):
        return gx.max(activity) < THRESHOLD

    activity, steps = gx.while_loop(undecided, accumulate, gx.zeros(choices), max_steps=max_steps)
    net.node("choice", gx.argmax(net.node("activity", activity)))
    net.node("time", steps * DT)
    return net


def build_drift_diffusion():
    """Two accumulators that mirror each other: one diffusion between two bounds."""
    return build(choices=2, leak=0.0, inhibition=0.0, contrast=1.0)


def closed_form(drift):
    """The accuracy and the mean time of that diffusion.

    A walk in steps overshoots its bound. Moving the bound out by 0.5826 of a step's standard
    deviation allows for that.
    """
    variance = 2 * NOISE**2
    bound = THRESHOLD + 0.5826 * np.sqrt(variance * DT)
    strength = drift * bound / variance
    return 1 / (1 + np.exp(-2 * strength)), bound / drift * np.tanh(strength)


def main(mode="llvm", trials=100_000):
    results = build().run(np.tile([1.2, 0.8, 0.4], (trials, 1)), execution_mode=mode)
    shares = np.bincount(results["choice"]) / trials
    print(f"{trials:,} trials of three competing accumulators")
    for choice, share in enumerate(shares):
        times = results["time"][results["choice"] == choice]
        print(f"  choice {choice}: {share:5.1%} of trials, median time {np.median(times):.3f} s")

    results = build_drift_diffusion().run(np.tile([0.8, 0.0], (trials, 1)), execution_mode=mode)
    simulated = np.mean(results["choice"] == 0), np.mean(results["time"])
    print("drift diffusion")
    for name, (accuracy, time) in {"simulated": simulated, "closed form": closed_form(0.8)}.items():
        print(f"  {name + ':':13}accuracy {accuracy:.4f}, mean time {time:.4f} s")
    return shares


if __name__ == "__main__":
    main()
