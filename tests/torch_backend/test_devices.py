"""What a GPU needs, shown without one: a step mixes no devices and never waits for the host.

Meta tensors have no values, so anything that reads one raises. Under `FakeTensorMode` so does
every op that meets a CPU tensor, which plain meta tensors let pass for some.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import graphc as gx
import graphc.torch
from graphc.ir.program import Column
from graphc.torch import devices, session
from graphc.torch.stages import Download
from tests.torch_backend import models
from tests.torch_backend.models import FAMILIES, assert_close

META = torch.device("meta")


class BlockEnded(Exception):
    """The steps are over, and the host is about to wait for their results."""


def learn_on_meta(case, tensors, monkeypatch):
    def end(self, block, first, stop, results, outputs):
        if stop == block.steps:
            assert all(x.device == META for step in results for x in step)
            raise BlockEnded

    monkeypatch.setattr(graphc.torch, "find_device", lambda device: META)
    monkeypatch.setattr(session.TorchSession, "_deliver", end)
    monkeypatch.setattr(session.TorchSession, "completed", 0)
    options = {"optimizer": gx.AdamW(0.1), "max_grad_norm": 1, "retain": {"outputs": "trial"}}
    with tensors():
        case.net.learn(*case[1:], minibatch_size=4, execution_mode="torch-eager", **options)


def fake_tensors():
    return FakeTensorMode(allow_non_fake_inputs=True)


@pytest.mark.parametrize("tensors", [nullcontext, fake_tensors])
@pytest.mark.parametrize("family", ["dense", "noisy", "voxels", "attention", "recurrent", "trees"])
def test_a_step_stays_on_its_device(family, tensors, monkeypatch):
    with pytest.raises(BlockEnded):
        learn_on_meta(FAMILIES[family](), tensors, monkeypatch)


@pytest.mark.parametrize("tensors", [nullcontext, fake_tensors])
def test_a_wait_would_be_noticed(tensors, monkeypatch):
    """How many examples take a branch is something that the host must wait for."""
    with pytest.raises(RuntimeError) as raised:
        learn_on_meta(models.branching(), tensors, monkeypatch)
    assert any(entry.frame.code.raw is Download.run.__code__ for entry in raised.traceback)


@pytest.fixture
def uploaded(monkeypatch):
    """Makes the CPU a device with memory of its own, and lists the arrays copied to it."""
    arrays = []

    def upload(array, device):
        arrays.append(array)
        return torch.tensor(array)

    monkeypatch.setattr(devices, "free_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(devices, "upload", upload)
    return arrays


def test_data_moves_once_a_call(uploaded):
    ours, theirs = models.dense(), models.dense()
    options = {"epochs": 5, "minibatch_size": 2, "shuffle": True}
    for _ in range(2):
        uploaded.clear()
        found = ours.net.learn(*ours[1:], execution_mode="torch-eager", **options)
        expected = theirs.net.learn(*ours[1:], execution_mode="numpy", **options)
        assert_close({"losses": found.losses}, {"losses": expected.losses})
        assert sum(len(array) for array in uploaded if array.shape[1:] == (3,)) == 7
        ours.inputs["x"] *= 2  # the next call must not find the old copy


def test_data_that_does_not_fit_moves_as_it_is_needed(uploaded):
    source = np.arange(1 << 20, dtype=np.float32).reshape(-1, 4)
    rows = devices.Residents(torch.device("cpu")).rows(Column(source, np.array([5, 2])), "float64")
    assert rows.tolist() == source[[5, 2]].tolist()
    assert [array.shape for array in uploaded] == [(2, 4)]
