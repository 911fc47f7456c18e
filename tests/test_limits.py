"""How much memory and CPU time the process may have."""

import subprocess
import sys

import pytest

import graphc as gx
from graphc import limits
from graphc.llvm.runtime import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
MIB = 1 << 20


def with_cgroups(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if text else "")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 500}, 500),
        ("0::/job/step", {"job/step/memory.max": 300, "job/memory.max": 500}, 300),
        ("0::/", {"memory.max": 700}, 700),
        ("4:memory:/hidden\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 900}, 900),
        ("0::/", {}, sys.maxsize),
    ],
)
def test_the_lowest_cgroup_counts(tmp_path, groups, files, expected):
    assert limits._cgroup_limit(with_cgroups(tmp_path, groups, files)) == expected


V1 = "4:cpuset:/\n3:cpu,cpuacct:/docker/hidden\n0::/"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "25000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/job/step", {"job/step/cpu.max": "8000 1000", "job/cpu.max": "2500 1000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("", {}, 64),
    ],
)
def test_a_cpu_quota_limits_the_default_threads(monkeypatch, tmp_path, groups, files, expected):
    root = with_cgroups(tmp_path, groups, files)
    monkeypatch.setattr(threads, "cpu_quota", lambda: limits.cpu_quota(root))
    monkeypatch.setattr(threads, "usable_cores", lambda: 64)
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.delenv("GRAPHC_NUM_THREADS", raising=False)
    assert gx.get_num_threads() == expected
    gx.set_num_threads(7)
    assert gx.get_num_threads() == 7


def test_what_the_process_holds_is_not_left_in_its_cgroup(monkeypatch):
    monkeypatch.setattr(limits, "_cgroup_limit", lambda: MIB)
    assert limits.memory_limit() == 0


@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_a_limit_of_the_process_counts(kind, usage):
    code = f"""
import re, resource
from graphc.limits import memory_limit
used = int(re.search(r"{usage}:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.{kind}, (used + {100 * MIB}, resource.getrlimit(resource.{kind})[1]))
print(memory_limit())
"""
    assert 90 * MIB < int(subprocess.check_output([sys.executable, "-c", code])) <= 101 * MIB
