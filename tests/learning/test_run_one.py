"""`run_one`, which takes a shorter path once it is warm."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.learning.models import close, data, mlp, predicted

X, Y = data(7)


def test_run_one_gives_results_to_keep(mode):
    net = mlp()
    examples = [X[0], {"x": X[1]}, X[2], X[3].tolist(), torch.tensor(X[4]), X[5], {"x": X[6]}]
    close([net.run_one(x, execution_mode=mode)["y"] for x in examples], predicted(net, X)[1])


def test_run_one_follows_the_weights_and_the_graph(mode):
    net = mlp()
    for change in (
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
    net.run_one(X[0], execution_mode=mode)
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
