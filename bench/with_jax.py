"""The workloads at JAX's best: a dense epoch is one jitted scan over data that is on device."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from workloads import Dense, Job, Tagger, Voxels, precision

ACTIVATIONS = {"sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh, "relu": jax.nn.relu, None: lambda x: x}


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


LOSSES = {"mse": lambda out, target: (out - target) ** 2, "cross_entropy": cross_entropy}


def build(work: Dense | Tagger | Voxels) -> Job:
    jax.config.update("jax_enable_x64", precision(work) == "float64")
    return {"Dense": dense, "Tagger": tagger, "Voxels": voxels}[type(work).__name__](work)


def stepper(loss: Callable, weights: dict, optimizer: str, rate: float) -> tuple[Callable, tuple]:
    """A function (state, batch) -> (state, loss), and the first state."""
    tree = jax.tree.map

    def sgd(state: tuple, batch: tuple) -> tuple:
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        return (tree(lambda p, g: p - rate * g, state[0], grads),), value

    def adam(state: tuple, batch: tuple) -> tuple:
        p, m, v, t = state
        value, grads = jax.value_and_grad(loss)(p, *batch)
        m = tree(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = tree(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
        size, scale = rate / (1 - 0.9**t), (1 - 0.999**t) ** -0.5
        p = tree(lambda p, m, v: p - size * m / (jnp.sqrt(v) * scale + 1e-8), p, m, v)
        return (p, m, v, t + 1), value

    p = tree(jnp.asarray, weights)
    if optimizer == "sgd":
        return sgd, (p,)
    return adam, (p, tree(jnp.zeros_like, p), tree(jnp.zeros_like, p), jnp.float32(1))


def training(step: Callable, state: tuple, batches: list[tuple]) -> Job:
    step, batches = jax.jit(step, donate_argnums=0), jax.tree.map(jnp.asarray, batches)

    def job() -> float:
        nonlocal state
        losses = []
        for batch in batches:
            state, value = step(state, batch)
            losses.append(value)
        return float(np.mean(jax.device_get(losses)))

    return job


def dense(work: Dense) -> Job:
    def forward(p: dict, given: dict) -> dict:
        values = dict(given)
        for layer in work.layers:
            x = jnp.concatenate([values[source] for source in layer.sources], axis=1)
            x = x @ p[f"{layer.name}_fc.weight"] + p[f"{layer.name}_fc.bias"]
            values[layer.name] = ACTIVATIONS[layer.activation](x)
        return {name: values[name] for name in work.targets}

    def loss(p: dict, x: dict, y: dict) -> jax.Array:
        return sum(LOSSES[work.loss](out, y[name]).mean() for name, out in forward(p, x).items())

    weights = {name: np.ascontiguousarray(value.T) for name, value in work.weights.items()}
    if work.task == "learn":
        step, state = stepper(loss, weights, work.optimizer, work.rate)
        data = jax.tree.map(
            lambda a: a.reshape(-1, work.minibatch, *a.shape[1:]), (work.inputs, work.targets)
        )
        return training(lambda state, data: jax.lax.scan(step, state, data), state, [data])

    p = jax.tree.map(jnp.asarray, weights)
    size = work.minibatch if work.task == "each" else work.count
    call = jax.jit(lambda given: forward(p, given)[work.layers[-1].name])
    starts = range(0, work.count, size)
    chunks = [{k: jnp.asarray(v[i : i + size]) for k, v in work.inputs.items()} for i in starts]
    return lambda: float(np.abs([np.asarray(call(chunk)) for chunk in chunks][-1][-1]).sum())


def tagger(work: Tagger) -> Job:
    """Each minibatch is padded to a multiple of 16 steps, and the input products leave the loop."""

    def direction(p: dict, cell: str, words: jax.Array, live: jax.Array) -> jax.Array:
        drive = words @ p[f"{cell}.weight_ih"].T + p[f"{cell}.bias_ih"] + p[f"{cell}.bias_hh"]
        recurrent = p[f"{cell}.weight_hh"].T

        def advance(h: jax.Array, step: tuple) -> tuple:
            h = jnp.where(step[1], jnp.tanh(step[0] + h @ recurrent), h)
            return h, h

        return jax.lax.scan(
            advance, jnp.zeros_like(drive[0]), (drive, live), reverse=cell == "bwd"
        )[1]

    def loss(p: dict, words: jax.Array, labels: jax.Array, shares: jax.Array) -> jax.Array:
        states = [direction(p, cell, words, shares[..., None] > 0) for cell in ("fwd", "bwd")]
        logits = jnp.concatenate(states, axis=-1) @ p["out.weight"].T + p["out.bias"]
        return (cross_entropy(logits, labels) * shares).sum()

    def pad(arrays: list[np.ndarray]) -> np.ndarray:
        steps = -(-max(map(len, arrays)) // 16) * 16
        return np.stack(
            [np.pad(a, [(0, steps - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays], 1
        )

    batches = []
    for i in range(0, work.count, work.minibatch):
        words, labels = work.words[i : i + work.minibatch], work.labels[i : i + work.minibatch]
        shares = [np.full(len(w), 1 / len(w) / len(words), np.float32) for w in words]
        batches.append((pad(words), pad(labels), pad(shares)))
    return training(*stepper(loss, work.weights, "sgd", work.rate), batches)


def voxels(work: Voxels) -> Job:
    def loss(p: dict, points: jax.Array, owner: jax.Array, target: jax.Array) -> jax.Array:
        x = points @ p["fc.weight"].T + p["fc.bias"]
        x = (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5) * p["norm.weight"] + p["norm.bias"]
        pooled = jax.ops.segment_max(jax.nn.relu(x), owner, work.count, indices_are_sorted=True)
        return ((pooled - target) ** 2).mean()

    batch = (work.points, np.repeat(np.arange(work.count), work.lengths), work.target)
    return training(*stepper(loss, work.weights, "sgd", work.rate), [batch])
