"""Products that skip the zeros of a factor."""

import re

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.driver import batched
from graphc.llvm.emit.builder import BYTES
from graphc.llvm.plan.nests import GROUP
from graphc.llvm.runtime import threads
from tests.llvm.eager import eager_to_skip, skipping_up_to
from tests.llvm.models import normal, perceptron, torch_perceptron
from tests.models import identical


def sparse(*shape, density=0.3):
    return normal(*shape) * (np.random.default_rng(1).random(shape) < density)


@pytest.fixture(autouse=True)
def _eager():
    with eager_to_skip():
        yield


def skipping(net, **options):
    return net.explain("schedule", **options).count("past zeros")


@pytest.mark.parametrize(
    ("widths", "minibatch", "dtype"),
    [
        ((63, 17, 9), 9, "float32"),
        ((64, 65, 40), 33, "float64"),
        ((129, 100, 71), 131, "float32"),  # several blocks and stretches
        ((256, 100, 71), 131, "float32"),  # both factors repacked
        ((67, 150, 64), 70, "float64"),
    ],
)
def test_learning(isa, widths, minibatch, dtype):
    net, count = perceptron(widths, dtype, gx.relu), 2 * minibatch + 8
    assert skipping(net, loss="mse", minibatch_size=minibatch) >= 2
    module = torch_perceptron(net, widths, torch.nn.ReLU).to(getattr(torch, dtype))
    gx.testing.assert_equivalent(
        net,
        sparse(count, widths[0]),
        normal(count, widths[-1], seed=2),
        modes=["llvm"],
        reference=module,
        minibatch_size=minibatch,
        optimizer=gx.SGD(0.05),
    )


def test_a_gradient_over_more_rows_than_expected(isa):
    net, x = gx.Composition(dtype="float64"), [sparse(n, 301) for n in (90, 50, 3, 20)]
    weight = net.parameter("w", normal(301, 230) / 20)
    net.node("y", gx.sum(gx.tanh(net.input("x", ("time", 301)) @ weight), axis=0))
    lines = net.explain("schedule", loss="mse", minibatch_size=2).splitlines()
    assert "over [~64]" in lines[-1] and "past zeros" in lines[-1]
    modes = ["torch-eager", "llvm"]
    gx.testing.assert_equivalent(net, x, normal(4, 230), modes=modes, minibatch_size=2)


@pytest.mark.parametrize("depth", [150, GROUP, 2 * GROUP, 2 * GROUP + 70])
@pytest.mark.parametrize("minibatch", [1, 20])
def test_either_way_gives_the_same_bits(minibatch, depth):
    x, results = sparse(40, depth), []
    for densest in (1, -1):
        with skipping_up_to(densest):
            net = perceptron((depth, 104, 24), activation=gx.relu)
            assert skipping(net, minibatch_size=minibatch)
            net.learn(x, normal(40, 24), minibatch_size=minibatch, optimizer=gx.SGD(0.1))
            results.append(net.state_dict() | net.run(x, minibatch_size=minibatch))
    identical(*results)


@pytest.mark.parametrize("densest", [1, -1])
def test_either_way_gives_the_same_zero_for_a_sum_that_underflows(isa, densest):
    net, weight, x = gx.Composition(), np.ones((130, 24)), np.zeros((20, 130))
    weight[0], x[:, 0] = -1e-20, 1e-20
    net.node("y", net.input("x", 130) @ net.parameter("w", weight))
    with skipping_up_to(densest):
        assert skipping(net)
        assert net.run(x)["y"].tobytes() == np.zeros((20, 24), np.float32).tobytes()


@pytest.mark.parametrize(("depth", "minibatch"), [(130, 20), (1200, 150)])
def test_any_number_of_threads_gives_the_dense_bits(many_cores, monkeypatch, depth, minibatch):
    widths, x, y, results = (depth, 600), sparse(310, depth), normal(310, 600, seed=2), []
    for densest, count in [(-1, 1), (1, 1), (1, 2), (1, 3)]:
        monkeypatch.setattr(threads, "_chosen", count)
        with skipping_up_to(densest):
            net = perceptron(widths)
            assert skipping(net, loss="mse", minibatch_size=minibatch) == 2
            net.learn(x, y, minibatch_size=minibatch, optimizer=gx.SGD(0.1))
            results.append(net.state_dict() | net.run(x, minibatch_size=minibatch))
        identical(results[0], results[-1])


def test_either_way_gives_the_same_gradient_over_a_long_ragged_axis(isa):
    x, results = [sparse(n, 70) for n in (GROUP + 5, GROUP + 90)], []
    for densest in (1, -1):
        net = gx.Composition()
        weight = net.parameter("w", normal(70, 1000) / 20)
        net.node("y", gx.mean(gx.tanh(net.input("x", ("time", 70)) @ weight), axis=0))
        assert "past zeros" in net.explain("schedule", loss="mse", minibatch_size=2).split("\n")[-2]
        with skipping_up_to(densest):
            net.learn(x, normal(2, 1000), minibatch_size=2, optimizer=gx.SGD(100))
        results.append(net.state_dict())
    identical(*results)


def test_a_kernel_with_a_short_last_panel_fits_a_small_stack(isa):
    net = gx.Composition()
    weight = net.parameter("w", normal(300, 1100))
    net.node("y", gx.mean(net.input("x", ("time", 300)) @ weight, axis=0))
    assert skipping(net, loss="mse", minibatch_size=2) == 2
    frames = [
        sum(int(n) * BYTES[kind] for n, kind in re.findall(r"alloca \[(\d+) x (\w+)\]", function))
        for function in net.explain("llvm", loss="mse", minibatch_size=2).split("\ndefine ")
    ]
    assert 0 < max(frames) <= 320 << 10


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("is_weight", [True, False])
@pytest.mark.parametrize("minibatch", [1, 20])
def test_zero_times_infinity_is_still_nan(isa, bad, is_weight, minibatch):
    net, x, matrix = gx.Composition(), sparse(20, 130), normal(130, 24)
    x[:, 129], x[3, 7] = 0, bad
    factor = net.parameter("w", matrix)
    net.node("y", net.input("x", 130) @ (factor if is_weight else factor * 2))
    assert skipping(net, minibatch_size=minibatch) == (is_weight or minibatch > 1)
    for value in (1, bad, 2):
        matrix[129, 23] = value
        net.load_state_dict({"w": matrix})
        with np.errstate(invalid="ignore"):
            expected = (x[:, :, None] * matrix).sum(1) * (1 if is_weight else 2)
        np.testing.assert_allclose(net.run(x, minibatch_size=minibatch)["y"], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("features", [64, 65, 66, 131])
def test_an_update_that_skips_keeps_its_terms_and_nan(isa, features):
    net, x, g = gx.Composition(), sparse(70, features), normal(70, 112, seed=2)
    x[66], g[66, 5] = 0, 1e30  # its square overflows, and only in the gradient
    weight = net.parameter("w", np.zeros((features, 112)))
    net.node("y", net.input("x", features) @ weight)

    def loss(y, g):
        return gx.sum(y * g * g)

    assert skipping(net, loss=loss, minibatch_size=70) == 2
    with pytest.raises(gx.DivergenceError):
        net.learn(x, g, loss=loss, optimizer=gx.SGD(1), minibatch_size=70)
    g[66, 5] = 1
    net.learn(x, g, loss=loss, optimizer=gx.SGD(1), minibatch_size=70)
    expected = -(x[:, :, None] * (g * g)[:, None]).mean(0)
    np.testing.assert_allclose(net.state_dict()["w"], expected, 1e-4, 1e-5)


def test_a_minibatch_longer_than_the_one_stretch_that_was_expected(isa, monkeypatch):
    monkeypatch.setattr(batched, "_LARGE_MINIBATCH", 20)
    net = perceptron((70, 112))
    last = net.explain("schedule", loss="mse", minibatch_size=65).splitlines()[-2]
    assert "over [~20]" in last and "past zeros" in last
    reference = torch_perceptron(net, (70, 112))
    gx.testing.assert_equivalent(
        net,
        sparse(129, 70),
        normal(129, 112),
        modes=["llvm"],
        reference=reference,
        minibatch_size=65,
    )


def test_only_what_may_hold_zeros_is_looked_at():
    assert skipping(perceptron((64, 64, 64), activation=gx.relu), minibatch_size=64) == 2
    assert skipping(perceptron((64, 64, 64)), minibatch_size=64) == 1


def test_a_matrix_for_each_example():
    net, x, matrices = gx.Composition(dtype="float64"), sparse(9, 128), normal(9, 128, 16)
    net.node("y", gx.tanh(net.input("x", 128) @ net.input("m", (128, 16))))
    expected = np.tanh(np.einsum("bi,bij->bj", x, matrices, dtype=np.float64))
    np.testing.assert_allclose(net.run({"x": x, "m": matrices})["y"], expected, 1e-9, 1e-12)
