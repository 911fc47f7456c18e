"""What it costs to guard learning against a bad step, and to be called back. All in LLVM mode."""

import numpy as np
import pytest
from contenders import build, least_time
from workloads import WORKLOADS

import graphc as gx
from graphc.learning.journal import Journal


@pytest.mark.parametrize("name", ["xor", "mlp", "mlp-wide"])
def test_checking_the_weights(claim, monkeypatch, name):
    job = build("llvm", WORKLOADS[name])
    job()
    guarded, bare = [], []
    for _ in range(7):
        guarded.append(least_time(job, 1))
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "is_due", False)
            bare.append(least_time(job, 1))
    text = f"{name} time, over that with weights checked only at the end"
    claim(text, min(guarded) / min(bare), at_most=1.03)


def test_a_callback_that_reads_nothing(claim):
    rows, rng = 200_000, np.random.default_rng(0)
    net = gx.Composition()
    words = net.add("table", gx.nn.Embedding(rows, 64))(net.input("words", 20, "int64"))
    net.node("y", net.add("fc", gx.nn.Linear(64, 1))(gx.mean(words, axis=0)))
    x, y = rng.integers(rows, size=(16_384, 20)), rng.standard_normal(16_384)

    def seconds(**options):
        return least_time(lambda: net.learn(x, y, minibatch_size=64, progress=False, **options))

    ratio = seconds(callbacks={"minibatch": lambda event: None}) / seconds()
    claim("an embedding of 200,000 rows: time with an empty callback over none", ratio, at_most=2)
