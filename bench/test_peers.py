"""graphc beside JAX and PyTorch. A ratio is the peer's time over graphc's."""

from functools import partial

import pytest
from contenders import isolated, race
from peak import peak_flops
from workloads import (
    WORKLOADS,
    Tagger,
    Voxels,
    in_float64,
    mlp,
    operations,
    semantic,
    without_zeros,
    xor,
)

PEERS = ["JAX", "PyTorch", "PyTorch, 1 thread", "torch.compile"]
TORCH_MODE_PEERS = {"xor": "PyTorch", "birnn": "PyTorch"}
TORCH_MODE_PEERS |= dict.fromkeys(["mlp", "mlp-wide", "voxels"], "torch.compile")

SWEEP = {
    "xor": {
        "width 37": partial(xor, (37,)),
        "width 150": partial(xor, (150,)),
        "widths 10, 10, 10": partial(xor, (10, 10, 10)),
        "widths 37, 37": partial(xor, (37, 37)),
        "widths 150, 150": partial(xor, (150, 150)),
        "minibatch 2": partial(xor, minibatch=2),
        "minibatch 24": partial(xor, minibatch=24),
        "width 53, minibatch 20": partial(xor, (53,), 20),
        "width 150, minibatch 24": partial(xor, (150,), 24),
        "widths 37, 37, minibatch 24": partial(xor, (37, 37), 24),
        "widths 150, 150, minibatch 24": partial(xor, (150, 150), 24),
    },
    "semantic": {
        "width 37": partial(semantic, 37),
        "width 150": partial(semantic, 150),
        "minibatch 2": partial(semantic, minibatch=2),
        "width 53, minibatch 24": partial(semantic, 53, 24),
        "width 150, minibatch 20": partial(semantic, 150, 20),
    },
    "mlp": {
        "width 37, minibatch 20": partial(mlp, "learn", 12_000, (37,), 20),
        "width 37, minibatch 2": partial(mlp, "learn", 2_400, (37,), 2),
        "width 150, minibatch 1": partial(mlp, "learn", 2_400, (150,), 1),
        "width 53, minibatch 24": partial(mlp, "learn", 12_000, (53,), 24),
        "width 150, minibatch 2": partial(mlp, "learn", 2_400, (150,), 2),
        "widths 150, 53, 37": partial(mlp, "learn", 9_600, (150, 53, 37)),
    },
    "mlp-wide": {"minibatch 24": partial(mlp, "learn", 1_200, (1024, 1024), 24)},
    "mlp-run": {
        "width 37": partial(mlp, "run", 30_000, (37,)),
        "widths 150, 53": partial(mlp, "run", 30_000, (150, 53)),
    },
    "mlp-each": {
        "width 150": partial(mlp, "each", 5_000, (150,), 1),
        "widths 53, 37": partial(mlp, "each", 5_000, (53, 37), 1),
        "minibatch 2": partial(mlp, "each", 5_000, (32,), 2),
        "width 53, minibatch 24": partial(mlp, "each", 24_000, (53,), 24),
        "width 150, minibatch 20": partial(mlp, "each", 24_000, (150,), 20),
    },
    "birnn": {
        "width 37, minibatch 20": partial(Tagger, 960, hidden=37, minibatch=20),
        "width 150, minibatch 24": partial(Tagger, 960, hidden=150, minibatch=24),
        "width 53, minibatch 2": partial(Tagger, 240, hidden=53, minibatch=2),
    },
    "voxels": {
        "width 37": partial(Voxels, channels=37),
        "width 150": partial(Voxels, channels=150),
        "minibatch 24": partial(Voxels, 24),
    },
}
for family in ("xor", "semantic", "mlp", "mlp-run", "birnn", "voxels"):
    SWEEP[family]["float64"] = partial(in_float64, WORKLOADS[family])
for family in ("mlp", "mlp-wide", "mlp-run"):
    SWEEP[family]["no zeros"] = partial(without_zeros, WORKLOADS[family])


@pytest.fixture(scope="module")
def peak():
    return isolated(peak_flops)


def against_fastest(times):
    fastest = min((name for name in times if name in PEERS), key=lambda name: times[name].warm)
    return {"fastest peer": fastest, "ratio": times[fastest].warm / times["llvm"].warm}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(benchmark, report, peak, name):
    torch_peer = TORCH_MODE_PEERS.get(name)
    times = race(benchmark, WORKLOADS[name], ["llvm", *PEERS] + ["torch mode"] * bool(torch_peer))
    ours = times["llvm"].warm
    pytorch = min(warm for peer, (_, warm) in times.items() if peer in PEERS[1:])
    share = operations(WORKLOADS[name]()) / ours / peak
    warm = {"LLVM mode, ms": 1e3 * ours, "JAX, ms": 1e3 * times["JAX"].warm}
    warm |= {"best PyTorch, ms": 1e3 * pytorch, **against_fastest(times)}
    report("LLVM mode", {"workload": name, **warm, f"of {peak / 1e9:.0f} GFLOP/s": f"{share:.0%}"})
    report("First call, seconds", {"workload": name, **{c: t.first for c, t in times.items()}})
    if torch_peer:
        ours, theirs = times["torch mode"].warm, times[torch_peer].warm
        row = {"torch mode, ms": 1e3 * ours, "peer": torch_peer, "peer, ms": 1e3 * theirs}
        report("Torch mode", {"workload": name, **row, "ratio": theirs / ours})


@pytest.mark.parametrize(("name", "change"), [(n, change) for n in SWEEP for change in SWEEP[n]])
def test_sweep(benchmark, report, name, change):
    # On the two tiny models PyTorch is dozens of times behind JAX at every size.
    peers = ["JAX"] if name in ("xor", "semantic") else ["JAX", "PyTorch"]
    times = race(benchmark, SWEEP[name][change], ["llvm", *peers])
    row = {"workload": name, "change": change, "LLVM mode, ms": 1e3 * times["llvm"].warm}
    report("Other sizes", row | against_fastest(times))
