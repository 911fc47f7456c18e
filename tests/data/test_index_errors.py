"""An index that fails is traced back to the number in the user's data."""

import numpy as np
import pytest
import torch

import graphc as gx


def bandit(pick):
    net = gx.Composition()
    values = net.parameter("values", [1.0, 2.0])

    def trial(total, choice):
        return total + pick(values, gx.astype(choice, "int64")), total

    net.node("total", gx.scan(trial, 0.0, net.input("choice", ("trial",)))[0])
    return net


PICKS = [lambda values, i: values[i], lambda values, i: values @ gx.one_hot(i, 2)]


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize(("bad", "shown"), [(np.nan, "NaN"), (np.inf, "inf"), (7, "7")])
def test_the_input_and_the_trial_are_named(mode, pick, bad, shown):
    net, choices = bandit(pick), [[0, 1], [1, 0, bad, 1]]
    message = rf"example 1: .*input 'choice' holds {shown}(\.0)? in row 2"
    with pytest.raises(gx.InputError, match=message) as caught:
        net.run(choices, execution_mode=mode)
    assert bad == 7 or "one_hot" not in str(caught.value)
    with pytest.raises(gx.InputError, match=message):
        net.learn(choices, [0, 0], shuffle=True, execution_mode=mode)


@pytest.mark.parametrize("pick", PICKS)
def test_a_torch_module_names_them_too(pick):
    module, choices = bandit(pick).to_torch(), [[0, 1], [1, 0, np.nan, 1]]
    weights, message = dict(module.named_parameters()), r"example 1: .*'choice' holds NaN in row 2"

    def total(weights):
        return torch.func.functional_call(module, weights, (choices,))["total"].sum()

    for call in total, torch.func.grad(total):
        with pytest.raises(gx.InputError, match=message):
            call(weights)


def test_a_choice_that_is_carried_to_the_next_trial(mode):
    def trial(last, choice):
        return gx.astype(choice, "int64"), gx.one_hot(last, 2)

    net = gx.Composition()
    net.node("last", gx.scan(trial, 0, net.input("choice", ("trial",)))[1])
    with pytest.raises(gx.InputError, match=r"example 0: .*'choice' holds NaN in row 1"):
        net.run([[0, np.nan, 1]], execution_mode=mode)


def test_a_skipped_trial_is_not_blamed(mode):
    def trial(total, row):
        picked = lambda: values[gx.astype(row[0], "int64")]  # noqa: E731
        return total + gx.cond(row[1] > 0, picked, lambda: 0.0), total

    net = gx.Composition()
    values = net.parameter("values", [1.0, 2.0])
    net.node("total", gx.scan(trial, 0.0, net.input("trials", ("trial", 2)))[0])
    rows = [[np.nan, 0], [1, 1]]
    assert net.run([rows], execution_mode=mode)["total"].tolist() == [2]
    with pytest.raises(gx.InputError, match=r"holds NaN in row 2, at \[0\]"):
        net.run([[*rows, [np.nan, 1]]], execution_mode=mode)


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_choice_of_one_example(mode, dtype):
    net = gx.Composition()
    net.node("y", gx.one_hot(gx.astype(net.input("choice", (), dtype=dtype), "int64"), 2))
    with pytest.raises(gx.InputError) as caught:
        net.run([0, 1, np.nan], execution_mode=mode)
    assert all(part in str(caught.value) for part in ("example 2", "input 'choice'", "NaN"))
