"""Parts that were built alike start apart, unless their weights were chosen."""

import copy
import hashlib
import pickle

import numpy as np
import pytest

import graphc as gx
from tests.composing.models import X
from tests.composing.test_freezing import Wrapper
from tests.helpers import close

LAYERS = {
    "linear": lambda: gx.nn.Linear(2, 3),
    "cell": lambda: gx.nn.GRUCell(2, 3),
    "in a layer": lambda: Wrapper(gx.nn.Linear(2, 3)),
    "frozen": lambda: gx.nn.Linear(2, 3).freeze(),
    "of one's own": lambda: Gain(lambda self: lambda rng: rng.normal(size=2)),
}


class Gain(gx.nn.Layer):
    def __init__(self, first):
        self.first = first

    def build(self):
        self.gain = self.parameter("gain", self.first(self))

    def forward(self, x):
        return self.gain * x


def head(layer=LAYERS["linear"], **options):
    net = gx.Composition(dtype="float64", **options)
    net.node("y", gx.sum(gx.tanh(net.add("fc", layer())(net.input("x", 2)))))
    return net


def summed(parts, **options):
    net = gx.Composition(dtype="float64", **options)
    x = net.input("x", 2)
    net.node("y", sum(net.add(f"part{i}", part)(x)["y"] for i, part in enumerate(parts)))
    return net


def numbers(*nets):
    return np.concatenate([x.ravel() for net in nets for x in net.state_dict().values()])


def are_apart(*nets):
    return len(np.unique(numbers(*nets))) == len(numbers(*nets))


def test_a_composition_alone_draws_from_seed_0():
    rng = np.random.default_rng([0, int.from_bytes(hashlib.sha256(b"fc").digest()[:16])])
    expected = rng.uniform(-(2**-0.5), 2**-0.5, 9)
    for net in head(), head(seed=0), summed([head()]):
        assert (net.seed, type(net.seed)) == (0, int)
        close(numbers(net), expected, 0)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_heads_start_apart(mode, layer):
    heads = [head(layer) for _ in range(4)]
    net = summed(heads)
    assert are_apart(net)
    close(numbers(net), numbers(summed(head(layer) for _ in range(4))), 0)
    results = [part.run(X, execution_mode="numpy")["y"] for part in heads]
    close(net.run(X, execution_mode=mode)["y"], sum(results))


def test_heads_learn_what_one_cannot(mode):
    def unit():
        net = gx.Composition(dtype="float64")
        h = gx.tanh(net.add("fc", gx.nn.Linear(2, 1))(net.input("x", 2)))
        net.node("y", net.add("out", gx.nn.Linear(1, 1))(h))
        return net

    net, x = summed(unit() for _ in range(4)), [[0, 0], [0, 1], [1, 0], [1, 1]]
    options = {"epochs": 200, "minibatch_size": 4, "execution_mode": mode}
    assert net.learn(x, [0, 1, 1, 0], optimizer=gx.Adam(0.05), **options).losses[-1] < 1e-3


def test_at_any_depth():
    pair = [summed([head(), head()]) for _ in range(2)]
    assert are_apart(summed([*pair, head(), head().select(), summed([head()], seed=3)]))


def test_the_outer_seed_sets_the_new_draws():
    assert are_apart(*(parts[1] for parts in map(nested_pair, (1, 2))))


def nested_pair(seed):
    parts = [head(), head()]
    summed(parts, seed=seed)
    return parts


def test_embeddings_keep_their_padding():
    net = gx.Composition()
    for name in "ab":
        part = gx.Composition()
        part.add("table", gx.nn.Embedding(2, 100, padding_idx=0))
        part.add("only padding", gx.nn.Embedding(1, 2, padding_idx=0))
        net.add(name, part)
    a, b = (net.state_dict()[f"{name}.table.weight"] for name in "ab")
    assert not (a[0].any() or b[0].any()) and (a[1] != b[1]).all()


@pytest.mark.parametrize("inner_first", [True, False])
@pytest.mark.parametrize("seeded", ["neither", "inner", "outer"])
def test_an_inner_and_an_outer_composition(inner_first, seeded):
    inner = head(**{"seed": 0} if seeded == "inner" else {})
    net = gx.Composition(dtype="float64", **{"seed": 0} if seeded == "outer" else {})
    for name, part in [("inner", inner), ("fc", gx.nn.Linear(2, 3))][:: 1 if inner_first else -1]:
        net.add(name, part)
    assert are_apart(net)
    if seeded != "neither":
        name = "inner.fc.weight" if seeded == "inner" else "fc.weight"
        close(net.state_dict()[name], head().state_dict()["fc.weight"], 0)


def loaded():
    net = head()
    net.load_state_dict(head().state_dict())
    return net


def learned():
    net = head()
    net.add("unused", gx.nn.Linear(2, 2))
    net.learn(X, X[:, 0], execution_mode="numpy")
    return net


CHOSEN = {
    "seed": lambda: head(seed=0),
    "copy of a seeded one": lambda: copy.deepcopy(head(seed=1)),
    "loaded": loaded,
    "copy of a loaded one": lambda: copy.deepcopy(loaded()),
    "pickled": lambda: pickle.loads(pickle.dumps(head())),
    "learned": learned,
    "constants": lambda: head(lambda: Gain(lambda self: np.ones(2))),
    "own generator": lambda: head(lambda: Gain(lambda self: np.random.default_rng(1).random(2))),
}


@pytest.mark.parametrize("build", CHOSEN.values(), ids=CHOSEN)
def test_chosen_weights_are_honoured(build):
    close(numbers(summed([build(), build()])), np.tile(numbers(build()), 2), 0)


def test_only_what_was_not_loaded_is_drawn_again():
    heads = [head(), head()]
    for part in heads:
        part.load_state_dict({"fc.bias": np.ones(3)}, strict=False)
    first, second = map(numbers, (summed(heads).select(), heads[1]))
    assert (first[:6] != second[:6]).all() and (second[6:] == 1).all()


def test_one_composition_nested_twice_is_no_pair_of_twins():
    part = head()
    close(numbers(summed([part, part, part.select()])), numbers(head()), 0)


LOOKS = {
    "state_dict": lambda net: net.state_dict(),
    "run": lambda net: net.run(X, execution_mode="numpy"),
    "selection": lambda net: net.select().run_one(X[0], execution_mode="numpy"),
    "gradients": lambda net: net.gradients(X, X[:, 0], execution_mode="numpy"),
    "nested": lambda net: summed([net]).state_dict(),
    "pickle": pickle.dumps,
    "to_torch": lambda net: net.to_torch(),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_weights_that_were_seen_never_change(look):
    first, second, unseen = head(), head(), head()
    look(first), look(second)
    net = summed([unseen, first])
    with pytest.raises(gx.InputError, match=r"'late\.fc\.weight' and 'part1\.fc\.weight'.*seed=i"):
        net.add("late", second)
    assert are_apart(net) and len(net.state_dict()) == 4
    close(numbers(first, second), numbers(head(), head()), 0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_of_one_head_are_refused_unless_frozen(duplicate):
    part = head()
    with pytest.raises(gx.InputError, match="not as a copy"):
        summed([duplicate(part), duplicate(part)])
    net = summed([part])
    net.add("target", Wrapper(duplicate(part)).freeze())
    close(numbers(net), numbers(head(), head()), 0)


def test_a_draw_that_cannot_be_repeated_is_refused():
    def build():
        net = head()
        net.add("own", Gain(lambda self: 2 * self.rng.normal(size=2)))
        return net

    second = build()
    with pytest.raises(gx.InputError, match=r"'part1\.own\.gain' and 'part0\.own\.gain'"):
        summed([build(), second])
    close(numbers(second), numbers(build()), 0)


def test_heads_draw_noise_of_their_own(mode):
    def noisy():
        net = gx.Composition()
        net.node("y", net.input("x", ()) + gx.random.normal())
        return net

    net = gx.Composition()
    x = net.input("x", ())
    net.node("y", gx.stack([net.add(name, noisy())(x)["y"] for name in "abcd"]))
    assert len(np.unique(net.run(np.zeros(3), execution_mode=mode)["y"])) == 12
