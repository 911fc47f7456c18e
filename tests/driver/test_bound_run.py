"""`run_one` and a small `run`, which take a shorter path once they are warm."""

import threading

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.driver import bound_run, running
from tests.models import close, data, identical, mlp, predicted

X, Y = data(7)


@pytest.fixture
def long_calls(monkeypatch):
    """Grows with each call that takes the general path."""
    taken, run = [], running.run
    monkeypatch.setattr(running, "run", lambda *a, **k: taken.append(1) or run(*a, **k))
    return taken


def test_run_one_gives_results_to_keep(mode):
    net = mlp()
    examples = [
        X[0],
        X[1],
        {"x": X[2]},
        {"x": X[3]},
        X[4].tolist(),
        torch.tensor(X[5]),
        {"x": X[6]},
    ]
    close([net.run_one(x, execution_mode=mode)["y"] for x in examples], predicted(net, X)[1])


def test_run_one_follows_the_weights_and_the_graph(mode):
    net = mlp()
    for change in (
        lambda: None,
        lambda: None,
        lambda: None,
        lambda: net.learn(X, Y, optimizer=gx.SGD(0.1), execution_mode="numpy"),
        lambda: net.select(outputs="hidden").load_state_dict(
            {"fc1.bias": np.ones(4)}, strict=False
        ),
    ):
        change()
        close(net.run_one(X[0], execution_mode=mode)["y"], predicted(net, X)[1][0])
    net.outputs = ["hidden"]
    assert list(net.run_one(X[0], execution_mode=mode)) == ["hidden"]


@pytest.mark.parametrize("example", [X[:1], X[0, :1], X[0] * 1j, {"x": X[0], "z": X[0]}, {}])
def test_run_one_still_checks_when_warm(mode, example):
    net = mlp()
    for _ in range(2):
        for warming in X[0], {"x": X[0]}:
            net.run_one(warming, execution_mode=mode)
    with pytest.raises(gx.InputError):
        net.run_one(example, execution_mode=mode)


def test_run_one_with_indices_and_ragged_rows(mode):
    net = gx.Composition()
    net.node("picked", net.parameter("table", [10, 20, 30])[net.input("i", (), dtype="int64")])
    net.node("doubled", 2 * net.input("x", ("time",)))
    pick = lambda i: net.run_one({"i": i}, outputs="picked", execution_mode=mode)["picked"]  # noqa: E731
    assert [pick(np.int64(0)), pick(np.int32(-1)), pick(1), pick(np.float32(2))] == [10, 30, 20, 30]
    for bad in (np.int64(3), np.float64(0.5)):
        with pytest.raises(gx.InputError, match="example 0"):
            pick(bad)
    assert net.run_one({"i": 0, "x": [1, 2]}, execution_mode=mode)["doubled"].tolist() == [2, 4]


def test_run_one_reads_any_layout_when_warm(mode):
    net = gx.Composition()
    net.input("unused", 2)
    net.node("y", net.input("x", (2, 3)) * net.input("scale", ()))
    clean = np.arange(6, dtype=np.float32).reshape(2, 3)
    misaligned = np.frombuffer(b"\0" + clean.tobytes(), np.float32, offset=1).reshape(2, 3)
    layouts = [clean, clean, clean.copy("F"), clean, clean[::-1].copy()[::-1], misaligned]
    layouts += [clean.astype(">f4"), clean.astype(np.int32), np.ma.array(clean), clean]
    for scale, x in enumerate(layouts):
        example = {"x": x.copy("K") if x is clean else x, "scale": np.array(scale, np.float32)}
        example["unused"] = np.zeros(2, np.float32)
        close(net.run_one(example, execution_mode=mode)["y"], scale * clean)
    for name, wrong in ("x", clean.T.copy()), ("x", clean.ravel()), ("unused", clean[0]):
        net.run_one(example, execution_mode=mode)
        with pytest.raises(gx.InputError, match=repr(name)):
            net.run_one(example | {name: wrong}, execution_mode=mode)


def test_run_one_checks_indices_in_arrays_when_warm(mode):
    net = gx.Composition()
    net.node("y", net.parameter("table", [10, 20, 30])[net.input("i", 2, dtype="int64")])
    for indices, picked in ([0, 1], [10, 20]), ([2, -1], [30, 30]), ([1, 0], [20, 10]):
        assert net.run_one(np.array(indices), execution_mode=mode)["y"].tolist() == picked
        with pytest.raises(gx.InputError, match="example 0"):
            net.run_one(np.array([0, 3]), execution_mode=mode)


def two_axes():
    net = gx.Composition(dtype="float64")
    x, weights = net.input("x", ("time", 2)), net.input("weights", ("time",))
    keys = net.input("keys", ("key", 2))
    net.node("sums", gx.scan(lambda s, row: (s + row, s + row), gx.zeros(2), x)[1])
    net.node("match", gx.sum(keys @ x.T * weights, 1))
    net.node("mean", gx.sum(x, 0) / 2)
    return net


def test_run_one_on_any_lengths(long_calls, monkeypatch):
    monkeypatch.setattr(bound_run, "ROOM_BYTES", 40 * 100)  # 100 steps of "time"
    net, rng, kept = two_axes(), np.random.default_rng(0), []
    for time, key in (3, 2), (9, 4), (0, 3), (100, 0), (101, 1), (1, 1), (2, 5):
        x, weights, keys = rng.random((time, 2)), rng.random(time), rng.random((key, 2))
        found = net.run_one({"x": x, "weights": weights, "keys": keys})
        kept.append((found, [x.cumsum(0), keys @ x.T @ weights, x.sum(0) / 2]))
    for found, expected in kept:
        for name, values in zip(("sums", "match", "mean"), expected, strict=True):
            close(found[name], values)
    assert len(long_calls) == 3  # the first two, and the one with no room


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weights": np.ones(2)}, "lengths must match"),
        ({"weights": np.ones(4)}, "lengths must match"),
        ({"weights": 1.0}, "'weights'"),
        ({"keys": np.ones((3, 1))}, "'keys'"),
        ({"keys": np.ones(2)}, "'keys'"),
        ({"x": "text"}, "'x'"),
    ],
)
def test_run_one_checks_ragged_rows_when_warm(wrong, message):
    net, example = two_axes(), {"x": np.ones((3, 2)), "weights": np.ones(3), "keys": [[1, 2]]}
    for _ in range(3):
        assert net.run_one(example)["match"] == 9
        with pytest.raises(gx.InputError, match=message):
            net.run_one(example | wrong)


def test_run_one_with_a_derived_length():
    net = gx.Composition()
    x = net.input("x", ("time",))
    net.node("steps", x[1:] - x[:-1])
    for x in [1, 2, 4], [3, 0], [0, 1, 3, 6]:
        assert net.run_one(x)["steps"].tolist() == np.diff(x).tolist()


def test_run_one_refuses_a_bad_tree_when_warm():
    net = gx.Composition()
    x, children = net.input("x", ("node",)), net.input("children", ("node", 1), dtype="int64")
    net.node("y", gx.fold(lambda x, below: x + gx.sum(below), x, children, 0.0))
    for _ in range(3):
        assert net.run_one({"x": [1, 2], "children": [[-1], [0]]})["y"].tolist() == [1, 3]
        with pytest.raises(gx.InputError, match="child"):
            net.run_one({"x": [1, 2], "children": [[-1], [1]]})


def accumulator(seed=0):
    net = gx.Composition(dtype="float64", seed=seed)
    i, total = net.input("i", (), dtype="int64"), net.state("total", 0.0)
    net.update(total, lambda total, x: total + x, net.parameter("table", [1, 10])[i])
    net.node("before", total + 0)
    net.node("noise", gx.random.normal(3))
    return net


def test_run_one_carries_state(long_calls):
    net = accumulator()
    assert [net.run_one(i)["before"] for i in (0, 1, 1)] == [0, 1, 11]
    assert len(long_calls) == 2
    with pytest.raises(gx.InputError):
        net.run_one(2)
    assert net.state_dict()["total"] == 21
    net.run([0, 0])
    assert net.run_one(0, update_state=False)["before"] == net.run_one(0)["before"] == 23
    net.reset_state()
    assert [net.run_one(1)["before"] for _ in range(2)] == [0, 10]


def test_threads_lose_no_update():
    net = accumulator()
    threads = [
        threading.Thread(target=lambda: [net.run_one(0) for _ in range(200)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert net.state_dict()["total"] == 800


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_run_one_draws_the_noise_of_run(long_calls, seed):
    """A call that fails draws none."""
    short, long = accumulator(seed), accumulator(seed)
    for call in range(4):
        if call == 2:
            with pytest.raises(gx.InputError):
                short.run_one(5)
        identical(short.run_one(1), {name: x[0, ...] for name, x in long.run([1]).items()})
    assert len(long_calls) == 2 + 4


def test_run_on_a_few_examples(long_calls):
    net, (x, _) = mlp(), data(9)
    counts = 2, 3, 1, 8, 0, 9, 5
    found = [net.run(x[:count], minibatch_size=8)["y"] for count in counts]
    for count, y in zip(counts, found, strict=True):
        close(y, predicted(net, x)[1][:count])
    assert len(long_calls) == 4  # the first two, the empty one, and the one of two steps
    net.learn(X, Y)
    close(net.run(x[::-2], minibatch_size=8)["y"], predicted(net, x)[1][::-2])
    assert len(long_calls) == 4
    assert len(net.run(x[:2], minibatch_size=8, batched_results=True)["y"]) == 1
    with pytest.raises(gx.InputError, match="minibatch_size"):
        net.run(x[:2], minibatch_size=8.0)


def test_run_still_checks_when_warm():
    net = gx.Composition()
    picked = net.parameter("table", [10, 20])[net.input("i", (), dtype="int64")]
    net.node("y", picked + net.input("x", ()))
    good = {"i": np.array([1, 0, 1]), "x": np.arange(3.0)}
    for wrong, message in [
        ({"i": np.array([1, 2, 0])}, "example 1"),
        ({"i": np.array([1, 0, 0.5])}, "example 2"),
        ({"x": np.ones(2)}, "2 examples"),
        ({"x": np.ones(4)}, "4 examples"),
        ({"x": np.ones((3, 1))}, "'x'"),
        ({"x": np.array(1.0)}, "'x'"),
    ]:
        for _ in range(2):
            assert net.run(good)["y"].tolist() == [20, 11, 22]
        with pytest.raises(gx.InputError, match=message):
            net.run(good | wrong)


def test_runs_of_many_sizes_and_layouts_share_a_session(long_calls, monkeypatch):
    """The larger ones wake threads, and the smaller ones read the examples in place."""
    monkeypatch.setattr("graphc.llvm.runtime.session._WAKING_CYCLES", 100_000)
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("fc", gx.nn.Linear(200, 200))(net.input("x", 200)))
    x, weights = np.random.default_rng(0).random((150, 200)), net.state_dict()
    expected = x @ weights["fc.weight"].T + weights["fc.bias"]
    for count in 2, 150, 3, 2, 90, 1, 3:
        for rows in x[:count], np.asfortranarray(x[:count]), x[:count]:
            close(net.run(rows)["y"], expected[:count])
    assert len(long_calls) == 2


def test_a_small_run_carries_state(long_calls):
    net = accumulator()
    options = {"outputs": "before", "minibatch_size": 3}
    found = [net.run(np.array(i), **options)["before"].tolist() for i in ([0, 1], [1], [0, 0, 0])]
    assert found == [[0, 0], [11], [21, 21, 21]]
    assert (net.state_dict()["total"], len(long_calls)) == (24, 2)


def test_calls_with_other_inputs_do_not_displace_each_other(long_calls):
    net = mlp()
    net.input("unused", 3)
    for _ in range(5):
        for given in {"x": X}, {"x": X, "unused": X}:
            close(net.run(given)["y"], predicted(net, X)[1])
    assert len(long_calls) == 4


def test_a_large_model_is_not_copied_for_ragged_examples(long_calls, monkeypatch):
    monkeypatch.setattr(bound_run, "_MOST_VARIABLE_BYTES", 7)
    net = gx.Composition()
    net.node("y", net.input("x", ("time", 2)) * net.parameter("w", [2, 3]))
    assert [net.run_one([[1, 1]])["y"].tolist() for _ in range(4)] == [[[2, 3]]] * 4
    assert len(long_calls) == 4


def test_every_mode_takes_the_short_path_on_dense_examples(long_calls, mode):
    net = mlp()
    close([net.run_one(x, execution_mode=mode)["y"] for x in X], predicted(net, X)[1])
    assert len(long_calls) == 2
