"""When `run` and `learn` update state."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.models import close


def accumulator():
    net = gx.Composition(dtype="float64")
    x, total = net.input("x", ()), net.state("total", 0.0)
    net.node("y", net.parameter("w", 1.0) * x + total)
    net.node("double", net.parameter("two", 2.0) * x)
    net.update(total, lambda total, x: 10 * total + x, x)
    return net


def total(net):
    return net.state_dict()["total"]


def test_state_between_trials(mode):
    net = gx.Composition()
    net.input("x", ())
    h = net.state("h", 0.0)
    net.update(h, lambda h, new: new, net.node("y", 0.5 * (0.5 * h + 1) + 1))
    assert net.run([0, 0], execution_mode=mode)["y"].tolist() == [1.5, 1.875]
    net.reset_state()
    assert net.run([0], execution_mode=mode)["y"].tolist() == [1.5]
    net.reset_state()
    assert [net.run_one(0, execution_mode=mode)["y"] for _ in range(2)] == [1.5, 1.875]


def test_a_minibatch_reads_the_state_before_it_and_updates_in_order(mode):
    net = accumulator()
    assert net.run([1, 2, 3], minibatch_size=2, execution_mode=mode)["y"].tolist() == [1, 2, 15]
    assert total(net) == 123


def test_what_does_not_update(mode):
    net, x, y = accumulator(), [1, 2], {"y": [0, 0]}
    net.run(x, outputs="double", execution_mode=mode)
    net.run(x, update_state=False, execution_mode=mode)
    net.run_one(1, update_state=False, execution_mode=mode)
    net.gradients(x, y, execution_mode=mode)
    net.learn(x, y, update_state=False, execution_mode=mode)
    net.learn(x, {"double": x}, retain={"outputs": "run"}, execution_mode=mode)
    assert total(net) == 0
    net.learn(x, y, validation=([7], {"y": [7]}), execution_mode=mode)
    assert total(net) == 12


def test_updates_interleave_and_a_state_that_no_node_reads_is_updated(mode):
    net = gx.Composition()
    x, log = net.input("x", (), dtype="int64"), net.state("log", np.int64(0))
    net.node("y", x + 1)
    net.update(log, lambda log, x: 10 * log + x, x)
    net.update(log, lambda log: 10 * log + 9)
    net.run([1, 2], minibatch_size=2, execution_mode=mode)
    assert net.state_dict()["log"] == 1929


def test_the_update_takes_the_last_optimization_steps_values(mode):
    """The weight halves in each step, so the three steps see 8, 4 and 2."""
    net = gx.Composition(dtype="float64")
    y, seen = net.node("y", net.parameter("w", 8.0) * net.input("x", ())), net.state("seen", 0.0)
    net.update(seen, lambda seen, y: seen + y, y)
    net.learn([1], [0], optimizer=gx.SGD(0.25), optimizations_per_minibatch=3, execution_mode=mode)
    assert net.state_dict() == {"w": 1, "seen": 2}


@pytest.mark.parametrize("sync", [{}, {"parameters": None}])
def test_a_callback_may_reset_the_state(mode, sync):
    net = accumulator()
    history = net.learn(
        [1, 2],
        {"y": [0, 0]},
        optimizer=gx.SGD(0),
        epochs=2,
        sync=sync,
        retain={"outputs": "trial"},
        callbacks={"epoch": lambda event: net.reset_state()},
        execution_mode=mode,
    )
    assert (history.outputs["y"].tolist(), total(net)) == ([1, 3, 1, 3], 0)


def test_a_failed_run_leaves_the_state(mode):
    net = gx.Composition()
    count = net.state("count", np.int64(0))
    net.node("y", net.input("x", 3)[count])
    net.update(count, lambda count: count + 1)
    with pytest.raises(gx.InputError, match="example 3"):
        net.run(np.ones((5, 3)), execution_mode=mode)
    assert net.run([[4, 5, 6]] * 2, execution_mode=mode)["y"].tolist() == [4, 5]


def test_batch_norm_used_twice_updates_twice_in_every_step(mode):
    net = gx.Composition(dtype="float64")
    norm, x = net.add("norm", gx.nn.BatchNorm(2)), net.input("x", 2)
    net.node("y", norm(2 * norm(x) + x))
    net.node("other", norm(net.input("unsupplied", 2)))
    x = np.random.default_rng(0).standard_normal((5, 2))
    options = {"minibatch_size": 5, "optimizations_per_minibatch": 2, "execution_mode": mode}
    net.learn({"x": x}, {"y": x}, optimizer=gx.SGD(0), **options)

    theirs, x = torch.nn.BatchNorm1d(2).double(), torch.tensor(x)
    for _ in range(2):
        theirs(2 * theirs(x) + x)
    for name, tensor in theirs.state_dict().items():
        close(net.state_dict()[f"norm.{name}"], tensor.numpy())


def test_an_update_runs_when_its_state_is_read_through_another(mode):
    net = gx.Composition()
    speed, place, other = (net.state(name, 0.0) for name in ("speed", "place", "other"))
    x = net.input("x", ())
    net.update(speed, lambda speed: speed + x)
    net.update(place, lambda place: place + speed)
    net.update(other, lambda other: other + place)
    net.node("where", place)
    net.node("rest", speed + other)
    assert net.run([1, 2, 3], outputs="where", execution_mode=mode)["where"].tolist() == [0, 0, 1]
    assert net.state_dict() == {"speed": 6, "place": 4, "other": 0}


def previous_input():
    net = gx.Composition(dtype="float64")
    x, last = net.input("x", ()), net.state("last", 0.0)
    net.node("y", net.parameter("w", 1.0) * last)
    net.update(last, lambda last: x)
    return net


@pytest.mark.parametrize("sync", [{}, {"parameters": None}])
def test_validation_goes_as_run_does_on_a_copy_of_the_state(mode, sync):
    net, held_out = previous_input(), ([1, 2, 3, 4], [7, 1, 2, 3])
    options = {"epochs": 3, "minibatch_size": 2, "sync": sync, "execution_mode": mode}
    history = net.learn([5, 7], [0, 0], optimizer=gx.SGD(0), validation=held_out, **options)
    assert history.validation_losses.tolist() == [0, 0, 0]
    assert history.epoch_losses.tolist() == [0, 49, 49]
    assert net.state_dict()["last"] == 7


def test_compiled_torch_validates_with_state():
    held_out = [1, 2, 3, 4], [0, 1, 2, 3]
    history = previous_input().learn([0], [0], validation=held_out, execution_mode="torch")
    assert history.validation_losses.tolist() == [0]


def test_validation_updates_no_state_that_learning_would_not(mode):
    held_out = [1, 2, 3, 4], [0, 1, 2, 3]
    options = {"validation": held_out, "update_state": False, "execution_mode": mode}
    assert previous_input().learn([0], [0], **options).validation_losses.tolist() == [3.5]


def test_validation_keeps_a_state_that_only_it_reads(mode):
    net = accumulator()
    options = {"epochs": 2, "validation": ([1, 2], {"y": [1, 3]}), "execution_mode": mode}
    assert net.learn([1], {"double": [2]}, **options).validation_losses.tolist() == [0, 0]
    assert total(net) == 0


def test_validation_needs_no_input_for_a_state_that_it_does_not_read(mode):
    net = previous_input()
    net.update(net.state("log", 0.0), lambda log, z: log + z, net.input("z", ()))
    held_out = {"x": [1, 2]}, [0, 1]
    history = net.learn({"x": [0], "z": [5]}, [0], validation=held_out, execution_mode=mode)
    assert (history.validation_losses.tolist(), net.state_dict()["log"]) == ([0], 5)
