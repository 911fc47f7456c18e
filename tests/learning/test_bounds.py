"""Weights with bounds."""

import copy
import pickle

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

X = np.array([[5.0, -5.0, 0.2]])


def model(bounds=(-1, 1), dtype="float64"):
    net = gx.Composition(dtype=dtype)
    net.node("error", (net.input("x", 3) - net.parameter("w", np.zeros(3), bounds=bounds)) ** 2)
    return net


def after_a_leap(net, name="w", **options):
    """One step that would take the weight to `X`."""
    net.learn(X, minimize="error", optimizer=gx.SGD(0.5), **options)
    return net.state_dict()[name]


@pytest.mark.parametrize(
    "bounds", [(-1, 1), (0, None), (None, 0.1), ([0, -2, -np.inf], [3, 0, 0]), (None, None)]
)
def test_a_step_is_clipped(mode, bounds):
    close(after_a_leap(model(bounds), execution_mode=mode), np.clip(X[0], *bounds))


def test_every_step_of_a_block_is_clipped():
    history = model().learn(X, minimize="error", optimizer=gx.SGD(0.5), epochs=3)
    close(history.losses, [50.04, 32, 32])


@pytest.mark.parametrize("high", [0.25, np.array([0.25, 0.5]), np.tile([0.25, 0.5], (2000, 1))])
def test_rows_of_a_table(mode, high):
    net = gx.Composition(dtype="float64")
    table = net.parameter("table", np.zeros((2000, 2)), bounds=(0, high))
    net.node("gain", table[net.input("words", ("word",), "int64")])
    net.learn([[3, 3, 7], [3]], minimize={"gain": -1}, optimizer=gx.SGD(0.2), execution_mode=mode)
    expected = np.zeros((2000, 2))
    expected[3], expected[7] = np.broadcast_to(high, (2000, 2))[3], 0.2
    close(net.state_dict()["table"], expected)
    if np.ndim(high) != 1:
        assert "for [2000" not in net.explain("schedule", minimize="gain")


def test_a_layer_in_a_nested_composition():
    class Offset(gx.nn.Layer):
        def build(self):
            self.w = self.parameter("w", np.zeros(3), bounds=(-1, 1))

        def forward(self, x):
            return x - self.w

    inner, outer = gx.Composition(), gx.Composition()
    inner.node("y", inner.add("offset", Offset())(inner.input("x", 3)))
    outer.node("error", outer.add("inner", inner)(outer.input("x", 3))["y"] ** 2)
    close(after_a_leap(outer, "inner.offset.w"), [1, -1, 0.2], 1e-6)


def test_copies_keep_them(tmp_path):
    net = model((-1, [2, 2, 0.1]))
    net.save(tmp_path / "net")
    twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), gx.load(tmp_path / "net")]
    for twin in [*twins, net.select()]:
        close(after_a_leap(twin, execution_mode="numpy"), [2, -1, 0.1])


def test_nan_is_not_clipped_away(mode):
    net = gx.Composition()
    net.node("y", gx.sqrt(gx.abs(net.parameter("w", 0.0, bounds=(-1, 1)))))
    with pytest.raises(gx.DivergenceError, match="'w' is not finite"):
        net.learn({}, minimize="y", execution_mode=mode)


@pytest.mark.parametrize("bad", [2.0, np.nan])
def test_loading_values_outside_them(bad):
    net = model(dtype="float32")
    with pytest.raises(gx.InputError, match=rf"'w' cannot be {bad} at \[1\].* -1.0 to 1.0"):
        net.load_state_dict({"w": [0.5, bad, 0]})
    assert not net.state_dict()["w"].any()


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((0.5, 1), "outside its bounds"),
        ((1, -1), "above the upper"),
        (1, "a pair"),
        ((0, 1, 2), "a pair"),
        ((np.nan, 1), "lower bound of 'w' holds NaN"),
        ((0, [1, 1]), "does not broadcast"),
        (("0", 1), "real numbers"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(gx.InputError, match=message):
        model(bounds)
