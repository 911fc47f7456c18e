"""Many seeds and learning rates of one tiny net, each trained by itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from workloads import Job


@dataclass
class Work:
    members: int = 1024
    bits: int = 2
    hidden: int = 10
    steps: int = 4000
    minibatch: int = 1
    optimizer: str = "SGD"

    def __post_init__(self) -> None:
        rng, count = np.random.default_rng(4), self.steps * self.minibatch
        self.x = np.float32(np.arange(count)[:, None] >> np.arange(self.bits) & 1)
        self.y = self.x.sum(1, keepdims=True) % 2
        highest = 1 if self.optimizer == "SGD" else 0.01
        self.rates = np.geomspace(highest / 100, highest, self.members, dtype="f4")
        shapes = {"a.weight": (self.hidden, self.bits), "a.bias": (self.hidden,)}
        shapes |= {"b.weight": (1, self.hidden), "b.bias": (1,)}
        self.weights = {
            name: np.float32(rng.uniform(-1, 1, (self.members, *shape)))
            for name, shape in shapes.items()
        }

    def graphc(self, mode: str) -> Job:
        import graphc as gx

        net = gx.Composition()
        x = net.add("a", gx.nn.Linear(self.bits, self.hidden))(net.input("x", self.bits))
        net.node("y", gx.sigmoid(net.add("b", gx.nn.Linear(self.hidden, 1))(gx.sigmoid(x))))
        population = gx.Population.repeat(net, self.members)
        population.load_state_dict(self.weights)
        optimizer = getattr(gx, self.optimizer)(gx.each(self.rates))
        options = {"minibatch_size": self.minibatch, "execution_mode": mode, "progress": False}

        def job() -> float:
            histories = population.learn(
                self.x, self.y, optimizer=optimizer, retain={"losses": None}, **options
            )
            return float(np.mean([history.epoch_losses for history in histories]))

        return job

    def jax(self) -> Job:
        """Members lie along the last axis, which XLA vectorises best."""
        import jax
        from with_jax import stepper, training

        def error(p: dict, x: jax.Array, y: jax.Array) -> jax.Array:
            hidden = jax.nn.sigmoid((p["a.weight"] * x[:, None]).sum(1) + p["a.bias"])
            return ((jax.nn.sigmoid((p["b.weight"] * hidden).sum(1) + p["b.bias"]) - y) ** 2).sum()

        def mean_error(p: dict, x: jax.Array, y: jax.Array) -> jax.Array:
            return jax.vmap(error, (None, 0, 0))(p, x, y).mean()

        loss, data = error, (self.x, self.y)
        if self.minibatch > 1:
            loss, data = mean_error, tuple(x.reshape(self.steps, self.minibatch, -1) for x in data)
        weights = {name: np.moveaxis(x, 0, -1) for name, x in self.weights.items()}
        step, state = stepper(loss, weights, self.optimizer.lower(), self.rates)
        job = training(lambda state, data: jax.lax.scan(step, state, data), state, [data])
        return lambda: job() / self.members
