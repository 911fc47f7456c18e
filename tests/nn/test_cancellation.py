"""Centring float32 data that lies far from 0, against NumPy in float64."""

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

CASES = [(1234.567, 0), (-98765.43, 0), (1234.567, 0.01), (3e5, 1)]


def far_from_zero(centre, spread, *shape):
    return np.float32(centre + spread * np.random.default_rng(0).standard_normal(shape))


def standardized(x, axis):
    x = np.float64(x)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def check_layer_norm(mode):
    net = gx.Composition()
    net.node("y", net.add("norm", gx.nn.LayerNorm(4096))(net.input("x", 4096)))
    x = np.stack([far_from_zero(*case, 4096) for case in CASES])
    close(net.run(x, execution_mode=mode)["y"], standardized(x, 1), 1e-3)


def test_layer_norm(mode):
    check_layer_norm(mode)


def test_layer_norm_in_compiled_torch():
    check_layer_norm("torch")


@pytest.mark.parametrize("length", [3001, "t"])
def test_var(mode, length):
    net = gx.Composition()
    net.node("y", gx.var(net.input("x", (length, 2)), axis=0, ddof=1))
    x = np.stack([far_from_zero(*case, 3001, 2) for case in CASES])
    found = net.run(x, execution_mode=mode)["y"]
    np.testing.assert_allclose(found, np.float64(x).var(1, ddof=1), rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("shape", [(3,), ("t", 3)])
def test_batch_norm(mode, shape):
    net = gx.Composition()
    net.node("y", net.add("norm", gx.nn.BatchNorm(3, momentum=1))(net.input("x", shape)))
    options = {"optimizer": gx.SGD(0), "retain": {"outputs": "run"}, "execution_mode": mode}
    for case in CASES:
        rows = far_from_zero(*case, 3001, 3)
        x = rows if len(shape) == 1 else gx.Ragged(rows, [0, 0, 1000, 3001])
        y = net.learn(x, x, minibatch_size=3001, **options).outputs["y"]
        close(y if len(shape) == 1 else y.values, standardized(rows, 0), 1e-3)
        mean, variance = (net.state_dict()[f"norm.running_{name}"] for name in ("mean", "var"))
        np.testing.assert_allclose(mean, np.float64(rows).mean(0), rtol=1e-7)
        np.testing.assert_allclose(variance, np.float64(rows).var(0, ddof=1), rtol=1e-3, atol=1e-9)
