"""Q-learning fitted to each subject's own bandit choices, by Adam on the log-likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from workloads import Job

MOST_TRIALS = 300


@dataclass
class Work:
    subjects: int = 512
    arms: int = 2
    steps: int = 50

    def __post_init__(self) -> None:
        rng, count = np.random.default_rng(5), self.subjects
        self.lengths = rng.integers(MOST_TRIALS // 2, MOST_TRIALS + 1, count)
        rows, q = np.arange(count), np.zeros((count, self.arms))
        alpha, beta = rng.uniform(0.1, 0.6, count), rng.uniform(1, 6, count)
        self.choices = np.zeros((count, MOST_TRIALS), int)
        self.rewards = np.zeros((count, MOST_TRIALS), "f4")
        for t in range(MOST_TRIALS):
            choice = np.argmax(beta[:, None] * q + rng.gumbel(size=q.shape), axis=1)
            reward = rng.random(count) < np.where(choice == t // 50 % self.arms, 0.8, 0.2)
            self.choices[:, t], self.rewards[:, t] = choice, reward
            q[rows, choice] += alpha * (reward - q[rows, choice])

    def graphc(self, mode: str) -> Job:
        import graphc as gx

        net = gx.Composition()
        alpha, beta = gx.sigmoid(net.parameter("alpha", 0.0)), gx.exp(net.parameter("beta", 0.0))

        def trial(q: gx.Value, seen: tuple) -> tuple:
            chosen = gx.one_hot(seen[0], self.arms)
            return q + alpha * chosen * (seen[1] - q), beta * q

        trials = net.input("choice", ("trial",), "int64"), net.input("reward", ("trial",))
        net.node("logits", gx.scan(trial, gx.zeros(self.arms), trials)[1])
        population = gx.Population.repeat(net, self.subjects)
        own = list(zip(self.choices, self.rewards, self.lengths, strict=True))
        inputs = gx.each([{"choice": [c[:n]], "reward": [r[:n]]} for c, r, n in own])
        targets = gx.each([[c[:n]] for c, _, n in own])
        options = {"loss": "cross_entropy", "optimizer": gx.Adam(0.05), "epochs": self.steps}

        def job() -> float:
            histories = population.learn(
                inputs, targets, execution_mode=mode, progress=False, **options
            )
            return float(np.mean([history.losses for history in histories]))

        return job

    def jax(self) -> Job:
        """Padded to the longest, with subjects along the last axis."""
        import jax
        import jax.numpy as jnp
        from with_jax import stepper, training

        def loss(p: dict, chosen: jax.Array, rewards: jax.Array, shares: jax.Array) -> jax.Array:
            alpha, beta = jax.nn.sigmoid(p["alpha"]), jnp.exp(p["beta"])

            def trial(q: jax.Array, seen: tuple) -> tuple:
                return q + alpha * seen[0] * (seen[1] - q), q

            qs = jax.lax.scan(trial, jnp.zeros_like(chosen[0]), (chosen, rewards))[1]
            return -((jax.nn.log_softmax(beta * qs, axis=1) * chosen).sum(1) * shares).sum()

        def fit(state: tuple, data: tuple) -> tuple:
            return jax.lax.scan(lambda state, _: step(state, data), state, length=self.steps)

        chosen = np.float32(self.choices.T[:, None] == np.arange(self.arms)[:, None])
        shares = np.float32((np.arange(MOST_TRIALS)[:, None] < self.lengths) / self.lengths)
        weights = dict.fromkeys(("alpha", "beta"), np.zeros(self.subjects, "f4"))
        step, state = stepper(loss, weights, "adam", 0.05)
        job = training(fit, state, [(chosen, self.rewards.T, shares)])
        return lambda: job() / self.subjects
