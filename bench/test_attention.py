"""Transformers and long attention, beside PyTorch."""

import numpy as np
import pytest
from contenders import CORES, isolated, speed_over, speed_over_torch
from jobs.transformer import Work
from measures import noise, peak_growth
from other_models import attention
from test_other_models import jobs

import graphc as gx

OTHER_SIZES = [
    {"width": 32},
    {"width": 128, "count": 256},
    {"heads": 1},
    {"heads": 8},
    {"typical": 12},
    {"typical": 150, "count": 128},
    {"minibatch": 4},
    {"minibatch": 64},
]


@pytest.mark.parametrize("sizes", [{}, *OTHER_SIZES], ids=str)
def test_transformer(claim, sizes):
    work = Work(**sizes)
    shape = f"width {work.width}, {work.heads} heads, length {work.typical}"
    what = f"`transformer` at {shape}, minibatch {work.minibatch}: speed over PyTorch's"
    speed = isolated(speed_over_torch, work, "llvm", [(False, CORES)])
    aim, bar = (3.6, None) if sizes else (6, ("transformer", "PyTorch"))
    claim(what, speed, at_least=aim, bar=bar)


def test_torch_mode(claim):
    speed = isolated(speed_over_torch, Work(), "torch", [(True, CORES)])
    what = "`transformer` in torch mode: speed over hand-written `torch.compile`"
    claim(what, speed, at_least=0.9)


def speed_on_long_rows():
    return speed_over(*jobs(attention(900, 1000, 2)))


def test_long_attention(claim):
    what = "Attention at 1,000 rows: speed over PyTorch's"
    claim(what, isolated(speed_on_long_rows), at_least=1)


def memory_of_learning(length, mode):
    net = gx.Composition()
    layer = net.add("layer", gx.nn.TransformerEncoderLayer(32, 2, 32, dropout=0))
    net.node("y", layer(net.input("x", ("time", 32)), is_causal=True))

    def job(x):
        return net.learn(x, x, minibatch_size=len(x), execution_mode=mode, progress=False)

    x = np.split(noise(length + 62, 32), np.arange(2, 64, 2))  # one long among short ones
    job([rows[:2] for rows in x])  # compiles
    return peak_growth(lambda: job(x))


@pytest.mark.parametrize("mode", ["llvm", "torch-eager"])
def test_memory_is_linear_in_length(claim, mode):
    short, long = (isolated(memory_of_learning, length, mode) for length in (4000, 16_000))
    what = f"A transformer layer in {mode} mode: memory at 16,000 rows over that at 4,000"
    claim(what, long / short, at_most=5)
