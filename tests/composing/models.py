"""Small compositions, and three examples for them."""

import numpy as np

import graphc as gx

X = np.array([[1.0, -2.0], [0.5, 3.0], [-1.0, 0.25]])


def two_heads():
    net = gx.Composition(dtype="float64")
    x, context = net.input("x", 2), net.input("context", 2)
    hidden = net.node("hidden", gx.tanh(net.add("fc", gx.nn.Linear(2, 2))(x)))
    net.node("plain", net.add("head", gx.nn.Linear(2, 1))(hidden))
    net.node("gated", hidden * context * net.parameter("gain", 2))
    return net


def accumulator():
    net = gx.Composition(dtype="float64")
    h = net.state("h", np.zeros(2))
    net.update(h, lambda h, x: 0.5 * h + x, net.input("x", 2))
    net.node("y", h)
    return net
