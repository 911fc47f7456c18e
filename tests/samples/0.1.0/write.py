"""How graphc 0.1.0 wrote this folder. It is a record, and must not be run with a later graphc."""

import pickle
from pathlib import Path

import numpy as np
import torch
from samples import (
    INPUTS,
    LESSON,
    OPTIMIZERS,
    SEQUENCES,
    TARGETS,
    X,
    Y,
    everything,
    linear,
    running_sum,
    stateful,
    tied,
)

import graphc as gx

HERE = Path(__file__).parent


def store(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))


pairs = {}
for kind, arguments in OPTIMIZERS.items():
    net = linear()
    net.learn(X, Y, optimizer=getattr(gx, kind)(**arguments), minibatch_size=4, epochs=3)
    pairs[kind] = net, net.optimizer
store("compositions", {kind: net for kind, (net, _) in pairs.items()})
store("optimizers", {kind: optimizer for kind, (_, optimizer) in pairs.items()})
store("compositions-with-optimizers", pairs)

histories = {}
still = {"optimizer": gx.SGD(0), "epochs": 2, "minibatch_size": 2}
for scale in ("optimization_step", "trial", "minibatch", "epoch", "run"):
    retain = dict.fromkeys(("losses", "outputs", "targets"), scale)
    shuffle = scale in ("epoch", "run")
    histories[scale] = linear().learn(X, Y, retain=retain, shuffle=shuffle, **still)
retain = {"outputs": "minibatch"}
histories["read"] = linear().learn(X, Y, retain=retain, validation=(X[:1], Y[:1]), **still)
assert histories["read"].outputs
histories["unread"] = linear().learn(X, Y, retain=retain, validation=(X[:1], Y[:1]), **still)
histories["batched"] = linear().learn(X, Y, retain=retain, batched_results=True, **still)
zeros = [np.zeros((len(x), 2)) for x in SEQUENCES]
histories["ragged"] = running_sum().learn(SEQUENCES, zeros, retain=retain, **still)
histories["plain"] = linear().learn(X, Y, **still)
store("histories", histories)

store(
    "values",
    {
        "ragged": gx.Ragged.from_list(SEQUENCES),
        "outputs": linear().outputs,
        "mode": gx.ExecutionMode.NUMPY,
        "scale": gx.LearningScale.EPOCH,
        "unused optimizer": gx.SGD(0.5, rates={"w": 0.1}),
    },
)

modules = {build.__name__: build().to_torch() for build in (linear, running_sum, stateful, tied)}
modules["stateful"](torch.tensor(X))
torch.save(modules, HERE / "modules.pt")
tied().save(HERE / "tied.safetensors")

net = everything()
net.learn(INPUTS, TARGETS, optimizer=gx.Adam(0.05, rates={"cell": 0.02}), epochs=2, **LESSON)
net.run(INPUTS)
net.save(HERE / "everything.safetensors")
sequel = {"losses": net.learn(INPUTS, TARGETS, **LESSON).losses, "y": net.run(INPUTS)["y"]}
np.savez(HERE / "everything-goes-on.npz", **sequel, **net.state_dict())
