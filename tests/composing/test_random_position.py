"""A selection draws and shuffles where its parent stands, and moves it on."""

import copy

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

X = np.arange(8.0)


def noisy():
    net = gx.Composition(dtype="float64")
    clean = net.node("clean", net.input("x", ()) * net.parameter("w", 1))
    net.node("noisy", clean + gx.random.normal())
    return net


CALLS = {
    "run": lambda net, **mode: net.run(X, **mode)["noisy"],
    "run_one": lambda net, **mode: net.run_one(X[0, ...], **mode)["noisy"],
    "noise in learn": lambda net, **mode: net.learn(X, X, **mode).losses,
    "shuffling": lambda net, **mode: net.learn(X, {"clean": 2 * X}, shuffle=True, **mode).losses,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_selections_take_turns_with_their_parent(mode, call):
    """Enough calls are repeated for the short ways through them to be taken."""
    net, alone = noisy(), noisy()
    kept = net.select(outputs="noisy")
    callers = [*(net.select() for _ in range(3)), *[kept] * 4, *[net] * 4, kept.select(), kept, net]
    results = [call(caller, execution_mode=mode) for caller in callers]
    close(results, [call(alone, execution_mode="numpy") for _ in callers])
    assert len(np.unique(results, axis=0)) == len(callers)


def test_runs_without_noise_count_too(mode):
    net, alone = noisy(), noisy()
    clean = net.select(outputs="clean")
    for _ in range(4):
        clean.run(X, execution_mode=mode), clean.run_one(X[0, ...], execution_mode=mode)
        alone.run(X, execution_mode="numpy"), alone.run(X, execution_mode="numpy")
    close(*(CALLS["run"](x, execution_mode=mode) for x in (net, alone)))


def test_copies_share_a_position_only_if_made_together():
    net = noisy()
    twin, part = copy.deepcopy([net, net.select()])
    results = [CALLS["run"](x, execution_mode="numpy") for x in (twin, part, net, net)]
    close(results[:2], results[2:])
