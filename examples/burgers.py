"""Solves Burgers' equation, u_t + u u_x = viscosity u_xx, with a net that sees only that law.

The wave starts as -sin(πx) between walls at ±1, and steepens into a front.
"""

from itertools import pairwise

import numpy as np

import graphc as gx

VISCOSITY = 0.05


def build(hidden=(20, 20, 20), dtype="float32"):
    net = gx.Composition(dtype=dtype)
    x, t = net.input("x", ()), net.input("t", ())
    h = gx.stack([x, t])
    for i, sizes in enumerate(pairwise((2, *hidden))):
        h = gx.tanh(net.add(f"fc{i}", gx.nn.Linear(*sizes))(2 * h))
    change = net.add("out", gx.nn.Linear(hidden[-1], 1))(h)[0]
    u = net.node("u", t * (1 - x**2) * change - gx.sin(np.pi * x))  # right at the start and walls

    u_x, u_t = gx.grad(u, (x, t))
    net.node("violation", (u_t + u * u_x - VISCOSITY * gx.grad(u_x, x)) ** 2)
    return net


def exact(x, t):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t[:, None]) * nodes)
    heat = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(y) * heat).sum(1) / heat.sum(1)


def main(mode="llvm", epochs=200):
    rng, net = np.random.default_rng(0), build()
    points = {"x": rng.uniform(-1, 1, 4096), "t": rng.uniform(0, 1, 4096)}
    options = {"minimize": "violation", "minibatch_size": 128, "execution_mode": mode}
    net.optimizer = gx.Adam()
    for net.optimizer.lr in 0.005, 0.0005:
        history = net.learn(points, epochs=epochs // 2, shuffle=True, **options)
    print(f"mean squared violation: {history.epoch_losses[-1]:.2g}")

    x, errors = np.linspace(-1, 1, 201), []
    for time in 0.25, 0.5, 1.0:
        t = np.full_like(x, time)
        u = net.run({"x": x, "t": t}, outputs="u", execution_mode=mode)["u"]
        errors.append(np.abs(u - exact(x, t)).max())
        print(f"t = {time:4}: peak {u.max():.3f}, largest error {errors[-1]:.4f}")
    return max(errors)


if __name__ == "__main__":
    main()
