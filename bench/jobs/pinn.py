"""A physics-informed net for Burgers' equation: first and second derivatives inside the loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from workloads import Job, draw, linear_shapes


@dataclass
class Work:
    """One epoch of Adam."""

    count: int = 51_200
    hidden: tuple[int, ...] = (20, 20, 20)
    minibatch: int = 256

    def __post_init__(self) -> None:
        self.points = np.float32(np.random.default_rng(9).uniform(-1, 1, (self.count, 2)))
        self.forcing = np.sin(3 * self.points[:, 0])
        shapes = {}
        for i, sizes in enumerate(pairwise((2, *self.hidden, 1))):
            shapes |= linear_shapes(f"fc{i}", *sizes)
        self.weights = draw(shapes)

    def field(self, linear: Callable, tanh: Callable, x: object) -> object:
        for i in range(len(self.hidden)):
            x = tanh(linear(f"fc{i}", x))
        return linear(f"fc{len(self.hidden)}", x)[..., 0]

    def graphc(self, mode: str) -> Job:
        from with_graphc import load, training

        import graphc as gx

        def linear(name: str, x: gx.Value) -> gx.Value:
            return net.add(name, gx.nn.Linear(*self.weights[f"{name}.weight"].shape[::-1]))(x)

        net = gx.Composition()
        point = net.input("point", 2)
        u = self.field(linear, gx.tanh, point)
        slope = gx.grad(u, point)
        net.node("residual", slope[1] + u * slope[0] - 0.01 * gx.grad(slope[0], point)[0])
        load(net, self.weights)
        options = {"optimizer": gx.Adam(0.001), "minibatch_size": self.minibatch}
        return training(net, self.points, self.forcing, execution_mode=mode, **options)

    def jax(self) -> Job:
        """Forward mode for the derivatives by the point, which is the quickest that JAX has."""
        import jax
        import jax.numpy as jnp
        from with_jax import stepper, training

        def loss(p: dict, points: jax.Array, forcing: jax.Array) -> jax.Array:
            def linear(name: str, x: jax.Array) -> jax.Array:
                return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

            def with_slope(x: jax.Array, along: jax.Array) -> tuple[jax.Array, jax.Array]:
                return jax.jvp(lambda x: self.field(linear, jnp.tanh, x), (x,), (along,))

            along_x, along_t = (jnp.broadcast_to(unit, points.shape) for unit in jnp.eye(2))
            (u, u_x), (_, u_xx) = jax.jvp(lambda x: with_slope(x, along_x), (points,), (along_x,))
            _, u_t = with_slope(points, along_t)
            return ((u_t + u * u_x - 0.01 * u_xx - forcing) ** 2).mean()

        step, state = stepper(loss, self.weights, "adam", 0.001)
        data = self.points.reshape(-1, self.minibatch, 2), self.forcing.reshape(-1, self.minibatch)
        return training(lambda state, data: jax.lax.scan(step, state, data), state, [data])
