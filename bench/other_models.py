"""Models beyond the listed workloads, each in graphc and batched by hand in eager PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import graphc as gx


class Model(NamedTuple):
    net: gx.Composition
    inputs: object
    minibatch: int
    batches: list[tuple]
    forward: Callable
    """PyTorch's. It takes the weights by name, then one of `batches`."""


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _dense(net, x, minibatch, forward):
    return Model(net, x, minibatch, [(part,) for part in torch.tensor(x).split(minibatch)], forward)


def perceptron(inputs, width, outputs, minibatch):
    net = gx.Composition()
    hidden = gx.tanh(net.add("a", gx.nn.Linear(inputs, width))(net.input("x", inputs)))
    net.node("y", net.add("b", gx.nn.Linear(width, outputs))(hidden))

    def forward(weights, x):
        return _linear(weights, "b", _linear(weights, "a", x).tanh())

    return _dense(net, _normal(16 * minibatch, inputs), minibatch, forward)


def convolutions():
    """Two of 3 × 3, written by hand as slices with the channels last."""
    net, channels = gx.Composition(), {"a": (3, 32), "b": (32, 64)}
    image = net.input("x", (16, 16, 3))
    for name, (before, after) in channels.items():
        size = image.shape[0] - 2
        parts = [image[i : i + size, j : j + size] for i in range(3) for j in range(3)]
        image = gx.relu(net.add(name, gx.nn.Linear(9 * before, after))(gx.concat(parts, axis=2)))
    net.node("y", gx.mean(image, axis=(0, 1)))

    def forward(weights, x):
        x = x.permute(0, 3, 1, 2)
        for name, (before, after) in channels.items():
            kernel = weights[f"{name}.weight"].view(after, 3, 3, before).permute(0, 3, 1, 2)
            x = F.conv2d(x, kernel, weights[f"{name}.bias"]).relu()
        return x.mean((2, 3))

    return _dense(net, _normal(256, 16, 16, 3), 32, forward)


def attention(shortest, longest, minibatch, width=64, heads=4):
    """Its axis is ragged unless all lengths are equal. PyTorch then pads each minibatch."""
    net, is_ragged = gx.Composition(), shortest < longest
    x = net.input("x", ("word" if is_ragged else longest, width))
    parts = (net.add(name, gx.nn.Linear(width, width))(x) for name in "qkv")
    q, k, v = (gx.transpose(part.reshape(-1, heads, width // heads), (1, 0, 2)) for part in parts)
    mixed = gx.softmax(q @ gx.transpose(k, (0, 2, 1)) / (width // heads) ** 0.5) @ v
    net.node("y", gx.mean(gx.tanh(gx.transpose(mixed, (1, 0, 2)).reshape(-1, width)), axis=0))

    def forward(weights, x, is_real):
        parts = (_linear(weights, name, x).unflatten(2, (heads, -1)) for name in "qkv")
        mask = is_real[:, None, None] if is_ragged else None
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), mask)
        rows = mixed.transpose(1, 2).flatten(2).tanh()
        if not is_ragged:
            return rows.mean(1)
        return (rows * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)

    def padded(sequences):
        x = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
        return x, torch.arange(x.shape[1]) < torch.tensor([[len(rows)] for rows in sequences])

    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 4 * minibatch)
    sequences = np.split(_normal(lengths.sum(), width), np.cumsum(lengths)[:-1])
    batches = [padded(sequences[i : i + minibatch]) for i in range(0, len(lengths), minibatch)]
    inputs = gx.Ragged.from_list(sequences) if is_ragged else np.stack(sequences)
    return Model(net, inputs, minibatch, batches, forward)
