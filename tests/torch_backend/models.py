"""Small models of every family, each with data, for comparing ways of running them."""

from typing import NamedTuple

import numpy as np

import graphc as gx

LENGTHS = (3, 1, 5, 0, 2, 7, 4)


class Case(NamedTuple):
    net: gx.Composition
    inputs: dict
    targets: dict


def _start(lengths):
    rng = np.random.default_rng(0)
    targets = {"y": rng.standard_normal((len(lengths), 2))}
    return gx.Composition(dtype="float64"), rng, targets


def _on_sequences(build):
    def make(lengths=LENGTHS):
        net, rng, targets = _start(lengths)
        features = build(net, net.input("x", ("time", 3)))
        net.node("y", net.add("out", gx.nn.Linear(features.shape[0], 2))(features))
        return Case(net, {"x": [rng.standard_normal((n, 3)) for n in lengths]}, targets)

    return make


def _on_vectors(build):
    def make(lengths=LENGTHS):
        net, rng, targets = _start(lengths)
        features = build(net, gx.tanh(net.add("fc", gx.nn.Linear(3, 4))(net.input("x", 3))))
        net.node("y", net.add("out", gx.nn.Linear(4, 2))(features))
        return Case(net, {"x": rng.standard_normal((len(lengths), 3))}, targets)

    return make


@_on_vectors
def dense(net, hidden):
    return net.add("norm", gx.nn.LayerNorm(4))(hidden)


@_on_vectors
def noisy(net, hidden):
    return net.add("drop", gx.nn.Dropout(0.25))(hidden) + 0.1 * gx.random.normal(4)


@_on_vectors
def branching(net, hidden):
    gain = net.parameter("gain", np.linspace(1, 2, 4))
    return gx.cond(hidden[0] > 0, lambda: gx.log(hidden[0]) * gain, lambda: hidden * 3)


@_on_vectors
def settling(net, hidden):
    total, _ = gx.while_loop(
        lambda x: gx.sum(x * x) < 4, lambda x: x * 1.1 + hidden, gx.zeros(4), max_steps=6
    )
    return total


@_on_vectors
def stateful(net, hidden):
    trace = net.state("trace", np.ones(4))
    net.update(trace, lambda old, new: 0.5 * old + new, hidden)
    return hidden * trace


@_on_sequences
def voxels(net, x):
    rows = net.add("norm", gx.nn.BatchNorm(4))(net.add("fc", gx.nn.Linear(3, 4, bias=False))(x))
    return gx.max(gx.relu(rows), axis=0)


@_on_sequences
def attention(net, x):
    q, k = (net.add(name, gx.nn.Linear(3, 4, bias=False))(x) for name in "qk")
    return gx.mean(gx.softmax(q @ k.T) @ x, axis=0)


@_on_sequences
def recurrent(net, x):
    cell = net.add("cell", gx.nn.RNNCell(3, 4))
    return gx.scan(lambda h, row: (cell(row, h), None), gx.zeros(4), x)[0]


@_on_sequences
def nested(net, x):
    """Every step scans the whole sequence again, and then branches."""
    keys = net.add("fc", gx.nn.Linear(3, 3))(x)
    decay = net.parameter("decay", np.full(3, 0.5))

    def step(h, row):
        seen, _ = gx.scan(lambda c, key: (gx.tanh(c * decay + key * row), None), h, keys)
        h = gx.cond(seen[0] > 0, lambda: gx.sqrt(seen[0]) * seen, lambda: seen + keys[0])
        return h, h

    return gx.sum(gx.scan(step, decay, x, reverse=True)[1], axis=0)


def trees(lengths=LENGTHS):
    net, rng, targets = _start(lengths)
    words, children = net.input("words", ("node",), "int64"), net.input("of", ("node", 2), "int64")
    embed, mix = net.add("embed", gx.nn.Embedding(5, 2)), net.add("mix", gx.nn.Linear(4, 2))
    states = gx.fold(
        lambda word, below: gx.tanh(embed(word) + mix(gx.reshape(below, -1))),
        words,
        children,
        net.parameter("empty", [0.1, -0.2]),
    )
    net.node("y", gx.mean(states, axis=0))
    inputs = {
        "words": [rng.integers(5, size=n) for n in lengths],
        "of": [rng.integers(-1, np.arange(n)[:, None], (n, 2)) for n in lengths],
    }
    return Case(net, inputs, targets)


FAMILIES = {
    "dense": dense,
    "noisy": noisy,
    "branching": branching,
    "settling": settling,
    "stateful": stateful,
    "voxels": voxels,
    "attention": attention,
    "recurrent": recurrent,
    "nested": nested,
    "trees": trees,
}


def assert_close(found, expected, tolerance=1e-9):
    """Dicts of arrays or tensors."""
    assert found.keys() == expected.keys()
    for name in found:
        pair = found[name], expected[name]
        a, b = (x.detach().cpu().numpy() if hasattr(x, "detach") else x for x in pair)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=name, strict=True)


def learned(case, **options):
    options = {"minibatch_size": 3, "epochs": 2, "optimizer": gx.Adam(0.05), **options}
    history = case.net.learn(case.inputs, case.targets, shuffle=True, **options)
    return {"losses": history.losses, **case.net.state_dict()}


def assert_learns_as_numpy(make, mode, device=None, **options):
    expected = learned(make(), execution_mode="numpy", **options)
    assert_close(learned(make(), execution_mode=mode, device=device, **options), expected)
