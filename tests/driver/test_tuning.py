"""Many minibatch sizes take few compilations."""

import pytest
import torch

import graphc as gx
from graphc.driver.backends import Backend
from tests.models import by_hand, close, data, mlp, same_weights

X, Y = data(50)


@pytest.fixture
def tuned_for(monkeypatch):
    """The size that each program was compiled for."""
    sizes, executable = [], Backend.compile

    def noted(backend, program):
        sizes.append(program.examples)
        return executable(backend, program)

    monkeypatch.setattr(Backend, "compile", noted)
    return sizes


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.1)


@pytest.mark.parametrize("feed", ["one minibatch", "all the data", "iterable"])
def test_learning_at_fifty_sizes(mode, tuned_for, feed):
    net = mlp()
    net.optimizer = gx.SGD(0.1)
    for k in range(1, 51):
        x, y = (X, Y) if feed == "all the data" else (X[:k], Y[:k])
        expected = by_hand(net.state_dict(), x, y, size=k, optimizer=sgd)[-1].weights
        if feed == "iterable":
            net.learn([(x, y)], execution_mode=mode)
        else:
            net.learn(x, y, minibatch_size=k, execution_mode=mode)
        same_weights(net.state_dict(), expected)
    assert len(tuned_for) <= 5


def test_running_at_fifty_sizes(mode, tuned_for):
    net = mlp()
    expected = by_hand(net.state_dict(), X, Y, size=50)[0].output
    for k in range(1, 51):
        close(net.run(X, minibatch_size=k, execution_mode=mode)["y"], expected)
    assert len(tuned_for) <= 5


def test_compiled_torch_has_one_program_for_all_sizes(tuned_for):
    net = mlp()
    for k in 2, 3, 17, 50:
        expected = by_hand(net.state_dict(), X[:k], Y[:k], size=k, optimizer=sgd)[-1].weights
        net.learn(X[:k], Y[:k], optimizer=gx.SGD(0.1), minibatch_size=k, execution_mode="torch")
        same_weights(net.state_dict(), expected)
    assert len(tuned_for) == 1


def test_the_first_sizes_and_long_calls_get_code_of_their_own(tuned_for):
    net = mlp()
    for size, epochs in (3, 1), (7, 1), (5, 1), (6, 1), (5, 100), (5, 1), (3, 1):
        net.learn(X, Y, minibatch_size=size, epochs=epochs)
    assert tuned_for == [3, 7, 32, 5]
