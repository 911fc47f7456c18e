"""Products on examples that are matrices, such as images and sequences of a fixed length."""

import re

import numpy as np
import pytest

import graphc as gx
from tests.llvm.models import learns_as_torch, normal

pytestmark = pytest.mark.usefixtures("stored_scores")


def model(shape, body):
    net = gx.Composition(dtype="float64")

    def weight(name, *shape):
        return net.parameter(name, normal(*shape, seed=len(name)) / np.sqrt(shape[-1]))

    net.node("y", gx.mean(gx.tanh(body(net.input("x", shape), weight)), axis=0)[:2])
    return net


def positions(width):
    return model((70, 9), lambda x, w: gx.tanh(x @ w("a", 9, width)) @ w("bb", width, 8))


def image():
    return model((7, 11, 9), lambda x, w: (gx.relu(x @ w("a", 9, 13))[1:] @ w("bb", 13, 8))[:, 2])


def channels_first():
    return model((9, 70), lambda x, w: w("bb", 8, 13) @ gx.tanh(w("a", 13, 9) @ x))


def attention(heads):
    def body(x, weight):
        q, k = (x @ weight(name, 9, 5 * heads) + 1 for name in ("q", "kk"))
        q, k = (gx.transpose(part.reshape(70, heads, 5), (1, 0, 2)) for part in (q, k))
        return gx.sum(gx.softmax(q @ gx.transpose(k, (0, 2, 1))) @ k, axis=0)

    return model((70, 9), body)


def stack_of_columns():
    return model(
        (5, 9), lambda x, w: (w("a", 5, 19, 9) @ gx.tanh(x * w("bb", 9))[..., None])[..., 0]
    )


def schedule(net):
    return net.explain("schedule", loss="mse", minibatch_size=4)


@pytest.mark.parametrize("minibatch", [1, 4, 16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: positions(37), (70, 9)),
        (lambda: positions(128), (70, 9)),
        (image, (7, 11, 9)),
        (channels_first, (9, 70)),
        (lambda: attention(1), (70, 9)),
        (lambda: attention(3), (70, 9)),
    ],
)
def test_learning(isa, make, shape, minibatch):
    assert learns_as_torch(make(), normal(17, *shape), normal(17, 2), minibatch_size=minibatch)


@pytest.mark.parametrize("make", [lambda: positions(37), channels_first])
def test_a_weights_gradient_sums_over_examples_and_positions_as_one_axis(make):
    assert len(re.findall(r"over \[~280\]", schedule(make()))) == 2


def test_a_stack_of_weights_is_transposed_for_many_columns(isa):
    net = stack_of_columns()
    text = net.explain("schedule", loss="mse", minibatch_size=64)
    assert "for [~64, 5, 19] over [9] vectors along axis 2" in text
    assert learns_as_torch(net, normal(70, 5, 9), normal(70, 2), minibatch_size=64)


def test_many_queries_have_their_keys_transposed():
    assert re.search(
        r"for \[~4, 3, 70, 70\] over \[5\] vectors along axis 3", schedule(attention(3))
    )


def test_a_product_that_is_also_read_transposed_is_made_once():
    def body(x, weight):
        hidden = x @ weight("w", 9, 6)
        return hidden @ hidden.T

    assert model((5, 9), body).explain("ir").count("contract") == 2


def test_threads_share_a_product_whose_rows_are_then_scattered():
    def body(x, weight):
        return weight("table", 100, 64)[gx.argmax(x, axis=1)] @ weight("w", 64, 200)

    (backward,) = re.findall(r"for \[~4, 70, 64\] over \[200\].*", schedule(model((70, 9), body)))
    assert "threads" in backward
