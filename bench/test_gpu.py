"""Torch mode beside hand-written PyTorch on a GPU. A ratio is the peer's time over graphc's.

The peers' data and weights are on the device already. graphc's time includes moving them.
"""

import pytest
from contenders import isolated, race
from workloads import WORKLOADS

OURS = "torch mode, GPU"
PEERS = {
    "CUDA graph": "torch.compile in a CUDA graph",
    "torch.compile, GPU": "torch.compile",
    "PyTorch, GPU": "eager PyTorch",
}


def gpu_name():
    import torch

    return (
        torch.cuda.is_available() and f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    )


@pytest.fixture(scope="module")
def gpu():
    return isolated(gpu_name) or pytest.skip("needs a CUDA device")


@pytest.mark.parametrize("name", ["xor", "mlp", "mlp-wide", "birnn", "voxels"])
def test_gpu(benchmark, report, gpu, name):
    times = race(benchmark, WORKLOADS[name], [OURS, *PEERS])
    ours = times.pop(OURS)
    row = {"workload": name, "torch mode, ms": 1e3 * ours.warm}
    row |= {f"{PEERS[peer]}, ms": 1e3 * t.warm for peer, t in times.items()}
    row |= {"ratio": min(t.warm for t in times.values()) / ours.warm, "first call, s": ours.first}
    report(f"Torch mode on {gpu}", row)
