"""Steps that add very many rows to one table."""

import numpy as np
import pytest

import graphc as gx


@pytest.mark.parametrize("rows", [3, 100_000])
@pytest.mark.parametrize("length", ["word", 250_000])
@pytest.mark.parametrize("minibatch", [1, 4])
def test_a_million_equal_terms_for_one_row(rows, length, minibatch):
    net = gx.Composition()
    table, x = net.parameter("table", np.zeros((rows, 2))), net.input("x", (length,), "int64")
    net.node("y", gx.sum(table[x]))
    options = {"loss": lambda y, t: y * t, "reduction": "sum", "minibatch_size": minibatch}
    net.learn(np.ones((4, 250_000), int), np.full(4, 0.1), optimizer=gx.SGD(1), **options)
    np.testing.assert_allclose(net.state_dict()["table"][:3, 0], [0, -1e5, 0], 1e-6)
