"""A frozen part keeps its whole function, and only in the model that froze it."""

import copy
import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from tests.composing.models import X, accumulator
from tests.helpers import Module, close
from tests.samples.samples import tied


class Wrapper(gx.nn.Layer):
    def __init__(self, part):
        self._part = part

    def build(self):
        self.part = self.add("part", self._part)

    def forward(self, x):
        y = self.part(x)
        return next(iter(y.values())) if isinstance(y, dict) else y


def around(part, shape=()):
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("wrapper", Wrapper(part))(net.input("x", shape)))
    return net


def scaled(part, shape=()):
    """`gain * part(x)`, where the gain starts at 1."""
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("part", part)(net.input("x", shape)) * net.parameter("gain", 1))
    return net


def product():
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", 1) * net.input("x", ()))
    return net


def step(net, mode):
    net.learn([1.0], [3.0], optimizer=gx.SGD(0.1, weight_decay=0.5), execution_mode=mode)
    return list(map(float, net.state_dict().values()))


STEPPED = 1 + 0.1 * (4 - 0.5)
DEPTHS = {
    "a composition": lambda inner: Wrapper(inner).freeze(),
    "layers": lambda inner: Wrapper(Wrapper(Wrapper(inner))).freeze(),
    "compositions": lambda inner: Wrapper(around(around(inner))).freeze(),
    "frozen further in": lambda inner: Wrapper(around(Wrapper(inner).freeze())),
    "frozen twice": lambda inner: Wrapper(around(Wrapper(inner).freeze())).freeze(),
}
COPIES = {
    "selection": lambda net: net.select(),
    "deep copy": copy.deepcopy,
    "pickle": lambda net: pickle.loads(pickle.dumps(net)),
    "nested": around,
}


@pytest.mark.parametrize("frozen", DEPTHS.values(), ids=DEPTHS)
def test_a_composition_is_frozen_only_where_it_was_frozen(mode, frozen):
    inner = product()
    net = scaled(frozen(inner))
    assert list(net.gradients([1.0], [3.0], execution_mode=mode)[1]) == ["gain"]
    assert "1 trainable weights, 1 others" in str(net)
    close(step(net, mode), [1, STEPPED])
    close(step(inner, mode), [STEPPED])
    close(net.run([1.0], execution_mode=mode)["y"], [STEPPED**2])
    assert step(around(inner), mode) > [STEPPED]


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_it_stays_frozen(mode, duplicate):
    net = duplicate(scaled(Wrapper(product()).freeze()))
    assert "1 trainable weights" in str(net)
    close(step(net, mode), [1, STEPPED])


def test_it_stays_frozen_in_torch():
    net = scaled(Wrapper(product()).freeze())
    module = net.to_torch()
    module(torch.ones(1))["y"].sum().backward()
    assert [x.grad is None for x in (module.part.part.w, module.gain)] == [True, False]
    close(step(net, "torch"), [1, STEPPED])


def test_a_weight_that_joins_later_is_frozen_too(mode):
    inner, net = gx.Composition(dtype="float64"), gx.Composition(dtype="float64")
    part = net.add("part", Wrapper(inner).freeze())
    inner.node("y", inner.parameter("w", 1) * inner.input("x", ()))
    net.node("y", part(net.input("x", ()) * net.parameter("before", 1)))
    close(step(net, mode), [STEPPED, 1])


def test_tied_weights(mode):
    inner, x = tied(), np.ones((2, 3))
    before, net = inner.state_dict(), scaled(Wrapper(inner).freeze(), 3)
    net.learn(x, x, optimizer=gx.AdamW(0.1), execution_mode=mode)
    np.testing.assert_equal(inner.state_dict(), before)


def imported_norm():
    module = Module(lambda m, x: m.norm(x), norm=torch.nn.BatchNorm1d(2)).double()
    return gx.from_torch(module, torch.tensor(X))


NORMS = {
    "layer": lambda: gx.nn.BatchNorm(2).freeze(),
    "in a layer": lambda: Wrapper(gx.nn.BatchNorm(2)).freeze(),
    "in a composition": lambda: Wrapper(around(gx.nn.BatchNorm(2), 2)).freeze(),
    "loaded": lambda: Wrapper(COPIES["pickle"](around(gx.nn.BatchNorm(2), 2))).freeze(),
    "imported": lambda: Wrapper(imported_norm()).freeze(),
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_batch_norm_uses_and_keeps_its_statistics(mode, norm, size):
    net = scaled(norm(), 2)
    values = {"weight": [2, 3], "bias": [1, 0], "running_mean": [5, -1], "running_var": [4, 9]}
    before = {name: values.get(name.split(".")[-1], x) for name, x in net.state_dict().items()}
    net.load_state_dict(before)
    expected = (X - [5, -1]) / np.sqrt(np.array([4, 9]) + 1e-5) * [2, 3] + [1, 0]
    options = {"minibatch_size": size, "retain": {"outputs": "run"}, "execution_mode": mode}
    close(net.learn(X, X, optimizer=gx.SGD(0), **options).outputs["y"], expected)
    np.testing.assert_equal(net.state_dict(), before)


def test_a_batch_norm_that_learns_beside_a_frozen_one(mode):
    teacher, student = (around(gx.nn.BatchNorm(2, momentum=1, eps=0), 2) for _ in range(2))
    net = gx.Composition(dtype="float64")
    x = net.input("x", 2)
    net.node("y", net.add("s", student)(x)["y"] - net.add("t", Wrapper(teacher).freeze())(x))
    options = {"minibatch_size": 3, "retain": {"outputs": "run"}, "execution_mode": mode}
    close(net.learn(X, X, **options).outputs["y"], (X - X.mean(0)) / X.std(0) - X)
    mean = "wrapper.part.running_mean"
    close([student.state_dict()[mean], teacher.state_dict()[mean]], [X.mean(0), [0, 0]])
    teacher.learn(X, X, **options)
    close(teacher.state_dict()[mean], X.mean(0))


def test_dropout_and_memory_go_on(mode):
    dropout, inner = gx.nn.Dropout(1.0), gx.Composition(dtype="float64")
    inner.node("y", dropout(inner.add("norm", gx.nn.BatchNorm(2))(inner.input("x", 2))))
    for part in inner, dropout, dropout:
        net = scaled(Wrapper(part).freeze(), 2)
        close(net.gradients(X, X, execution_mode=mode)[0], (X**2).mean())
    net = scaled(Wrapper(accumulator()).freeze(), 2)
    net.learn(X[:2], X[:2], execution_mode=mode)
    close(net.state_dict()["part.part.h"], 0.5 * X[0] + X[1])


@pytest.mark.parametrize("order", [(True, False), (False, True)])
@pytest.mark.parametrize("build", [product, lambda: around(gx.nn.BatchNorm(2, affine=False), 2)])
def test_one_weight_cannot_both_learn_and_be_frozen(order, build):
    inner, net = build(), gx.Composition(dtype="float64")
    first, second = (Wrapper(inner).freeze() if frozen else Wrapper(inner) for frozen in order)
    net.add("first", first)
    before = str(net)
    with pytest.raises(gx.InputError, match=r"'first\.part\..*'second\.part'.*deepcopy"):
        net.add("second", second)
    assert str(net) == before
    net.add("second", Wrapper(copy.deepcopy(inner)).freeze())


class Decoder(gx.nn.Layer):
    def __init__(self, table):
        self.table = table

    def forward(self, h):
        return h @ self.table.weight.T


def test_a_frozen_layer_cannot_read_a_weight_that_learns():
    net = gx.Composition()
    table = net.add("table", gx.nn.Embedding(3, 2))
    h = table(net.input("word", (), "int64"))
    with pytest.raises(gx.TraceError, match=r"Decoder is frozen, but it reads 'table\.weight'"):
        net.add("decoder", Decoder(table).freeze())(h)
    fixed = net.add("fixed", gx.nn.Embedding.from_pretrained(np.ones((3, 2))))
    decoder = net.add("tied to the fixed one", Decoder(fixed).freeze())
    assert decoder(h).shape == (3,) and decoder(h=table.weight).shape == (3, 3)
    assert gx.scan(lambda c, row: (c, decoder(h)), 0, gx.zeros(4))[1].shape == (4, 3)


def test_freezing_too_late_is_refused():
    with pytest.raises(gx.InputError, match="before `add`"):
        gx.Composition().add("fc", gx.nn.Linear(1, 1)).freeze()


def test_errors_call_a_frozen_composition_frozen():
    with pytest.raises(gx.InputError, match=r"Every weight is frozen: 'wrapper\.part\.w'"):
        net = gx.Composition(dtype="float64")
        net.node("y", net.add("wrapper", Wrapper(product()).freeze())(net.input("x", ())))
        net.learn([1], [3])
    optimizer = gx.SGD(rates={"part": 0.1})
    with pytest.raises(gx.InputError, match=r"rates\['part'\]. would have no effect"):
        scaled(Wrapper(product()).freeze()).learn([1], [3], optimizer=optimizer)
