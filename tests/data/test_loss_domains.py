"""Targets that a loss is not defined on, and -inf as the log of 0."""

import math

import numpy as np
import pytest

import graphc as gx
from graphc.nn import losses
from tests.models import close, identical

INF, LN2 = math.inf, math.log(2)


def shifted(shape, then=lambda x: x):
    """The gradient of `shift` is that of the input."""
    net = gx.Composition(dtype="float64")
    fixed = [dim for dim in shape if isinstance(dim, int)]
    net.node("y", then(net.input("x", shape) + net.parameter("shift", np.zeros(fixed))))
    return net


def wrapped(output, target):
    return 2 * losses.binary_cross_entropy(output, target)


OUTSIDE = [
    ("binary_cross_entropy", (1,), [1, 1, 2], r"between 0 and 1.*holds 2\.0.*as 0 and 1"),
    ("binary_cross_entropy", (1,), [1, 1, -1], r"holds -1\.0"),
    ("binary_cross_entropy", (2,), [[0, 1], [0, 1], [0, INF]], r"holds inf at \[1\]"),
    ("binary_cross_entropy", ("t",), [[1], [], [0, 255]], r"holds 255\.0 in row 1"),
    (wrapped, (1,), [1, 1, 2], "between 0 and 1.*holds 2"),
    ("cross_entropy", (2,), [[0, 1], [0, 1], [-1, 1]], r"probabilities.*holds -1\.0 at \[0\]"),
    ("nll", (2,), [[0, 1], [0, 1], [0, 2]], r"probabilities.*holds 2\.0"),
    ("kl_div", (2,), [[0, 1], [0, 1], [-0.7, -0.7]], r"probabilities.*holds -0\.7"),
    ("poisson_nll", (1,), [0, 7, -1], "cannot be negative"),
    ("cross_entropy", (2,), [0, 1, 2], "class label.*holds 2.*0 to 1"),
    (lambda y, t: losses.cross_entropy(y, t), (2,), [0, 1, 0.5], r"whole number.*holds 0\.5"),
]


def check_refusal(mode, loss, shape, targets, message):
    net = shifted(shape, gx.sigmoid)
    x = [np.zeros(len(t) if shape == ("t",) else shape) for t in targets]
    with pytest.raises(gx.InputError, match=f"example 2: .*{message}") as caught:
        net.learn(x, targets, loss=loss, optimizer=gx.SGD(1), execution_mode=mode)
    assert "target 'y'" in str(caught.value)
    assert not net.state_dict()["shift"].any()
    with pytest.raises(gx.InputError, match=message):
        net.gradients(x, targets, loss=loss, execution_mode=mode)


@pytest.mark.parametrize("case", OUTSIDE)
def test_a_target_outside_the_domain_is_refused_before_the_first_step(mode, case):
    check_refusal(mode, *case)


@pytest.mark.parametrize("shape", [(1,), (3, 1)])
@pytest.mark.parametrize("axes", [None, -1])
@pytest.mark.parametrize("loss", ["cross_entropy", "nll"])
def test_one_class_is_refused(mode, loss, shape, axes):
    x, labels = np.zeros((2, *shape)), np.zeros((2, *shape[:axes]), int)
    with pytest.raises(gx.InputError, match=r"(?s)single class.*binary_cross_entropy"):
        shifted(shape).learn(x, labels, loss=loss, execution_mode=mode)


def test_soft_and_rounded_labels_are_allowed(mode):
    net, targets = shifted((3,), gx.sigmoid), [[0.25, 1 + 1e-7, -1e-7]]
    loss, gradients = net.gradients(
        np.zeros((1, 3)), targets, loss="binary_cross_entropy", execution_mode=mode
    )
    close(loss, LN2)
    close(gradients["shift"], (0.5 - np.array(targets[0])) / 3)


def test_a_loss_may_recode_or_mask_its_targets(mode):
    def loss(output, target):
        return losses.binary_cross_entropy(output, gx.where(target == 9, 0.5, target - 1))

    net = shifted((1,), gx.sigmoid)
    close(net.gradients([0, 0, 0], [1, 2, 9], loss=loss, execution_mode=mode)[0], LN2)
    with pytest.raises(gx.InputError, match=r"example 1: .*holds 3"):
        net.gradients([0, 0], [1, 3], loss=loss, execution_mode=mode)


def test_validation_and_repeated_calls_are_checked(mode):
    net, x, good = shifted((1,), gx.sigmoid), np.zeros((2, 1)), np.array([[0.0], [1]])
    options = {"loss": "binary_cross_entropy", "execution_mode": mode}
    for _ in range(4):
        net.learn(x, good, **options)
    before = net.state_dict()
    with pytest.raises(gx.InputError, match="example 1"):
        net.learn(x, good + 1, **options)
    with pytest.raises(gx.InputError, match="`validation`: example 1"):
        net.learn(x, good, validation=(x, good + 1), **options)
    identical(net.state_dict(), before)


def test_logits_given_as_probabilities(mode):
    with pytest.raises(gx.InputError, match=r"example 1: the output.*gx\.sigmoid"):
        shifted((1,)).learn([0.5, 3], [1, 1], loss="binary_cross_entropy", execution_mode=mode)


def masked_logsumexp(x, _):
    return gx.logsumexp(gx.logsumexp(x, axis=1))


IMPOSSIBLE = [
    ("cross_entropy", [-INF, 0, 0], [0.0, 1, 0], LN2, [0, -0.5, 0.5]),
    ("cross_entropy", [-INF, 0, 0], 1, LN2, [0, -0.5, 0.5]),
    ("cross_entropy", [[0, 0], [-INF, -INF]], [[1.0, 0], [0, 0]], LN2 / 2, [[-0.25, 0.25], [0, 0]]),
    ("nll", [-INF, -LN2, -LN2], [0.0, 1, 0], LN2, [0, -1, 0]),
    ("nll", [-INF, -LN2, -LN2], 1, LN2, [0, -1, 0]),
    ("kl_div", [-INF, -LN2, -LN2], [0.0, 1, 0], LN2, [0, -1, 0]),
    ("poisson_nll", [-INF, 0], [0.0, 2], 0.5, [0, -0.5]),
    (lambda x, t: gx.sum(gx.softmax(x) * t), [-INF, 0, 0], [5.0, 1, 0], 0.5, [0, 0.25, -0.25]),
    (lambda x, t: gx.log_softmax(x)[t], [-INF, 0, 0], 1, -LN2, [0, 0.5, -0.5]),
    (masked_logsumexp, [[0, 0], [-INF, -INF]], 0, LN2, [[0.5, 0.5], [0, 0]]),
    (lambda x, t: gx.softmax(x)[0, t], [[0, 0], [-INF, -INF]], 0, 0.5, [[0.25, -0.25], [0, 0]]),
    (lambda x, t: gx.log_softmax(x)[0, t], [[0, 0], [-INF, -INF]], 0, -LN2, [[0.5, -0.5], [0, 0]]),
]


def check_limit(mode, loss, x, target, value, gradient):
    found, slopes = shifted(np.shape(x)).gradients([x], [target], loss=loss, execution_mode=mode)
    close(found, value)
    close(slopes["shift"], gradient)


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_the_log_of_zero_gives_the_limit(mode, case):
    check_limit(mode, *case)


WRITTEN_LOGS = [
    (gx.log, "nll", [1]),
    (gx.log, "nll", [[0, 1, 0]]),
    (gx.log, "kl_div", [[0, 1, 0]]),
    (abs, lambda p, label: losses.nll(gx.log(p), label), [1]),
    (abs, lambda p, t: -gx.sum(t * gx.where(t > 0, gx.log(p), 0)), [[0.0, 1, 0]]),
]


def check_written_log(mode, then, loss, target):
    found = shifted((3,), then).gradients([[0, 0.5, 0.5]], target, loss=loss, execution_mode=mode)
    close([found[0], *found[1]["shift"]], [LN2, 0, -2, 0])


@pytest.mark.parametrize("case", WRITTEN_LOGS)
def test_a_probability_of_zero_behind_the_users_own_log(mode, case):
    check_written_log(mode, *case)


def test_an_impossible_class_that_occurs_has_an_infinite_loss(mode):
    options = {"loss": "cross_entropy", "execution_mode": mode}
    assert shifted((2,)).gradients([[-INF, 0]], [[0.5, 0.5]], **options)[0] == INF


def test_in_compiled_torch():
    check_refusal("torch", *OUTSIDE[0])
    check_limit("torch", *IMPOSSIBLE[0])
    check_written_log("torch", *WRITTEN_LOGS[0])
