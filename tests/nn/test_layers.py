"""Layers against PyTorch's, with the weights copied across by name."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import check, close


def pair(name, *args, **kwargs):
    def build(net):
        layer = net.add("layer", getattr(gx.nn, name)(*args, **kwargs))
        rng = np.random.default_rng(1)  # norms start at 1 and 0, which would hide mistakes
        weights = {k: v for k, v in net.state_dict().items() if k.startswith("layer.")}
        net.load_state_dict({k: rng.normal(size=v.shape) for k, v in weights.items()}, strict=False)
        return layer, getattr(torch.nn, name)(*args, **kwargs)

    return build


def call(layer, *values):
    return layer(*values)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (pair("Linear", 3, 5), [(3,)]),
        (pair("Linear", 3, 2, bias=False), [("t", 2, 3)]),
        (pair("LayerNorm", 4), [("t", 4)]),
        (pair("LayerNorm", (2, 3), eps=0.1, bias=False), [(2, 2, 3)]),
        (pair("LayerNorm", 3, elementwise_affine=False), [(3,)]),
        (pair("RNNCell", 3, 4), [(3,), (4,)]),
        (pair("RNNCell", 3, 4, bias=False, nonlinearity="relu"), [(3,)]),
        (pair("GRUCell", 3, 4), [(2, 3), (2, 4)]),
        (pair("GRUCell", 3, 4, bias=False), [(3,)]),
    ],
)
def test_values_and_gradients(mode, build, shapes):
    check(mode, call, call, *shapes, build=build)


@pytest.mark.parametrize("padding_idx", [None, -1])
def test_embedding(mode, padding_idx):
    def fn(layer, x):
        return layer(x.argmax(1))

    check(mode, fn, fn, ("t", 3), build=pair("Embedding", 3, 2, padding_idx=padding_idx))


def test_lstm_along_a_sequence(mode):
    def fn(cell, first, xs):
        return gx.stack(gx.scan(lambda state, x: (cell(x, state), None), cell(first), xs)[0])

    def reference(cell, first, xs):
        state = cell(first)
        for x in xs:
            state = cell(x, state)
        return torch.stack(state)

    check(mode, fn, reference, (3,), ("t", 3), build=pair("LSTMCell", 3, 4))


def test_initial_weights():
    net = gx.Composition()
    net.add("fc", gx.nn.Linear(100, 200))
    net.add("cell", gx.nn.GRUCell(100, 64))
    net.add("table", gx.nn.Embedding(200, 100, padding_idx=0))
    weights = net.state_dict()
    bounds = {"fc.weight": 0.1, "fc.bias": 0.1, "cell.weight_ih": 0.125, "cell.bias_hh": 0.125}
    for name, bound in bounds.items():
        assert weights[name].dtype == np.float32
        assert 0.9 * bound < np.abs(weights[name]).max() <= bound
        assert weights[name].std() == pytest.approx(bound / np.sqrt(3), rel=0.15)
    assert not weights["table.weight"][0].any()
    assert weights["table.weight"].std() == pytest.approx(1, rel=0.05)


def test_the_seed_fixes_initial_weights():
    def weights(seed):
        net = gx.Composition(seed=seed)
        for name in "ab":
            net.add(name, gx.nn.Linear(3, 3))
        return [net.state_dict()[f"{name}.weight"] for name in "ab"]

    close(weights(1), weights(1), 0)
    assert len(np.unique([weights(1), weights(2)])) == 36


@pytest.mark.parametrize("index", [-1, 3])
def test_embedding_refuses_a_bad_index(mode, index):
    net = gx.Composition()
    net.node("y", net.add("table", gx.nn.Embedding(3, 2))(net.input("words", ("t",), "int64")))
    with pytest.raises(gx.InputError, match="example 1"):
        net.run([[0, 2], [1, index]], execution_mode=mode)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout_acts_only_while_learning(mode, p):
    net = gx.Composition(dtype="float64")
    net.node(
        "y", net.add("drop", gx.nn.Dropout(p))(net.input("x", ("t", 50)) * net.parameter("w", 1))
    )
    xs = [np.ones((n, 50)) for n in (70, 0, 30)]
    assert (net.run(xs, execution_mode=mode)["y"].values == 1).all()
    history = net.learn(xs, xs, minibatch_size=3, retain={"outputs": "run"}, execution_mode=mode)
    outputs = history.outputs["y"].values
    assert (outputs == 0).mean() == pytest.approx(p, abs=0.025)
    close(outputs[outputs != 0] * (1 - p), np.ones(np.count_nonzero(outputs)))


class Block(gx.nn.Layer):
    def __init__(self, width):
        self.width = width

    def build(self):
        self.fc = self.add("fc", gx.nn.Linear(self.width, self.width))
        self.gain = self.parameter("gain", self.rng.uniform(1, 2))
        self.calls = self.state("calls", 0)

    def forward(self, x):
        self.update(self.calls, lambda calls: calls + 1)
        return x + self.gain * self.fc(x) + gx.where(gx.training(), 100, 0)


def test_a_layer_of_ones_own(mode):
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("block", Block(2))(net.input("x", 2)))
    w = net.state_dict()
    assert list(w) == ["block.fc.weight", "block.fc.bias", "block.gain", "block.calls"]
    x = np.arange(6.0).reshape(3, 2)
    y = x + w["block.gain"] * (x @ w["block.fc.weight"].T + w["block.fc.bias"])
    close(net.run(x, execution_mode=mode)["y"], y)
    close(net.gradients(x, y, execution_mode=mode)[0], 100.0**2)
    assert net.state_dict()["block.calls"] == 3


def test_frozen_layers_do_not_learn(mode):
    net = gx.Composition()
    table = net.add("table", gx.nn.Embedding.from_pretrained(np.eye(2)))
    block, fc = net.add("block", Block(2).freeze()), net.add("fc", gx.nn.Linear(2, 1))
    net.node("y", fc(block(table(net.input("i", (), "int64")))))
    _, gradients = net.gradients([0, 1], [0.0, 1.0], execution_mode=mode)
    assert list(gradients) == ["fc.weight", "fc.bias"]
    close(net.state_dict()["table.weight"], np.eye(2))


def test_misuse():
    net = gx.Composition()
    x, fc = net.input("x", 3), gx.nn.Linear(4, 2)
    with pytest.raises(gx.TraceError, match=r"net\.add"):
        fc(x)
    net.add("fc", fc)
    with pytest.raises(gx.ShapeError, match=r"Linear `fc` takes \[\.\.\., 4\], not f32\[3\]"):
        fc(x)
    with pytest.raises(gx.InputError, match="already added"):
        net.add("again", fc)
    with pytest.raises(gx.InputError, match="from_torch"):
        net.add("module", torch.nn.Linear(3, 2))
    with pytest.raises(gx.ShapeError, match='dtype="int64"'):
        net.add("table", gx.nn.Embedding(3, 2))(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.nn.Linear(-1, 2),
        lambda: gx.nn.Linear(2.5, 2),
        lambda: gx.nn.Dropout(1.5),
        lambda: gx.nn.Embedding(3, 2, padding_idx=3),
        lambda: gx.nn.RNNCell(3, 2, nonlinearity="gelu"),
        lambda: gx.nn.BatchNorm(3, eps=-1),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(gx.InputError):
        make()


def test_a_layer_that_fails_to_build_leaves_nothing_behind():
    class Huge(gx.nn.Layer):
        def build(self):
            self.parameter("small", 1.0)
            self.add("fc", gx.nn.Linear(10**6, 10**6))

    net = gx.Composition()
    with pytest.raises(gx.ShapeError, match="above the limit"):
        net.add("layer", Huge())
    assert net.state_dict() == {}
    net.add("layer", gx.nn.Linear(1, 1))


def test_assigning_over_a_weight_is_refused():
    net = gx.Composition()
    embedding, early = net.add("embedding", gx.nn.Embedding(6, 4)), gx.nn.Linear(4, 6)
    early.weight = embedding.weight
    with pytest.raises(
        gx.InputError, match=r"`Linear\.weight` holds the weight 'embedding\.weight'"
    ):
        net.add("early", early)
    for name, new in ("tied", embedding.weight), ("set", np.ones((6, 4))):
        layer = net.add(name, gx.nn.Linear(4, 6))
        with pytest.raises(gx.InputError, match=rf"'{name}\.weight'.*load_state_dict"):
            layer.weight = new


def test_a_layer_may_keep_a_weight_that_it_is_called_on():
    class Keeper(gx.nn.Layer):
        def forward(self, x):
            self.latest = x
            return x

    net = gx.Composition()
    keeper, first, second = net.add("k", Keeper()), net.parameter("a", 1), net.parameter("b", 2)
    assert keeper(first) is first and keeper(second) is keeper.latest


def test_a_layer_may_hold_a_function_of_its_weight_instead():
    net = gx.Composition()
    layer = net.add("fc", gx.nn.Linear(3, 3, bias=False))
    layer.weight = layer.weight * np.eye(3)
    net.node("y", layer(net.input("x", 3)))
    expected = np.diag(net.state_dict()["fc.weight"])
    np.testing.assert_allclose(net.run_one(np.ones(3), execution_mode="numpy")["y"], expected)


def test_a_layer_without_weights_may_be_added_anywhere():
    dropout = gx.nn.Dropout(1.0)
    for net in gx.Composition(), gx.Composition():
        net.node("y", net.add("b", dropout)(net.add("a", dropout)(net.input("x", ()))))
        assert net.gradients([3], [2], execution_mode="numpy")[0] == 4
