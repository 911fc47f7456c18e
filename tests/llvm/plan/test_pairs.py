"""Products on the pairs of two ragged axes, which go example by example."""

import re

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.runtime import threads
from tests.llvm.models import learns_as_torch, normal, schedule_of
from tests.models import identical

pytestmark = pytest.mark.usefixtures("stored_scores")
LENGTHS = {"x": (5, 0, 1, 70, 3, 17, 0), "memory": (9, 4, 0, 33, 1, 8, 0)}


def model(body, width=19, dtype="float64"):
    net = gx.Composition(dtype=dtype)
    x, memory = (
        net.add(f"{name}_fc", gx.nn.Linear(3, width))(net.input(name, (f"{name}_row", 3)))
        for name in LENGTHS
    )
    net.node("y", gx.sum(gx.tanh(body(x, memory))).reshape(1) / 100)
    return net


def data(lengths=LENGTHS):
    inputs = {name: [normal(n, 3, seed=n) for n in lengths[name]] for name in lengths}
    return inputs, normal(len(lengths["x"]), 1)


def cross(x, memory):
    return gx.softmax(x @ memory.T) @ memory


def causal(x, memory):
    place = gx.arange(gx.length(x))
    return gx.softmax(gx.where(place[:, None] >= place, x @ x.T, -np.inf)) @ x + gx.mean(memory)


def heads(x, memory):
    q, k = (gx.transpose(part[:, :18].reshape(-1, 3, 6), (1, 0, 2)) for part in (x, memory))
    return gx.softmax(q @ gx.transpose(k, (0, 2, 1))) @ k


def both_ways(x, memory):
    scores = gx.tanh(x @ memory.T)
    return gx.mean(scores.T @ x, axis=0) + gx.mean(gx.softmax(scores, axis=0) @ memory, axis=0)


def distances(x, memory):
    apart = x[:, None] - memory
    return gx.mean(gx.min(gx.sum(apart**2, axis=2), axis=0)) + gx.max(apart, axis=1)


def sliced(x, memory):
    return cross(x[1:], memory[::2])


def in_a_branch(x, memory):
    return gx.cond(gx.sum(x) > 0, lambda: cross(x, memory), lambda: x)


def in_a_loop(x, memory):
    def layer(rows, _):
        return cross(rows, rows) + cross(rows, memory), None

    return gx.scan(layer, x, gx.arange(2))[0]


@pytest.mark.parametrize("minibatch", [1, 3])
@pytest.mark.parametrize(
    "body", [cross, causal, heads, both_ways, distances, sliced, in_a_branch, in_a_loop]
)
def test_learning(isa, body, minibatch):
    net = model(body)
    schedule = net.explain("schedule", loss="mse", minibatch_size=minibatch)
    assert re.search(r"for \[~?\d+, ~32.*\] over \[~32\]", schedule)
    assert learns_as_torch(net, *data(), minibatch_size=minibatch)


@pytest.mark.parametrize("width", [1, 3, 8, 64])
def test_any_width_and_a_sum_of_several_groups(isa, width):
    lengths = {"x": (1100, 2), "memory": (3, 1030)}
    assert learns_as_torch(model(cross, width), *data(lengths), minibatch_size=2)


def test_attention_is_tiled_and_threads_share_all_of_it():
    net = model(lambda x, memory: gx.softmax(x @ memory.T) @ gx.tanh(memory), 64)
    schedule = schedule_of(net, loss="mse", minibatch_size=8)
    products = re.findall(r"for \[~8, ~32, 64\] over \[~32\] .* tile (\d)x", schedule)
    assert len(products) == 4  # one forward, and the gradients of queries, keys and values
    assert "1" not in products
    assert all("threads" in line for line in re.findall(r"for \[~8192.*", schedule))


def test_the_bits_do_not_depend_on_the_threads(many_cores, monkeypatch):
    weights = []
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "_chosen", count)
        net = model(cross, 64, "float32")
        net.learn(*data({"x": (300, 7, 150), "memory": (90, 200, 0)}), minibatch_size=3)
        weights.append(net.state_dict())
    for other in weights[1:]:
        identical(weights[0], other)
