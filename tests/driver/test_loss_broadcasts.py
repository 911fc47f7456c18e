"""A user's loss never pairs every row with every other by accident."""

import numpy as np
import pytest

import graphc as gx
from tests.data.test_loss_domains import shifted

ROWS = [np.array([1.0, 2, 3]), np.array([4.0, 6])]
EVEN = [np.array([1.0, 2, 3]), np.array([4.0, 6, 9])]


def squared(output, target):
    return gx.mean((output - target) ** 2)


def columns(rows):
    return [x[:, None] for x in rows]


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
@pytest.mark.parametrize(
    ("shape", "x", "y", "loss"),
    [
        (("t",), ROWS, columns(ROWS), squared),
        (("t",), EVEN, columns(EVEN), squared),
        (("t",), EVEN, np.array(columns(EVEN)), squared),
        ((3,), EVEN, columns(EVEN), squared),
        ((3,), EVEN, gx.Ragged.from_list(columns(EVEN)), squared),
        (("t",), ROWS, columns(ROWS), lambda y, t: gx.mean(gx.where(t > 0, gx.exp(y), 0))),
        (("t",), ROWS, columns(ROWS), gx.nn.losses.mse),
        (("t",), ROWS, columns(ROWS), lambda y, t: gx.nn.losses.l1(y, t)),
        ((3, 1), columns(EVEN), columns(EVEN), lambda y, t: squared(y[:, 0], t)),
    ],
)
def test_an_accident_is_refused(mode, shape, x, y, loss):
    with pytest.raises(gx.InputError, match=r"'y'.*broadcast"):
        shifted(shape).learn(x, y, loss=loss, execution_mode=mode)


@pytest.mark.parametrize(
    ("shape", "x", "y", "loss"),
    [
        (("t", 1), columns(ROWS), ROWS, squared),
        (("t", 1), columns(ROWS), ROWS, lambda y, t: squared(y[:, 0], t)),
        (("t",), ROWS, columns(ROWS), lambda y, t: squared(y, t[:, 0])),
        (("t",), ROWS, columns(ROWS), lambda y, t: squared(y[:, None], t)),
    ],
)
def test_rows_meet_their_own(mode, shape, x, y, loss):
    assert shifted(shape).gradients(x, y, loss=loss, execution_mode=mode)[0] == 0


def test_all_pairs_may_be_meant(mode):
    def loss(output, target):
        return squared(output[None, :], target[:, None])

    found, _ = shifted(("t",)).gradients(ROWS, ROWS, loss=loss, execution_mode=mode)
    assert found == pytest.approx(np.mean([np.mean((x - x[:, None]) ** 2) for x in ROWS]))


def test_one_target_may_serve_all_rows(mode):
    found, _ = shifted(("t",)).gradients(ROWS, [2.0, 5.0], loss=squared, execution_mode=mode)
    assert found == pytest.approx((2 / 3 + 1) / 2)


def test_a_column_of_constants_may_be_as_long_as_the_output(mode):
    levels = np.array([0.1, 0.5, 0.9])[:, None]
    loss = lambda output, target: gx.sum(levels * (output - target))  # noqa: E731
    found, _ = shifted((3,)).gradients([[1, 2, 3]], [[0.0] * 3], loss=loss, execution_mode=mode)
    assert found == pytest.approx(1.5 * 6)
