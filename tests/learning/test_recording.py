from itertools import pairwise

import numpy as np
import pytest

import graphc as gx
from graphc.learning.history import Series
from graphc.learning.recording import SpanMeans
from graphc.ragged import offsets_of


@pytest.mark.parametrize("reduction", [None, "mean", "sum"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 2, 7, 9, 130, 1000, 1024, 1025, 2048, 9001])
def test_means_have_the_same_bits_however_the_losses_arrive(size, dtype, reduction):
    rng = np.random.default_rng(size)
    losses = rng.lognormal(0, 5, 20_000).astype(dtype)
    counts = np.resize(rng.integers(1, 4, size), len(losses))

    def means(blocks):
        spans = SpanMeans(size, reduction)
        cuts = np.unique(rng.integers(1, len(losses), blocks - 1))
        added = map(spans.add, np.split(losses, cuts), map(offsets_of, np.split(counts, cuts)))
        return np.concatenate([*added, spans.close()])

    whole, starts = means(1), np.arange(0, len(losses), size)
    totals = losses.astype(float) * (counts if reduction == "mean" else 1)
    weights = counts if reduction else np.ones(len(counts))
    expected = np.add.reduceat(totals, starts) / np.add.reduceat(weights, starts)
    np.testing.assert_allclose(whole, expected, rtol=1e-13)
    for blocks in (5, 100, 2000):
        np.testing.assert_array_equal(means(blocks), whole)


def test_a_series_may_be_read_between_any_pieces():
    series, numbers = Series(), np.arange(9000, dtype=np.float32)
    for i, piece in enumerate(np.split(numbers.copy(), 3000)):
        series.extend(piece)
        if i in (0, 1, 2, 7, 2500, 2999):
            np.testing.assert_array_equal(series.array, numbers[: 3 * i + 3], strict=True)


def numbered(is_ragged):
    """A model that gives its input back, and 7 examples that differ."""
    net = gx.Composition(dtype="float64")
    net.node("y", net.input("x", ("time",) if is_ragged else 2) * net.parameter("w", 1.0))
    return net, [np.full(i % 3 if is_ragged else 2, float(i)) for i in range(7)]


@pytest.mark.parametrize("moment", ["epoch", "optimization_step"])
@pytest.mark.parametrize("scale", ["minibatch", "epoch", "run"])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_reading_the_history_early_changes_nothing(is_ragged, batched, scale, moment):
    def learn(**callbacks):
        net, x = numbered(is_ragged)
        options = {"minibatch_size": 3, "shuffle": True, "optimizations_per_minibatch": 2}
        options |= {"retain": {"outputs": scale, "targets": scale}, "batched_results": batched}
        history = net.learn(x, x, epochs=4, callbacks=callbacks, execution_mode="numpy", **options)
        return listed(history.outputs["y"]), listed(history.targets["y"])

    def listed(examples):
        parts = examples if batched else [examples]
        return [[example.tolist() for example in part] for part in parts]

    outputs, targets = learn(**{moment: lambda e: (e.history.outputs, e.history.targets)})
    assert outputs == targets == learn()[0]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_reading_after_each_epoch_seldom_copies(mode, is_ragged, shuffle):
    (net, x), seen = numbered(is_ragged), []
    options = {"epochs": 64, "minibatch_size": 7, "shuffle": shuffle, "execution_mode": mode}
    look = {"epoch": lambda event: seen.append(event.history.outputs["y"])}
    net.learn(x, x, retain={"outputs": "epoch"}, callbacks=look, **options)
    rows = [examples.values if is_ragged else examples for examples in seen]
    assert sum(not np.shares_memory(*pair) for pair in pairwise(rows)) <= 7
    for epoch, examples in enumerate(seen, 1):
        assert [example.tolist() for example in examples] == [row.tolist() for row in x] * epoch
