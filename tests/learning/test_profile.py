"""`profile`. Its clock here counts the interpreter's arithmetic, so no test depends on speed."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import graphc as gx
from graphc.ir.arrays import Contract
from graphc.learning import profiling
from graphc.saving import files
from tests.learning.optimizers import MyAdam
from tests.models import data, identical, mlp
from tests.populations.alone import restless, sequences


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_STEPS", 1)
    monkeypatch.setattr(profiling, "_MOST_ROUNDS", 1)


@pytest.mark.parametrize(("targets", "expected"), [(None, (1, 1)), (data(5)[1], (2, 3))])
def test_each_layer_has_the_time_of_its_own_products(monkeypatch, targets, expected):
    """The first layer of a learning step has no gradient to pass on."""
    clock, evaluate = [0.0], Contract.evaluate

    def ticking(self, a, b):
        result = evaluate(self, a, b)
        clock[0] += np.sqrt(a.size * b.size * result.size)
        return result

    monkeypatch.setattr(Contract, "evaluate", ticking)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    table = mlp().profile(data(5)[0], targets, minibatch_size=5, execution_mode="numpy")
    assert list(table.seconds)[:4] == ["fc1", "hidden", "fc2", "y"]
    assert list(table.seconds.values()) == [expected[0] * 60, 0, expected[1] * 40, 0, 0]
    assert repr(table).splitlines()[-1].split()[::2] == ["(all)", "100%"]


def test_it_changes_nothing(mode):
    net, optimizer = restless(0) if mode == "numpy" else mlp(), MyAdam(gx.schedules.linear(1, 0, 9))
    given = sequences(4) if mode == "numpy" else data(4)
    before, options = copy.deepcopy(net), {"minibatch_size": 2, "execution_mode": mode}
    table = net.profile(*given, optimizer=optimizer, max_grad_norm=1, epochs=5, **options)
    (found, arrays), (expected, others) = (files.unpack(x.__getstate__()) for x in (net, before))
    identical(arrays, others)
    assert found == expected
    assert not optimizer._slots and optimizer.lr(0) == 1
    names = {"cell", "norm", "out", "y"} if mode == "numpy" else {"fc1", "fc2", "y"}
    assert table.seconds.keys() >= names and sum(table.seconds.values()) > 0


def test_a_loss_may_read_the_compositions_values():
    net = mlp()
    scale = net.parameter("scale", 2.0)
    table = net.profile(*data(), loss=lambda y, t: scale * gx.sum(y), execution_mode="numpy")
    assert "(loss and updates)" in table


def test_a_run_of_some_outputs():
    net = restless(0)
    table = net.profile(sequences(4)[0], outputs="steps", execution_mode="numpy")
    assert list(table.seconds)[:2] == ["cell", "steps"] and "out" not in table.seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minibach_size": 2}, "Did you mean 'minibatch_size'"),
        ({"distributed": True}, "one process"),
        ({"loss": lambda y, t: gx.sum(gx.log(0 * y))}, "not finite"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(gx.GraphcError, match=message):
        mlp().profile(*data(), execution_mode="numpy", **options)
