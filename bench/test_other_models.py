"""An epoch of Adam on models beyond the listed workloads, beside eager PyTorch."""

import math
import statistics
import time
from functools import partial

import numpy as np
import pytest
import torch
from contenders import ROUNDS, SETTLE_SECONDS, isolated, timed
from other_models import attention, convolutions, perceptron
from with_graphc import training
from with_torch import epoch, tensors

import graphc as gx

MODELS = {
    "16-1024-16, minibatch 1,024": partial(perceptron, 16, 1024, 16, 1024),
    "3072-37-10, minibatch 512": partial(perceptron, 3072, 37, 10, 512),
    "10000-512-10, minibatch 128": partial(perceptron, 10_000, 512, 10, 128),
    "two convolutions on 16 × 16, minibatch 32": convolutions,
    "attention, fixed length 128, minibatch 32": partial(attention, 128, 128, 32),
    "attention, lengths 10 to 60, minibatch 32": partial(attention, 10, 60, 32),
    "attention, lengths 100 to 300, minibatch 8": partial(attention, 100, 300, 8),
    "attention, lengths 900 to 1,000, minibatch 2": partial(attention, 900, 1000, 2),
}


def jobs(model):
    net, inputs, minibatch, batches, forward = model
    weights = tensors(net.state_dict(), "cpu", grad=True)
    shape = (len(inputs), forward(weights, *batches[0]).shape[1])
    targets = np.random.default_rng(0).random(shape, np.float32)
    labelled = list(zip(torch.tensor(targets).split(minibatch), batches, strict=True))

    def loss(target, batch):
        return torch.nn.functional.mse_loss(forward(weights, *batch), target)

    return (
        training(net, inputs, targets, optimizer=gx.Adam(), minibatch_size=minibatch),
        partial(epoch, loss, torch.optim.Adam(weights.values(), fused=True), labelled),
    )


def seconds(name):
    """graphc's and PyTorch's, which take turns."""
    calls = {job: [] for job in jobs(MODELS[name]())}
    for _ in range(1 + ROUNDS):
        for job, done in calls.items():
            time.sleep(SETTLE_SECONDS)
            done.append(timed(job))
    for (_, ours), (_, theirs) in zip(*calls.values(), strict=True):
        assert math.isclose(ours, theirs, rel_tol=1e-3)
    return [statistics.median(taken for taken, _ in done[1:]) for done in calls.values()]


@pytest.mark.parametrize("name", MODELS)
def test_other_model(report, name):
    ours, theirs = isolated(seconds, name)
    row = {"LLVM mode, ms": 1e3 * ours, "PyTorch, ms": 1e3 * theirs, "ratio": theirs / ours}
    report("Other models", {"model": name, **row})
