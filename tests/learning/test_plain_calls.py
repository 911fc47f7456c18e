"""Brief calls of `learn` on plain arrays, which are copied straight into the bound block."""

import numpy as np
import pytest

import graphc as gx
from graphc.driver import pace
from graphc.learning.bound_learn import BoundLearn
from tests.models import by_hand, data, identical, mlp, same_weights


@pytest.fixture
def checks(monkeypatch):
    """Grows with each bound call that reads its data in full. No call counts as slow."""
    made, check = [], BoundLearn._check_and_copy
    monkeypatch.setattr(BoundLearn, "_check_and_copy", lambda *x: made.append(1) or check(*x))
    monkeypatch.setattr(pace, "BLOCK_SECONDS", 1e6)
    return made


@pytest.mark.parametrize(
    ("held", "is_plain"),
    [
        (lambda x, y: (x, y), True),
        (lambda x, y: ({"x": x.astype(">f8")}, {"y": np.asfortranarray(y)}), True),
        (lambda x, y: (x, y.tolist()), False),
    ],
)
def test_any_form_takes_pytorchs_steps(checks, held, is_plain):
    net, (x, y) = mlp(), data(24)
    net.optimizer = gx.SGD(0.1)
    steps = by_hand(net.state_dict(), x, y, size=2)
    for i in range(0, 24, 4):
        net.learn(*held(x[i : i + 4], y[i : i + 4]), minibatch_size=2)
    same_weights(net.state_dict(), steps[-1].weights)
    assert len(checks) == (0 if is_plain else 4)


def test_what_would_broadcast_or_be_cast_is_still_refused(checks):
    net, (x, y) = mlp(), data(4)
    for _ in range(3):
        net.learn(x, y)
    before = net.state_dict()
    for pair in (x[:1], y), (x[:, :1], y), (x + 1j, y), ({"x": x, "z": x}, y), (x, None):
        with pytest.raises(gx.InputError):
            net.learn(*pair)
    identical(net.state_dict(), before)
    assert len(checks) == 5


def test_each_call_counts_as_an_epoch(checks):
    (x, y), nets = data(6), (mlp(), mlp())
    for _ in range(5):
        nets[0].learn(x, y)
    nets[1].learn(x, y, epochs=5)
    for net in nets:
        net.learn(x, y, shuffle=True)  # its order follows the count of epochs
    identical(*(net.state_dict() for net in nets))
    assert not checks
