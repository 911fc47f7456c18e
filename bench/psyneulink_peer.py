"""Two models built in PsyNeuLink, and the same models imported, ready to be timed.

Each function returns a pair of calls that do the same learning, in float64, from the same weights
and on the same data. Each call returns its model's first weight matrix, so that the pair can be
checked against each other.
"""

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import psyneulink as pnl

import graphc as gx


class Pair(NamedTuple):
    psyneulink: Callable[[], np.ndarray]
    graphc: Callable[[], np.ndarray]


def xor(epochs=1000):
    """2-10-1, one example a step, against PsyNeuLink's LLVM mode."""
    inputs = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    targets = np.array([[0.0], [1], [1], [0]])
    layers = [(2, pnl.Linear), (10, pnl.Logistic), (1, pnl.Logistic)]
    return _pair(layers, inputs, targets, pnl.ExecutionMode.LLVMRun, 2.0, epochs=epochs)


def mlp(examples=1024):
    """784-256-10 at minibatch 32, against PsyNeuLink's PyTorch mode."""
    rng = np.random.default_rng(0)
    inputs, targets = rng.random((examples, 784)), np.eye(10)[rng.integers(10, size=examples)]
    layers = [(784, pnl.Linear), (256, pnl.ReLU), (10, pnl.Logistic)]
    return _pair(layers, inputs, targets, pnl.ExecutionMode.PyTorch, 0.1, minibatch_size=32)


def _pair(layers, inputs, targets, mode, rate, **schedule):
    rng = np.random.default_rng(0)
    nodes = [pnl.TransferMechanism(input_shapes=size, function=kind()) for size, kind in layers]
    pathway = nodes[:1]
    for node, ((rows, _), (columns, _)) in zip(nodes[1:], pairwise(layers), strict=True):
        matrix = rng.uniform(-1, 1, (rows, columns)) / rows**0.5
        pathway += [pnl.MappingProjection(matrix=matrix), node]
    comp, first = pnl.AutodiffComposition(pathway, learning_rate=rate), pathway[1]
    net, options = gx.from_psyneulink(comp)

    def in_psyneulink():
        with warnings.catch_warnings(action="ignore"):
            data = {"inputs": {nodes[0]: inputs}, "targets": {nodes[-1]: targets}}
            comp.learn(data, execution_mode=mode, **schedule)
        return first.parameters.matrix.get(comp)

    def in_graphc():
        net.learn(inputs, targets, progress=False, **options, **schedule)
        return net.state_dict()[first.name]

    return Pair(in_psyneulink, in_graphc)
