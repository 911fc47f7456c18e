"""Graph networks, beside JAX and PyTorch."""

import pytest
from contenders import CORES, isolated, speed_over_jax, speed_over_torch
from jobs.gnn import OneGraph, Work

OTHER_SIZES = [{"width": 8}, {"width": 128, "count": 1024}, {"minibatch": 4}, {"minibatch": 256}]


def on_one_graph(ragged):
    by_edges_or_sparse = [(False, CORES, False), (False, CORES, True), (True, CORES, False)]
    return speed_over_torch(OneGraph(), "llvm", by_edges_or_sparse, ragged=ragged)


@pytest.mark.parametrize("sizes", [{}, *OTHER_SIZES], ids=str)
def test_many_small_graphs(claim, sizes):
    work = Work(**sizes)
    what = f"`gnn` at width {work.width}, minibatch {work.minibatch}: speed over JAX's"
    aim, bar = (1.2, None) if sizes else (2, ("gnn", "JAX"))
    claim(what, isolated(speed_over_jax, work), at_least=aim, bar=bar)


@pytest.mark.parametrize("ragged", [True, False])
def test_one_graph_with_hubs(claim, ragged):
    axes = "ragged" if ragged else "fixed"
    what = f"A graph convolution on 10,000 vertices, on {axes} axes: speed over PyTorch's"
    claim(what, isolated(on_one_graph, ragged), at_least=1)


def test_torch_mode(claim):
    speed = isolated(speed_over_torch, Work(), "torch", [(True, CORES)])
    claim("`gnn` in torch mode: speed over hand-written `torch.compile`", speed, at_least=0.9)
