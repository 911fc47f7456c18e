"""Validation in which no target counts has no loss, and must not pass for a perfect one."""

from functools import partial

import numpy as np
import pytest

import graphc as gx

X, KNOWN, MISSING = np.ones((3, 2)), np.zeros((3, 2)), np.full((3, 2), np.nan)
MSE = partial(gx.nn.losses.mse, ignore_nan=True)
OPTIONS = {"execution_mode": "numpy", "restore_best": True, "optimizer": gx.SGD(0)}


def scaled():
    net = gx.Composition()
    x, gain = net.input("x", 2), net.parameter("gain", 2.0)
    net.node("y", x * gain)
    net.node("z", x + gain)
    return net


@pytest.mark.parametrize("minimize", [None, "z"])
@pytest.mark.parametrize(
    ("loss", "known", "ignored"),
    [
        (MSE, KNOWN, MISSING),
        (partial(gx.nn.losses.cross_entropy, ignore_index=-1), [0, 1, 0], [-1, -1, -1]),
    ],
)
def test_it_is_refused(loss, known, ignored, minimize):
    options = {"loss": loss, "minimize": minimize, "validation": (X, {"y": ignored})}
    with pytest.raises(gx.InputError, match=r"`validation`: no target of 'y' counts.*ignore_nan"):
        scaled().learn(X, {"y": known}, **options, **OPTIONS)


def test_one_target_that_counts_is_enough():
    validation = X, {"y": MISSING, "z": KNOWN}
    history = scaled().learn(X, {"y": X, "z": X}, loss=MSE, validation=validation, **OPTIONS)
    assert history.validation_losses.tolist() == [9]


def test_a_population_names_the_member():
    validation = X, {"y": gx.each([KNOWN, MISSING])}
    with pytest.raises(gx.InputError, match="member 1: in `validation`: no target of 'y'"):
        gx.Population.repeat(scaled(), 2).learn(
            X, {"y": X}, loss=MSE, validation=validation, **OPTIONS
        )
