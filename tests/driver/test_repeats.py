"""`seed` and `repeats`, with which `run` simulates."""

import copy

import numpy as np
import pytest
import scipy.stats

import graphc as gx
from tests.conftest import MODES
from tests.models import close, identical

X = np.array([[0.0], [10.0], [20.0]])
ROWS = [np.zeros(2), np.zeros(0), np.full(3, 10.0)]


def noisy(seed=0, shape=1):
    net = gx.Composition(dtype="float64", seed=seed)
    x = net.input("x", shape)
    net.node("y", x + gx.random.normal(x.shape))
    return net


def walker():
    """Its state sums its inputs, and `noise` shows each step's draw."""
    net = gx.Composition(dtype="float64")
    x, total = net.input("x", ()), net.state("total", 5.0)
    net.update(total, lambda total, x: total + x, x)
    net.node("before", total + 0)
    net.node("noise", gx.random.uniform())
    return net


def test_a_seed_pins_the_noise_and_moves_no_counter(mode):
    net, untouched = noisy(1), noisy(1)
    for _ in range(3):
        identical(net.run(X, seed=7, execution_mode=mode), noisy(7).run(X, execution_mode=mode))
        identical(net.run(X, execution_mode=mode), untouched.run(X, execution_mode=mode))
        close(net.run_one(X[0], seed=7, execution_mode=mode)["y"], noisy(7).run_one(X[0])["y"])
        identical(net.run_one(X[0]), untouched.run_one(X[0]))


def test_a_seed_leaves_state_to_be_updated(mode):
    net = walker()
    assert net.run([1, 2], seed=3, execution_mode=mode)["before"].tolist() == [5, 6]
    assert net.state_dict()["total"] == 8


@pytest.mark.parametrize("mode", [*MODES, "torch"])
def test_repeats_are_independent_draws(mode):
    found = noisy().run(X, repeats=3000, execution_mode=mode)["y"]
    assert found.shape == (3000, 3, 1)
    draws = (found - X).ravel()
    assert len(set(draws)) == 9000 and scipy.stats.kstest(draws, "norm").pvalue > 1e-3
    close(found, noisy().run(X, repeats=3000, execution_mode="numpy")["y"])


@pytest.mark.parametrize(("shape", "data"), [(1, X), (("time",), ROWS)])
def test_draws_do_not_depend_on_how_repeats_fall_into_steps(mode, shape, data):
    def rows(**options):
        found = noisy(shape=shape).run(data, execution_mode=mode, **options)["y"]
        return np.array([np.concatenate(list(each)) for each in found])

    many = rows(repeats=5000)
    for size in 1, 2:
        close(rows(repeats=4, minibatch_size=size), many[:4])
    close(rows(repeats=1), many[:1])
    close(many[0], np.concatenate(list(noisy(shape=shape).run(data)["y"])))
    assert len(np.unique(many)) == many.size


def test_the_next_call_draws_anew(mode):
    net = noisy()
    first, second = (net.run(X, repeats=4, execution_mode=mode)["y"] for _ in range(2))
    assert len(np.unique([first, second])) == 24


def test_each_repeat_starts_from_the_state_which_stays(mode):
    net = walker()
    found = net.run([1, 2, 3], repeats=4, execution_mode=mode)
    assert found["before"].tolist() == [[5, 6, 8]] * 4 and len(np.unique(found["noise"])) == 12
    assert net.run_one(1, repeats=2, execution_mode=mode)["before"].tolist() == [5, 5]
    assert net.state_dict()["total"] == 5


def test_repeats_share_no_batch_statistics(mode):
    net = gx.Composition(dtype="float64")
    norm = net.add("norm", gx.nn.BatchNorm(1, track_running_stats=False, eps=1e-12))
    net.node("y", norm(net.input("x", 1) + gx.random.normal(1)))
    found = net.run(X, repeats=4, execution_mode=mode)["y"]
    close([found.mean(1), found.var(1)], [np.zeros((4, 1)), np.ones((4, 1))])


def test_the_forms_of_results(mode):
    dense, ragged = noisy(), noisy(shape=("time",))
    options = {"repeats": 4, "seed": 1, "execution_mode": mode}
    assert dense.run_one(X[0], **options)["y"].shape == (4, 1)
    assert ragged.run_one(ROWS[2], **options)["y"].shape == (4, 3)
    assert dense.run(X[:0], **options)["y"].shape == (4, 0, 1)
    assert [x.lengths.tolist() for x in ragged.run(ROWS, **options)["y"]] == [[2, 0, 3]] * 4
    batched = dense.run(X, minibatch_size=2, batched_results=True, **options)["y"]
    close([np.concatenate(each) for each in batched], dense.run(X, **options)["y"])
    assert [list(map(len, each)) for each in batched] == [[2, 1]] * 4


def test_a_fault_names_its_example_and_moves_no_counter(mode):
    net = gx.Composition()
    index = gx.astype(net.input("x", ()) + gx.random.uniform(), "int64")
    net.node("y", net.parameter("w", [1.0, 2.0])[index] + gx.random.normal())
    twin = copy.deepcopy(net)
    with pytest.raises(gx.InputError, match="example 1"):
        net.run([0, 1.01], repeats=2000, execution_mode=mode)
    identical(net.run([0]), twin.run([0]))


@pytest.mark.parametrize(
    "option", [{"seed": -1}, {"seed": 0.5}, {"seed": 2**64}, {"repeats": 0}, {"repeats": 2.0}]
)
def test_bad_options_are_named(option):
    with pytest.raises(gx.InputError, match=next(iter(option))):
        noisy().run(X, **option)
