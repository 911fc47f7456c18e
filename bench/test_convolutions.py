"""LeNet, beside PyTorch and JAX."""

import pytest
from contenders import CORES, isolated, speed_over, speed_over_torch
from jobs.cnn import Work

OTHER_SIZES = [
    {"channels": (3, 5)},
    {"channels": (12, 20)},
    {"channels": (32, 64), "count": 1600},
    {"minibatch": 4, "count": 1600},
    {"minibatch": 256},
]


def speed_over_peers(work):
    return speed_over(
        work.graphc("llvm"), work.torch(False, CORES), work.torch(True, CORES), work.jax()
    )


@pytest.mark.parametrize("sizes", [{}, *OTHER_SIZES], ids=str)
def test_lenet(claim, sizes):
    work = Work(**sizes)
    sizes_in_words = f"channels {work.channels}, minibatch {work.minibatch}"
    what = f"`cnn` with {sizes_in_words}: speed over the fastest peer's"
    aim, bar = (2.4, None) if sizes else (4, ("cnn", "the fastest peer"))
    claim(what, isolated(speed_over_peers, work), at_least=aim, bar=bar)


def test_torch_mode(claim):
    speed = isolated(speed_over_torch, Work(), "torch", [(True, CORES)])
    claim("`cnn` in torch mode: speed over hand-written `torch.compile`", speed, at_least=0.9)
