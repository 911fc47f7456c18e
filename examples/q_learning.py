"""Fits each subject's learning rate and temperature to a long table of simulated choices.

It plots how well the true values are recovered, and compares two models by BIC.
"""

import numpy as np
import pandas as pd

import graphc as gx


def simulate(subjects=40, trials=300, seed=0):
    """A table with a row for each trial of a two-armed bandit that reverses, and the truth."""
    rng, everyone = np.random.default_rng(seed), np.arange(subjects)
    alpha, beta = rng.uniform(0.1, 0.7, subjects), rng.uniform(2, 8, subjects)
    values, rows = np.zeros((subjects, 2)), []
    for trial in range(trials):
        chance = 1 / (1 + np.exp(beta * (values[:, 0] - values[:, 1])))
        choice = (rng.random(subjects) < chance).astype(int)
        reward = 1.0 * (rng.random(subjects) < np.where(choice == trial // 25 % 2, 0.75, 0.25))
        values[everyone, choice] += alpha * (reward - values[everyone, choice])
        rows.append(pd.DataFrame({"subject": everyone, "choice": choice, "reward": reward}))
    return pd.concat(rows, ignore_index=True), {"alpha": alpha, "beta": beta}


def surprises(choices, rewards, alpha, beta, alpha_loss=None):
    """The negative log-probability of each choice."""

    def trial(values, outcome):
        choice, reward = outcome
        chosen = gx.one_hot(choice, 2)
        rate = alpha if alpha_loss is None else gx.where(reward > 0, alpha, alpha_loss)
        surprise = -gx.sum(chosen * gx.log_softmax(beta * values))
        return values + chosen * rate * (reward - values), surprise

    return gx.scan(trial, gx.zeros(2), (choices, rewards))[1]


def build(two_rates=False):
    net = gx.Composition(dtype="float64")
    choices, rewards = net.input("choice", "trial", "int64"), net.input("reward", "trial")
    alpha = net.parameter("alpha", 0.5, bounds=(0, 1))
    beta = net.parameter("beta", 3.0, bounds=(0, 20))  # the inverse temperature
    alpha_loss = net.parameter("alpha_loss", 0.5, bounds=(0, 1)) if two_rates else None
    net.node("nll", surprises(choices, rewards, alpha, beta, alpha_loss))
    return net


def plot_recovery(fitted, truth, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(8, 4), layout="constrained")
    for ax, (name, true) in zip(axes, truth.items(), strict=True):
        ax.errorbar(true, fitted.estimates[name], fitted.standard_errors[name], fmt="o")
        ax.axline((true[0], true[0]), slope=1, color="grey")
        ax.set(xlabel=f"true {name}", ylabel=f"fitted {name}")
    figure.savefig(path)


def main(mode="llvm", path="recovery.png"):
    trials, truth = simulate()
    options = {"minimize": "nll", "by": "subject", "restarts": 5, "execution_mode": mode}
    one_rate, two_rates = gx.fit(build(), trials, **options), gx.fit(build(True), trials, **options)
    print(one_rate, one_rate.to_frame().head(), sep="\n\n")
    plot_recovery(one_rate, truth, path)

    share = np.mean(one_rate.bic < two_rates.bic)
    print(f"\nBIC prefers one learning rate, the true model, for {share:.0%} of the subjects")
    return {x: np.corrcoef(truth[x], one_rate.estimates[x])[0, 1] for x in truth}, share


if __name__ == "__main__":
    main()
