"""Members whose momentum comes and goes, against `torch.optim`."""

import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import close

MOMENTA = [[0, 0.5, 0.9, 0], [0.5, 0, 0.9, 0], [0.5, 0.8, 0, 0.7]]
"""By phase, then by member."""
X, Y = np.array([1.0, -2.0, 0.5]), np.array([2.0, 1.0, -1.0])
KINDS = [("SGD", {"dampening": 0.5}), ("RMSprop", {})]


def population():
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", 0.3) * net.input("x", ()))
    return gx.Population.repeat(net, 4)


def in_torch(kind, options):
    found = []
    for momenta in zip(*MOMENTA, strict=True):
        w = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
        optimizer = getattr(torch.optim, kind)([w], 0.05, momentum=1, **options)
        if kind == "RMSprop":  # which makes its buffer in its first step or never
            w.grad = 0 * w.detach()
            optimizer.step()
        for momentum in momenta:
            optimizer.param_groups[0]["momentum"] = momentum
            for x, y in zip(X, Y, strict=True):
                optimizer.zero_grad()
                ((w * x - y) ** 2).backward()
                optimizer.step()
        found.append(w.item())
    return found


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_in_a_callback(kind, options, mode):
    members, optimizer = population(), getattr(gx, kind)(0.05, **options)

    def change(event):
        optimizer.momentum = gx.each(MOMENTA[event.epoch])

    callbacks = {"before_minibatch": change}
    members.learn(X, Y, optimizer=optimizer, epochs=3, callbacks=callbacks, execution_mode=mode)
    close(members.state_dict()["w"], in_torch(kind, options))


@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize(
    "between", [lambda x: x, lambda x: x[:], lambda x: pickle.loads(pickle.dumps(x)), gx.Population]
)
def test_between_calls(kind, options, between):
    members = population()
    members.optimizer = getattr(gx, kind)(0.05, **options)
    for momenta in MOMENTA:
        members = between(members)
        alone = list(members)
        members.optimizer.momentum = gx.each(momenta)
        members.learn(X, Y, execution_mode="numpy")
    close(members.state_dict()["w"], expected := in_torch(kind, options))
    for net, momentum, weight in zip(alone, MOMENTA[-1], expected, strict=True):
        net.optimizer.momentum = momentum
        net.learn(X, Y, execution_mode="numpy")
        close(net.state_dict()["w"], weight)
