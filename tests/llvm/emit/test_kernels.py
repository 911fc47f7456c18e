"""Generated kernels against PyTorch, at sizes round vectors and tiles, on each instruction set."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.llvm.hostile import guarded
from tests.llvm.models import (
    TorchPooledSequences,
    normal,
    perceptron,
    pooled_sequences,
    torch_perceptron,
)

TOLERANCES = {"float32": 2e-4, "float64": 1e-10}


def torch_losses(module, optimizer, x, y, minibatch):
    losses = []
    for xs, ys in zip(*(torch.tensor(a).double().split(minibatch) for a in (x, y)), strict=True):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(module(xs), ys))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize(
    ("widths", "minibatch", "examples", "dtype", "optimizer"),
    [
        ((2, 10, 1), 1, 3, "float32", "SGD"),
        ((3, 17, 65, 7), 1, 3, "float64", "Adam"),
        ((1, 9, 33, 1), 2, 5, "float64", "SGD"),
        ((700, 150, 37, 3), 2, 5, "float32", "SGD"),  # sums written out, threads
        ((15, 8, 25, 16), 7, 17, "float32", "SGD"),
        ((37, 53, 5), 20, 45, "float64", "Adam"),
        ((67, 130, 71, 3), 70, 93, "float32", "SGD"),  # operands repacked, threads
        ((128, 256, 128, 3), 9, 20, "float64", "SGD"),  # rows padded against cache conflicts
        ((128, 70, 3), 131, 150, "float64", "SGD"),  # data repacked against them
        ((70, 510, 3), 260, 300, "float32", "SGD"),  # data repacked for its many uses
        ((5, 12, 3), 1100, 1361, "float64", "SGD"),  # sums in chunks
    ],
)
def test_learning(isa, widths, minibatch, examples, dtype, optimizer):
    net = perceptron(widths, dtype)
    module = torch_perceptron(net, widths)
    x, y = normal(examples, widths[0]), normal(examples, widths[-1], seed=1)
    history = net.learn(x, y, optimizer=getattr(gx, optimizer)(0.05), minibatch_size=minibatch)

    reference = getattr(torch.optim, optimizer)(module.parameters(), 0.05)
    losses, tolerance = torch_losses(module, reference, x, y, minibatch), TOLERANCES[dtype]
    np.testing.assert_allclose(history.losses, losses, tolerance)
    for name, weight in module.state_dict().items():
        np.testing.assert_allclose(net.state_dict()[name], weight, tolerance, tolerance)


@pytest.mark.parametrize("minibatch", [3, 23])
def test_a_last_minibatch_of_every_size(isa, minibatch):
    """With one output, vectors run along the examples."""
    widths = 2, 10, 1
    net = perceptron(widths, "float64")
    module = torch_perceptron(net, widths)
    reference = torch.optim.SGD(module.parameters(), 0.05)
    for examples in range(minibatch + 1, 2 * minibatch):
        x, y = normal(examples, 2), normal(examples, 1, seed=1)
        history = net.learn(x, y, optimizer=gx.SGD(0.05), minibatch_size=minibatch)
        losses = torch_losses(module, reference, x, y, minibatch)
        np.testing.assert_allclose(history.losses, losses, TOLERANCES["float64"])


def test_an_example_has_the_same_bits_in_a_minibatch_of_any_size(isa):
    net, x = perceptron((2, 10, 1)), normal(46, 2)
    (whole,) = net.run(x, minibatch_size=23).values()
    for examples in range(24, 46):
        (found,) = net.run(x[:examples], minibatch_size=23).values()
        assert found.tobytes() == whole[:examples].tobytes()


@pytest.mark.parametrize("rows", [5, 70])
def test_a_matrix_that_is_fetched_ahead(isa, rows):
    net, x, matrix = gx.Composition(), normal(rows, 523), normal(523, 531, seed=1)
    net.node("y", gx.tanh(net.input("x", 523)) @ net.parameter("w", matrix))
    expected = np.tanh(x.astype(float)) @ matrix
    np.testing.assert_allclose(net.run(x, minibatch_size=rows)["y"], expected, 2e-4, 2e-4)


@pytest.mark.parametrize("columns", [(), (17,)])
def test_a_long_product_of_equal_terms(isa, columns):
    net = gx.Composition()
    net.node("y", net.input("x", 200_003) @ net.parameter("w", np.ones((200_003, *columns))))
    np.testing.assert_allclose(net.run(np.full((9, 200_003), 0.1))["y"], 20_000.3, 2e-5)


def test_a_long_sum_of_short_spans(isa):
    net = gx.Composition()
    net.node("y", gx.sum(net.input("x", (4001, 3, 37)), axis=(0, 2)))
    assert "over [4001, 37]" in net.explain("schedule", minibatch_size=2)
    np.testing.assert_allclose(net.run(np.full((2, 4001, 3, 37), 0.1))["y"], 4001 * 3.7, 2e-5)


class TorchJoined(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = torch.nn.Linear(5, 19), torch.nn.Linear(29, width)

    def forward(self, x):
        return self.second(torch.cat([x, self.first(x).tanh(), x], dim=1))


@pytest.mark.parametrize(("width", "minibatch"), [(37, 1), (37, 8), (2, 1), (9, 8)])
def test_a_layer_that_reads_data_beside_another_layer(isa, width, minibatch):
    net = gx.Composition(dtype="float64")
    x = net.input("x", 5)
    hidden = gx.tanh(net.add("first", gx.nn.Linear(5, 19))(x))
    net.node("y", net.add("second", gx.nn.Linear(29, width))(gx.concat([x, hidden, x])))
    schedule = net.explain("schedule", loss="mse", minibatch_size=minibatch)
    assert f"19] over [{width}]" in schedule
    options = {"modes": ["llvm"], "reference": TorchJoined(width), "minibatch_size": minibatch}
    gx.testing.assert_equivalent(net, normal(11, 5), normal(11, width), **options)


def test_a_chain_of_a_thousand_layers_learns():
    widths = [3] * 1001
    net = perceptron(widths, "float64")
    module, x, y = torch_perceptron(net, widths), normal(2, 3), normal(2, 3, seed=1)
    loss = torch.nn.functional.mse_loss(module(torch.tensor(x).double()), torch.tensor(y).double())
    loss.backward()
    history = net.learn(x, y, minibatch_size=2, optimizer=gx.SGD(1.0))
    np.testing.assert_allclose(history.losses, [loss.item()], 1e-9)
    weight = module[1980].weight
    np.testing.assert_allclose(
        net.state_dict()["1980.weight"], (weight - weight.grad).detach(), 1e-9
    )


@pytest.mark.parametrize("minibatch", [4, 3000])  # the second recomputes the product in each use
def test_ragged_rows_and_loops(isa, minibatch):
    net = pooled_sequences(3, 19, "float64")
    x = [normal(length, 3, seed=length) for length in (5, 0, 1, 300, 2, 17, 0)]
    options = {"minibatch_size": minibatch, "optimizer": gx.SGD(0.1), "epochs": 2}
    reference = TorchPooledSequences(3, 19)
    gx.testing.assert_equivalent(
        net, x, normal(7, 19), modes=["llvm"], reference=reference, **options
    )


def test_an_index_into_no_rows_reads_nothing_outside(isa):
    net = gx.Composition()
    net.node("last", net.input("x", ("time", 5))[-1] * 2)
    for lengths, example in [((0, 0), 0), ((2, 0), 1)]:
        with pytest.raises(gx.InputError, match=f"example {example}"):
            net.run([normal(length, 5) for length in lengths])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("width", [1, 3, 13, 37])
def test_a_warm_run_one_reads_only_the_callers_array(width, at_end):
    widths = width, 5, 3
    net, x = perceptron(widths), normal(width)
    expected = torch_perceptron(net, widths)(torch.tensor(x).double()).detach()
    for _ in range(2):
        np.testing.assert_allclose(net.run_one(guarded(x, at_end))["y"], expected, 1e-4, 1e-6)


def test_integer_division_never_traps(isa):
    lowest = np.iinfo(np.int64).min
    a, b = np.array([[7, -7, 7, 5, lowest, lowest]]), np.array([[2, 2, -2, 0, -1, 3]])
    net = gx.Composition()
    x, y = (net.input(name, 6, "int64") for name in "ab")
    net.node("quotient", x // y)
    net.node("remainder", x % y)
    results = net.run({"a": a, "b": b})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results["quotient"], a // b)
        np.testing.assert_array_equal(results["remainder"], a % b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(4, 4), (5, 9), (19, 6), (37, 53)])
def test_a_transposing_copy(isa, dtype, shape):
    net, weight = gx.Composition(dtype=dtype), normal(*shape)
    net.node("y", net.parameter("w", weight).T)
    net.node("z", net.input("x", shape).T)
    found = net.run(guarded(weight.astype(dtype)[None]), minibatch_size=1)
    assert found["y"].tolist() == found["z"].tolist() == [weight.T.tolist()]
