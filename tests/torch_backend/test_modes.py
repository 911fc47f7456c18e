"""The torch modes against the interpreter, and what they promise about compiling and devices."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphc as gx
from graphc.torch import devices
from tests.torch_backend import models
from tests.torch_backend.models import FAMILIES, assert_close, assert_learns_as_numpy, learned


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_eager(family, size):
    assert_learns_as_numpy(FAMILIES[family], "torch-eager", minibatch_size=size)


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("family", "most"), [("noisy", 1), ("voxels", 1), ("recurrent", 7)])
def test_compilations_are_few_whatever_the_sizes(family, most, request):
    if family == "noisy":  # tests/examples has Inductor build noise, which is slow
        request.getfixturevalue("without_inductor")
    make, before = FAMILIES[family], graphs()
    ours, theirs = make(), make()
    for lengths in [(3, 2, 4), (0, 0, 0, 1), (1, 1, 1, 9, 30), (40, 2, 3, 3, 3, 17, 17, 0)]:
        data = make(lengths)._replace
        found = learned(data(net=ours.net), execution_mode="torch")
        assert_close(found, learned(data(net=theirs.net), execution_mode="numpy"))
    assert 0 < graphs() - before <= most


@pytest.fixture
def without_inductor(monkeypatch):
    """Dynamo still traces, but nothing is built: for tests that need many graphs."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, **kw | {"backend": "eager"}))


def test_a_step_with_state_is_compiled_around_its_updates(without_inductor):
    before = graphs()
    assert_learns_as_numpy(models.stateful, "torch")
    assert graphs() - before == 2


@pytest.mark.parametrize("family", ["branching", "settling", "attention", "trees"])
def test_every_region_traces_as_one_graph(family, without_inductor):
    assert_learns_as_numpy(FAMILIES[family], "torch")


def test_a_long_tail_of_single_rows(without_inductor):
    assert_learns_as_numpy(lambda: models.recurrent((100, 2, 3)), "torch")


def test_a_longer_sequence_and_later_epochs_compile_nothing(without_inductor):
    net, counts = gx.Composition(), []
    x = net.input("x", ("time",)) * net.parameter("w", 1.0)
    net.node("total", gx.scan(lambda total, row: (total + row, None), 0.0, x)[0])
    for length in (10, 10_000):
        assert net.run([np.ones(length)], execution_mode="torch")["total"] == length
        counts.append(graphs())
    options = {"optimizer": gx.SGD(0), "minibatch_size": 4, "epochs": 3, "execution_mode": "torch"}
    options |= {
        "retain": {"losses": "trial"},
        "callbacks": {"epoch": lambda _: counts.append(graphs())},
    }
    history = net.learn([np.ones(n) for n in range(9)], np.zeros(9), **options)
    assert history.losses.tolist() == [n * n for n in range(9)] * 3
    assert counts[0] == counts[1] and counts[2] == counts[3] == counts[4]


def test_many_models_compile_and_are_freed(without_inductor, unshared_programs, monkeypatch):
    before, compile_, codes = graphs(), torch.compile, []

    def watched(function, **options):
        codes.append(weakref.ref(function.__code__))
        return compile_(function, **options)

    monkeypatch.setattr(torch, "compile", watched)
    for width in range(2, 14):
        net = gx.Composition()
        net.node("y", net.input("x", width) * 2.0)
        assert net.run(np.ones((3, width)), execution_mode="torch")["y"].sum() == 6 * width
        gc.collect()  # the next compilation lets go of what this finds dead
    assert graphs() - before == 12
    gc.collect()
    assert [code() for code in codes[1:-2]] == [None] * 9  # torch keeps its first


def test_threads_share_a_model(without_inductor):
    net, inputs, _ = models.attention()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: net.run(inputs, execution_mode="torch"), range(6)))
    for found in results:
        assert_close(found, net.run(inputs, execution_mode="numpy"))


def test_the_recompile_limit_is_no_error(without_inductor):
    net = gx.Composition()
    net.node("y", net.input("x", 2) * 2.0)
    with torch._dynamo.config.patch(recompile_limit=1):
        net.run(np.ones((3, 2)), execution_mode="torch")
        try:
            torch.use_deterministic_algorithms(True)  # which compiled code is guarded on
            assert net.run(np.ones((3, 2)), execution_mode="torch")["y"].sum() == 12
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("chunk_bytes", [devices.CHUNK_BYTES, 1])
def test_no_step_is_applied_after_a_bad_loss(chunk_bytes, monkeypatch):
    monkeypatch.setattr(devices, "CHUNK_BYTES", chunk_bytes)
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", [0.0]) + net.input("x", 1))
    targets = np.array([1.0, 2, 3, 4, np.nan, 5, 6, 7])
    options = {"minibatch_size": 2, "optimizer": gx.SGD(0.25), "execution_mode": "torch-eager"}
    with pytest.raises(gx.DivergenceError, match="step 2"):
        net.learn(np.zeros(8), targets, **options)
    assert net.state_dict()["w"] == [2.125]


def test_the_callers_torch_settings_neither_matter_nor_change():
    def settings():
        return (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    def gradients(mode):
        net = gx.Composition()
        net.node("y", net.add("fc", gx.nn.Linear(3, 2))(net.input("x", 3)) + gx.random.normal(2))
        return net.gradients(np.eye(3) / 3, np.ones((3, 2)), execution_mode=mode)[1]

    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        before = settings()
        assert_close(gradients("torch-eager"), gradients("numpy"), 1e-5)
        assert settings() == before


@pytest.mark.parametrize("mode", ["torch", "torch-eager"])
def test_the_callers_floating_point_mode_is_unchanged(mode, request):
    """Merely loading a library that was built with fast math can turn on flushing."""
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    net, tiny = gx.Composition(), np.finfo(np.float32).tiny
    net.node("y", net.input("x", ()) / 4)
    for wanted in (False, True):
        flushes = torch.set_flush_denormal(wanted) and wanted
        assert net.run([tiny, 2], execution_mode=mode)["y"][1] == 0.5
        assert (tiny / np.float32(4) == 0) == flushes


class Traffic(TorchDispatchMode):
    """Counts the elements of all new tensors."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns):
            self.elements += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
        return result


@pytest.mark.parametrize(("family", "longest"), [("recurrent", 100), ("nested", 12)])
def test_loops_cost_what_their_real_rows_do(family, longest):
    def cost(lengths):
        net, inputs, targets = FAMILIES[family](lengths)
        with Traffic() as traffic:
            net.gradients(inputs, targets, execution_mode="torch-eager")
        return traffic.elements

    assert cost([longest] + [2] * 200) < 1.2 * (cost([longest, 0]) + cost([2] * 200))


@pytest.mark.parametrize("device", ["cuda:63", "meta", "abacus"])
def test_an_absent_device_is_named(device):
    net, inputs, _ = models.dense()
    with pytest.raises(gx.BackendError, match=f"{device}.*not available"):
        net.run(inputs, execution_mode="torch-eager", device=device)


@pytest.mark.parametrize(
    ("setup", "advice"),
    [("", ("torch-eager", "llvm")), ("sys.modules['torch'] = None", ("pip install torch", "llvm"))],
    ids=["no compiler", "no torch"],
)
def test_what_is_missing_is_one_short_error(setup, advice):
    script = f"""
import sys
{setup}
import graphc as gx
net = gx.Composition()
net.node("y", net.input("x", 1) + 1)
try:
    net.run([[1.0]], execution_mode="torch")
except gx.BackendError as error:
    print(error)
"""
    environment = os.environ | {"CXX": "no-such-compiler"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert all(words in printed for words in advice)
    assert len(printed) < 300
