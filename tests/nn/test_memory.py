"""EpisodicMemory against its formulas, written as a PyTorch loop."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import close

FIELDS = {"key": 3, "cue": 2, "value": 2}
SHARES = {"key": 0.75, "cue": 0.25}


def retrieve(slots, query, gain, threshold, normalize):
    scores = 0
    for name, share in SHARES.items():
        norms = slots[name].norm(dim=1).clamp(min=1e-12) * query[name].norm().clamp(min=1e-12)
        scores = scores + gain * share * (slots[name] @ query[name]) / (norms if normalize else 1)
    live = scores.abs() > threshold
    return scores[live].softmax(0) @ slots["value"][live]


def store(slots, example, decay):
    weakest = sum(rows.norm(dim=1) for rows in slots.values()).argmin()
    for name in slots:
        slots[name] = slots[name] * (1 - decay)
        slots[name][weakest] = example[name].detach()


def remembering(**options):
    net = gx.Composition(dtype="float64")
    fields = {name: net.input(name, size) for name, size in FIELDS.items()}
    fields["key"] = fields["key"] * net.parameter("w", np.ones(3))
    memory = net.add("em", gx.nn.EpisodicMemory(3, FIELDS, {"key": 3, "cue": 1}, **options))
    net.node("y", memory(**fields)["value"])
    return net


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("normalize", [True, False])
def test_learning(mode, size, normalize):
    options = {"gain": 2.0, "threshold": 0.3, "normalize": normalize}
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=(9, width)) for name, width in FIELDS.items()}
    slots = {name: torch.zeros(3, width, dtype=torch.float64) for name, width in FIELDS.items()}
    w, losses = torch.ones(3, dtype=torch.float64, requires_grad=True), []
    for first in range(0, 9, size):
        batch = [
            {k: torch.tensor(x[i]) for k, x in data.items()} for i in range(first, first + size)
        ]
        batch = [{**example, "key": example["key"] * w} for example in batch]
        loss = sum(((retrieve(slots, x, **options) - x["value"]) ** 2).mean() for x in batch) / size
        w = w - 0.1 * torch.autograd.grad(loss, w)[0]
        losses.append(loss.item())
        for example in batch:
            store(slots, example, decay=0.1)

    net = remembering(decay=0.1, **options)
    history = net.learn(
        data, data["value"], optimizer=gx.SGD(0.1), minibatch_size=size, execution_mode=mode
    )
    close(history.losses, losses)
    for name, expected in {"w": w, **{f"em.{name}": rows for name, rows in slots.items()}}.items():
        close(net.state_dict()[name], expected)


def test_an_empty_memory_and_a_zero_query_give_zeros(mode):
    data = {name: np.zeros((1, width)) for name, width in FIELDS.items()}
    loss, gradients = remembering().gradients(data, np.ones((1, 2)), execution_mode=mode)
    close(loss, 1.0)
    close(gradients["w"], np.zeros(3))


def test_a_query_needs_only_keys_and_stores_nothing(mode):
    net = gx.Composition()
    memory = net.add("em", gx.nn.EpisodicMemory(2, {"key": 2, "value": 1}, {"key": 1}))
    key = net.input("key", 2)
    with pytest.raises(gx.InputError, match="store=False"):
        memory(key=key)
    with pytest.raises(gx.ShapeError, match="the field `value`"):
        memory(key=key, value=key)
    net.node("y", memory(key=key, store=False)["value"])
    net.load_state_dict({"em.key": np.eye(2), "em.value": [[5], [7]]})
    close(net.run([[0, 3], [2, 0], [0, 1]], execution_mode=mode)["y"], [[7], [5], [7]])
    close(net.state_dict()["em.key"], np.eye(2))


@pytest.mark.parametrize("weights", [{}, {"key": 0}, {"key": -1}, {"other": 1}])
def test_bad_weights(weights):
    with pytest.raises(gx.InputError, match="weights"):
        gx.nn.EpisodicMemory(2, {"key": 2}, weights)
