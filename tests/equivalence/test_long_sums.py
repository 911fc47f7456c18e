"""Float32 sums of very many equal terms, which one running total would swamp."""

import numpy as np
import pytest

import graphc as gx
from tests.conftest import MODES

TERM, LENGTH, TOLERANCE = np.float32(0.1), 1_000_003, 2e-5


def terms(*shape):
    return np.full(shape, TERM)


@pytest.mark.parametrize("columns", [(), (3,)])
def test_along_a_fixed_axis(mode, columns):
    net = gx.Composition()
    net.node("y", gx.sum(net.input("x", (LENGTH, *columns)), axis=0))
    result = net.run(terms(2, LENGTH, *columns), execution_mode=mode)["y"]
    np.testing.assert_allclose(result, LENGTH * float(TERM), TOLERANCE)


@pytest.mark.parametrize("mode", [*MODES, "torch"])
def test_along_a_ragged_axis_forward_and_backward(mode):
    net = gx.Composition()
    gain = net.input("gain", 3) * net.parameter("w", np.ones(3, "float32"))
    net.node("y", gx.sum(net.input("x", ("time", 3)) * gain, axis=0))
    inputs = {"x": [terms(LENGTH, 3), terms(5, 3)], "gain": np.ones((2, 3), "float32")}
    sums = np.array([[LENGTH] * 3, [5] * 3]) * float(TERM)
    np.testing.assert_allclose(net.run(inputs, execution_mode=mode)["y"], sums, TOLERANCE)

    options = {"optimizer": gx.SGD(1.0), "minibatch_size": 2, "execution_mode": mode}
    net.learn(inputs, np.zeros((2, 3)), loss="mse", **options)
    gradient = 2 * (sums**2).sum(0) / sums.size
    np.testing.assert_allclose(net.state_dict()["w"], 1 - gradient, 2 * TOLERANCE)
