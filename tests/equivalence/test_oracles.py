"""Models rebuilt from the JSON files in `oracles/`, against the numbers that PsyNeuLink gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphc as gx

ORACLES = sorted(Path(__file__).with_name("oracles").glob("*.json"))
LOSSES = {"mse": "mse", "sse": "sse", "cross_entropy_logits": "cross_entropy"}


def transfer(x, kind, scale, offset, **p):
    if kind == "Linear":
        y = p["slope"] * x + p["intercept"]
    elif kind == "Logistic":
        y = gx.sigmoid(p["gain"] * (x + p["bias"] - p["x_0"]))
    else:
        y = gx.leaky_relu(p["gain"] * (x - p["bias"]), p["leak"])
    return scale * y + offset


def recall(net, node, queries):
    p = node["function"]
    memory = gx.nn.EpisodicMemory(
        4,
        dict(zip(p["fields"], node["ports"], strict=True)),
        {field: x for field, x in zip(p["fields"], p["weights"], strict=True) if x is not None},
        gain=p["gain"],
        threshold=p["threshold"],
        decay=p["decay"],
    )
    recalled = net.add(node["name"], memory)(**dict(zip(p["fields"], queries, strict=True)))
    return [recalled[field] for field in p["fields"]]


def build(oracle):
    net, values = gx.Composition(dtype="float64"), {}

    def received(port, width):
        if port in oracle["inputs"]:
            return net.input(f"into {port}", width)
        return sum(
            values[p["sender"]]
            @ net.parameter(
                p["name"], oracle["initial_matrices"][p["name"]], trainable=p["learnable"]
            )
            for p in oracle["projections"]
            if p["receiver"] == port
        )

    for node in oracle["nodes"]:
        ports = [f"{node['name']}:{i}" for i in range(len(node["ports"]))]
        xs = [received(port, width) for port, width in zip(ports, node["ports"], strict=True)]
        if node["function"]["kind"] == "EpisodicMemory":
            ys = recall(net, node, xs)
        else:
            ys = [transfer(x, **node["function"]) for x in xs]
        values |= {port: net.node(port, y) for port, y in zip(ports, ys, strict=True)}
    net.load_state_dict(oracle["initial_matrices"])
    return net


def match(found, expected):
    for name, numbers in expected.items():
        np.testing.assert_allclose(
            found[name], np.array(numbers), rtol=1e-9, atol=1e-9, strict=True
        )


@pytest.mark.parametrize("path", ORACLES, ids=lambda path: path.stem)
def test_oracle(mode, path):
    oracle = json.loads(path.read_text())
    net, expected = build(oracle), oracle["expected"]
    inputs = {f"into {port}": rows for port, rows in oracle["inputs"].items()}
    if training := oracle["training"]:
        own = {p["name"]: p["learning_rate"] for p in oracle["projections"]}
        history = net.learn(
            inputs,
            oracle["targets"],
            loss=LOSSES[training["loss"]],
            reduction="sum" if training["loss"] == "sse" else "mean",
            optimizer={"sgd": gx.SGD, "adam": gx.Adam}[training["optimizer"]](
                training["learning_rate"],
                weight_decay=training["weight_decay"],
                rates={name: rate for name, rate in own.items() if rate not in (None, False)},
            ),
            epochs=training["epochs"],
            minibatch_size=training["minibatch_size"],
            optimizations_per_minibatch=training["optimizations_per_minibatch"],
            retain={"losses": "optimization_step", "outputs": "optimization_step"},
            execution_mode=mode,
        )
        match({"losses": history.losses}, {"losses": expected["losses"]})
        last = {n: np.split(x, training["epochs"])[-1] for n, x in history.outputs.items()}
        match(last, expected["last_epoch_outputs"])
        match(net.state_dict(), expected["final_matrices"])
    match(net.run(inputs, execution_mode=mode), expected["final_outputs"])
    match(net.state_dict(), expected["memory_after_run"])


def test_every_oracle_is_there():
    assert len(ORACLES) == 7
