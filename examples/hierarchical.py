"""Fits Q-learning to all subjects at once by variational inference, so that they share strength.

With few trials, a subject's own best weights are far off. Here each has a normal posterior, under
a normal prior whose mean and spread are learned from the whole group. The choices are simulated.
"""

import numpy as np

import graphc as gx

SUBJECTS, TRIALS = 60, 60


def simulate(rng):
    """Choices and rewards by subject, and the logit of each one's rate and log of its gain."""
    truth, everyone = rng.normal([-0.7, 1.5], [0.6, 0.3], (SUBJECTS, 2)), np.arange(SUBJECTS)
    alpha, beta = 1 / (1 + np.exp(-truth[:, 0])), np.exp(truth[:, 1])
    values, (choices, rewards) = np.zeros((SUBJECTS, 2)), np.zeros((2, SUBJECTS, TRIALS), int)
    for t in range(TRIALS):
        choice = 1 * (rng.logistic(size=SUBJECTS) < beta * (values[:, 1] - values[:, 0]))
        reward = rng.random(SUBJECTS) < np.where(choice == t // 20 % 2, 0.75, 0.25)
        values[everyone, choice] += alpha * (reward - values[everyone, choice])
        choices[:, t], rewards[:, t] = choice, reward
    return {"choice": choices, "reward": rewards}, truth


def surprises(net, traits):
    alpha, beta = gx.sigmoid(traits[0]), gx.exp(traits[1])

    def trial(values, outcome):
        chosen, reward = gx.one_hot(outcome[0], 2), outcome[1]
        surprise = -gx.sum(chosen * gx.log_softmax(beta * values))
        return values + chosen * alpha * (reward - values), surprise

    outcomes = net.input("choice", "trial", "int64"), net.input("reward", "trial")
    return gx.scan(trial, gx.zeros(2), outcomes)[1]


def hierarchy():
    """An example is a subject. Its two nodes add up to the negative evidence lower bound."""
    net = gx.Composition()
    subject = net.input("subject", (), "int64")
    mean = net.parameter("means", np.zeros((SUBJECTS, 2)))[subject]
    spread = gx.exp(net.parameter("log_spreads", np.full((SUBJECTS, 2), -1.0))[subject])
    group_mean = net.parameter("group_mean", np.zeros(2))
    group_spread = net.parameter("group_spread", np.ones(2), bounds=(0.01, None))

    traits, logpdf = mean + spread * gx.random.normal(2), gx.stats.norm.logpdf
    net.node("nll", surprises(net, traits))
    net.node("kl", logpdf(traits, mean, spread) - logpdf(traits, group_mean, group_spread))
    return net


def main(mode="llvm"):
    (data, truth), net = simulate(np.random.default_rng(0)), hierarchy()
    options = {"minimize": ["nll", "kl"], "minibatch_size": SUBJECTS, "execution_mode": mode}
    net.optimizer = gx.Adam()
    for net.optimizer.lr in 0.03, 0.003:
        net.learn({"subject": np.arange(SUBJECTS), **data}, epochs=600, **options)
    weights = net.state_dict()
    print(f"group mean {weights['group_mean'].round(2)}, truly {truth.mean(0).round(2)}")
    print(f"group spread {weights['group_spread'].round(2)}, truly {truth.std(0).round(2)}")

    alone = gx.Composition()
    alone.node("nll", surprises(alone, alone.parameter("traits", [0, 1], bounds=(-4, 4))))
    subjects = {name: gx.each(x[:, None]) for name, x in data.items()}
    fitted = gx.fit(alone, subjects, minimize="nll", execution_mode=mode)
    errors = [np.abs(x - truth).mean() for x in (weights["means"], fitted.estimates["traits"])]
    print("mean error: {:.2f} together, {:.2f} one by one".format(*errors))
    return errors


if __name__ == "__main__":
    main()
