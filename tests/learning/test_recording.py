import numpy as np
import pytest

from graphc.learning.history import Series
from graphc.learning.recording import SpanMeans


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 2, 7, 9, 130, 1000, 1024, 1025, 2048, 9001])
def test_means_have_the_same_bits_however_the_losses_arrive(size, dtype):
    rng = np.random.default_rng(size)
    losses = rng.lognormal(0, 5, 30_000).astype(dtype)

    def means(blocks):
        spans, cuts = SpanMeans(size), np.unique(rng.integers(1, len(losses), blocks - 1))
        return np.concatenate([*map(spans.add, np.split(losses, cuts)), spans.close()])

    whole = means(1)
    expected = [losses[i : i + size].mean(dtype=float) for i in range(0, len(losses), size)]
    np.testing.assert_allclose(whole, expected, rtol=1e-13)
    for blocks in (5, 100, 5000):
        np.testing.assert_array_equal(means(blocks), whole)


def test_a_series_may_be_read_between_any_pieces():
    series, numbers = Series(), np.arange(9000, dtype=np.float32)
    for i, piece in enumerate(np.split(numbers.copy(), 3000)):
        series.extend(piece)
        if i in (0, 1, 2, 7, 2500, 2999):
            np.testing.assert_array_equal(series.array, numbers[: 3 * i + 3], strict=True)
