"""Torch's settings are followed at every call, and a device's limits are named."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.torch_backend import models


def settings():
    return torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()


@pytest.fixture
def built_for(monkeypatch):
    """In Inductor's place: for each call of compiled code, the settings that it was built under."""
    calls, (deterministic, threads) = [], settings()

    def backend(graph, examples):
        built = settings()
        return lambda *arguments: calls.append(built) or graph.forward(*arguments)

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: backend)
    yield calls
    torch.use_deterministic_algorithms(deterministic)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.use_deterministic_algorithms(True),
        lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    ],
    ids=["determinism", "threads"],
)
def test_a_new_setting_counts_at_sizes_already_seen(change, built_for):
    net, inputs, _ = models.dense()
    for _ in range(3):
        net.run(inputs, execution_mode="torch")
    change()
    net.run(inputs, execution_mode="torch")
    assert built_for[-1] == settings() != built_for[0]


@pytest.mark.parametrize("mode", ["torch", "torch-eager"])
def test_a_device_without_float64_is_named(mode, monkeypatch):
    zeros = torch.zeros

    def as_on_mps(*shape, dtype=None, **options):
        if dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return zeros(*shape, dtype=dtype, **options)

    monkeypatch.setattr(torch, "zeros", as_on_mps)
    net = gx.Composition(dtype="float64")
    net.node("y", 2 * net.input("x", ()))
    with pytest.raises(gx.BackendError, match=r'cannot compute in float64.*dtype="float32"'):
        net.run(np.ones(3), execution_mode=mode)
