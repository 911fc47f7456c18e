import numpy as np
import pytest
import torch
from torch.nn import functional as F

import graphc as gx
from graphc.llvm.runtime import threads
from tests.models import close

rng = np.random.default_rng(0)
REAL = rng.standard_normal((2, 5, 3, 4))
PROBABLE = torch.tensor(REAL).softmax(-1).numpy()
SPARSE = np.where(PROBABLE[1] < 0.15, 0, PROBABLE[1])
LABELS = rng.integers(0, 4, (5, 3))


def shifted(shape):
    """Its output is the input, so the gradient of `shift` is that of the output."""
    net = gx.Composition(dtype="float64")
    fixed = [dim for dim in shape if isinstance(dim, int)]
    net.node("y", net.input("x", shape) + net.parameter("shift", np.zeros(fixed)))
    return net


def classes_first(loss):
    return lambda x, y: loss(x.flatten(0, -2), y.flatten(0, x.ndim - 2))


@pytest.mark.parametrize(
    ("name", "outputs", "targets", "theirs"),
    [
        ("mse", *REAL, F.mse_loss),
        ("sse", *REAL, lambda x, y: F.mse_loss(x, y, reduction="sum") / 5),
        ("l1", *REAL, F.l1_loss),
        ("binary_cross_entropy", *PROBABLE, F.binary_cross_entropy),
        ("binary_cross_entropy", [[0.0, 1, 0, 1]], [[0.0, 1, 1, 0]], F.binary_cross_entropy),
        ("poisson_nll", REAL[0], 3 * PROBABLE[1], F.poisson_nll_loss),
        ("cross_entropy", REAL[0], LABELS, classes_first(F.cross_entropy)),
        ("cross_entropy", REAL[0], SPARSE, classes_first(F.cross_entropy)),
        ("cross_entropy", [[1e4, -np.inf, 0]], [2], F.cross_entropy),
        ("nll", REAL[0], LABELS, classes_first(F.nll_loss)),
        ("nll", REAL[0], PROBABLE[1], lambda x, y: -(x * y).sum(-1).mean()),
        ("kl_div", REAL[0], SPARSE, lambda x, y: F.kl_div(x, y, reduction="sum") / 15),
    ],
)
def test_against_pytorch(mode, name, outputs, targets, theirs):
    x = torch.tensor(np.array(outputs), requires_grad=True)
    expected = theirs(x, torch.tensor(np.array(targets)))
    expected.backward()
    loss, gradients = shifted(x.shape[1:]).gradients(
        outputs, targets, loss=name, execution_mode=mode
    )
    close(loss, expected.item())
    close(gradients["shift"], x.grad.sum(0).numpy())


def test_targets_are_never_broadcast(mode):
    net, numbers = shifted((1,)), np.array([1.0, 2, 3])
    assert net.gradients(numbers[:, None], numbers, execution_mode=mode)[0] == 0
    with pytest.raises(gx.InputError, match=r"\(3, 2\).*\(3, 1\)"):
        net.gradients(numbers, np.ones((3, 2)), execution_mode=mode)


def test_a_long_sequence_weighs_as_much_as_a_short_one(mode):
    net, x, y = shifted(("time",)), [[2], [1, 1, 1]], [[0], [0, 0, 0]]
    assert net.gradients(x, y, execution_mode=mode)[0] == 2.5
    for size in (1, 2):
        history = net.learn(x, y, optimizer=gx.SGD(0), minibatch_size=size, execution_mode=mode)
        assert history.epoch_losses.tolist() == [2.5]


@pytest.mark.parametrize("count", [1, 3])
def test_weighting_holds_across_chunks_of_rows_and_threads(mode, count, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", count)
    x = [np.full(1, 2.0), np.ones(3), np.full(700, 2.0), np.ones(1300)] * 75
    close(shifted(("time",)).gradients(x, [0 * row for row in x], execution_mode=mode)[0], 2.5)


def test_an_empty_sequence_has_no_loss(mode):
    x, labels = [np.zeros((2, 4)), np.zeros((0, 4))], [[1, 3], []]
    loss, _ = shifted(("time", 4)).gradients(x, labels, loss="cross_entropy", execution_mode=mode)
    close(loss, np.log(4) / 2)


def test_classes_along_a_ragged_axis(mode):
    net, x = shifted(("choices",)), [[0, 0], [0, 0, 0]]
    close(net.gradients(x, [1, 2], loss="cross_entropy", execution_mode=mode)[0], np.log(6) / 2)
    with pytest.raises(gx.InputError, match="example 0"):
        net.gradients(x, [2, 2], loss="cross_entropy", execution_mode=mode)


def test_functions_and_dicts(mode):
    net = gx.Composition(dtype="float64")
    w, x = net.parameter("w", [1.0, 2.0]), net.input("x", 2)
    net.parameter("unused", [5.0])
    net.parameter("frozen", [5.0], trainable=False)
    net.node("a", w * x)
    net.node("b", w + x)
    losses = {"a": "sse", "b": lambda output, index: output[index] + gx.sum(w)}
    targets = {"a": [[0, 0]], "b": [1]}
    loss, gradients = net.gradients([[3, 1]], targets, loss=losses, execution_mode=mode)
    assert loss == (9 + 4) + 3 + 3
    assert {name: x.tolist() for name, x in gradients.items()} == {"w": [19, 6], "unused": [0]}


@pytest.mark.parametrize("rows", [[[1.0, 2.0], [3.0, 4.0]], [[1.0, 2.0], [3.0]]])
def test_a_function_gets_ragged_targets_by_row_even_if_lengths_are_equal(mode, rows):
    net, loss = shifted(("time", 1)), lambda output, target: gx.sum(abs(output - target))
    assert net.gradients(rows, rows, loss=loss, execution_mode=mode)[0] == 0


def test_a_changed_closure_is_a_new_loss(mode):
    net, scale = shifted((1,)), [1.0]
    loss = lambda output, target: scale[0] * gx.sum(output - target)  # noqa: E731
    assert net.gradients([3], [1], loss=loss, execution_mode=mode)[0] == 2
    scale[0] = 5.0
    assert net.gradients([3], [1], loss=loss, execution_mode=mode)[0] == 10


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("mes", "Did you mean 'mse'"),
        ("bce_with_logits", "binary_cross_entropy_with_logits"),
        ({"z": "mse"}, "'z'"),
        ({}, "no entry for the target 'y'"),
        (lambda output, target: output - target, "must be a scalar"),
        (lambda output, target: 1.0, "graphc's ops"),
        (torch.nn.MSELoss(), "PyTorch's"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(gx.GraphcError, match=message):
        shifted((2,)).gradients([[1, 2]], [[1, 2]], loss=loss, execution_mode="numpy")
