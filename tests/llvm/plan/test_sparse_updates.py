"""Updates of a table that visit only the rows that were looked up."""

import math

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.plan import sparse_updates
from tests.llvm.models import learns_as_torch, normal
from tests.models import identical

ROWS = 2000


def words(lengths):
    """Few enough different ones that they repeat, within an example and between examples."""
    rng = np.random.default_rng(0)
    return [rng.choice([0, 3, 17, 500, ROWS - 1], length) for length in lengths]


def model(shape=(19,), look_up=lambda net, table, x: table[x], dtype="float64"):
    net = gx.Composition(dtype=dtype)
    table, x = net.parameter("table", normal(ROWS, *shape)), net.input("x", ("word",), "int64")
    net.node("y", gx.reshape(gx.sum(gx.tanh(look_up(net, table, x))), (1,)))
    return net


def visits_every_row(net, **options):
    lines = net.explain("schedule", loss="mse", **options).splitlines()
    return any(line.startswith(f"for [{ROWS}") for line in lines)


def learns_as_pytorch(net, **options):
    return learns_as_torch(net, words([5, 0, 1, 40, 0, 0, 9]), normal(7, 1), **options)


@pytest.mark.parametrize("minibatch", [1, 2])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (19,), (2, 5)])
def test_rows_of_any_shape(isa, shape, minibatch):
    net = model(shape)
    assert not visits_every_row(net, minibatch_size=minibatch)
    assert learns_as_pytorch(net, minibatch_size=minibatch)


def test_a_table_that_is_looked_up_along_two_axes(isa):
    net = model((19,), lambda net, table, x: table[x, x % 19])
    assert not visits_every_row(net, minibatch_size=2)
    assert learns_as_pytorch(net, minibatch_size=2)


def twice(net, table, x):
    return table[x] * table[ROWS - 1 - x]


def test_a_table_that_is_looked_up_twice(isa):
    net = model(look_up=twice)
    assert not visits_every_row(net, minibatch_size=2)
    assert learns_as_pytorch(net, minibatch_size=2)


@pytest.mark.parametrize("options", [{}, {"look_up": twice}])
def test_the_bits_are_those_of_the_whole_update(monkeypatch, options):
    weights = []
    for sparseness in (0, math.inf):
        monkeypatch.setattr(sparse_updates, "_SPARSENESS", sparseness)
        net = model(dtype="float32", **options)
        assert visits_every_row(net, minibatch_size=3) == bool(sparseness)
        net.learn(words([50, 7, 0, 31]), normal(4, 1), optimizer=gx.SGD(0.01), minibatch_size=3)
        weights.append(net.state_dict())
    identical(*weights)


def tied(net, table, x):
    return table[x] @ table.T / 20


def with_a_learned_first_row(net, table, x):
    """Another scatter then reads the table's gradient."""
    first = net.parameter("firsts", normal(4, 19, seed=1))[gx.arange(1) + 2]
    return (table + gx.concat([first, gx.zeros((ROWS - 1, 19))]))[x]


def before_a_row_of_zeros(net, table, x):
    return gx.concat([table, gx.zeros((1, 19))])[x + 1]


@pytest.mark.parametrize(
    ("model_options", "options"),
    [
        ({}, {"optimizer": gx.SGD(0.01, momentum=0.9)}),
        ({}, {"optimizer": gx.SGD(0.01, weight_decay=0.1)}),
        ({}, {"optimizer": gx.Adam()}),
        ({}, {"max_grad_norm": 0.1}),
        ({"look_up": tied}, {}),
        ({"look_up": with_a_learned_first_row}, {}),
        ({"look_up": before_a_row_of_zeros}, {}),
    ],
)
def test_what_needs_every_row_gets_it(model_options, options):
    assert learns_as_pytorch(model(**model_options), minibatch_size=2, **options)


def test_a_state_that_picks_the_row_and_then_moves_on():
    def at_cursor(net, table, x):
        cursor = net.state("cursor", np.array(2))
        net.update(cursor, lambda cursor: cursor + 1)
        return table[cursor]

    assert learns_as_pytorch(model(look_up=at_cursor))


def test_a_bad_step_changes_no_row():
    net, expected, x, y = model(), model(), words([4, 4, 4]), normal(3, 1)
    y[2] = np.nan
    with pytest.raises(gx.DivergenceError, match="step 2"):
        net.learn(x, y)
    expected.learn(x[:2], y[:2], execution_mode="torch-eager")
    np.testing.assert_allclose(net.state_dict()["table"], expected.state_dict()["table"], 1e-9)
