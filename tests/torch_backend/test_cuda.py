"""What only a GPU can show. `pytest --torch-device cuda` moves the other tests there as well."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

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
    step = session.TorchSession._advance

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(session.TorchSession, "_advance", watched)


@pytest.mark.parametrize("family", ["dense", "noisy", "voxels", "attention", "recurrent", "trees"])
def test_the_host_never_waits_in_a_step(family, steps_may_not_wait):
    assert_learns_as_numpy(FAMILIES[family], "torch-eager", "cuda")


def test_a_wait_would_be_noticed(steps_may_not_wait):
    with pytest.raises(RuntimeError, match="synchronizing"):
        learned(models.branching(), execution_mode="torch-eager", device="cuda")


@pytest.fixture
def replays(monkeypatch):
    """Lists the CUDA graphs that are launched."""
    launched, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (launched.append(g), replay(g)))
    return launched


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("family", ["dense", "noisy", "voxels", "attention", "recurrent"])
def test_steps_that_recur_are_replayed(family, size, replays):
    def learn(**where):
        net, inputs, targets = FAMILIES[family]((3, 2, 5, 4, 2, 7, 4))
        options = {"minibatch_size": size, "epochs": 8, "retain": {"outputs": "trial"}} | where
        found, net.optimizer = {}, gx.Adam(0.01)
        for call in range(5):
            net.optimizer.lr *= 0.9
            history = net.learn(inputs, targets, **options)
            found |= {f"losses {call}": history.losses, f"y {call}": history.outputs["y"]}
        return found | net.state_dict()

    assert_close(learn(execution_mode="torch", device="cuda"), learn(execution_mode="numpy"))
    assert replays


def test_a_replay_reads_new_data_and_weights(replays):
    net, inputs, _ = models.dense()
    for _ in range(6):
        inputs["x"] += 1
        net.load_state_dict({name: 0.9 * x for name, x in net.state_dict().items()})
        found = net.run(inputs, execution_mode="torch", device="cuda")
        assert_close(found, net.run(inputs, execution_mode="numpy"))
    assert len(replays) == 3


def test_no_replayed_step_is_applied_after_a_bad_loss(replays):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", [0.0]) + net.input("x", 1))
    options = {"optimizer": gx.SGD(0.001), "execution_mode": "torch", "device": "cuda"}
    targets = np.ones(200)
    net.learn(np.zeros(200), targets, **options)
    targets[121] = np.nan
    with pytest.raises(gx.DivergenceError, match="step 121"):
        net.learn(np.zeros(200), targets, **options)
    assert replays
    np.testing.assert_allclose(net.state_dict()["w"], 1 - 0.998**321, 1e-12)


def test_replays_follow_tf32(replays, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    net, x = gx.Composition(), np.random.default_rng(0).standard_normal((256, 256), np.float32)
    net.node("y", net.input("x", 256) @ net.parameter("w", x))

    def error():
        found = [net.run(x, execution_mode="torch", device="cuda")["y"] for _ in range(5)][-1]
        return np.abs(found - x.astype(np.float64) @ x).max()

    torch.set_float32_matmul_precision("high")
    error()
    torch.set_float32_matmul_precision("highest")
    assert error() < 1e-3 and replays


def test_threads_replay_their_own_models(replays):
    def learn(seed, **where):
        net, inputs, targets = models.dense()
        net.optimizer = gx.SGD(0.001 * seed)
        for _ in range(10):
            net.learn(inputs, targets, minibatch_size=4, epochs=24, **where)
        return net.state_dict()

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(partial(learn, execution_mode="torch", device="cuda"), (1, 2, 3)))
    for seed, weights in enumerate(found, 1):
        assert_close(weights, learn(seed, execution_mode="numpy"))
    assert replays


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
    first, second = (learned(models.voxels((900, 2000, 3000)), epochs=6, **where) for _ in range(2))
    assert_close(first, second, 0)
