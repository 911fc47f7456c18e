"""The workloads through graphc's public API. The clock covers the whole call, input checks too."""

from __future__ import annotations

import numpy as np
from workloads import Dense, Job, Tagger, Voxels, precision

import graphc as gx


def build(work: Dense | Tagger | Voxels, mode: str, device: str | None = None) -> Job:
    make = {"Dense": dense, "Tagger": tagger, "Voxels": voxels}[type(work).__name__]
    return make(work, execution_mode=mode, device=device)


def load(net: gx.Composition, weights: dict[str, np.ndarray]) -> None:
    net.load_state_dict({**net.state_dict(), **weights})


def training(net: gx.Composition, inputs: dict, targets: dict, **options: object) -> Job:
    return lambda: float(np.mean(net.learn(inputs, targets, progress=False, **options).losses))


def dense(work: Dense, **where: str | None) -> Job:
    net = gx.Composition(dtype=precision(work))
    values = {name: net.input(name, data.shape[1]) for name, data in work.inputs.items()}
    for layer in work.layers:
        parts = [values[source] for source in layer.sources]
        x = parts[0] if len(parts) == 1 else gx.concat(parts)
        x = net.add(f"{layer.name}_fc", gx.nn.Linear(x.shape[0], layer.width))(x)
        values[layer.name] = net.node(
            layer.name, getattr(gx, layer.activation)(x) if layer.activation else x
        )
    load(net, work.weights)
    last = work.layers[-1].name

    if work.task == "run":
        return lambda: float(np.abs(net.run(work.inputs, **where)[last][-1]).sum())
    if work.task == "each" and work.minibatch > 1:
        cuts = [slice(i, i + work.minibatch) for i in range(0, work.count, work.minibatch)]
        chunks = [{k: v[cut] for k, v in work.inputs.items()} for cut in cuts]
        return lambda: float(np.abs([net.run(x, **where) for x in chunks][-1][last][-1]).sum())
    if work.task == "each":
        examples = [{k: v[i] for k, v in work.inputs.items()} for i in range(work.count)]
        return lambda: float(np.abs([net.run_one(x, **where) for x in examples][-1][last]).sum())
    optimizer = {"sgd": gx.SGD, "adam": gx.Adam}[work.optimizer](work.rate)
    return training(
        net,
        work.inputs,
        work.targets,
        loss=work.loss,
        optimizer=optimizer,
        minibatch_size=work.minibatch,
        **where,
    )


def tagger(work: Tagger, **where: str | None) -> Job:
    net = gx.Composition(dtype=precision(work))
    words = net.input("words", ("time", work.features))

    def direction(name: str) -> gx.Value:
        cell = net.add(name, gx.nn.RNNCell(work.features, work.hidden))

        def advance(h: gx.Value, word: gx.Value) -> tuple[gx.Value, gx.Value]:
            h = cell(word, h)
            return h, h

        return gx.scan(advance, gx.zeros(work.hidden), words, reverse=name == "bwd")[1]

    states = gx.concat([direction("fwd"), direction("bwd")], axis=1)
    net.node("tags", net.add("out", gx.nn.Linear(2 * work.hidden, work.tags))(states))
    load(net, work.weights)
    inputs, targets = (
        {"words": gx.Ragged.from_list(work.words)},
        {"tags": gx.Ragged.from_list(work.labels)},
    )
    return training(
        net,
        inputs,
        targets,
        loss="cross_entropy",
        optimizer=gx.SGD(work.rate),
        minibatch_size=work.minibatch,
        **where,
    )


def voxels(work: Voxels, **where: str | None) -> Job:
    net = gx.Composition(dtype=precision(work))
    points = net.input("points", ("point", work.features))
    fc = net.add("fc", gx.nn.Linear(work.features, work.channels))
    norm = net.add("norm", gx.nn.BatchNorm(work.channels))
    net.node("voxel", gx.max(gx.relu(norm(fc(points))), axis=0))
    load(net, work.weights)
    return training(
        net,
        {"points": gx.Ragged(work.points, work.offsets)},
        {"voxel": work.target},
        optimizer=gx.SGD(work.rate),
        minibatch_size=work.count,
        **where,
    )
