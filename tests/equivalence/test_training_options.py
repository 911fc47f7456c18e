"""The harness's PyTorch reference follows schedules, users' optimizers and options of losses."""

from functools import partial

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.nn import losses
from tests.learning.optimizers import Anchored, MyAdam

RNG, LENGTHS = np.random.default_rng(0), [3, 1, 0, 4, 2]
WORDS = [RNG.standard_normal((n, 3)) for n in LENGTHS]
TAGS = [RNG.integers(3, size=n) for n in LENGTHS]
GAPS = [np.where(x > 0.5, np.nan, x > 0) for x in WORDS]
WEIGHED = partial(losses.cross_entropy, weight=[1, 2, 3], ignore_index=1, label_smoothing=0.1)
COSINE = gx.schedules.cosine(0.1, 7)


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 3)

    def forward(self, x):
        return [self.fc(rows) for rows in x] if isinstance(x, list) else self.fc(x)


def check(is_ragged, targets, modes="numpy", **options):
    net = gx.Composition(dtype="float64")
    net.node("y", net.add("fc", gx.nn.Linear(3, 3))(net.input("x", ("t", 3) if is_ragged else 3)))
    given = (WORDS, targets) if is_ragged else (np.concatenate(WORDS), np.concatenate(targets))
    options = {"epochs": 3, "minibatch_size": 3, "optimizer": gx.SGD(0.1), **options}
    net.learn(*given, **options, execution_mode="numpy")  # the reference must go on from here
    gx.testing.assert_equivalent(net, *given, reference=Linear(), modes=modes, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "rows"])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (WEIGHED, TAGS),
        (partial(losses.sse, ignore_nan=True), GAPS),
        (partial(losses.binary_cross_entropy_with_logits, ignore_nan=True), GAPS),
    ],
)
def test_losses(loss, targets, is_ragged, reduction):
    check(is_ragged, targets, loss=loss, reduction=reduction, epochs=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.AdamW(COSINE, weight_decay={"fc.weight": 0.5}, rates={"fc.bias": 0.2}),
        lambda: gx.RMSprop(COSINE, momentum=0.5, centered=True),
        lambda: gx.Adagrad(0.1, lr_decay=0.2),
        lambda: Anchored(0.1),
    ],
)
def test_optimizers(make):
    check(False, WORDS, loss="huber", optimizer=make())


def test_the_best_epoch_and_a_wrapped_loss():
    options = {"restore_best": True, "validation": (WORDS, [2 - x for x in TAGS])}
    check(True, TAGS, loss=lambda y, t: WEIGHED(y, t), reduction="rows", minimize="y", **options)


def test_all_at_once_in_compiled_torch():
    options = {"loss": WEIGHED, "reduction": "rows", "metrics": "accuracy"}
    check(False, TAGS, "torch", optimizer=MyAdam(COSINE), epochs=1, **options)
