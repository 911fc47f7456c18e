"""Two ranks on loopback against one process in the interpreter."""

import os
import pickle
import socket
import subprocess
import sys

import pytest
import torch

import graphc as gx
from tests.snippets import ROOT
from tests.torch_backend import models, ranks
from tests.torch_backend.models import assert_close

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def results_of(folder, rank):
    return pickle.loads((folder / f"rank {rank}").read_bytes())


def launch(count, folder, *where):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", ranks.__name__, "all", folder, *where]
    subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, check=True, timeout=600)
    return [results_of(folder, rank) for rank in range(count)]


@pytest.fixture(scope="module")
def both_ranks(tmp_path_factory):
    return launch(2, tmp_path_factory.mktemp("ranks"))


def assert_as_one_process(scenario, all_results):
    expected = ranks.AS_ONE_PROCESS[scenario](execution_mode="numpy")
    error = expected.pop("error", "")
    assert error is not None
    for results in all_results:
        assert results[scenario].pop("error", "") == error
        assert_close(results[scenario], expected)


@pytest.mark.parametrize("scenario", ranks.AS_ONE_PROCESS)
def test_as_one_process(scenario, both_ranks):
    assert_as_one_process(scenario, both_ranks)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_on_gpus(backend, tmp_path):
    """NCCL, which graphc starts, needs a GPU for each rank. With gloo two ranks share one."""
    if backend == "nccl":
        all_results = launch(min(2, torch.cuda.device_count()), tmp_path, "cuda")
    else:
        all_results = launch(2, tmp_path, "cuda:0", "gloo")
    for scenario in ranks.AS_ONE_PROCESS:
        assert_as_one_process(scenario, all_results)


@pytest.mark.parametrize("what", ["weights", "data", "population"])
def test_ranks_that_differ_are_refused(what, both_ranks):
    for results in both_ranks:
        error = results[f"other_{what}"]["error"]
        assert error.startswith("InputError: rank 1 differs") and what in error


@pytest.mark.parametrize(("how", "seconds"), [("dies", "300"), ("hangs", "10")])
def test_a_lost_rank_ends_the_other(how, seconds, tmp_path):
    """Without torchrun, which would end the other by itself."""
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    shared["GRAPHC_DISTRIBUTED_TIMEOUT"] = seconds
    command = [sys.executable, "-m", ranks.__name__, how, tmp_path]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | shared | {"RANK": rank})
        for rank in "01"
    ]
    try:
        assert processes[0].wait(120) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    survivor = results_of(tmp_path, 0)
    assert survivor.pop("error").startswith("BackendError: another process has ended")
    net, inputs, targets = models.dense()
    options = {"optimizer": gx.Adam(0.05), "minibatch_size": 3, "execution_mode": "numpy"}
    net.learn(inputs["x"][:6], targets["y"][:6], **options)
    assert_close(survivor, net.state_dict())


@pytest.mark.parametrize(("mode", "advice"), [("llvm", "torch-eager"), ("torch-eager", "torchrun")])
def test_what_it_needs_is_named(mode, advice, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    net, inputs, targets = models.dense()
    with pytest.raises(gx.BackendError, match=advice):
        net.learn(inputs, targets, distributed=True, execution_mode=mode)
