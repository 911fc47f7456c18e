"""What only a GPU can show. `pytest --torch-device cuda` moves the other tests there as well."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.torch import devices, session
from tests.torch_backend import models
from tests.torch_backend.models import FAMILIES, assert_close, assert_learns_as_numpy, learned

pytestmark = pytest.mark.cuda
both_modes = pytest.mark.parametrize("mode", ["torch", "torch-eager"])


@both_modes
@pytest.mark.parametrize("family", FAMILIES)
def test_learning(family, mode):
    assert_learns_as_numpy(FAMILIES[family], mode, "cuda")


@both_modes
def test_data_may_change_between_calls(mode):
    net, inputs, _ = models.dense()
    net.run(inputs, execution_mode=mode, device="cuda")
    inputs["x"] *= 2
    found = net.run(inputs, execution_mode=mode, device="cuda")
    assert_close(found, net.run(inputs, execution_mode="numpy"))


@pytest.mark.parametrize("family", ["dense", "voxels"])
def test_data_that_does_not_fit_is_streamed(family, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 0)
    monkeypatch.setattr(devices, "CHUNK_BYTES", 1)
    assert_learns_as_numpy(FAMILIES[family], "torch-eager", "cuda")


@pytest.fixture
def steps_may_not_wait(monkeypatch):
    step = session.TorchSession._step

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(session.TorchSession, "_step", watched)


@pytest.mark.parametrize("family", ["dense", "noisy", "voxels", "attention", "recurrent", "trees"])
def test_the_host_never_waits_in_a_step(family, steps_may_not_wait):
    assert_learns_as_numpy(FAMILIES[family], "torch-eager", "cuda")


def test_a_wait_would_be_noticed(steps_may_not_wait):
    with pytest.raises(RuntimeError, match="synchronizing"):
        learned(models.branching(), execution_mode="torch-eager", device="cuda")


@both_modes
def test_a_bad_index_leaves_the_device_usable(mode):
    """A kernel's own check of an index would end every later call in the process."""
    net = gx.Composition()
    net.node("y", net.parameter("w", np.arange(5.0))[gx.astype(net.input("x", ()), "int64")])
    with pytest.raises(gx.InputError, match="example 2"):
        net.run([0, 4, 1e6], execution_mode=mode, device="cuda")
    assert net.run([3, 1], execution_mode=mode, device="cuda")["y"].tolist() == [3, 1]


def test_too_little_memory_is_named():
    net = gx.Composition()
    x = net.input("x", ("time",))
    net.node("y", gx.sum(gx.tanh(gx.outer(x, x))))
    where = {"execution_mode": "torch-eager", "device": "cuda"}
    with pytest.raises(gx.BackendError, match="smaller minibatch_size"):
        net.run([np.ones(1_000_000)], **where)
    assert net.run([np.zeros(3)], **where)["y"] == 0


@both_modes
def test_deterministic_algorithms_repeat_every_bit(mode, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    where = {"execution_mode": mode, "device": "cuda"}
    first, second = (learned(models.voxels((900, 2000, 3000)), **where) for _ in range(2))
    assert_close(first, second, 0)
