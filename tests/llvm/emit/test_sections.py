"""Products whose sums are too long for the cache."""

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.plan import tiling
from graphc.llvm.plan.machine import L2_BYTES
from graphc.llvm.plan.nests import GROUP
from graphc.llvm.runtime import threads
from tests.llvm.eager import eager_to_skip, skipping_up_to
from tests.llvm.models import CPUS, normal, perceptron, plan_of, torch_perceptron
from tests.models import identical

LONG = 2 * GROUP + 70


def cut(net, **options):
    return net.explain("schedule", **options).count("in sections")


@pytest.mark.parametrize(
    ("depth", "columns", "minibatch", "dtype"),
    [
        (2 * GROUP + 1, 10, 37, "float32"),
        (3 * GROUP, 301, 50, "float32"),  # more units than go abreast
        (LONG, 43, 17, "float64"),
    ],
)
def test_a_long_layer_runs_on_any_number_of_examples(isa, depth, columns, minibatch, dtype):
    net = perceptron((depth, columns), dtype)
    assert cut(net, minibatch_size=minibatch) == 1
    weight, bias = (net.state_dict()[name].astype(float) for name in ("0.weight", "0.bias"))
    x = normal(2 * minibatch - 1, depth)
    expected = np.tanh(x @ weight.T + bias)
    for count in (len(x), minibatch + 1, minibatch + 2):
        found = net.run(x[:count], minibatch_size=minibatch)["y"]
        np.testing.assert_allclose(found, expected[:count], atol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("widths", "minibatch"),
    [((LONG, 24), 130), ((24, 16, LONG), 20), ((300, 230), LONG)],
    ids=["forward", "backward", "update"],
)
def test_learning(isa, widths, minibatch):
    net, options = perceptron(widths, "float64"), {"minibatch_size": minibatch}
    assert cut(net, loss="mse", **options) == 1
    x, y = normal(minibatch + 9, widths[0]), normal(minibatch + 9, widths[-1], seed=2)
    reference = torch_perceptron(net, widths)
    gx.testing.assert_equivalent(
        net, x, y, modes=["llvm"], reference=reference, optimizer=gx.Adam(), **options
    )


def test_a_sum_that_was_expected_to_be_long_may_have_no_steps(isa):
    net = gx.Composition(dtype="float64")
    weight = net.parameter("w", np.zeros((300, 230)))
    net.node("y", gx.sum(gx.tanh(net.input("x", ("time", 300)) @ weight), axis=0))
    assert cut(net, loss="mse", minibatch_size=70) == 1
    for length in (0, 20):
        x, y = normal(70, length, 300).astype(float), normal(70, 230).astype(float)
        net.learn(list(x), y, minibatch_size=70, optimizer=gx.SGD(1))
        expected = 2 * x.sum(1).T @ y / y.size
        np.testing.assert_allclose(net.state_dict()["w"], expected, atol=1e-12)


def test_a_long_sum_for_each_pair_of_examples_rows(isa):
    net, a, b = gx.Composition(dtype="float64"), normal(3, 21, LONG), normal(3, LONG, 19, seed=2)
    net.node("y", net.input("a", (21, LONG)) @ net.input("b", (LONG, 19)))
    assert cut(net, minibatch_size=3) == 1
    found = net.run({"a": a, "b": b}, minibatch_size=3)["y"]
    np.testing.assert_allclose(found, a.astype(float) @ b, atol=1e-11)


def test_bits_depend_on_neither_sections_nor_threads_nor_zeros(many_cores, monkeypatch):
    x, y, results = normal(140, LONG).clip(0), normal(140, 104, seed=2), []
    for longest, densest, count in [(LONG, -1, 1), (GROUP, -1, 1), (GROUP, -1, 3), (GROUP, 1, 2)]:
        monkeypatch.setattr(tiling, "_LONGEST_WHOLE_SUM", longest)
        monkeypatch.setattr(threads, "_chosen", count)
        with eager_to_skip(), skipping_up_to(densest):
            net = perceptron((LONG, 104))
            assert cut(net, minibatch_size=130) == (longest < LONG)
            net.learn(x, y, minibatch_size=130, optimizer=gx.SGD(0.1))
            results.append(net.state_dict() | net.run(x, minibatch_size=130))
        identical(results[0], results[-1])


def test_equal_terms_lose_no_more_digits_than_in_one_section():
    net, depth = gx.Composition(), 100 * GROUP
    net.node("y", net.input("x", depth) @ net.parameter("w", np.full((depth, 16), 0.1)))
    assert cut(net, minibatch_size=20) == 1
    found = net.run(np.ones((20, depth), np.float32), minibatch_size=20)["y"]
    np.testing.assert_allclose(found, depth / 10, rtol=2e-5)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("columns", "minibatch"), [(16, 128), (200, 1024)])
def test_a_block_fits_the_cache_and_its_totals_a_small_stack(cpu, columns, minibatch):
    net = perceptron((10_000, columns))
    plan = plan_of(net, CPUS[cpu], loss="mse", minibatch_size=minibatch)
    (forward,) = (nests[0] for nests in plan.nests.values() if nests[0].abreast)
    assert forward.is_shared and forward.blocks.rows * GROUP * 4 <= L2_BYTES // 2
    assert forward.abreast * forward.blocks.rows * forward.panel_width * 8 <= 64 << 10
    (update,) = (x[0] for k, x in plan.nests.items() if k.is_product and k.is_in_place)
    assert not update.blocks.panels_first


def test_a_gradient_that_fetches_the_next_chunk_of_rows_reads_none_past_the_last(isa):
    net, x, y = gx.Composition(dtype="float64"), normal(2500, 9), normal(2500, 128, seed=2)
    net.node("y", net.input("x", 9) @ net.parameter("w", np.zeros((9, 128))))
    plan = plan_of(net, loss="mse", minibatch_size=len(x))
    assert any(x[0].prefetches for k, x in plan.nests.items() if k.writes[0].name[:7] == "partial")
    net.learn(x, y, minibatch_size=len(x), optimizer=gx.SGD(1))
    np.testing.assert_allclose(
        net.state_dict()["w"], 2 * x.T.astype(float) @ y / y.size, atol=1e-12
    )
