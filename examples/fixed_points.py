"""A recurrent net under Dale's law learns to hold a bit. Its fixed points show how it does.

Each unit only excites or only inhibits. Pulses set the bit, and the net must report the latest.
"""

import numpy as np

import graphc as gx

UNITS, EXCITATORY, RATE = 20, 15, 0.3
SIGNS = np.where(np.arange(UNITS) < EXCITATORY, 1.0, -1.0)


def build(dtype="float32"):
    rng, net = np.random.default_rng(0), gx.Composition(dtype=dtype)
    balanced = rng.random((UNITS, UNITS)) * np.where(SIGNS > 0, 0.15, 0.45)
    recurrent = net.parameter("strengths", balanced, bounds=(0, None)) * SIGNS
    sensor = net.add("sensor", gx.nn.Linear(1, UNITS))
    readout = net.add("readout", gx.nn.Linear(UNITS, 1))

    def advance(h, pulse):
        return h + RATE * (recurrent @ gx.softplus(h) + sensor(pulse) - h)

    pulses = net.input("pulses", ("time", 1))
    _, states = gx.scan(lambda h, pulse: (advance(h, pulse),) * 2, gx.zeros(UNITS), pulses)
    net.node("bits", readout(gx.softplus(net.node("states", states))))

    # The same weights without input. A state that they leave as it is has a speed of 0.
    def speed(h):
        return gx.sum((advance(h, gx.zeros(1)) - h) ** 2)

    def descend(h):
        slope = gx.grad(speed(h), h)
        return h - speed(h) / (slope @ slope) * slope  # Polyak's step

    start = net.input("start", UNITS)
    point, _ = gx.while_loop(lambda h: speed(h) > 1e-9, descend, start, max_steps=5000)
    point = net.node("point", point)
    net.node("next", advance(point, gx.zeros(1)))
    net.node("held", readout(gx.softplus(point))[0])
    return net


def trials(rng, count, length=40):
    """Pulses of either sign, and the sign of the latest."""
    pulses = rng.choice([-1.0, 0, 1], (count, length), p=[0.05, 0.9, 0.05])
    pulses[:, 0] = rng.choice([-1, 1], count)
    latest = np.maximum.accumulate(np.where(pulses != 0, np.arange(length), 0), axis=1)
    return pulses[..., None], np.take_along_axis(pulses, latest, 1)[..., None]


def main(mode="llvm", epochs=130):
    net, (pulses, bits) = build(), trials(np.random.default_rng(1), 256)
    options = {"optimizer": gx.Adam(0.01), "minibatch_size": 16, "max_grad_norm": 1.0}
    history = net.learn(
        {"pulses": 3 * pulses}, {"bits": bits}, epochs=epochs, execution_mode=mode, **options
    )
    print(f"mean squared error: {history.epoch_losses[-1]:.4f}")

    visited = net.run({"pulses": 3 * pulses[:8]}, outputs="states", execution_mode=mode)["states"]
    between = (visited.values + visited.values[::-1]) / 2
    starts = {"start": np.concatenate([visited.values, between])[::5]}
    found = net.run(starts, outputs=["point", "next", "held"], execution_mode=mode)
    jacobians = net.jacobian(starts, "next", "point", execution_mode=mode)

    (settled,) = np.nonzero(np.abs(found["next"] - found["point"]).max(1) < 1e-4)
    _, distinct = np.unique(found["held"][settled].round(1), return_index=True)
    points = []
    for i in settled[distinct]:
        held, growth = found["held"][i], np.abs(np.linalg.eigvals(jacobians[i])).max()
        kind = "an attractor" if growth < 1 else "a saddle"
        print(f"fixed point that reads {held:5.2f}: largest eigenvalue {growth:.3f}, {kind}")
        points.append((held, growth))
    return points


if __name__ == "__main__":
    main()
